"""The kernel that affine scales are fitted with: two statistics of the values under each scale.

A work-item reduces one segment of the last axis, all of whose values share a scale.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..dtypes import Affine
from ..kernel import F32, I32, Builder, Value
from ..layout import Layout
from . import access
from .access import Access, Form, Run
from .encode import Work, coordinates, sizes


def measuring(
    statistic: str, dtype: Affine, inputs: Sequence[Layout], scales: Layout, length: int
) -> Work:
    """`inputs` are the values and perhaps their importance; `scales` lays out tables over them."""
    *outer, row = scales.shape
    segments = -(-row // length)
    scalars = sizes(scales) | access.scalars("table", scales)
    scalars |= {f"size{len(outer)}": segments, "row": row, "length": length}
    buffers = ["out", "first", "second"]
    for name, layout in zip(["values", "weights"], inputs, strict=False):
        scalars |= access.scalars(name, layout)
        buffers += access.buffers(name, layout.dtype)
    args = statistic, dtype, length % 16 == 0 or segments == 1, *map(access.form, inputs)
    return Work(measure, args, math.prod(outer) * segments, 10 + length // 8, buffers, scalars)


def measure(
    k: Builder, item: Value, lanes: int, statistic: str, dtype: Affine, aligned: bool, *forms: Form
) -> None:
    """Write two numbers for the segment, given its entries `a` and `b` in two tables.

    "bounds": the least and greatest value; NaN and infinity give an infinite greatest.
    "counts": how many values are at most `a`, and at most `b`.
    "magnitudes": the same for magnitudes.
    "error": the weighted squared error, in steps, with scale `a` and zero point `b`.
    """
    lanes, rank, length = lanes if aligned else 1, len(forms[0].strides), k.parameter("length")
    *outer, segment = at = coordinates(k, item, rank)
    entry = sum(k.parameter(f"table_stride{axis}") * at[axis] for axis in range(rank))
    a, b = k.buffer("first", F32)[entry], k.buffer("second", F32)[entry]
    starts = (math.inf, -math.inf) if statistic == "bounds" else (0, 0)
    combine = (k.min, k.max) if statistic == "bounds" else (Value.__add__,) * 2
    totals = [k.variable(k.constant(start, F32, lanes)) for start in starts]

    def take(run: Run) -> None:
        x = Access(k, "values", forms[0]).values(run).cast(F32)
        if statistic == "bounds":
            terms = x, k.where(abs(x) < math.inf, x, math.inf)
        elif statistic == "error":
            level = x * (1 / a)
            low, high = dtype.storage.min - b, dtype.storage.max - b
            error = level - k.clip(k.call("rint", level), low, high)
            weight = Access(k, "weights", forms[1]).values(run) if forms[1:] else 1
            terms = error * error * weight, error * error
        else:
            x = abs(x) if statistic == "magnitudes" else x
            terms = (x <= a).cast(F32), (x <= b).cast(F32)
        for total, join, term, start in zip(totals, combine, terms, starts, strict=True):
            if run.count is not None:
                term = k.where(k.iota(lanes) < k.to_index(run.count).cast(I32), term, start)
            total.value = join(total.value, term)

    first = segment * length
    for i in k.range(0, length, lanes):
        left = k.min(length, k.parameter("row") - first) - i
        with k.when(left >= lanes):
            take(Run([*outer, first + i], -1, lanes))
        if lanes > 1:
            with k.when((left > 0) & (left < lanes)):
                take(Run([*outer, first + i], -1, lanes, left))
    for i, (total, join) in enumerate(zip(totals, combine, strict=True)):
        k.buffer("out", F32)[2 * item + i] = k.fold(join, total.value)
