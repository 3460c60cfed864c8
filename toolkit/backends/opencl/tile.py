"""The register tile: the sums that one work-item keeps. Every strategy is a way to feed it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...dtypes import Scalar
from ...dtypes.scalar import FLOAT16
from ...kernel import I64, U64, Index, Type, Value, transpose
from ...kernel.opencl import OpenCLBuilder
from ..access import Run
from ..operands import Operands
from ..product import Shapeless
from .matrices import Aligned, Reading

F16 = np.dtype("f2")
_MOST_TOTALS_IN_REGISTERS = 64


def wrapping(sums: Type) -> Type:
    """Sums of int64 may wrap on their way, which C allows only to unsigned types."""
    return U64 if sums == I64 else sums


class Arithmetic(NamedTuple):
    """Sums run in `type`, and move to a total of the epilogue's type every `chunk` terms.

    That bounds the rounding error of long float sums, and keeps small integers exact in floats.
    """

    type: Type
    chunk: int = 0
    halved: bool = False  # whether every step rounds to float16, on a device without it


class Design(NamedTuple):
    """All that a product's kernel is compiled for."""

    product: Shapeless
    arithmetic: Arithmetic
    m0: int
    n0: int
    k0: int
    a: Reading
    b: Reading
    out: Reading
    group: tuple[int, int] | None  # the work-group's size, where its members work together
    tail: bool  # whether `k0` might not divide K
    cpu: bool
    split: bool  # whether work-groups share out K


class Spread(NamedTuple):
    """A work-item's rows or columns: runs of neighbours, `pitch` apart."""

    first: Value
    run: int = 1
    pitch: int = 1

    def at(self, i: Index) -> Value:
        return self.first + (i // self.run * self.pitch + i % self.run)


class Patch:
    """A few rows of one side, a few terms deep. Its vectors are read when they are first used."""

    def __init__(self, read: Callable[[int, int], Value], along_k: bool, width: int) -> None:
        self.read, self.along_k, self.width = functools.cache(read), along_k, width
        self._turned = functools.cache(self._turn)

    def vector(self, i: int, j: int, along_k: bool, lanes: int) -> Value:
        """`lanes` terms from row `i` and column `j`, along either axis."""
        if lanes == self.width and along_k == self.along_k:
            return self.read(i, j)
        if lanes == self.width > 4:
            across = i % lanes if along_k else j % lanes
            return self._turned(i - i % lanes, j - j % lanes)[across]
        terms = [self._term(*_along(along_k, i, j, lane)) for lane in range(lanes)]
        return terms[0] if lanes == 1 else terms[0].k.join(terms)

    def _term(self, i: int, j: int) -> Value:
        lane = (j if self.along_k else i) % self.width
        vector = self.read(*_along(self.along_k, i, j, -lane))
        return vector if self.width == 1 else vector[lane]

    def _turn(self, i: int, j: int) -> list[Value]:
        corners = (_along(not self.along_k, i, j, lane) for lane in range(self.width))
        return transpose([self.read(*corner) for corner in corners])


def _along(along_k: bool, i: int, j: int, distance: int) -> tuple[int, int]:
    return (i, j + distance) if along_k else (i + distance, j)


class Tile:
    """`m0` x `n0` sums, in vectors along the columns; or, if `along_k`, a vector for each sum."""

    def __init__(self, operands: Operands, design: Design, lanes: int, along_k: bool) -> None:
        assert isinstance(operands.k, OpenCLBuilder)
        self.k, self.operands, self.design = operands.k, operands, design
        self.lanes, self.along_k, self.type = lanes, along_k, design.arithmetic.type
        self.zero = self.k.constant(0, self.type, lanes)
        places = itertools.product(range(design.m0), range(0, design.n0, 1 if along_k else lanes))
        self.sums = {place: self.k.variable(self.zero) for place in places}
        self.totals = self.k.array(wrapping(operands.epilogue.sums), design.m0 * design.n0)

    def patch(self, read: Callable[[int, int], Value], reading: Reading) -> Patch:
        """The factors for the words that `read` returns."""
        return Patch(lambda i, j: self._factor(reading.held, read(i, j)), *reading[1:3])

    def through_memory(self, rows: Patch) -> Patch:
        """The left side's factors, stored. A CPU broadcasts from memory at no cost."""
        k, m0, k0, along_k = self.k, self.design.m0, self.design.k0, rows.along_k
        room, down, along = k.array(self.type, m0 * k0), *((k0, 1) if along_k else (1, m0))
        for i in range(0, m0, 1 if along_k else rows.width):
            for j in range(0, k0, rows.width if along_k else 1):
                room[i * down + j * along] = rows.read(i, j)
        hidden = room + k.min(self.operands.M, 0)  # or the compiler would shuffle registers instead
        return Patch(lambda i, j: hidden[i * down + j * along], True, 1)

    def _factor(self, held: Scalar, words: Value) -> Value:
        if words.type.kind == "f":  # they are decoded already
            return words.cast(self.type)
        if self.type == F16 and held is FLOAT16:
            return words.view(F16)
        return held.decode(words).cast(self.type)

    def add(self, a: Patch, b: Patch) -> None:
        """Add the products of `k0` terms."""
        deep = self.lanes if self.along_k else 1
        sums = {place: variable.value for place, variable in self.sums.items()}
        for depth in range(0, self.design.k0, deep):
            left = functools.cache(lambda i, j=depth: a.vector(i, j, True, deep).spread(self.lanes))
            right = functools.cache(lambda i, j=depth: b.vector(i, j, self.along_k, self.lanes))
            sums = {(i, j): self._mad(left(i), right(j), sums[i, j]) for i, j in sums}
        for place, variable in self.sums.items():
            variable.value = sums[place]

    def _mad(self, a: Value, b: Value, c: Value) -> Value:
        k = self.k
        result = k.mad(a, b, c) if self.design.cpu or self.type.kind != "f" else k.fma(a, b, c)
        return k.from_half(k.to_half(result)) if self.design.arithmetic.halved else result

    def steps(self, count: Value) -> Iterator[Value]:
        """A run-time loop over steps of `k0`, which leaves the sums in `totals`."""
        k, chunk = self.k, self.design.arithmetic.chunk
        if not chunk:
            yield from k.range(count)
            self._flush(add=False)
            return
        for (i, j), _ in self.sums.items():
            nothing = k.constant(0, self.totals.type, 1 if self.along_k else self.lanes)
            self.totals.store(i * self.design.n0 + j, nothing)
        at_once = max(chunk // self.design.k0, 1)
        for first in k.range(0, k.max(count, 1), at_once):
            yield from k.range(first, k.min(first + at_once, count))
            self._flush(add=True)

    def _flush(self, add: bool) -> None:
        for (i, j), variable in self.sums.items():
            value, at = variable.value.cast(self.totals.type), i * self.design.n0 + j
            value = self.k.fold(operator.add, value) if self.along_k else value
            self.totals.store(at, value + self.totals.load(at, value.lanes) if add else value)
            variable.value = self.zero

    def finish(self, batch: Sequence[Value], rows: Spread, columns: Spread) -> None:
        """Pass the totals that lie inside the result to the epilogue."""
        k, operands, (_, _, width, aligned, even, *_) = self.k, self.operands, self.design.out
        if aligned:
            operands.out.data = Aligned.of(operands.out.data)
        size, n0 = self.design.m0 * self.design.n0, self.design.n0
        if not self.design.cpu:  # unrolled, the totals can stay in registers
            crowded = self.design.arithmetic.chunk and size > _MOST_TOTALS_IN_REGISTERS
            k.statement("#pragma unroll 1" if crowded else "#pragma unroll")
        for at in k.range(0, size, width):
            m, n = rows.at(at // n0), columns.at(at % n0)
            totals = self.totals.load(at, width).cast(operands.epilogue.sums)
            count = k.where(m < operands.M, operands.N - n, 0)
            with k.when(count >= width):
                operands.finish(Run([*batch, m, n], -1, width), totals)
            if not even:
                with k.when((count > 0) & (count < width)):
                    operands.finish(Run([*batch, m, n], -1, width, count), totals)
