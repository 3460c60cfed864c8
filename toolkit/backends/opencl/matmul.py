"""Products and convolutions: a config becomes launches that reshape operands and multiply them."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from ... import plans
from ...errors import BadConfig
from ...kernel import Type
from ...sizes import ceil_div, cut, round_up
from ..product import Product
from . import depthwise, direct, memory, runtime, split, staged, strategies
from .design import design
from .sides import Side
from .tile import Design

_KERNELS = {"vector": direct.gemv, "local": staged.gemm_staged}


class _Fill(NamedTuple):
    side: Side
    launch: runtime.Launch
    nbytes: int


class _Plan(plans.Plan):
    def __init__(self, product: Product, on: runtime.Device, config: plans.Config) -> None:
        self.config, self.space = config, strategies.space(product, on, config)
        made, (m, n, _, batches) = design(product, on, config), product.sizes
        group, tile = (config["lws_x"], config["lws_y"]), _group_tile(made, config)
        readings = zip("ab", (made.a, made.b), tile if made.group else (1, 1), strict=True)
        sides = {s: Side(product, s, read, rows) for s, read, rows in readings if read.blocking}
        at_once = min((side.batches_at_once for side in sides.values()), default=batches)
        copies = [s.reshaper.nbytes(*s.part(range(at_once), s.slabs[0])) for s in sides.values()]
        parts, pitch = config.get("split_k", 1), round_up(n, split.LANES)
        self.partial = made.split * parts * batches * m * pitch * product.epilogue.sums.itemsize
        if self.partial > on.info.max_mem_alloc_size:
            raise BadConfig(f"split_k={parts} needs {self.partial:,} bytes, too many for a buffer")
        index = _index_type(product, *copies, self.partial)
        self.code = runtime.kernel(on, index, _KERNELS.get(config["strategy"], direct.gemm), made)
        self.code.check(group)

        self.steps: list[tuple[list[_Fill], runtime.Launch]] = []
        names = [*product.buffers, "packed", "a_reshaped", "b_reshaped", "partial"]
        common = product.scalars | {"parts": parts, "rows": m, "pitch": pitch}
        slabs = [sides[s].slabs if s in sides else [range(all)] for s, all in (("b", n), ("a", m))]
        held: dict[str, tuple[range, range]] = {}
        for some, columns, rows in itertools.product(cut(batches, at_once), *slabs):
            down, across = ceil_div(len(rows), tile[0]), ceil_div(len(columns), tile[1])
            scalars = common | {"M": rows.stop, "N": columns.stop, "first_batch": some.start}
            scalars |= {"first_m": rows.start, "first_n": columns.start}
            scalars |= {"groups_down": down, "groups_across": across}
            fills = []
            for name, side in sides.items():
                part = side.part(some, rows if name == "a" else columns)
                scalars |= side.reshaper.scalars(name, *part)
                if held.get(name) != part:
                    held[name], reshaper = part, side.reshaper
                    fills.append(_Fill(side, reshaper.launch(*part, index), reshaper.nbytes(*part)))
            grid = across * group[0], down * group[1], len(some) * parts
            self.steps.append((fills, runtime.Launch(self.code, names, scalars, grid, (*group, 1))))
        if made.split:
            lanes = split.LANES if n % split.LANES == 0 else 1
            code = runtime.kernel(on, index, split.add_parts, product.shapeless, lanes)
            items, size = batches * m * n // lanes, code.group(128)
            cover = (round_up(items, size),), (size,)
            self.steps.append(([], runtime.Launch(code, names, common | {"items": items}, *cover)))

    def run(self, buffers: tuple[Any, ...]) -> None:
        partial = memory.allocate(self.code.device.name, self.partial) if self.partial else None
        copies: dict[str, Any] = {}
        arguments: dict[str, Any] = {"a": None, "b": None}
        for fills, launch in self.steps:
            for side, fill, nbytes in fills:
                copies[side.name] = arguments[side.name] = None  # the next slab takes its memory
                copies[side.name] = side.copy(fill, nbytes, buffers)
                arguments[side.name] = copies[side.name].argument
            launch.run((*buffers, *arguments.values(), partial))

    def source(self) -> str:
        return self.code.source


def _index_type(product: Product, *counts: int) -> Type:
    reaches = list(product.sizes)
    if window := product.window:
        axes = zip(*window[:5], strict=True)
        reaches += [t * d + o * s + abs(before) for t, s, d, before, o in axes]
    return runtime.index_type(product.layouts.values(), *reaches, *counts)


def _group_tile(made: Design, config: plans.Config) -> tuple[int, int]:
    """The rows and columns of the result that a work-group makes."""
    across, down = config["lws_x"], config["lws_y"]
    if config["strategy"] == "vector":
        return made.m0, made.n0 * (down if made.b.along_k else across)
    return made.m0 * down, made.n0 * across


def plan(product: Product, config: plans.Config) -> plans.Plan:
    on, refusals = runtime.device(product.out.device), []
    if product.window and product.window.depthwise:
        return depthwise.plan(product, on, _index_type(product), config)
    for candidate in strategies.candidates(product, on, config):
        try:
            return _Plan(product, on, candidate)
        except BadConfig as refusal:
            refusals.append(refusal)
    raise refusals[0]
