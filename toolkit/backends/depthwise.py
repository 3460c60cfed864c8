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


def convolve(operands: Operands, m: Value, runs: Sequence[Run], multiplied: bool) -> None:
    """Compute and store runs of one output pixel, straight from the operands."""
    k, (height, width), pixel = operands.k, operands.window("taps"), operands.pixel(m)
    sums = [k.variable(k.constant(0, operands.epilogue.sums, run.lanes)) for run in runs]
    for y in k.range(height):
        for x in k.range(width):
            at, exists = operands.sources(pixel, [y, x])
            with k.when(exists):
                for run, total in zip(runs, sums, strict=True):
                    terms = inputs(operands, at, run, multiplied)
                    total.value = k.mad(terms, weights(operands, y * width + x, run), total.value)
    for run, total in zip(runs, sums, strict=True):
        operands.finish(run, total.value)
