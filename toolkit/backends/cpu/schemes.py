"""Which arithmetic a product may use, and the kernel that a config stands for."""

from __future__ import annotations

from ...dtypes import Scalar
from ...dtypes.scalar import BFLOAT16, FLOAT32, SCALARS
from ...errors import BadConfig
from ...kernel import F32, F64, I32
from ...kernel.isa import Isa
from ...plans import Config, Space, check
from ..access import storage
from ..product import Product
from . import runtime, simd
from .byte_families import Bytes, ScaledBytes
from .code_panels import CodePanel, code_panel
from .families import BFloat16, Family, HalfSums, ScaledShorts, Shorts, SplitBFloat16
from .gemm import Scheme
from .panels import BYTES, SHORTS, SPAN, DensePanel, Panel, ScaledPanel, SplitPanel


def codes(product: Product, isa: Isa) -> CodePanel | None:
    floats = product.epilogue.sums == F32
    return code_panel(product.shapeless.b, product.sizes[2], isa.lanes) if floats else None


def reach(product: Product) -> int:
    """The largest magnitude of an integer `b`, once it is packed to signed bytes."""
    scalar = storage(product.b.dtype)
    return min(max(scalar.max, -scalar.min), 64 if product.seven_bits else 128)


def families(product: Product, isa: Isa) -> list[str]:
    """Those within the product's precision, the fastest for many rows first."""
    a, b, sums = product.a.dtype, product.b.dtype, product.epilogue.sums
    tiles = isa.name == "amx"
    if sums.kind != "f":
        bytes_ = sums == I32 and max(storage(a).bits, storage(b).bits) <= 8
        names = {
            "amx_int8": bytes_ and tiles,
            "int8": bytes_,
            "int16": bytes_,
            "float32": product.bound <= 2**24,
            "float64": product.bound <= 2**53,
            "int64": True,
        }
    elif sums == F64:
        names = {"float64": True}
    else:
        fast, weights = product.precision == "fast", codes(product, isa)
        names = {
            "amx_bfloat16": tiles and (fast or a is b is BFLOAT16),
            "amx_split": tiles and product.precision != "highest",
            "scaled_int8": fast and bool(weights and weights.integers) and not product.window,
            "bfloat16": isa.has("avx512bf16") and a is b is BFLOAT16,
            "scaled_int16": fast and isa.has("ssse3"),
            "float32": True,
        }
    return [name for name, allowed in names.items() if allowed]


def arithmetic(product: Product, isa: Isa, config: Config) -> tuple[Panel, Family]:
    """What `b` is packed to, and the family that multiplies by it."""
    name, lanes, b, weights = config["family"], isa.lanes, product.b.dtype, codes(product, isa)
    crossed = simd.crosses(isa, product.sizes[2])
    if name in ("float64", "int64"):
        panel = DensePanel(lanes // 2, SCALARS[name])
        return panel, Family(panel, panel.element)
    if name in ("int8", "amx_int8"):
        return DensePanel(lanes, BYTES), Bytes(DensePanel(lanes, BYTES), reach=reach(product))
    if name == "int16":
        return DensePanel(lanes, SHORTS, crossed), Shorts(DensePanel(lanes, SHORTS, crossed))
    if weights and weights.integers and name == "scaled_int8":
        wide = simd.widens_bytes(isa, weights.integers.top)
        return weights, ScaledBytes(weights.unpacked if config["unpack"] else weights, wide=wide)
    dense = DensePanel(lanes, BFLOAT16 if name.endswith("bfloat16") else FLOAT32)
    stored: Panel = weights if weights and product.keeps else dense
    if product.keeps and isinstance(b, Scalar) and b.minifloat and b.bits < dense.element.bits:
        stored = DensePanel(lanes, b)
    if name == "amx_split":
        return stored, SplitBFloat16(SplitPanel(lanes, BFLOAT16))
    if name == "scaled_int16":
        return stored, ScaledShorts(ScaledPanel(lanes, SHORTS, crossed))
    if name == "float32":
        kind = HalfSums if config.get("accumulator") == "float16" else Family
        return stored, kind(dense if config["unpack"] else stored)
    return stored, BFloat16(dense)


def lanes(isa: Isa, family: str) -> int:
    return isa.lanes // 2 if family.endswith("64") else isa.lanes


def check_choices(product: Product, isa: Isa, family: str, chosen: Config) -> None:
    names, tiles, width = families(product, isa), "amx" in str(family), lanes(isa, str(family))
    check({"family": family}, {"family": names})
    if "accumulator" in chosen and product.epilogue.sums != F32:
        raise BadConfig(f"this product sums in {product.epilogue.sums}; leave accumulator out")
    check(chosen, {
        "family": names,
        "accumulator": ["float32", "float16"][: 1 + (family == "float32")],
        "unpack": [0, 1] if family in ("float32", "scaled_int8") else [1],
        "mr": [16, 32] if tiles else range(1, 17),
        "nr": [width * panels for panels in range(1, 3 if tiles else 9)],
        "mc": range(1, 4097),
        "nc": range(1, 4097),
        "kc": [SPAN] if family == "scaled_int16" else range(1, 65537),
        "prefetch": [0] if tiles else range(0, 16385),
        "threads": runtime.ANY_THREADS,
    })  # fmt: skip


def space(product: Product, isa: Isa, config: Config) -> Space:
    """The values worth trying within a family."""
    family, rows, width = config["family"], product.sizes[0], lanes(isa, config["family"])
    tiles, reals = "amx" in family, product.epilogue.sums == F32
    heights = [16, 32] if tiles else [1, 2, 3, 4, 5, 6, 8, 12]
    unpacks = reals and product.b.dtype.bits < 32 and family in ("float32", "scaled_int8")
    return {
        "unpack": [0, 1] if unpacks else [1],
        "mr": [height for height in heights if height < 2 * rows or height == config["mr"]],
        "nr": [width * panels for panels in range(1, 3 if tiles else 5)],
        "mc": [48, 96, 192, 384, 768],
        "nc": [64, 128, 256, 512],
        "kc": [SPAN] if family == "scaled_int16" else [128, 256, 512, 1024, 4096],
        "prefetch": [0] if tiles else [0, 512, 1024, 2048],
        "threads": runtime.thread_counts(),
    }


def scheme(product: Product, isa: Isa, config: Config) -> Scheme:
    stored, family = arithmetic(product, isa, config)
    rows, panels, tiles = config["mr"], config["nr"] // stored.lanes, "amx" in config["family"]
    if not tiles and rows * panels > isa.registers:
        raise BadConfig(f"mr={rows} by nr={config['nr']} needs more than {isa.registers} registers")
    return Scheme(family, stored, product.keeps, rows, panels, tiles, config["prefetch"])
