"""Depthwise convolution. A task takes a band of rows of one register's width of channels.

It decodes its input once, into a padded copy in cache, so the taps need no edge cases.
"""

from __future__ import annotations

from typing import Any

from ... import plans
from ...kernel import F32, Type, Value
from ...kernel.llvm import LLVMBuilder
from .. import depthwise
from ..access import Run
from ..operands import Operands, unravel
from ..product import Product, Shapeless
from . import runtime, workspace
from .pool import MAX_THREADS

_BAND_BYTES = 24 << 10
_PRODUCTS_PER_THREAD = 100_000


def _band(
    k: LLVMBuilder, operands: Operands, image: Value, top: Value, columns: Run,
    multiplied: bool, type: Type, pixels: int,
) -> None:  # fmt: skip
    lanes, pitch = columns.lanes, k.parameter("pitch")
    taps, stride, dilation, before, inputs, outputs = map(
        operands.window, ("taps", "stride", "dilation", "before", "inputs", "outputs")
    )
    staged, filters = (workspace.area(k, name).view(type) for name in ("staged", "filters"))
    rows, zero = k.min(k.parameter("band"), outputs[0] - top), k.constant(0, type, lanes)
    for tap in k.range(operands.K):
        filters.store(tap * lanes, depthwise.weights(operands, tap, columns).cast(type))
    for row in k.range((rows - 1) * stride[0] + (taps[0] - 1) * dilation[0] + 1):
        y, line = top * stride[0] + row - before[0], staged + row * pitch * lanes
        left = k.min(before[1], pitch)
        right = k.where((y >= 0) & (y < inputs[0]), k.min(left + inputs[1], pitch), left)
        for x in k.range(left, right):
            terms = depthwise.inputs(operands, [image, y, x - left], columns, multiplied)
            line.store(x * lanes, terms.cast(type))
        for x in k.range(pitch - right + left):
            line.store(k.where(x < left, x, x - left + right) * lanes, zero)
    results = k.array(type, pixels * lanes)
    for row in k.range(rows):
        for x in k.range(0, outputs[1], pixels):
            sums = [k.variable(zero) for _ in range(pixels)]
            for i in k.range(taps[0]):
                line = (row * stride[0] + i * dilation[0]) * pitch + x * stride[1]
                for j in k.range(taps[1]):
                    weight = filters.load((i * taps[1] + j) * lanes, lanes)
                    first = staged + (line + j * dilation[1]) * lanes
                    for p, total in enumerate(sums):
                        terms = first.load(stride[1] * (p * lanes), lanes)
                        total.value = k.mad(terms, weight, total.value)
            for p, total in enumerate(sums):
                results.store(p * lanes, total.value)
            m = (image * outputs[0] + top + row) * outputs[1] + x
            for i in k.range(k.min(pixels, outputs[1] - x)):
                run = Run([m + i, columns.at[-1]], -1, lanes, columns.count)
                operands.finish(run, results.load(i * lanes, lanes).cast(operands.epilogue.sums))


def _kernel(k: LLVMBuilder, product: Shapeless, multiplied: bool, type: Type, pixels: int) -> None:
    operands, lanes = Operands(k, product), k.isa.lanes
    image, band, slab = unravel(k.task, [k.parameter("bands"), k.parameter("slabs")])
    n, top = slab * lanes, band * k.parameter("band")
    for whole in (True, False):
        with k.when((n + lanes <= operands.N) ^ (not whole)):
            columns = Run([n], -1, lanes, None if whole else operands.N - n)
            _band(k, operands, image, top, columns, multiplied, type, pixels)


class Plan(plans.Plan):
    def __init__(self, product: Product, chosen: plans.Config) -> None:
        window, (m, n, k, _), lanes = product.window, product.sizes, runtime.isa().lanes
        assert window is not None
        allowed = {
            "pixels": range(1, 15),
            "band": range(1, 4097),
            "threads": range(1, MAX_THREADS + 1),
        }
        plans.check(chosen, allowed)
        type = F32 if product.bound <= 2**24 else product.epilogue.sums  # exact, and faster
        (height, width), vector = window.outputs, lanes * type.itemsize
        pixels = chosen.get("pixels", 7 if width % 7 == 0 else min(width, 8))
        reach = [(t - 1) * d + 1 for t, d in zip(window.taps, window.dilation, strict=True)]
        pitch = (workspace.round_up(width, pixels) - 1) * window.stride[1] + reach[1]
        band = max(_BAND_BYTES // (pitch * vector * window.stride[0]), 4 * reach[0])
        band = min(chosen.get("band", -(-height // -(-height // band))), height)
        threads = min(runtime.threads(), m * n * k // _PRODUCTS_PER_THREAD + 1)
        self.config = {"pixels": pixels, "band": band, "threads": threads} | chosen
        self.space = {
            "pixels": [4, 7, 8, 12],
            "band": [4, 8, 16, 32],
            "threads": sorted({1, runtime.threads()}),
        }
        staged = ((band - 1) * window.stride[0] + reach[0]) * pitch
        scalars = workspace.scalars({"staged": (staged, vector), "filters": (k, vector)})
        scalars |= {
            "pitch": pitch,
            "band": band,
            "bands": -(-height // band),
            "slabs": -(-n // lanes),
        }
        code = runtime.kernel(_kernel, product.shapeless, n != product.a.shape[-1], type, pixels)
        tasks = product.a.shape[0] * scalars["bands"] * scalars["slabs"]
        names = [*product.buffers, "workspace"]
        self._job = runtime.Job(
            code, names, product.scalars | scalars, tasks, self.config["threads"]
        )
        self._workspace = scalars["workspace_stride"] * self._job.threads

    def run(self, buffers: tuple[Any, ...]) -> None:
        self._job.start((*buffers[:-1], workspace.memory(self._workspace)))

    def source(self) -> str:
        return self._job.source()
