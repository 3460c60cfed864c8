"""How a CPU walks elementwise work. A task is a tile: some rows, and a range of their columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .. import plans
from ..dtypes import Block
from ..kernel import Builder, Index, Type, Value
from ..sizes import ceil_div, round_up
from .access import Access, Form, Run, coordinates, storage
from .elementwise import Step, Work, write_step
from .host import CACHE_LINE

TASK = 1 << 14  # values; a thread is worth waking for one task
_TILE_ROWS, _TILE_COLUMNS = 128, 128  # where an operand runs down the columns
_SQUARE = 16  # bytes along the side of a square that is transposed in registers
_MOST_STAGED = 4  # tiles on the stack


class Tiling(NamedTuple):
    step: Step
    lanes: int
    unroll: int
    staged: tuple[int, ...]  # the inputs that are transposed first


class _Staged(Access):
    """An operand that runs down the columns. A tile of it is transposed onto the stack first."""

    def stage(
        self, outer: Sequence[Value], rows: Sequence[Value], span: Sequence[Value], width: int
    ) -> None:
        k, word = self.k, storage(self.dtype).word
        side = _SQUARE // word.itemsize
        self._pitch = width + CACHE_LINE // word.itemsize
        self._tile = k.array(word, (_TILE_ROWS + side) * self._pitch)
        self._origin = (side - rows[0]) * self._pitch + side - span[0]
        low = [lane // 2 + lane % 2 * side for lane in range(side)]
        high = [lane + side // 2 for lane in low]
        for column in k.range(span[0], span[1], side):
            column = k.min(column, span[1] - side)  # the last square overlaps the one before
            for row in k.range(rows[0], rows[1], side):
                row = k.min(row, k.max(rows[1], side) - side)
                runs = [Run([*outer, row, column + i], -2, side) for i in range(side)]
                square = [Access.words(self, run) for run in runs]
                for _ in range(side.bit_length() - 1):
                    pairs = zip(square[: side // 2], square[side // 2 :], strict=True)
                    square = [a.shuffle(picks, b) for a, b in pairs for picks in (low, high)]
                for i, words in enumerate(square):
                    self._tile[self._origin + (row + i) * self._pitch + column] = words

    def words(self, run: Run) -> Value:
        return self._tile.load(self._origin + run.at[-2] * self._pitch + run.at[-1], run.lanes)


def _span(step: Step, lanes: int, unroll: int) -> int:
    """The values of one pass through the loop: a whole number of every operand's blocks."""
    return math.lcm(lanes * unroll, *(block.block_size for block in step.blocks))


def _unchanging(step: Step) -> set[str]:
    """Scales, numbers and blocks. Any other input may also be the output."""
    forms = {f"x{i}": form for i, form in enumerate(step.inputs)}
    fixed = {name for name, form in forms.items() if not form or isinstance(form.dtype, Block)}
    return fixed | {
        f"{name}_{part}" for name in (*forms, "out") for part in ("scale", "zero_point")
    }


def _planes(k: Builder, rank: int, top: Value, bottom: Value) -> Iterator[Any]:
    """Splits rows by their outer coordinates, so that no row pays for a division."""
    if rank < 3:
        yield [], (top, bottom)
        return
    size = k.parameter(f"size{rank - 2}")
    for plane in k.range(top / size, (bottom - 1) / size + 1):
        first = plane * size
        yield coordinates(k, plane, rank - 2), (k.max(top - first, 0), k.min(bottom - first, size))


def write_tile(
    k: Builder,
    task: Value,
    tiling: Tiling,
    number: Callable[[str, Type], Value],
    output: Mapping[str, Access],
) -> None:
    """`output` may hold a device's own way to write whole vectors to "out"."""
    step, lanes, unroll, staged = tiling
    k.unchanging = _unchanging(step)
    height, width, across = (k.parameter(name) for name in ("height", "width", "across"))
    top, left = task / across * height, task % across * width
    right = k.min(left + width, k.parameter(f"size{step.rank - 1}"))
    span = _span(step, lanes, unroll)
    whole = left + (right - left) // span * span
    tiles = {
        f"x{i}": _Staged(k, f"x{i}", f) for i, f in enumerate(step.inputs) if f and i in staged
    }
    for outer, rows in _planes(k, step.rank, top, k.min(top + height, k.parameter("rows"))):
        for tile in tiles.values():
            tile.stage(outer, rows, (left, right), max(_TILE_COLUMNS, span))
        for row in k.range(*rows):
            at: list[Index] = [*outer, row][: step.rank - 1]
            for column in k.range(left, whole, span):
                runs = [Run([*at, column + i], lanes=lanes) for i in range(0, span, lanes)]
                write_step(k, step, runs, number, {**tiles, **output}, adjacent=True)
            if span > 1 and all(block.block_size % span for block in step.blocks):
                for column in k.range(whole, right):
                    write_step(k, step, [Run([*at, column])], number, tiles)


def _runs_down(form: Form | None) -> bool:
    if form is None or isinstance(form.dtype, Block) or storage(form.dtype).is_packed:
        return False
    return form.strides[-2:] == (1, None)


def vectors(step: Step, columns: int, register: int, most: int) -> plans.Config:
    """Several registers at once, which hides latency and lets narrow types fill a register."""
    lanes = min(16 * register // step.widest, step.widths(most)[-1])
    forms = [form for form in (*step.inputs, step.output) if form]
    if any(form.strides[-1] is None for form in forms):
        lanes = min(lanes, 16)
    lanes = math.gcd(lanes, *(form.groups[-1] for form in forms if form.groups[-1] % 4 == 0))
    if step.rank > 1 and not step.blocks and columns < 16 * lanes:  # the rest go one at a time
        lanes = min(
            step.widths(lanes)[::-1], key=lambda n: columns // n * (1 + n / 8) + columns % n
        )
    return {"lanes": lanes, "unroll": 1}


def cut(work: Work, config: plans.Config) -> tuple[Tiling, dict[str, int], int]:
    """What the kernel is compiled for, its scalars, and the number of tiles."""
    step, columns = work.step(), work.shape[-1]
    roomy = step.rank > 1 and min(work.shape[-2:]) >= _SQUARE
    staged = tuple(i for i, f in enumerate(step.inputs) if roomy and _runs_down(f))[:_MOST_STAGED]
    span = _span(step, config["lanes"], config["unroll"])
    width = round_up(min(_TILE_COLUMNS if step.crosses else TASK, max(columns, 1)), span)
    staged = staged if span <= 2 * _TILE_COLUMNS else ()
    height = _TILE_ROWS if staged else max(TASK // width, 1)
    rows, across = work.output.size // max(columns, 1), ceil_div(columns, width)
    scalars = work.scalars() | {"rows": rows, "height": height, "width": width, "across": across}
    tiling = Tiling(step, config["lanes"], config["unroll"], staged)
    return tiling, scalars, ceil_div(rows, height) * across
