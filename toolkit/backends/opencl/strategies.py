"""The strategies for products: their parameters, the values worth trying, and the defaults."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ... import plans
from ...dtypes import Scalar
from ...errors import BadConfig
from ...kernel import F32
from ..product import Product
from . import tensor_cores
from .matrices import runs_along_k
from .runtime import Device

_FLAG, _SIZE = (0, 1), range(1, 1025)
_TILE: plans.Space = {
    "m0": range(1, 17),
    "n0": (1, 2, 3, 4, 8, 16, 32, 48, 64),
    "k0": (1, 2, 3, 4, 8, 16, 32, 64),
    "lws_x": _SIZE,
    "lws_y": _SIZE,
}
_RHS: plans.Space = {
    "h0": range(2**20),
    "interleave_rhs": _FLAG,
    "transpose_rhs": _FLAG,
    "export_to_cl_image_rhs": _FLAG,
}
_PARAMETERS: dict[str, plans.Space] = {
    "native": _TILE,
    "reshaped_rhs_only": _TILE | _RHS,
    "reshaped": _TILE | _RHS | {"v0": range(1, 2**20), "interleave_lhs": _FLAG},
    "local": _TILE,
    "vector": _TILE,
    "tensor": {
        "m0": range(2, 17, 2),
        "n0": (8, 16, 24, 32),
        "k0": (32, 64, 128),
        "lws_x": range(4, 129, 4),
        "lws_y": range(8, 257, 8),
    },
}
_FEW_ROWS = 8


def available(product: Product, on: Device) -> list[str]:
    has_tensor = tensor_cores.exist(on.info) and tensor_cores.factors(product) is not None
    return [name for name in _PARAMETERS if name != "tensor" or has_tensor]


def _is_plain(product: Product) -> bool:
    """Whether the left side's terms can be used as they lie."""
    dtype = product.a.dtype
    return isinstance(dtype, Scalar) and dtype.word == product.epilogue.sums and not product.window


def _usual_strategy(product: Product, on: Device) -> str:
    m = product.sizes[0]
    if on.is_cpu:
        if m <= (2 if product.b.dtype.block_size == 1 else _FEW_ROWS):
            return "vector"
        return "reshaped_rhs_only" if _is_plain(product) else "reshaped"
    if m <= _FEW_ROWS:
        return "vector"
    if not on.has_local_memory:
        return "reshaped_rhs_only"
    return available(product, on)[-1] if "tensor" in available(product, on) else "local"


def _tile(m0: int, n0: int, k0: int, lws_x: int, lws_y: int) -> plans.Config:
    return {"m0": m0, "n0": n0, "k0": k0, "lws_x": lws_x, "lws_y": lws_y}


def _cpu_tile(product: Product, on: Device, strategy: str) -> plans.Config:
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


def _gpu_tiles(product: Product, on: Device, strategy: str) -> Sequence[plans.Config]:
    m, n, _, batches = product.sizes
    if strategy == "vector":
        m0 = min(m, 4)
        if runs_along_k(product, "b"):
            return [_tile(m0, 2, 16 if product.b.dtype.bits < 16 else 8, 32, 4)]
        return [_tile(m0, 4, 1, 8, 32)]
    if strategy == "tensor":
        held = tensor_cores.factors(product)
        assert held is not None
        k0 = tensor_cores.SLICE_BYTES // held[0].word.itemsize
        tiles = [_tile(8, 16, k0, 8, 16), _tile(4, 8, k0, 8, 16), _tile(2, 8, 2 * k0, 4, 16)]
    elif strategy == "local":
        tiles = [_tile(8, 8, 8, 16, 16), _tile(4, 4, 16, 16, 16), _tile(2, 4, 32, 8, 16)]
    else:
        return [_tile(4, 4, 4, 16, 4)]

    def groups(c: plans.Config) -> int:
        return -(-m // (c["m0"] * c["lws_y"])) * -(-n // (c["n0"] * c["lws_x"])) * batches

    enough = [tile for tile in tiles if groups(tile) >= 0.9 * on.info.max_compute_units]
    return enough or tiles[-1:]


def candidates(product: Product, on: Device, chosen: plans.Config) -> Iterator[plans.Config]:
    """The user's choices, filled in with defaults that ask less and less of the device."""
    strategies = available(product, on)
    if chosen.get("strategy") == "tensor" and "tensor" not in strategies:
        raise BadConfig(
            "strategy 'tensor' needs an NVIDIA GPU of compute capability 8, and float16, bfloat16 "
            "or 8-bit operands or precision='fast'; use strategy 'local'"
        )
    plans.check({"strategy": chosen.get("strategy", "native")}, {"strategy": strategies})
    usual, halved = _usual_strategy(product, on), chosen.get("accumulator") == "float16"
    named = chosen.keys() - {"strategy", "accumulator"}
    suitable = [s for s in (usual, "local", *strategies) if named <= _PARAMETERS[s].keys()]
    suitable = [s for s in suitable if s != "tensor" or not halved]
    strategy = chosen.get("strategy", next(iter(suitable), usual))
    allowed: plans.Space = {"strategy": strategies, **_PARAMETERS[strategy]}
    base: dict[str, Any] = {"strategy": strategy}
    if product.epilogue.sums == F32:
        allowed["accumulator"] = ("float32",) if strategy == "tensor" else ("float32", "float16")
        base["accumulator"] = "float32"
    plans.check(chosen, allowed)
    chosen = {name: v if isinstance(v, str) else int(v) for name, v in chosen.items()}

    gpu = int(not on.is_cpu)
    layout = {"h0": 16 if gpu else 1, "interleave_rhs": gpu, "transpose_rhs": 0}
    layout |= {"export_to_cl_image_rhs": 0, "v0": 4 if gpu else 1, "interleave_lhs": gpu}
    base |= {name: value for name, value in layout.items() if name in allowed}
    tiles = [_cpu_tile(product, on, strategy)] if on.is_cpu else _gpu_tiles(product, on, strategy)
    modest = (
        [_tile(2, 8, 64, 4, 8)] if strategy == "tensor" else [_tile(4, 4, 4, x, x) for x in (8, 1)]
    )
    for tile in (*tiles, *modest):
        config = {"strategy": strategy} | tile | base | chosen
        if config.get("h0") == 0:
            config["h0"] = max(product.sizes[1] // config["n0"], 1)
        yield config


def space(product: Product, on: Device, config: plans.Config) -> plans.Space:
    """The values worth trying, for the strategy of `config`."""
    strategy = config["strategy"]
    values: plans.Space
    if strategy == "tensor":
        values = {"m0": (2, 4, 8), "n0": (8, 16), "k0": (32, 64, 128)}
        values |= {"lws_x": (4, 8, 16), "lws_y": (8, 16, 32)}
    elif strategy == "vector":
        rows = [m0 for m0 in (1, 2, 4, 8) if m0 < 2 * product.sizes[0]]
        values = {"m0": rows, "n0": (1, 2, 4, 8), "k0": (1, 4, 8, 16, 32, 64)}
        sizes = (1, 2, 8, 32) if on.is_cpu else (1, 2, 4, 8, 16, 32, 64, 128)
        values |= {"lws_x": sizes, "lws_y": sizes}
    elif strategy == "local":
        values = {"m0": (2, 4, 8, 16), "n0": (4, 8, 16), "k0": (8, 16, 32)}
        values |= {"lws_x": (4, 8, 16, 32), "lws_y": (4, 8, 16, 32)}
    elif on.is_cpu:
        values = {"m0": (2, 4, 6, 8, 12, 14), "n0": (4, 8, 16, 32, 48, 64), "k0": (1, 2, 4, 16)}
        values |= {"lws_x": (1, 2, 4), "lws_y": (1, 4, 8, 16, 32, 64)}
    else:
        values = {"m0": range(1, 9), "n0": (2, 4, 8, 16), "k0": (2, 4, 8, 16)}
        values |= {"lws_x": (2, 4, 8, 16, 32, 64), "lws_y": (1, 2, 4, 8, 16)}
    together = (1, 2, 4) if on.is_cpu else (1, 2, 4, 8, 16, 32)
    values |= {"h0": together, "v0": together, "interleave_lhs": _FLAG, "interleave_rhs": _FLAG}
    values["transpose_rhs"] = _FLAG
    if on.info.image_support and not on.is_cpu and product.epilogue.sums == F32:
        values["export_to_cl_image_rhs"] = _FLAG
    tried = {name: sorted({*each, config[name]}) for name, each in values.items() if name in config}
    return {"strategy": available(product, on), **tried}
