"""Depthwise convolutions: a work-item makes a run of one pixel's channels."""

from __future__ import annotations

from ... import plans
from ...kernel import Type
from ...kernel.opencl import OpenCLBuilder
from ...sizes import ceil_div, floor_power_of_two, round_up
from .. import depthwise
from ..access import Run
from ..operands import Operands
from ..product import Product, Shapeless
from . import runtime
from .matrices import Aligned, is_aligned, vector_width

_WIDTHS = [1, 2, 4, 8, 16, 24, 32, 48, 64]


def _depthwise(
    k: OpenCLBuilder, product: Shapeless, n0: int, even: bool, multiplied: bool, aligned: str
) -> None:
    operands, number, lanes = Operands(k, product), k.work_item(), vector_width(n0, 16)
    for tensor in (operands.a, operands.b, operands.out):
        if tensor.name in aligned.split():
            tensor.data = Aligned.of(tensor.data)
    pieces = (operands.N + (n0 - 1)) // n0
    m, n = number // pieces, number % pieces * n0
    count = k.where(m < operands.M, operands.N - n, 0)
    with k.when(count >= n0):
        runs = [Run([m, n + at], -1, lanes) for at in range(0, n0, lanes)]
        depthwise.convolve(operands, m, runs, multiplied)
    if not even:
        with k.when(count < n0):
            for column in k.range(n, n + count):
                depthwise.convolve(operands, m, [Run([m, column])], multiplied)


def _usual_width(channels: int, on: runtime.Device) -> int:
    """A CPU spreads the cost of finding each tap over as many channels as it can."""
    if on.lanes == 1:
        return min(4, floor_power_of_two(channels))
    fitting = [n0 for n0 in _WIDTHS if n0 <= min(channels, 8 * on.lanes)]
    return min(fitting, key=lambda n0: channels // n0 * (1 + n0 / 24) + channels % n0)


def plan(product: Product, on: runtime.Device, index: Type, chosen: plans.Config) -> plans.Plan:
    m, n, _, _ = product.sizes
    plans.check(chosen, {"n0": _WIDTHS, "lws_x": range(1, 1025)})
    n0 = int(chosen.get("n0", _usual_width(n, on)))
    axes, lanes = {"a": -1, "b": -2, "out": -1}, vector_width(n0, 16)
    aligned = " ".join(s for s, axis in axes.items() if is_aligned(product.layouts[s], axis, lanes))
    details = n0, n % n0 == 0, n != product.a.shape[-1], aligned
    code = runtime.kernel(on, index, _depthwise, product.shapeless, *details)
    group = int(chosen.get("lws_x", code.group(128)))
    code.check((group, 1))
    grid = round_up(m * ceil_div(n, n0), group)
    launch = runtime.Launch(code, product.buffers, product.scalars, (grid,), (group,))
    launch.config = {"n0": n0, "lws_x": group}
    launch.space = {"n0": _WIDTHS, "lws_x": sorted({16, 32, 64, 128, 256, group})}
    return launch
