"""Elementwise kernels on the CPU. A task is a tile: some rows, and a range of their columns."""

from __future__ import annotations

import math

from ... import plans
from ...kernel import Type, Value
from ...kernel.llvm import LLVMBuilder
from ..access import Run
from ..elementwise import Step, Work, coordinates, write_step
from . import pool, runtime

_TASK = 1 << 14  # values; a thread is worth waking for one task
_STRIDED_COLUMNS = 64  # the cache lines of a transposed operand then last until the next row


def _span(step: Step, lanes: int, unroll: int) -> int:
    """The values of one pass through the loop: a whole number of every operand's blocks."""
    return math.lcm(lanes * unroll, *(block.block_size for block in step.blocks))


def _elementwise(k: LLVMBuilder, step: Step, lanes: int, unroll: int) -> None:
    def number(name: str, type: Type) -> Value:
        return k.buffer(name, type)[0]

    height, width, across = (k.parameter(name) for name in ("height", "width", "across"))
    top, left = k.task / across * height, k.task % across * width
    right = k.min(left + width, k.parameter(f"size{step.rank - 1}"))
    span = _span(step, lanes, unroll)
    whole = left + (right - left) // span * span
    for row in k.range(top, k.min(top + height, k.parameter("rows"))):
        outer = coordinates(k, row, step.rank)
        for column in k.range(left, whole, span):
            runs = [Run([*outer, column + at], lanes=lanes) for at in range(0, span, lanes)]
            write_step(k, step, runs, number, adjacent=True)
        if all(block.block_size % span for block in step.blocks):
            for column in k.range(whole, right, lanes):
                write_step(k, step, [Run([*outer, column], -1, lanes, right - column)], number)


def plan(work: Work, config: plans.Config) -> plans.Plan:
    step, size, columns = work.step(), work.output.size, work.shape[-1]
    widths, register = step.widths(64), 4 * runtime.isa().lanes
    space: plans.Space = {
        "lanes": widths[-5:],
        "unroll": [1, 2, 4, 8],
        "threads": sorted({min(1 << i, runtime.threads()) for i in range(9)}),
    }
    plans.check(config, space | {"lanes": widths, "threads": range(1, pool.MAX_THREADS + 1)})
    strided = any(form.strides[-1] is None for form in (*step.inputs, step.output) if form)
    default = {
        "lanes": min(register // step.widest, widths[-1], 16 if strided else 64),
        "unroll": 1 if step.blocks or strided or len(step.formula.nodes) > 8 else 4,
        "threads": runtime.threads(),
    }
    config = default | config
    span = _span(step, config["lanes"], config["unroll"])
    width = _STRIDED_COLUMNS if strided and step.rank > 1 else _TASK
    width = -(-min(width, max(columns, 1)) // span) * span
    rows, height = size // max(columns, 1), max(_TASK // width, 1)
    across = -(-columns // width)
    scalars = work.scalars() | {"rows": rows, "height": height, "width": width, "across": across}
    code = runtime.kernel(_elementwise, step, config["lanes"], config["unroll"])
    threads = min(config["threads"], max(size // _TASK, 1))
    job = runtime.Job(code, work.buffers(), scalars, -(-rows // height) * across, threads)
    job.config, job.space = config, space
    return job
