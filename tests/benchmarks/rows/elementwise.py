"""Elementwise operations, casts and fused chains."""

from functools import partial

import ml_dtypes
import numpy as np

from benchmarks.board import Case, Row, Variant, normal, relative_error, side

AFFINE, SCALE, ZERO_POINT = "affine-int8", 0.0473, 3
FP8 = "float8_e4m3fn"
SIZES = {"1K": 1 << 10, "256K": 1 << 18, "16M": 1 << 24}
COLUMNS = 256  # where the second operand is one row, which broadcasts
ARITY = {"add": 2, "multiply": 2, "exp": 1, "tanh": 1}
# `lib` is toolkit, torch or numpy.
CHAINS = {
    "swiglu": lambda lib, a, b: a * sigmoid(lib, a) * b,
    "polynomial": lambda lib, a, b: (a * b + a) * 0.5 - b,
}


def sigmoid(lib, a):
    return 1 / (1 + np.exp(-a)) if lib is np else lib.sigmoid(a)


def bound(lib, op, *operands, **options):
    """The operation with its arguments, ready to call."""
    if op in CHAINS:
        return partial(CHAINS[op], lib, *operands)
    return partial(getattr(lib, op), *operands[: ARITY[op]], **options)


def encode(x, dtype):
    if dtype == AFFINE:
        return np.clip(np.rint(x / np.float32(SCALE)) + ZERO_POINT, -128, 127).astype(np.int8)
    return x.astype(getattr(ml_dtypes, dtype, dtype), copy=False)


def decode(x):
    if x.dtype == np.int8:
        return (x.astype(np.float32) - ZERO_POINT) * np.float32(SCALE)
    return x.astype(np.float32, copy=False)


@side("toolkit")
def ours(d):
    import toolkit as tk

    affine = tk.affine("int8", scale=SCALE, zero_point=ZERO_POINT) if AFFINE in d.dtypes else None
    source, result = (affine if name == AFFINE else tk.dtype(name) for name in d.dtypes)
    a, b = (tk.asarray(x).astype(source) for x in (d.a, d.b))
    options = {"dtype": result} if result is affine else {}
    if d.op == "cast":
        yield Variant("ours", partial(a.astype, result))
    elif d.op in CHAINS:
        fused = tk.elementwise(lambda a, b: CHAINS[d.op](tk, a, b))
        yield Variant("ours", lambda: fused(a, b, **options))
    else:
        if d.writes:
            options["out"] = tk.asarray(np.zeros_like(d.a), result)
        yield Variant("ours", bound(tk, d.op, a, b, **options))


@side("torch")
def torch_side(d):
    import torch

    def convert(x, name):
        if name == AFFINE:
            return torch.quantize_per_tensor(x, SCALE, ZERO_POINT + 128, torch.quint8)
        return x.to(getattr(torch, name))

    source, result = d.dtypes
    a, b = (convert(torch.from_numpy(x).clone(), source) for x in (d.a, d.b))
    widen = torch.dequantize if source == AFFINE else torch.Tensor.float
    if d.op == "cast" and AFFINE in d.dtypes:
        yield Variant("torch", lambda: widen(a) if source == AFFINE else convert(a, AFFINE))
    elif d.op == "cast":
        yield Variant("torch", partial(a.to, getattr(torch, result)))
    elif source == AFFINE and d.op in ("add", "multiply"):
        op = torch.ops.quantized.add if d.op == "add" else torch.ops.quantized.mul
        yield Variant("torch", lambda: op(a, b, SCALE, ZERO_POINT + 128))
    elif source in (AFFINE, FP8):  # torch has no arithmetic in these
        used = (a, b)[: ARITY.get(d.op)]
        yield Variant("torch", lambda: convert(bound(torch, d.op, *map(widen, used))(), result))
    elif d.op == "swiglu":
        yield Variant("torch", lambda: torch.nn.functional.silu(a).mul_(b))
    elif d.op == "polynomial":
        yield Variant("torch", lambda: torch.addcmul(a, a, b).mul_(0.5).sub_(b))
    else:
        options = {"out": torch.zeros_like(a)} if d.writes else {}
        yield Variant("torch", bound(torch, d.op, a, b, **options))


@side("numpy")
def numpy_side(d):
    source, result = d.dtypes
    a, b = encode(d.a, source), encode(d.b, source)
    if d.op == "cast":
        yield Variant("numpy", lambda: encode(decode(a), result), decode)
    elif source == AFFINE:
        used = (a, b)[: ARITY.get(d.op)]
        yield Variant(
            "numpy", lambda: encode(bound(np, d.op, *map(decode, used))(), AFFINE), decode
        )
    else:
        yield Variant("numpy", bound(np, d.op, a, b), decode)


BOTH = (torch_side, numpy_side)


def case(op, source, result, size, target, peers=BOTH, out=False, row=False, quick=True):
    count = SIZES[size]

    def prepare():
        a, b = (decode(encode(normal(count, seed=seed).clip(-2.4, 2.4), source)) for seed in (0, 1))
        if row:
            a, b = a.reshape(-1, COLUMNS), b[:COLUMNS]
        exact = a if op == "cast" else bound(np, op, a.astype(float), b.astype(float))()
        inputs = dict(a=a, b=b, op=op, dtypes=(source, result), writes=out)
        return inputs, lambda got: relative_error(exact, got)

    # One rounding leaves about a quarter of a step. The peers round after every operation.
    step = 2 * SCALE if result == AFFINE else float(ml_dtypes.finfo(result).eps)
    types = source if source == result else f"{source} to {result}"
    return Case(
        f"{op} {types} {size}" + " row" * row + " out=" * out,
        prepare,
        ours,
        peers,
        target,
        tolerance=4 * step if result == "float32" else 0.3 * step,
        peer_tolerance=4 * step,
        work=None if size == "1K" else count,
        traffic=(4 + 4 * (ARITY[op] - row)) * count
        if out and size == "16M" and source == "float32"
        else None,
        quick=quick,
    )


def low_precision():
    for dtype in ["float16", "bfloat16", FP8, AFFINE]:
        for size in ["256K", "16M"]:
            small = size == "256K"
            yield case("cast", "float32", dtype, size, 1, quick=small)
            yield case("cast", dtype, "float32", size, 1, quick=False)
            yield case("add", dtype, dtype, size, 1, quick=small)
            yield case("swiglu", dtype, dtype, size, 1, quick=small)
        yield case("multiply", dtype, dtype, "256K", 1, row=True, quick=False)
        yield case("tanh", dtype, dtype, "256K", 1, quick=False)
    for dtype in ["float16", "bfloat16"]:
        yield case("add", dtype, dtype, "256K", 1, out=True, quick=False)
    for op in CHAINS:
        yield case(op, "float32", "float32", "256K", 1)
        yield case(op, "float32", "float32", "16M", 1, quick=False)


def large():
    for out in [False, True]:
        timed = partial(
            case, source="float32", result="float32", target=1, peers=[torch_side], out=out
        )
        for op in ARITY:
            yield timed(op, size="16M", quick=op in ("add", "exp"))
        yield timed("add", size="16M", row=True, quick=False)
        yield timed("add", size="256K", quick=False)
        yield timed("add", size="256K", row=True, quick=False)


def tiny():
    for op, dtype in [
        ("add", "float32"),
        ("add", "bfloat16"),
        ("multiply", "float16"),
        ("exp", "float32"),
    ]:
        yield case(op, dtype, dtype, "1K", 0.25, [torch_side])
    yield case("add", "float32", "float32", "1K", 0.25, [torch_side], out=True)
    yield case("add", "float32", "float32", "1K", 0.25, [torch_side], row=True)
    yield case("cast", "float32", "bfloat16", "1K", 0.25, [torch_side])


ROWS = [
    Row(
        "elementwise-narrow",
        "Elementwise work in narrow types, and fused chains",
        "G values/s",
        list(low_precision()),
        mean_target=2,
    ),
    Row("elementwise-float32", "One float32 operation, large", "G values/s", list(large())),
    Row("call-overhead", "One call on 1,024 values", "time", list(tiny())),
]
