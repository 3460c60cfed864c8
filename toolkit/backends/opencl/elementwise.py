"""Elementwise kernels on OpenCL. Neighbouring work-items take neighbouring vectors."""

from __future__ import annotations

from ... import plans
from ...kernel import I32, I64, Value
from ...kernel.opencl import OpenCLBuilder
from ..access import Run
from ..elementwise import Step, Work, coordinates, write_step
from . import runtime

_SHORT_REACH = 1 << 27  # elements whose bytes, and whose bits if they are packed, int32 can count


def _elementwise(k: OpenCLBuilder, step: Step, lanes: int, unroll: int) -> None:
    vectors, columns = k.parameter("vectors"), k.parameter(f"size{step.rank - 1}")
    group = k.work_item("local_size")
    first = k.work_item("group_id") * group * unroll + k.work_item("local_id")

    def locate(vector: Value) -> list[Value]:
        if step.rank == 1:
            return [vector * lanes]
        across = (columns + (lanes - 1)) // lanes
        return [*coordinates(k, vector / across, step.rank), vector % across * lanes]

    starts = [locate(first + group * i) for i in range(unroll)]
    whole = first + group * (unroll - 1) < vectors
    for at in starts:
        whole &= at[-1] + lanes <= columns
    with k.when(whole):
        write_step(k, step, [Run(at, lanes=lanes) for at in starts], k.parameter)
    if lanes * unroll > 1:
        with k.when(~whole):
            for vector in k.range(first, k.min(first + group * unroll, vectors), group):
                *outer, start = locate(vector)
                for column in k.range(start, k.min(start + lanes, columns)):
                    write_step(k, step, [Run([*outer, column])], k.parameter)


def plan(work: Work, config: plans.Config) -> plans.Plan:
    on, step = runtime.device(work.output.device), work.step()
    groups = [1 << i for i in range(min(on.info.max_work_group_size, 1024).bit_length())]
    space: plans.Space = {"lanes": step.widths(16), "unroll": [1, 2, 4, 8], "group": groups[-6:]}
    plans.check(config, space | {"group": groups})
    default = {
        "lanes": min(on.lanes, step.widths(16)[-1]),
        "unroll": 1 if on.is_cpu else 4,
        "group": min(256, groups[-1]),
    }
    config = default | config
    lanes, unroll, group = config["lanes"], config["unroll"], config["group"]
    places = work.places.values()
    reach = max(p.offset + p.size + sum(abs(a.stride) * a.size for a in p.axes) for p in places)
    code = runtime.kernel(
        on, I32 if reach < _SHORT_REACH else I64, _elementwise, step, lanes, unroll
    )
    vectors = work.output.size // max(work.shape[-1], 1) * -(-work.shape[-1] // lanes)
    grid = max(-(-vectors // (group * unroll)), 1) * group
    scalars = work.scalars() | {"vectors": vectors}
    launch = runtime.Launch(code, work.buffers(), scalars, (grid,), (group,))
    launch.config, launch.space = config, space
    return launch
