"""Quantizing: choosing the scales and codes of a block format or an affine type."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import numpy as np

from .. import backends, plans
from ..backends.encode import NO_FAULT, encoding
from ..dtypes import Affine, Block, DType, Scalar, affine
from ..dtypes import dtype as as_dtype
from ..dtypes.grids import GRID_FORMATS
from ..errors import BadType, BadValue
from ..kernel import F32, I64
from ..layout import Layout, coalesce, contiguous
from ..tensor import Tensor
from .scales import Statistics
from .storage import block_rows, borrow, empty, frombuffer, to

_CHUNK = 1 << 20
_CLEAN = np.array([NO_FAULT], I64)
_WHOLE = affine("int8")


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
    the layer `x @ a.T`, and minimises the error of its output.
    """
    tensor, dtype = borrow(a), target(dtype, effort)
    if percentile is not None:
        _check_percentile(percentile, dtype, effort == 2 or importance is not None)
    if calibration is not None:
        raise BadValue("calibration is not available yet")
    weights = None if importance is None else _weights(importance, tensor)
    if isinstance(dtype, Block):
        return encode(tensor, dtype, effort, weights if effort else None)
    return tensor.astype(fit(tensor, dtype, effort, weights if effort else None, percentile))


def target(dtype: Any, effort: Any) -> DType:
    """The dtype that `quantize` gives, before any scales are fitted."""
    if not isinstance(effort, int | np.integer) or not 0 <= effort <= 2:
        raise BadValue(f"effort is 0, 1 or 2; got {effort!r}")
    dtype = as_dtype(dtype)
    if isinstance(dtype, Scalar) and dtype.kind != "f":
        return affine(dtype, symmetric=dtype.kind == "i")
    return dtype


def _check_percentile(percentile: Any, dtype: DType, searches: bool) -> None:
    if not isinstance(percentile, Real) or not 50 < float(percentile) <= 100:
        raise BadValue(f"percentile lies above 50 and at most at 100; got {percentile!r}")
    if not isinstance(dtype, Affine) or dtype.scale is not None:
        raise BadValue(f"percentile fits the scales of an affine type that has none; got {dtype}")
    if searches:
        raise BadValue("effort=2 and importance fit by least error: give them or a percentile")


def _weights(importance: Any, tensor: Tensor) -> np.ndarray | None:
    """Checked importance, with at most 1 as its greatest. None if it is all zero."""
    array = borrow(importance).numpy().astype(float)
    pairs = zip(array.shape[::-1], tensor.shape[::-1], strict=False)
    if array.ndim > tensor.ndim or any(n not in (1, size) for n, size in pairs):
        raise BadValue(
            f"importance needs a number for each column of shape {tensor.shape}, or a shape that "
            f"broadcasts to it; got {array.shape}"
        )
    bad = np.argwhere(~(np.isfinite(array) & (array >= 0)))
    if len(bad):
        at = bad[0].tolist()
        raise BadValue(f"importance{at} is {array[tuple(at)]}; it must be finite and not negative")
    return np.asarray(array / array.max(), F32) if array.any() else None


def _spread(weights: np.ndarray, tensor: Tensor) -> Tensor:
    small = to(borrow(weights), tensor.device)
    return Tensor(small.dtype, small.layout.broadcast(tensor.shape), small.buffers, None)


@plans.cached
def _plan(format: Block, effort: int, *inputs: Layout) -> tuple[Layout, plans.Plan | None]:
    source = inputs[0]
    if format in GRID_FORMATS:
        raise BadType(
            f"{format} can be decoded, but not encoded; the nearest that can are q2_k, q3_k, "
            "tq1_0 and tq2_0"
        )
    place = contiguous(format, source.shape, source.device)
    if place.size == 0:
        return place, None
    backend = backends.module(place.device, "encode")
    work = encoding(format, effort, coalesce(inputs), backend.lanes(place.device))
    signature = f"{source.dtype} to {format}, effort {effort}" + ", weighted" * (len(inputs) - 1)
    moved = source.nbytes + place.nbytes
    problem = plans.Problem("quantize", signature, (place.size,), place.device, place.size, moved)
    return place, plans.make(problem, lambda _: backend.plan(place.device, work), ())


def encode(
    tensor: Tensor, format: Block, effort: int = 1, weights: np.ndarray | None = None
) -> Tensor:
    """A tensor in a block format, on the same device."""
    if weights is None:
        place, plan = _plan(format, effort, tensor.layout)
        return run(plan, empty(format, place), tensor, tensor.buffers)
    spread = _spread(weights, tensor)
    place, plan = _plan(format, effort, tensor.layout, spread.layout)
    result = run(plan, empty(format, place), tensor, tensor.buffers + spread.buffers)
    rows = np.broadcast_to(weights, (*weights.shape[:-1], place.shape[-1]))
    live = rows.reshape(*rows.shape[:-1], place.shape[-1] // format.block_size, format.block_size)
    if live.any(axis=-1).all():
        return result
    keep = live.any(axis=-1).repeat(format.block_bytes, axis=-1)
    merged = np.where(keep, block_rows(result), block_rows(encode(tensor, format, effort)))
    return frombuffer(merged, format, place.shape, device=place.device)


def run(plan: plans.Plan | None, out: Tensor, source: Tensor, buffers: tuple[Any, ...]) -> Tensor:
    """Launch a kernel that writes blocks, and explain its fault if it reports one."""
    if plan is None:
        return out
    device = out.layout.device
    if device in backends.HOST:
        fault = _CLEAN.copy()
        plans.launch(plan, (out.buffers[0], fault, *buffers))
    else:
        memory = backends.module(device, "memory")
        remote = memory.upload(device, _CLEAN)
        plans.launch(plan, (out.buffers[0], remote, *buffers))
        fault = memory.download(device, remote, 0, _CLEAN.nbytes).view(I64)
    if fault[0] != NO_FAULT:
        size = out.dtype.block_size
        *row, start = map(int, np.unravel_index(fault[0] * size, out.shape))
        values = (source[tuple(row)] if row else source).numpy()[start : start + size]
        worst = int(np.argmax(abs(values.astype(float))))
        raise _refusal(out.dtype, values[worst], [*row, start + worst])
    return out


def _refusal(dtype: DType, value: Any, at: list[int]) -> BadValue:
    found = f"cannot quantize to {dtype}: the value at {at} is {float(value):g}"
    if math.isfinite(value):
        what = "range" if isinstance(dtype, Scalar) else "scale"
        return BadValue(f"{found}, which overflows its {what}. Rescale the tensor, or clip it")
    return BadValue(f"{found}. Replace it first, for example with numpy.nan_to_num")


def _first_beyond(tensor: Tensor, limit: float) -> tuple[Any, list[int]] | None:
    """The first value whose magnitude is not within the limit, and its position."""
    if tensor.ndim > 1 and tensor.size > _CHUNK:
        found = ((i, _first_beyond(row, limit)) for i, row in enumerate(tensor))
        return next(((each[0], [i, *each[1]]) for i, each in found if each), None)
    values = tensor.numpy()
    at = np.argwhere(~(abs(values) <= np.float64(limit)))
    return (values[tuple(at[0])], at[0].tolist()) if len(at) else None


def fit(
    tensor: Tensor,
    dtype: DType,
    effort: int = 1,
    weights: np.ndarray | None = None,
    percentile: float | None = None,
) -> DType:
    """An affine type with its scales. Any other type, once the values are known to suit it."""
    unfitted = dtype if isinstance(dtype, Affine) and dtype.scale is None else None
    spread = None if weights is None else _spread(weights, tensor)
    statistics = Statistics(unfitted or _WHOLE, tensor, spread)
    low, high = statistics.measure("bounds")
    limit = dtype.max if isinstance(dtype, Scalar) else float(np.finfo(F32).max)
    suspect = not (np.maximum(-low, high) <= limit).all()
    if suspect and (found := _first_beyond(tensor, limit)):
        raise _refusal(dtype, *found)
    if unfitted is None:
        return dtype
    if percentile is not None and tensor.size:
        low, high = statistics.percentiles(percentile)
    searches = effort == 2 or weights is not None
    tables = (statistics.least_error if searches else statistics.spanning)(low, high)
    return unfitted.with_scales(*(table.reshape(statistics.shape) for table in tables))
