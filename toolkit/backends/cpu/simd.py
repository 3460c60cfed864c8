"""Operations that need an instruction by name, each beside its portable definition."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...dtypes.scalar import BFLOAT16
from ...kernel import F32, I8, I16, I32, U8, U16, U32, Value
from ...kernel.isa import Isa
from ...kernel.llvm import LLVMBuilder, operand
from ...kernel.math import ROUNDER


def has_vnni(isa: Isa) -> bool:
    return isa.has("avx512vnni") or isa.has("avxvnni")


def has_byte_dots(isa: Isa) -> bool:
    return has_vnni(isa) or isa.has("dotprod")


def widens_bytes(isa: Isa, top: int, reach: int = 128) -> bool:
    """Whether `ByteDots` has to widen its operands, because a pair of products could saturate."""
    return not has_byte_dots(isa) and (2 * top * reach >= 2**15 or not isa.has("ssse3"))


class ByteDots:
    """Exact sums, in each 32-bit lane, of four unsigned bytes times four signed ones.

    No unsigned byte exceeds `top`, and no signed one has a magnitude above `reach`.
    Sums are pinned, or LLVM would regroup their chain into a tree that spills.
    """

    def __init__(self, k: LLVMBuilder, first: Value, top: int, reach: int = 128) -> None:
        self.k, self.top, self.reach, self._total = k, top, reach, first
        self._pairs: Value | None = None  # sums that are still in 16 bits
        self._room = 0

    def add(self, unsigned: Value, signed: Value) -> None:
        k, total, bits = self.k, self._total, 32 * unsigned.lanes
        u, s = unsigned.view(U8), signed.view(I8)
        neon = "aarch64.neon.{}dot.v4i32.v16i8".format
        if widens_bytes(k.isa, self.top, self.reach):
            self.add_wide(unsigned, signed.view(I16) << 8 >> 8, signed.view(I16) >> 8)
        elif has_vnni(k.isa):
            self._total = k.intrinsic(f"x86.avx512.vpdpbusd.{bits}", total, total, u, s)
        elif k.isa.has("i8mm"):
            self._total = k.intrinsic(neon("us"), total, total, u, s)
        elif k.isa.has("dotprod"):
            self._total = k.intrinsic(neon("s"), total, total, u ^ 128 if self.top > 127 else u, s)
            if self.top > 127:  # the bytes went in 128 too low
                self._total += k.intrinsic(neon("s"), total, total ^ total, u & 0 | 1, s) << 7
        else:
            name = _x86(bits, "ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512")
            pairs = k.intrinsic(name, unsigned.view(I16), u, s)
            if self._pairs is None:
                self._pairs, self._room = pairs, 2**14 // (self.top * self.reach) - 1
            else:
                self._pairs, self._room = k.pin(self._pairs + pairs), self._room - 1
            if not self._room:
                self.total()

    def add_wide(self, unsigned: Value, even: Value, odd: Value) -> None:
        """The same, for signed bytes that are already 16 bits wide."""
        u = unsigned.view(U16)
        self._total = pair_dots(self.k, pair_dots(self.k, self._total, u & 255, even), u >> 8, odd)

    def total(self) -> Value:
        if self._pairs is not None:
            ones = self.k.constant(1, I16, self._pairs.lanes)
            self._total, self._pairs = pair_dots(self.k, self._total, self._pairs, ones), None
        return self._total


def _x86(bits: int, *names: str) -> str:
    return "x86." + names[(128, 256, 512).index(bits)]


def pair_dots(k: LLVMBuilder, sums: Value, a: Value, b: Value) -> Value:
    """`sums` plus, in each 32-bit lane, the products of two pairs of int16."""
    a, b, bits = a.view(I16), b.view(I16), 32 * sums.lanes
    if has_vnni(k.isa):
        return k.intrinsic(f"x86.avx512.vpdpwssd.{bits}", sums, sums, a, b)
    if k.isa.has("ssse3"):
        name = _x86(bits, "sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512")
        return k.pin(sums + k.intrinsic(name, sums, a, b))
    products = a.cast(I32) * b.cast(I32)
    return sums + products[0::2] + products[1::2]


def crosses(isa: Isa, depth: int) -> bool:
    """Whether `crossed_dots` pay: the multiply must not add for free, nor the sums be short."""
    return not has_vnni(isa) and depth >= 256


def crossed_dots(k: LLVMBuilder, sums: Value, a: Sequence[Value], b: Sequence[Value]) -> Value:
    """Winograd's inner product: `(a0 + b1)(a1 + b0)` gives two `pair_dots` for one multiply.

    It also adds `a0 a1` and `b0 b1`, whose sums each row and column keep, to take away later.
    """
    a0, a1, b0, b1 = (x.view(I16) for x in (*a, *b))
    return pair_dots(k, sums, a0 + b1, a1 + b0)


def rounded(k: LLVMBuilder, value: Value, factor: Value) -> Value:
    """The integer nearest to a product that stays under 2**22."""
    magic = k.constant(ROUNDER, F32)
    return k.mad(value, factor, magic).view(I32) - magic.view(I32)


def byte_lookup(k: LLVMBuilder, table: Sequence[int], words: Value) -> Value:
    """Each byte of the words, replaced by its entry in a table of at most 16."""
    entries, codes = np.resize(np.array(table, U8), 16), words.view(U8)
    if k.isa.has("ssse3"):
        name = _x86(8 * codes.lanes, "ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512")
    elif k.isa.has("neon"):
        name = "aarch64.neon.tbl1.v16i8"
    else:
        return k.lookup(entries, codes.cast(I32)).view(I32)
    repeated = k.constant(np.resize(entries, codes.lanes), U8)
    return k.intrinsic(name, codes, repeated, codes).view(I32)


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


def _is_subnormal(words: Value) -> Value:
    return (words & 0x7FFF) - 1 < 0x7F


def report_subnormals(k: LLVMBuilder, words: Value) -> None:
    """Tell the caller of bfloat16 numbers that `bfloat16_dots` would lose."""
    with k.when(k.any(_is_subnormal(words))):
        k.buffer("subnormal", U8)[0] = 1


def bfloat16_dots(k: LLVMBuilder, sums: Value, a: Value, b: Value) -> Value:
    """`sums` plus, in each lane, the products of two pairs of bfloat16. Subnormals count as 0."""
    if not k.isa.has("avx512bf16"):
        a, b = (k.where(_is_subnormal(x.view(U16)), 0, x.view(U16)).view(I32) for x in (a, b))
        (a0, a1), (b0, b1) = bfloat16_halves(a), bfloat16_halves(b)
        return k.mad(a0, b0, k.mad(a1, b1, sums))
    pairs = [
        f"<32 x bfloat> {k.emit(f'bitcast {operand(x)} to <32 x bfloat>').ref}" for x in (a, b)
    ]
    return k.intrinsic("x86.avx512bf16.dpbf16ps.512", sums, sums, *pairs)
