"""`split_k`: work-groups share out K, so that a small result can fill a large device.

Their sums go to a buffer, and a second kernel adds them in a fixed order.
"""

from __future__ import annotations

from ...kernel import Value
from ...kernel.opencl import OpenCLBuilder
from ..access import Run
from ..operands import Operands
from ..product import Shapeless
from .matrices import Aligned
from .tile import Design, wrapping

LANES = 4  # rows of the buffer are padded to a multiple


class Share(Operands):
    """One work-group's view of a product. The grid's third axis counts parts within batches."""

    def __init__(self, k: OpenCLBuilder, design: Design) -> None:
        super().__init__(k, design.product)
        self.split, z = design.split, k.work_item(axis=2)
        self.parts = k.parameter("parts") if self.split else k.to_index(1)
        self.number, self.part = k.parameter("first_batch") + z // self.parts, z % self.parts

    def steps(self, total: Value) -> tuple[Value, Value]:
        """This part's first step, and how many it has."""
        each = (total + self.parts - 1) // self.parts
        start = self.part * each
        return start, self.k.clip(total - start, 0, each)

    def finish(self, run: Run, sums: Value) -> None:
        if not self.split:
            return super().finish(run, sums)
        k, (*_, m, n) = self.k, run.at
        row = (self.number * k.parameter("rows") + m) * self.parts + self.part
        partial = Aligned.of(k.buffer("partial", sums.type)) + row * k.parameter("pitch") + n
        for lane in range(0, run.lanes, LANES):
            count = None if run.count is None else run.count - lane
            partial.store(lane, sums[lane : lane + LANES], count)


def add_parts(k: OpenCLBuilder, product: Shapeless, lanes: int) -> None:
    operands, number = Operands(k, product), k.work_item()
    sums, parts, pitch = product.epilogue.sums, k.parameter("parts"), k.parameter("pitch")
    runs = operands.N // lanes
    row, n = number // runs, number % runs * lanes
    with k.when(number < k.parameter("items")):
        partial = Aligned.of(k.buffer("partial", wrapping(sums))) + row * parts * pitch + n
        total = k.variable(partial.load(0, lanes))
        for part in k.range(1, parts):
            total.value += partial.load(part * pitch, lanes)
        at = [*operands.batch(row // operands.M), row % operands.M, n]
        operands.finish(Run(at, -1, lanes), total.value.cast(sums))
