"""Plans for products on the CPU: sizes, workspace, and the weights' packed copies."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from ... import plans
from ...dtypes import Affine
from ...kernel import U8
from ...sizes import ceil_div, round_up
from ..host import allocate
from ..product import Product, keep, shares_batches
from . import deep, defaults, depthwise, direct, runtime, schemes, winograd, workspace
from .code_panels import CodePanel
from .gemm import Scheme, gemm, pack_weights
from .panels import SPAN, UNIT, ScaledPanel
from .rows import ROW_HEADER, row_parameters
from .workspace import odd_lines

_MOST_GROWTH = 8  # a weight's storage, times this, bounds one large packed copy
_BAND_BYTES = 8192  # of the rows that share the divisions of a requantization
_SPECIAL = {"direct": direct, "winograd": winograd}  # families with a driver of their own
_IGNORED = np.zeros(1, U8)


def _launch_parameters(product: Product, scheme: Scheme, config: plans.Config) -> dict[str, Any]:
    family, stored, (m, n, k, _) = scheme.family, scheme.stored, product.sizes
    unit = scheme.unit if stored == family.panel else max(scheme.unit, UNIT)
    step, width = math.lcm(stored.step, unit), scheme.panels * stored.lanes
    depth, padded = round_up(k, unit), round_up(k, math.lcm(step, 64))
    mc = round_up(min(config["mc"], m), scheme.rows)
    nc = round_up(min(config["nc"], n), width)
    kc = round_up(min(config["kc"], max(k, 1)), step)
    room = round_up(k, SPAN) if isinstance(family.panel, ScaledPanel) else padded
    row = odd_lines(ROW_HEADER + family.row_size(room + family.run) + 64)
    band = _BAND_BYTES // row if isinstance(product.out.dtype, Affine) else 1
    band = round_up(min(max(band, 1), mc), scheme.rows)
    panels, strips = nc // stored.lanes, ceil_div(mc, band) * nc // width
    areas = {  # how many items, and the bytes of each
        "row": (mc, row),
        "stored": (0 if scheme.kept else panels, odd_lines(stored.size(kc))),
        "unpacked": (0 if stored == family.panel else panels, odd_lines(family.panel.size(kc))),
        "sums": (strips if kc < depth else 1, band * width * family.sums.itemsize),
    }
    all_panels = ceil_div(n, stored.lanes)
    return product.scalars | row_parameters(product) | workspace.scalars(areas) | {
        "mc": mc, "nc": nc, "kc": kc, "band": band, "depth": depth, "packed_depth": padded,
        "row_blocks": ceil_div(m, mc), "column_blocks": ceil_div(n, nc),
        "row_stride": row, "row_end": family.row_size(round_up(k, max(unit, family.run))),
        "panels": all_panels, "batch_panels": 0 if shares_batches(product.b) else all_panels,
        "packed_stride": odd_lines(stored.size(padded)),
    }  # fmt: skip


class _Gemm(plans.Plan):
    def __init__(self, product: Product, chosen: plans.Config) -> None:
        isa, threads, b = runtime.isa(), runtime.threads(), product.b
        self.config = defaults.configure(product, isa, threads, chosen)
        self.space = schemes.space(product, isa, self.config)
        self.product, self.scheme = product, schemes.scheme(product, isa, self.config)
        self._scalars = _launch_parameters(product, self.scheme, self.config)
        self._names = [*product.buffers, "packed", "workspace", "subnormal"]
        scaled = product.epilogue.sums.kind == "f"  # integer sums are of codes, not values
        self._key = repr((b.axes, b.offset, b.dtype, self.scheme.stored, scaled))
        self._flushes = product.precision != "fast" and "bfloat16" in self.config["family"]

    @functools.cached_property
    def _job(self) -> runtime.Job:
        scalars, sizes, threads = self._scalars, self.product.sizes, self.config["threads"]
        code = runtime.kernel(gemm, self.product.shapeless, self.scheme)
        tasks = sizes[3] * scalars["row_blocks"] * scalars["column_blocks"]
        rounds = defaults.rounds(self.product, threads)
        return runtime.Job(code, self._names, scalars, tasks, threads, rounds)

    @functools.cached_property
    def _exact(self) -> plans.Plan:
        return _Gemm(self.product, {"family": "float32"})

    @property
    def _panels(self) -> int:
        return self._scalars["batch_panels"] * self.product.sizes[3] or self._scalars["panels"]

    @property
    def is_worth_keeping(self) -> bool:
        """Not if the copy would be a decoded block format, or be large and mostly padding."""
        b, nbytes = self.product.b, self._panels * self._scalars["packed_stride"]
        if b.dtype.block_size > 4 and not isinstance(self.scheme.stored, CodePanel):
            return False
        return nbytes <= max(_MOST_GROWTH * b.nbytes, 1 << 24)

    def _pack(self, buffers: tuple[Any, ...], kept: dict[Any, np.ndarray]) -> np.ndarray:
        """The weight's panels, then a byte that is set if the weight has bfloat16 subnormals."""
        shapeless, scalars = self.product.shapeless, self._scalars
        only_b = shapeless._replace(a=shapeless.b, out=shapeless.b, bias=None, spatial=0)
        only_b = only_b._replace(epilogue=shapeless.epilogue._replace(activation=None))
        code = runtime.kernel(pack_weights, only_b, self.scheme.stored)
        packed = allocate("cpu", self._panels * scalars["packed_stride"] + 1)
        packed[-1] = 0
        job = runtime.Job(code, self._names, scalars, self._panels, self.config["threads"])
        job.start((*buffers, packed, packed, packed[-1:]))
        keep(kept, self._key, packed, buffers[self._names.index("b")].nbytes)
        return packed

    def run(self, buffers: tuple[Any, ...]) -> None:
        job, tensors, kept = self._job, buffers[:-1], buffers[-1]
        packed = scratch = workspace.memory(self._scalars["workspace_stride"] * job.threads)
        if self.scheme.kept and (packed := kept.get(self._key)) is None:
            packed = self._pack(tensors, kept)
        subnormal = np.zeros(1, U8) if self._flushes else _IGNORED
        job.start((*tensors, packed, scratch, subnormal))
        if self._flushes and (subnormal[0] or self.scheme.kept and packed[-1]):
            self._exact.run(buffers)

    def source(self) -> str:
        return self._job.source()


def plan(product: Product, config: plans.Config) -> plans.Plan:
    if product.window and product.window.depthwise:
        return depthwise.Plan(product, config)
    if deep.applies(product, config):
        return deep.Plan(product, config, plan)
    isa, family = runtime.isa(), config.get("family")
    special = {name: kind for name, kind in _SPECIAL.items() if kind.applies(product, isa)}
    for name, kind in special.items():
        if family == name or (config.keys() <= kind.PARAMETERS and kind.is_fastest(product, isa)):
            found: plans.Plan = kind.Plan(product, config)
            break
    else:
        found = first = _Gemm(product, config)
        if product.keeps and not first.is_worth_keeping:
            found = _Gemm(replace(product, keeps=False), config)
    found.space = {"family": [*schemes.families(product, isa), *special]} | found.space
    return found
