"""Where a block keeps its codes. A field is an array of unsigned integers, `bits` wide each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..kernel import I32, U16, Index, Pointer, Value

Entry: TypeAlias = Callable[[int], Value]
Placed: TypeAlias = tuple[int, int, Value]  # bits: their position in the block, width and value


class Piece(NamedTuple):
    """`width` bits of a code, from its bit `low`, lie at bit `position` of the block."""

    low: int
    width: int
    position: int


class Field:
    bits: int

    def read(self, block: Pointer, index: Value, lanes: int = 1) -> Value:
        """Entries from `index` on, as int32. `index` is a multiple of `lanes`, at most 16."""
        raise NotImplementedError

    def pieces(self, index: int) -> Iterator[Piece]:
        """Where an encoder puts an entry."""
        raise NotImplementedError

    def write(self, entry: Entry, count: int, quad: Entry | None = None) -> Iterator[Placed]:
        """The bits that hold `count` entries. `quad` gives four at once, a byte each."""
        for first in range(0, count, 4):
            indices = range(first, min(first + 4, count))
            for pieces in zip(*map(self.pieces, indices), strict=True):
                low, width, position = pieces[0]
                bytewise = pieces == tuple((low, width, position + 8 * i) for i in range(4))
                if quad and bytewise:
                    mask = (2**width - 1) * 0x01010101
                    yield position, 24 + width, quad(first // 4) >> low & mask
                    continue
                for index, (low, width, position) in zip(indices, pieces, strict=True):
                    part = entry(index) >> low if low else entry(index)
                    is_top = low + width == self.bits < 32
                    yield position, width, part if is_top else part & 2**width - 1


@dataclass(frozen=True)
class Bits(Field):
    """Entries fill `run` bytes from `offset`, then those bytes' next bits, then the next `run`."""

    offset: int
    bits: int
    run: int = 1
    shift: int = 0

    def _locate(self, index: Any) -> tuple[Any, Any]:
        layers = 8 // self.bits
        byte = index // (self.run * layers) * self.run + index % self.run
        return byte, index // self.run % layers * self.bits

    def read(self, block: Pointer, index: Value, lanes: int = 1) -> Value:
        byte, shift = self._locate(index)
        bytes_, shifts = self._locate(np.arange(lanes))
        if self.run == 1 and self.bits < 3 and lanes >= 8:  # one word holds them all
            word = block.load(byte + self.offset, size := lanes * self.bits // 8)
            word = word.view(np.dtype(f"u{size}")).cast(I32)
            return word >> 8 * bytes_ + shifts + self.shift & 2**self.bits - 1
        raw = block.load(byte + self.offset, int(bytes_.max()) + 1).shuffle(bytes_).cast(I32)
        return raw >> shift.cast(I32) + (shifts + self.shift) & 2**self.bits - 1

    def pieces(self, index: int) -> Iterator[Piece]:
        byte, shift = self._locate(index)
        yield Piece(0, self.bits, 8 * (self.offset + byte) + shift + self.shift)


@dataclass(frozen=True)
class Word(Field):
    """One entry of 16 bits, at an even offset."""

    offset: int
    bits: int = 16

    def read(self, block: Pointer, index: Value, lanes: int = 1) -> Value:
        return (block + self.offset).view(U16)[0].cast(I32)

    def pieces(self, index: int) -> Iterator[Piece]:
        yield Piece(0, self.bits, 8 * self.offset + 16 * index)


@dataclass(frozen=True)
class Joined(Field):
    """Entries whose low and high bits lie apart."""

    low: Field
    high: Field

    def __post_init__(self) -> None:
        vars(self)["bits"] = self.low.bits + self.high.bits

    def read(self, block: Pointer, index: Value, lanes: int = 1) -> Value:
        low, high = self.low.read(block, index, lanes), self.high.read(block, index, lanes)
        return low | high << self.low.bits

    def pieces(self, index: int) -> Iterator[Piece]:
        yield from self.low.pieces(index)
        for piece in self.high.pieces(index):
            yield piece._replace(low=piece.low + self.low.bits)


@dataclass(frozen=True)
class Halves(Field):
    """`size` entries in one place, and as many more in another."""

    size: int
    first: Field
    second: Field

    def __post_init__(self) -> None:
        vars(self)["bits"] = self.first.bits

    def read(self, block: Pointer, index: Value, lanes: int = 1) -> Value:
        halves = (half.read(block, index % self.size, lanes) for half in (self.first, self.second))
        return block.k.where(index < self.size, *halves)

    def pieces(self, index: int) -> Iterator[Piece]:
        return (self.first if index < self.size else self.second).pieces(index % self.size)


@dataclass(frozen=True)
class Trits(Field):
    """256 base-3 digits, five to a byte: a byte is the fraction `0.d0 d1 d2 d3 d4` times 256."""

    bits: int = 2
    RUNS = ((0, 0, 32), (160, 32, 16), (240, 48, 4))  # first entry, first byte, bytes

    def read(self, block: Pointer, index: Value, lanes: int = 1) -> Value:
        k, scaled = block.k, None
        for first, offset, run in self.RUNS:
            within = k.clip(index - first, 0, 5 * run - 1)
            raw = block.load(within % run + offset, min(lanes, run)).shuffle(np.arange(lanes) % run)
            digit = k.min((within // run).cast(I32) + np.arange(lanes) // run, 4)
            here = raw.cast(I32) * k.lookup(3 ** np.arange(5, dtype=I32), digit)
            scaled = here if scaled is None else k.where(index >= first, here, scaled)
        assert scaled is not None
        return (scaled & 255) * 3 >> 8

    def write(self, entry: Entry, count: int, quad: Entry | None = None) -> Iterator[Placed]:
        for first, offset, run in self.RUNS:
            for byte in range(run):
                digits = range(first + byte, count, run)[:5]
                number: Any = sum(entry(at) * 3 ** (4 - n) for n, at in enumerate(digits))
                yield 8 * (offset + byte), 8, number * 69043 + 65300 >> 16  # ceil(256 n / 243)


@dataclass(frozen=True)
class Formula(Field):
    """Entries that a function computes, `width` at a time: `(block, index, lanes) -> entries`."""

    bits: int
    compute: Callable[[Pointer, Value, int], Value]
    width: int = 1

    def read(self, block: Pointer, index: Value, lanes: int = 1) -> Value:
        step = min(lanes, self.width)
        starts: list[Index] = list(range(0, lanes, step))
        return block.k.join([self.compute(block, index + at, step) for at in starts])
