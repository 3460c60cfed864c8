"""Products with long sums, such as `x.T @ x` for a tall `x`: slabs of K become batches.

Rows then fit in cache, a small result keeps all threads busy, and the workspace stays small.
A second kernel adds up the slabs in a fixed order.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from ... import plans
from ...dtypes.scalar import SCALARS
from ...kernel import I32, Type
from ...kernel.llvm import LLVMBuilder
from ...layout import Axis, Layout, contiguous, layout
from .. import access
from ..access import Run, unravel
from ..host import allocate
from ..operands import Operands
from ..product import Epilogue, Product, Shapeless
from . import runtime

_SHORTEST_SLAB, _FEWEST_SLABS = 4096, 4
_WIDE_WEIGHT = 256  # columns, which a weight that stays packed shares out between threads
_SUMS_PER_THREAD = 50_000
Build: TypeAlias = Callable[[Product, plans.Config], plans.Plan]


def _slab(product: Product) -> int:
    """The slabs' sums take a fraction of the room that the operands do."""
    m, n = product.sizes[:2]
    shortest = _SHORTEST_SLAB * (16 if m * n == 1 else 1)
    return max(shortest, 1 << (4 * min(m, n)).bit_length())


def applies(product: Product, config: plans.Config) -> bool:
    _, n, k, _ = product.sizes
    if product.window or "accumulator" in config or (product.keeps and n >= _WIDE_WEIGHT):
        return False
    slab, sides = _slab(product), (product.a, product.b)
    cuts = all(not x.axes[-1].scale_stride and slab % x.dtype.block_size == 0 for x in sides)
    return cuts and k > _FEWEST_SLABS * slab


def _slabs(side: Layout, start: int, count: int, length: int) -> Layout:
    *outer, along = side.axes
    axes = Axis(count, length * along.stride), *outer, along._replace(size=length)
    return layout(side.dtype, axes, side.offset + start * along.stride, side.device)


def _add_slabs(k: LLVMBuilder, product: Shapeless, type: Type) -> None:
    """One task finishes one row."""
    operands, lanes, sums = Operands(k, product), k.isa.lanes, product.epilogue.sums
    number, m = unravel(k.task, [operands.M])
    row, size = k.buffer("partial", type) + k.task * operands.N, k.parameter("size")
    for n in k.range(0, operands.N, lanes):
        total = k.variable(k.constant(0, sums, lanes))
        for slab in k.range(k.parameter("slabs")):
            total.value += row.load(slab * size + n, lanes, operands.N - n).cast(sums)
        operands.finish(
            Run([*operands.batch(number), m, n], -1, lanes, operands.N - n), total.value
        )


class Plan(plans.Plan):
    def __init__(self, product: Product, config: plans.Config, build: Build) -> None:
        (m, _, k, batches), slab, out = product.sizes, _slab(product), product.out
        (whole, rest), bound = divmod(k, slab), product.bound / k * slab
        type = I32 if bound < 2**31 else product.epilogue.sums
        slabs, epilogue = whole + (rest > 0), Epilogue(type, False, None, "float", False)
        partial = contiguous(SCALARS[type.name], (slabs, *out.shape), out.device)

        def part(first: int, count: int, length: int, config: plans.Config) -> plans.Plan:
            a, b = (_slabs(x, first * slab, count, length) for x in (product.a, product.b))
            axes = partial.axes[0]._replace(size=count), *partial.axes[1:]
            sums = layout(partial.dtype, axes, first * out.size, out.device)
            plain = replace(product, bias=None, epilogue=epilogue, bound=bound)
            return build(replace(plain, a=a, b=b, out=sums), config)

        self._parts = [part(0, whole, slab, config)]
        self.config, self.space = self._parts[0].config, self._parts[0].space
        if rest:  # its length may not suit the config
            self._parts.append(part(whole, 1, rest, {"threads": self.config["threads"]}))
        self._nbytes = partial.nbytes
        self._inputs = sum(len(access.buffers("", x.dtype)) for x in (product.a, product.b))
        code = runtime.kernel(_add_slabs, product.shapeless, type)
        scalars = product.scalars | {"slabs": slabs, "size": out.size}
        threads = min(self.config["threads"], partial.size // _SUMS_PER_THREAD + 1)
        self._job = runtime.Job(code, [*product.buffers, "partial"], scalars, batches * m, threads)

    def run(self, buffers: tuple[Any, ...]) -> None:
        partial = allocate("cpu", self._nbytes)
        for part in self._parts:
            part.run((*buffers[: self._inputs], partial, buffers[-1]))
        self._job.start((*buffers[:-1], partial))

    def source(self) -> str:
        return self._parts[0].source()
