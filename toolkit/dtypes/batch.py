"""Blocks on their way to being encoded, one in each vector lane.

Lanes never meet, so a fitter reads like scalar code for one block, and runs at any vector width.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..kernel import BOOL, F32, I32, U32, Builder, Index, Pointer, Type, Value
from ..sizes import ceil_div
from .block import Block, Number
from .scalar import FLOAT32

UNROLL = 8


@dataclass(frozen=True, eq=False)
class Column:
    """An array with a vector for each entry."""

    data: Pointer
    size: int
    lanes: int

    @classmethod
    def private(cls, k: Builder, size: int, lanes: int, type: Type = F32) -> Column:
        return cls(k.array(type, size * lanes), size, lanes)

    def __getitem__(self, index: Index) -> Value:
        return self.data.load(index * self.lanes, self.lanes)

    def __setitem__(self, index: Index, value: Value) -> None:
        self.data.store(index * self.lanes, value.spread(self.lanes))

    def part(self, number: Index, size: int) -> Column:
        """One of the runs of `size` entries."""
        return replace(self, data=self.data + number * (size * self.lanes), size=size)

    def fold(self, combine: Callable[[Value, Value], Value], first: Value) -> Value:
        """Combine entries with their neighbours, earlier ones on the left."""
        total = self.data.k.variable(first.spread(self.lanes))
        for (run,) in runs(self):
            values = [run[i] for i in range(run.size)]
            while len(values) > 1:
                values = [combine(*values[i : i + 2]) for i in range(0, len(values), 2)]
            total.value = combine(total.value, values[0])
        return total.value

    def bounds(self) -> tuple[Value, Value]:
        """The least and the greatest entry."""
        k, first = self.data.k, self[0]
        return self.fold(lambda a, b: k.min(b, a), first), self.fold(k.max, first)

    def magnitude(self) -> Value:
        low, high = self.bounds()
        return self.data.k.max(abs(low), abs(high))

    def extreme(self) -> Value:
        """The first entry of the largest magnitude."""
        k = self.data.k
        return self.fold(lambda a, b: k.where(abs(b) > abs(a), b, a), k.constant(0, F32))


def runs(*columns: Column) -> Iterator[Sequence[Column]]:
    """A run-time loop over equally long columns, in parts that are short enough to unroll."""
    size = columns[0].size
    step = min(size & -size, UNROLL)
    for number in columns[0].data.k.range(size // step):
        yield [column.part(number, step) for column in columns]


def transform(target: Column, function: Callable[[Value], Value], source: Column) -> None:
    for old, new in runs(source, target):
        for i in range(old.size):
            new[i] = function(old[i])


def inverse(value: Value) -> Value:
    """`1 / value`, or 0 where that is infinite."""
    result = 1 / value
    return value.k.where(abs(result) <= FLOAT32.max, result, 0)


class Batch:
    """A fitter reads `values` and `weights`, and fills `parts` with each part's codes."""

    def __init__(self, k: Builder, format: Block, lanes: int) -> None:
        self.k, self.format, self.lanes = k, format, lanes
        self.groups = format.block_size // format.group
        self.values = self.column(format.block_size)
        self.weights: Column | None = None
        self.parts = {part: self.column(count, I32) for part, count in format.entries.items()}
        self.failed = k.variable(k.constant(False, BOOL, lanes))

    def column(self, size: int, type: Type = F32) -> Column:
        return Column.private(self.k, size, self.lanes, type)

    def require(self, condition: Value) -> None:
        self.failed.value = self.failed.value | ~condition

    def forgive(self) -> None:
        self.failed.value = self.k.constant(False, BOOL, self.lanes)

    def require_room(self, number: Number, level: Value) -> None:
        """Fail where a scale or offset is beyond what `number` can store."""
        self.require(abs(level) <= abs(number.ladder).max())

    def store(self, part: str, level: Value) -> None:
        """Round a quantity of the whole block into its part."""
        number = getattr(self.format, part)
        self.require_room(number, level)
        self.parts[part][0] = number.encode(level)

    def scales(self, group: Index) -> tuple[Value, Value | None]:
        """The scale and offset that a decoder will see."""
        return self.format.scales(lambda part: self.parts[part][group if "group" in part else 0])

    def assign(self, group: Index, code: Callable[[Value], Value]) -> None:
        """Give each value of a group its code."""
        size = self.format.group
        transform(self.parts["code"].part(group, size), code, self.values.part(group, size))

    def add_up(self, scale: Value) -> None:
        """Fill in the sums of a format that has some. Its codes are signed bytes."""
        if self.format.sums is None:
            return
        sums, codes = self.parts["sums"], self.parts["code"]
        for i in self.k.range(sums.size):
            run, total = codes.part(i, codes.size // sums.size), self.k.constant(0, I32)
            for j in range(run.size):
                total += run[j] << 24 >> 24
            if self.format.has_scaled_sums:
                self.store("sums", scale * total.cast(F32))
            else:
                sums[i] = total & 0xFFFF

    def words(self) -> list[Value]:
        """The block's bytes, as little-endian words."""
        pieces: list[list[Value]] = [[] for _ in range(ceil_div(self.format.block_bytes, 4))]
        codes, quads = self.parts["code"], self.column(self.format.block_size // 4, I32)
        for i in self.k.range(quads.size):
            a, b, c, d = (codes[4 * i + j] for j in range(4))
            quads[i] = a | b << 8 | c << 16 | d << 24
        for name, column in self.parts.items():
            field, quad = getattr(self.format, name).field, column is codes and quads.__getitem__
            for position, width, bits in field.write(column.__getitem__, column.size, quad or None):
                word, shift = divmod(position, 32)
                pieces[word].append(bits.view(U32) << shift if shift else bits.view(U32))
                if shift + width > 32:
                    pieces[word + 1].append(bits.view(U32) >> 32 - shift)
        zero = self.k.constant(0, U32, self.lanes)
        return [functools.reduce(operator.or_, each or [zero]) for each in pieces]
