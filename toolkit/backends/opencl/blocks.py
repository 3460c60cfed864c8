"""Block weights for a few rows on a GPU, where decoding is nearly all of the work."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ...dtypes import Block
from ...dtypes.levels import Floats, Uniform
from ...dtypes.scalar import FLOAT16, FLOAT32
from ...kernel import F32, I32, Pointer, Value
from .matrices import Reading, Reshaped

DECODED = Reading(FLOAT32, True, 1)


def _values(dtype: Block, block: Pointer, one: Value) -> Callable[[int], Value]:
    """A function that decodes one value of a block."""
    k, levels, bits = block.k, dtype.code.levels, dtype.code.field.bits
    small_scale = dtype.scale is not None and dtype.scale.levels == Floats(FLOAT16)
    # Set in a float's mantissa, a code reads as `2**bits + code`, with no conversion.
    linear = levels if isinstance(levels, Uniform) and small_scale else None
    sign = 2 ** (bits - 1) if linear and linear.signed else 0

    @functools.cache
    def line(group: int) -> tuple[Value, Value | None]:
        scale, offset = dtype.scales(lambda part: dtype.read(part, block, group * dtype.group))
        if linear is None:
            return scale, offset
        scale *= linear.step
        lowered = scale * -(2**bits + sign + linear.bias)
        return scale, lowered if offset is None else lowered + offset

    def value(j: int) -> Value:
        code, (slope, offset) = dtype.read("code", block, j), line(j // dtype.group)
        if linear is None:
            level = levels.decode(code)
        else:
            level = ((code ^ sign) << 23 - bits | one * (127 + bits << 23)).view(F32)
        return level * slope if offset is None else k.fma(level, slope, offset)

    return value


def decoder(
    words: Reshaped, dtype: Block, row: Value, step: Value, rows: int
) -> Callable[[int, int], Value]:
    """Take a block of each row into registers, where its fields lie at known places."""
    k, (held, _, width, *_) = words.k, words.reading
    length, last = dtype.block_bytes // held.word.itemsize, (words.rows - 1) // rows * rows
    read = functools.cache(words.patch(k.min(row, last), step * length, masked=False))
    blocks = [k.array(held.word, length) for _ in range(rows)]
    for j in range(length):
        for i, block in enumerate(blocks):
            block[j] = read(i - i % width, j)[i % width]
    one = k.min(words.rows, 1).cast(I32)  # an instruction takes one constant; this hides a second
    values = [_values(dtype, block, one) for block in blocks]
    return lambda i, j: values[i](j)
