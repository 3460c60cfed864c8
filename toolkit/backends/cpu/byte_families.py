"""The families that multiply bytes: exact integers, and quantized weights."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain

from ...dtypes import Affine, Scalar
from ...kernel import F32, I8, I16, I32, Index, Pointer, Type, Value
from ...kernel.llvm import LLVMBuilder
from ..access import Access, Run, storage
from ..operands import Operands
from . import simd
from .code_panels import CodePanel
from .families import Family, Sums
from .panels import BYTES, UNIT, DensePanel, magnitude


def _shifted_zero_point(tensor: Access, run: Run, shift: int) -> Value | None:
    """The packed byte that stands for zero, unless that is 0."""
    zero_point = tensor.scales(run)[1] if isinstance(tensor.dtype, Affine) else None
    if zero_point is None:
        return tensor.k.constant(shift, I32) if shift else None
    return zero_point + shift


def to_bytes(k: LLVMBuilder, values: Value) -> tuple[Value, Value]:
    """A scale, and codes from -127 to 127."""
    largest = k.max(k.fold(k.max, magnitude(values)), 1 << 26).view(F32)
    return largest * (1 / 127), simd.rounded(k, values, 127 / largest)


@dataclass(frozen=True)
class Bytes(Family):
    """Exact integer products: unsigned bytes of `a` by signed bytes of `b`.

    Zero points are settled afterwards, from the sum of each row and each column.
    """

    panel: DensePanel
    element: Scalar = BYTES
    reach: int = 128  # of the bytes of `b`

    @property
    def unit(self) -> int:
        return 4 if self.reach == 128 else 16

    @property
    def sums(self) -> Type:
        return I32

    @property
    def run(self) -> int:
        return 4 * self.panel.lanes

    def _zero_points(self, operands: Operands, run: Run) -> tuple[Value | None, Value | None]:
        (a_run, b_run), a, b = operands.runs(run), operands.a, operands.b
        return (
            _shifted_zero_point(a, a_run, 128 * (storage(a.dtype).min < 0)),
            _shifted_zero_point(b, b_run, -128 * (storage(b.dtype).max > 127)),
        )

    def pack(self, k: LLVMBuilder, operands: Operands, run: Run, to: Pointer) -> None:
        codes = operands.a.words(run).cast(I8)
        to.store(0, codes ^ -128 if storage(operands.a.dtype).min < 0 else codes)

    def padding(self, k: LLVMBuilder, operands: Operands) -> Value:
        zero = self._zero_points(operands, Run([0, 0]))[0]
        return k.constant(0, I8) if zero is None else zero.cast(I8)

    def close_row(self, k: LLVMBuilder, operands: Operands, row: Pointer, length: Value) -> None:
        b, lanes = operands.b.dtype, self.panel.lanes
        if storage(b).max > 127 or (isinstance(b, Affine) and not b.symmetric):
            total = k.variable(k.constant(0, I32, lanes))
            for at in k.range(0, length, self.run):
                dots = simd.ByteDots(k, total.value, 255, 1)
                dots.add((row + at).view(I32).load(0, lanes), k.constant(0x01010101, I32, lanes))
                total.value = dots.total()
            row.view(I32)[-1] = k.fold(Value.__add__, total.value)

    def step(
        self, k: LLVMBuilder, sums: Sums, rows: list[Pointer], panels: list[Pointer], at: Value
    ) -> None:
        dots = [[simd.ByteDots(k, total.value, 255, self.reach) for total in line] for line in sums]
        for i in range(0, self.unit, 4):
            vectors = [self.panel.words(panel, at + i) for panel in panels]
            for row, line in zip(rows, dots, strict=True):
                quad = (row + (at + i)).view(I32)[0].spread(self.panel.lanes)
                for dot, vector in zip(line, vectors, strict=True):
                    dot.add(quad, vector)
        for total, dot in zip(chain(*sums), chain(*dots), strict=True):
            total.value = dot.total()

    def corrected(
        self, operands: Operands, run: Run, sums: Value, row: Pointer, columns: Value
    ) -> Value:
        a_zero, b_zero = self._zero_points(operands, run)
        if a_zero is not None:
            sums -= a_zero * (
                columns if b_zero is None else columns - b_zero * operands.K.cast(I32)
            )
        return sums if b_zero is None else sums - b_zero * row.view(I32)[-1]


@dataclass(frozen=True)
class ScaledBytes(Family):
    """Quantized weights by activations rounded to 8 bits, with a scale for each 32.

    A row's unit holds its scale, for each group what cancels the weights' bias (an integer) or
    multiplies their offset (a float), and then 32 codes. `wide` ones are int16, the even before
    the odd in each quad, for processors that multiply in 16 bits.
    """

    panel: CodePanel
    wide: bool = False

    @property
    def run(self) -> int:
        return UNIT

    def row_size(self, depth: Index) -> Index:
        return depth // UNIT * (12 + UNIT * (1 + self.wide))

    def pack(self, k: LLVMBuilder, operands: Operands, run: Run, to: Pointer) -> None:
        assert self.panel.integers
        values, group = operands.a.values(run).cast(F32), self.panel.group
        scale, codes = to_bytes(k, values)
        to[0] = scale
        if self.wide:
            order = [quad + i for quad in range(0, UNIT, 4) for i in (0, 2, 1, 3)]
            (to + 3).view(I16).store(0, k.clip(codes, -(2**15), 2**15 - 1).cast(I16).shuffle(order))
        else:  # saturating is the cheaper way to narrow
            (to + 3).view(I8).store(0, k.saturate(codes, I8))
        for i in range(UNIT // group):
            total = k.fold(Value.__add__, codes[i * group : (i + 1) * group])
            extra = (total * -self.panel.integers.bias).view(F32)
            to[1 + i] = total.cast(F32) * scale if self.panel.has_offset else extra

    def step(
        self, k: LLVMBuilder, sums: Sums, rows: list[Pointer], panels: list[Pointer], at: Value
    ) -> None:
        weights, lanes, quads = self.panel, self.panel.lanes, self.panel.group // 4
        assert weights.integers
        units = [self.place(row, at) for row in rows]
        for group in range(UNIT // weights.group):
            extras = [unit + (1 + group) for unit in units]
            early = simd.has_byte_dots(k.isa) and not weights.has_offset  # else it holds a register
            firsts = [x.view(I32)[0] if early else k.constant(0, I32) for x in extras]
            top = weights.integers.top
            dots = [[simd.ByteDots(k, x.spread(lanes), top) for _ in panels] for x in firsts]
            for quad in range(group * quads, (group + 1) * quads):
                vectors = [weights.bytes(k, panel, at, quad) for panel in panels]
                for unit, row in zip(units, dots, strict=True):
                    words = range(3 + quad * (1 + self.wide), 3 + (quad + 1) * (1 + self.wide))
                    four = [unit.view(I32)[word].spread(lanes) for word in words]
                    for dot, vector in zip(row, vectors, strict=True):
                        (dot.add_wide if self.wide else dot.add)(vector, *four)
            for j, panel in enumerate(panels):
                scale, offset = weights.byte_scales(panel, at, group)
                for i, unit in enumerate(units):
                    total, whole = sums[i][j].value, dots[i][j].total()
                    if offset is not None:
                        total = k.mad(offset, extras[i][0], total)
                    elif not early:
                        whole += extras[i].view(I32)[0]
                    sums[i][j].value = k.mad(whole.cast(F32) * scale, unit[0], total)
