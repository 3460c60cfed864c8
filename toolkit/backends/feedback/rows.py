"""The rows that a work-item calibrates, and the steps that take the Hessian into account."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from ...dtypes.batch import Column
from ...kernel import F32, I32, Builder, Index, Pointer, Type, Value
from ..access import Access, Form, Run, coordinates

TILE = 8  # columns of a matrix that lie together, and whose sums stay in registers
SCRATCH = 4  # float32 values for each weight

# The storable value that is nearest to a target, for the column at some position in the order.
Nearest: TypeAlias = Callable[[Index, Value], Value]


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
            outer = coordinates(self.k, row, self._rank - 1)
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
