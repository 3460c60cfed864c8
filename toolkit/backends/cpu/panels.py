"""The right operand, packed. A panel holds one register's width of columns, for a range of K.

Its lanes run across the columns, so a kernel multiplies them by one broadcast value of `a`.
The end of K holds zeros. Missing columns hold zeros, or repeat the last one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...dtypes import Scalar
from ...dtypes.scalar import BFLOAT16, SCALARS
from ...kernel import F32, I8, I32, U8, U16, U32, Index, Pointer, Type, Value, transpose
from ...kernel.llvm import LLVMBuilder
from ..access import Access, Run, storage
from ..operands import Operands
from . import simd

BYTES, SHORTS = SCALARS["int8"], SCALARS["int16"]
SPAN = 512  # the values of K that share a scale, where both operands become int16
UNIT = 32  # the values of K that are decoded at once


class Source:
    """The columns of `b` that a panel is packed from."""

    def __init__(
        self, operands: Operands, batch: Sequence[Value], first: Value, origin: Index = 0
    ) -> None:
        self.operands, self.b, self.batch, self.first = operands, operands.b, batch, first
        self.columns, self.origin = operands.N - first, origin
        self.across_is_contiguous = self.b.form.strides[-2] == 1

    def along(self, column: Index, at: Index, lanes: int, whole: bool = False) -> Run:
        """A run along K. Unless it is known to be `whole`, it stops at the matrix's edge."""
        n = self.first + self.operands.k.min(column, self.columns - 1)
        return Run([*self.batch, n, at], -1, lanes, None if whole else self.operands.K - at)

    def across(self, at: Index, lanes: int, whole: bool = False) -> Run:
        k = self.operands.k
        count = None if whole else k.where(at < self.operands.K, self.columns, 0)
        return Run([*self.batch, self.first, at], -2, lanes, count)


@dataclass(frozen=True)
class Panel:
    lanes: int

    @property
    def step(self) -> int:
        """Ranges of K start on multiples of this."""
        raise NotImplementedError

    def size(self, depth: Index) -> Index:
        """The bytes for a multiple of `step` values of K."""
        raise NotImplementedError

    def pack(self, k: LLVMBuilder, to: Pointer, source: Source, start: Value, stop: Value) -> None:
        """Fill a range of K, in a panel that begins at the source's `origin`."""
        raise NotImplementedError

    def floats(self, k: LLVMBuilder, panel: Pointer, at: Value, count: int) -> Iterator[Value]:
        """The decoded values for `count` positions of K, in order."""
        raise NotImplementedError

    def unpack(self, k: LLVMBuilder, to: Pointer, kind: Panel, panel: Pointer, size: Value) -> None:
        """Copy `size` positions of K from a panel of another kind."""
        raise NotImplementedError


@dataclass(frozen=True)
class DensePanel(Panel):
    """`[K / depth][lanes][depth]` elements: dot product instructions want whole words.

    Bytes are signed. Integers follow a total for each column: the sum of its bytes, or what its
    int16 add to `crossed_dots`.
    """

    element: Scalar
    crossed: bool = False  # whether it is for `crossed_dots`

    @property
    def depth(self) -> int:
        return {BYTES: 4, SHORTS: 2, BFLOAT16: 2}.get(self.element, 1)

    @property
    def step(self) -> int:
        return self.lanes * self.depth

    def size(self, depth: Index) -> Index:
        return (depth * self.element.block_bytes + 4 * self.element.is_integer) * self.lanes

    @property
    def line_type(self) -> Type:
        return I32 if self.depth > 1 else self.element.word

    def line(self, panel: Pointer, at: Index) -> Pointer:
        return (panel + self.size(at)).view(self.line_type)

    def words(self, panel: Pointer, at: Index) -> Value:
        return self.line(panel, at).load(0, self.lanes)

    def floats(self, k: LLVMBuilder, panel: Pointer, at: Value, count: int) -> Iterator[Value]:
        for i in range(0, count, self.depth):
            words = self.words(panel, at + i)
            yield from (
                simd.bfloat16_halves(words) if self.depth > 1 else [self.element.decode(words)]
            )

    def _elements(self, k: LLVMBuilder, source: Source, run: Run) -> Value:
        b, element = source.b, self.element
        if element is BYTES:
            codes = b.words(run).cast(I8)
            return codes if storage(b.dtype).max <= 127 else run.zero_missing(codes ^ -128)
        if element is BFLOAT16:
            return bfloat16_words(k, b, run)
        if b.dtype is element:
            return b.words(run)
        terms = source.operands.terms(b, run).cast(element.word)
        if element is SHORTS:  # a zero point must not fill the padding
            return run.zero_missing(terms)
        return terms

    def _lines(self, k: LLVMBuilder, source: Source, at: Value, whole: bool) -> list[Value]:
        lanes, depth = self.lanes, self.depth
        if source.across_is_contiguous:
            rows = [
                self._elements(k, source, source.across(at + i, lanes, whole))
                for i in range(self.step)
            ]
            if depth == 1:
                return rows
            wide = [row.view(U8 if depth == 4 else U16).cast(I32) for row in rows]
            placed = [row << i % depth * 32 // depth for i, row in enumerate(wide)]
            return [sum(placed[i + 1 : i + depth], placed[i]) for i in range(0, self.step, depth)]
        width = self.step if source.b.dtype is self.element or self.element is BYTES else lanes

        def column(j: Index) -> Value:
            runs = (source.along(j, at + i, width, whole) for i in range(0, self.step, width))
            elements = k.join([self._elements(k, source, run) for run in runs])
            return elements.view(I32) if depth > 1 else elements

        brief = whole and isinstance(source.b.dtype, Scalar) and source.b.form.strides[-1] == 1
        return transpose([column(j) for j in range(lanes)] if brief else _looped(k, lanes, column))

    def pack(self, k: LLVMBuilder, to: Pointer, source: Source, start: Value, stop: Value) -> None:
        complete = source.operands.K
        if source.across_is_contiguous:
            complete = k.where(source.columns >= self.lanes, complete, 0)
        edge = k.clip(complete // self.step * self.step, start, stop)
        for whole, bounds in ((True, (start, edge)), (False, (edge, stop))):
            for at in k.range(*bounds, self.step):
                for i, line in enumerate(self._lines(k, source, at, whole)):
                    self.line(to, at - source.origin + i * self.depth).store(0, line)
        self.add_up(k, to, start - source.origin, stop - source.origin, start.eq(0))

    def add_up(
        self, k: LLVMBuilder, panel: Pointer, start: Index, stop: Value, afresh: Value | None = None
    ) -> None:
        """Work out the columns' totals for a range of K, or unless `afresh`, add to them."""
        if self.element is not BYTES and not self.crossed:
            return
        zero = k.constant(0, I32, self.lanes)
        before = column_totals(panel, self.lanes)
        total = k.variable(zero if afresh is None else k.where(afresh, zero, before))
        for at in k.range(start, stop, 4):
            line = self.words(panel, at)
            if self.element is BYTES:
                (dots := simd.ByteDots(k, total.value, 1)).add(zero + 0x01010101, line)
                total.value = dots.total()
            else:
                total.value = simd.pair_dots(k, total.value, line, self.words(panel, at + 2))
        panel.view(I32).store(0, total.value)

    def unpack(self, k: LLVMBuilder, to: Pointer, kind: Panel, panel: Pointer, size: Value) -> None:
        for at in k.range(0, size, UNIT):
            self.fill(k, to, at, kind.floats(k, panel, at, UNIT))

    def fill(self, k: LLVMBuilder, to: Pointer, at: Value, values: Iterator[Value]) -> None:
        """Store decoded values for the positions of K from `at`."""
        for i, value in enumerate(values):
            if self.depth == 2:
                value = _shortened(value) >> 16 | _shortened(next(values))
            self.line(to, at + i * self.depth).store(0, value.view(self.line_type))


@dataclass(frozen=True)
class SplitPanel(DensePanel):
    """For each 32 values of K, their nearest bfloat16, and then what that leaves over."""

    def size(self, depth: Index) -> Index:
        return depth * 4 * self.lanes

    def fill(self, k: LLVMBuilder, to: Pointer, at: Value, values: Iterator[Value]) -> None:
        parts = zip(*(split(value) for value in values), strict=True)
        for half, part in enumerate(parts):
            DensePanel(self.lanes, BFLOAT16).fill(k, to, 2 * at + 32 * half, iter(part))


@dataclass(frozen=True)
class ScaledPanel(DensePanel):
    """At most `SPAN` values of K as int16, after a total and a scale for each column."""

    def size(self, depth: Index) -> Index:
        return (2 * depth + 8) * self.lanes

    def scales(self, panel: Pointer) -> Pointer:
        return panel.view(F32) + self.lanes

    def unpack(self, k: LLVMBuilder, to: Pointer, kind: Panel, panel: Pointer, size: Value) -> None:
        lanes, extent = self.lanes, Extent(k, self.lanes)
        held = k.array(F32, SPAN * lanes)
        for at in k.range(0, size, UNIT):
            for i, value in enumerate(kind.floats(k, panel, at, UNIT)):
                held.store((at + i) * lanes, value)
                extent.include(value, i)
        scale = extent.scale()
        self.scales(to).store(0, scale)
        for at in k.range(0, size, 8):
            codes = [
                simd.rounded(k, held.load((at + i) * lanes, lanes), 1 / scale) for i in range(8)
            ]
            for i in range(0, 8, 2):
                self.line(to, at + i).store(0, codes[i] & 0xFFFF | codes[i + 1] << 16)
        self.add_up(k, to, 0, size)


class Extent:
    """The scale that turns up to `SPAN` values into int16 whose Euclidean norm is under 2**15.5.

    By the Cauchy-Schwarz inequality, no dot product of two such vectors overflows int32. No
    value reaches 2**14, so two of them add up within int16.
    """

    def __init__(self, k: LLVMBuilder, lanes: int) -> None:
        self.k, self._largest = k, k.variable(k.constant(0, I32, lanes))
        self._squares = [k.variable(k.constant(0, F32, lanes)) for _ in range(4)]

    def include(self, value: Value, turn: int) -> None:
        k, squares = self.k, self._squares[turn % 4]
        self._largest.value = k.max(self._largest.value, magnitude(value))
        squares.value = k.mad(value, value, squares.value)

    def scale(self, across_lanes: bool = False) -> Value:
        k, largest = self.k, self._largest.value
        squares = sum((each.value for each in self._squares[1:]), self._squares[0].value)
        if across_lanes:
            largest, squares = k.fold(k.max, largest), k.fold(Value.__add__, squares)
        largest = k.max(largest, 1 << 27).view(F32)
        usual = k.max(k.call("sqrt", squares) * (1 / 46000), largest * (1 / 16350))
        squares_fit = (largest > 1e-15) & (largest < 1e15)
        return k.where(squares_fit, usual, largest * (SPAN**0.5 / 46000))


def column_totals(panel: Pointer, lanes: int) -> Value:
    """They mean something only in a panel of integers."""
    return panel.view(I32).load(0, lanes)


def magnitude(value: Value) -> Value:
    """As an integer, so that a NaN is the largest and spreads through a scale."""
    return value.view(I32) & 2**31 - 1


def bfloat16_words(k: LLVMBuilder, tensor: Access, run: Run) -> Value:
    if tensor.dtype is not BFLOAT16:
        return simd.to_bfloat16(k, tensor.values(run).cast(F32))
    simd.report_subnormals(k, words := tensor.words(run))
    return words


def _shortened(value: Value) -> Value:
    """The bits of a near bfloat16. Raising and cutting errs 6% more than rounding, in two steps."""
    return (value * (1 + 2**-8.5)).view(U32) & 0xFFFF0000


def split(value: Value) -> tuple[Value, Value]:
    """Two bfloat16 numbers, still as float32, whose sum holds 16 bits of the value."""
    nearest = _shortened(value).view(F32)
    return nearest, value - nearest


def _looped(k: LLVMBuilder, count: int, make: Callable[[Value], Value]) -> list[Value]:
    """`[make(i) for i in range(count)]` through memory, so that long code is compiled once."""
    for i in k.range(count):
        value = make(i)
        held = k.array(value.type, count * value.lanes)
        held.store(i * value.lanes, value)
    return [held.load(i * value.lanes, value.lanes) for i in range(count)]
