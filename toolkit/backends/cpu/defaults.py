"""The config that a product gets without tuning. Each choice sees the user's earlier ones."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ...kernel.isa import Isa
from ...plans import Config
from ...sizes import ceil_div
from ..product import Product
from . import schemes, simd
from .panels import SPAN

_CYCLES_PER_THREAD = 6000  # less work does not repay the hand-off
_PRODUCTS_PER_ROUND = 1 << 35
_ROW_BLOCK_BYTES = 4 << 20


def _family(product: Product, isa: Isa) -> str:
    """Families that convert the weights first need enough rows to repay that."""
    names, weights = schemes.families(product, isa), schemes.codes(product, isa)
    top = weights.integers.top if weights and weights.integers else 255
    rows = product.sizes[0]
    slow_bytes = "int8" in names and simd.widens_bytes(isa, 255, schemes.reach(product))
    wanted = {
        "amx_bfloat16": rows >= (24 if "scaled_int8" in names else 8 if weights else 3),
        "amx_split": rows >= 24,
        "amx_int8": rows >= 4,
        "scaled_int8": rows < 48 or not ("scaled_int16" in names and simd.widens_bytes(isa, top)),
        "int8": rows < 3 or not slow_bytes,
        "scaled_int16": rows >= 20,
    }
    return next(name for name in names if wanted.get(name, True))


def least_waste(size: int, options: Iterable[int], width: int = 1) -> int:
    """The tile size that covers `size` soonest; a larger one does a little more per cycle."""
    return min(options, key=lambda each: ceil_div(size, each * width) * (each + 1))


def _tile(product: Product, isa: Isa, family: str, unpack: bool) -> tuple[int, int]:
    """Rows and panels."""
    (m, n), roomy = product.sizes[:2], isa.registers == 32
    if "amx" in family:
        return 16 * (1 + (m > 16)), 1 + (n > 16)
    if family.endswith("int8") and not simd.has_byte_dots(isa):  # sums in 16 bits take registers
        return least_waste(m, range(1, 6 if unpack and family != "int8" else 5)), 4 if m == 1 else 2
    if family == "scaled_int8" or (not unpack and schemes.codes(product, isa)):
        rows = least_waste(m, range(1, 7 if roomy or family == "float32" else 4))
        if roomy:
            return rows, 4 if rows <= 2 else 3 if rows <= 4 else 2
        return rows, 2 if rows <= 4 else 1
    panels = least_waste(n, range(1, 5 if roomy else 3), schemes.lanes(isa, family))
    most = 6 if panels == 4 or not roomy else 8
    if family.endswith("int16") and simd.crosses(isa, product.sizes[2]):
        most = min(most, (isa.registers - 4) // panels - 2)  # it holds twice the operands
    return least_waste(m, range(1, most + 1)), panels


def even_blocks(size: int, most: int, multiple: int) -> int:
    """A block size of at most about `most` that leaves no short last block."""
    blocks = max(ceil_div(size, most), 1)
    return max(ceil_div(size, blocks * multiple), 1) * multiple


def _element_bytes(family: str) -> int:
    """Of a packed value; `amx_split` takes two bfloat16."""
    return {"t8": 1, "16": 2, "64": 8}.get(family[-2:], 4)


def _threads(product: Product, isa: Isa, family: str, most: int) -> int:
    m, n, k, batches = product.sizes
    per_cycle = 2 * isa.lanes * 4 // _element_bytes(family) * (8 if "amx" in family else 1)
    packing = m * (n + k) // 8 + (0 if product.keeps else n * k // 4)
    cycles = batches * (max(m, 3) * n * k // per_cycle + packing + 200)
    return max(min(most, cycles // _CYCLES_PER_THREAD), 1)


def rounds(product: Product, threads: int) -> int:
    """How many parts make a product's work last under a second each."""
    slowness = 16 if product.epilogue.sums.itemsize == 8 else 1
    return slowness * math.prod(product.sizes) // (threads * _PRODUCTS_PER_ROUND) + 1


def _blocks(product: Product, isa: Isa, ready: bool, streams: bool, config: Config) -> Config:
    """A chunk of columns fills half the L2 cache, and a tile's rows of it stay in L1."""
    (m, n, k, batches), family = product.sizes, config["family"]
    element, cache = _element_bytes(family), 32768 * isa.lanes
    kc = even_blocks(k, 4096 if streams else (1024 if "amx" in family else 2048) // element, 64)
    kc = config.get("kc", SPAN if family == "scaled_int16" else kc)
    nc = 256 if streams else min(max(cache // (min(kc, max(k, 1)) * element), 64), 512)
    mc = min(max(_ROW_BLOCK_BYTES // max(k * element, 1), config["mr"]), 384)
    if ready and n * k * element <= cache:  # all of `b` stays in cache, so the rows can as well
        nc, mc = min(n, 4096), min(max(cache // 8 // max(k * element, 1), config["mr"]), mc)
    threads = config["threads"]
    tasks = 1 if threads == 1 else ceil_div(threads * (2 if streams else 4), batches)
    if m > n:
        mc = max(min(mc, ceil_div(m, tasks)), 4 * config["mr"])
    mc = even_blocks(m, mc, config["mr"])
    column_blocks = ceil_div(tasks, ceil_div(m, mc))
    nc = even_blocks(n, min(nc, ceil_div(n, column_blocks)), config["nr"])
    return {"mc": mc, "nc": _balanced(n, nc, batches * ceil_div(m, mc), config), "kc": kc}


def _balanced(n: int, widest: int, row_blocks: int, config: Config) -> int:
    """The width of a block that lets the last thread finish soonest, where tasks are few."""
    threads, step = config["threads"], config["nr"]
    if threads == 1 or row_blocks * n > 8 * threads * widest:
        return widest
    widths = range(widest, widest // 2, -step)
    return min(widths, key=lambda nc: ceil_div(row_blocks * ceil_div(n, nc), threads) * (nc + 4))


def configure(product: Product, isa: Isa, threads: int, chosen: Config) -> Config:
    if chosen.get("accumulator") == "float16":  # one chunk, so that no sum is kept in float32
        chosen = {"family": "float32", "kc": min(max(product.sizes[2], 1), 65536)} | chosen
    m, family = product.sizes[0], chosen.get("family") or _family(product, isa)
    schemes.check_choices(product, isa, family, chosen)
    unpack = chosen.get("unpack", int(m > {"scaled_int8": 24, "float32": 6}.get(family, 0)))
    rows, panels = _tile(product, isa, family, unpack)
    columns = panels * schemes.lanes(isa, family)
    config = {"family": family, "unpack": unpack, "mr": rows, "nr": columns}
    config |= {"threads": _threads(product, isa, family, threads)} | chosen
    stored, arithmetic = schemes.arithmetic(product, isa, config)
    ready = product.keeps and stored == arithmetic.panel  # no task has to prepare its columns
    streams = ready and m <= config["mr"]
    blocks = _blocks(product, isa, ready, streams, config)
    return config | blocks | {"prefetch": 1024 * (streams and "amx" not in family)} | chosen
