"""The left operand, packed: rows of a family's elements. A convolution gathers its taps here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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


class _Stretch(NamedTuple):
    row: Value
    length: Value
    pixel: list[Value]  # the first
    inside: Value  # whether all taps along the last axis exist


class Rows:
    def __init__(self, k: LLVMBuilder, operands: Operands, family: Family) -> None:
        self.k, self.operands, self.family = k, operands, family

    def pack(self, batch: Sequence[Value], first: Value, count: Value, multiple: int) -> None:
        """Pack `count` rows, and zero the rest of the last tile."""
        k, family, operands = self.k, self.family, self.operands
        zeros, turned = k.constant(0, U8, 64), self._pack_turned(batch, first, count)
        if operands.product.spatial:
            self._pack_pixels(first, count)
        for i in k.range(count):
            row = packed_row(k, i)
            if not operands.product.spatial:
                at, start = [*batch, first + i], k.where(i < turned[0], turned[1], 0)
                for j, left in self._runs(start, self._whole(at, operands.K), operands.K):
                    run = Run([*at, j], -1, family.run, left)
                    family.pack(k, operands, run, family.place(row, j))
            for byte in k.range(family.row_size(operands.K), k.parameter("row_end"), 64):
                row.store(byte, zeros)
            family.close_row(k, operands, row, operands.K)
        spare = (count + multiple - 1) // multiple * multiple - count
        for byte in k.range(0, spare * k.parameter("row_stride"), 64):
            area(k, "row", count).store(byte, zeros)  # stale bits could be slow subnormals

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

    def _whole(self, at: Sequence[Index], length: Value) -> Value:
        """How much of a length needs no masks. They can be slow, so a run reads past its end."""
        k, run = self.k, self.family.run
        ahead = self.operands.a.index([*at, length]) + run <= k.parameter("a_end")
        return k.where(ahead, length, length // run * run)

    def _runs(self, start: Index, whole: Value, length: Value) -> Iterator[tuple[Value, Any]]:
        """A loop over the start and the count of each run."""
        for i in self.k.range(start, whole, self.family.run):
            yield i, None
        with self.k.when(whole < length):
            yield whole, length - whole

    def _pack_pixels(self, first: Value, count: Value) -> None:
        """By stretches of neighbouring pixels for which the same taps exist."""
        k, operands = self.k, self.operands
        stride, inputs, outputs = (operands.window(x)[-1] for x in ("stride", "inputs", "outputs"))
        done = k.variable(k.to_index(0))
        with k.repeat() as again:
            pixel = operands.pixel(first + done.value)
            ends = [operands.source(-1, pixel[-1], i) for i in (0, operands.window("taps")[-1] - 1)]
            inside = ends[0][1] & ends[1][1]
            if operands.product.transposed:
                inside &= stride.eq(1)
            room = (inputs - 1 - k.max(ends[0][0], ends[1][0])) / stride + 1
            length = k.min(k.where(inside, k.min(room, outputs - pixel[-1]), 1), count - done.value)
            self._pack_taps(_Stretch(done.value, length, pixel, inside), [], k.to_index(0))
            done.value += length
            again.value = done.value < count

    def _pack_taps(self, stretch: _Stretch, taps: list[Value], tap: Value) -> None:
        """A convolution's row: the channels under each tap. Later taps overwrite any excess."""
        k, family, operands = self.k, self.family, self.operands
        axis, channels = len(taps), k.parameter("channels")
        size, stride = operands.window("taps")[axis], operands.window("stride")[axis]
        if axis + 1 < operands.product.spatial:
            for i in k.range(size):
                self._pack_taps(stretch, [*taps, i], tap * size + i)
            return
        together = k.where(k.parameter("adjoining").ne(0) & stretch.inside, size, 1)
        for i in k.range(0, size, together):
            (*outer, x), exists = operands.sources(stretch.pixel, [*taps, i])
            to, length = family.row_size((tap * size + i) * channels), together * channels
            with k.when(exists):
                ends = x, x + (stretch.length - 1) * stride
                whole = k.min(*(self._whole([*outer, end], length) for end in ends))
                for j, count in self._runs(0, whole, length):
                    for p in k.range(stretch.length):
                        run = Run([*outer, x + p * stride, j], -1, family.run, count)
                        place = family.place(packed_row(k, stretch.row + p) + to, j)
                        family.pack(k, operands, run, place)
            with k.when(~exists):
                for j in k.range(0, length, family.run):
                    for p in k.range(stretch.length):
                        place = family.place(packed_row(k, stretch.row + p) + to, j)
                        place.store(0, family.padding(k, operands).spread(family.run))
