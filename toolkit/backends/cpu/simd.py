"""Operations that need an instruction by name, each beside its portable definition."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...dtypes.scalar import BFLOAT16
from ...kernel import F32, I8, I16, I32, U8, U16, U32, Pointer, Value
from ...kernel.isa import Isa
from ...kernel.llvm import LLVMBuilder, operand


def has_byte_dots(isa: Isa) -> bool:
    return isa.has("avx512vnni") or isa.has("avxvnni") or isa.has("dotprod")


class ByteDots:
    """Exact sums, in each 32-bit lane, of four unsigned bytes times four signed ones.

    No unsigned byte exceeds `top`.
    """

    def __init__(self, k: LLVMBuilder, first: Value, top: int) -> None:
        self.k, self.top, self._total = k, top, first
        self._pending: list[Value] = []

    def add(self, unsigned: Value, signed: Value) -> None:
        k, total, bits = self.k, self._total, 32 * unsigned.lanes
        u, s = unsigned.view(U8), signed.view(I8)
        neon = "aarch64.neon.{}dot.v4i32.v16i8".format
        if k.isa.has("avx512vnni") or k.isa.has("avxvnni"):
            self._total = k.intrinsic(f"x86.avx512.vpdpbusd.{bits}", total, total, u, s)
        elif k.isa.has("i8mm"):
            self._total = k.intrinsic(neon("us"), total, total, u, s)
        elif k.isa.has("dotprod"):
            self._total = k.intrinsic(neon("s"), total, total, u ^ 128 if self.top > 127 else u, s)
            if self.top > 127:  # the bytes went in 128 too low
                self._total += k.intrinsic(neon("s"), total, total ^ total, u & 0 | 1, s) << 7
        elif k.isa.has("ssse3") and self.top < 128:
            name = _x86(bits, "ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512")
            self._pending.append(k.intrinsic(name, unsigned.view(I16), u, s))
            if (len(self._pending) + 1) * 2 * self.top * 128 > 2**15:  # 16 bits would overflow
                self.total()
        else:
            u, s = unsigned.view(U16), signed.view(I16)
            even = _pair_dots(k, (u & 255).view(I16), s << 8 >> 8)
            self._total = total + even + _pair_dots(k, (u >> 8).view(I16), s >> 8)

    def total(self) -> Value:
        if self._pending:
            pairs = sum(self._pending[1:], self._pending[0])
            self._total += _pair_dots(self.k, pairs, self.k.constant(1, I16, pairs.lanes))
            self._pending = []
        return self._total


def _x86(bits: int, *names: str) -> str:
    return "x86." + names[(128, 256, 512).index(bits)]


def _pair_dots(k: LLVMBuilder, a: Value, b: Value) -> Value:
    if k.isa.has("ssse3"):
        name = _x86(16 * a.lanes, "sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512")
        return k.intrinsic(name, a.view(I32), a, b)
    products = a.cast(I32) * b.cast(I32)
    return products[0::2] + products[1::2]


def byte_lookup(k: LLVMBuilder, table: Sequence[int], words: Value) -> Value:
    """Each byte of the words, replaced by its entry in a table of at most 16."""
    entries, codes = np.resize(np.array(table, U8), 16), words.view(U8)
    if k.isa.has("ssse3"):
        name = _x86(8 * codes.lanes, "ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512")
    elif k.isa.has("neon"):
        name = "aarch64.neon.tbl1.v16i8"
    else:
        return k.lookup(entries, codes.cast(I32)).view(I32)
    return k.intrinsic(name, codes, k.constant(np.resize(entries, codes.lanes), U8), codes).view(
        I32
    )


def to_bfloat16(k: LLVMBuilder, value: Value) -> Value:
    """Rounded to nearest; the instruction, unlike the definition, flushes subnormals."""
    if not (k.isa.has("avx512bf16") and value.lanes == 16):
        return BFLOAT16.encode(value)
    name = "x86.avx512bf16.cvtneps2bf16.512"
    k.declare(f"<16 x bfloat> @llvm.{name}(<16 x float>)")
    rounded = k.emit(f"call <16 x bfloat> @llvm.{name}({operand(value)})")
    return k.emit(f"bitcast <16 x bfloat> {rounded.ref} to <16 x i16>", U16, 16)


def bfloat16_halves(pairs: Value) -> tuple[Value, Value]:
    """The two bfloat16 numbers in each 32-bit lane, as float32."""
    return (pairs << 16).view(F32), (pairs.view(U32) & 0xFFFF0000).view(F32)


def bfloat16_dots(k: LLVMBuilder, sums: Value, a: Value, b: Value) -> Value:
    """`sums` plus, in each 32-bit lane, the products of two pairs of bfloat16."""
    if not k.isa.has("avx512bf16"):
        (a0, a1), (b0, b1) = bfloat16_halves(a), bfloat16_halves(b)
        return k.mad(a0, b0, k.mad(a1, b1, sums))
    pairs = [
        f"<32 x bfloat> {k.emit(f'bitcast {operand(x)} to <32 x bfloat>').ref}" for x in (a, b)
    ]
    return k.intrinsic("x86.avx512bf16.dpbf16ps.512", sums, sums, *pairs)


def prefetch(k: LLVMBuilder, at: Pointer, level: int = 1) -> None:
    k.intrinsic("prefetch.p0", None, at, "i32 0", f"i32 {4 - level}", "i32 1")
