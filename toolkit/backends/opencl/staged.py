"""Kernels whose work-groups stage their operands in local memory, one step ahead of the sums."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ...kernel import U32, Value, Variable
from ...kernel.opencl import OpenCLBuilder
from ..operands import Operands
from . import tensor_cores
from .matrices import Aligned, InPlace, Reading, vector_width
from .tile import Design, Spread, Tile

VECTOR_BYTES = 16


class Shelf(NamedTuple):
    """A step of one side in local memory: slices of `deep` terms, each row after row."""

    rows: int
    depth: int
    deep: int

    @property
    def pitch(self) -> int:
        """The padding spreads a transposing store over the banks."""
        return self.rows * self.deep if self.deep > 1 else -(-self.rows // 4) * 4 + 4

    @property
    def size(self) -> int:
        return self.pitch * self.depth // self.deep

    def position(self, row: Value, column: Value | int) -> Value:
        return row * self.deep + (column // self.deep * self.pitch + column % self.deep)


def shelves(design: Design, tensor: bool) -> tuple[Shelf, Shelf]:
    assert design.group is not None
    deep = tensor_cores.SLICE_BYTES // design.a.held.word.itemsize if tensor else 1
    rows = design.m0 * design.group[1], design.n0 * design.group[0]
    return Shelf(rows[0], design.k0, deep), Shelf(rows[1], design.k0, deep)


class _Stage:
    """Moves a side from global memory through registers to one of two shelves."""

    def __init__(self, source: InPlace, shelf: Shelf, first: Value, me: Value, team: int) -> None:
        k, (held, along_k, width, *_) = source.k, source.reading
        assert isinstance(k, OpenCLBuilder)
        self.k, self.source, self.shelf, self.first = k, source, shelf, first
        self.memory = Aligned.of(k.array(held.word, 2 * shelf.size, "local"))
        # Registers hold whole words, or a GPU would unpack narrow ones and pack them again.
        self.carrier = U32 if held.word.itemsize < 4 <= width * held.word.itemsize else held.word
        vectors = shelf.rows * shelf.depth // width
        self.moves: list[tuple[Value, Value, Value | None, Variable]] = []
        for start in range(0, vectors, team):
            number = me + start
            if along_k:  # neighbours share a row for as long as that fills a memory transaction
                beside = vector_width(shelf.depth // width, max(max(shelf.deep, 8) // width, 1))
                row = number // beside % shelf.rows
                column = (number // (beside * shelf.rows) * beside + number % beside) * width
            else:
                row, column = (
                    number % (shelf.rows // width) * width,
                    number // (shelf.rows // width),
                )
            needed = number < vectors if start + team > vectors else None
            column = column if needed is None else k.where(needed, column, 0)
            register = k.variable(k.constant(0, held.word, width).view(self.carrier))
            self.moves.append((row, column, needed, register))

    def fetch(self, step: Value, masked: bool) -> None:
        for row, column, _, register in self.moves:
            words = self.source.read(self.first + row, step * self.shelf.depth + column, masked)
            register.value = words.view(self.carrier)

    def shelve(self, step: Value) -> None:
        memory = self.shelf_for(step)
        for row, column, needed, register in self.moves:
            if needed is None:
                self._store(memory, row, column, register.value)
            else:
                with self.k.when(needed):
                    self._store(memory, row, column, register.value)

    def _store(self, memory: Aligned, row: Value, column: Value, carried: Value) -> None:
        shelf, along_k, words = self.shelf, self.source.reading.along_k, carried.view(memory.type)
        adjacent = along_k == (shelf.deep > 1)
        run = min(words.lanes, 4 if shelf.deep == 1 else shelf.deep) if adjacent else 1
        corner = memory + shelf.position(row, column)
        step = 1 if adjacent else shelf.pitch if along_k else shelf.deep
        for lane in range(0, words.lanes, run):
            corner.store(lane * step, words[lane : lane + run])

    def shelf_for(self, step: Value) -> Aligned:
        return Aligned.of(self.memory + step % 2 * self.shelf.size)

    def reader(self, step: Value, mine: Spread) -> Callable[[int, int], Value]:
        memory = self.shelf_for(step)
        return lambda i, j: memory.load(self.shelf.position(mine.at(i), j), mine.run)


def gemm_local(k: OpenCLBuilder, design: Design, tensor: bool) -> None:
    """ "local" and "tensor". A warp covers a rectangle of the result, to read little twice."""
    assert design.group is not None
    (across, down), m0, n0 = design.group, design.m0, design.n0
    k.group = design.group
    operands = Operands(k, design.product)
    batch, me = operands.batch(k.work_item(axis=2)), k.work_item("local_id", 0)
    me += k.work_item("local_id", 1) * across
    m, n = k.work_item("group_id", 1) * (m0 * down), k.work_item("group_id", 0) * (n0 * across)
    a, b = (
        _Stage(InPlace(operands, side, reading, batch), shelf, first, me, across * down)
        for side, reading, shelf, first in zip(
            "ab", (design.a, design.b), shelves(design, tensor), (m, n), strict=True
        )
    )

    wide, high = tensor_cores.WARP if tensor else (math.gcd(across, 8), math.gcd(down, 4))
    warp, lane = me // (wide * high), me % (wide * high)
    top, left = warp // (across // wide) * (high * m0), warp % (across // wide) * (wide * n0)
    row_run, column_run = 1 if tensor else vector_width(m0, 4), design.out.width
    rows = Spread(top + lane // wide * row_run, row_run, high * row_run)
    columns = Spread(left + lane % wide * column_run, column_run, wide * column_run)
    tile = Tile(operands, design, 2 if tensor else column_run, along_k=False)

    # The last step goes first, so that the loop meets only whole ones.
    steps = (operands.K + (design.k0 - 1)) // design.k0
    for stage in (a, b):
        stage.fetch(k.max(steps - 1, 0), masked=design.tail)
        stage.shelve(k.to_index(0))
    k.barrier()
    for step in tile.steps(steps):
        with k.when(step + 1 < steps):
            a.fetch(step, masked=False)
            b.fetch(step, masked=False)
        if tensor:
            corners = (s.shelf_for(step) + at * s.shelf.deep for s, at in ((a, top), (b, left)))
            tensor_cores.add(tile, *corners, pitches=(a.shelf.pitch, b.shelf.pitch), lane=lane)
        else:
            tile.add(
                tile.patch(a.reader(step, rows), Reading(design.a.held, False, row_run)),
                tile.patch(b.reader(step, columns), Reading(design.b.held, False, column_run)),
            )
        a.shelve(step + 1)
        b.shelve(step + 1)
        k.barrier()
    rows, columns = rows._replace(first=rows.first + m), columns._replace(first=columns.first + n)
    tile.finish(batch, rows, columns)
