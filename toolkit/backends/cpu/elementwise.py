"""Elementwise kernels on the CPU. A task is a tile: some rows, and a range of their columns."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ... import plans
from ...dtypes import Block
from ...kernel import Index, Type, Value
from ...kernel.llvm import LLVMBuilder, operand
from ...layout import Layout
from ..access import Access, Form, Run, storage
from ..elementwise import Step, Work, coordinates, write_step
from . import pool, runtime

_TASK = 1 << 14  # values; a thread is worth waking for one task
_TILE_ROWS, _TILE_COLUMNS = 128, 128  # where an operand runs down the columns
_SQUARE = 16  # bytes along the side of a square that is transposed in registers
_MOST_STAGED = 4  # tiles on the stack
_BEYOND_CACHES = 1 << 25  # bytes of operands and output
_LINE = 64


class _Staged(Access):
    """An operand that runs down the columns. A tile of it is transposed onto the stack first."""

    def stage(self, outer: Sequence[Value], rows: Sequence[Value], span: Sequence[Value]) -> None:
        k, word = self.k, storage(self.dtype).word
        side = _SQUARE // word.itemsize
        self._pitch = _TILE_COLUMNS + _LINE // word.itemsize
        self._tile = k.array(word, (_TILE_ROWS + side) * self._pitch)
        self._tile += (side - rows[0]) * self._pitch + side - span[0]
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
                    self._tile[(row + i) * self._pitch + column] = words

    def words(self, run: Run) -> Value:
        return self._tile.load(run.at[-2] * self._pitch + run.at[-1], run.lanes)


class _Streamed(Access):
    """An output that goes around the caches, which saves reading each line before it is written."""

    k: LLVMBuilder

    def write_words(self, run: Run, words: Value) -> None:
        at, nbytes = self.data.view(words.type) + self.index(run.at), words.type.itemsize
        where = f"{operand(at)}, align {min(nbytes * run.lanes, _LINE)}"
        self.k.statement(f"store {operand(words)}, {where}, !nontemporal !{{i32 1}}")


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


def _planes(k: LLVMBuilder, rank: int, top: Value, bottom: Value) -> Iterator[Any]:
    """Splits rows by their outer coordinates, so that no row pays for a division."""
    if rank < 3:
        yield [], (top, bottom)
        return
    size = k.parameter(f"size{rank - 2}")
    for plane in k.range(top / size, (bottom - 1) / size + 1):
        first = plane * size
        yield coordinates(k, plane, rank - 1), (k.max(top - first, 0), k.min(bottom - first, size))


def _elementwise(
    k: LLVMBuilder, step: Step, lanes: int, unroll: int, staged: tuple[int, ...], stream: bool
) -> None:
    def number(name: str, type: Type) -> Value:
        return k.buffer(name, type)[0]

    k.unchanging = _unchanging(step)
    height, width, across = (k.parameter(name) for name in ("height", "width", "across"))
    top, left = k.task / across * height, k.task % across * width
    right = k.min(left + width, k.parameter(f"size{step.rank - 1}"))
    span = _span(step, lanes, unroll)
    whole = left + (right - left) // span * span
    tiles = {
        f"x{i}": _Staged(k, f"x{i}", f) for i, f in enumerate(step.inputs) if f and i in staged
    }
    special = tiles | {"out": _Streamed(k, "out", step.output)} if stream else tiles
    for outer, rows in _planes(k, step.rank, top, k.min(top + height, k.parameter("rows"))):
        for tile in tiles.values():
            tile.stage(outer, rows, (left, right))
        for row in k.range(*rows):
            at: list[Index] = [*outer, row][: step.rank - 1]
            for column in k.range(left, whole, span):
                runs = [Run([*at, column + i], lanes=lanes) for i in range(0, span, lanes)]
                write_step(k, step, runs, number, special, adjacent=True)
            if span > 1 and all(block.block_size % span for block in step.blocks):
                for column in k.range(whole, right):
                    write_step(k, step, [Run([*at, column])], number, tiles)
    if stream:
        k.statement("fence seq_cst")


def _runs_down(form: Form | None) -> bool:
    if form is None or isinstance(form.dtype, Block) or storage(form.dtype).is_packed:
        return False
    return form.strides[-2:] == (1, None)


def _vectors(step: Step, columns: int) -> plans.Config:
    """Several registers at once, which hides latency and lets narrow types fill a register."""
    lanes = min(16 * runtime.isa().lanes // step.widest, step.widths(64)[-1])
    forms = [form for form in (*step.inputs, step.output) if form]
    if any(form.strides[-1] is None for form in forms):
        lanes = min(lanes, 16)
    lanes = math.gcd(lanes, *(form.groups[-1] for form in forms if form.groups[-1] % 4 == 0))
    if step.rank > 1 and not step.blocks and columns < 16 * lanes:  # the rest go one at a time
        lanes = min(
            step.widths(lanes)[::-1], key=lambda n: columns // n * (1 + n / 8) + columns % n
        )
    return {"lanes": lanes, "unroll": 1}


def _may_stream(out: Layout) -> bool:
    starts = [out.offset, *(axis.stride for axis in out.axes[:-1])]
    nbytes = storage(out.dtype).word.itemsize
    return out.axes[-1].stride == 1 and all(start * nbytes % _LINE == 0 for start in starts)


class _Streaming(plans.Plan):
    """Streaming stores must be aligned, and a user's array may not be."""

    def __init__(self, job: Callable[[bool], runtime.Job], position: int) -> None:
        self._job, self._position = functools.cache(job), position

    def run(self, buffers: tuple[Any, ...]) -> None:
        self._job(buffers[self._position].ctypes.data % _LINE == 0).run(buffers)

    def source(self) -> str:
        return self._job(True).source()


def plan(work: Work, config: plans.Config) -> plans.Plan:
    step, size, columns = work.step(), work.output.size, work.shape[-1]
    space: plans.Space = {
        "lanes": step.widths(64)[-5:],
        "unroll": [1, 2, 4, 8],
        "threads": sorted({min(1 << i, runtime.threads()) for i in range(9)}),
        "stream": [0, 1] if _may_stream(work.output) else [0],
    }
    any_count = range(1, pool.MAX_THREADS + 1)
    plans.check(config, space | {"lanes": step.widths(64), "threads": any_count})
    roomy = step.rank > 1 and min(work.shape[-2:]) >= _SQUARE and not step.blocks
    staged = tuple(i for i, f in enumerate(step.inputs) if roomy and _runs_down(f))[:_MOST_STAGED]
    is_large = sum(p.nbytes for p in work.places.values() if not p.repeats) >= _BEYOND_CACHES
    default = {"threads": runtime.threads(), "stream": int(is_large and _may_stream(work.output))}
    config = _vectors(step, columns) | default | config
    span = _span(step, config["lanes"], config["unroll"])
    width = -(-min(_TILE_COLUMNS if step.crosses else _TASK, max(columns, 1)) // span) * span
    staged = staged if width <= _TILE_COLUMNS else ()
    height = _TILE_ROWS if staged else max(_TASK // width, 1)
    rows, across = size // max(columns, 1), -(-columns // width)
    scalars = work.scalars() | {"rows": rows, "height": height, "width": width, "across": across}
    threads = min(config["threads"], max(size // _TASK, 1))
    lanes, unroll, names = config["lanes"], config["unroll"], work.buffers()

    def job(stream: bool) -> runtime.Job:
        code = runtime.kernel(_elementwise, step, lanes, unroll, staged, stream)
        return runtime.Job(code, names, scalars, -(-rows // height) * across, threads)

    result = _Streaming(job, names.index("out")) if config["stream"] else job(False)
    result.config, result.space = config, space
    return result
