"""Elementwise kernels on OpenCL. Neighbouring work-items take neighbouring vectors."""

from __future__ import annotations

import functools
import operator

from ... import plans
from ...kernel import I32, I64, Value
from ...kernel.opencl import OpenCLBuilder
from ..access import Run
from ..elementwise import Step, Work, coordinates, write_step
from . import runtime

_SHORT_REACH = 1 << 27  # elements whose bytes, and whose bits if they are packed, int32 can count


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
        return Run([*coordinates(k, row, step.rank), column], lanes=lanes)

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


def plan(work: Work, config: plans.Config) -> plans.Plan:
    on, step = runtime.device(work.output.device), work.step()
    groups = [1 << i for i in range(min(on.info.max_work_group_size, 1024).bit_length())]
    space: plans.Space = {"lanes": step.widths(16), "unroll": [1, 2, 4, 8], "group": groups[-6:]}
    plans.check(config, space | {"group": groups})
    columns = max(work.shape[-1], 1)
    most = max(n for n in (1, 4, 16) if n <= columns or step.rank == 1) if on.is_cpu else 1
    default = {
        "lanes": step.widths(most)[-1],
        "unroll": 1 if on.is_cpu else 4,
        "group": min(256, groups[-1]),
    }
    config = default | config
    lanes, unroll, group = config["lanes"], config["unroll"], config["group"]
    places = work.places.values()
    reach = max(p.offset + p.size + sum(abs(a.stride) * a.size for a in p.axes) for p in places)
    band = (16 if on.is_cpu else 8) if step.crosses else 1
    index = I32 if reach < _SHORT_REACH else I64
    code = runtime.kernel(on, index, _elementwise, step, lanes, unroll, band)
    rows = work.output.size // columns
    vectors = -(-rows // band) * band * -(-columns // lanes)
    grid = max(-(-vectors // (group * unroll)), 1) * group
    scalars = work.scalars() | {"rows": rows}
    launch = runtime.Launch(code, work.buffers(), scalars, (grid,), (group,))
    launch.config, launch.space = config, space
    return launch
