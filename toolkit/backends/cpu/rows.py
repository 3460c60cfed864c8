"""The left operand, packed: rows of a family's elements. A convolution gathers its taps here."""

from __future__ import annotations

from collections.abc import Sequence

from ...dtypes import Scalar
from ...kernel import U8, Index, Pointer, Value, transpose
from ...kernel.llvm import LLVMBuilder
from ..access import Run
from ..operands import Operands
from ..product import Product
from .families import Family
from .workspace import area

ROW_HEADER = 64  # bytes before a packed row, for what its family keeps there


def packed_row(k: LLVMBuilder, i: Index) -> Pointer:
    return area(k, "row", i) + ROW_HEADER


def row_parameters(product: Product) -> dict[str, int]:
    """`a_end` is how far runs may read; `adjoining`, whether a row of taps lies in one piece."""
    a, window = product.a, product.window
    plain = a.dtype.block_size == 1 and a.axes[-1].stride == 1 and not a.axes[-1].scale_stride
    end = a.offset + sum(max((axis.size - 1) * axis.stride, 0) for axis in a.axes) + 1
    adjoining = window and plain and not window.transposed and window.dilation[-1] == 1
    adjoining = adjoining and a.axes[-2].stride == a.shape[-1] and not a.axes[-2].scale_stride
    return {"a_end": end * plain, "adjoining": bool(adjoining)}


class Rows:
    def __init__(self, k: LLVMBuilder, operands: Operands, family: Family) -> None:
        self.k, self.operands, self.family = k, operands, family

    def pack(self, batch: Sequence[Value], first: Value, count: Value, multiple: int) -> None:
        """Pack `count` rows, and zero the rest of the last tile."""
        k, family, operands = self.k, self.family, self.operands
        zeros, turned = k.constant(0, U8, 64), self._pack_turned(batch, first, count)
        for i in k.range(count):
            row = packed_row(k, i)
            if operands.product.spatial:
                self._pack_taps(row, operands.pixel(first + i), [], k.to_index(0))
            else:
                start = k.where(i < turned[0], turned[1], 0)
                self._pack_run(row, [*batch, first + i], operands.K, start)
            for at in k.range(family.row_size(operands.K), k.parameter("row_end"), 64):
                row.store(at, zeros)
            family.close_row(k, operands, row)
        spare = (count + multiple - 1) // multiple * multiple - count
        for at in k.range(0, spare * k.parameter("row_stride"), 64):
            area(k, "row", count).store(at, zeros)  # stale bits could be slow subnormals

    def _pack_turned(self, batch: Sequence[Value], first: Value, count: Value) -> list[Value]:
        """A transposed matrix goes by whole squares. Returns the rows and the depth they cover."""
        k, family, a, side = self.k, self.family, self.operands.a, self.family.panel.lanes
        floats = isinstance(a.dtype, Scalar) and a.dtype.block_size == 1 and family.packs_terms
        if self.operands.product.spatial or not floats or a.form.strides[-2:] != (1, None):
            return [k.to_index(0)] * 2
        rows, depth = count // side * side, self.operands.K // family.run * family.run
        for at in k.range(0, depth, side):
            for i in k.range(0, rows, side):
                runs = [Run([*batch, first + i, at + j], -2, side) for j in range(side)]
                lines = [self.operands.terms(a, run).cast(family.element.word) for run in runs]
                for j, line in enumerate(transpose(lines)):
                    family.place(packed_row(k, i + j), at).store(0, line)
        return [rows, depth]

    def _pack_run(self, to: Pointer, at: Sequence[Index], length: Value, start: Index = 0) -> None:
        """Masks can be slow, so a run reads past its end where the tensor goes on."""
        k, family, operands = self.k, self.family, self.operands
        ahead = operands.a.index([*at, length]) + family.run <= k.parameter("a_end")
        whole = k.where(ahead, length, length // family.run * family.run)
        for i in k.range(start, whole, family.run):
            family.pack(k, operands, Run([*at, i], -1, family.run), family.place(to, i))
        with k.when(whole < length):
            run = Run([*at, whole], -1, family.run, length - whole)
            family.pack(k, operands, run, family.place(to, whole))

    def _pack_taps(self, row: Pointer, pixel: list[Value], taps: list[Value], tap: Value) -> None:
        """A convolution's row: the channels under each tap. Later taps overwrite any excess."""
        k, family, operands = self.k, self.family, self.operands
        axis, channels = len(taps), k.parameter("channels")
        size = operands.window("taps")[axis]
        if axis + 1 < operands.product.spatial:
            for i in k.range(size):
                self._pack_taps(row, pixel, [*taps, i], tap * size + i)
            return
        first, last = (operands.source(axis, pixel[-1], i)[1] for i in (0, size - 1))
        together = k.where(k.parameter("adjoining").ne(0) & first & last, size, 1)
        for i in k.range(0, size, together):
            at, exists = operands.sources(pixel, [*taps, i])
            to = row + family.row_size((tap * size + i) * channels)
            with k.when(exists):
                self._pack_run(to, at, together * channels)
            with k.when(~exists):
                for j in k.range(0, together * channels, family.run):
                    family.place(to, j).store(0, family.padding(k, operands).spread(family.run))
