"""Depthwise convolutions: a work-item makes a run of one pixel's channels."""

from __future__ import annotations

from ... import plans
from ...kernel import Type
from ...kernel.opencl import OpenCLBuilder
from .. import depthwise
from ..access import Run
from ..operands import Operands
from ..product import Product, Shapeless
from . import runtime
from .matrices import Aligned, is_aligned


def _depthwise(
    k: OpenCLBuilder, product: Shapeless, lanes: int, even: bool, multiplied: bool, aligned: str
) -> None:
    operands, number = Operands(k, product), k.work_item()
    for tensor in (operands.a, operands.b, operands.out):
        if tensor.name in aligned.split():
            tensor.data = Aligned.of(tensor.data)
    runs = (operands.N + (lanes - 1)) // lanes
    m, n = number // runs, number % runs * lanes
    count = k.where(m < operands.M, operands.N - n, 0)
    with k.when(count >= lanes):
        depthwise.step(operands, Run([m, n], -1, lanes), multiplied)
    if not even:
        with k.when(count < lanes):
            for column in k.range(n, n + count):
                depthwise.step(operands, Run([m, column]), multiplied)


def plan(product: Product, on: runtime.Device, index: Type, chosen: plans.Config) -> plans.Plan:
    m, n, _, _ = product.sizes
    widths = [1, 2, 4, 8, 16]
    plans.check(chosen, {"n0": widths, "lws_x": range(1, 1025)})
    lanes = min(2 * on.lanes if on.is_cpu else 4, 16, 1 << n.bit_length() - 1)
    lanes = int(chosen.get("n0", lanes))
    axes = {"a": -1, "b": -2, "out": -1}
    aligned = " ".join(s for s, axis in axes.items() if is_aligned(product.layouts[s], axis, lanes))
    details = lanes, n % lanes == 0, n != product.a.shape[-1], aligned
    code = runtime.kernel(on, index, _depthwise, product.shapeless, *details)
    group = int(chosen.get("lws_x", code.group(128)))
    code.check((group, 1))
    grid = -(-m * -(-n // lanes) // group) * group
    launch = runtime.Launch(code, product.buffers, product.scalars, (grid,), (group,))
    launch.config = {"n0": lanes, "lws_x": group}
    launch.space = {"n0": widths, "lws_x": sorted({16, 32, 64, 128, 256, group})}
    return launch
