"""Encoding block formats."""

import dataclasses
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest

import toolkit as tk
from golden import cases
from golden.make_quantizers import rmse, samples
from toolkit.backends.cpu import runtime
from toolkit.dtypes.formats import FORMATS
from toolkit.kernel import isa

OTHERS = cases("quantizers")
GGML = cases("ggml") | {"q2_0": OTHERS["q2_0"]}
GGML_RMSE = OTHERS["errors"].meta["rmse"]
SAMPLES = samples()
ALL = [format.name for format in FORMATS]
CLOSED_FORM = [format.name for format in FORMATS if format.rule and format.name in GGML]
SEARCHED = [format.name for format in FORMATS if not format.rule]
X = SAMPLES["down_proj"][0][:13, :768].copy()


def check_bytes(name, device="cpu"):
    case = GGML[name]
    rows = [i for i, row in enumerate(case.meta["rows"]) if (name, row) not in OVERFLOWS]
    got = tk.quantize(tk.asarray(case["input"][rows], device=device), name)
    assert got.device.startswith(device)
    assert got.tobytes() == case["encoded"][rows].tobytes()


OVERFLOWS = {("q8_1", "large"), ("nvfp4", "large")}


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("name", CLOSED_FORM)
def test_closed_forms_give_ggmls_bytes(name, device):
    check_bytes(name, device)


@pytest.mark.parametrize("name", ["q5_1", "q8_0", "mxfp4"])
def test_closed_forms_on_opencl(name, opencl):
    check_bytes(name, opencl)


@pytest.mark.parametrize("name", ["q4_0", "q8_0", "mxfp4"])
def test_closed_forms_on_every_instruction_set(name, each_isa):
    check_bytes(name)


def test_microscaling_on_opencl(opencl):
    case = OTHERS["mxfp8"]
    got = tk.quantize(tk.asarray(case["input"], device=opencl), "mxfp8")
    np.testing.assert_array_equal(got.numpy(), case["decoded"])
    not_a_number = tk.frombuffer(bytes([255] * 33), "mxint8", [32], device=opencl)
    assert np.isnan(not_a_number.numpy()).all()


def test_vectors_of_sixteen_lanes(restore_isa):
    """The width of AVX-512, on any processor."""
    w, dtype = np.asfortranarray(SAMPLES["c_fc"][0][:43]), tk.affine("uint8", axis=0)
    want = rmse(tk.quantize(w, "q6_k"), w), tk.quantize(w, dtype).dtype
    tk.set_isa(dataclasses.replace(isa.available()["generic"], lanes=16))
    check_bytes("q8_0")
    check_bytes("q5_1")
    assert rmse(tk.quantize(w, "q6_k"), w) == pytest.approx(want[0], rel=1e-3)
    assert tk.quantize(w, dtype).dtype == want[1]


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "nf4"])
def test_other_formats_agree_with_torchao_and_bitsandbytes(name):
    case = OTHERS[name]
    np.testing.assert_array_equal(tk.quantize(case["input"], name).numpy(), case["decoded"])


@pytest.mark.parametrize("name", SEARCHED)
def test_search_has_less_error_than_ggml(name):
    for sample, (w, _) in SAMPLES.items():
        assert rmse(tk.quantize(w, name), w) < GGML_RMSE[name][sample][0], sample


@pytest.mark.parametrize("name", GGML_RMSE)
def test_importance_gives_less_weighted_error_than_ggml(name):
    for sample, (w, importance) in SAMPLES.items():
        got = tk.quantize(w, name, importance=importance)
        assert rmse(got, w, importance) < GGML_RMSE[name][sample][1], sample


@pytest.mark.parametrize(
    ("name", "ratio"),
    dict(q2_k=0.88, q3_k=0.95, q4_k=0.98, q5_k=0.97, q6_k=0.93, q8_0=0.92).items(),
)
def test_deepest_search(name, ratio):
    for sample in "down_proj", "c_fc":
        w = SAMPLES[sample][0]
        assert (
            round(rmse(tk.quantize(w, name, effort=2), w) / GGML_RMSE[name][sample][0], 2) <= ratio
        )


def test_deepest_search_finds_the_best_scale_of_q4_0():
    x, least = X.reshape(-1, 32).astype("f8"), np.inf
    for reach in np.linspace(-12, 12, 1000):
        levels = np.clip(np.rint(x / abs(x).max(axis=1, keepdims=True) * reach), -8, 7)
        explained = (levels * x).sum(axis=1) ** 2 / np.maximum((levels**2).sum(axis=1), 1)
        least = np.minimum(least, (x**2).sum(axis=1) - explained)
    assert rmse(tk.quantize(X, "q4_0", effort=2), X) < 1.001 * np.sqrt(least.mean() / 32)


@pytest.mark.parametrize("name", ["q4_1", "q4_k", "tq1_0", "mxfp4", "nvfp4", "mxfp6", "nf4"])
def test_effort_lowers_the_error(name):
    errors = [rmse(tk.quantize(X, name, effort=effort), X) for effort in range(3)]
    assert errors[0] >= errors[1] > errors[2]


@pytest.mark.parametrize("name", SEARCHED)
def test_the_gguf_package_decodes_what_we_write(name):
    tensor = tk.quantize(X, name)
    blocks = np.frombuffer(tensor.tobytes(), "u1").reshape(len(X), -1)
    theirs = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(tensor.numpy(), theirs)


@pytest.mark.parametrize("name", ["q4_k", "iq4_nl"])
def test_devices_search_alike(name, device):
    got = tk.quantize(tk.asarray(X, device=device), name)
    assert rmse(got.to("cpu"), X) == pytest.approx(rmse(tk.quantize(X, name), X), rel=1e-3)


def test_instruction_sets_search_alike(each_isa):
    w = SAMPLES["down_proj"][0]
    assert rmse(tk.quantize(w, "iq4_xs"), w) < 0.975 * GGML_RMSE["iq4_xs"]["down_proj"][0]


@pytest.mark.parametrize("name", ["q8_0", "q4_k"])
def test_bytes_depend_on_neither_threads_nor_neighbouring_rows(name):
    w, before = SAMPLES["down_proj"][0], runtime.threads()
    rows = b"".join(tk.quantize(row, name).tobytes() for row in w)
    try:
        for threads in 1, 3:
            tk.set_threads(threads)
            assert tk.quantize(w, name).tobytes() == rows
    finally:
        tk.set_threads(before)


@pytest.mark.parametrize("name", ["q8_0", "q4_1"])
def test_inputs_of_any_order_and_dtype(name):
    cube, short = X[:12].reshape(3, 4, -1), X.astype(ml_dtypes.bfloat16)
    views = np.asfortranarray(X), X[::-1, ::2], cube.swapaxes(0, 1), X.astype(">f8"), short
    for view in (*views, tk.quantize(X, "q5_0")):
        want = tk.quantize(np.array(view, "f4", order="C"), name)
        assert tk.quantize(view, name).tobytes() == want.tobytes()
    w, importance = SAMPLES["c_fc"][0][:43], SAMPLES["c_fc"][1]
    want = tk.quantize(w, name, importance=importance).tobytes()
    assert tk.quantize(np.asfortranarray(w), name, importance=importance).tobytes() == want
    assert tk.quantize(np.zeros((0, 32)), name).shape == (0, 32)


def test_a_large_input_is_not_copied():
    x = np.ones((4096, 4096), ml_dtypes.bfloat16)
    tk.quantize(x[:1], "q4_k", importance=np.ones(4096))
    tracemalloc.start()
    try:
        size = tk.quantize(x, "q4_k", importance=np.ones(4096)).nbytes
        assert tracemalloc.get_traced_memory()[1] < size + 2**20
    finally:
        tracemalloc.stop()


def check_degenerate(name, effort):
    x = np.repeat(np.array([[0], [1e-38], [5], [-5]], "f4"), 256, axis=1)
    got = tk.quantize(x, name, effort=effort).numpy()
    assert not got[0].any()
    assert abs(got[1]).max() <= 2e-38
    np.testing.assert_allclose(got[2:], x[2:], rtol=0.2 if "fp" in name else 2e-3)


@pytest.mark.parametrize("name", ALL)
def test_degenerate_blocks(name):
    check_degenerate(name, 1)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q4_k", "q6_k", "tq1_0", "mxfp4", "nvfp4", "nf4"])
def test_degenerate_blocks_in_the_deepest_search(name):
    check_degenerate(name, 2)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("name", ALL)
def test_a_value_that_is_not_finite_is_named(name, value):
    x = X.copy()
    x[9, 300] = value
    with pytest.raises(ValueError, match=rf"{name}: the value at \[9, 300\] is {value}"):
        tk.quantize(x, name)


@pytest.mark.parametrize(
    ("name", "value", "effort"),
    [("q4_0", 1e6, 1), ("q4_0", 1e6, 2), ("q8_0", 1e7, 1), ("q4_k", 1e9, 1), ("nvfp4", 3e3, 1)],
)
def test_a_scale_that_overflows_is_named(name, value, effort):
    x = np.ones((3, 256), "f4")
    x[2, 70] = value
    with pytest.raises(ValueError, match=r"value at \[2, 70\].*overflows its scale"):
        tk.quantize(x, name, effort=effort)


def test_faults_are_named_on_every_device(device):
    x = X.copy()
    x[9, 300] = np.nan
    with pytest.raises(ValueError, match=r"\[9, 300\] is nan"):
        tk.quantize(tk.asarray(x, device=device), "q8_0")


def test_a_format_that_does_not_fit_is_not_swapped():
    with pytest.raises(ValueError, match="rows of 576. Block formats that fit: q2_0, q4_0"):
        tk.quantize(np.ones((2, 576)), "q4_k")
    assert tk.quantize(np.ones((576, 256), "f4"), "q4_k").dtype.name == "q4_k"


@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_blocks_without_importance_get_the_unweighted_fit(name):
    plain, importance = tk.quantize(X, name).numpy(), np.linspace(1, 9, 768)
    importance[256:512] = 0
    weighted = tk.quantize(X, name, importance=importance).numpy()
    np.testing.assert_array_equal(weighted[:, 256:512], plain[:, 256:512])
    assert rmse(weighted, X, importance) < rmse(plain, X, importance)
    np.testing.assert_array_equal(tk.quantize(X, name, importance=np.zeros(768)).numpy(), plain)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("iq2_xs", {}, "decoded, but not encoded"),
        ("q4_0", dict(effort=3), "effort is 0, 1 or 2"),
        ("q4_0", dict(importance=np.ones(13)), "a number for each column"),
        ("q4_0", dict(importance=-np.ones(768)), r"importance\[0\] is -1"),
        ("q4_0", dict(percentile=99), "affine type"),
        ("int8", dict(percentile=10), "above 50"),
        ("int8", dict(percentile=99, effort=2), "least error"),
    ],
)
def test_bad_options_are_refused(dtype, options, message):
    with pytest.raises(tk.ToolkitError, match=message):
        tk.quantize(X, dtype, **options)


def test_codes_on_ties_go_away_from_zero(each_isa):
    ties = np.arange(-126.5, 127, dtype="f4")
    near = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, ties * 2)])
    x = np.c_[np.full(25, 127, "f4"), np.resize(near, (25, 31))]
    for dtype in ("q8_0", "q8_1"):
        assert (tk.quantize(x, dtype).codes() == np.trunc(x + np.sign(x.astype("f8")) / 2)).all()
