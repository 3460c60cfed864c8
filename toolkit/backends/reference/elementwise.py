"""Elementwise work and casts in plain numpy."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ... import plans
from ...dtypes import Affine, Scalar
from ...kernel import F32, F64, I32, U32
from .. import access
from ..conversion import Cast, has_nan
from ..elementwise import Work
from ..host import needs_room
from . import storage


def _round_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_ROUNDINGS: dict[str, Any] = {
    "even": np.rint, "away": _round_away, "trunc": np.trunc, "floor": np.floor, "ceil": np.ceil,
}  # fmt: skip


def _rounded_to_odd(x: np.ndarray) -> np.ndarray:
    """float32 with an odd code where it is inexact: ml_dtypes would round wider types twice."""
    if x.dtype == F32:
        return x
    if x.dtype.kind != "f" and x.itemsize == 8:
        shortened = x >> 12 << 12 | (x % 4096 > 0).astype(x.dtype) << 11
        x = np.where(abs(x.astype(F64)) < 2**52, x, shortened)
    x = x.astype(F64)
    near = x.astype(F32)
    other = np.nextafter(near, np.where(x > near, np.inf, -np.inf).astype(F32))
    return np.where((near == x) | (near.view(U32) % 2 == 1), near, other)


def missing(x: np.ndarray, dtype: Any, cast: Cast) -> np.ndarray:
    """Which floats the dtype has no code for."""
    if not (isinstance(dtype, Scalar) and dtype.is_integer):
        return np.isnan(x)
    with np.errstate(invalid="ignore"):
        whole = _ROUNDINGS[cast.rounding or "trunc"](x)
    return ~((whole >= float(dtype.min)) & (whole < float(dtype.max + 1)))


def to_scalar(x: np.ndarray, scalar: Scalar, cast: Cast) -> np.ndarray:
    """The values in the scalar's numpy type."""
    if scalar.kind == "b":
        return x != 0
    if scalar.kind == "f":
        x = _rounded_to_odd(x) if scalar.minifloat else x.astype(scalar.numpy)
        x = x if has_nan(scalar) else np.where(np.isnan(x), 0, x)
        return (np.clip(x, scalar.min, scalar.max) if cast.saturate else x).astype(scalar.numpy)
    if x.dtype.kind in "fb":
        x = _ROUNDINGS[cast.rounding or "trunc"](x.astype(F64))
    result = np.where(x == x, x, 0).astype(scalar.numpy)
    if cast.saturate:
        result[x >= scalar.max], result[x < scalar.min] = scalar.max, scalar.min
    spare = 8 * result.itemsize - scalar.bits
    return result << spare >> spare


def to_affine(x: np.ndarray, dtype: Affine, scale: Any, zero_point: Any, cast: Cast) -> np.ndarray:
    """The codes."""
    steps = _ROUNDINGS[cast.rounding or dtype.rounding](x.astype(F32) / scale).astype(F64)
    codes = np.clip(np.nan_to_num(steps) + zero_point, dtype.storage.min, dtype.storage.max)
    return codes.astype(dtype.storage.code)


class _Plan(plans.Plan):
    def __init__(self, work: Work) -> None:
        self.work, self.config, self.space = work, {}, {}

    @needs_room
    @np.errstate(all="ignore")
    def run(self, buffers: tuple[Any, ...]) -> None:
        work, remaining, arrays = self.work, iter(buffers), []
        for i, place in enumerate(work.inputs):
            if place is None or i in work.formula.tables:
                own = next(remaining)
                arrays.append(own if place is None else own.view(I32))
            else:
                count = len(access.buffers("", place.dtype))
                once = place.with_axes(
                    a if a.stride or a.scale_stride else a._replace(size=min(a.size, 1))
                    for a in place.axes
                )
                values = storage.values(once, list(itertools.islice(remaining, count)))
                arrays.append(values if work.copies else values.astype(place.dtype.compute))
        x = np.atleast_1d(work.formula.evaluate(*arrays, types=work.types))
        out, scalar = work.output, access.storage(work.output.dtype)
        target = storage.view(out, next(remaining), scalar.code)
        if work.copies:
            target[...] = x.view(scalar.code)
        elif isinstance(out.dtype, Affine):
            scales = [storage.per_element(out, next(remaining), type) for type in (F32, I32)]
            target[...] = to_affine(x, out.dtype, scales[0], scales[1], work.cast)
        else:
            target[...] = to_scalar(x, scalar, work.cast).view(scalar.code)
        if work.checked and target.size and missing(x, out.dtype, work.cast).any():
            next(remaining).view(I32)[0] = 1

    def source(self) -> str:
        return f"# numpy evaluates {self.work.formula!r}"


def plan(work: Work, config: plans.Config) -> plans.Plan:
    plans.check(config, {})
    return _Plan(work)
