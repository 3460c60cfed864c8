"""The arithmetic of a depthwise convolution, where each column reads one channel."""

from __future__ import annotations

from collections.abc import Sequence

from ..kernel import Index, Value
from .access import Run
from .operands import Operands


def inputs(operands: Operands, pixel: Sequence[Index], run: Run, multiplied: bool) -> Value:
    """An input pixel's terms for a run of columns; `multiplied` if columns share channels."""
    k, first = operands.k, run.at[-1]
    if not multiplied:
        return operands.terms(operands.a, Run([*pixel, first], -1, run.lanes, run.count))
    share = operands.N / k.parameter("channels")
    channels = [k.min(first + lane, operands.N - 1) / share for lane in range(run.lanes)]
    return k.join([operands.terms(operands.a, Run([*pixel, channel])) for channel in channels])


def weights(operands: Operands, tap: Index, run: Run) -> Value:
    return operands.terms(operands.b, Run([run.at[-1], tap], -2, run.lanes, run.count))


def step(operands: Operands, run: Run, multiplied: bool) -> None:
    """Compute and store a run along a row of `out`, straight from the operands."""
    k, (height, width) = operands.k, operands.window("taps")
    pixel = operands.pixel(k.to_index(run.at[0]))
    sums = k.variable(k.constant(0, operands.epilogue.sums, run.lanes))
    for y in k.range(height):
        for x in k.range(width):
            at, exists = operands.sources(pixel, [y, x])
            with k.when(exists):
                terms = inputs(operands, at, run, multiplied)
                sums.value = k.mad(terms, weights(operands, y * width + x, run), sums.value)
    operands.finish(run, sums.value)
