"""3x3 convolutions by Winograd's F(2x2, 3x3): 16 products for a square of outputs instead of 36.

Patches of 4x4 pixels and the filters are transformed, multiplied as 16 independent matrices, and
transformed back. The filters' transform is doubled along each axis, so integers stay exact.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from math import prod
from typing import Any

from ... import plans
from ...dtypes.scalar import FLOAT32
from ...kernel import F32, I32, U8, Pointer, Value
from ...kernel.isa import Isa
from ...kernel.llvm import LLVMBuilder
from ...sizes import ceil_div, round_up
from ..access import Run, unravel
from ..host import allocate
from ..operands import EPILOGUE_INPUTS, Operands
from ..product import Product, Shapeless, keep
from . import defaults, runtime, schemes, simd, workspace
from .families import Family, Shorts
from .panels import SHORTS, DensePanel, column_totals
from .rows import ROW_HEADER
from .workspace import area, odd_lines

PARAMETERS = {"mr", "mc", "nc", "threads"}
_POINTS = 16
_PANELS = 2  # of a register tile
_FEWEST_CHANNELS = 16


def applies(product: Product, isa: Isa) -> bool:
    window, names = product.window, schemes.families(product, isa)
    if not window or window.transposed or not product.keeps or product.b.dtype.block_size > 4:
        return False
    geometry = window.taps, window.stride, window.dilation
    plain = geometry == ((3, 3), (1, 1), (1, 1)) and product.a.size > 0
    if "int16" in names:
        return plain and 4 * product.bound < 2**31
    return plain and product.epilogue.sums == F32 and product.precision != "highest"


def is_fastest(product: Product, isa: Isa) -> bool:
    """Wider dot products beat it, and so does a plain product where the transforms dominate."""
    first = schemes.families(product, isa)[0]
    eight_bits = first == "int8" and product.b.dtype.bits == 8 and not simd.has_byte_dots(isa)
    slow = first in ("float32", "scaled_int16") or eight_bits
    return slow and min(product.a.shape[-1], *product.sizes[:2]) >= _FEWEST_CHANNELS


def _both_axes(transform: Callable[..., Sequence[Value]], square: list[list[Value]]) -> list[Value]:
    rows = [transform(*row) for row in square]
    return list(chain(*zip(*(transform(*col) for col in zip(*rows, strict=True)), strict=True)))


def _filter(a: Value, b: Value, c: Value) -> Sequence[Value]:
    return a + a, a + c + b, a + c - b, c + c


def _patch(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a - c, b + c, c - b, b - d


def _result(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a + b + c, b - c - d


def _panel(k: LLVMBuilder, number: Value, point: Value | int) -> Pointer:
    return k.buffer("packed", U8) + (number * _POINTS + point) * k.parameter("packed_stride")


def _pack_filters(k: LLVMBuilder, product: Shapeless, family: Family) -> None:
    """One task fills one panel for each point. Missing columns repeat the last; channels are 0."""
    operands, panel, channels = Operands(k, product), family.panel, k.parameter("channels")
    assert isinstance(panel, DensePanel)
    for lane in k.range(panel.lanes):
        column = k.min(k.task * panel.lanes + lane, operands.N - 1)
        for channel in k.range(k.parameter("depth")):
            at = [tap * channels + k.min(channel, channels - 1) for tap in range(9)]
            taps = [operands.terms(operands.b, Run([column, i])).cast(family.sums) for i in at]
            for point, value in enumerate(_both_axes(_filter, [taps[:3], taps[3:6], taps[6:]])):
                line = panel.line(_panel(k, k.task, point), channel // panel.depth * panel.depth)
                value = k.where(channel < channels, value, 0).cast(family.element.word)
                line.view(value.type)[lane * panel.depth + channel % panel.depth] = value
    for each in k.range(_POINTS):
        panel.add_up(k, _panel(k, k.task, each), 0, k.parameter("depth"))


class _Task:
    def __init__(self, k: LLVMBuilder, product: Shapeless, family: Family) -> None:
        k.unchanging |= EPILOGUE_INPUTS
        self.k, self.family, self.operands = k, family, Operands(k, product)
        block, strip = unravel(k.task, [k.parameter("column_blocks")])
        self.first, self.n = block * k.parameter("mc"), strip * k.parameter("nc")
        self.count = k.min(k.parameter("mc"), k.parameter("squares") - self.first)
        self.width = _PANELS * family.panel.lanes

    def corner(self, i: Value) -> list[Value]:
        """The image of a square of outputs, and its first row and column."""
        halves = [(size + 1) // 2 for size in self.operands.window("outputs")]
        image, y, x = unravel(self.first + i, halves)
        return [image, 2 * y, 2 * x]

    def patches(self, point: Value | int, i: Value | int) -> Pointer:
        return area(self.k, "patches", point) + (self.k.parameter("row_stride") * i + ROW_HEADER)

    def sums(self, point: Value | int, i: Value) -> Pointer:
        return area(self.k, "sums", point).view(self.family.sums) + i * self.width

    def transform_patch(self, i: Value, ragged: bool) -> None:
        k, family, operands = self.k, self.family, self.operands
        channels = k.parameter("channels")
        corner, edge = self.corner(i), channels // family.run * family.run

        def pixel(tap: tuple[int, int], channel: Value, count: Value | None) -> Value:
            at, exists = operands.sources(corner, tap)
            inside = [at[0], *(k.where(exists, x, 0) for x in at[1:])]
            run = Run([*inside, channel], -1, family.run, count)
            terms = operands.terms(operands.a, run).cast(family.element.word)
            return k.where(exists, run.zero_missing(terms), 0)

        whole, rest = ((k.to_index(0), edge), None), ((edge, channels), channels - edge)
        for bounds, count in (whole, rest)[: 1 + ragged]:
            for channel in k.range(*bounds, family.run):
                patch = [[pixel((y, x), channel, count) for x in range(4)] for y in range(4)]
                for point, value in enumerate(_both_axes(_patch, patch)):
                    family.place(self.patches(point, i), channel).store(0, value)
        for each in k.range(_POINTS):
            family.close_row(k, operands, self.patches(each, i), channels)

    def multiply(self, n: Value, point: Value, i: Value, height: int) -> None:
        k, family, lanes = self.k, self.family, self.family.panel.lanes
        rows = [self.patches(point, k.min(i + r, self.count - 1)) for r in range(height)]
        panels = [_panel(k, n // lanes + j, point) for j in range(_PANELS)]
        totals = [[k.variable(k.constant(0, family.sums, lanes)) for _ in panels] for _ in rows]
        for at in k.range(0, k.parameter("depth"), family.unit):
            family.step(k, totals, rows, panels, at)
        for r, (row, line) in enumerate(zip(rows, totals, strict=True)):
            for j, (panel, total) in enumerate(zip(panels, line, strict=True)):
                columns = column_totals(panel, lanes)
                sums = family.corrected(self.operands, Run([]), total.value, row, columns)
                self.sums(point, i + r).store(j * lanes, sums)

    def finish(self, n: Value, count: Value | None) -> None:
        k, operands, (height, width) = self.k, self.operands, self.operands.window("outputs")
        results = k.array(self.family.sums, 4 * self.width)
        for i in k.range(self.count):
            sums = [self.sums(point, i).load(0, self.width) for point in range(_POINTS)]
            fourfold = _both_axes(_result, [sums[y : y + 4] for y in (0, 4, 8, 12)])
            for j, value in enumerate(fourfold):
                results.store(j * self.width, value >> 2 if value.type == I32 else value * 0.25)
            image, top, left = self.corner(i)
            for y in k.range(k.min(2, height - top)):
                for x in k.range(k.min(2, width - left)):
                    m = (image * height + top + y) * width + left + x
                    run = Run([m, n], -1, self.width, count)
                    operands.finish(run, results.load((2 * y + x) * self.width, self.width))


def _kernel(k: LLVMBuilder, product: Shapeless, family: Family, height: int, ragged: bool) -> None:
    task = _Task(k, product, family)
    N = task.operands.N
    for i in k.range(task.count):
        task.transform_patch(i, ragged)
    for n in k.range(task.n, k.min(task.n + k.parameter("nc"), N), task.width):
        for point in k.range(_POINTS):
            for i in k.range(0, task.count, height):
                task.multiply(n, point, i, height)
        for count in task.operands.counts(n, task.width, ragged):
            task.finish(n, count)


class Plan(plans.Plan):
    def __init__(self, product: Product, chosen: plans.Config) -> None:
        assert product.window
        isa, n, channels = runtime.isa(), product.sizes[1], product.a.shape[-1]
        tallest = isa.registers // _PANELS - 2
        plans.check(chosen, {
            "family": ["winograd"], "mr": range(1, tallest + 1), "mc": range(1, 1025),
            "nc": range(1, 65537), "threads": runtime.ANY_THREADS,
        })  # fmt: skip
        family, crossed = Family(DensePanel(isa.lanes, FLOAT32)), False
        if product.epilogue.sums != F32:
            family = Shorts(DensePanel(isa.lanes, SHORTS, crossed := simd.crosses(isa, channels)))
        squares = product.a.shape[0] * prod((size + 1) // 2 for size in product.window.outputs)
        threads = chosen.get("threads", min(runtime.threads(), squares * n * channels // 20000 + 1))
        width, depth = _PANELS * isa.lanes, round_up(channels, family.unit)
        row = odd_lines(ROW_HEADER + family.row_size(round_up(channels, family.run)))
        most = min(tallest - crossed, 8)
        mr = chosen.get("mr", defaults.least_waste(squares, range(4, most + 1)))
        mc = chosen.get("mc", defaults.even_blocks(squares, 48, mr))
        strips = ceil_div(threads, ceil_div(squares, mc))  # each transforms the patches again
        nc = chosen.get("nc", ceil_div(n, strips))
        self.config = {"family": "winograd", "mr": mr, "mc": mc, "nc": nc, "threads": threads}
        self.space = {
            "mr": [4, 5, 6],
            "mc": [24, 48, 96],
            "threads": runtime.thread_counts(),
        }
        nc, rows = round_up(nc, width), round_up(min(mc, squares), mr)
        self._scalars: dict[str, Any] = product.scalars | workspace.scalars({
            "patches": (_POINTS, odd_lines(rows * row)),
            "sums": (_POINTS, odd_lines(rows * width * 4)),
        }) | {
            "mc": mc, "nc": nc, "column_blocks": ceil_div(n, nc), "squares": squares,
            "depth": depth, "row_stride": row, "packed_stride": family.panel.size(depth),
        }  # fmt: skip
        self._product, self._family = product, family
        self._key = repr((product.b.axes, product.b.offset, product.b.dtype, family, "winograd"))
        ragged = bool(n % width or channels % family.run)
        code = runtime.kernel(_kernel, product.shapeless, family, mr, ragged)
        self._names = [*product.buffers, "packed", "workspace"]
        tasks = ceil_div(squares, mc) * ceil_div(n, nc)
        rounds = defaults.rounds(product, threads)
        self._job = runtime.Job(code, self._names, self._scalars, tasks, threads, rounds)

    def _pack(self, tensors: tuple[Any, ...]) -> Any:
        lanes = self._family.panel.lanes
        panels = round_up(self._product.sizes[1], _PANELS * lanes) // lanes
        packed = allocate("cpu", panels * _POINTS * self._scalars["packed_stride"])
        code = runtime.kernel(_pack_filters, self._product.shapeless, self._family)
        job = runtime.Job(code, self._names, self._scalars, panels, self._job.threads)
        job.start((*tensors, packed))
        return packed

    def run(self, buffers: tuple[Any, ...]) -> None:
        tensors, kept = buffers[:-1], buffers[-1]
        if (packed := kept.get(self._key)) is None:
            own = tensors[self._names.index("b")].nbytes
            keep(kept, self._key, packed := self._pack(tensors), own)
        scratch = workspace.memory(self._scalars["workspace_stride"] * self._job.threads)
        self._job.start((*tensors, packed, scratch))

    def source(self) -> str:
        return self._job.source()
