"""Whether a result is right. Tolerances follow from the dtypes and K, relative to the data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import Affine, DType, Scalar
from ..dtypes.scalar import FLOAT32, FLOAT64
from ..ops.product_types import PRECISIONS, is_float
from ..ops.storage import borrow
from .accuracy import compare

_PEAK = 4  # one element may be off by so many tolerances of the largest
_FEW = 1 << 18  # values, which numpy passes a hundred times before `compare` has compiled
HEADROOM = 2  # over a precision's bound, which is stated for normal data


def rms(values: np.ndarray) -> float:
    """Infinities and NaN count as 0."""
    flat, unit = _finite(values).ravel("K"), 1.0
    if flat.dtype == np.float64:  # whose squares can overflow or vanish
        flat = flat / (unit := _peak(flat) or 1)
    squares = np.einsum("i,i", flat, flat, dtype=float)  # BLAS would leave threads spinning
    return unit * math.sqrt(squares / max(flat.size, 1))


def _peak(values: np.ndarray) -> float:
    return max(abs(float(values.max(initial=0))), abs(float(values.min(initial=0))))


def _finite(values: np.ndarray) -> np.ndarray:
    usable = np.isfinite(values)
    return values if usable.all() else np.where(usable, values, np.zeros((), values.dtype))


def _eps(dtype: DType) -> float:
    if isinstance(dtype, Scalar):
        return dtype.eps
    return FLOAT32.eps if isinstance(dtype, Affine) else 2.0 ** (2 - dtype.bits)


def default_tolerance(
    out: DType, inputs: Sequence[DType], depth: int, precision: str | None
) -> float:
    """For sums of up to `depth` terms. With a `precision`, they are a toolkit product's."""
    eps = _eps(out)
    if not eps and all(isinstance(dtype, Scalar) and not is_float(dtype) for dtype in inputs):
        return 0
    if precision in PRECISIONS and eps != FLOAT64.eps:
        return HEADROOM * (PRECISIONS[precision] * max(depth / 16384, 1) ** 0.5 + eps / 2)
    if 0 < eps < FLOAT32.eps:  # a float64 result of float32 inputs may be a float32 one, widened
        eps = max([eps, *(min(_eps(dtype), FLOAT32.eps) for dtype in inputs)])
    if eps <= FLOAT32.eps:
        return (eps or FLOAT32.eps) * (25 + depth**0.5)
    return min(eps * (1 + depth**0.5 / 4), max(0.02, eps))


class Expected(NamedTuple):
    """A right result. `size` is the magnitude that errors are relative to."""

    values: np.ndarray
    rms: float
    size: float
    peak: float

    @classmethod
    def of(cls, result: Any, least: float = 0) -> Expected:
        values = np.array(borrow(result).numpy(), order="C")
        size = rms(values)
        return cls(values, size, max(size, least), max(_peak(_finite(values)), least))


def _step(dtype: DType, tolerance: float) -> float:
    """What rounding the same value either way can cost, besides a relative error."""
    if isinstance(dtype, Affine):
        return float(dtype.scale.max()) * 1.001
    if isinstance(dtype, Scalar) and dtype.kind == "f":
        return dtype.least_step
    return float(isinstance(dtype, Scalar) and dtype.is_integer and tolerance > 0)


def judge(got: Any, want: Expected, tolerance: float) -> tuple[float, str]:
    """The relative error, and why it is too large if it is."""
    tensor = borrow(got)
    if tensor.shape != want.values.shape:
        if tensor.size != want.values.size or 1 not in (tensor.ndim, want.values.ndim):
            return math.inf, f"has shape {tensor.shape}; the reference has {want.values.shape}"
        want = want._replace(values=want.values.reshape(tensor.shape))
    values = tensor.numpy()
    if values.dtype == want.values.dtype and np.array_equal(values, want.values):
        return 0.0, ""
    if values.dtype == np.float32 and values.size <= _FEW and want.rms:
        with np.errstate(all="ignore"):
            off = np.subtract(values, want.values, dtype=float)
        rmse = rms(off)
        if _peak(off) < _PEAK * tolerance * want.peak and rmse <= tolerance * want.size:
            return rmse / want.rms, ""
    found, step = compare(values, want.values), _step(tensor.dtype, tolerance)
    if tolerance == math.inf or not found.max_abs:
        return found.relative_rmse, ""
    # Results near the edge of a step round either way, but most are not near one.
    near = found.rmse <= tolerance * want.size + step / 2
    if near and found.max_abs <= _PEAK * tolerance * want.peak + step:
        return found.relative_rmse, ""
    at: Any = found.worst
    return found.relative_rmse, (
        f"has {values[at]:.6g} at {at} where the reference has {want.values[at]:.6g}; the relative "
        f"error is {found.relative_rmse:.2g}, and the tolerance {tolerance:.2g}"
    )
