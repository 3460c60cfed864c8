"""Fitting affine scales that few values share: a whole search in one kernel, a scale to a lane."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ..dtypes import Affine
from ..dtypes.batch import Column
from ..kernel import F32, I32, U32, Builder, Index, Value
from ..layout import Layout, Shape
from ..sizes import ceil_div
from . import access
from .access import Access, Form, Run, coordinates
from .items import Items, arguments
from .statistics import squared_error, trials

MOST_VALUES = 512  # to a scale
_TINY, _HUGE = float(np.finfo(F32).tiny), float(np.finfo(F32).max)


def searching(
    search: str, dtype: Affine, inputs: Sequence[Layout], spans: Shape, lanes: int
) -> Items:
    """`inputs` are the values and perhaps their importance. A box of `spans` shares a scale."""
    scales = [size // span for size, span in zip(inputs[0].shape, spans, strict=True)]
    scalars = {"scales": math.prod(scales), "count": math.prod(spans)}
    for axis, (size, span) in enumerate(zip(scales, spans, strict=True)):
        scalars |= {f"size{axis}": size, f"span{axis}": span}
    given, names = arguments(inputs)
    scalars, buffers = scalars | given, ["out", "first", "second", *names]
    args = search, dtype, tuple(span > 1 for span in spans), *map(access.form, inputs)
    return Items(
        fit, args, ceil_div(scalars["scales"], lanes), 50 * scalars["count"], buffers, scalars
    )


def fit(
    k: Builder,
    item: Value,
    lanes: int,
    search: str,
    dtype: Affine,
    shared: tuple[bool, ...],
    *forms: Form,
) -> None:
    """Write two numbers for each scale, given its entries `a` and `b` in two tables.

    "ranks": the values of those ranks; magnitudes, if the type is symmetric.
    "ends": the range with the least error, where the values lie from `a` to `b`.
    """
    first, scales = item * lanes, k.parameter("scales")
    owners = [k.min(first + lane, scales - 1) for lane in range(lanes)]  # spare ones repeat
    boxes = [coordinates(k, owner, len(shared)) for owner in owners]
    names = zip(["values", "weights"], forms, strict=False)
    columns = [_gather(Access(k, name, form), boxes, shared) for name, form in names]
    pair = [k.join([k.buffer(name, F32)[at] for at in owners]) for name in ("first", "second")]
    if search == "ranks":
        found = _ranked(k, columns[0], pair, dtype.symmetric)
    else:
        found = _least_error(k, dtype, columns, pair)
    for n, value in enumerate(found):
        k.buffer("out", F32).store(first + scales * n, value, scales - first)


def _gather(source: Access, boxes: list[list[Value]], shared: tuple[bool, ...]) -> Column:
    """The values of each lane's box."""
    k, spans = source.k, [source.k.parameter(f"span{axis}") for axis in range(len(shared))]

    def walk(inner: list[Index], number: Index) -> Iterator[tuple[list[Index], Index]]:
        if (axis := len(inner)) == len(shared):
            yield inner, number
            return
        for i in k.range(spans[axis]) if shared[axis] else [k.to_index(0)]:
            yield from walk([*inner, i], spans[axis] * number + i)

    column = Column.private(k, MOST_VALUES, len(boxes))
    for inner, number in walk([], 0):
        places = [[s * b + i for s, b, i in zip(spans, box, inner, strict=True)] for box in boxes]
        column[number] = k.join([source.values(Run(at)).cast(F32) for at in places])
    return column


def _ranked(k: Builder, values: Column, ranks: list[Value], magnitudes: bool) -> list[Value]:
    """Found a bit at a time, on integers that sort as the floats do."""

    def floats(key: Value) -> Value:
        return k.where(key < 0, ~key | -(2**31), key).view(F32)

    keys = [k.variable(k.constant(2**31 - 1, I32, values.lanes)) for _ in ranks]
    for bit in k.range(32):
        step = 1 << (31 - bit).cast(U32)
        lower = [(key.value.view(U32) - step).view(I32) for key in keys]
        limits = [floats(each) for each in lower]
        counts = [k.variable(k.constant(0, I32, values.lanes)) for _ in ranks]
        for i in k.range(k.parameter("count")):
            x = abs(values[i]) if magnitudes else values[i]
            for count, limit in zip(counts, limits, strict=True):
                count.value += (x <= limit).cast(I32)
        for key, each, count, rank in zip(keys, lower, counts, ranks, strict=True):
            key.value = k.where(count.value.cast(F32) > rank, each, key.value)
    return [floats(key.value) for key in keys]


def _least_error(
    k: Builder, dtype: Affine, columns: list[Column], ends: list[Value]
) -> list[Value]:
    """Works in units of the largest magnitude, so that nothing overflows."""
    values, count, storage = columns[0], k.parameter("count"), dtype.storage
    unit = k.max(k.max(-ends[0], ends[1]), _TINY)
    for i in k.range(count):
        values[i] = values[i] / unit
    first = [k.min(ends[0], 0) / unit, k.max(ends[1], 0) / unit]
    best, centre = ([k.variable(end) for end in first] for _ in range(2))
    least = k.variable(k.constant(math.inf, F32, values.lanes))
    table = k.table(trials(dtype.symmetric).astype(F32).ravel())
    for trial in k.range(len(trials(dtype.symmetric))):
        moves = (table[3 * trial + 2] > 0).spread(values.lanes)
        for end, found in zip(centre, best, strict=True):
            end.value = k.where(moves, found.value, end.value)
        low, high = (end.value * table[3 * trial + n] for n, end in enumerate(centre))
        if dtype.symmetric:
            scale = k.max(-low, high) * (1 / (storage.max - storage.middle))
            zero = k.constant(storage.middle, F32)
        else:
            scale = (high - low) * (1 / (storage.max - storage.min))
            zero = storage.min - k.call("rint", low / scale)
        total = k.variable(k.constant(0, F32, values.lanes))
        for i in k.range(count):
            square = squared_error(values[i], dtype, scale, zero)
            total.value += square * (columns[1][i] + 1e-9) if columns[1:] else square
        error = total.value * scale * scale
        for end, new in zip(best, (low, high), strict=True):
            end.value = k.where(error < least.value, new, end.value)
        least.value = k.min(error, least.value)
    return [k.clip(end.value * unit, -_HUGE, _HUGE) for end in best]
