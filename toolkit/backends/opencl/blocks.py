"""Block weights for a few rows, where decoding is nearly all of the work.

The reshaped weight has the same word of neighbouring rows side by side. A work-item takes a whole
block of each of its rows into registers, where every field lies at a place that is known now.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from ...dtypes import Block
from ...dtypes.levels import Floats, Uniform
from ...dtypes.scalar import FLOAT16
from ...kernel import F32, I32, U8, Pointer, Value
from .matrices import Reshaped


class _Blocks:
    """A block in each lane."""

    def __init__(self, dtype: Block, words: list[Value], one: Value) -> None:
        self.k, self.dtype, self.words, self.one = one.k, dtype, words, one
        levels = dtype.code.levels
        small_scale = dtype.scale is not None and dtype.scale.levels == Floats(FLOAT16)
        # Set in a float's mantissa, a code reads as `2**bits + code`, with no conversion.
        self.linear = levels if isinstance(levels, Uniform) and small_scale else None
        self.bits = dtype.code.field.bits
        self.sign = 2 ** (self.bits - 1) if self.linear and self.linear.signed else 0
        self.line = functools.cache(self._line)

    @functools.cached_property
    def _apart(self) -> list[Pointer]:
        blocks = [self.k.array(self.words[0].type, len(self.words)) for _ in range(self.lanes)]
        for j, word in enumerate(self.words):
            for lane, block in enumerate(blocks):
                block[j] = word[lane]
        return blocks

    @property
    def lanes(self) -> int:
        return self.words[0].lanes

    def _codes(self, part: str, entry: int) -> Value:
        field, size = getattr(self.dtype, part).field, 8 * self.words[0].type.itemsize
        try:
            pieces = list(field.pieces(entry))
        except NotImplementedError:  # a formula computes them
            index = self.k.to_index(entry)
            return self.k.join([field.read(block.view(U8), index) for block in self._apart])
        moved = (
            (self.words[at // size].cast(I32) >> at % size & 2**width - 1) << low
            for low, width, at in pieces
        )
        return functools.reduce(operator.or_, moved)

    def _line(self, group: int) -> tuple[Value, Value | None]:
        """The slope and the offset that turn a group's levels into values."""
        scale, offset = self.dtype.scales(lambda part: self._codes(part, group * ("group" in part)))
        if self.linear is None:
            return scale, offset
        scale *= self.linear.step
        lowered = scale * -(2**self.bits + self.sign + self.linear.bias)
        return scale, lowered if offset is None else lowered + offset

    def values(self, j: int) -> Value:
        code, (slope, offset) = self._codes("code", j), self.line(j // self.dtype.group)
        if self.linear is None:
            level = self.dtype.code.levels.decode(code)
        else:
            shift = 23 - self.bits
            fixed = self.one * (127 + self.bits << 23 | self.sign << shift)
            level = (code << shift ^ fixed).view(F32)
        return level * slope if offset is None else self.k.mad(level, slope, offset)


def decoder(
    words: Reshaped, dtype: Block, row: Value, step: Value, rows: int
) -> Callable[[int, int], Value]:
    """A function that decodes term `j` of a block, for a vector of rows from row `i`."""
    k, (held, _, width, *_) = words.k, words.reading
    length, last = dtype.block_bytes // held.word.itemsize, (words.rows - 1) // rows * rows
    read = words.patch(k.min(row, last), step * length, masked=False)
    one = k.min(words.rows, 1).cast(I32)  # a GPU's instruction takes one constant; this hides one
    blocks = {
        i: _Blocks(dtype, [read(i, j) for j in range(length)], one) for i in range(0, rows, width)
    }
    return lambda i, j: blocks[i].values(j)
