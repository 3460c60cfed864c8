"""Kernels that do nothing but read, or nothing but multiply, on the CPU."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..backends.cpu import amx, runtime, simd
from ..backends.host import allocate
from ..kernel import F32, F64, I32
from ..kernel.llvm import LLVMBuilder
from ..sizes import ceil_div

Probe: TypeAlias = tuple[float, Callable[[], Any]]  # the bytes or operations of a run, and the run
_USUAL_CACHES = {"L1": 1 << 16, "L2": 1 << 20, "L3": 1 << 24}
_STREAMS, _STEP = 4, 4  # far apart, and vectors of each at once
_TURNS, _DOTS = 1 << 16, 4


def levels(device: str) -> dict[str, int]:
    """The bytes that each level of cache holds for all threads together."""
    found, threads = {}, runtime.threads()
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")):
        kind, level, shared = (
            (folder.parent / name).read_text().strip()
            for name in ("type", "level", "shared_cpu_map")
        )
        if kind != "Instruction":
            sharers = max(int(shared.replace(",", ""), 16).bit_count(), 1)
            found[f"L{level}"] = (
                int(folder.read_text().strip("K\n")) * 1024 * ceil_div(threads, sharers)
            )
    return found or {k: size * (1 if k == "L3" else threads) for k, size in _USUAL_CACHES.items()}


def _reading(k: LLVMBuilder) -> None:
    lanes, length = k.isa.lanes, k.parameter("length")
    data = k.buffer("data", I32) + k.task * length * _STREAMS
    sums = [k.variable(k.constant(0, I32, lanes)) for _ in range(12)]
    for _ in k.range(k.parameter("passes")):
        for at in k.range(0, length, _STEP * lanes):
            for i in range(_STREAMS * _STEP):
                loaded = data.load(at + i // _STEP * length + i % _STEP * lanes, lanes)
                sums[i % len(sums)].value |= loaded
        data.store(0, functools.reduce(operator.or_, (total.value for total in sums)))


def _job(code: Any, nbytes: int, scalars: dict[str, int]) -> Callable[[], None]:
    threads, data = runtime.threads(), allocate("cpu", nbytes)
    data[:] = 0
    if "passes" in scalars:  # a hypervisor may merge equal pages, which then stay in the cache
        data.view(I32)[::1024] = np.arange(ceil_div(nbytes, 4096))
    return functools.partial(runtime.Job(code, ["data"], scalars, threads, threads).run, (data,))


def reading(device: str, nbytes: int) -> Probe:
    threads, step = runtime.threads(), _STEP * runtime.isa().lanes
    length = (nbytes // (4 * threads * _STREAMS * step) - 1 | 1) * step  # odd: no shared cache sets
    nbytes = 4 * threads * _STREAMS * length
    passes = max((threads << 26) // nbytes, 1)
    return nbytes * passes, _job(
        runtime.kernel(_reading), nbytes, {"length": length, "passes": passes}
    )


def _chains(isa: Any) -> int:
    return isa.registers - 6


def _multiplying(k: LLVMBuilder, family: str) -> None:
    """Each sum feeds its own next product, so that the compiler can hoist nothing."""
    type: Any = {"float32": F32, "float64": F64, "bfloat16": F32}.get(family, I32)
    lanes = k.isa.lanes * 4 // type.itemsize
    data = k.buffer("data", type) + k.task * 64 * lanes
    factors = [data.load(i * lanes, lanes) for i in range(_DOTS)]
    sums = [k.variable(data.load((_DOTS + i) * lanes, lanes)) for i in range(_chains(k.isa))]
    for _ in k.range(_TURNS):
        for total in sums:
            if family == "int16":
                total.value = simd.pair_dots(k, total.value, total.value, factors[0])
            elif type == I32:
                dots = simd.ByteDots(k, total.value, 255 if family == "int8" else 15)
                for factor in factors:
                    dots.add(total.value, factor)
                total.value = dots.total()
            elif family == "bfloat16":
                a, b = (factor.view(I32) for factor in factors[:2])
                total.value = simd.bfloat16_dots(k, total.value, a, b)
            else:
                total.value = k.mad(total.value, factors[0], factors[1])
    for i, total in enumerate(sums):
        data.store((_DOTS + i) * lanes, total.value)


def _tiles(k: LLVMBuilder, floats: bool) -> None:
    tiles, data = amx.tiles(k), k.buffer("data", I32) + k.task * 1024
    for tile in range(8):
        tiles.load(tile, data, 64)
    for _ in k.range(k.parameter("turns")):
        for tile in range(4):
            tiles.multiply(tile, 4 + tile // 2, 6 + tile % 2, floats)
    for tile in range(4):
        tiles.store(tile, data + 256 * tile, 64)


def arithmetic(device: str) -> Iterator[tuple[str, Probe]]:
    isa, threads = runtime.isa(), runtime.threads()
    products = {"float32": 1, "float64": 0.5, "int16": 2}
    products |= {"int8": 4 * _DOTS, "scaled_int8": 4 * _DOTS}
    for family, count in (products | ({"bfloat16": 2} if isa.has("avx512bf16") else {})).items():
        run = _job(runtime.kernel(_multiplying, family), threads * 4096, {})
        yield family, (2 * count * isa.lanes * _chains(isa) * _TURNS * threads, run)
    depths = {"amx_bfloat16": 32, "amx_split": 32 / 3, "amx_int8": 64}  # a split takes 3 products
    for family, depth in depths.items() if isa.has("amx-tile") else ():
        run = _job(runtime.kernel(_tiles, family != "amx_int8"), threads * 4096, {"turns": _TURNS})
        yield family, (2 * 4 * 16 * 16 * depth * _TURNS * threads, run)
