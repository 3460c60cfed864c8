"""The kernel that quantizes for the least error of a layer's output, with a row in each lane.

A row's errors `e` cost `e @ H @ e`. Columns are taken in runs, in the order of a factor of `H`:

1. Move a run's values to where they best cancel the errors so far, choose their scales, and round
   them in turn, each making up for those before it. This is GPTQ's rule.
2. Sweep over the runs again, moving one scale or one value at a time to its best storable place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from ..dtypes import Affine, Block, Scalar
from ..dtypes.batch import Batch, Column, inverse, runs, transform
from ..dtypes.levels import Floats
from ..dtypes.search import Group, Store, assign, is_raised, settle_units, stores, unit_of_size
from ..kernel import F32, I32, Builder, Index, Pointer, Type, Value
from ..layout import Layout
from . import access
from .access import Access, Form, Run
from .encode import Work, coordinates, sizes, write

TILE = 8  # columns of a matrix that lie together, and whose sums stay in registers
SCRATCH = 4  # float32 values for each weight
_SWEEPS = (0, 2, 5)
_HEADROOM = 1.04  # of a block's units, because feedback moves values outwards too

# The storable value that is nearest to a target, for the column at some position in the order.
Nearest: TypeAlias = Callable[[Index, Value], Value]


def calibrating(
    values: Layout, grid: Layout, effort: int, run: int, rows: range, lanes: int
) -> Work:
    """`grid` lays out the result. Unless that has blocks, "out" receives float32 values."""
    scalars = sizes(values) | access.scalars("values", values) | access.scalars("grid", grid)
    scalars |= {"first": rows.start, "last": rows.stop - 1, "columns": values.shape[-1]}
    scalars["sweeps"] = _SWEEPS[effort]
    buffers = ["out", "fault", "scratch", "order", "costs", "factor", "hessian"]
    buffers += access.buffers("values", values.dtype) + access.buffers("grid", grid.dtype)
    args = effort if isinstance(grid.dtype, Block) else 0, run, *map(access.form, (values, grid))
    return Work(calibrate, args, -(-len(rows) // lanes), values.shape[-1] ** 2, buffers, scalars)


@dataclass(frozen=True)
class Matrix:
    """A square matrix, stored as strips of `tile` columns."""

    data: Pointer
    size: Value
    tile: int

    def strip(self, row: Index, column: Index) -> Pointer:
        """A row's entries from a column that starts a strip."""
        return self.data + (self.size * column + row * self.tile)

    def diagonal(self, at: Value) -> Value:
        return self.strip(at, at - at % self.tile)[at % self.tile]

    def products(self, vector: Column, first: Index, count: Index, column: Index) -> list[Value]:
        """The vector times `count` rows from `first`, for one strip."""
        k = self.data.k
        sums = [k.variable(k.constant(0, F32, vector.lanes)) for _ in range(self.tile)]
        for i in k.range(count):
            entries, factor = self.strip(first + i, column), vector[i]
            for j, total in enumerate(sums):
                total.value = k.mad(entries[j], factor, total.value)
        return [total.value for total in sums]

    def multiply(self, out: Column, vector: Column, first: Index, count: Index, at: Value) -> None:
        """The same for all the columns of the run that starts `at`."""
        for start in self.data.k.range(0, out.size, self.tile):
            for j, total in enumerate(self.products(vector, first, count, at + start)):
                out[start + j] = total


class Rows:
    """A work-item's rows. `values` are in their own order, and `errors` in the factor's."""

    def __init__(self, k: Builder, item: Value, lanes: int, run: int, source: Form) -> None:
        self.k, self.item, self.lanes, self.run = k, item, lanes, run
        self.length, self._rank = k.parameter("columns"), len(source.strides)
        self._free = k.buffer("scratch", F32) + item * (SCRATCH * lanes) * self.length
        self.values, self.errors = self.allocate(self.length), self.allocate(self.length)
        self.order, tile = k.buffer("order", I32), math.gcd(run, TILE)
        self.factor = Matrix(k.buffer("factor", F32), self.length, tile)
        self.hessian = Matrix(k.buffer("hessian", F32), self.length, tile)
        for _, place, element in self.elements():
            self.values.data[place] = Access(k, "values", source).values(element).cast(F32)

    def allocate(self, size: Value, type: Type = F32) -> Column:
        start, self._free = self._free, self._free + size * self.lanes
        return Column(start.view(type), 0, self.lanes)

    def private(self) -> Column:
        return Column.private(self.k, self.run, self.lanes)

    def number(self, lane: Index) -> Value:
        """A lane's row. Spare lanes repeat the last."""
        k = self.k
        return k.min(k.parameter("first") + self.item * self.lanes + lane, k.parameter("last"))

    def elements(self) -> Iterator[tuple[Value, Value, Run]]:
        """Each value's number in the tensor, its place in a column's data, and its coordinates."""
        for lane in self.k.range(self.lanes):
            row = self.number(lane)
            outer = coordinates(self.k, row, self._rank - 1)[: self._rank - 1]
            for i in self.k.range(self.length):
                yield row * self.length + i, i * self.lanes + lane, Run([*outer, i])

    def column(self, position: Index) -> Value:
        return self.k.to_index(self.order[position])

    def rounded(self, position: Index) -> Value:
        return self.values[self.column(position)] - self.errors[position]

    def round_in_turn(self, at: Value, targets: Column, nearest: Nearest, misses: Column) -> Value:
        """Round a run, note by how much each target is missed, and return the cost."""
        k, factor = self.k, self.factor
        cost = k.variable(k.constant(0, F32, self.lanes))
        for start in k.range(0, self.run, factor.tile):
            first, owed = at + start, factor.products(misses, at, start, at + start)
            for i in range(factor.tile):
                target = targets[start + i]
                value = nearest(first + i, target + owed[i])
                misses[start + i] = miss = target - value
                rest = miss + owed[i]
                cost.value = k.mad(rest * k.buffer("costs", F32)[first + i], rest, cost.value)
                for j in range(i + 1, factor.tile):
                    owed[j] = k.mad(factor.strip(first + i, first)[j], miss, owed[j])
        return cost.value

    def descend(self, at: Value, slopes: Column, nearest: Nearest) -> None:
        """Move each value of a run to its best place, given `H @ e` for its columns."""
        k, hessian = self.k, self.hessian
        for i in k.range(self.run):
            old = self.rounded(at + i)
            new = nearest(at + i, k.mad(slopes[i], 1 / hessian.diagonal(at + i), old))
            self.errors[at + i] = self.values[self.column(at + i)] - new
            for start in k.range(i - i % hessian.tile, self.run, hessian.tile):
                entries = hessian.strip(at + i, at + start)
                for j in range(hessian.tile):
                    slopes[start + j] = k.mad(entries[j], old - new, slopes[start + j])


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
            settle_units(self._block(block), *ideals, k.constant(_HEADROOM, F32))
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
            batch.forgive()
            write(batch, lambda lane, block=block: self.rows.number(lane) * self.blocks + block)


def _dot(a: Column, b: Column) -> Value:
    k = a.data.k
    total = k.variable(k.constant(0, F32, a.lanes))
    for x, y in runs(a, b):
        for i in range(x.size):
            total.value = k.mad(x[i], y[i], total.value)
    return total.value


def calibrate(
    k: Builder, item: Value, lanes: int, effort: int, run: int, source: Form, result: Form
) -> None:
    rows, dtype = Rows(k, item, lanes, run, source), result.dtype
    grid = BlockGrid(rows, dtype, effort) if isinstance(dtype, Block) else FixedGrid(rows, result)
    targets, misses, slopes = rows.private(), rows.private(), rows.private()
    for at in k.range(0, rows.length, run):
        rows.factor.multiply(targets, rows.errors, 0, at, at)
        for i in k.range(run):
            targets[i] += rows.values[rows.column(at + i)]
        rows.round_in_turn(at, targets, grid.choose(at, targets), misses)
        for i in k.range(run):
            rows.errors[at + i] = rows.values[rows.column(at + i)] - (targets[i] - misses[i])
    for _ in k.range(k.parameter("sweeps")):
        for at in k.range(0, rows.length, run):
            rows.hessian.multiply(slopes, rows.errors, 0, rows.length, at)
            rows.descend(at, slopes, grid.refit(at, slopes))
    for position in k.range(rows.length):
        rows.values[rows.column(position)] = rows.rounded(position)
    grid.write()
