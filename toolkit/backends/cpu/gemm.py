"""The GEMM kernel: one task multiplies a block of rows by a block of columns.

A thread packs its rows once, for all of K, and keeps them for its next task. It then walks K in
chunks. Each chunk of the columns is packed (unless the weight keeps a packed copy), unpacked to
what the family reads (unless the tile does that in registers), and multiplied tile by tile.
"""

from __future__ import annotations

from typing import NamedTuple

from ...kernel import U8, Pointer, Value
from ...kernel.llvm import LLVMBuilder
from ..access import Run, unravel
from ..operands import EPILOGUE_INPUTS, Operands
from ..product import Shapeless
from . import amx
from .byte_families import Bytes
from .code_panels import CodePanel
from .families import Family, SplitBFloat16
from .panels import Panel, Source, column_totals
from .rows import Rows, packed_row
from .workspace import area, has_rows


class Scheme(NamedTuple):
    """What a GEMM kernel is compiled for."""

    family: Family
    stored: Panel  # what `b` is packed to
    kept: bool  # whether that was done beforehand
    rows: int  # of the tile
    panels: int
    matrix_units: bool
    prefetch: int  # how many bytes ahead in a panel

    @property
    def unit(self) -> int:
        if self.matrix_units:
            return 64 if isinstance(self.family, Bytes) else 32
        return self.family.unit


def pack_weights(k: LLVMBuilder, product: Shapeless, panel: Panel) -> None:
    """One task packs one panel, for all of K."""
    operands = Operands(k, product)
    batch, number = unravel(k.task, [k.parameter("panels")])
    to = k.buffer("packed", U8) + k.task * k.parameter("packed_stride")
    source = Source(operands, operands.batch(batch), number * panel.lanes)
    panel.pack(k, to, source, k.to_index(0), k.parameter("packed_depth"))


class _Task:
    def __init__(self, k: LLVMBuilder, product: Shapeless, scheme: Scheme) -> None:
        self.k, self.scheme, self.family = k, scheme, scheme.family
        k.unchanging |= EPILOGUE_INPUTS
        self.operands, self.lanes = Operands(k, product), scheme.stored.lanes
        mc, nc, across = k.parameter("mc"), k.parameter("nc"), k.parameter("column_blocks")
        self.number, m_block, n_block = unravel(k.task, [k.parameter("row_blocks"), across])
        self.batch, self.m, self.n = self.operands.batch(self.number), m_block * mc, n_block * nc
        self.rows = k.min(mc, self.operands.M - self.m)
        self.columns = k.min(nc, self.operands.N - self.n)
        self.panels = (self.columns + self.lanes - 1) // self.lanes
        self.tiles = amx.tiles(k) if scheme.matrix_units else None

    def stored(self, panel: Value) -> Pointer:
        k = self.k
        if not self.scheme.kept:
            return area(self.k, "stored", panel)
        number = self.number * k.parameter("batch_panels") + self.n // self.lanes + panel
        return k.buffer("packed", U8) + number * k.parameter("packed_stride")

    def prepare_columns(self, start: Value, stop: Value) -> None:
        k, stored, read = self.k, self.scheme.stored, self.family.panel
        if not self.scheme.kept:
            across = self.operands.b.form.strides[-2] == 1  # then memory is best read row by row
            step = stored.step if across else k.parameter("kc")
            for at in k.range(start, stop, step):
                for panel in k.range(self.panels):
                    columns = Source(self.operands, self.batch, self.n + panel * self.lanes, start)
                    stored.pack(k, self.stored(panel), columns, at, k.min(at + step, stop))
        if stored != read:
            for panel in k.range(self.panels):
                chunk = self.chunk(panel, start)
                read.unpack(k, area(k, "unpacked", panel), stored, chunk, stop - start)

    def chunk(self, panel: Value, start: Value) -> Pointer:
        stored = self.scheme.stored
        return self.stored(panel) + (stored.size(start) - stored.size(0) if self.scheme.kept else 0)

    def panel(self, panel: Value, start: Value) -> Pointer:
        """What the tile reads of a chunk. A ragged tile reads the last panel again."""
        stored, panel = self.scheme.stored, self.k.min(panel, self.panels - 1)
        if stored != self.family.panel:
            return area(self.k, "unpacked", panel)
        return self.chunk(panel, start)

    def multiply(self, i: Value, first: Value, start: Value, stop: Value, sums: Pointer) -> None:
        """Add a chunk's products to a tile of sums. Summing by chunks also keeps errors small."""
        k, scheme, family, lanes = self.k, self.scheme, self.family, self.lanes
        panels = [self.panel(first + j, start) for j in range(scheme.panels)]
        rows = [packed_row(k, i + r) + family.row_size(start) for r in range(scheme.rows)]
        if self.tiles:
            return self._multiply_tiles(self.tiles, rows[::16], panels, start, stop, sums)
        zero = k.constant(0, family.totals, lanes)
        totals = [[k.variable(zero) for _ in panels] for _ in rows]
        for at in k.range(0, stop - start, family.unit):
            for panel in panels if scheme.prefetch else ():
                self._prefetch(panel, at)
            family.step(k, totals, rows, panels, at)
        flat = [
            k.variable(family.settled(total.value, row, panel))
            for row, line in zip(rows, totals, strict=True)
            for panel, total in zip(panels, line, strict=True)
        ]
        with k.when(start > 0):
            for j, total in enumerate(flat):
                total.value += sums.load(j * lanes, lanes)
        for j, total in enumerate(flat):
            sums.store(j * lanes, total.value)

    def _prefetch(self, panel: Pointer, at: Value) -> None:
        read, unit = self.family.panel, self.family.unit
        here = read.unit(panel, at) if isinstance(read, CodePanel) else panel + read.size(at)
        per_step = read.size(read.step) - read.size(0)
        assert isinstance(per_step, int)
        for line in range(0, per_step * unit // read.step, 64):
            self.k.prefetch(here + (self.scheme.prefetch + line))

    def _multiply_tiles(
        self, tiles: amx.Tiles, rows: list[Pointer], panels: list[Pointer],
        start: Value, stop: Value, sums: Pointer,
    ) -> None:  # fmt: skip
        k, family, read = self.k, self.family, self.family.panel
        places = {
            2 * i + j: sums + 16 * (16 * i * len(panels) + j)
            for i in range(len(rows))
            for j in range(len(panels))
        }
        for tile, place in places.items():
            tiles.zero(tile)
            with k.when(start > 0):
                tiles.load(tile, place, 64 * len(panels))
        halves = ((1, 0), (0, 0), (0, 1)) if isinstance(family, SplitBFloat16) else ((0, 0),)
        for at in k.range(0, stop - start, self.scheme.unit):
            held: dict[int, int] = {}
            for a_half, b_half in halves:
                for tile in places:
                    a, b = 4 + tile // 2, 6 + tile % 2
                    if held.get(a) != a_half:
                        row = rows[tile // 2] + family.row_size(at) + 64 * a_half
                        tiles.load(a, row, k.parameter("row_stride"))
                    if held.get(b) != b_half:
                        tiles.load(b, panels[tile % 2] + read.size(at) + 1024 * b_half, 64)
                    held |= {a: a_half, b: b_half}
                    tiles.multiply(tile, a, b, family.sums.kind == "f")
        for tile, place in places.items():
            tiles.store(tile, place, 64 * len(panels))

    def finish(self, top: Value, bottom: Value, first: Value, sums: Pointer) -> None:
        """A band of tiles, column by column: what depends on a column is worked out once."""
        k, family, operands, across = self.k, self.family, self.operands, self.scheme.panels
        narrows = operands.out.dtype.bits == 8 and self.lanes < 16  # cheaper for two at once
        together = 2 if narrows and across % 2 == 0 else 1
        lanes = together * self.lanes
        for j in k.range(0, k.min(across, self.panels - first), together):
            n = self.n + (first + j) * self.lanes
            panels = [self.stored(k.min(first + j + p, self.panels - 1)) for p in range(together)]
            totals = k.join([column_totals(panel, self.lanes) for panel in panels])
            for count in operands.counts(n, lanes):
                for i in k.range(top, bottom):
                    run, row = Run([*self.batch, self.m + i, n], -1, lanes, count), packed_row(k, i)
                    found = sums.load(((i - top) * across + j) * self.lanes, lanes)
                    operands.finish(run, family.corrected(operands, run, found, row, totals))


def gemm(k: LLVMBuilder, product: Shapeless, scheme: Scheme) -> None:
    task, depth, kc = _Task(k, product, scheme), k.parameter("depth"), k.parameter("kc")
    with k.when(~has_rows(k)):
        Rows(k, task.operands, scheme.family).pack(task.batch, task.m, task.rows, scheme.rows)
    for start in k.range(0, k.max(depth, 1), kc):
        stop = k.min(start + kc, depth)
        task.prepare_columns(start, stop)
        number = k.variable(k.to_index(0))
        for top in k.range(0, task.rows, k.parameter("band")):
            bottom = k.min(top + k.parameter("band"), task.rows)
            for first in k.range(0, task.panels, scheme.panels):
                sums = area(k, "sums", number.value).view(scheme.family.sums)
                for i in k.range(top, bottom, scheme.rows):
                    tile = sums + (i - top) * (scheme.panels * task.lanes)
                    task.multiply(i, first, start, stop, tile)
                with k.when(stop.eq(depth)):
                    task.finish(top, bottom, first, sums)
                number.value += 1
