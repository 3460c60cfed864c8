"""Scalar types: each value has a code of its own, and no scale."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ..kernel import BOOL, F32, I8, I32, U8, U16, Index, Pointer, Value
from .base import DType
from .minifloat import HALF, Minifloat


class Scalar(DType):
    """Codes narrower than a byte are packed end to end, lowest bits first."""

    bits: int

    def __init__(self, name: str, bits: int, numpy: Any, minifloat: Minifloat | None = None):
        self.name, self.bits, self.numpy, self.minifloat = name, bits, np.dtype(numpy), minifloat
        self.kind = "f" if minifloat else self.numpy.kind
        self.compute = F32 if minifloat else self.numpy
        self.is_integer, self.is_packed = self.kind in "iu", bits < 8
        self.block_size, self.block_bytes = {4: (2, 1), 6: (4, 3)}.get(
            bits, (1, self.numpy.itemsize)
        )
        self.code = self.numpy if self.is_integer else np.dtype(f"u{self.numpy.itemsize}")
        self.word = self.code if minifloat or self.kind == "b" else self.numpy  # as kernels load it
        self.max: Any = 1
        self.eps, self.least_step = 0.0, 1.0  # between neighbours: per binade, and at the least
        if self.kind == "f":
            info = ml_dtypes.finfo(numpy)
            self.max, self.eps = float(info.max), float(info.eps)
            self.least_step = float(info.smallest_subnormal)
        elif self.is_integer:
            self.max = 2 ** (bits - (self.kind == "i")) - 1
        self.min: Any = {"f": -self.max, "i": -self.max - 1}.get(self.kind, 0)
        self.middle: Any = (self.min + self.max + 1) // 2  # the zero point of a symmetric type

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    def decode(self, word: Value) -> Value:
        if self.minifloat:
            return self.minifloat.decode(word)
        return word.cast(self.compute)

    def encode(self, value: Value) -> Value:
        """The word for a value of the `compute` type. Only small floats round."""
        return (self.minifloat.encode(value) if self.minifloat else value).cast(self.word)

    def saturate(self, whole: Value) -> Value:
        """The word of an integer type for its value nearest to an integer of any type."""
        k, source = whole.k, np.iinfo(whole.type)
        if self.bits == 8 * self.word.itemsize and source.min < self.min < self.max < source.max:
            return k.saturate(whole, self.word)
        if self.is_packed and source.bits > 8 and source.min:
            return self.saturate(k.saturate(whole, I8))
        return k.clip(whole, max(source.min, self.min), min(source.max, self.max)).cast(self.word)

    def load(
        self, data: Pointer, index: Index, lanes: int = 1, count: Index | None = None
    ) -> Value:
        """Words from element `index`. A run of packed codes must start on a whole byte."""
        if not self.is_packed:
            return data.view(self.word).load(index, lanes, count)
        k, data = data.k, data.view(U8)
        index = k.to_index(index)
        if self.bits == 4 and lanes > 1 and index.lanes == 1:
            pairs = data.load(index // 2, lanes // 2, None if count is None else (count + 1) // 2)
            codes = ((pairs.cast(U16) | pairs.cast(U16) << 4) & 0x0F0F).view(U8)
            return (codes ^ 8).view(I8) - 8 if self.kind == "i" else codes
        if self.bits == 6 and lanes >= 4 and index.lanes == 1 and count is None:
            # Two loads that overlap: three quarters of a vector is no width that OpenCL has.
            head, tail = (data.load(index // 4 * 3 + at, lanes // 2) for at in (0, lanes // 4))
            bit = 6 * np.arange(lanes)
            picks = (at + lanes // 4 * (at >= lanes // 2) for at in (bit // 8, (bit + 5) // 8))
            low, high = (head.shuffle(each, tail).cast(U16) for each in picks)
            return ((low | high << 8) << 10 - bit % 8 >> 10).cast(U8)
        first = (index + k.iota(lanes, k.index) if index.lanes == 1 else index) * self.bits
        low, high = (data.load(at // 8, 1, count) for at in (first, first + (self.bits - 1)))
        codes = (low.cast(I32) | high.cast(I32) << 8) >> (first % 8).cast(I32)
        if self.kind == "i":
            return (codes << 32 - self.bits >> 32 - self.bits).cast(I8)
        return (codes & 2**self.bits - 1).cast(U8)


SCALARS = {
    scalar.name: scalar
    for scalar in (
        Scalar("bool", 8, BOOL),
        Scalar("int4", 4, "i1"),
        Scalar("uint4", 4, "u1"),
        *(
            Scalar(name, bits, name)
            for bits in (8, 16, 32)
            for name in (f"int{bits}", f"uint{bits}")
        ),
        Scalar("int48", 48, "i8"),
        Scalar("int64", 64, "i8"),
        Scalar("uint64", 64, "u8"),
        Scalar("float64", 64, "f8"),
        Scalar("float32", 32, "f4"),
        Scalar("float16", 16, "f2", HALF),
        Scalar("bfloat16", 16, ml_dtypes.bfloat16, Minifloat(8, 7)),
        Scalar("float8_e4m3fn", 8, ml_dtypes.float8_e4m3fn, Minifloat(4, 3, "nan")),
        Scalar("float8_e5m2", 8, ml_dtypes.float8_e5m2, Minifloat(5, 2)),
        Scalar("float6_e2m3fn", 6, ml_dtypes.float6_e2m3fn, Minifloat(2, 3, "none")),
        Scalar("float6_e3m2fn", 6, ml_dtypes.float6_e3m2fn, Minifloat(3, 2, "none")),
        Scalar("float4_e2m1fn", 4, ml_dtypes.float4_e2m1fn, Minifloat(2, 1, "none")),
    )
}
FLOAT16, BFLOAT16 = SCALARS["float16"], SCALARS["bfloat16"]
FLOAT32, FLOAT64 = SCALARS["float32"], SCALARS["float64"]


def _named(name: str) -> Scalar:
    return SCALARS[name]
