"""From a config to the design of a kernel, checked against the device's limits."""

from __future__ import annotations

import math

from ... import plans
from ...dtypes import Affine, Block, DType, Scalar
from ...dtypes.scalar import FLOAT16, FLOAT32, SCALARS
from ...errors import BadConfig
from ...kernel import F32, U64, Type
from ...kernel.opencl import LOCAL_TABLE_BYTES
from ...sizes import floor_power_of_two
from ..access import storage
from ..blocking import Blocking
from ..product import Product
from . import staged
from .matrices import Reading, in_place, is_aligned, is_decoded, runs_along_k, vector_width
from .runtime import Device
from .tile import F16, Arithmetic, Design, wrapping

# Rounding errors grow with a sum's length.
_LONGEST_SUM, _FLOAT_CHUNK = 8192, 2048
_STAGED_ROWS = 32
_MOST_PRODUCTS = 4096  # vector steps unrolled in a loop; compilers take minutes over more
_SPARE_LOCAL_BYTES = 256  # for alignment, and for the driver's own use
_MOST_PRIVATE_BYTES = 1 << 19  # of a work-group; PoCL overflows its stack without a word


def _arithmetic(product: Product, on: Device, config: plans.Config) -> Arithmetic:
    sums, depth = product.epilogue.sums, product.sizes[2]
    if config.get("accumulator") == "float16":
        return Arithmetic(F16) if on.has_half else Arithmetic(F32, halved=True)
    if sums.kind == "f":
        return Arithmetic(sums, _FLOAT_CHUNK * (sums == F32 and depth > _LONGEST_SUM))
    # Floats multiply faster than integers, and are exact up to 2**24.
    exact = int(2**24 * max(depth, 1) // max(product.bound, depth, 1))
    if exact < max(256, 2 * config["k0"]):
        return Arithmetic(wrapping(sums))
    chunk = min(floor_power_of_two(exact), _FLOAT_CHUNK)
    spare = 0 if config["strategy"] == "local" else config["k0"]  # for the tail
    return Arithmetic(F32, (chunk - spare) * (depth > chunk))


def _working(arithmetic: Arithmetic) -> Scalar:
    type = arithmetic.type
    return FLOAT16 if arithmetic.halved else SCALARS["int64" if type == U64 else type.name]


def _compact(dtype: DType, sums: Type, working: Scalar) -> Scalar:
    """A narrow type that holds an operand's terms exactly, and is quick to decode."""
    if working is FLOAT16 or is_decoded(dtype, sums):
        return working
    codes, centred = storage(dtype), not isinstance(dtype, Affine) or dtype.symmetric
    if centred and (codes.bits > 8 or (codes.bits == 8 and codes.is_integer)):
        return codes
    if codes.is_packed and codes.is_integer:
        return SCALARS["int8"]
    return FLOAT16 if codes.kind == "f" else SCALARS["int16"] if codes.bits <= 8 else working


def _reshaped(held: Scalar, blocking: Blocking, most: int) -> Reading:
    width = vector_width(blocking.depth if blocking.along_k else blocking.rows, most)
    return Reading(held, blocking.along_k, width, blocking=blocking)


def _as_image(reading: Reading, on: Device) -> Reading:
    if not on.info.image_support:
        raise BadConfig(f"{on.info.name} has no images; use export_to_cl_image_rhs=0")
    if reading.held not in (FLOAT16, FLOAT32) or reading.width < 4:
        raise BadConfig(
            "export_to_cl_image_rhs needs a float32 or float16 right side, and a multiple of 4 for "
            "k0 if transpose_rhs, or else for n0"
        )
    return reading._replace(width=4, image=True)


def _raw(product: Product, config: plans.Config, lanes: int) -> Reading:
    """A block format's own words, with those of a work-group's rows side by side."""
    dtype, n0 = product.b.dtype, config["n0"]
    if config["k0"] != dtype.block_size:
        raise BadConfig(f"with reshape_rhs=1, k0 is {dtype}'s block size, {dtype.block_size}")
    size = math.gcd(dtype.block_bytes, 4)
    blocking = Blocking(n0 * config["lws_x"], 1, 1, False, False)
    width = vector_width(n0, lanes)
    return Reading(SCALARS[f"uint{8 * size}"], False, width, blocking=blocking, raw=True)


def _direct(
    product: Product, on: Device, config: plans.Config, working: Scalar, most: int
) -> tuple[Reading, Reading]:
    m0, n0, k0, sums = config["m0"], config["n0"], config["k0"], product.epilogue.sums
    if "h0" in config:
        turned = bool(config["transpose_rhs"])
        blocking = Blocking(n0, k0, config["h0"], bool(config["interleave_rhs"]), turned)
        b = _reshaped(_compact(product.b.dtype, sums, working), blocking, most)
        b = _as_image(b, on) if config["export_to_cl_image_rhs"] else b
    elif config.get("reshape_rhs"):
        b = _raw(product, config, most if on.is_cpu else 4)
    else:
        b = in_place(product, "b", working, n0, k0, most)
    broadcasts = on.is_cpu and not b.along_k  # from memory, which is free there
    if "v0" in config:
        blocking = Blocking(m0, k0, config["v0"], bool(config["interleave_lhs"]), b.along_k)
        if broadcasts and runs_along_k(product, "a"):  # then turning it would be work for nothing
            blocking = blocking._replace(depth=k0 if k0 == 3 else max(k0, 16), along_k=True)
        held = working if on.is_cpu else _compact(product.a.dtype, sums, working)
        return _reshaped(held, blocking, 1 if broadcasts else most), b
    plain = broadcasts and product.a.dtype is working
    return in_place(product, "a", working, m0, k0, 1 if plain else most), b


def _staged(product: Product, side: str, held: Scalar, rows: int, config: plans.Config) -> Reading:
    """Vectors of 16 bytes, unless that would leave work-items idle."""
    k0, dtype = config["k0"], product.layouts[side].dtype
    share = floor_power_of_two(max(rows * k0 // (config["lws_x"] * config["lws_y"]), 1))
    most = staged.VECTOR_BYTES // held.word.itemsize
    if config["reshape_lhs" if side == "a" else "reshape_rhs"]:
        return _reshaped(held, Blocking(_STAGED_ROWS, k0, 1, False, True), min(most, share))
    most = 16 if isinstance(dtype, Block) else max(most, 8 if dtype.bits <= 16 else 1)
    return in_place(product, side, held, rows, k0, min(most, share))


def design(product: Product, on: Device, config: plans.Config) -> Design:
    strategy, m0, n0, k0 = (config[name] for name in ("strategy", "m0", "n0", "k0"))
    group, arithmetic = (config["lws_x"], config["lws_y"]), _arithmetic(product, on, config)
    working = _working(arithmetic)
    most = 64 // max(product.epilogue.sums.itemsize, 4)
    if strategy == "local":
        a = _staged(product, "a", working, m0 * group[1], config)
        b = _staged(product, "b", working, n0 * group[0], config)
    else:
        a, b = _direct(product, on, config, working, most)
    lanes = most if on.is_cpu and strategy != "local" else 4
    width = vector_width(n0, lanes)
    _, n, depth, _ = product.sizes
    result = Design(
        product.shapeless, arithmetic, m0, n0, k0, a, b,
        out=Reading(working, False, width, is_aligned(product.out, -1, width), n % width == 0),
        group=group if strategy in ("local", "vector") else None,
        tail=depth % k0 != 0 or depth == 0,
        cpu=on.is_cpu,
        split=config.get("split_k", 1) > 1,
    )  # fmt: skip
    _check(result, on, strategy, group)
    return result


def _check(design: Design, on: Device, strategy: str, group: tuple[int, int]) -> None:
    on.check(group, on.info.max_work_group_size)
    sums, team = design.m0 * design.n0, group[0] * group[1]
    itemsize = design.product.epilogue.sums.itemsize
    local, private = 0, sums * itemsize
    lanes = design.b.width if design.cpu and design.b.along_k else design.out.width
    products = sums * design.k0 // lanes
    if strategy == "local":
        shelves = staged.shelves(design)
        local = 2 * sum(shelf.size for shelf in shelves) * design.a.held.word.itemsize
        moved = sum(shelf.rows * shelf.depth for shelf in shelves) // team
        products, private = max(products, 8 * moved), private + moved * itemsize
    elif design.cpu and design.b.along_k:
        private *= lanes
    elif design.cpu:
        private += design.m0 * design.k0 * itemsize
    if strategy == "vector" and (parts := group[0 if design.b.along_k else 1]) > 1:
        local = team // parts * (parts | 1) * sums * itemsize
    sides = (design.product.a, design.a), (design.product.b, design.b)
    decodes = any(isinstance(x.dtype, Block) and (at.raw or not at.blocking) for x, at in sides)
    local += LOCAL_TABLE_BYTES * (decodes and on.has_local_memory)
    if local + _SPARE_LOCAL_BYTES > on.info.local_mem_size:
        raise BadConfig(
            f"this config needs {local:,} bytes of local memory, and {on.info.name} has "
            f"{on.info.local_mem_size:,}; lower the tile or the work-group's size"
        )
    if products > _MOST_PRODUCTS:
        raise BadConfig("a work-item's step is too long to compile; lower m0, n0 or k0")
    if private * team > _MOST_PRIVATE_BYTES:
        raise BadConfig(
            f"a work-group would hold {private * team:,} bytes of private memory, of at most "
            f"{_MOST_PRIVATE_BYTES:,}; lower the tile or the work-group's size"
        )
