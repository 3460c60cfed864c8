"""The strategies for products: their parameters, and the values worth trying."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ... import plans
from ...kernel import F32
from ..product import Product
from . import defaults
from .runtime import Device

_FLAG, _SIZE = (0, 1), range(1, 1025)
_TILE: plans.Space = {
    "m0": range(1, 17),
    "n0": (1, 2, 3, 4, 8, 16, 24, 32, 48, 64),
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
    "local": _TILE | {"split_k": _SIZE, "reshape_lhs": _FLAG, "reshape_rhs": _FLAG},
    "vector": _TILE | {"k0": (*_TILE["k0"], 128, 256), "split_k": _SIZE, "reshape_rhs": _FLAG},
}


def candidates(product: Product, on: Device, chosen: plans.Config) -> Iterator[plans.Config]:
    """The user's choices, filled in with defaults that ask less and less of the device."""
    strategies = list(_PARAMETERS)
    plans.check({"strategy": chosen.get("strategy", "native")}, {"strategy": strategies})
    usual = defaults.strategy(product, on)
    halved = chosen.get("accumulator") == "float16"
    named = chosen.keys() - {"strategy", "accumulator"}
    suitable = [s for s in (usual, "local", *strategies) if named <= _PARAMETERS[s].keys()]
    if halved:  # one long sum for each result, or the device's size would decide the error
        suitable = [s for s in suitable if s != "vector"]
    strategy = chosen.get("strategy", next(iter(suitable), usual))
    allowed: plans.Space = {"strategy": strategies, **_PARAMETERS[strategy]}
    base: dict[str, Any] = {"strategy": strategy}
    if product.epilogue.sums == F32:
        allowed["accumulator"] = ("float32", "float16")
        base["accumulator"] = "float32"
    if strategy == "vector" and not defaults.has_blocks_along_k(product):
        allowed["reshape_rhs"] = (0,)
    plans.check(chosen, allowed)
    chosen = {name: v if isinstance(v, str) else int(v) for name, v in chosen.items()}

    for default in defaults.configs(product, on, strategy):
        default["split_k"] = 1 if halved else default["split_k"]
        config = base | {name: default[name] for name in _PARAMETERS[strategy]} | chosen
        if config.get("h0") == 0:
            config["h0"] = max(product.sizes[1] // config["n0"], 1)
        yield config


def space(product: Product, on: Device, config: plans.Config) -> plans.Space:
    """The values worth trying, for the strategy of `config`."""
    strategy = config["strategy"]
    values: plans.Space
    if strategy == "vector":
        rows = [m0 for m0 in (1, 2, 4, 8) if m0 < 2 * product.sizes[0]]
        values = {"m0": rows, "n0": (1, 2, 4, 8), "k0": (1, 4, 8, 16, 32, 64)}
        sizes = (1, 2, 8, 32) if on.is_cpu else (1, 2, 4, 8, 16, 32, 64, 128)
        values |= {"lws_x": sizes, "lws_y": sizes}
    elif strategy == "local":
        values = {"m0": (2, 4, 8, 16), "n0": (4, 8, 16), "k0": (8, 16, 32)}
        values |= {"lws_x": (4, 8, 16, 32), "lws_y": (4, 8, 16, 32)}
    elif on.is_cpu:
        values = {"m0": (2, 4, 6, 8, 12, 14), "n0": (4, 8, 16, 24, 32, 48, 64), "k0": (1, 2, 4, 16)}
        values |= {"lws_x": (1, 2, 4), "lws_y": (1, 4, 8, 16, 32, 64)}
    else:
        values = {"m0": range(1, 9), "n0": (2, 4, 8, 16), "k0": (2, 4, 8, 16)}
        values |= {"lws_x": (2, 4, 8, 16, 32, 64), "lws_y": (1, 2, 4, 8, 16)}
    together = (1, 2, 4) if on.is_cpu else (1, 2, 4, 8, 16, 32)
    values |= {"h0": together, "v0": together, "interleave_lhs": _FLAG, "interleave_rhs": _FLAG}
    values |= {"transpose_rhs": _FLAG, "split_k": (1,) if on.is_cpu else (1, 2, 4, 8, 16)}
    reshapes = strategy != "vector" or (defaults.has_blocks_along_k(product) and not on.is_cpu)
    values |= dict.fromkeys(("reshape_lhs", "reshape_rhs"), _FLAG if reshapes else (0,))
    if on.info.image_support and not on.is_cpu and product.epilogue.sums == F32:
        values["export_to_cl_image_rhs"] = _FLAG
    tried = {name: sorted({*each, config[name]}) for name, each in values.items() if name in config}
    return {"strategy": list(_PARAMETERS), **tried}
