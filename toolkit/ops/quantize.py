"""Quantizing: choosing the scales and codes of a block format or an affine type."""

from __future__ import annotations

import functools
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from ..backends import module
from ..backends.host import needs_room
from ..backends.short_fits import MOST_VALUES
from ..dtypes import Affine, Block, DType, Scalar, affine
from ..dtypes import dtype as as_dtype
from ..dtypes.scalar import FLOAT32
from ..errors import BadValue
from ..kernel import F32
from ..layout import broadcasts
from ..sizes import slices
from ..tensor import Tensor
from .calibration import Hessian, as_hessian, calibrated
from .encoding import check_encodable, encode, refusal, spread
from .scales import PlainStatistics, Statistics
from .storage import borrow
from .views import find

_PIECE = 1 << 22  # values
_affine = functools.cache(affine)


def quantize(
    a: Any,
    dtype: Any,
    *,
    effort: int = 1,
    importance: Any = None,
    calibration: Any = None,
    percentile: float | None = None,
) -> Tensor:
    """The values of `a` in a block format or an affine type, with scales fitted to them.

    Blocks run along the last axis. A signed integer type stands for a symmetric affine one, and
    an unsigned type for an asymmetric one.

    `effort`: 0 rounds without a search. 1 gives ggml's bytes where ggml has a closed form, and no
    more error where it searches. 2 searches deepest, for every format. Affine scales span the
    values, or their `percentile`; at effort 2 they minimise the error.

    `importance` weighs the squared error of each column. `calibration` takes sample inputs `x` of
    the layer `x @ a.T`, or their `Hessian`, and minimises the error of its output.
    """
    tensor, dtype = borrow(a), target(dtype, effort)
    if percentile is not None:
        _check_percentile(percentile, dtype, effort == 2 or importance is not None)
    if tensor.size > _PIECE and not isinstance(dtype, Block):  # a lack of room shows before the fit
        module(tensor.device, "memory").allocate(tensor.device, dtype.row_size(tensor.size))
    if calibration is not None:
        if importance is not None:
            raise BadValue("calibration already weighs the columns: give it or importance")
        hessian = as_hessian(calibration, tensor.shape)
        return _calibrated(tensor, dtype, effort, hessian, percentile)
    weights = None if importance is None else _weights(importance, tensor)
    if isinstance(dtype, Block):
        return encode(tensor, dtype, effort, weights if effort else None)
    return tensor.astype(fit(tensor, dtype, effort, weights if effort else None, percentile))


def _calibrated(
    tensor: Tensor, dtype: DType, effort: int, hessian: Hessian, percentile: float | None
) -> Tensor:
    if tensor.size == 0 or isinstance(dtype, Scalar) and not dtype.minifloat:
        return quantize(tensor, dtype)
    if isinstance(dtype, Block):
        check_encodable(dtype)
    else:
        weighs = effort > 0 and percentile is None
        weights = _weights(hessian.costs(dtype), tensor) if weighs else None
        dtype = fit(tensor, dtype, effort, weights, percentile)
    return calibrated(tensor, dtype, effort, hessian)


def target(dtype: Any, effort: Any) -> DType:
    """The dtype that `quantize` gives, before any scales are fitted."""
    if not isinstance(effort, int | np.integer) or not 0 <= effort <= 2:
        raise BadValue(f"effort is 0, 1 or 2; got {effort!r}")
    dtype = as_dtype(dtype)
    if isinstance(dtype, Scalar) and dtype.kind != "f":
        return _affine(dtype, symmetric=dtype.kind == "i")
    return dtype


def _check_percentile(percentile: Any, dtype: DType, searches: bool) -> None:
    if not isinstance(percentile, Real) or not 50 < float(percentile) <= 100:
        raise BadValue(f"percentile lies above 50 and at most at 100; got {percentile!r}")
    if not isinstance(dtype, Affine) or dtype.scale is not None:
        raise BadValue(f"percentile fits the scales of an affine type that has none; got {dtype}")
    if searches:
        raise BadValue("effort=2 and importance fit by least error: give them or a percentile")


@needs_room
def _weights(importance: Any, tensor: Tensor) -> np.ndarray | None:
    """Checked importance, with at most 1 as its greatest. None if it is all zero."""
    array = borrow(importance).numpy().astype(float)
    if not broadcasts(array.shape, tensor.shape):
        raise BadValue(
            f"importance needs a number for each column of shape {tensor.shape}, or a shape that "
            f"broadcasts to it; got {array.shape}"
        )
    bad = np.argwhere(~(np.isfinite(array) & (array >= 0)))
    if len(bad):
        at = bad[0].tolist()
        raise BadValue(f"importance{at} is {array[tuple(at)]}; it must be finite and not negative")
    return np.asarray(array / array.max(), F32) if array.any() else None


@needs_room
def fit(
    tensor: Tensor,
    dtype: DType,
    effort: int = 1,
    weights: np.ndarray | None = None,
    percentile: float | None = None,
) -> DType:
    """An affine type with its scales. Any other type, once the values are known to suit it."""
    unfitted = dtype if isinstance(dtype, Affine) and dtype.scale is None else None
    stretched = None if weights is None else spread(weights, tensor)
    kind = PlainStatistics if tensor.device == "reference" else Statistics
    statistics = kind(unfitted or _affine("int8"), tensor, stretched)
    low, high = statistics.measure("bounds")
    limit = dtype.max if isinstance(dtype, Scalar) else FLOAT32.max
    suspect = not (np.maximum(-low, high) <= limit).all()
    if suspect and (found := find(tensor, lambda x: ~(abs(x) <= np.float64(limit)))):
        raise refusal(dtype, *found)
    if unfitted is None:
        return dtype
    searches = effort == 2 or weights is not None
    many_passes = (searches or percentile is not None) and statistics.count > MOST_VALUES
    if many_passes and _lies_across(tensor, unfitted):
        return _fit_in_pieces(tensor, unfitted, effort, weights, percentile)
    if percentile is not None and tensor.size:
        ends = statistics.percentiles(percentile, low, high)
        low, high = np.where((ends[0] < 0) | (ends[1] > 0), ends, (low, high))  # zeros fit no scale
    tables = (statistics.least_error if searches else statistics.spanning)(low, high)
    return unfitted.with_scales(*(table.reshape(statistics.shape) for table in tables))


def _lies_across(tensor: Tensor, dtype: Affine) -> bool:
    """Whether neighbours in memory have different scales."""
    if dtype.axis is None or not isinstance(tensor.dtype, Scalar):
        return False
    densest = [axis for axis in tensor.layout.order if tensor.shape[axis] > 1][-1]
    return (densest == dtype.axis % tensor.ndim) != bool(dtype.group)


def _fit_in_pieces(
    tensor: Tensor, dtype: Affine, effort: int, weights: np.ndarray | None, percentile: float | None
) -> Affine:
    """Fit copies of a few MB, in which the values of each scale lie together."""
    own = (dtype.axis or 0) % tensor.ndim
    others = [axis for axis in tensor.layout.order if axis != own]
    order = [*others, own] if dtype.group else [own, *others]
    moved, kind = tensor.transpose(order), replace(dtype, axis=order.index(own))
    if weights is not None:
        weights = np.broadcast_to(weights, tensor.shape).transpose(order)
    step = max(_PIECE * len(moved) // moved.size, 1)
    parts: list[Any] = []
    for rows in slices(len(moved), step):
        weighing = None if weights is None else np.ascontiguousarray(weights[rows])
        parts.append(fit(moved[rows].astype("float32"), kind, effort, weighing, percentile))
    tables = [np.concatenate([getattr(p, name) for p in parts]) for name in ("scale", "zero_point")]
    back = np.argsort(order) if dtype.group else [0]
    return dtype.with_scales(*(table.transpose(back) for table in tables))
