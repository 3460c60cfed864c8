"""Inputs, error bounds and dense peers that the matrix rows share."""

import numpy as np

from benchmarks.board import Variant, relative_error, side

BOUNDS = {"highest": 3e-6, "high": 5e-5, "fast": 8e-3}
# Weights repeat after this many rows, so that huge ones are cheap to make and to check in full.
# It is prime, so no tile size hides a misplaced row.
DISTINCT_ROWS = 67


def repeat_rows(rows, count):
    return rows[np.arange(count) % len(rows)]


def product_error(x, distinct_rows, n):
    """The error of a result against x @ w.T in float64."""
    want = repeat_rows(distinct_rows.astype(np.float64) @ x.astype(np.float64).T, n).T
    return lambda got: relative_error(want, got)


def label(shape):
    return "x".join(map(str, shape))


@side("numpy")
def openblas(d):
    w = repeat_rows(d.w, d.n)
    columns = np.ascontiguousarray(w.T)
    out = np.empty((len(d.x), d.n), np.float32)
    yield Variant("OpenBLAS NT", lambda: np.matmul(d.x, w.T, out=out))
    yield Variant("OpenBLAS NN", lambda: np.matmul(d.x, columns, out=out))


@side("torch")
def torch_float32(d):
    yield from torch_products(d, "float32")


def torch_products(d, dtype):
    import torch

    x, w = (torch.from_numpy(a).to(getattr(torch, dtype)) for a in (d.x, repeat_rows(d.w, d.n)))
    columns = w.T.contiguous()
    yield Variant(f"torch {dtype} NT", lambda: x @ w.T)
    yield Variant(f"torch {dtype} NN", lambda: x @ columns)
    onednn = torch.ops.mkldnn
    if torch.backends.mkldnn.is_available() and (
        dtype == "float32" or onednn._is_mkldnn_bf16_supported()
    ):
        packed = onednn._reorder_linear_weight(w, len(x))
        yield Variant(
            f"torch {dtype} packed",
            lambda: onednn._linear_pointwise(x, packed, None, "none", [], ""),
        )
