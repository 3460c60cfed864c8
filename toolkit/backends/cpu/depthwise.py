"""Depthwise convolution. A task takes a band of output rows, one slab of channels after another.

It decodes each input row once, into a ring of padded rows in cache, so taps have no edge cases.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from ... import plans
from ...kernel import F32, I32, Index, Pointer, Type, Value, Variable
from ...kernel.llvm import LLVMBuilder
from ...sizes import ceil_div, round_up
from .. import depthwise
from ..access import Run, unravel
from ..operands import EPILOGUE_INPUTS, Operands
from ..product import Product, Shapeless, Window
from . import runtime, schemes, simd, workspace
from .defaults import even_blocks, least_waste

_PRODUCTS_PER_THREAD = 100_000
_MOST_UNROLLED_TAPS = 7
_LONGEST_STAGED = 1 << 15  # words of a row
_Taps: TypeAlias = tuple[int | None, ...]  # for each pixel of a word


class _Design(NamedTuple):
    """What a kernel is compiled for. Knowing the taps of a row, it loads each word only once."""

    type: Type
    depth: int  # the neighbouring pixels in a word: one, or two as int16 for `pair_dots`
    channels: int
    pixels: int
    multiplied: bool
    taps: int  # that are unrolled along a row
    stride: int
    dilation: int

    def meetings(self) -> list[tuple[int, int, _Taps]]:
        """Each word that an output of the tile reads: word, output, and the taps that it meets."""
        met: dict[tuple[int, int], list[int | None]] = {}
        for output, tap in itertools.product(range(self.pixels), range(self.taps)):
            word, place = divmod(output * self.stride + tap * self.dilation, self.depth)
            met.setdefault((word, output), [None] * self.depth)[place] = tap
        return [(*key, tuple(met[key])) for key in sorted(met)]

    def filter_words(self) -> list[_Taps]:
        return list(dict.fromkeys(taps for _, _, taps in self.meetings()))


class _Slab:
    def __init__(self, k: LLVMBuilder, operands: Operands, design: _Design, columns: Run) -> None:
        self.k, self.operands, self.design, self.columns = k, operands, design, columns
        self.zero = k.constant(0, design.type, design.channels)
        register = 4 * k.isa.lanes // design.type.itemsize
        self.lanes = min(design.channels, register)  # of the tile
        for group in k.range(operands.K // design.taps):
            first = group * design.taps
            weights = [depthwise.weights(operands, first + j, columns) for j in range(design.taps)]
            for i, taps in enumerate(design.filter_words()):
                word = self._word([self.zero if j is None else weights[j] for j in taps])
                self._area("filters", group).store(i * design.channels, word)

    def _area(self, name: str, item: Index = 0) -> Pointer:
        return workspace.area(self.k, name, item).view(self.design.type)

    def _word(self, terms: list[Value]) -> Value:
        if self.design.depth == 1:
            return terms[0].cast(self.design.type)
        return terms[0] & 0xFFFF | terms[1] << 16

    def stage(self, image: Value, row: Value) -> None:
        """Decode a row of the padded input."""
        k, design, pitch = self.k, self.design, self.k.parameter("pitch")
        (top, before), (height, width) = map(self.operands.window, ("before", "inputs"))
        line, y, depth = self._area("ring", row % k.parameter("reach")), row - top, design.depth
        width = k.where((y >= 0) & (y < height), width, 0)

        def inner(x: Value) -> Value:
            pixel = [image, y, x - before]
            return depthwise.inputs(self.operands, pixel, self.columns, design.multiplied)

        def outer(x: Value) -> Value:
            terms = k.variable(k.constant(0, self.operands.epilogue.sums, design.channels))
            with k.when((x >= before) & (x < before + width)):
                terms.value = inner(x)
            return terms.value

        def store(word: Value, read: Callable[[Value], Value]) -> None:
            terms = [read(word * depth + i) for i in range(depth)]
            line.store(word * design.channels, self._word(terms))

        left = k.min((before + depth - 1) // depth, pitch)
        right = k.clip((before + width) // depth, left, pitch)
        for word in k.range(left, right):
            store(word, inner)
        for word in k.range(pitch - right + left):
            store(k.where(word < left, word, word - left + right), outer)

    def convolve(self, image: Value, row: Value) -> None:
        k, design, operands, lanes = self.k, self.design, self.operands, self.design.channels
        taps, stride, dilation, outputs = map(
            operands.window, ("taps", "stride", "dilation", "outputs")
        )
        lines, groups = workspace.area(k, "lines").view(k.index), taps[1] // design.taps
        for i in k.range(taps[0]):
            lines[i] = (row * stride[0] + i * dilation[0]) % k.parameter("reach")
        for x in k.range(0, outputs[1], design.pixels):
            for lane in k.range(0, lanes, self.lanes):
                sums = [k.variable(self.zero[: self.lanes]) for _ in range(design.pixels)]
                for i in k.range(taps[0]):
                    for j in [0] if design.taps > 1 else k.range(groups):
                        word = (x * design.stride + j * design.dilation) // design.depth
                        words = self._area("ring", lines[i]) + (word * lanes + lane)
                        self._add_taps(sums, words, self._area("filters", i * groups + j) + lane)
                for p, total in enumerate(sums):
                    self._area("sums").store((x + p) * lanes + lane, total.value)
        m = (image * outputs[0] + row) * outputs[1]
        for x in k.range(outputs[1]):
            run = Run([m + x, self.columns.at[-1]], -1, lanes, self.columns.count)
            operands.finish(run, self._area("sums").load(x * lanes, lanes))

    def _add_taps(self, sums: list[Variable], words: Pointer, filters: Pointer) -> None:
        k, design, kinds = self.k, self.design, self.design.filter_words()
        weights = {
            taps: filters.load(i * design.channels, self.lanes) for i, taps in enumerate(kinds)
        }
        for word, meetings in itertools.groupby(design.meetings(), lambda meeting: meeting[0]):
            terms = words.load(word * design.channels, self.lanes)
            for _, output, taps in meetings:
                if design.depth == 1:
                    sums[output].value = k.mad(terms, weights[taps], sums[output].value)
                else:
                    sums[output].value = simd.pair_dots(k, sums[output].value, terms, weights[taps])


def _slab(work: _Slab, image: Value, top: Value) -> None:
    k, stride = work.k, work.operands.window("stride")[0]
    staged = k.variable(top * stride)
    for row in k.range(top, k.min(top + k.parameter("band"), work.operands.window("outputs")[0])):
        needed = row * stride + k.parameter("reach")
        for each in k.range(k.max(staged.value, row * stride), needed):
            work.stage(image, each)
        staged.value = needed
        work.convolve(image, row)


def _kernel(k: LLVMBuilder, product: Shapeless, design: _Design, ragged: bool) -> None:
    k.unchanging |= EPILOGUE_INPUTS
    operands, lanes, nc = Operands(k, product), design.channels, k.parameter("nc")
    image, band, block = unravel(k.task, [k.parameter("bands"), k.parameter("column_blocks")])
    for n in k.range(block * nc, k.min((block + 1) * nc, operands.N), lanes):
        for count in operands.counts(n, lanes, ragged):
            columns = Run([n], -1, lanes, count)
            _slab(_Slab(k, operands, design, columns), image, band * k.parameter("band"))


def _unstaged(k: LLVMBuilder, product: Shapeless, lanes: int, multiplied: bool) -> None:
    """A task takes a band of output pixels, and reads each tap where it lies."""
    operands, band = Operands(k, product), k.parameter("band")
    for m in k.range(k.task * band, k.min((k.task + 1) * band, operands.M)):
        for n in k.range(0, operands.N, lanes):
            for count in operands.counts(n, lanes):
                depthwise.convolve(operands, m, [Run([m, n], -1, lanes, count)], multiplied)


def _can_pair(product: Product, window: Window) -> bool:
    isa = runtime.isa()
    adjoin = 1 < window.taps[1] <= _MOST_UNROLLED_TAPS and window.dilation[1] == 1
    return adjoin and isa.has("ssse3") and "int16" in schemes.families(product, isa)


def _configure(product: Product, window: Window, chosen: plans.Config) -> plans.Config:
    plans.check(chosen, {
        "channels": [8, 16, 32, 64], "pixels": range(1, 15),
        "band": range(1, 4097), "threads": runtime.ANY_THREADS,
    })  # fmt: skip
    (m, n, k, _), (height, width) = product.sizes, window.outputs
    channels = 32 if n % 32 == 0 else 16 if n > 8 else 8
    pixels = least_waste(width, (4, 6, 8) if _can_pair(product, window) else (4, 7, 8))
    threads = chosen.get("threads", min(runtime.threads(), m * n * k // _PRODUCTS_PER_THREAD + 1))
    bands = max(min(threads // product.a.shape[0], height // 7), ceil_div(height, 14))
    band = ceil_div(height, bands)
    return {"channels": channels, "pixels": pixels, "band": band, "threads": threads} | chosen


class Plan(workspace.Plan):
    def __init__(self, product: Product, chosen: plans.Config) -> None:
        window, (_, n, k, _), images = product.window, product.sizes, product.a.shape[0]
        assert window is not None
        self.config = _configure(product, window, chosen)
        (channels, pixels, band, threads), (height, width) = self.config.values(), window.outputs
        self.space = {
            "channels": [8, 16, 32],
            "pixels": [2, 4, 6, 7, 8, 10],
            "band": [7, 14, 28, 56],
            "threads": runtime.thread_counts(),
        }
        type = F32 if product.bound <= 2**24 else product.epilogue.sums  # exact, and faster
        taps = window.taps[1] if window.taps[1] <= _MOST_UNROLLED_TAPS else 1
        along, depth = (taps, window.stride[1], window.dilation[1]), 1
        if _can_pair(product, window) and pixels * window.stride[1] % 2 == 0:
            type, depth = I32, 2
        design = _Design(type, depth, channels, pixels, n != product.a.shape[-1], *along)
        reach = [(t - 1) * d + 1 for t, d in zip(window.taps, window.dilation, strict=True)]
        width, vector = round_up(width, pixels), channels * type.itemsize
        pitch = ceil_div((width - 1) * window.stride[1] + reach[1], depth)
        if pitch > _LONGEST_STAGED or reach[0] * pitch > 32 * k * width + 4096:  # mostly unread
            band *= 64
            code = runtime.kernel(_unstaged, product.shapeless, channels, design.multiplied)
            scalars = product.scalars | workspace.scalars({}) | {"band": band}
            self.bind(code, product.buffers, scalars, ceil_div(product.sizes[0], band))
            return
        bands = ceil_div(height, band)
        # Threads that write neighbouring channels share cache lines, so they take many at once.
        nc = even_blocks(n, ceil_div(n, ceil_div(threads, images * bands)), 64)
        scalars = product.scalars | workspace.scalars({
            "ring": (reach[0], workspace.odd_lines(pitch * vector)),
            "filters": (k // taps, len(design.filter_words()) * vector),
            "sums": (width, vector),
            "lines": (window.taps[0], 8),
        }) | {
            "pitch": pitch, "reach": reach[0], "band": band, "bands": bands,
            "nc": nc, "column_blocks": ceil_div(n, nc),
        }  # fmt: skip
        code = runtime.kernel(_kernel, product.shapeless, design, n % channels > 0)
        self.bind(code, product.buffers, scalars, images * bands * scalars["column_blocks"])
