"""The kernel that quantizes for the least error of a layer's output, with a row in each lane.

A row's errors `e` cost `e @ H @ e`. Columns are taken in runs, in the order of a factor of `H`:

1. Move a run's values to where they best cancel the errors so far, choose their scales, and round
   them in turn, each making up for those before it. This is GPTQ's rule.
2. Sweep over the runs again, moving one scale or one value at a time to its best storable place.
"""

from __future__ import annotations

from ...dtypes import Block
from ...kernel import Builder, Value
from ...layout import Layout
from ...sizes import ceil_div
from .. import access
from ..access import Form, sizes
from ..items import Items, arguments
from .grids import BlockGrid, FixedGrid
from .rows import Rows

_SWEEPS = (0, 2, 5)


def calibrating(
    values: Layout, grid: Layout, effort: int, run: int, rows: range, lanes: int
) -> Items:
    """`grid` lays out the result. Unless that has blocks, "out" receives float32 values."""
    scalars, tensors = arguments([values, grid], ["values", "grid"])
    scalars |= {"first": rows.start, "last": rows.stop - 1, "columns": values.shape[-1]}
    scalars |= sizes(values) | {"sweeps": _SWEEPS[effort]}
    buffers = ["out", "scratch", "order", "costs", "factor", "hessian", *tensors, "fault"]
    args = effort if isinstance(grid.dtype, Block) else 0, run, *map(access.form, (values, grid))
    return Items(
        calibrate, args, ceil_div(len(rows), lanes), values.shape[-1] ** 2, buffers, scalars
    )


def calibrate(
    k: Builder, item: Value, lanes: int, effort: int, run: int, source: Form, result: Form
) -> None:
    rows, dtype = Rows(k, item, lanes, run, source), result.dtype
    grid = BlockGrid(rows, dtype, effort) if isinstance(dtype, Block) else FixedGrid(rows, result)
    targets, misses, slopes = rows.private(), rows.private(), rows.private()
    for at in k.range(0, rows.length, run):
        rows.factor.multiply(targets, rows.errors, 0, at, at)
        for i in k.range(run):
            targets[i] += rows.values[rows.column(at + i)]
        rows.round_in_turn(at, targets, grid.choose(at, targets), misses)
        for i in k.range(run):
            rows.errors[at + i] = rows.values[rows.column(at + i)] - (targets[i] - misses[i])
    for _ in k.range(k.parameter("sweeps")):
        for at in k.range(0, rows.length, run):
            rows.hessian.multiply(slopes, rows.errors, 0, rows.length, at)
            rows.descend(at, slopes, grid.refit(at, slopes))
    for position in k.range(rows.length):
        rows.values[rows.column(position)] = rows.rounded(position)
    grid.write()
