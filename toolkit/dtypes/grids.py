"""ggml's iq1, iq2 and iq3 formats, where an index picks 4 or 8 values at once from a grid.

They decode only. A value's code is the rank of its magnitude, with its sign in the bit above.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..kernel import I32, U16, Pointer, Value
from .block import Block, Number
from .fields import Bits, Field, Formula
from .formats import half
from .levels import Codebook, Floats, Uniform
from .scalar import FLOAT16

Reader = Callable[[Pointer, Value], Value]


@functools.cache
def _grid(name: str) -> np.ndarray:
    """The grid that the `gguf` package ships, as one word an entry and four bits a rank."""
    from gguf import quants

    kind = getattr(quants, name.upper())
    kind.init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid[0, 0])
    return (ranks << 4 * np.arange(ranks.shape[1])).sum(axis=1).astype(I32)


@dataclass(frozen=True)
class _Grid(Field):
    """`entry` reads the index for each `width` values; `signs` reads a byte for each eight."""

    name: str
    bits: int
    width: int
    entry: Reader
    signs: Reader

    def _run(self, block: Pointer, index: Value, lanes: int) -> Value:
        k, place = block.k, index.cast(I32) % 8 + np.arange(lanes)
        ranks = k.lookup(_grid(self.name), self.entry(block, index // self.width))
        sign = self.signs(block, index // 8) >> place & 1
        return ranks >> place % self.width * 4 & 7 | sign << self.bits - 1

    def read(self, block: Pointer, index: Value, lanes: int = 1) -> Value:
        return Formula(self.bits, self._run, self.width).read(block, index, lanes)


def _word(block: Pointer, index: Value) -> Value:
    return block.view(U16)[index].cast(I32)


def _with_parity(seven: Value) -> Value:
    return seven.k.lookup(np.array([n | n.bit_count() % 2 << 7 for n in range(128)], I32), seven)


def _shared_word(first: int, stride: int) -> tuple[Reader, Field]:
    """The signs and the scale of formats that keep both in 32 bits a group."""

    def word(block: Pointer, group: Value) -> Value:
        return _word(block, group * stride + first) | _word(block, group * stride + first + 1) << 16

    def signs(block: Pointer, eight: Value) -> Value:
        return _with_parity(word(block, eight // 4) >> (eight % 4 * 7).cast(I32) & 127)

    return signs, Formula(4, lambda block, group, _: word(block, group) >> 28 & 15)


def _extended(offset: int, high: Reader) -> Reader:
    return lambda block, i: block[i + offset].cast(I32) | high(block, i) << 8


def _format(
    grid: _Grid, size: int, ggml_type: int, magnitudes: tuple[int, ...],
    scales: Field, step: float, group: int,
) -> Block:  # fmt: skip
    padded = np.pad(magnitudes, (0, 2 ** (grid.bits - 1) - len(magnitudes)), "edge").tolist()
    code = Number(grid, Codebook((*padded, *(-level for level in padded))))
    odd = Number(scales, Uniform(-0.5, step))
    return Block(grid.name, 256, size, code, half(0), None, odd, None, group, ggml_type)


def _iq1(
    entry: Reader, lowered: Reader, name: str, size: int, ggml_type: int,
    scale: Number, scales: Field, group: int,
) -> Block:  # fmt: skip
    """Its levels are -1, 0 and 1, raised or lowered by an eighth; here all are times eight."""
    grid = _Grid("iq1_s", 3, 8, entry, lambda block, eight: lowered(block, eight) * 255)
    code = Number(grid, Codebook((-7, 1, 9, 9, -9, -1, 7, 7)))
    odd = Number(scales, Uniform(-0.5, 0.25))
    return Block(name, 256, size, code, scale, None, odd, None, group, ggml_type)


def _iq1_m_scale(block: Pointer, index: Value, lanes: int) -> Value:
    nibbles = [block[49 + 2 * i].cast(I32) >> 4 << 4 * i for i in range(4)]
    return nibbles[0] | nibbles[1] | nibbles[2] | nibbles[3]


def _triple(first: int) -> Reader:
    return lambda block, i: _word(block, i // 4 + first) >> (i % 4 * 3).cast(I32) & 7


_IQ2 = (8, 25, 43)
_iq2_signs, _iq2_scales = _shared_word(3, 4)
_iq3_signs, _iq3_scales = _shared_word(33, 2)
GRID_FORMATS = (
    _iq1(
        _extended(2, _triple(17)), lambda block, i: _word(block, i // 4 + 17) >> 15,
        "iq1_s", 50, 19, half(0),
        Formula(3, lambda block, g, _: _word(block, g + 17) >> 12 & 7), 32,
    ),
    _iq1(
        _extended(0, lambda block, i: Bits(32, 4).read(block, i) & 7),
        lambda block, i: Bits(32, 4).read(block, i) >> 3,
        "iq1_m", 56, 29, Number(Formula(16, _iq1_m_scale), Floats(FLOAT16)),
        Formula(3, lambda block, g, _: _triple(24)(block, g)), 16,
    ),
    _format(
        _Grid("iq2_xxs", 3, 8, lambda at, i: at[i // 4 * 8 + i % 4 + 2].cast(I32), _iq2_signs),
        66, 16, _IQ2, _iq2_scales, 0.25, 32,
    ),
    _format(
        _Grid(
            "iq2_xs", 3, 8, lambda block, i: _word(block, i + 1) & 511,
            lambda block, i: _with_parity(_word(block, i + 1) >> 9),
        ),
        74, 17, _IQ2, Bits(66, 4), 0.25, 16,
    ),
    _format(
        _Grid("iq2_s", 3, 8, _extended(2, Bits(66, 2).read), Bits(34, 8).read),
        82, 22, _IQ2, Bits(74, 4), 0.25, 16,
    ),
    _format(
        _Grid("iq3_xxs", 4, 4, Bits(2, 8).read, _iq3_signs),
        98, 18, (4, 12, 20, 28, 36, 44, 52, 62), _iq3_scales, 0.5, 32,
    ),
    _format(
        _Grid("iq3_s", 4, 4, _extended(2, Bits(66, 1).read), Bits(74, 8).read),
        110, 21, (1, 3, 5, 7, 9, 11, 13, 15), Bits(106, 4), 2, 32,
    ),
)  # fmt: skip
