"""Kernels whose work-groups stage their operands in local memory, one step ahead of the sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

from ...kernel import Value, Variable
from ...kernel.opencl import OpenCLBuilder
from ...sizes import round_up
from .matrices import Aligned, InPlace, Reading, Reshaped, matrix, vector_width
from .split import Share
from .tile import Design, Spread, Tile

VECTOR_BYTES = 16
_BAND = 8  # work-groups run down a band of so many, so that those at work share their operands


class Shelf(NamedTuple):
    """A step of one side in local memory, with its rows running fastest."""

    rows: int
    depth: int

    @property
    def pitch(self) -> int:
        """The padding spreads a transposing store over the banks."""
        return round_up(self.rows, 4) + 4

    @property
    def size(self) -> int:
        return self.pitch * self.depth

    def position(self, row: Value, column: Value | int) -> Value:
        return row + column * self.pitch


def shelves(design: Design) -> tuple[Shelf, Shelf]:
    assert design.group is not None
    across, down = design.group
    return Shelf(design.m0 * down, design.k0), Shelf(design.n0 * across, design.k0)


class _Stage:
    """Moves a side from global memory through registers to one of two shelves."""

    def __init__(
        self, source: InPlace | Reshaped, shelf: Shelf, first: Value, me: Value, team: int
    ) -> None:
        k, (held, along_k, width, *_) = source.k, source.reading
        assert isinstance(k, OpenCLBuilder)
        self.k, self.source, self.shelf, self.first = k, source, shelf, first
        self.memory = k.array(held.word, 2 * shelf.size, "local")
        vectors = shelf.rows * shelf.depth // width
        self.moves: list[tuple[Value, Value, Variable]] = []
        for start in range(0, vectors, team):
            number = me + start
            if along_k:  # neighbours share a row for as long as that fills a memory transaction
                beside = vector_width(shelf.depth // width, max(8 // width, 1))
                row = number // beside % shelf.rows
                column = (number // (beside * shelf.rows) * beside + number % beside) * width
            else:
                across = shelf.rows // width
                row, column = number % across * width, number // across
            self.moves.append((row, column, k.variable(k.constant(0, held.word, width))))
        self.last = me < vectors % team if vectors % team else None  # who has a last move

    def _moves(self) -> Iterator[tuple[Value, Value, Variable]]:
        yield from self.moves[:-1]
        with nullcontext() if self.last is None else self.k.when(self.last):
            yield self.moves[-1]

    def fetch(self, step: Value, masked: bool) -> None:
        start = step * self.shelf.depth
        for row, column, register in self._moves():
            register.value = self.source.read(self.first + row, start + column, masked)

    def shelve(self, turn: Value) -> None:
        memory, (_, along_k, width, *_) = self._shelf_for(turn), self.source.reading
        run = 1 if along_k else min(width, 4)
        for row, column, register in self._moves():
            words = register.value
            for lane in range(0, width, run):
                at = (row, column + lane) if along_k else (row + lane, column)
                memory.store(self.shelf.position(*at), words[lane : lane + run])

    def _shelf_for(self, turn: Value) -> Aligned:
        return Aligned.of(self.memory + turn % 2 * self.shelf.size)

    def reader(self, turn: Value, mine: Spread) -> Callable[[int, int], Value]:
        memory = self._shelf_for(turn)
        return lambda i, j: memory.load(self.shelf.position(mine.at(i), j), mine.run)


def _banded(k: OpenCLBuilder) -> tuple[Value, Value]:
    """The row and the column of this work-group's part of the result."""
    x, y = k.work_item("group_id", 0), k.work_item("group_id", 1)
    top = y // _BAND * _BAND
    height = k.min(k.parameter("groups_down") - top, _BAND)
    number = (y - top) * k.parameter("groups_across") + x
    return top + number % height, number // height


def gemm_staged(k: OpenCLBuilder, design: Design) -> None:
    """ "local". A warp covers a rectangle of the result, to read little twice."""
    assert design.group is not None
    (across, down), m0, n0 = design.group, design.m0, design.n0
    k.group, operands = design.group, Share(k, design)
    me = k.work_item("local_id", 0) + k.work_item("local_id", 1) * across
    m, n = _banded(k)
    m, n = k.parameter("first_m") + m * (m0 * down), k.parameter("first_n") + n * (n0 * across)
    a, b = stages = [
        _Stage(matrix(operands, side, reading, operands.number), shelf, first, me, across * down)
        for side, reading, shelf, first in zip(
            "ab", (design.a, design.b), shelves(design), (m, n), strict=True
        )
    ]

    wide, high = math.gcd(across, 8), math.gcd(down, 4)
    warp, lane = me // (wide * high), me % (wide * high)
    top, left = warp // (across // wide) * (high * m0), warp % (across // wide) * (wide * n0)
    row_run, column_run = vector_width(m0, 4), design.out.width
    rows = Spread(top + lane // wide * row_run, row_run, high * row_run)
    columns = Spread(left + lane % wide * column_run, column_run, wide * column_run)
    tile = Tile(operands, design, column_run, along_k=False)

    # The last step goes first, so that the loop meets only whole ones.
    start, steps = operands.steps((operands.K + (design.k0 - 1)) // design.k0)
    for stage in stages:
        with k.when(steps > 0):
            stage.fetch(start + steps - 1, masked=design.tail)
        stage.shelve(k.to_index(0))
    k.barrier()
    for turn in tile.steps(steps):
        with k.when(turn + 1 < steps):
            a.fetch(start + turn, masked=False)
            b.fetch(start + turn, masked=False)
        tile.add(
            tile.patch(a.reader(turn, rows), Reading(design.a.held, False, row_run)),
            tile.patch(b.reader(turn, columns), Reading(design.b.held, False, column_run)),
        )
        a.shelve(turn + 1)
        b.shelve(turn + 1)
        k.barrier()
    rows, columns = rows._replace(first=rows.first + m), columns._replace(first=columns.first + n)
    tile.finish(operands.batch(operands.number), rows, columns)
