"""The kernel that affine scales are fitted with: two statistics of the values under each scale.

A work-item reduces one segment of the last axis, all of whose values share a scale. Where the axis
before that one is the denser, it reduces a segment in each lane.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..dtypes import Affine
from ..kernel import F32, I32, Builder, Index, Value
from ..layout import Layout
from ..sizes import ceil_div
from . import access
from .access import Access, Form, Run, coordinates, sizes
from .items import Items, arguments

EXTREMES = ("bounds", "neighbours")  # a least and a greatest; the other statistics are sums


def measuring(
    statistic: str, dtype: Affine, inputs: Sequence[Layout], scales: Layout, length: int, lanes: int
) -> Items:
    """`inputs` are the values and perhaps their importance; `scales` lays out tables over them."""
    *outer, row = scales.shape
    segments = ceil_div(row, length)
    scalars = sizes(scales) | access.scalars("table", scales)
    scalars |= {f"size{len(outer)}": segments, "row": row, "length": length}
    given, names = arguments(inputs)
    scalars, buffers = scalars | given, ["out", "first", "second", *names]
    axis: int | None = -1 if length % 16 == 0 or segments == 1 else None
    if outer and lanes > 1 and inputs[0].axes[-2].stride == 1:
        axis, scalars["width"] = -2, outer[-1]
        outer[-1] = scalars[f"size{len(outer)}"] = ceil_div(outer[-1], lanes)
        scalars[f"size{len(outer) - 1}"] = segments  # items follow each other along memory
    args = statistic, dtype, axis, *map(access.form, inputs)
    return Items(measure, args, math.prod(outer) * segments, 10 + length // 8, buffers, scalars)


def trials(symmetric: bool) -> np.ndarray:
    """The least-error search shrinks a range in ever finer steps: both ends, then each by itself.

    A row has a factor for each end, then 1 if it and later rows start from the best range so far.
    """
    rows = [(0.8**power, 0.8**power, False) for power in range(12)]
    for ratio in (1.08, 1.02, 1.005):
        for low, high in [(1, 1)] if symmetric else [(1, 1), (1, 0), (0, 1)]:
            rows += [(ratio ** (n * low), ratio ** (n * high), n == -2) for n in (-2, -1, 1, 2)]
    return np.array(rows)


def squared_error(x: Value, dtype: Affine, scale: Value, zero: Value) -> Value:
    """In steps of the scale."""
    k, level, codes = x.k, x * (1 / scale), dtype.storage
    error = level - k.clip(k.call("rint", level), codes.min - zero, codes.max - zero)
    return error * error


def _terms(
    k: Builder, run: Run, statistic: str, dtype: Affine, forms: Sequence[Form], a: Value, b: Value
) -> tuple[Value, Value]:
    """What a run of values adds to the two statistics."""
    x = Access(k, "values", forms[0]).values(run).cast(F32)
    if statistic == "bounds":
        return x, k.where(abs(x) < math.inf, x, math.inf)
    if statistic == "error":
        square = squared_error(x, dtype, a, b)
        weight = Access(k, "weights", forms[1]).values(run) if forms[1:] else 1
        return square * weight, square
    x = abs(x) if dtype.symmetric else x
    if statistic == "neighbours":
        return k.where(x > a, x, math.inf), k.where(x > a, -math.inf, x)
    return (x <= a).cast(F32), (x <= b).cast(F32)


def measure(
    k: Builder,
    item: Value,
    lanes: int,
    statistic: str,
    dtype: Affine,
    axis: int | None,
    *forms: Form,
) -> None:
    """Write two numbers for the segment, given its entries `a` and `b` in two tables.

    Lanes run along `axis`; without one, the kernel is scalar.

    "bounds": the least and greatest value; NaN and infinity give an infinite greatest.
    "counts": how many values are at most `a`, and at most `b`; magnitudes, if symmetric.
    "neighbours": of the same, the least above `a`, and the greatest of the rest.
    "error": the weighted squared error, in steps, with scale `a` and zero point `b`.
    """
    lanes, rank, length = lanes if axis else 1, len(forms[0].strides), k.parameter("length")
    *outer, segment = coordinates(k, item, rank)
    at: list[Index] = [*outer, segment]
    if axis == -2:  # spare lanes repeat the last one's table entries, and store nothing
        outer[-1], segment, width = segment * lanes, outer[-1], k.parameter("width")
        at[-2:] = k.min(k.iota(lanes, k.index) + outer[-1], width - 1), segment
    entry = sum(k.parameter(f"table_stride{i}") * at[i] for i in range(rank))
    a, b = k.buffer("first", F32)[entry], k.buffer("second", F32)[entry]
    starts = (math.inf, -math.inf) if statistic in EXTREMES else (0, 0)
    combine = (k.min, k.max) if statistic in EXTREMES else (Value.__add__,) * 2
    totals = [k.variable(k.constant(start, F32, lanes)) for start in starts]

    def take(run: Run) -> None:
        terms = _terms(k, run, statistic, dtype, forms, a, b)
        for total, join, term, start in zip(totals, combine, terms, starts, strict=True):
            if run.count is not None:
                term = k.where(k.iota(lanes) < k.to_index(run.count).cast(I32), term, start)
            total.value = join(total.value, term)

    first, out = segment * length, k.buffer("out", F32)
    if axis == -2:
        left, stop = width - outer[-1], k.min(first + length, k.parameter("row"))
        for whole, count in (left >= lanes, None), (left < lanes, left):
            with k.when(whole):
                for i in k.range(first, stop):
                    take(Run([*outer, i], -2, lanes, count))
        segments = k.parameter(f"size{rank - 2}")
        slab = item // (segments * k.parameter(f"size{rank - 1}"))
        place = 2 * ((slab * width + at[-2]) * segments + segment)
        for n, total in enumerate(totals):
            out.store(place + n, total.value, left)
        return
    for i in k.range(0, length, lanes):
        left = k.min(length, k.parameter("row") - first) - i
        with k.when(left >= lanes):
            take(Run([*outer, first + i], -1, lanes))
        if lanes > 1:
            with k.when((left > 0) & (left < lanes)):
                take(Run([*outer, first + i], -1, lanes, left))
    for n, (total, join) in enumerate(zip(totals, combine, strict=True)):
        out[2 * item + n] = k.fold(join, total.value)
