"""How kernels read the two sides of a product: in place, or from a reshaped copy.

Both sides are matrices whose rows run along K. A row of the right side is a column of the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from ...dtypes import Affine, Block, DType, Scalar
from ...kernel import U32, Index, Pointer, Type, Value
from ...kernel.opencl import OpenCLBuilder, spell
from ...layout import Layout
from ..access import Access, Run, storage, unravel
from ..blocking import Blocking
from ..operands import Operands
from ..product import Product


def vector_width(size: int, most: int) -> int:
    """The widest vector that divides `size`."""
    return math.gcd(size, most)


def is_aligned(place: Layout, axis: int, width: int) -> bool:
    """Whether every run of `width` along the axis starts on a multiple of its own size."""
    others = [each.stride for each in place.axes if each.size > 1]
    if place.dtype.block_size > 1 or place.axes[axis].stride != 1 or 1 not in others:
        return False
    others.remove(1)
    return all(start % width == 0 for start in (place.offset, *others))


class Aligned(Pointer):
    """Memory whose vectors lie on multiples of their size. GPUs split `vload` into elements."""

    @classmethod
    def of(cls, pointer: Pointer) -> Aligned:
        return cls(pointer.k, pointer.ref, pointer.type, pointer.space)

    def __add__(self, index: Index) -> Aligned:
        return Aligned.of(super().__add__(index))

    def _vector(self, index: Index, lanes: int) -> tuple[str, Type, int]:
        nbytes = lanes * self.type.itemsize
        type = U32 if self.type.itemsize < 4 <= nbytes else self.type
        lanes = nbytes // type.itemsize
        return f"*(__{self.space} {spell(type, lanes)}*){(self + index).ref}", type, lanes

    def load(self, index: Index = 0, lanes: int = 1, count: Index | None = None) -> Value:
        if lanes == 1 or count is not None:
            return super().load(index, lanes, count)
        return cast(OpenCLBuilder, self.k).emit(*self._vector(index, lanes)).view(self.type)

    def store(self, index: Index, value: Value | float, count: Index | None = None) -> None:
        if not isinstance(value, Value) or value.lanes == 1 or count is not None:
            return super().store(index, value, count)
        target, type, _ = self._vector(index, value.lanes)
        cast(OpenCLBuilder, self.k).statement(f"{target} = {value.view(type).ref};")


class Reading(NamedTuple):
    """How a kernel reads one side: `width` terms at a time, as words of `held`."""

    held: Scalar
    along_k: bool
    width: int
    aligned: bool = True
    even: bool = True  # whether no vector straddles the last row
    blocking: Blocking | None = None
    image: bool = False
    raw: bool = False  # whether the copy holds the words of a block format, not its terms


def runs_along_k(product: Product, side: str) -> bool:
    *_, rows, depth = product.layouts[side].axes
    return depth.stride == 1 or rows.stride != 1 or (side == "a" and product.window is not None)


def is_decoded(dtype: DType, sums: Type) -> bool:
    """Whether a reshaped copy would hold a quantized tensor's values, too large to keep."""
    return sums.kind == "f" and not isinstance(dtype, Scalar)


def is_verbatim(dtype: DType, held: Scalar, sums: Type) -> bool:
    """Whether the stored words are the ones to hold."""
    exact = sums.kind != "f" and isinstance(dtype, Affine) and dtype.symmetric
    return dtype is held or (exact and storage(dtype) is held)


def in_place(
    product: Product, side: str, held: Scalar, rows: int, depth: int, most: int
) -> Reading:
    """The widest reading, up to `most` lanes, of patches of `rows` x `depth`."""
    place, along_k = product.layouts[side], runs_along_k(product, side)
    width = vector_width(depth if along_k else rows, most)
    if side == "a" and product.window:
        width = vector_width(place.shape[-1], width)  # a vector stays within one tap
    aligned = is_aligned(place, -1 if along_k else -2, width)
    return Reading(held, along_k, width, aligned, along_k or place.shape[-2] % width == 0)


class InPlace:
    """An operand as the caller stored it, seen through the window if there is one."""

    def __init__(
        self, operands: Operands, side: str, reading: Reading, batch: Sequence[Value]
    ) -> None:
        self.k, self.operands, self.reading, self.batch = operands.k, operands, reading, batch
        self.tensor: Access = getattr(operands, side)
        self.rows = operands.M if side == "a" else operands.N
        self.windowed = side == "a" and operands.product.spatial > 0
        self.is_verbatim = is_verbatim(self.tensor.dtype, reading.held, operands.epilogue.sums)
        if reading.aligned:
            self.tensor.data = Aligned.of(self.tensor.data)

    def read(self, row: Value, column: Value, masked: bool) -> Value:
        """A vector from that place. Past the last row it is junk; past K, zero if `masked`."""
        at, count = self._locate(row, column, masked)
        return self.words(at, None) if count is None else self._leading(at, count)

    def _locate(self, row: Value, column: Value, masked: bool) -> tuple[list[Value], Value | None]:
        k, reading = self.k, self.reading
        count: Value | None = None
        if reading.along_k:
            row = k.min(row, self.rows - 1)
            count = self.operands.K - column if masked else None
        else:
            if reading.even:
                row = k.min(row, self.rows - reading.width)
            if masked or not reading.even:
                count = k.where(column < self.operands.K, self.rows - row, 0)
        if not self.windowed:
            return [*self.batch, row, column], count
        at, exists = self._through_window(row, column)
        return at, k.where(exists, reading.width if count is None else count, 0)

    def _through_window(self, row: Value, column: Value) -> tuple[list[Value], Value]:
        operands = self.operands
        *taps, channel = unravel(column, [*operands.window("taps")[1:], self._channels()])
        pixel, exists = operands.sources(operands.pixel(row), taps)
        return [*pixel, channel], exists

    def _channels(self) -> Value:
        return self.k.max(self.k.parameter("channels"), 1)

    def _leading(self, at: list[Value], count: Value) -> Value:
        k, (held, along_k, width, _, even, *_) = self.k, self.reading
        words = k.variable(k.constant(0, held.word, width))
        with k.when(count >= width):
            words.value = self.words(at, None)
        whole_blocks = isinstance(self.tensor.dtype, Block) and self.tensor.form.strides[-1] == 1
        if width > 1 and not self.windowed and (not whole_blocks if along_k else not even):
            with k.when((count > 0) & (count < width)):
                words.value = k.where(k.iota(width, k.index) < count, self.words(at, count), 0)
        return words.value

    def words(self, at: list[Value], count: Value | None) -> Value:
        held = self.reading.held
        run = Run(at, -1 if self.reading.along_k else -2, self.reading.width, count)
        if self.is_verbatim:
            return self.tensor.words(run)
        return held.encode(self.operands.terms(self.tensor, run).cast(held.compute))

    def patch(self, row: Value, column: Value, masked: bool) -> Callable[[int, int], Value]:
        """A function that reads the vector at a fixed distance from this corner."""
        return lambda i, j: self.read(row + i, column + j, masked)


class Reshaped:
    """An operand that `reshape` has laid out in blocks, padded with zeros."""

    def __init__(self, operands: Operands, side: str, reading: Reading, batch: Value) -> None:
        k, name = operands.k, f"{side}_reshaped"
        assert reading.blocking is not None and isinstance(k, OpenCLBuilder)
        self.k, self.reading, self.blocking = k, reading, reading.blocking
        if reading.image:
            self.image = k.image(name)
        else:
            self.data = Aligned.of(k.buffer(name, reading.held.word))
        self.rows = operands.M if side == "a" else operands.N
        self.first_row, self.line_length = k.parameter(f"{name}_row"), k.parameter(f"{name}_line")
        self.start = (batch - k.parameter(f"{name}_batch")) * k.parameter(f"{name}_stride")

    def position(self, row: Value, column: Value) -> Value:
        return self.start + self.blocking.position(row - self.first_row, column, self.line_length)

    def read(self, row: Value, column: Value, masked: bool) -> Value:
        """As `InPlace.read`, for vectors along K."""
        at = self.position(self.k.min(row, self.rows - 1), column)
        return self.data.load(at, self.reading.width)

    def patch(self, row: Value, column: Value, masked: bool) -> Callable[[int, int], Value]:
        corner = self.position(row, column)
        memory = self.image if self.reading.image else self.data
        return lambda i, j: memory.load(
            corner + self.blocking.position(i, j, 0), self.reading.width
        )


def matrix(operands: Operands, side: str, reading: Reading, batch: Value) -> InPlace | Reshaped:
    if reading.blocking:
        return Reshaped(operands, side, reading, batch)
    return InPlace(operands, side, reading, operands.batch(batch))
