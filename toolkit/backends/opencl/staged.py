"""Kernels whose work-groups stage their operands in local memory, some steps ahead of the sums."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ...kernel import U32, Pointer, Value
from ...kernel.opencl import OpenCLBuilder
from . import tensor_cores
from .matrices import Aligned, InPlace, Reading, Reshaped, matrix, vector_width
from .split import Share
from .tile import Design, Spread, Tile

VECTOR_BYTES = 16
_BAND = 8  # work-groups run down a band of so many, so that those at work share their operands


class Shelf(NamedTuple):
    """A step of one side in local memory: slices of `deep` terms, each row after row."""

    rows: int
    depth: int
    deep: int
    apart: int  # of the rows that tensor cores read together

    @property
    def pitch(self) -> int:
        """The padding spreads a transposing store over the banks."""
        return self.rows * self.deep if self.deep > 1 else -(-self.rows // 4) * 4 + 4

    @property
    def size(self) -> int:
        return self.pitch * self.depth // self.deep

    def position(self, row: Value, column: Value | int) -> Value:
        within = column % self.deep
        if self.deep > 1:  # those rows swap their quarters, to lie in different banks
            within ^= row // self.apart % 4 * (self.deep // 4)
        return row * self.deep + column // self.deep * self.pitch + within


def shelves(design: Design) -> tuple[Shelf, Shelf]:
    assert design.group is not None
    deep = tensor_cores.SLICE_BYTES // design.a.held.word.itemsize if design.tensor else 1
    rows = design.m0 * design.group[1], design.n0 * design.group[0]
    return Shelf(rows[0], design.k0, deep, 2), Shelf(rows[1], design.k0, deep, 8)


class _Stage:
    """Moves a side from global memory to a ring of shelves, through registers if it must."""

    def __init__(
        self, source: InPlace | Reshaped, design: Design, shelf: Shelf, first: Value, me: Value
    ) -> None:
        k, (held, along_k, width, aligned, *_) = source.k, source.reading
        assert isinstance(k, OpenCLBuilder) and design.group is not None
        self.k, self.source, self.shelf, self.first = k, source, shelf, first
        self.memory = k.array(held.word, design.stages * shelf.size, "local")
        nbytes, team = width * held.word.itemsize, math.prod(design.group)
        self.direct = design.tensor and along_k and aligned and nbytes >= 4 and source.is_verbatim
        # Registers hold whole words, or a GPU would unpack narrow ones and pack them again.
        self.carrier = U32 if held.word.itemsize < 4 <= nbytes else held.word
        vectors = shelf.rows * shelf.depth // width
        self.moves: list[tuple[Value, Value]] = []
        for start in range(0, vectors, team):
            number = me + start
            if along_k:  # neighbours share a row for as long as that fills a memory transaction
                beside = vector_width(shelf.depth // width, max(max(shelf.deep, 8) // width, 1))
                row = number // beside % shelf.rows
                column = (number // (beside * shelf.rows) * beside + number % beside) * width
            else:
                across = shelf.rows // width
                row, column = number % across * width, number // across
            self.moves.append((row, column))
        self.last = me < vectors % team if vectors % team else None  # who has a last move
        nothing = k.constant(0, held.word, width).view(self.carrier)
        self.registers = [] if self.direct else [k.variable(nothing) for _ in self.moves]

    def _each(self, move: Callable[[int, Value, Value], None]) -> None:
        for i, (row, column) in enumerate(self.moves):
            if self.last is None or i < len(self.moves) - 1:
                move(i, row, column)
            else:
                with self.k.when(self.last):
                    move(i, row, column)

    def fetch(self, step: Value, slot: Value, masked: bool) -> None:
        def move(i: int, row: Value, column: Value) -> None:
            at = self.first + row, step * self.shelf.depth + column, masked
            if self.direct:
                target = self.at(slot) + self.shelf.position(row, column)
                tensor_cores.copy(target, *self.source.address(*at), self.source.reading.width)
            else:
                self.registers[i].value = self.source.read(*at).view(self.carrier)

        self._each(move)

    def shelve(self, slot: Value) -> None:
        shelf, along_k = self.shelf, self.source.reading.along_k
        adjacent = along_k == (shelf.deep > 1)

        def move(i: int, row: Value, column: Value) -> None:
            words = self.registers[i].value.view(self.memory.type)
            run = min(words.lanes, 4) if shelf.deep == 1 else words.lanes
            run = min(run, VECTOR_BYTES // words.type.itemsize) if adjacent else 1
            for lane in range(0, words.lanes, run):
                at = (row, column + lane) if along_k else (row + lane, column)
                self.at(slot).store(shelf.position(*at), words[lane : lane + run])

        if not self.direct:
            self._each(move)

    def at(self, slot: Value) -> Aligned:
        return Aligned.of(self.memory + slot * self.shelf.size)

    def place(self, slot: Value, first: Value) -> tensor_cores.Place:
        shelf, memory = self.shelf, self.at(slot) + first * self.shelf.deep

        def find(row: Value, column: Value) -> Callable[[int, int], Pointer]:
            corner = memory + shelf.position(row, column)
            return lambda i, j: corner + (i * shelf.deep + j // shelf.deep * shelf.pitch)

        return find

    def reader(self, slot: Value, mine: Spread) -> Callable[[int, int], Value]:
        memory = self.at(slot)
        return lambda i, j: memory.load(self.shelf.position(mine.at(i), j), mine.run)


def _banded(k: OpenCLBuilder) -> tuple[Value, Value]:
    """The row and the column of this work-group's part of the result."""
    x, y = k.work_item("group_id", 0), k.work_item("group_id", 1)
    top = y // _BAND * _BAND
    height = k.min(k.parameter("groups_down") - top, _BAND)
    number = (y - top) * k.parameter("groups_across") + x
    return top + number % height, number // height


def gemm_staged(k: OpenCLBuilder, design: Design) -> None:
    """ "local" and "tensor". A warp covers a rectangle of the result, to read little twice."""
    assert design.group is not None
    (across, down), m0, n0, tensor = design.group, design.m0, design.n0, design.tensor
    k.group, operands = design.group, Share(k, design)
    me = k.work_item("local_id", 0) + k.work_item("local_id", 1) * across
    m, n = _banded(k)
    m, n = k.parameter("first_m") + m * (m0 * down), k.parameter("first_n") + n * (n0 * across)
    a, b = stages = [
        _Stage(matrix(operands, side, reading, operands.number), design, shelf, first, me)
        for side, reading, shelf, first in zip(
            "ab", (design.a, design.b), shelves(design), (m, n), strict=True
        )
    ]

    wide, high = tensor_cores.WARP if tensor else (math.gcd(across, 8), math.gcd(down, 4))
    warp, lane = me // (wide * high), me % (wide * high)
    top, left = warp // (across // wide) * (high * m0), warp % (across // wide) * (wide * n0)
    row_run, column_run = 1 if tensor else vector_width(m0, 4), design.out.width
    rows = Spread(top + lane // wide * row_run, row_run, high * row_run)
    columns = Spread(left + lane % wide * column_run, column_run, wide * column_run)
    tile = Tile(operands, design, 2 if tensor else column_run, along_k=False)

    # The last step goes first, so that the loop meets only whole ones.
    start, steps = operands.steps((operands.K + (design.k0 - 1)) // design.k0)
    lead, direct = design.stages - 1, a.direct or b.direct

    def fetch(turn: Value, slot: Value, is_first: bool = False) -> None:
        step = start + (steps if is_first else turn) - 1
        with k.when(turn < steps):
            for stage in stages:
                stage.fetch(step, slot, masked=is_first and design.tail)
        if direct:
            tensor_cores.close_copies(k)

    def shelve(slot: Value, wait: bool) -> None:
        for stage in stages:
            stage.shelve(slot)
        if wait:
            if direct:
                tensor_cores.await_copies(k, lead - 1)
            k.barrier()

    for early in range(lead):
        fetch(k.to_index(early), k.to_index(early), early == 0)
        shelve(k.to_index(early), wait=early == lead - 1)
    full, empty = k.variable(k.to_index(0)), k.variable(k.to_index(lead))
    for turn in tile.steps(steps):
        slot = full.value
        fetch(turn + lead, empty.value)
        if tensor:
            tensor_cores.add(tile, a.place(slot, top), b.place(slot, left), lane)
        else:
            tile.add(
                tile.patch(a.reader(slot, rows), Reading(design.a.held, False, row_run)),
                tile.patch(b.reader(slot, columns), Reading(design.b.held, False, column_run)),
            )
        shelve(empty.value, wait=True)
        full.value, empty.value = k.where(slot < lead, slot + 1, 0), slot
    rows, columns = rows._replace(first=rows.first + m), columns._replace(first=columns.first + n)
    tile.finish(operands.batch(operands.number), rows, columns)
