"""The config that a product gets when nobody has tuned it."""

from __future__ import annotations

import operator
from collections.abc import Iterator

from ...dtypes import Block, Scalar
from ...dtypes.grids import GRID_FORMATS
from ...plans import Config
from ...sizes import ceil_div, floor_power_of_two, round_up
from ..product import Product
from .matrices import is_decoded, runs_along_k
from .runtime import Device

_FEW_ROWS = 8
# An estimate of a compute unit's products a nanosecond, then m0, n0, k0, lws_x and lws_y.
_LOCAL_TILES = [
    (160, 8, 8, 8, 16, 16),
    (135, 8, 8, 16, 16, 8),
    (105, 4, 4, 16, 16, 16),
    (65, 2, 4, 32, 16, 8),
]
_STEP_NANOSECONDS = 400  # a step waits for memory at least this long


def has_blocks_along_k(product: Product) -> bool:
    return isinstance(product.b.dtype, Block) and product.b.axes[-1].stride == 1


def _is_unrolled(product: Product) -> bool:
    """Whether a CPU should decode a whole block in a step. Grids would be read lane by lane."""
    return has_blocks_along_k(product) and product.b.dtype not in GRID_FORMATS


def _is_plain(product: Product) -> bool:
    """Whether the left side's terms can be used as they lie."""
    dtype = product.a.dtype
    return isinstance(dtype, Scalar) and dtype.word == product.epilogue.sums and not product.window


def strategy(product: Product, on: Device) -> str:
    m = product.sizes[0]
    if on.is_cpu:
        decoded = is_decoded(product.b.dtype, product.epilogue.sums)
        if m <= (32 if _is_unrolled(product) else 8 if decoded else 2):
            return "vector"
        return "reshaped_rhs_only" if _is_plain(product) else "reshaped"
    if m <= _FEW_ROWS:
        return "vector"
    return "local" if on.has_local_memory else "reshaped_rhs_only"


def _tile(m0: int, n0: int, k0: int, lws_x: int, lws_y: int, **others: int) -> Config:
    return {"m0": m0, "n0": n0, "k0": k0, "lws_x": lws_x, "lws_y": lws_y, **others}


def _cpu_tile(product: Product, on: Device, strategy: str) -> Config:
    m, n, k, _ = product.sizes
    lanes = max(on.lanes * 4 // product.epilogue.sums.itemsize, 2)
    along_k, blocks = runs_along_k(product, "b"), product.b.dtype.block_size > 4
    if strategy == "local":
        return _tile(4, 16, 8, 2, 8)
    if strategy == "vector" and _is_unrolled(product):
        return _tile(min(m, 4), 2 * lanes, product.b.dtype.block_size, 1, 1, reshape_rhs=1)
    if strategy in ("vector", "native") and along_k:
        m0, k0 = min(m, 4), 32 if blocks else min(2 * lanes, 16) if m == 1 else lanes
        return _tile(m0, 4, k0, 1, 8 if strategy == "vector" else 4)
    if strategy == "vector":
        return _tile(min(m, 4), 64 if m == 1 else 4 * lanes, 1, 1, 1)
    k0 = 1 if strategy == "reshaped" or _is_plain(product) else 8  # to decode a vector at once
    # Rows and vectors that fill the registers, from the fastest; a long K wants narrow panels.
    shapes = [(6, 4), (8, 3), (12, 2)][2 * (k > 2048) :] if on.lanes == 16 else [(6, 2), (4, 3)]
    if k0 > 1 and on.lanes < 16:  # decoding needs a register too
        shapes = [(5, 2)]
    if n <= lanes or m <= 4:
        shapes = [(4 if m <= 4 else 6, min(ceil_div(n, lanes), 2))]

    def padded(tile: Config) -> float:
        area = round_up(m, tile["m0"]) * ceil_div(n, tile["n0"]) * tile["n0"]
        return area * (1 + tiles.index(tile) / 50)

    tiles = [_tile(m0, wide * lanes, k0, 4, 4) for m0, wide in shapes if wide != 3 or lanes >= 8]
    return min(tiles, key=padded) if m * n * k > 1 << 22 else tiles[0]  # else not worth a build


def _gpu_vectors(product: Product, on: Device) -> Iterator[Config]:
    (m, n, k, batches), dtype = product.sizes, product.b.dtype
    m0, tiles = min(m, 4), []
    if has_blocks_along_k(product):
        n0 = 2 if dtype.block_size <= 64 else 1
        tiles.append(_tile(m0, n0, dtype.block_size, 16, 16, reshape_rhs=1))
    if runs_along_k(product, "b"):
        k0 = 16 if dtype.bits < 16 else 8 if dtype.bits < 32 else 4
        parts = min(floor_power_of_two(max(k // k0, 1)), 32)
        tiles.append(_tile(m0, 2 if m0 == 1 else 4, k0, parts, 128 // parts))
    else:
        tiles.append(_tile(m0, 8 if dtype.bits <= 16 else 4, 4, 8, 32))
    for tile in tiles:
        along_k = runs_along_k(product, "b") and "reshape_rhs" not in tile
        parts, across = (tile[f"lws_{axis}"] for axis in ("xy" if along_k else "yx"))
        groups = ceil_div(m, m0) * ceil_div(n, tile["n0"] * across) * batches
        most = min(2 * on.info.max_compute_units // groups, k // (2 * tile["k0"] * parts), 256)
        yield tile | {"split_k": max(most, 1)}


def _nanoseconds(product: Product, on: Device, tile: Config, rate: float) -> float:
    """A rough time, given the products that a compute unit makes in a nanosecond."""
    (m, n, k, batches), parts = product.sizes, tile["split_k"]
    rows, columns = tile["m0"] * tile["lws_y"], tile["n0"] * tile["lws_x"]
    groups = ceil_div(m, rows) * ceil_div(n, columns) * batches * parts
    waves = ceil_div(groups, on.info.max_compute_units)
    steps = ceil_div(k, tile["k0"] * parts) + 2
    adding = (parts > 1) * (4000 + parts * m * n * batches / 250)
    return steps * max(waves * rows * columns * tile["k0"] / rate, _STEP_NANOSECONDS) + adding


def _gpu_staged(product: Product, on: Device) -> list[Config]:
    """Blocks that many work-groups would decode get a pass of their own."""
    m, n, *_ = product.sizes
    sides = {"reshape_lhs": (product.a, n), "reshape_rhs": (product.b, m)}
    flags = {
        name: int(isinstance(x.dtype, Block) and uses > 256) for name, (x, uses) in sides.items()
    }
    timed = []
    for rate, *sizes in _LOCAL_TILES:
        for parts in (1, 2, 3, 4, 6, 8, 16, 32, 64):
            tile = _tile(*sizes, split_k=parts, **flags)
            timed.append((_nanoseconds(product, on, tile, rate), tile))
    tiles = [tile for _, tile in sorted(timed, key=operator.itemgetter(0))]
    return [tiles[0], *(tile for tile in tiles if tile["split_k"] == 1)]


def configs(product: Product, on: Device, strategy: str) -> Iterator[Config]:
    """Values for every parameter, asking less and less of the device."""
    gpu = int(not on.is_cpu)
    base = {"h0": 16 if gpu else 1, "interleave_rhs": gpu, "transpose_rhs": 0}
    base |= {"export_to_cl_image_rhs": 0, "v0": 4 if gpu else 1, "interleave_lhs": gpu}
    base |= {"split_k": 1, "reshape_lhs": 0, "reshape_rhs": 0}
    if on.is_cpu:
        tiles = [_cpu_tile(product, on, strategy)]
    elif strategy == "vector":
        tiles = list(_gpu_vectors(product, on))
    elif strategy == "local":
        tiles = _gpu_staged(product, on)
    else:
        tiles = [_tile(4, 4, 4, 16, 4)]
    if strategy == "vector" and has_blocks_along_k(product):
        tiles.append(_tile(1, 1, product.b.dtype.block_size, 4, 4, reshape_rhs=1))
    tiles += [_tile(4, 4, 4, 8, 8), _tile(4, 4, 4, 1, 1)]
    return (base | tile for tile in tiles)
