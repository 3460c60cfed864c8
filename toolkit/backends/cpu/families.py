"""The arithmetic that products are packed into. A family packs rows of `a` and multiplies tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...dtypes import Scalar
from ...dtypes.scalar import BFLOAT16, FLOAT16, FLOAT32
from ...kernel import F32, I16, I32, U8, U16, Index, Pointer, Type, Value, Variable
from ...kernel.llvm import LLVMBuilder
from ..access import Run
from ..operands import Operands
from . import simd
from .code_panels import CodePanel
from .panels import (
    SHORTS,
    SPAN,
    UNIT,
    DensePanel,
    Extent,
    Panel,
    ScaledPanel,
    bfloat16_words,
    column_totals,
    split,
)

Sums = Sequence[Sequence[Variable]]  # by row, then by panel


@dataclass(frozen=True)
class Family:
    """Plain multiplies and adds. `panel` is what the tile reads."""

    panel: Panel
    element: Scalar = FLOAT32  # of a packed row

    @property
    def sums(self) -> Type:
        return self.element.compute

    @property
    def totals(self) -> Type:
        """What `step` adds up in."""
        return self.sums

    @property
    def unit(self) -> int:
        """The values of K in one turn of the tile's loop."""
        return UNIT if isinstance(self.panel, CodePanel) else 4

    @property
    def run(self) -> int:
        """The values of a row that are packed at once."""
        return self.panel.lanes

    @property
    def packs_terms(self) -> bool:
        """Whether a row's elements are just the terms of the sums."""
        return type(self).pack is Family.pack

    def row_size(self, depth: Index) -> Index:
        return depth * self.element.block_bytes

    def place(self, row: Pointer, at: Index) -> Pointer:
        return (row + self.row_size(at)).view(self.element.word)

    def pack(self, k: LLVMBuilder, operands: Operands, run: Run, to: Pointer) -> None:
        """Store a run of `a`; lanes past its end may get any finite value."""
        to.store(0, operands.terms(operands.a, run).cast(self.element.word))

    def padding(self, k: LLVMBuilder, operands: Operands) -> Value:
        """The element that stands for a convolution's zero."""
        return k.constant(0, self.element.word)

    def close_row(self, k: LLVMBuilder, operands: Operands, row: Pointer, length: Value) -> None:
        """Finish a row whose values are all in place."""

    def step(
        self, k: LLVMBuilder, sums: Sums, rows: list[Pointer], panels: list[Pointer], at: Value
    ) -> None:
        columns = zip(*(self.panel.floats(k, p, at, self.unit) for p in panels), strict=True)
        for i, vectors in enumerate(columns):
            for row, line in zip(rows, sums, strict=True):
                value = self.place(row, at + i)[0]
                for total, vector in zip(line, vectors, strict=True):
                    total.value = self.mad(value, vector, total.value)

    def mad(self, a: Value, b: Value, total: Value) -> Value:
        return a.k.mad(a, b, total)

    def settled(self, totals: Value, row: Pointer, panel: Pointer) -> Value:
        """A chunk's share of the sums."""
        return totals

    def corrected(
        self, operands: Operands, run: Run, sums: Value, row: Pointer, columns: Value
    ) -> Value:
        """The sums that the epilogue expects, from those of the packed operands and totals."""
        return sums


@dataclass(frozen=True)
class HalfSums(Family):
    """Every operand and every sum rounded to float16, as on mobile GPUs: for study, not speed."""

    def mad(self, a: Value, b: Value, total: Value) -> Value:
        def half(value: Value) -> Value:
            return FLOAT16.decode(FLOAT16.encode(value))

        return half(a.k.mad(half(a), half(b), total))


@dataclass(frozen=True)
class Pairs(Family):
    """Dot products of 16-bit numbers, two in each lane."""

    panel: DensePanel

    @property
    def unit(self) -> int:
        return 16 if self.panel.crossed else 8

    def step(
        self, k: LLVMBuilder, sums: Sums, rows: list[Pointer], panels: list[Pointer], at: Value
    ) -> None:
        crossed = self.panel.crossed
        dots = simd.pair_dots if self.totals == I32 else simd.bfloat16_dots
        for first in range(0, self.unit, 4 if crossed else 2):
            places = [at + first, at + first + 2][: 1 + crossed]
            columns = [[self.panel.words(panel, i) for i in places] for panel in panels]
            for row, line in zip(rows, sums, strict=True):
                a = [(row + 2 * i).view(I32)[0].spread(self.panel.lanes) for i in places]
                for total, b in zip(line, columns, strict=True):
                    if crossed:
                        total.value = simd.crossed_dots(k, total.value, a, b)
                    else:
                        total.value = dots(k, total.value, *a, *b)

    def add_up(self, k: LLVMBuilder, row: Pointer, length: Value, to: Pointer) -> None:
        """Store what a row of int16 adds to `crossed_dots`. Zeros follow it, to a whole vector."""
        if self.panel.crossed:
            total = k.variable(k.constant(0, I32, lanes := self.panel.lanes))
            for at in k.range(0, 2 * length, 4 * lanes):
                pairs = (row + at).view(I32).load(0, lanes)
                partners = pairs.shuffle(lane ^ 1 for lane in range(lanes))
                total.value = simd.pair_dots(k, total.value, pairs, partners)
            to[0] = k.fold(Value.__add__, total.value[::2])

    def uncrossed(self, sums: Value, row: Value, columns: Value) -> Value:
        return sums - row - columns if self.panel.crossed else sums


@dataclass(frozen=True)
class Shorts(Pairs):
    """Exact products of int16."""

    element: Scalar = SHORTS

    @property
    def sums(self) -> Type:
        return I32

    @property
    def run(self) -> int:
        return max(2 * self.panel.lanes, self.unit)

    def close_row(self, k: LLVMBuilder, operands: Operands, row: Pointer, length: Value) -> None:
        self.add_up(k, row, length, row.view(I32) + -1)

    def corrected(
        self, operands: Operands, run: Run, sums: Value, row: Pointer, columns: Value
    ) -> Value:
        return self.uncrossed(sums, row.view(I32)[-1], columns)


@dataclass(frozen=True)
class ScaledShorts(Pairs):
    """Any real operands, rounded to int16 with a scale for each chunk of `SPAN`: 12 bits or so.

    A row is packed as floats. Each chunk's codes then take its first half; its scale and its total
    follow.
    """

    panel: ScaledPanel

    @property
    def totals(self) -> Type:
        return I32

    def close_row(self, k: LLVMBuilder, operands: Operands, row: Pointer, length: Value) -> None:
        lanes = self.panel.lanes
        for start in k.range(0, length, SPAN):
            chunk, size = self.place(row, start), k.min(length - start, SPAN)
            extent = Extent(k, lanes)
            for at in k.range(0, size, UNIT):
                for i in range(UNIT // lanes):
                    extent.include(chunk.load(at + i * lanes, lanes), i)
            scale = extent.scale(across_lanes=True)
            for at in k.range(0, size, UNIT):
                chunk.view(I16).store(
                    at, simd.rounded(k, chunk.load(at, UNIT), 1 / scale).cast(I16)
                )
            chunk[SPAN // 2] = scale
            self.add_up(k, chunk.view(U8), size, chunk.view(I32) + (SPAN // 2 + 1))

    def settled(self, totals: Value, row: Pointer, panel: Pointer) -> Value:
        columns = column_totals(panel, totals.lanes)
        steps = self.uncrossed(totals, row.view(I32)[SPAN // 2 + 1], columns).cast(F32)
        k, a, b = totals.k, row.view(F32)[SPAN // 2], self.panel.scales(panel).load(0, totals.lanes)
        return steps * k.min(a, b) * k.max(b, a)  # in this order, only a result can overflow


@dataclass(frozen=True)
class BFloat16(Pairs):
    element: Scalar = BFLOAT16

    def pack(self, k: LLVMBuilder, operands: Operands, run: Run, to: Pointer) -> None:
        to.store(0, bfloat16_words(k, operands.a, run))


@dataclass(frozen=True)
class SplitBFloat16(Family):
    """Each value as two bfloat16; three of the four products give 16 bits. For matrix units."""

    def close_row(self, k: LLVMBuilder, operands: Operands, row: Pointer, length: Value) -> None:
        for at in k.range(0, length, 32):
            values = [self.place(row, at + i).load(0, 16) for i in (0, 16)]
            for i, value in enumerate(values):
                for half, part in enumerate(split(value)):
                    self.place(row, at).view(U16).store(
                        32 * half + 16 * i, simd.to_bfloat16(k, part)
                    )
