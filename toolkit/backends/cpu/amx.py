"""Intel's matrix units: eight tiles of 16 rows by 64 bytes."""

from __future__ import annotations

import numpy as np

from ...kernel import F32, I32, U8, Index, Pointer
from ...kernel.llvm import LLVMBuilder
from .simd import ByteDots, bfloat16_dots

_CONFIGURATION = np.zeros(64, U8)
_CONFIGURATION[0], _CONFIGURATION[16:32:2], _CONFIGURATION[48:56] = 1, 64, 16


class Tiles:
    """The instructions. Strides count bytes."""

    def __init__(self, k: LLVMBuilder) -> None:
        self.k = k
        k.intrinsic("x86.ldtilecfg", None, k.table(_CONFIGURATION))  # other libraries reset it

    def zero(self, tile: int) -> None:
        self.k.intrinsic("x86.tilezero", None, f"i8 {tile}")

    def load(self, tile: int, at: Pointer, stride: Index) -> None:
        self.k.intrinsic("x86.tileloadd64", None, f"i8 {tile}", at, self.k.to_index(stride))

    def store(self, tile: int, at: Pointer, stride: Index) -> None:
        self.k.intrinsic("x86.tilestored64", None, f"i8 {tile}", at, self.k.to_index(stride))

    def multiply(self, sums: int, a: int, b: int, floats: bool) -> None:
        """Pairs of bfloat16, or else unsigned bytes of `a` and signed bytes of `b`."""
        name = "x86.tdpbf16ps" if floats else "x86.tdpbusd"
        self.k.intrinsic(name, None, f"i8 {sums}", f"i8 {a}", f"i8 {b}")


class PortableTiles(Tiles):
    """What the instructions mean, so that any processor can check the kernels that use them."""

    def __init__(self, k: LLVMBuilder) -> None:
        self.k, self.tiles = k, [k.array(I32, 256) for _ in range(8)]

    def zero(self, tile: int) -> None:
        for row in self.k.range(16):
            self.tiles[tile].store(16 * row, self.k.constant(0, I32, 16))

    def load(self, tile: int, at: Pointer, stride: Index) -> None:
        for row in self.k.range(16):
            self.tiles[tile].store(16 * row, (at.view(U8) + row * stride).view(I32).load(0, 16))

    def store(self, tile: int, at: Pointer, stride: Index) -> None:
        for row in self.k.range(16):
            (at.view(U8) + row * stride).view(I32).store(0, self.tiles[tile].load(16 * row, 16))

    def multiply(self, sums: int, a: int, b: int, floats: bool) -> None:
        k = self.k
        for row in k.range(16):
            for step in k.range(16):
                total = self.tiles[sums].load(16 * row, 16)
                left = self.tiles[a][16 * row + step].spread(16)
                right = self.tiles[b].load(16 * step, 16)
                if floats:
                    total = bfloat16_dots(k, total.view(F32), left, right).view(I32)
                else:
                    dots = ByteDots(k, total, 255)
                    dots.add(left, right)
                    total = dots.total()
                self.tiles[sums].store(16 * row, total)


def tiles(k: LLVMBuilder) -> Tiles:
    return Tiles(k) if k.isa.has("amx-tile") else PortableTiles(k)
