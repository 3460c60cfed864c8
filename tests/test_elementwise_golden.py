"""Elementwise work against results recorded from Arm NN, TOSA's reference model and ggml."""

import os

import numpy as np
import pytest

import toolkit as tk
from golden import cases

ARMNN = {
    "Addition": tk.add,
    "Subtraction": tk.subtract,
    "Multiplication": tk.multiply,
    "Division": tk.divide,
    "Maximum": tk.maximum,
    "Minimum": tk.minimum,
    "Equal": tk.equal,
    "NotEqual": tk.not_equal,
    "Less": tk.less,
    "LessOrEqual": tk.less_equal,
    "Greater": tk.greater,
    "GreaterOrEqual": tk.greater_equal,
    "Quantize": tk.Tensor.astype,
    "Dequantize": tk.Tensor.astype,
}


def chosen(system, op, device):
    """Every case of an operator. Each OpenCL build is slow, so there it is the first and last."""
    found = [case for case in cases(system).values() if case.meta["op"] == op]
    return found if device != "opencl" or os.environ.get("ALL_CASES") else [found[0], found[-1]]


def armnn_dtype(meta):
    if "scale" not in meta:
        return meta["type"]
    return tk.affine(meta["type"], scale=meta["scale"], zero_point=meta["offset"])


@pytest.mark.parametrize("op", ARMNN)
def test_armnn(op, device):
    for case in chosen("armnn", op, device):
        operands = [
            tk.frombuffer(case[key], armnn_dtype(case.meta[key]), case[key].shape, device=device)
            for key in "ab"
            if key in case
        ]
        got = ARMNN[op](*operands, dtype=armnn_dtype(case.meta["output"]))
        want = case["output"]
        if want.dtype.kind == "f" and op in ("Maximum", "Minimum"):  # numpy's rule for NaN wins
            want = np.where(np.isnan(case["a"]) | np.isnan(case["b"]), np.nan, want)
        stored = got.numpy() if want.dtype.kind == "f" else got.codes()
        np.testing.assert_array_equal(stored, want, str(case.meta), strict=True)


def rescale(t, attrs, dtype):
    return tk.rescale(
        t["input"],
        t["multiplier"],
        t["shift"],
        dtype=dtype,
        input_zero_point=t["input_zp"],
        output_zero_point=t["output_zp"],
        rounding=attrs["rounding_mode"].partition("_")[0].lower(),
    )


TOSA = {
    "ARITHMETIC_RIGHT_SHIFT": lambda t, attrs, _: tk.right_shift(t["input1"], t["input2"], **attrs),
    "CAST": lambda t, _, dtype: t["input"].astype(
        dtype, rounding="even", saturate=dtype.startswith("int")
    ),
    "INTDIV": lambda t, *_: tk.trunc_divide(t["input1"], t["input2"]),
    "MUL": lambda t, *_: tk.multiply(t["input1"], t["input2"], shift=t["shift"].item()),
    "RESCALE": rescale,
    "TABLE": lambda t, *_: tk.table(t["input1"], t["table"]),
}


@pytest.mark.parametrize("op", TOSA)
def test_tosa(op, device):
    for case in chosen("tosa", op, device):
        types = case.meta["types"]
        t = {k: tk.frombuffer(a, types[k], a.shape, device=device) for k, a in case.items()}
        got = TOSA[op](t, case.meta["attrs"], types["output"])
        assert got.dtype == t["output"].dtype
        values = [each.numpy().astype(t["output"].dtype.compute) for each in (got, t["output"])]
        np.testing.assert_array_equal(*values, str(case.meta))


@pytest.mark.parametrize("name", [n for n, c in cases("ggml").items() if "decoded" in c])
def test_decoding_is_ggmls(name, device):
    case = cases("ggml")[name]
    for stored, values in (("encoded", "decoded"), ("random_blocks", "random_decoded")):
        tensor = tk.frombuffer(case[stored], name, case[values].shape, device=device)
        np.testing.assert_array_equal(tensor.numpy(), case[values], strict=True)
