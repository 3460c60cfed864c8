"""Matrix products."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import BadValue
from ..layout import Axis, Layout
from ..tensor import Tensor
from .product import Arranged, run
from .product_types import is_float
from .storage import operands

_ONE = Axis(1, 0)


def _swap_last(place: Layout) -> Layout:
    *batch, rows, columns = place.axes
    return place.with_axes([*batch, columns, rows])


def _matmul(a: Layout, b: Layout) -> Arranged:
    shapes = f"shapes {a.shape} and {b.shape}"
    if not a.axes or not b.axes:
        raise BadValue(f"matmul takes vectors and matrices; got {shapes}. Use multiply for scalars")
    has_rows, has_columns = len(a.axes) > 1, len(b.axes) > 1
    a = a if has_rows else a.with_axes([_ONE, *a.axes])
    b = _swap_last(b) if has_columns else b.with_axes([_ONE, *b.axes])
    (m, k), (n, depth) = a.shape[-2:], b.shape[-2:]
    if k != depth:
        hint = "; a weight stored as [out, in] needs .T" if k == n else ""
        raise BadValue(f"cannot multiply {shapes}: {k} columns meet {depth} rows{hint}")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise BadValue(f"the batch axes of {shapes} do not broadcast") from None
    # Kernels keep `b` packed and run their lanes along it: the weight or the long side goes there.
    quantized = [not is_float(side.dtype) for side in (a, b)]
    slim = m > 1 if n == 1 else n <= 4 < m // 4 and k >= 64
    swapped = quantized[0] if quantized[0] != quantized[1] else slim

    def arrange(place: Layout) -> Layout:
        axes = list(place.axes) + [_ONE] * (not has_columns)
        if not has_rows:
            axes.insert(-1, _ONE)
        return _swap_last(place.with_axes(axes)) if swapped else place.with_axes(axes)

    a, b = a.broadcast((*batch, m, k)), b.broadcast((*batch, n, k))
    shape = (*batch, *[m] * has_rows, *[n] * has_columns)
    return Arranged(*((b, a) if swapped else (a, b)), shape, arrange, None, swapped)


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    activation: Any = None,
    dtype: Any = None,
    precision: str = "highest",
    requantize: str = "float",
    config: Mapping[str, Any] | None = None,
    out: Any = None,
) -> Tensor:
    """`activation(alpha * a @ b + beta * bias)`, with numpy's rules for vectors and batches.

    `precision` trades accuracy for speed: "highest" is float32 arithmetic (exact for integers),
    "high" keeps about 16 bits, and "fast" may round operands to bfloat16 or 8 bits. An affine
    `dtype` requantizes, in floats or with TOSA's "single" or "double" rounding. `config` sets
    kernel parameters; the others keep their defaults.
    """
    return run(
        _matmul, (), a, b, bias, alpha, beta, activation, dtype, precision, requantize, config, out
    )


def reflected(b: Tensor, a: Any) -> Tensor:
    return matmul(a, b)


def fully_connected(x: Any, w: Any, bias: Any = None, **options: Any) -> Tensor:
    """`x @ w.T + bias` for a weight of shape `[out, in]`. It takes `matmul`'s options."""
    x, w = operands(x, w)
    if w.ndim != 2:
        raise BadValue(f"the weight has shape [out, in]; got {w.shape}")
    return matmul(x, w.T, bias=bias, **options)
