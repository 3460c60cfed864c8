"""What the codes of a field stand for, and which code is nearest to a number."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ..kernel import F32, I32, Value
from .scalar import Scalar


class Levels:
    def decode(self, code: Value) -> Value:
        """The float32 that an int32 code stands for."""
        raise NotImplementedError

    def values(self, bits: int) -> np.ndarray:
        """The level of every code."""
        raise NotImplementedError

    def ladder(self, bits: int) -> np.ndarray:
        """The distinct levels that encoders use, in rising order."""
        values = self.values(bits)
        return np.unique(values[np.isfinite(values)])

    def encode(self, level: Value, bits: int, move: Value | None = None) -> Value:
        """The int32 code of the nearest level, or of the one `move` rungs further on."""
        raise NotImplementedError

    def snap(self, level: Value, bits: int) -> Value:
        """The nearest level."""
        return self.decode(self.encode(level, bits))


@dataclass(frozen=True)
class Uniform(Levels):
    """`(code - bias) * step`. A `signed` code is a two's complement byte.

    Encoders stay within `reach` steps of zero.
    """

    bias: float = 0
    step: float = 1
    signed: bool = False
    reach: int = 256

    def decode(self, code: Value) -> Value:
        level = (code << 24 >> 24 if self.signed else code).cast(F32)
        level = level - self.bias if self.bias else level
        return level * self.step if self.step != 1 else level

    def values(self, bits: int) -> np.ndarray:
        codes = np.arange(2**bits).astype("i1" if self.signed else "i4")
        return (codes.astype(F32) - self.bias) * self.step

    def ladder(self, bits: int) -> np.ndarray:
        levels = super().ladder(bits)
        return levels[abs(levels / self.step) <= self.reach]

    def _steps(self, level: Value, bits: int, move: Value | None = None) -> Value:
        """The nearest code, less the whole part of the bias. A move may be a fraction."""
        k, fraction = level.k, self.bias % 1
        rungs = self.ladder(bits) / self.step + fraction
        steps = level * (1 / self.step) if self.step != 1 else level
        steps = steps if move is None else steps + move.cast(F32)
        steps = k.call("rint", steps + fraction if fraction else steps)
        return k.clip(steps, rungs.min(), rungs.max())

    def encode(self, level: Value, bits: int, move: Value | None = None) -> Value:
        return self._steps(level, bits, move).cast(I32) + int(self.bias) & 2**bits - 1

    def snap(self, level: Value, bits: int) -> Value:
        steps = self._steps(level, bits)
        steps = steps - self.bias % 1 if self.bias % 1 else steps
        return steps * self.step if self.step != 1 else steps


@dataclass(frozen=True)
class Codebook(Levels):
    entries: tuple[float, ...]

    def __eq__(self, other: object) -> bool:
        """By their bits, because an entry may be NaN."""
        return isinstance(other, Codebook) and self._bits == other._bits

    def __hash__(self) -> int:
        return hash(self._bits)

    @functools.cached_property
    def _bits(self) -> bytes:
        return np.array(self.entries, F32).tobytes()

    def decode(self, code: Value) -> Value:
        return code.k.lookup(self.values((len(self.entries) - 1).bit_length()), code)

    def values(self, bits: int) -> np.ndarray:
        return np.pad(np.array(self.entries, F32), (0, 2**bits - len(self.entries)), "edge")

    def _rung(self, level: Value, bits: int) -> Value:
        """A binary search of the ladder. Ties go to the smaller magnitude."""
        k, ladder = level.k, self.ladder(bits)
        depth = (len(ladder) - 1).bit_length()
        middles = ladder[:-1] / 2 + ladder[1:] / 2
        bounds = np.where(middles < 0, np.nextafter(middles, -np.inf), middles)
        bounds = np.pad(bounds, (0, 2**depth - len(bounds)), constant_values=np.inf)
        rung = (level > bounds[len(bounds) // 2 - 1]).cast(I32)
        for step in (2**i for i in reversed(range(depth - 1))):
            bound = k.lookup(bounds[step - 1 :: 2 * step].copy(), rung)
            rung = rung + rung + (level > bound).cast(I32)
        return rung

    def encode(self, level: Value, bits: int, move: Value | None = None) -> Value:
        k, rung = level.k, self._rung(level, bits)
        codes = (self.values(bits) == self.ladder(bits)[:, None]).argmax(axis=1).astype(I32)
        rung = rung if move is None else k.clip(rung + move, 0, len(codes) - 1)
        return rung if (codes == np.arange(len(codes))).all() else k.lookup(codes, rung)

    def snap(self, level: Value, bits: int) -> Value:
        return level.k.lookup(self.ladder(bits), self._rung(level, bits))


@dataclass(frozen=True)
class Floats(Levels):
    """The codes are the bits of a float type."""

    scalar: Scalar

    def decode(self, code: Value) -> Value:
        return self.scalar.decode(code) if self.scalar.minifloat else code.view(F32)

    def values(self, bits: int) -> np.ndarray:
        return np.arange(2**bits).astype(self.scalar.code).view(self.scalar.numpy).astype(F32)

    def ladder(self, bits: int) -> np.ndarray:
        """Of a type that is too wide to list, only the ends."""
        return super().ladder(bits) if bits <= 8 else np.array([-1, 1], F32) * self.scalar.max

    def encode(self, level: Value, bits: int, move: Value | None = None) -> Value:
        k, small = level.k, self.scalar.minifloat
        level = k.clip(level, self.scalar.min, self.scalar.max)
        code = small.encode(level).cast(I32) if small else level.view(I32)
        if move is None:
            return code
        magnitude = code & 2 ** (bits - 1) - 1
        largest = small.largest_code if small else 0x7F7FFFFF
        return code ^ magnitude | k.clip(magnitude + move, 0, largest)
