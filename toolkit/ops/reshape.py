"""Arm Compute Library's reshaped layouts for the two sides of a product."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from .. import backends
from ..backends.blocking import Blocking
from ..backends.host import needs_room
from ..dtypes import Affine
from ..errors import BadType, BadValue
from ..layout import contiguous
from ..sizes import ceil_div
from ..tensor import Tensor
from .storage import borrow, codes, from_array
from .views import swap_last

_MOST_PADDING = 1 << 30  # elements


def _size(name: str, value: Any) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        raise BadType(f"{name} is an integer; got {value!r}") from None
    if size < 1:
        raise BadValue(f"{name} is at least 1; got {size}")
    return size


def _flag(name: str, value: Any) -> bool:
    if np.ndim(value) or value not in (0, 1):
        raise BadValue(f"{name} is True or False; got {value!r}")
    return bool(value)


def _matrices(x: Any) -> Tensor:
    x = borrow(x)
    if x.ndim < 2:
        raise BadValue(f"reshaping takes a matrix, or batches of them; got shape {x.shape}")
    if x.dtype.block_size > 1:
        raise BadType(f"reshaping moves elements of whole bytes, which {x.dtype} does not have")
    if isinstance(x.dtype, Affine) and x.dtype.axis is not None:
        raise BadType("reshaping mixes rows, so their scales cannot differ; reshape `.codes()`")
    return x


@needs_room
def _on_host(side: np.ndarray, blocking: Blocking) -> np.ndarray:
    """Pad to whole lines, name each index with an axis, and put the axes in their new order."""
    *batch, rows, depth = side.shape
    lines, steps = blocking.shape(rows, depth)[0], ceil_div(depth, blocking.depth)
    sizes = {"l": lines, "g": blocking.together, "i": blocking.rows, "s": steps}
    padded, shape = side, (*batch, lines * sizes["g"] * sizes["i"], steps * blocking.depth)
    if shape != side.shape:
        padded = np.zeros_like(side, shape=shape)
        padded[..., :rows, :depth] = side
    slow, fast = "ij" if blocking.along_k else "ji"
    order = f"{slow}g{fast}" if blocking.interleave else f"g{slow}{fast}"
    blocks = padded.reshape(*batch, *sizes.values(), blocking.depth)
    return np.einsum(f"...lgisj->...ls{order}", blocks)


def _reshaped(side: Tensor, blocking: Blocking) -> Tensor:
    """`side` has the shape `[..., rows, K]`."""
    shape = (*side.shape[:-2], *blocking.shape(*side.shape[-2:]))
    place = contiguous(side.dtype, shape, side.device)
    if place.size - side.size > _MOST_PADDING:
        raise BadValue(f"blocks this large would pad {side.shape} to {shape}")
    if side.device in backends.HOST:
        return from_array(side.dtype, place, _on_host(codes(side), blocking))
    data = backends.module(side.device, "reshape").reshape(side.layout, side.buffers[0], blocking)
    return Tensor(side.dtype, place, (data, *side.buffers[1:]), {})


def reshape_lhs(
    a: Any, m0: int, k0: int, v0: int = 1, *, interleave: bool = False, transpose: bool = False
) -> Tensor:
    """`[..., M, K]` in blocks of `m0` x `k0`; each row of the result holds `v0` rows of blocks.

    `interleave` alternates the lines of those blocks, and `transpose` stores a block by columns.
    Unused slots hold zero bits.
    """
    sizes = _size("m0", m0), _size("k0", k0), _size("v0", v0)
    flags = _flag("interleave", interleave), not _flag("transpose", transpose)
    return _reshaped(_matrices(a), Blocking(*sizes, *flags))


def reshape_rhs(
    b: Any, n0: int, k0: int, h0: int = 1, *, interleave: bool = False, transpose: bool = False
) -> Tensor:
    """`[..., K, N]` in blocks of `k0` x `n0`, `h0` columns of them a row; else as `reshape_lhs`."""
    sizes, b = (_size("n0", n0), _size("k0", k0), _size("h0", h0)), _matrices(b)
    flags = _flag("interleave", interleave), _flag("transpose", transpose)
    return _reshaped(swap_last(b), Blocking(*sizes, *flags))
