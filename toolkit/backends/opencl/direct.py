"""Kernels whose work-items read their own operands from global memory."""

from __future__ import annotations

from ...dtypes import Block
from ...kernel import Value
from ...kernel.opencl import OpenCLBuilder
from ..access import Run
from .blocks import decoder
from .matrices import Reshaped, matrix
from .split import Share
from .tile import Design, Spread, Tile


def _sum(operands: Share, design: Design, m: Value, n: Value, part: Value, parts: int) -> Tile:
    """The tile at `(m, n)`, over every `parts`-th step of this work-group's share of K."""
    k, k0 = operands.k, design.k0
    a, b = (matrix(operands, *side, operands.number) for side in (("a", design.a), ("b", design.b)))
    if design.cpu and design.b.along_k:  # a CPU's vectors must run the way that memory does
        tile = Tile(operands, design, design.b.width, along_k=True)
    else:
        tile = Tile(operands, design, design.out.width, along_k=False)

    def add(step: Value, masked: bool) -> None:
        left, dtype = tile.patch(a.patch(m, step * k0, masked), design.a), operands.b.dtype
        if design.cpu and design.a.width > 1 and not tile.along_k:
            left = tile.through_memory(left)
        if design.b.raw:
            assert isinstance(b, Reshaped) and isinstance(dtype, Block)
            tile.add(left, tile.patch(decoder(b, dtype, n, step, design.n0), design.b))
        else:
            tile.add(left, tile.patch(b.patch(n, step * k0, masked), design.b))

    whole = operands.K // k0
    start, steps = operands.steps(whole)
    if design.tail:
        with k.when((whole * k0 < operands.K) & (part + operands.part).eq(0)):
            add(whole, masked=True)
    for step in tile.steps((steps + (parts - 1) - part) // parts):
        add(start + step * parts + part, masked=False)
    return tile


def gemm(k: OpenCLBuilder, design: Design) -> None:
    """A tile for each work-item: "native", "reshaped_rhs_only" and "reshaped"."""
    operands = Share(k, design)
    n = k.parameter("first_n") + k.work_item(axis=0) * design.n0
    m = k.parameter("first_m") + k.work_item(axis=1) * design.m0
    with k.when((m < operands.M) & (n < operands.N)):
        tile = _sum(operands, design, m, n, k.to_index(0), 1)
        tile.finish(operands.batch(operands.number), Spread(m), Spread(n))


def gemv(k: OpenCLBuilder, design: Design) -> None:
    """ "vector": work-items share a tile's K, so that a few rows are enough to fill a device.

    The work-group's x axis runs the way that the right side's memory does.
    """
    assert design.group is not None
    operands, (m0, n0) = Share(k, design), (design.m0, design.n0)
    split = 0 if design.b.along_k else 1
    parts, tiles = design.group[split], design.group[1 - split]
    part, tile_number = k.work_item("local_id", split), k.work_item("local_id", 1 - split)
    n = k.parameter("first_n") + (k.work_item("group_id", 0) * tiles + tile_number) * n0
    m, batch = k.work_item("group_id", 1) * m0, operands.batch(operands.number)
    k.group = design.group
    if parts == 1:
        with k.when(n < operands.N):
            tile = _sum(operands, design, m, n, part, 1)
            tile.finish(batch, Spread(m), Spread(n))
        return
    tile, pitch = _sum(operands, design, m, n, part, parts), parts | 1
    shared = k.array(tile.totals.type, tiles * m0 * n0 * pitch, "local")
    shared += tile_number * (m0 * n0 * pitch)
    for i in range(m0 * n0):
        shared[part + i * pitch] = tile.totals[i]
    k.barrier()
    for at in k.range(part, m0 * n0, parts):
        total = k.variable(shared[at * pitch])
        for other in k.range(1, parts):
            total.value += shared[at * pitch + other]
        row, column = m + at // n0, n + at % n0
        with k.when((row < operands.M) & (column < operands.N)):
            run = Run([*batch, row, column])
            operands.finish(run, total.value.cast(operands.epilogue.sums))
