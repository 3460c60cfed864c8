"""Short tables live in registers, where an x86 permute does the work of a gather."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from ..sizes import floor_power_of_two
from .value import I32, U8, Value


def fits(values: np.ndarray, index: Value, width: int) -> bool:
    return values.itemsize == 4 and len(values) <= 4 * width and index.lanes >= width


def _are_bytes(values: np.ndarray) -> bool:
    """Whether all are small integers within a span of 256, and none is -0.0."""
    if not (abs(values) < 256).all() or np.ptp(values) > 255:
        return False
    return values.astype(I32).astype(values.dtype).tobytes() == values.tobytes()


def lookup(values: np.ndarray, index: Value, width: int) -> Value:
    """`values[index]`, by the builder's `intrinsic`, in registers of `width` lanes."""
    k = cast(Any, index.k)
    if index.lanes > width:
        starts = range(0, index.lanes, width)
        return k.join([lookup(values, index[at : at + width], width) for at in starts])
    index = index.cast(I32)
    if width < len(values) <= 16 and _are_bytes(values):  # one byte shuffle beats two permutes
        least = int(values.min())
        entries = np.resize(np.resize(values - least, 16), 32).astype(U8)
        table, picks = k.constant(entries, U8), (index & 15).view(U8)
        found = k.intrinsic("x86.avx2.pshuf.b", table, table, picks).view(I32)
        return (found + (least - int(entries[0]) * 0x01010100)).cast(values.dtype)
    if len(values) > width:
        half = floor_power_of_two(len(values) - 1)
        low, high = (lookup(part, index, width) for part in (values[:half], values[half:]))
        return k.where((index & half).eq(0), low, high)
    table = k.constant(np.resize(values.view(I32), width), I32)
    name = "x86.avx512.permvar.si.512" if width == 16 else "x86.avx2.permd"
    return k.intrinsic(name, table, table, index).view(values.dtype)
