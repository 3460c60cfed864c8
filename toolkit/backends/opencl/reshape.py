"""Copies one side of a product into Arm Compute Library's reshaped layout."""

from __future__ import annotations

import functools
import math
from typing import Any

from ...dtypes import Block, Scalar
from ...dtypes.scalar import SCALARS
from ...kernel import I64, Type, Value
from ...kernel.opencl import OpenCLBuilder
from ...layout import Axis, Layout, layout
from ...sizes import ceil_div, round_up
from .. import access
from ..blocking import Blocking
from ..operands import Operands
from ..product import Epilogue, Product, Shapeless, Window
from . import memory, runtime
from .matrices import InPlace, Reading, Reshaped, in_place, runs_along_k, vector_width
from .tile import Patch

_GROUP = 64


def _reshape(
    k: OpenCLBuilder, product: Shapeless, source: Reading, target: Reading, rows: int, depth: int
) -> None:
    """A work-item moves `rows` x `span` terms, `depth` at a time."""
    operands, batch = Operands(k, product), k.parameter("first_batch") + k.work_item(axis=2)
    del k.parameters["b"], k.parameters["out"]
    matrix = InPlace(operands, "a", source, operands.batch(batch))
    reshaped = Reshaped(operands, "a", target, batch)
    pieces, span, number = k.parameter("pieces"), k.parameter("span"), k.work_item(axis=0)
    if source.along_k:
        row, start = number // pieces * rows, number % pieces * span
    else:
        row, start = number % pieces * rows, number // pieces * span
    row, end = row + reshaped.first_row, k.parameter("padded_k")

    def read(column: Value, i: int, j: int) -> Value:
        return k.where(row + i < operands.M, matrix.read(row + i, column + j, masked=True), 0)

    with k.when(number < k.parameter("items")):
        for column in k.range(start, k.min(start + span, end), depth):
            patch = Patch(functools.partial(read, column), source.along_k, source.width)
            for j in range(0, depth, target.width if target.along_k else 1):
                starts = range(0, rows, 1 if target.along_k else target.width)
                vectors = {i: patch.vector(i, j, target.along_k, target.width) for i in starts}
                with k.when(column + j < end):
                    for i, vector in vectors.items():
                        reshaped.data.store(reshaped.position(row + i, column + j), vector)


def _unroll(k: OpenCLBuilder, product: Shapeless, source: Reading, target: Reading) -> None:
    """For a CPU: a work-item walks one pixel's window, and divides only once."""
    operands, number = Operands(k, product), k.work_item()
    del k.parameters["b"], k.parameters["out"]
    matrix = InPlace(operands, "a", source, [])
    reshaped = Reshaped(operands, "a", target, k.parameter("first_batch"))
    row, channels = reshaped.first_row + number, k.parameter("channels")
    pixel, zero = operands.pixel(k.min(row, operands.M - 1)), k.constant(0, source.held.word)

    def walk(taps: list[Value], first: Value) -> None:
        if len(taps) < product.spatial:
            size = operands.window("taps")[len(taps)]
            for tap in k.range(size):
                walk([*taps, tap], first * size + tap)
            return
        at, exists = operands.sources(pixel, taps)
        for channel in k.range(0, channels, source.width):
            words = k.variable(zero.spread(source.width))
            with k.when(exists):
                words.value = matrix.words([*at, channel], None)
            reshaped.data.store(reshaped.position(row, first * channels + channel), words.value)

    with k.when(number < k.parameter("items")):
        walk([], k.to_index(0))
        for column in k.range(operands.K, k.parameter("padded_k")):
            reshaped.data[reshaped.position(row, column)] = zero


class Reshaper:
    """Reshapes the terms of a side `[..., rows, K]`, or of a window over it, as words of `held`."""

    def __init__(
        self,
        place: Layout,
        shape: tuple[int, ...],
        held: Scalar,
        blocking: Blocking,
        sums: Type = I64,
        window: Window | None = None,
    ) -> None:
        *batch, self.rows, self.depth = shape
        self.place, self.held, self.blocking = place, held, blocking
        self.on = runtime.device(place.device)
        self.line = blocking.shape(self.rows, self.depth)[1]
        self.batches = math.prod(batch)
        # A product with nothing on its right lets `InPlace` read the side, whichever it is.
        nothing = layout(held, (Axis(1, 0), Axis(self.depth, 0)), 0, place.device)
        out = nothing.with_axes(Axis(size, 0) for size in (*batch, self.rows, 1))
        epilogue = Epilogue(sums, False, None, "float", False)
        self.product = Product(place, nothing, out, None, epilogue, "highest", window=window)

    def length(self, rows: int) -> int:
        """The words that a batch of so many rows takes."""
        return self.blocking.shape(rows, self.depth)[0] * self.line

    def nbytes(self, batches: range, rows: range) -> int:
        return len(batches) * self.length(len(rows)) * self.held.word.itemsize

    def scalars(self, side: str, batches: range, rows: range) -> dict[str, int]:
        """What `Reshaped` must know of a copy of those batches and rows."""
        stride = self.length(len(rows)) if len(batches) > 1 else 0
        values = {"row": rows.start, "batch": batches.start, "line": self.line, "stride": stride}
        return {f"{side}_reshaped_{name}": value for name, value in values.items()}

    def launch(self, batches: range, rows: range, index: Type) -> runtime.Launch:
        """It runs on the side's buffers, followed by the copy."""
        blocking, held = self.blocking, self.held
        straight = blocking.along_k and runs_along_k(self.product, "a")
        blocks = isinstance(self.place.dtype, Block)
        nbytes = 64 if self.on.is_cpu or blocks else 16
        square = max(self.on.lanes * (1 + blocks), 8)  # the side of a transposition
        most = min(nbytes // held.word.itemsize, 16 if straight else min(square, 16))
        height = 1 if straight else vector_width(blocking.rows, most)
        source = in_place(self.product, "a", held, height, most, most)
        width = vector_width(blocking.depth, most) if blocking.along_k else height
        target = Reading(held, blocking.along_k, width, blocking=blocking)
        span = most
        if self.on.is_cpu and source.along_k:  # long walks, so that a window's divisions are few
            height = blocking.rows if blocking.rows < 16 and not straight else height
            span, most = 256, max(min(most, 4), source.width, width if target.along_k else 1)
        tall, product = blocking.rows * blocking.together, self.product.shapeless
        padded_k = self.line // tall
        if self.on.is_cpu and product.spatial and straight and width % source.width == 0:
            code = runtime.kernel(self.on, index, _unroll, product, source, target)
            span = max(padded_k, span)
        else:
            code = runtime.kernel(self.on, index, _reshape, product, source, target, height, most)
        down, along = round_up(len(rows), tall) // height, ceil_div(padded_k, span)
        scalars = self.product.scalars | self.scalars("a", batches, rows)
        scalars |= {"M": rows.stop, "first_batch": batches.start, "padded_k": padded_k}
        scalars |= {"items": down * along, "pieces": max(along if source.along_k else down, 1)}
        scalars["span"] = span
        group = code.group(8 if span > most else _GROUP)
        grid = max(ceil_div(down * along, group), 1) * group, 1, len(batches)
        buffers = [*access.buffers("a", self.place.dtype), "a_reshaped"]
        return runtime.Launch(code, buffers, scalars, grid, (group, 1, 1), "pack")


def as_words(place: Layout, word: Scalar) -> Layout:
    """The same memory as unsigned words. Blocks must run along the last axis."""
    size, length = place.dtype.block_size, place.dtype.block_bytes // word.word.itemsize
    *outer, last = (Axis(axis.size, axis.stride // size * length) for axis in place.axes)
    last = last if size == 1 else Axis(last.size // size * length, 1)
    return layout(word, (*outer, last), place.offset // size * length, place.device)


def reshape(place: Layout, data: Any, blocking: Blocking) -> Any:
    """The reshaped copy of `[..., rows, K]`, whose elements take whole bytes."""
    bits = SCALARS[f"uint{8 * place.dtype.block_bytes}"]
    plain = as_words(place, bits)
    reshaper = Reshaper(plain, place.shape, bits, blocking)
    everything = range(reshaper.batches), range(reshaper.rows)
    nbytes = reshaper.nbytes(*everything)
    copy = memory.allocate(place.device, nbytes)
    if nbytes:
        reshaper.launch(*everything, runtime.index_type([plain], nbytes)).run((data, copy))
    return copy
