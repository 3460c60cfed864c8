"""Products of plain matrices. Shapes are M x N x K."""

import ml_dtypes
import numpy as np

from benchmarks.board import Case, Row, Variant, normal, side, with_matrix_units
from benchmarks.products import (
    BOUNDS,
    DISTINCT_ROWS,
    label,
    openblas,
    product_error,
    repeat_rows,
    torch_float32,
    torch_products,
)

SHAPES = [
    (128, 1536, 576),
    (1024, 1024, 1024),
    (333, 1000, 777),
    (32, 4096, 4096),
    (2048, 2048, 2048),
]
OUTPUT_ROUNDING = {"float32": 0, "float16": 2.5e-4, "bfloat16": 2e-3, "int8": 0}


@side("toolkit")
def ours(d):
    import toolkit as tk

    x, w = tk.asarray(d.x, dtype=d.dtype), tk.asarray(repeat_rows(d.w, d.n), dtype=d.dtype).T
    yield Variant("ours", lambda: tk.matmul(x, w, precision=d.precision))


@side("torch")
def torch_bfloat16(d):
    yield from torch_products(d, "bfloat16")


@side("torch")
def torch_float16(d):
    import torch

    if torch.ops.mkldnn._is_mkldnn_fp16_supported():  # otherwise its float32 is far faster
        yield from torch_products(d, "float16")


@side("torch")
def torch_matching_precision(d):
    import torch

    x, w = torch.from_numpy(d.x), torch.from_numpy(repeat_rows(d.w, d.n))
    precision = {"high": "high", "fast": "medium"}[d.precision]

    def run():
        torch.set_float32_matmul_precision(precision)
        product = x @ w.T
        torch.set_float32_matmul_precision("highest")
        return product

    yield Variant(f'torch "{precision}"', run, scored=False)


@side("torch")
def torch_int8(d):
    import torch

    x, w = torch.from_numpy(d.x), torch.from_numpy(repeat_rows(d.w, d.n))
    columns = w.T.contiguous()
    yield Variant("torch _int_mm NT", lambda: torch._int_mm(x, w.T))
    yield Variant("torch _int_mm NN", lambda: torch._int_mm(x, columns))
    packed = torch.ops.onednn.qlinear_prepack(w, list(x.shape))
    weight = packed, torch.ones(d.n), torch.zeros(d.n, dtype=torch.int64)
    args = x, 1.0, 0, *weight, None, 1.0, 0, torch.float32, "none", [], ""
    yield Variant("torch int8 packed", lambda: torch.ops.onednn.qlinear_pointwise(*args))


def operand(dtype, *shape):
    """Values that `dtype` holds exactly, in an array that every peer can read."""
    if dtype == "int8":
        return np.random.default_rng(shape).integers(-128, 128, shape, np.int8)
    return normal(*shape).astype(getattr(ml_dtypes, dtype, dtype)).astype(np.float32)


def case(dtype, shape, precision, peers, target, quick):
    m, n, k = shape

    def prepare():
        x, w = operand(dtype, m, k), operand(dtype, DISTINCT_ROWS, k)
        return dict(x=x, w=w, n=n, dtype=dtype, precision=precision), product_error(x, w, n)

    return Case(
        f"{dtype} {precision} {label(shape)}",
        prepare,
        ours,
        peers,
        target,
        tolerance=0 if dtype == "int8" else BOUNDS[precision] + OUTPUT_ROUNDING[dtype],
        peer_tolerance=1e-6,  # oneDNN's packed int8 product returns float32
        work=2 * m * n * k,
        quick=quick,
    )


def narrow():
    for dtype, peer in [("bfloat16", torch_bfloat16), ("int8", torch_int8)]:
        for shape in SHAPES:
            yield case(dtype, shape, "highest", [peer], 1.1, quick=shape in SHAPES[:4])


def floats():
    targets = {"highest": 1.0, "high": with_matrix_units(1.5), "fast": with_matrix_units(3)}
    for dtype, shapes in [("float32", SHAPES), ("float16", SHAPES[:2])]:
        for precision, target in targets.items():
            peers = [openblas, torch_float32]
            if dtype == "float16":
                peers.append(torch_float16)
            elif precision != "highest":
                peers.append(torch_matching_precision)
            for shape in shapes:
                quick = shape in (SHAPES[:2] if dtype == "float32" else SHAPES[:1])
                yield case(dtype, shape, precision, peers, target, quick)


ROWS = [
    Row("gemm-narrow", "bfloat16 and int8 products", "GOP/s", list(narrow())),
    Row("gemm-float", "float32 and float16 products", "GFLOP/s", list(floats())),
]
