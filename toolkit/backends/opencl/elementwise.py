"""Elementwise kernels on OpenCL.

Neighbouring work-items take neighbouring vectors. On a CPU, a work-group of one walks a tile.
"""

from __future__ import annotations

import functools
import operator

from ... import plans
from ...kernel import I64, Value
from ...kernel.opencl import OpenCLBuilder
from ...sizes import ceil_div, round_up
from .. import tiles
from ..access import Run, coordinates
from ..elementwise import Step, Work, write_step
from . import runtime

_BAND = 8  # rows, where an operand runs down the columns


def _elementwise(k: OpenCLBuilder, step: Step, lanes: int, unroll: int, band: int) -> None:
    """Vectors are numbered down a `band` of rows first, and then along it."""
    rows, columns = k.parameter("rows"), k.parameter(f"size{step.rank - 1}")
    group = k.work_item("local_size")
    first = k.work_item("group_id") * group * unroll + k.work_item("local_id")

    def locate(vector: Value) -> tuple[Value, Value]:
        if step.rank == 1:
            return k.to_index(0), vector * lanes
        across, strip = k.max((columns + (lanes - 1)) // lanes, 1), vector // band
        return strip / across * band + vector % band, strip % across * lanes

    def run(row: Value, column: Value, lanes: int) -> Run:
        return Run([*coordinates(k, row, step.rank - 1), column], lanes=lanes)

    starts = [locate(first + group * i) for i in range(unroll)]
    whole = functools.reduce(
        operator.and_, [(r < rows) & (c + lanes <= columns) for r, c in starts]
    )
    with k.when(whole):
        write_step(k, step, [run(*start, lanes) for start in starts], k.parameter)
    if lanes * unroll > 1:
        with k.when(~whole):
            for vector in k.range(first, first + group * unroll, group):
                row, start = locate(vector)
                for column in k.range(start, k.where(row < rows, k.min(start + lanes, columns), 0)):
                    write_step(k, step, [run(row, column, 1)], k.parameter)


def _tile(k: OpenCLBuilder, tiling: tiles.Tiling) -> None:
    tiles.write_tile(k, k.work_item(), tiling, k.parameter, {})


def _by_tiles(on: runtime.Device, work: Work, config: plans.Config) -> runtime.Launch:
    tiling, scalars, tasks = tiles.cut(work, config)
    code = runtime.kernel(on, I64, _tile, tiling)
    return runtime.Launch(code, work.buffers(), scalars, (tasks,), (1,))


def _by_vectors(on: runtime.Device, work: Work, config: plans.Config) -> runtime.Launch:
    step, lanes, unroll, columns = work.step(), config["lanes"], config["unroll"], work.shape[-1]
    band, rows = _BAND if step.crosses else 1, work.output.size // max(columns, 1)
    vectors = round_up(rows, band) * ceil_div(columns, lanes)
    index = runtime.index_type(work.places.values(), vectors * lanes)
    code = runtime.kernel(on, index, _elementwise, step, lanes, unroll, band)
    group = config.setdefault("group", code.group(256))
    code.check((group, 1))
    grid, scalars = ceil_div(vectors, group * unroll) * group, work.scalars() | {"rows": rows}
    return runtime.Launch(code, work.buffers(), scalars, (grid,), (group,))


def plan(work: Work, config: plans.Config) -> plans.Plan:
    on, step = runtime.device(work.output.device), work.step()
    groups = [1 << i for i in range(min(on.info.max_work_group_size, 1024).bit_length())]
    widths, is_simd = step.widths(on.builder.most_lanes), on.lanes > 1
    space: plans.Space = {"lanes": widths[-5:], "unroll": [1, 2, 4, 8]}
    plans.check(config, space | {"lanes": widths, "group": groups})
    if is_simd:
        default = tiles.vectors(step, work.shape[-1], on.lanes, widths[-1]) | {"group": 1}
    else:
        default = {"lanes": 1, "unroll": 4}
    config = default | config
    launch = (_by_tiles if is_simd and config["group"] == 1 else _by_vectors)(on, work, config)
    launch.config, launch.space = config, space | {"group": sorted({config["group"], *groups[-6:]})}
    return launch
