"""Depthwise convolution. A task takes a band of output rows, one slab of channels after another.

It decodes each input row once, into a ring of padded rows in cache, so taps have no edge cases.
"""

from __future__ import annotations

from typing import NamedTuple

from ... import plans
from ...kernel import F32, Pointer, Type, Value, Variable
from ...kernel.llvm import LLVMBuilder
from .. import depthwise
from ..access import Run
from ..operands import EPILOGUE_INPUTS, Operands, unravel
from ..product import Product, Shapeless, Window
from . import runtime, workspace
from .defaults import even_blocks, least_waste
from .pool import MAX_THREADS

_PRODUCTS_PER_THREAD = 100_000
_MOST_UNROLLED_TAPS = 7


class _Design(NamedTuple):
    """What a kernel is compiled for. Knowing the taps of a row, it loads each pixel only once."""

    type: Type
    channels: int
    pixels: int
    multiplied: bool
    taps: int  # that are unrolled along a row
    stride: int
    dilation: int


class _Slab:
    def __init__(self, k: LLVMBuilder, operands: Operands, design: _Design, columns: Run) -> None:
        self.k, self.operands, self.design, self.columns = k, operands, design, columns
        self.filters = workspace.area(k, "filters").view(design.type)
        self.zero = k.constant(0, design.type, design.channels)
        for tap in k.range(operands.K):
            weights = depthwise.weights(operands, tap, columns)
            self.filters.store(tap * design.channels, weights.cast(design.type))

    def line(self, row: Value) -> Pointer:
        return workspace.area(self.k, "ring", row % self.k.parameter("reach")).view(
            self.design.type
        )

    def stage(self, image: Value, row: Value) -> None:
        """Decode a row of the padded input."""
        k, lanes, pitch = self.k, self.design.channels, self.k.parameter("pitch")
        before, inputs = self.operands.window("before"), self.operands.window("inputs")
        line, y, left = self.line(row), row - before[0], k.min(before[1], pitch)
        right = k.where((y >= 0) & (y < inputs[0]), k.min(left + inputs[1], pitch), left)
        for x in k.range(left, right):
            pixel = [image, y, x - left]
            terms = depthwise.inputs(self.operands, pixel, self.columns, self.design.multiplied)
            line.store(x * lanes, terms.cast(self.design.type))
        for x in k.range(pitch - right + left):
            line.store(k.where(x < left, x, x - left + right) * lanes, self.zero)

    def convolve(self, image: Value, row: Value) -> None:
        k, design, operands, lanes = self.k, self.design, self.operands, self.design.channels
        taps, stride, dilation, outputs = map(
            operands.window, ("taps", "stride", "dilation", "outputs")
        )
        lines = workspace.area(k, "lines").view(k.index)
        for i in k.range(taps[0]):
            lines[i] = (row * stride[0] + i * dilation[0]) % k.parameter("reach")
        for step in k.range(0, outputs[1], design.pixels):
            x = k.min(step, outputs[1] - design.pixels)  # the last tile overlaps the one before
            sums = [k.variable(self.zero) for _ in range(design.pixels)]
            for i in k.range(taps[0]):
                line = workspace.area(k, "ring", lines[i]).view(design.type)
                whole_row = design.taps > 1
                for j in [0] if whole_row else k.range(taps[1]):
                    first = line + (x * design.stride + j * design.dilation) * lanes
                    self._add_taps(sums, first, self.filters + (i * taps[1] + j) * lanes)
            m = (image * outputs[0] + row) * outputs[1] + x
            for p, total in enumerate(sums):
                run = Run([m + p, self.columns.at[-1]], -1, lanes, self.columns.count)
                operands.finish(run, total.value)

    def _add_taps(self, sums: list[Variable], line: Pointer, filters: Pointer) -> None:
        design, lanes = self.design, self.design.channels
        uses = sorted(
            (p * design.stride + j * design.dilation, p, j)
            for p in range(design.pixels)
            for j in range(design.taps)
        )
        for x, p, j in uses:
            pixel, weight = line.load(x * lanes, lanes), filters.load(j * lanes, lanes)
            sums[p].value = self.k.mad(pixel, weight, sums[p].value)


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
        for whole in (True, False)[: 1 + ragged]:
            with k.when((n + lanes <= operands.N) ^ (not whole)):
                columns = Run([n], -1, lanes, None if whole else operands.N - n)
                _slab(_Slab(k, operands, design, columns), image, band * k.parameter("band"))


def _configure(product: Product, window: Window, chosen: plans.Config) -> plans.Config:
    plans.check(chosen, {
        "channels": [8, 16, 32, 64], "pixels": range(1, min(window.outputs[1], 14) + 1),
        "band": range(1, 4097), "threads": range(1, MAX_THREADS + 1),
    })  # fmt: skip
    (m, n, k, _), (height, width), isa = product.sizes, window.outputs, runtime.isa()
    wider = n % 32 == 0 and (window.stride[1] > 1 or isa.lanes == 16)
    channels = chosen.get("channels", 32 if wider else 16 if n > 8 else 8)
    most = max(min(isa.registers // 2 * isa.lanes // channels, 8), 1)
    pixels = least_waste(width, range(1, min(most, width) + 1))
    threads = chosen.get("threads", min(runtime.threads(), m * n * k // _PRODUCTS_PER_THREAD + 1))
    bands = max(min(threads // product.a.shape[0], height // 14), -(-height // 28))
    band = -(-height // bands)
    return {"channels": channels, "pixels": pixels, "band": band, "threads": threads} | chosen


class Plan(workspace.Plan):
    def __init__(self, product: Product, chosen: plans.Config) -> None:
        window, (_, n, k, _), images = product.window, product.sizes, product.a.shape[0]
        assert window is not None
        self.config = _configure(product, window, chosen)
        (channels, pixels, band, threads), (height, width) = self.config.values(), window.outputs
        self.space = {
            "channels": [8, 16, 32],
            "pixels": [each for each in (1, 2, 3, 4, 7, 8) if each <= width],
            "band": [7, 14, 28, 56],
            "threads": sorted({1, runtime.threads()}),
        }
        type = F32 if product.bound <= 2**24 else product.epilogue.sums  # exact, and faster
        taps = window.taps[1] if window.taps[1] <= _MOST_UNROLLED_TAPS else 1
        along = taps, window.stride[1], window.dilation[1]
        design = _Design(type, channels, pixels, n != product.a.shape[-1], *along)
        reach = [(t - 1) * d + 1 for t, d in zip(window.taps, window.dilation, strict=True)]
        pitch, vector = (width - 1) * window.stride[1] + reach[1], channels * type.itemsize
        bands = -(-height // band)
        # Threads that write neighbouring channels share cache lines, so they take many at once.
        nc = even_blocks(n, -(-n // -(-threads // (images * bands))), 64)
        scalars = product.scalars | workspace.scalars({
            "ring": (reach[0], workspace.odd_lines(pitch * vector)),
            "filters": (k, vector),
            "lines": (window.taps[0], 8),
        }) | {
            "pitch": pitch, "reach": reach[0], "band": band, "bands": bands,
            "nc": nc, "column_blocks": -(-n // nc),
        }  # fmt: skip
        code = runtime.kernel(_kernel, product.shapeless, design, n % channels > 0)
        self.bind(code, product.buffers, scalars, images * bands * scalars["column_blocks"])
