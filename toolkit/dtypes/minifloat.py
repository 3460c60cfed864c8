"""Floats narrower than float32, converted with integer arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..kernel import F32, I32, U16, Value

_INFINITY, _NAN, _MAGNITUDE = 0x7F800000, 0x7FC00000, 0x7FFFFFFF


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

    def encode(self, value: Value) -> Value:
        """Round float32 to the nearest code, ties to even.

        Overflow gives infinity, or else NaN, or else the largest value.
        """
        k, dropped = value.k, 23 - self.mantissa
        if self == HALF and k.converts_half:
            return k.to_half(value)
        magnitude = value.view(I32) & _MAGNITUDE
        rebased = k.min(magnitude, _INFINITY) - (127 - self._bias << 23)
        code = rebased + (2 ** (dropped - 1) - 1) + (rebased >> dropped & 1) >> dropped
        if self.exponent < 8:
            # Adding this number leaves the subnormal's code in the low bits, correctly rounded.
            magic = k.constant(2.0 ** (dropped + 1 - self._bias), F32)
            subnormal = (abs(value) + magic).view(I32) - magic.view(I32)
            code = k.where(rebased < 1 << 23, subnormal, code)
            code = k.min(code, self.largest_code + (self.specials != "none"))
        if self.specials == "ieee":
            quiet = self.largest_code + 1 + 2 ** (self.mantissa - 1)
            code = k.where(magnitude > _INFINITY, quiet, code)
        return code | value.view(I32) >> 31 & 1 << self._sign


HALF = Minifloat(5, 10)
