"""The config that a product gets when nobody has tuned it."""

from __future__ import annotations

from collections.abc import Iterator

from ...dtypes import Block, Scalar
from ...plans import Config
from ..product import Product
from . import tensor_cores
from .matrices import runs_along_k
from .runtime import Device

_FEW_ROWS = 8


def has_blocks_along_k(product: Product) -> bool:
    return isinstance(product.b.dtype, Block) and product.b.axes[-1].stride == 1


def _is_plain(product: Product) -> bool:
    """Whether the left side's terms can be used as they lie."""
    dtype = product.a.dtype
    return isinstance(dtype, Scalar) and dtype.word == product.epilogue.sums and not product.window


def strategy(product: Product, on: Device, available: list[str]) -> str:
    m = product.sizes[0]
    if on.is_cpu:
        if m <= (2 if product.b.dtype.block_size == 1 else _FEW_ROWS):
            return "vector"
        return "reshaped_rhs_only" if _is_plain(product) else "reshaped"
    if m <= _FEW_ROWS:
        return "vector"
    if not on.has_local_memory:
        return "reshaped_rhs_only"
    return "tensor" if "tensor" in available else "local"


def _tile(m0: int, n0: int, k0: int, lws_x: int, lws_y: int, **others: int) -> Config:
    return {"m0": m0, "n0": n0, "k0": k0, "lws_x": lws_x, "lws_y": lws_y, **others}


def _cpu_tile(product: Product, on: Device, strategy: str) -> Config:
    m, n, k, _ = product.sizes
    lanes = max(on.lanes * 4 // product.epilogue.sums.itemsize, 2)
    along_k, blocks = runs_along_k(product, "b"), product.b.dtype.block_size > 4
    if strategy == "local":
        return _tile(4, 16, 8, 2, 8)
    if strategy in ("vector", "native") and along_k:
        m0, k0 = min(m, 4), 32 if blocks else lanes
        return _tile(m0, 4, k0, 1, 8 if strategy == "vector" else 4)
    if strategy == "vector":
        return _tile(min(m, 4), 4 * lanes, 1, 1, 1)
    vectors = min(4 if on.lanes == 16 and k <= 2048 else 2, -(-n // lanes))
    m0 = 12 if on.lanes == 16 and vectors <= 2 else 6
    return _tile(m0 if m > 4 else 4, vectors * lanes if vectors != 3 else 4 * lanes, 1, 1, 16)


def _gpu_vectors(product: Product) -> Iterator[Config]:
    m0, dtype = min(product.sizes[0], 4), product.b.dtype
    if has_blocks_along_k(product):
        yield _tile(m0, 1, dtype.block_size, 16, 16, reshape_rhs=1)
    if runs_along_k(product, "b"):
        yield _tile(m0, 2, 16 if dtype.bits < 16 else 8, 32, 4)
    else:
        yield _tile(m0, 4, 1, 8, 32)


def _groups(product: Product, tile: Config) -> int:
    m, n, _, batches = product.sizes
    return -(-m // (tile["m0"] * tile["lws_y"])) * -(-n // (tile["n0"] * tile["lws_x"])) * batches


def _gpu_staged(product: Product, on: Device, held: tuple[Scalar, Scalar] | None) -> list[Config]:
    if held:
        k0 = tensor_cores.SLICE_BYTES // held[0].word.itemsize
        tiles = [_tile(8, 16, k0, 8, 16), _tile(4, 8, k0, 8, 16), _tile(2, 8, 2 * k0, 4, 16)]
    else:
        tiles = [_tile(8, 8, 8, 16, 16), _tile(4, 4, 16, 16, 16), _tile(2, 4, 32, 8, 16)]
    enough = [tile for tile in tiles if _groups(product, tile) >= 0.9 * on.info.max_compute_units]
    return enough or tiles[-1:]


def configs(product: Product, on: Device, strategy: str) -> Iterator[Config]:
    """Values for every parameter, asking less and less of the device."""
    gpu = int(not on.is_cpu)
    base = {"h0": 16 if gpu else 1, "interleave_rhs": gpu, "transpose_rhs": 0}
    base |= {"export_to_cl_image_rhs": 0, "v0": 4 if gpu else 1, "interleave_lhs": gpu}
    base |= {"split_k": 1, "reshape_lhs": 0, "reshape_rhs": 0, "stages": 2}
    if strategy == "tensor":
        tiles = [*_gpu_staged(product, on, tensor_cores.factors(product)), _tile(2, 8, 64, 4, 8)]
    elif on.is_cpu:
        tiles = [_cpu_tile(product, on, strategy)]
    elif strategy == "vector":
        tiles = list(_gpu_vectors(product))
    elif strategy == "local":
        tiles = _gpu_staged(product, on, None)
    else:
        tiles = [_tile(4, 4, 4, 16, 4)]
    if strategy == "vector" and has_blocks_along_k(product):
        tiles.append(_tile(1, 1, product.b.dtype.block_size, 4, 4, reshape_rhs=1))
    if strategy != "tensor":
        tiles += [_tile(4, 4, 4, 8, 8), _tile(4, 4, 4, 1, 1)]
    return (base | tile for tile in tiles)
