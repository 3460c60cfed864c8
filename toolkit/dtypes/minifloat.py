"""Floats narrower than float32, converted with integer arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..kernel import F32, I16, I32, U16, U32, Value

_INFINITY, _NAN = 0x7F800000, 0x7FC00000


@dataclass(frozen=True)
class Minifloat:
    exponent: int
    mantissa: int
    specials: Literal["ieee", "nan", "none"] = "ieee"  # what the highest codes stand for

    @property
    def _sign(self) -> int:
        return self.exponent + self.mantissa

    @property
    def _bias(self) -> int:
        return 2 ** (self.exponent - 1) - 1

    @property
    def largest_code(self) -> int:
        return 2**self._sign - 1 - {"ieee": 2**self.mantissa, "nan": 1, "none": 0}[self.specials]

    def decode(self, code: Value) -> Value:
        k, dropped = code.k, 23 - self.mantissa
        if self == HALF and k.converts_half:
            return k.from_half(code.cast(U16))
        if self.exponent <= 5 and k.converts_half:
            return self._through_half(code.cast(U16))
        code = code.cast(I32)
        if self.exponent == 8:
            return (code << dropped).view(F32)
        magnitude = code & 2**self._sign - 1
        subnormal = magnitude.cast(F32) * 2.0 ** (1 - self._bias - self.mantissa)
        normal = (magnitude << dropped) + (127 - self._bias << 23)
        bits = k.where(magnitude < 2**self.mantissa, subnormal.view(I32), normal)
        if self.specials != "none":
            special = magnitude << dropped | _INFINITY if self.specials == "ieee" else _NAN
            bits = k.where(magnitude > self.largest_code, special, bits)
        return (bits | code >> self._sign << 31).view(F32)

    def _through_half(self, code: Value) -> Value:
        """In float16's fields, a code stands for its value over a power of two."""
        k, spare = code.k, 5 - self.exponent
        bits = code << 15 - self._sign
        if spare:
            bits = (bits.view(I16) >> spare).view(U16) & 0x8000 + (0x7FFF >> spare)
        if self.specials == "nan":
            bits = k.where((code & 2**self._sign - 1).view(I16) > self.largest_code, 0x7E00, bits)
        value = k.from_half(bits)
        return value * 2.0 ** (15 - self._bias) if spare else value

    def encode(self, value: Value) -> Value:
        """Round float32 to the nearest code, ties to even.

        Overflow gives infinity, or else NaN, or else the largest value.
        """
        k, dropped, bits = value.k, 23 - self.mantissa, value.view(U32)
        if self == HALF and k.converts_half:
            return k.to_half(value)
        if self.exponent == 8:
            code = bits + (2 ** (dropped - 1) - 1) + (bits >> dropped & 1)
            return (k.where(value.ne(value), _NAN, code) >> dropped).view(I32)
        top = self.largest_code + (self.specials != "none") + (127 - self._bias << self.mantissa)
        magnitude = k.min(abs(value).view(I32), top << dropped)
        # Adding a float whose last bit weighs one step rounds, and counts the steps in the low
        # bits. Those bits start at the code where this binade's count starts.
        binade = k.max(magnitude >> 23, 128 - self._bias)
        first = (dropped << 23) - (128 - self._bias << self.mantissa)
        rounder = (binade << 23) + (binade << self.mantissa) + first
        code = (magnitude.view(F32) + rounder.view(F32)).view(I32) & 2**self._sign - 1
        if self.specials == "ieee":
            code |= k.where(value.ne(value), k.constant(2 ** (self.mantissa - 1), I32), 0)
        return code | (bits >> 31 - self._sign).view(I32) & 1 << self._sign


HALF = Minifloat(5, 10)
