"""The instruction sets that CPU kernels are compiled for.

Only feature flags count: virtual machines misreport the processor's name.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from ..errors import BadValue


@dataclass(frozen=True)
class Isa:
    name: str
    arch: str  # empty for any
    lanes: int  # 32-bit values in a register
    registers: int
    features: frozenset[str]
    extras: frozenset[str] = frozenset()  # used where the processor has them

    def has(self, *features: str) -> bool:
        return self.features.issuperset(features)

    def adding(self, features: frozenset[str]) -> Isa:
        return replace(self, features=self.features | features)


_SSE = frozenset({"ssse3", "sse4.1", "sse4.2"})
_AVX2 = _SSE | {"avx", "avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_DOTS = frozenset({"avx512vnni", "avx512bf16", "avx512vbmi"})
LADDER = (
    Isa("amx", "x86_64", 16, 32, _AVX512 | _DOTS | {"amx-tile", "amx-int8", "amx-bf16"}),
    Isa("avx512", "x86_64", 16, 32, _AVX512, _DOTS),
    Isa("avx2", "x86_64", 8, 16, _AVX2, frozenset({"avxvnni"})),
    Isa("neon", "aarch64", 4, 32, frozenset({"neon"}), frozenset({"dotprod", "i8mm"})),
    Isa("generic", "", 4, 16, frozenset(), _SSE),
)
HOST_ARCH = llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")


def _may_use_tiles() -> bool:
    """Linux hands out the AMX registers on request only."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    if sys.platform != "linux":
        return False
    return ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


@functools.cache
def available() -> dict[str, Isa]:
    """What this processor can run, best first."""
    flags = frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    if HOST_ARCH == "aarch64":
        flags |= {"neon"}  # part of the architecture, and not reported everywhere
    usable = [
        isa
        for isa in LADDER
        if isa.arch in ("", HOST_ARCH)
        and isa.features <= flags
        and (isa.name != "amx" or _may_use_tiles())
    ]
    if usable[0].has("avx512f"):  # then "avx2" stands for the processors that have no VNNI
        flags -= {"avxvnni"}
    return {isa.name: isa.adding(isa.extras & flags) for isa in usable}


def capped(cap: str) -> Isa:
    """The best instruction set here that is no higher than `cap`."""
    names = [isa.name for isa in LADDER]
    if cap.lower() not in names:
        raise BadValue(f"unknown instruction set {cap!r}; TOOLKIT_ISA takes {', '.join(names)}")
    return next(available()[n] for n in names[names.index(cap.lower()) :] if n in available())
