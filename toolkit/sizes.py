"""Arithmetic on sizes that are known in Python: rounding them, and cutting them into pieces."""

from __future__ import annotations


def ceil_div(size: int, step: int) -> int:
    """How many steps cover a size."""
    return -(-size // step)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def floor_power_of_two(size: int) -> int:
    """The largest that is at most `size`, which is positive."""
    return 1 << size.bit_length() - 1


def cut(size: int, step: int) -> list[range]:
    """`range(size)` in pieces of `step`. The last may be shorter."""
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def slices(size: int, step: int) -> list[slice]:
    """The same pieces, for indexing."""
    return [slice(piece.start, piece.stop) for piece in cut(size, step)]
