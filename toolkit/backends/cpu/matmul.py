"""Plans for products on the CPU: sizes, workspace, and the weights' packed copies."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ... import plans
from ..host import allocate
from ..product import Product
from . import depthwise, runtime, schemes, workspace
from .code_panels import UNIT, CodePanel
from .gemm import ROW_HEADER, gemm, pack_weights
from .workspace import odd_lines, round_up

_PACKED_COPIES = 3  # a weight's storage, times this, bounds what it keeps packed


class _Gemm:
    """The job for a weight that `keeps` a packed copy, or for one that is packed on every call."""

    def __init__(self, product: Product, keeps: bool, chosen: plans.Config) -> None:
        self.product = product
        scheme, self.config, self.space = schemes.configure(
            product, runtime.isa(), runtime.threads(), keeps, chosen
        )
        family, stored, (m, n, k, batches) = scheme.family, scheme.stored, product.sizes
        unit = scheme.unit if stored == family.panel else max(scheme.unit, UNIT)
        step, width = math.lcm(stored.step, unit), scheme.panels * stored.lanes
        depth, padded = round_up(k, unit), round_up(k, math.lcm(step, 64))
        mc = round_up(min(self.config["mc"], m), scheme.rows)
        nc = round_up(min(self.config["nc"], n), width)
        kc = round_up(min(self.config["kc"], max(k, 1)), step)
        row_end = family.row_size(round_up(k, max(unit, family.run)))
        tile = scheme.rows * width * family.sums.itemsize
        areas = {  # how many items, and the bytes of each
            "row": (mc, odd_lines(ROW_HEADER + family.row_size(padded + family.run) + 64)),
            "stored": (0 if keeps else nc // stored.lanes, odd_lines(stored.size(kc))),
            "unpacked": (
                nc // stored.lanes * (stored != family.panel),
                odd_lines(family.panel.size(kc)),
            ),
            "sums": (mc // scheme.rows * nc // width, tile) if kc < depth else (1, tile),
        }
        scalars = product.scalars | workspace.scalars(areas)
        panels, blocks = -(-n // stored.lanes), (-(-m // mc), -(-n // nc))
        shared = all(axis.stride == axis.scale_stride == 0 for axis in product.b.axes[:-2])
        self._scalars = scalars | {
            "mc": mc, "nc": nc, "kc": kc, "depth": depth, "row_end": row_end,
            "row_blocks": blocks[0], "column_blocks": blocks[1],
            "row_stride": areas["row"][1], "panels": panels, "batch_panels": panels * (not shared),
            "packed_stride": odd_lines(stored.size(padded)),
        }  # fmt: skip
        self._panels, self._stored = panels * (1 if shared else batches), stored
        self._names = [*product.buffers, "packed", "workspace"]
        code = runtime.kernel(gemm, product.shapeless, scheme)
        tasks = batches * math.prod(blocks)
        self.job = runtime.Job(code, self._names, self._scalars, tasks, self.config["threads"])
        self.workspace = scalars["workspace_stride"] * self.job.threads
        self.key = repr((product.b.axes, product.b.offset, product.b.dtype, stored))

    def pack(self, buffers: tuple[Any, ...], kept: dict[Any, np.ndarray]) -> np.ndarray:
        shapeless = self.product.shapeless
        only_b = shapeless._replace(a=shapeless.b, out=shapeless.b, bias=None, spatial=0)
        only_b = only_b._replace(epilogue=shapeless.epilogue._replace(activation=None))
        code = runtime.kernel(pack_weights, only_b, self._stored)
        packed = allocate("cpu", self._panels * self._scalars["packed_stride"])
        scalars = self._scalars | {
            "depth": round_up(self.product.sizes[2], max(64, self._stored.step))
        }
        job = runtime.Job(code, self._names, scalars, self._panels, self.config["threads"])
        job.start((*buffers, packed))
        room = max(_PACKED_COPIES * buffers[self._names.index("b")].nbytes, 1 << 20) - packed.nbytes
        for key, older in reversed(list(kept.items())):
            if (room := room - older.nbytes) < 0:
                kept.pop(key, None)
        kept[self.key] = packed
        return packed


class _Plan(plans.Plan):
    """Whether the weight may keep a packed copy shows only when it runs."""

    def __init__(self, product: Product, chosen: plans.Config) -> None:
        self._product, self._chosen = product, chosen
        self._gemms: list[_Gemm | None] = [None, None]
        scheme, self.config, self.space = schemes.configure(
            product, runtime.isa(), runtime.threads(), True, chosen
        )
        decodes = product.b.dtype.block_size > 4 and not isinstance(scheme.stored, CodePanel)
        self._may_keep = not decodes

    def _gemm(self, keeps: bool) -> _Gemm:
        gemm = self._gemms[keeps] = _Gemm(self._product, keeps, self._chosen)
        self.config, self.space = gemm.config, gemm.space
        return gemm

    def run(self, buffers: tuple[Any, ...]) -> None:
        kept = buffers[-1]
        keeps = kept is not None and self._may_keep
        gemm = self._last = self._gemms[keeps] or self._gemm(keeps)
        packed = scratch = workspace.memory(gemm.workspace)
        if keeps and (packed := kept.get(gemm.key)) is None:
            packed = gemm.pack(buffers[:-1], kept)
        gemm.job.start((*buffers[:-1], packed, scratch))

    def source(self) -> str:
        return self._last.job.source()


def plan(product: Product, config: plans.Config) -> plans.Plan:
    if product.window and product.window.depthwise:
        return depthwise.Plan(product, config)
    return _Plan(product, config)
