"""One search for the scales of every block format: `value ~ scale * level + offset`.

1. For each group, try scales and offsets around those that just span its values. Round with each,
   refit by least squares, and keep the best.
2. Where groups store their scales as multiples of the block's, choose that unit.
3. For each group, measure the storable neighbours of the ideal scale and offset.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..kernel import F32, I32, Builder, Index, Value
from .batch import Batch, Column, inverse, runs, transform
from .block import Block, Number
from .candidates import candidates, far_end, is_coarse, may_mirror, neighbours

_LEAST_WEIGHT = 1e-7  # of a group's greatest, so that values without importance still count


class Store(NamedTuple):
    """The part that holds a group's own scale or offset, in multiples of `unit`."""

    part: str
    number: Number
    unit: Value

    def level(self, code: Value) -> Value:
        return self.unit * self.number.levels.decode(code)


class Best:
    """What came with the least error so far."""

    def __init__(self, k: Builder, *first: Value) -> None:
        self._k, self._held = k, [k.variable(value) for value in first]
        self._error = k.variable(k.constant(math.inf, F32, first[0].lanes))

    def offer(self, error: Value, *values: Value) -> None:
        better = error < self._error.value
        for held, value in zip([self._error, *self._held], [error, *values], strict=True):
            held.value = self._k.where(better, value, held.value)

    def values(self) -> list[Value]:
        return [held.value for held in self._held]


class Group:
    """The values that share a scale. They are at most 2 in magnitude, and weights at most 1.

    Offsets that are multiples of a block's share its sign: negative, except in `raised` lanes.
    """

    def __init__(
        self, format: Block, values: Column, weights: Column | None, raised: Value | None = None
    ) -> None:
        self.k, self.format, self.values, self.weights = values.data.k, format, values, weights
        self.zero = self.k.constant(0, F32, values.lanes)
        self.raised = raised

    def _depth(self, effort: int) -> int:
        return effort and effort + (effort == 2 or self.weights is not None)

    def _allows(self, offset: Value) -> Value:
        assert self.raised is not None
        return self.k.where(self.raised, -offset, offset) <= 0

    def _sums(self, count: int, terms: Callable[[Value], Sequence[Value]]) -> list[Value]:
        """With `a, b... = terms(value)`, the weighted sums of `a * b` for each `b`."""
        k = self.k
        totals = [[k.variable(self.zero) for _ in range(count)] for _ in range(2)]
        for values, *weights in runs(self.values, *filter(None, [self.weights])):
            for i in range(values.size):
                first, *others = terms(values[i])
                first = first * weights[0][i] if weights else first
                for total, other in zip(totals[i % 2], others, strict=False):
                    total.value = k.mad(first, other, total.value)
        return [even.value + odd.value for even, odd in zip(*totals, strict=True)]

    def spanning(self) -> tuple[Value, Value]:
        """The scale and offset with which the levels just span the values."""
        k, format, ladder = self.k, self.format, self.format.code.ladder
        if may_mirror(format):
            return self.values.extreme() / far_end(format.code), self.zero
        low, high = self.values.bounds()
        if not format.offset:
            ends = [x / level for x, level in [(low, ladder[0]), (high, ladder[-1])] if level]
            return k.max(k.max(ends[0], ends[-1]), 0), self.zero
        low = k.where(self._allows(low), low, 0) if format.group_offset else low
        scale = (high - low) / (ladder[-1] - ladder[0])
        return scale, low - scale * ladder[0]

    def ideal(self, effort: int) -> Sequence[Value]:
        """The best scale and offset, were they stored exactly."""
        k, format, table = self.k, self.format, candidates(self.format, self._depth(effort))
        scale, offset = self.spanning()
        if not len(table):
            return scale, offset
        best, base, one = Best(k, scale, offset), inverse(scale), self.zero + 1
        weight = mean = self.zero
        if format.offset:
            weight, total = self._sums(2, lambda x: (one, one, x))
            mean = total / weight
        (energy,) = self._sums(1, lambda x: (x - mean,) * 2)
        for i in k.range(len(table) + (0, 0, 2)[effort]):
            # The last rounds start from the best so far.
            row = k.table(table.reshape(-1)) + 2 * k.min(i, len(table) - 1)
            factor = k.variable(base * row[0])
            shift = k.variable(k.mad(-offset, factor.value, row[1]))
            if effort == 2:
                with k.when(i >= len(table)):
                    factor.value = inverse(best.values()[0])
                    shift.value = -best.values()[1] * factor.value
            estimate, *line = self._refit(factor.value, shift.value, weight, mean, energy)
            best.offer(self.judge(estimate, *line), *line)
        return best.values()

    def judge(self, estimate: Value, scale: Value, offset: Value) -> Value:
        """The error by which `ideal` ranks a candidate, given that of its least-squares fit."""
        return estimate

    def _refit(
        self, factor: Value, shift: Value, weight: Value, mean: Value, energy: Value
    ) -> tuple[Value, Value, Value]:
        """Round `factor * x + shift`; give the error, scale and offset of the best line through.

        The sums are over rounding residuals, because sums over the levels would cancel.
        """
        k, format, shifted = self.k, self.format, bool(self.format.offset)

        def terms(x: Value) -> Sequence[Value]:
            level = k.mad(x, factor, shift) if shifted else x * factor
            residual = level - format.code.snap(level)
            return residual, residual, x, self.zero + 1

        square, cross, *total = self._sums(2 + shifted, terms)
        drift = self.zero
        if shifted:
            drift = total[0] * (1 / weight)
            square, cross = square - drift * total[0], cross - mean * total[0]
        covariance = factor * energy - cross
        variance = factor * (covariance - cross) + square
        per_variance = 1 / variance
        scale, error = covariance * per_variance, (energy * square - cross * cross) * per_variance
        sound = (scale * factor > 0) & (scale * factor < 2) & (per_variance > 0)
        if not shifted:
            return k.where(sound, error, math.inf), scale, self.zero
        middle = factor * mean + shift - drift
        offset = mean - scale * middle
        if format.group_offset:  # where its sign is not storable, the best line through zero
            excess = k.where(self._allows(offset), 0, offset)
            share = weight * excess / k.mad(weight * middle, middle, variance)
            error, offset = k.mad(share * excess, variance, error), offset - excess
            scale = k.mad(share, middle, scale)
        return k.where(sound, error, math.inf), scale, offset

    def level(self, scale: Value, offset: Value) -> Callable[[Value], Value]:
        """The function from a value to its level before rounding."""
        factor = inverse(scale)
        return (lambda x: (x - offset) * factor) if self.format.offset else (lambda x: x * factor)

    def error(self, scale: Value, offset: Value) -> Value:
        level, negated = self.level(scale, offset), -scale

        def terms(x: Value) -> Sequence[Value]:
            rest = x - offset if self.format.offset else x
            return (self.k.mad(negated, self.format.code.snap(level(x)), rest),) * 2

        return self._sums(1, terms)[0]

    def stored(
        self, stores: Sequence[Store], scale: Value, offset: Value, effort: int
    ) -> list[Value]:
        """The best codes for the scale, and the offset if there is one."""
        k, ladder = self.k, self.format.code.ladder
        table = neighbours(self.format, self._depth(effort))
        per_unit = [inverse(store.unit) for store in stores]

        def moved(moves: Sequence[Value | None]) -> list[Value]:
            codes = [stores[0].number.encode(scale * per_unit[0], moves[0])]
            if self.format.offset:  # which keeps the middle level in its place
                centred = offset + (scale - stores[0].level(codes[0])) * ladder.mean()
                codes.append(stores[1].number.encode(centred * per_unit[1], moves[1]))
            return codes

        if is_coarse(self.format):
            scale = stores[0].level(_covering(stores[0].number, scale * per_unit[0]))
        if len(table) == 1:
            return moved([None, None])
        best = Best(k, *[k.constant(0, I32, self.zero.lanes)] * len(stores))
        for i in k.range(len(table)):
            row = k.table(table.reshape(-1)) + 2 * i
            codes = moved([row[0], row[1]])
            levels = [*map(Store.level, stores, codes), self.zero]
            best.offer(self.error(*levels[:2]), *codes)
        return best.values()


def _covering(number: Number, level: Value) -> Value:
    """The code of the nearest level, or of the next where that would clip noticeably."""
    short = abs(number.snap(level)) < abs(level) * (1 - 2**-8)
    return number.encode(level, short.cast(I32))


def _kinds(format: Block) -> list[tuple[str, Number | None, Number | None]]:
    """For the scale, and the offset if there is one: the block's number and the groups'."""
    kinds = ["scale", "offset"][: 1 + bool(format.offset)]
    return [(kind, getattr(format, kind), getattr(format, f"group_{kind}")) for kind in kinds]


def settle_units(
    batch: Batch, scales: Column, offsets: Column, size: Value, headroom: float = 1
) -> None:
    """Store the block's own scale and offset, where the groups have theirs beside them."""
    for (kind, shared, each), ideals in zip(_kinds(batch.format), (scales, offsets), strict=False):
        level, outer = ideals.extreme() * size, shared or each
        assert outer is not None
        if shared and each:
            batch.parts[kind][0] = _covering(shared, level * headroom / far_end(each))
            level /= far_end(each)
        batch.require_room(outer, level)


def stores(batch: Batch, size: Value) -> list[Store]:
    """Where the groups keep their scales and offsets, for values in units of `size`."""
    found = []
    for kind, shared, each in _kinds(batch.format):
        unit = shared.levels.decode(batch.parts[kind][0]) if shared and each else 1
        number = each or shared
        assert number is not None
        found.append(Store(f"group_{kind}" if each else kind, number, unit / size))
    return found


def unit_of_size(magnitude: Value) -> Value:
    """A power of two near the largest value. In that unit, no square overflows."""
    return magnitude.k.clip(magnitude.view(I32) & 0x7F800000, 1 << 23, 253 << 23).view(F32)


def is_raised(format: Block, block: Column) -> Value | None:
    """Whether a block's offsets should be positive, where they share a sign."""
    return block.bounds()[0] > 0 if format.group_offset else None


def search(batch: Batch, effort: int) -> None:
    k, format = batch.k, batch.format
    size = unit_of_size(batch.values.magnitude())
    per_size = 1 / size
    transform(batch.values, lambda x: x * per_size, batch.values)

    raised = is_raised(format, batch.values)

    def group(number: Index) -> Group:
        weights = batch.weights and batch.weights.part(number, format.group)
        return Group(format, batch.values.part(number, format.group), weights, raised)

    scales, offsets = batch.column(batch.groups), batch.column(batch.groups)
    for number in k.range(batch.groups):
        if weights := group(number).weights:
            _normalise(weights)
        scales[number], offsets[number] = group(number).ideal(effort)
    settle_units(batch, scales, offsets, size)
    places = stores(batch, size)
    for number in k.range(batch.groups):
        codes = group(number).stored(places, scales[number], offsets[number], effort)
        for place, code in zip(places, codes, strict=True):
            batch.parts[place.part][number] = code
        assign(batch, number, per_size)
    batch.add_up(batch.scales(0)[0])


def _normalise(weights: Column) -> None:
    factor = inverse(weights.magnitude())
    transform(weights, lambda weight: factor.k.max(weight * factor, _LEAST_WEIGHT), weights)


def assign(batch: Batch, number: Index, per_size: Value) -> None:
    """Give a group's values their nearest codes under the stored scales."""
    scale, offset = batch.scales(number)
    group = Group(batch.format, batch.values, None)
    level = group.level(scale * per_size, group.zero if offset is None else offset * per_size)
    batch.assign(number, lambda x: batch.format.code.encode(level(x)))
