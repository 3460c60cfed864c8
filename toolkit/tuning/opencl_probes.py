"""Kernels that do nothing but read, or nothing but multiply, on an OpenCL device."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..backends.opencl import runtime
from ..ops.cast import asarray
from . import cpu_probes
from .cpu_probes import Probe
from .opencl_kernel import OpenCLKernel

# On a CPU each work-item reads four streams of its own. On a GPU neighbours read together, and
# each pass takes another part, which the compute unit's own cache does not hold.
_READING = """
kernel void probe(global const TYPE *data, global TYPE *out, int length, int passes) {
    size_t me = get_global_id(0), all = get_global_size(0);
    TYPE a = 0, b = 0, c = 0, d = 0;
    for (int pass = 0; pass < passes; pass++) {
        size_t step = CPU ? 1 : all, apart = length * step;
        global const TYPE *at = data + (CPU ? me * 4 * length : (me + pass * 4352L) % all);
        for (int i = 0; i < length; i++, at += step)
            a += at[0], b += at[apart], c += at[2 * apart], d += at[3 * apart];
        if (CPU) out[me * 4] = a;
    }
    a += b + c + d;
    if (CPU || a.s0 + a.s1 + a.s2 + a.s3 == 1) out[me * 4] = a;
}"""
_MULTIPLYING = """
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif
#define EACH _Pragma("unroll") for (int i = 0; i < 12; i++)
kernel void probe(global int *data, int turns) {
    int x = data[0];
    TYPE sums[12], factor = x;
    EACH sums[i] = data[i];
    for (int turn = 0; turn < turns; turn += 8) {
        #pragma unroll
        for (int again = 0; again < 8; again++) EACH sums[i] = sums[i] * factor + factor;
    }
    EACH factor += sums[i];
    if (x) *(global TYPE *)data = factor;
}"""
_TURNS = 1 << 12


def levels(device: str) -> dict[str, int]:
    on = runtime.device(device)
    if on.is_cpu:
        return cpu_probes.levels(device)
    return {"cache": on.info.global_mem_cache_size} if on.info.global_mem_cache_size else {}


def _run(device: str, source: str, items: int, config: dict[str, Any], *args: Any) -> Any:
    on = runtime.device(device)
    group = 1 if on.is_cpu else min(256, on.info.max_work_group_size)
    written = [1 if source is _READING else 0]
    kernel = OpenCLKernel(source, "probe", grid=lambda p: (items, group), updates=written)
    return functools.partial(kernel, *args, config=config)


def reading(device: str, nbytes: int) -> Probe:
    on = runtime.device(device)
    lanes, nbytes = max(on.lanes, 4), min(nbytes, on.info.max_mem_alloc_size // 2)
    units, each = on.info.max_compute_units, 4 * 4 * lanes
    items = units if on.is_cpu else max(min(units * 2048, nbytes // each) // 256, 1) * 256
    length = max(nbytes // (items * each) - 1, 0) | 1
    nbytes = items * each * length
    passes = max((units << 26 if on.is_cpu else units << 23) // nbytes, 1)
    data, out = (
        asarray(np.arange(n, dtype=np.int32), device=device)
        for n in (nbytes // 4, items * 4 * lanes)
    )
    config = {"TYPE": f"uint{lanes}", "CPU": on.is_cpu}
    return nbytes * passes, _run(device, _READING, items, config, data, out, length, passes)


def arithmetic(device: str) -> Iterator[tuple[str, Probe]]:
    on = runtime.device(device)
    widths = {"float32": ("float", on.lanes)}
    if "cl_khr_fp64" in on.extensions:
        widths["float64"] = "double", max(on.lanes // 2, 1)
    if on.has_half and not on.is_cpu:
        widths["float16"] = "half", 2
    items = on.info.max_compute_units * (16 if on.is_cpu else 2048)
    data = asarray(np.zeros(64, np.int32), device=device)
    for family, (name, products) in widths.items():
        config = {"TYPE": f"{name}{products if products > 1 else ''}"}
        run = _run(device, _MULTIPLYING, items, config, data, _TURNS)
        yield family, (2 * 12 * products * _TURNS * items, run)
