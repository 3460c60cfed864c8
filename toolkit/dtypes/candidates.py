"""Which scales and offsets the search tries for a format, at each depth.

Depth 0 tries nothing, 1 is effort 1, 2 is effort 1 with weights (whose errors have more local
minima), and 3 is effort 2. The counts come from the knee of error against time on real weights.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from ..kernel import F32, I32
from .block import Block, Number


def own(format: Block, kind: str) -> Number | None:
    """The "scale" or "offset" that each group has to itself."""
    return getattr(format, f"group_{kind}") or getattr(format, kind)


def far_end(number: Number) -> float:
    """The level of the largest magnitude."""
    return float(max(number.ladder[::-1], key=abs))


def may_mirror(format: Block) -> bool:
    """Whether a negative scale is storable, and gives other levels."""
    ladder, scale = format.code.ladder, own(format, "scale")
    assert scale is not None
    return not format.offset and scale.ladder[0] < 0 and not np.array_equal(ladder, -ladder[::-1])


def is_coarse(format: Block) -> bool:
    """Whether so few scales are storable that `neighbours` can try all the likely ones."""
    scale = own(format, "scale")
    return scale is not None and scale.field.bits <= 8 and not (format.scale and format.group_scale)


def candidates(format: Block, depth: int) -> np.ndarray:
    """Rows of (stretch, shift): values that span the levels get `stretch * level + shift`."""
    ladder = format.code.ladder.astype(float)
    if depth == 0 or is_coarse(format):
        return np.empty((0, 2), F32)
    # How far the end values move, in rungs. Fine levels gain most from a lucky alignment; coarse
    # ones, from clipping a long tail.
    inwards = min(len(ladder) / 12, 12)
    outwards = 0.25 * math.log2(format.group) * min(1, (8 / len(ladder)) ** 0.2)
    if format.offset:
        moves = np.linspace(-inwards / 2, outwards / 2, (0, 4, 4, 9)[depth])
        moves = moves[1::2] if depth == 1 and len(ladder) <= 4 else moves
        low = ladder[0] - (ladder[1] - ladder[0]) * moves[:, None]
        high = ladder[-1] + (ladder[-1] - ladder[-2]) * moves
        stretch = (high - low) / (ladder[-1] - ladder[0])
        pairs = np.stack([stretch, low - stretch * ladder[0]], -1).reshape(-1, 2)
        return np.array([(1, 0), *pairs], F32)
    if depth == 1:
        count = min(4 + len(ladder) // 16, 10)
        mirrored = np.array([0.3 if len(ladder) <= 8 else 0])
        both = [np.linspace(-0.6 * inwards, 0.55 * outwards, count), mirrored]
    else:
        both = [np.linspace(-inwards, outwards, n) for n in ((10, 4), (40, 20))[depth - 2]]
    far = far_end(format.code)
    ends = sorted([ladder[:2], ladder[:-3:-1]], key=lambda end: end[0] != far)
    stretches = [
        (end + (end - inner) * move) / far
        for (end, inner), moves in zip(ends[: 1 + may_mirror(format)], both, strict=False)
        for move in moves
    ]
    # The nearest to the spanning scale becomes it, so that values already on a grid stay exact.
    stretches[int(np.argmin(abs(np.array(stretches) - 1)))] = 1
    return np.array([(stretch, 0) for stretch in stretches], F32)


def neighbours(format: Block, depth: int) -> np.ndarray:
    """Rows of moves, in rungs, from the ideal scale and offset to storable ones."""
    scale, effort = own(format, "scale"), (0, 1, 1, 2)[depth]
    assert scale is not None
    if depth == 1 and format.scale and format.group_scale:  # integers: the floor and the ceiling
        halves = [-0.5, 0.5]
        return np.array(list(itertools.product(halves, halves if format.offset else [0])), F32)
    reach = effort if scale.field.bits <= 8 else effort // 2
    moves = sorted(range(-reach, reach + 1), key=abs)
    if effort and is_coarse(format):
        per_octave = int(((scale.ladder >= 1) & (scale.ladder < 2)).sum())
        moves = sorted(range(-2 - per_octave // 4, per_octave), key=abs)
    offsets = sorted(range(-reach, reach + 1), key=abs) if format.offset else [0]
    return np.array(list(itertools.product(moves, offsets)), I32)
