"""Elementwise work and casts in plain numpy."""

from __future__ import annotations

from collections.abc import Iterator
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

_PIECE = 1 << 14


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
        x = _rounded_to_odd(x) if scalar.minifloat else x.astype(scalar.numpy, copy=False)
        x = x if has_nan(scalar) else np.where(np.isnan(x), 0, x)
        x = np.clip(x, scalar.min, scalar.max) if cast.saturate else x
        return x.astype(scalar.numpy, copy=False)
    if x.dtype.kind == "f":
        x = _ROUNDINGS[cast.rounding or "trunc"](x)
    result = x.astype(scalar.numpy, copy=cast.saturate)
    if cast.saturate:
        x = x.astype(F64) if x.dtype.kind in "fb" else x
        result[x >= scalar.max], result[x < scalar.min], result[x != x] = scalar.max, scalar.min, 0
    spare = 8 * result.itemsize - scalar.bits
    return result << spare >> spare if spare else result


def to_affine(x: np.ndarray, dtype: Affine, scale: Any, zero_point: Any, cast: Cast) -> np.ndarray:
    """The codes."""
    steps = _ROUNDINGS[cast.rounding or dtype.rounding](x.astype(F32, copy=False) / scale)
    steps[np.isnan(steps)] = 0
    codes = np.add(steps, zero_point, dtype=F64 if dtype.storage.bits == 32 else F32)
    return codes.clip(dtype.storage.min, dtype.storage.max, out=codes).astype(dtype.storage.code)


def _pieces(target: np.ndarray, *arrays: np.ndarray) -> Iterator[Any]:
    """Matching parts of all, so short that temporaries stay in the cache."""
    modes: Any = [["writeonly"]] + [["readonly"]] * len(arrays)
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with np.nditer([target, *arrays], flags, modes, buffersize=_PIECE) as parts:
        yield from parts


class _Plan(plans.Plan):
    def __init__(self, work: Work) -> None:
        self.work, self.config, self.space = work, {}, {}

    def _inputs(self, buffers: Iterator[Any]) -> Iterator[np.ndarray]:
        """Each input's values, which are decoded once where they are broadcast."""
        for i, place in enumerate(self.work.inputs):
            if place is None or i in self.work.formula.tables:
                yield next(buffers) if place is None else next(buffers).view(I32)
                continue
            own = [next(buffers) for _ in access.buffers("", place.dtype)]
            once = place.with_axes(
                a if a.stride or a.scale_stride else a._replace(size=min(a.size, 1))
                for a in place.axes
            )
            yield storage.values(once, own)

    @needs_room
    @np.errstate(all="ignore")
    def run(self, buffers: tuple[Any, ...]) -> None:
        work, remaining, out = self.work, iter(buffers), self.work.output
        inputs, scalar = list(self._inputs(remaining)), access.storage(out.dtype)
        target = storage.view(out, next(remaining), scalar.code)
        if work.copies:
            target[...] = inputs[0].view(scalar.code)
            return
        types = (F32, I32) if isinstance(out.dtype, Affine) else ()
        scales = [storage.per_element(out, next(remaining), type) for type in types]
        tables = {i: inputs[i] for i in work.formula.tables}
        walked = [np.zeros(()) if i in tables else each for i, each in enumerate(inputs)]
        for codes, *parts in _pieces(target, *walked, *scales):
            arrays = (tables.get(i, part) for i, part in enumerate(parts[: len(inputs)]))
            x = work.formula.evaluate(*arrays, types=work.types)
            x = x.astype(work.types.result.compute, copy=False)
            if work.checked and missing(x, out.dtype, work.cast).any():
                buffers[-1].view(I32)[0] = 1
            if isinstance(out.dtype, Affine):
                codes[...] = to_affine(x, out.dtype, parts[-2], parts[-1], work.cast)
            else:
                codes[...] = to_scalar(x, scalar, work.cast).view(scalar.code)

    def source(self) -> str:
        return f"# numpy evaluates {self.work.formula!r}"


def plan(work: Work, config: plans.Config) -> plans.Plan:
    plans.check(config, {})
    return _Plan(work)
