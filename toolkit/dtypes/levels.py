"""What the codes of a field stand for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..kernel import F32, Value
from .scalar import Scalar


class Levels:
    def decode(self, code: Value) -> Value:
        """The float32 that an int32 code stands for."""
        raise NotImplementedError

    def values(self, bits: int) -> np.ndarray:
        """The level of every code."""
        raise NotImplementedError


@dataclass(frozen=True)
class Uniform(Levels):
    """`(code - bias) * step`. A `signed` code is a two's complement byte."""

    bias: float = 0
    step: float = 1
    signed: bool = False

    def decode(self, code: Value) -> Value:
        level = (code << 24 >> 24 if self.signed else code).cast(F32)
        level = level - self.bias if self.bias else level
        return level * self.step if self.step != 1 else level

    def values(self, bits: int) -> np.ndarray:
        codes = np.arange(2**bits).astype("i1" if self.signed else "i4")
        return (codes.astype(F32) - self.bias) * self.step


@dataclass(frozen=True)
class Codebook(Levels):
    entries: tuple[float, ...]

    def decode(self, code: Value) -> Value:
        return code.k.lookup(self.values((len(self.entries) - 1).bit_length()), code)

    def values(self, bits: int) -> np.ndarray:
        return np.pad(np.array(self.entries, F32), (0, 2**bits - len(self.entries)), "edge")


@dataclass(frozen=True)
class Floats(Levels):
    """The codes are the bits of a float type."""

    scalar: Scalar

    def decode(self, code: Value) -> Value:
        return self.scalar.decode(code) if self.scalar.minifloat else code.view(F32)

    def values(self, bits: int) -> np.ndarray:
        return np.arange(2**bits).astype(self.scalar.code).view(self.scalar.numpy).astype(F32)
