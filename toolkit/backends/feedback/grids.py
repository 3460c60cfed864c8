"""The values that calibrated rows may take: settled beforehand, or by scales yet to be chosen."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from ...dtypes import Affine, Block, Scalar
from ...dtypes.batch import Batch, Column, inverse, runs, transform
from ...dtypes.levels import Floats
from ...dtypes.search import Group, Store, assign, is_raised, settle_units, stores, unit_of_size
from ...kernel import F32, I32, Index, Value
from ..access import Access, Form
from ..encode import are_finite, report, write
from .rows import Nearest, Rows

_HEADROOM = 1.04  # of a block's units, because feedback moves values outwards too


class FixedGrid:
    """The storable values of a float type, or of an affine type whose scales are settled."""

    def __init__(self, rows: Rows, form: Form) -> None:
        self.rows, self.dtype = rows, form.dtype
        if isinstance(self.dtype, Affine):
            self.scales, self.zeros = rows.allocate(rows.length), rows.allocate(rows.length)
            for _, place, element in rows.elements():
                scale, zero = Access(rows.k, "grid", form).scales(element)
                self.scales.data[place] = scale
                self.zeros.data[place] = 0 if zero is None else zero.cast(F32)

    def _nearest(self, position: Index, target: Value) -> Value:
        k, dtype, column = self.rows.k, self.dtype, self.rows.column(position)
        if isinstance(dtype, Scalar):
            return Floats(dtype).snap(target, dtype.bits)
        assert isinstance(dtype, Affine)
        scale, zero = self.scales[column], self.zeros[column]
        low, high = dtype.storage.min - zero, dtype.storage.max - zero
        return k.clip(k.call("rint", target / scale), low, high) * scale

    def choose(self, at: Value, targets: Column) -> Nearest:
        return self._nearest

    def refit(self, at: Value, slopes: Column) -> Nearest:
        return self._nearest

    def write(self) -> None:
        for index, place, _ in self.rows.elements():
            self.rows.k.buffer("out", F32)[index] = self.rows.values.data[place]


class _FedGroup(Group):
    """A group that judges scales by what they cost once its values make up for each other."""

    def __init__(
        self, format: Block, rows: Rows, at: Value, targets: Column, raised: Value
    ) -> None:
        weights = rows.private()
        for i in rows.k.range(rows.run):
            weights[i] = rows.k.buffer("costs", F32)[at + i]
        super().__init__(format, targets, weights, raised)
        self._rows, self._at, self._misses = rows, at, rows.private()

    def error(self, scale: Value, offset: Value) -> Value:
        nearest = _nearest(self, scale, offset)
        return self._rows.round_in_turn(self._at, self.values, nearest, self._misses)

    def judge(self, estimate: Value, scale: Value, offset: Value) -> Value:
        if self.format.group_scale:  # the storable neighbours will be judged instead
            return estimate
        return self.k.where(estimate < math.inf, self.error(scale, offset), math.inf)


def _nearest(group: Group, scale: Value, offset: Value) -> Nearest:
    level, code = group.level(scale, offset), group.format.code
    return lambda _, target: group.k.mad(scale, code.snap(level(target)), offset)


class BlockGrid:
    """The storable values of a block format. A run is a group, whose scales are still free."""

    def __init__(self, rows: Rows, format: Block, effort: int) -> None:
        k, self.rows, self.format, self.effort = rows.k, rows, format, effort
        self.batch = batch = Batch(k, format, rows.lanes)
        self.blocks = rows.length // format.block_size
        self.parts = {
            name: replace(rows.allocate(self.blocks * part.size, I32), size=part.size)
            for name, part in batch.parts.items()
            if name not in ("code", "sums")
        }
        largest = k.variable(k.constant(0, F32, rows.lanes))
        ideals = batch.column(batch.groups), batch.column(batch.groups)
        for block in k.range(self.blocks):
            values = rows.values.part(block, format.block_size)
            largest.value = k.max(largest.value, values.magnitude())
            raised = is_raised(format, values)
            for number in k.range(batch.groups):
                group = Group(format, values.part(number, format.group), None, raised)
                ideals[0][number], ideals[1][number] = group.spanning()
            batch.require(are_finite(values))
            settle_units(self._block(block), *ideals, k.constant(1, F32), _HEADROOM)
            report(batch.failed.value, functools.partial(self._number, block))
            batch.forgive()
        self.size = unit_of_size(largest.value)
        for block in k.range(self.blocks):
            values = rows.values.part(block, format.block_size)
            transform(values, lambda x: x / self.size, values)

    def _block(self, number: Value) -> Batch:
        """The batch, looking at one block of the rows."""
        self.batch.values = self.rows.values.part(number, self.format.block_size)
        self.batch.parts |= {name: p.part(number, p.size) for name, p in self.parts.items()}
        return self.batch

    def _locate(self, at: Value) -> tuple[Value, list[Store]]:
        """A run's group within its block, which the batch then looks at."""
        column, format = self.rows.column(at), self.format
        batch = self._block(column // format.block_size)
        return column % format.block_size // format.group, stores(batch, self.size)

    def _levels(self, number: Value, places: list[Store]) -> list[Value]:
        levels = [place.level(self.batch.parts[place.part][number]) for place in places]
        return [*levels, self.rows.k.constant(0, F32, self.rows.lanes)][:2]

    def choose(self, at: Value, targets: Column) -> Nearest:
        number, places = self._locate(at)
        group = _FedGroup(self.format, self.rows, at, targets, places[-1].unit < 0)
        scale, offset = group.ideal(self.effort)
        codes = group.stored(places, scale, offset, self.effort)
        for place, code in zip(places, codes, strict=True):
            self.batch.parts[place.part][number] = code
        return _nearest(group, *self._levels(number, places))

    def refit(self, at: Value, slopes: Column) -> Nearest:
        """Move the scale, then the offset, to its best storable value for the present codes."""
        rows, k, (number, places) = self.rows, self.rows.k, self._locate(at)
        direction, response = rows.private(), rows.private()
        group = Group(self.format, direction, None)
        level = group.level(*self._levels(number, places))
        for place in places:
            for i in k.range(rows.run):
                code = self.format.code.snap(level(rows.rounded(at + i)))
                direction[i] = code if place is places[0] else k.constant(1, F32)
            rows.hessian.multiply(response, direction, at, rows.run, at)
            step = _dot(direction, slopes) * inverse(_dot(direction, response))
            codes = self.batch.parts[place.part]
            old = place.level(codes[number])
            codes[number] = place.number.encode((old + step) * inverse(place.unit))
            moved = old - place.level(codes[number])
            for i in k.range(rows.run):
                rows.errors[at + i] = k.mad(moved, direction[i], rows.errors[at + i])
                slopes[i] = k.mad(moved, response[i], slopes[i])
        return _nearest(group, *self._levels(number, places))

    def write(self) -> None:
        k, per_size = self.rows.k, 1 / self.size
        for block in k.range(self.blocks):
            batch = self._block(block)
            for number in k.range(batch.groups):
                assign(batch, number, per_size)
            batch.add_up(batch.scales(0)[0])
            write(batch, functools.partial(self._number, block))
            batch.forgive()

    def _number(self, block: Value, lane: Index) -> Value:
        return self.rows.number(lane) * self.blocks + block


def _dot(a: Column, b: Column) -> Value:
    k = a.data.k
    total = k.variable(k.constant(0, F32, a.lanes))
    for x, y in runs(a, b):
        for i in range(x.size):
            total.value = k.mad(x[i], y[i], total.value)
    return total.value
