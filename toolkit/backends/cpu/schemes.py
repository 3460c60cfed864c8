"""Which arithmetic a product may use, and the configuration that it gets by default."""

from __future__ import annotations

from ...dtypes import Scalar
from ...dtypes.scalar import BFLOAT16, FLOAT32, FLOAT64, SCALARS
from ...errors import BadConfig
from ...kernel import F32, F64, I32
from ...kernel.isa import Isa
from ...plans import Config, Space, check
from ..access import storage
from ..product import Product
from . import simd
from .code_panels import CodePanel, code_panel
from .families import BFloat16, Bytes, Family, ScaledBytes, SplitBFloat16
from .gemm import Scheme
from .panels import BYTES, DensePanel, Panel, SplitPanel
from .pool import MAX_THREADS

_TILE = 16  # rows and columns of a matrix unit


def _codes(product: Product, isa: Isa) -> CodePanel | None:
    floats = product.epilogue.sums == F32
    return code_panel(product.shapeless.b, product.sizes[2], isa.lanes) if floats else None


def families(product: Product, isa: Isa) -> list[str]:
    """Those within the product's precision, the likely fastest first."""
    a, b, sums, m = product.a.dtype, product.b.dtype, product.epilogue.sums, product.sizes[0]
    if sums.kind != "f":
        bytes_ = sums == I32 and max(storage(a).bits, storage(b).bits) <= 8
        names = {"amx_int8": bytes_, "int8": bytes_, "float32": product.bound <= 2**24}
        names |= {"float64": product.bound <= 2**53, "int64": True}
    elif sums == F64:
        names = {"float64": True}
    else:
        fast, codes = product.precision == "fast", _codes(product, isa)
        halves = fast or a is b is BFLOAT16
        names = {
            "amx_bfloat16": halves,
            "amx_split": product.precision != "highest",
            "scaled_int8": fast and bool(codes and codes.integers) and not product.window,
            "bfloat16": halves and isa.has("avx512bf16"),
            "float32": True,
        }
    found = [n for n, ok in names.items() if ok and (isa.name == "amx" or "amx" not in n)]
    few = m < 8 if "scaled_int8" not in found else m < 24
    slow = [
        name
        for name in found
        if few and ("amx" in name or name == "bfloat16" and _codes(product, isa))
    ]
    return [name for name in found if name not in slow] + slow


def _panels(product: Product, isa: Isa, name: str, keeps: bool) -> tuple[Panel, Family]:
    """What `b` is packed to, and the family that reads it once it is unpacked."""
    lanes, b, codes = isa.lanes, product.b.dtype, _codes(product, isa)
    if name in ("float64", "int64"):
        panel = DensePanel(lanes // 2, FLOAT64 if name == "float64" else SCALARS[name])
        return panel, Family(panel, panel.element)
    if name in ("int8", "amx_int8"):
        return DensePanel(lanes, BYTES), Bytes(DensePanel(lanes, BYTES))
    if codes and name == "scaled_int8":
        return codes, ScaledBytes(codes.unpacked)
    read = DensePanel(lanes, BFLOAT16 if name.endswith("bfloat16") else FLOAT32)
    stored: Panel = codes if codes and keeps else read
    if keeps and isinstance(b, Scalar) and b.minifloat and b.bits < read.element.bits:
        stored = DensePanel(lanes, b)
    if name == "amx_split":
        return stored, SplitBFloat16(SplitPanel(lanes, BFLOAT16))
    return stored, (BFloat16 if read.element is BFLOAT16 else Family)(read)


def _least_waste(size: int, options: list[int], width: int = 1) -> int:
    """The tile size that covers `size` soonest; a larger one does a little more per cycle."""
    return min(options, key=lambda each: -(-size // (each * width)) * (each + 0.4))


def _tile(product: Product, isa: Isa, name: str, lanes: int, unpack: bool) -> tuple[int, int]:
    """Rows and panels."""
    m, n = product.sizes[:2]
    if "amx" in name:
        return _TILE * (1 + (m > _TILE)), 1 + (n > _TILE)
    wide = isa.registers == 32
    if name == "scaled_int8" or (not unpack and _codes(product, isa)):
        if not (wide and simd.has_byte_dots(isa)) and name == "scaled_int8":
            return (1, 2) if m == 1 else (_least_waste(m, [2, 3, 4]), 1 + unpack)
        rows = _least_waste(m, [1, 2, 3, 4, 5, 6])
        return rows, (4 if rows <= 2 else 3 if rows <= 4 else 2) if wide else 2 if rows <= 2 else 1
    panels = _least_waste(n, [1, 2, 3, 4] if wide else [1, 2], lanes)
    most = (
        {1: 8, 2: 8, 3: 8, 4: 6}[panels]
        if wide
        else 4
        if name == "int8" and not simd.has_byte_dots(isa)
        else 6
    )
    return _least_waste(m, list(range(1, most + 1))), panels


def _even_blocks(size: int, most: int, multiple: int) -> int:
    """A block size of at most about `most` that leaves no short last block."""
    blocks = max(-(-size // most), 1)
    return max(-(-size // (blocks * multiple)), 1) * multiple


def configure(
    product: Product, isa: Isa, threads: int, keeps: bool, chosen: Config
) -> tuple[Scheme, Config, Space]:
    """The kernel for a product, every parameter's value, and the values worth trying."""
    m, n, k, batches = product.sizes
    names = families(product, isa)
    check({"family": chosen.get("family", names[0])}, {"family": names})
    name = chosen.get("family", names[0])
    stored, family = _panels(product, isa, name, keeps)
    matrix_units, lanes = "amx" in name, stored.lanes
    optional = stored != family.panel and name in ("float32", "scaled_int8")
    unpacking = [0, 1] if optional else [1]
    check(chosen, {
        "family": names, "unpack": unpacking,
        "mr": [16, 32] if matrix_units else range(1, 17),
        "nr": [lanes * panels for panels in range(1, 3 if matrix_units else 9)],
        "mc": range(1, 4097), "nc": range(1, 4097), "kc": range(1, 65537),
        "prefetch": range(0, 16385), "threads": range(1, MAX_THREADS + 1),
    })  # fmt: skip
    codes = isinstance(stored, CodePanel)
    worthwhile = m > (24 if name == "scaled_int8" else 6)
    unpack = chosen.get("unpack", int(worthwhile or not optional))
    if not unpack:
        family = type(family)(stored)
    rows, panels = _tile(product, isa, name, lanes, bool(unpack))
    rows, panels = chosen.get("mr", rows), chosen.get("nr", panels * lanes) // lanes
    if not matrix_units and rows * panels > isa.registers:
        raise BadConfig(
            f"mr={rows} by nr={panels * lanes} needs more than {isa.registers} registers"
        )

    element = 1 if name.endswith("int8") else family.element.block_bytes
    rate = 128 * lanes // element * (8 if matrix_units else 1)  # products in 64 cycles or so
    cycles = (
        64 * batches * max(m, 3) * n * k // rate
        + batches * (m + n) * (k + n) // 16 * (not keeps)
        + batches * m * (n + k) // 8
    )
    threads = chosen.get("threads", max(min(threads, cycles // 6000), 1))
    streaming = m <= rows and stored == family.panel and keeps
    kc = (
        4096
        if streaming
        else _even_blocks(k, 1024 // element * (2 if m > 6 or matrix_units else 1), 64)
    )
    nc = 256
    mc = min(max((4 << 20) // max(k * element, 1), 32), 384)
    wanted = -(-threads * (1 if threads == 1 else 2 if streaming else 4) // batches)
    if m > n:
        mc = max(min(mc, -(-m // wanted)), 4 * rows)
    mc = _even_blocks(m, mc, rows)
    nc = _even_blocks(n, min(nc, -(-n // -(-wanted // -(-m // mc)))), panels * lanes)
    config = {
        "family": name, "unpack": unpack, "mr": rows, "nr": panels * lanes,
        "mc": mc, "nc": nc, "kc": kc, "prefetch": 1024 * streaming, "threads": threads,
    } | chosen  # fmt: skip
    space: Space = {
        "family": names, "unpack": unpacking,
        "mr": [16, 32] if matrix_units else [r for r in (1, 2, 3, 4, 5, 6, 8, 12) if r < 2 * m],
        "nr": [lanes * p for p in ((1, 2) if matrix_units else (1, 2, 3, 4))],
        "mc": [48, 96, 192, 384, 768], "nc": [64, 128, 256, 512],
        "kc": [128, 256, 512, 1024, 4096], "prefetch": [0, 512, 1024, 2048],
        "threads": sorted({1, threads}),
    }  # fmt: skip
    scheme = Scheme(family, stored, keeps, rows, panels, matrix_units, config["prefetch"])
    return scheme, config, space
