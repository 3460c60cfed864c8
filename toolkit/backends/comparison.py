"""The kernel that measures how far one flat array is from another, a segment at a time."""

from __future__ import annotations

import math

from ..dtypes import Scalar
from ..kernel import F64, U8, U64, Builder, Value
from ..kernel.value import unsigned
from ..sizes import ceil_div
from .items import Items

SEGMENT = 8192
RESULTS = 8  # float64 numbers for each segment


def comparing(got: Scalar, want: Scalar, size: int) -> Items:
    """The buffer "steps" holds a factor for all values, then a relative and a least step."""
    buffers, items = ["out", "steps", "got", "want"], ceil_div(size, SEGMENT)
    return Items(measure, (got, want), items, SEGMENT // 2, buffers, {"size": size})


def _apart(got: Value, want: Value) -> list[Value]:
    """Both in float64, and their distance. NaN and infinities count only where they differ."""
    k, g, w = got.k, got.cast(F64), want.cast(F64)
    if got.type == want.type and got.type.kind in "iu":  # float64 would lose their low bits
        return [g, w, (unsigned(k.max(got, want)) - unsigned(k.min(got, want))).cast(F64)]
    held = [k.variable(each) for each in (g, w, abs(g - w))]
    odd = ~(abs(g - w) < math.inf)
    with k.when(k.any(odd)):
        same = g.eq(w) | g.ne(g) & w.ne(w)
        held[0].value, held[1].value = (k.where(abs(x) < math.inf, x, 0) for x in (g, w))
        held[2].value = k.where(same, 0, k.where(odd, math.inf, held[2].value))
    return [each.value for each in held]


def measure(k: Builder, item: Value, lanes: int, got: Scalar, want: Scalar) -> None:
    """Write the sums of the squared distances, of `want` squared, `got` squared and their product;
    the greatest distance, distance in steps and magnitude; and the index of the first of those.
    """
    lanes, first = lanes // 2, item * SEGMENT
    stop = k.min(first + SEGMENT, k.parameter("size"))
    factor, relative, least = (k.buffer("steps", F64)[i] for i in range(3))
    totals = [k.variable(k.constant(0, F64, lanes)) for _ in range(RESULTS)]
    sums, peaks, place = totals[:4], totals[4:7], totals[7]

    def take(at: Value, count: Value | None) -> None:
        sides = ("got", got), ("want", want)
        g, w, distance = _apart(
            *(s.decode(s.load(k.buffer(n, U8), at, lanes, count)) for n, s in sides)
        )
        index = k.iota(lanes, F64) + at.cast(F64)
        place.value = k.where(distance > peaks[0].value, index, place.value)
        step = k.max((w.view(U64) & 0x7FF << 52).view(F64) * relative, least)
        for peak, new in zip(
            peaks, (distance, distance / step, k.max(abs(g), abs(w))), strict=True
        ):
            peak.value = k.max(new, peak.value)
        g, w, distance = g * factor, w * factor, distance * factor
        for total, a, b in zip(sums, (distance, w, g, g), (distance, w, g, w), strict=True):
            total.value = k.mad(a, b, total.value)

    whole = stop - (stop - first) % lanes
    for at in k.range(first, whole, lanes):
        take(at, None)
    with k.when(whole < stop):
        take(whole, stop - whole)
    found = [k.fold(Value.__add__, total.value) for total in sums]
    found += [k.fold(k.max, peak.value) for peak in peaks]
    found.append(k.fold(k.min, k.where(peaks[0].value.eq(found[4]), place.value, math.inf)))
    for i, value in enumerate(found):
        k.buffer("out", F64)[item * RESULTS + i] = value
