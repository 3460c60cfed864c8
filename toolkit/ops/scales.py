"""Fitting the scales of an affine type: by the range, a percentile, or the least error."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from .. import backends, plans
from ..backends.items import Items, device_lanes, planned
from ..backends.short_fits import MOST_VALUES, searching
from ..backends.statistics import EXTREMES, measuring, trials
from ..dtypes import Affine
from ..dtypes.scalar import FLOAT32
from ..kernel import F32, F64, I32, I64
from ..layout import Axis, Layout, Shape, coalesce, layout, row_major
from ..sizes import ceil_div
from ..tensor import Tensor

_SEGMENT = 4096  # short enough to share out, and for float32 to count exactly
_ACROSS = 256  # rows of a segment that runs across memory: its cache lines serve the next one too
_HALVINGS = 24  # of a range by value, which is quick for most data; then by the floats in it
_TINY, _HUGE = np.finfo(F32).tiny, np.finfo(F32).max


@plans.cached
def _plan(statistic: str, dtype: Affine, *inputs: Layout) -> tuple[plans.Plan, Shape, list[int]]:
    """The plan, the shape of its segments, and an order of their axes with the scales' last."""
    shape, device = inputs[0].shape, inputs[0].device
    if dtype.group:
        along, length = (dtype.axis or 0) % len(shape), dtype.group
        strides: Any = row_major(dtype.scale_shape(shape))
    else:
        own = None if dtype.axis is None else dtype.axis % len(shape)
        strides = [int(axis == own) for axis in range(len(shape))]
        along, length = -1, _SEGMENT
    table = layout(FLOAT32, tuple(map(Axis, shape, strides)), 0, device)
    places = [table, *inputs]
    if dtype.group:
        order = sorted(range(len(shape)), key=lambda axis: axis == along)
    else:  # segments run along the densest axis that has one scale
        places = [each.with_axes((Axis(1, 0), *each.axes)) for each in coalesce(places)]
        axes = list(zip(places[0].axes, places[1].axes, strict=True))
        ranks = [(not t.stride, v.size > 1, -abs(v.stride)) for t, v in axes]
        order = sorted(range(len(axes)), key=ranks.__getitem__)
    dense = [axis for axis in order[:-1] if places[1].axes[axis].stride == 1]
    order = [axis for axis in order[:-1] if axis not in dense] + dense + order[-1:]
    table, *places = (each.with_axes(each.axes[axis] for axis in order) for each in places)
    length = min(_ACROSS if dense and not dtype.group else length, table.shape[-1])
    lanes = device_lanes(device)
    work = measuring(statistic, dtype.form, places, table, length, lanes)
    order = sorted(range(len(table.axes)), key=lambda i: -table.axes[i].stride or -math.inf)
    segments = (*table.shape[:-1], ceil_div(table.shape[-1], length))
    return _fitting_plan(work, statistic, dtype, inputs[0]), segments, order


@plans.cached
def _search_plan(search: str, dtype: Affine, *inputs: Layout) -> plans.Plan:
    shape, device = inputs[0].shape, inputs[0].device
    own = None if dtype.axis is None else dtype.axis % len(shape)
    if dtype.group:
        spans = [dtype.group if axis == own else 1 for axis in range(len(shape))]
    else:
        spans = [1 if axis == own else size for axis, size in enumerate(shape)]
    places = [each.with_axes(each.axes or [Axis(1, 0)]) for each in inputs]
    lanes = device_lanes(device)
    work = searching(search, dtype.form, places, tuple(spans or [1]), lanes)
    return _fitting_plan(work, search, dtype, inputs[0])


def _keys(floats: np.ndarray) -> np.ndarray:
    """Consecutive integers for consecutive float32 numbers."""
    bits = floats.astype(F32).view(I32).astype(I64)
    return np.where(bits < 0, -(bits & 2**31 - 1), bits)


def _floats(keys: np.ndarray) -> np.ndarray:
    return np.copysign(abs(keys).astype(I32).view(F32), keys, dtype=F64)


def _fitting_plan(work: Items, name: str, dtype: Affine, values: Layout) -> plans.Plan:
    signature, size, device = f"{name} of {values.dtype} for {dtype}", values.size, values.device
    return planned(work, plans.Problem("fit", signature, (size,), device, size, values.nbytes))


class Statistics:
    """Measures the values under each of a type's scales. Results have an entry for each."""

    _MOST_VALUES = MOST_VALUES

    def __init__(self, dtype: Affine, values: Tensor, weights: Tensor | None = None) -> None:
        self.dtype, self._inputs = dtype, [values] if weights is None else [values, weights]
        self.shape = dtype.scale_shape(values.shape)
        self.scales = math.prod(self.shape)
        self.count = values.size // max(self.scales, 1)
        self.in_one_pass = 0 < self.count <= self._MOST_VALUES  # or else a pass for each trial

    def _launch(self, plan: plans.Plan, pairs: int, a: Any, b: Any) -> np.ndarray:
        device, nbytes = self._inputs[0].device, 8 * pairs
        memory = backends.module(device, "memory")
        out = memory.allocate(device, nbytes)
        tables = [memory.upload(device, np.full(self.scales, each, F32)) for each in (a, b)]
        plans.launch(plan, (out, *tables, *(b for each in self._inputs for b in each.buffers)))
        return memory.download(device, out, 0, nbytes).view(F32)

    def _search(self, search: str, a: Any, b: Any) -> np.ndarray:
        plan = _search_plan(search, self.dtype, *(each.layout for each in self._inputs))
        return self._launch(plan, self.scales, a, b).reshape(2, -1).astype(F64)

    def measure(self, statistic: str, a: Any = 0, b: Any = 0) -> np.ndarray:
        if self.count == 0:
            return np.zeros((2, self.scales))
        plan, shape, order = _plan(statistic, self.dtype, *(each.layout for each in self._inputs))
        pairs = self._launch(plan, math.prod(shape), a, b).reshape(*shape, 2)
        parts = pairs.transpose(-1, *order).astype(F64, order="C").reshape(2, -1, self.scales)
        if parts.shape[1] == 1:
            return parts[:, 0]
        if statistic in EXTREMES:
            return np.array([np.fmin.reduce(parts[0]), np.fmax.reduce(parts[1])])
        return parts.sum(1)

    def percentiles(self, percentile: float, least: Any, greatest: Any) -> np.ndarray:
        """The range between `100 - percentile` and `percentile`, interpolated as numpy does.

        A symmetric type takes the percentile of the magnitudes.
        """
        ranks = np.array([[100 - percentile], [percentile]]) / 100 * (self.count - 1)
        below, above = self._around(ranks, least, greatest)
        low, high = below + (above - below) * (ranks % 1)
        return np.array([-high if self.dtype.symmetric else low, high])

    def _around(self, ranks: np.ndarray, least: Any, greatest: Any) -> Any:
        """The values on both sides of two fractional ranks: by bisection, with no sorted copy."""
        if self.in_one_pass:
            return self._search("ranks", *np.floor(ranks)), self._search("ranks", *np.ceil(ranks))
        if self.dtype.symmetric:
            least, greatest = np.zeros_like(least), np.maximum(-least, greatest)
        low, high = _keys(np.array([least] * 2)) - 1, _keys(np.array([greatest] * 2))
        wanted, found, halvings = np.floor(ranks) + 1, np.full(low.shape, self.count), 0
        while ((found > wanted) & (high - low > 1)).any():
            middle = (low + high) // 2
            if (halvings := halvings + 1) <= _HALVINGS:
                middle = _keys((_floats(low + 1) + _floats(high - 1)) / 2)
            counts = self.measure("counts", *_floats(middle))
            enough = counts >= wanted
            low, high = np.where(enough, low, middle), np.where(enough, middle, high)
            found = np.where(enough, counts, found)
        above, below = np.stack([self.measure("neighbours", cut) for cut in _floats(high)], 1)
        return below, np.where((found > wanted) | (found == self.count), below, above)

    def spanning(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scales and zero points whose codes just cover those ranges, and zero."""
        storage, low, high = self.dtype.storage, np.minimum(low, 0), np.maximum(high, 0)
        if self.dtype.symmetric:
            scale = np.maximum(-low, high) / (storage.max - storage.middle)
        else:
            scale = (high - low) / (storage.max - storage.min)
        scale = np.where(scale > 0, scale.clip(_TINY, _HUGE), 1).astype(F32)
        if self.dtype.symmetric:
            zero = np.full(scale.shape, storage.middle)
        else:
            zero = np.minimum(storage.min - np.rint(low / scale), storage.max)
        farthest = np.maximum(zero - storage.min, storage.max - zero)  # must decode to a number
        return np.minimum(scale, (_HUGE * (1 - 2**-22) / farthest).astype(F32)), zero

    def least_error(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scales and zero points of the best of the `trials`."""
        if self.in_one_pass:
            return self.spanning(*self._search("ends", low, high))
        best = centre = np.array([low, high])
        least = np.full(self.scales, math.inf)
        for trial in trials(self.dtype.symmetric):
            centre = best if trial[2] else centre
            ends = centre * trial[:2, None]
            scale, zero = self.spanning(*ends)
            weighted, plain = self.measure("error", scale, zero)
            error = (weighted + 1e-9 * plain) * scale.astype(F64) ** 2
            best, least = np.where(error < least, ends, best), np.minimum(least, error)
        return self.spanning(*best)


class PlainStatistics(Statistics):
    """The same in plain numpy, for the reference device."""

    _MOST_VALUES = 0

    @functools.cached_property
    def _rows(self) -> list[np.ndarray]:
        """The values and any weights, with a row for each scale."""
        with np.errstate(over="ignore"):
            arrays = [each.numpy().astype(F32, copy=False) for each in self._inputs]
        if self.dtype.axis is not None:
            axis, group = self.dtype.axis % arrays[0].ndim, self.dtype.group
            split = (*self.shape[: axis + 1], group or 1, *self.shape[axis + 1 :])
            arrays = [
                np.moveaxis(a.reshape(split), axis + 1, -1) if group else np.moveaxis(a, axis, 0)
                for a in arrays
            ]
        return [array.reshape(self.scales, self.count) for array in arrays]

    def measure(self, statistic: str, a: Any = 0, b: Any = 0) -> np.ndarray:
        if self.count == 0:
            return np.zeros((2, self.scales))
        (x, *weights), codes = self._rows, self.dtype.storage
        if statistic == "bounds":
            return np.array([x.min(1), x.max(1)], F64)
        level, zero = x / a[:, None], b[:, None].astype(F32)
        square = (level - np.clip(np.rint(level), codes.min - zero, codes.max - zero)) ** 2
        return np.array([each.sum(1) for each in (math.prod(weights, start=square), square)], F64)

    def _around(self, ranks: np.ndarray, least: Any, greatest: Any) -> Any:
        x = np.sort(abs(self._rows[0]) if self.dtype.symmetric else self._rows[0])
        return [x[:, side(ranks).ravel().astype(int)].T.astype(F64) for side in (np.floor, np.ceil)]
