"""A few rows by a block weight that is read where it lies, in bytes. Lanes run along K.

Each row is rounded to 8 bits, with a scale for each piece: a group of the weight, or 32 values.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...dtypes import Block
from ...kernel import F32, I8, I32, Pointer, Value
from ...kernel.llvm import LLVMBuilder
from ..access import Run
from ..operands import Operands
from . import simd
from .byte_families import to_bytes
from .code_panels import Integers, read_codes
from .panels import UNIT
from .workspace import area


class CodeDots:
    def __init__(
        self, k: LLVMBuilder, operands: Operands, integers: Integers, span: int, rows: int
    ) -> None:
        assert isinstance(operands.b.dtype, Block)
        self.k, self.operands, self.integers, self.rows = k, operands, integers, rows
        self.dtype, self.span = operands.b.dtype, span
        self.piece = 16 if self.dtype.group % UNIT else UNIT
        self.pieces, self.lanes = span // self.piece, min(k.isa.lanes, 8)

    def _row(self, name: str, i: int | Value) -> Pointer:
        return area(self.k, name, i).view(I8 if name == "codes" else F32)

    def round_rows(self, batch: Sequence[Value]) -> None:
        k, piece = self.k, self.piece
        for i in k.range(self.rows):
            for at in k.range(0, self.operands.K, piece):
                values = self.operands.a.values(Run([*batch, i, at], -1, piece)).cast(F32)
                scale, codes = to_bytes(k, values)
                self._row("codes", i).store(at, k.saturate(codes, I8))
                self._row("scales", i)[at // piece] = scale
                self._row("totals", i)[at // piece] = k.fold(Value.__add__, codes).cast(F32) * scale

    def _scales(self, index: Value) -> tuple[Value, Value | None]:
        """Of a span's pieces, such that a value is `byte * scale + offset`."""
        k, dtype, (bias, step, *_) = self.k, self.dtype, self.integers
        first = self.operands.b.data + index // dtype.block_size * dtype.block_bytes
        blocks = [first + i * dtype.block_bytes for i in range(self.span // dtype.block_size)]

        def read(part: str) -> Value:
            count = dtype.block_size // dtype.group if "group" in part else 1
            field, lanes = getattr(dtype, part).field, min(count, 4)
            starts = [k.to_index(i) for i in range(0, count, lanes)]
            codes = k.join([field.read(block, at, lanes) for block in blocks for at in starts])
            return codes.shuffle(i * codes.lanes // self.pieces for i in range(self.pieces))

        scale, offset = dtype.scales(read)
        scale = scale * step if step != 1 else scale
        if bias:
            offset = scale * -bias if offset is None else offset - scale * bias
        return scale, offset

    def dots(self, column: list[Value]) -> list[Value]:
        """Each row's product with one column."""
        k, b, lanes, rows = self.k, self.operands.b, self.lanes, range(self.rows)
        sums = [k.variable(k.constant(0, F32, lanes)) for _ in rows]
        offsets = [k.variable(k.constant(0, F32, self.pieces)) for _ in rows]
        for start in k.range(0, self.operands.K, self.span):
            scale, offset = self._scales(b.index([*column, start]))
            those = start // self.piece, self.pieces
            scales = [scale * self._row("scales", i).load(*those) for i in rows]
            for i, total in enumerate(offsets if offset is not None else []):
                total.value = k.mad(offset, self._row("totals", i).load(*those), total.value)
            for at in range(0, self.span, 4 * lanes):
                runs = [Run([*column, start + (at + i)], -1, 16) for i in range(0, 4 * lanes, 16)]
                codes = k.join([read_codes(b, run) for run in runs]).view(I32)
                weights = self.integers.bytes(k, codes)
                for i, total in enumerate(sums):
                    dots = simd.ByteDots(k, k.constant(0, I32, lanes), self.integers.top)
                    dots.add(weights, self._row("codes", i).load(start + at, 4 * lanes).view(I32))
                    factors = scales[i].shuffle((at + 4 * j) // self.piece for j in range(lanes))
                    total.value = k.mad(dots.total().cast(F32), factors, total.value)
        add = Value.__add__
        return [k.fold(add, sums[i].value) + k.fold(add, offsets[i].value) for i in rows]
