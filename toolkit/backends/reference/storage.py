"""Tensors on the host, as numpy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...dtypes import Affine, Block, Scalar
from ...kernel import F32, I32, I64, U8, Type
from ...kernel.eager import EagerBuilder
from ...layout import Layout
from ...sizes import ceil_div, slices
from ..access import storage
from ..host import needs_room

_CHUNK = 1 << 16  # keeps the temporaries in cache


def view(layout: Layout, data: np.ndarray, type: Type) -> np.ndarray:
    """The elements in place, where each takes whole bytes."""
    if layout.size == 0:
        return np.empty(layout.shape, type)
    strides = [axis.stride * type.itemsize for axis in layout.axes]
    raw = data.reshape(-1).view(U8)
    return np.ndarray(layout.shape, type, raw, layout.offset * type.itemsize, strides)


@needs_room
@np.errstate(all="ignore")
def _decoded(layout: Layout, data: np.ndarray, format: Block, type: Type) -> np.ndarray:
    """The format's own decoder runs on a column of blocks and a row of indices."""
    if layout.size == 0:
        return np.empty(layout.shape, type)
    size, axes = layout.dtype.block_size, layout.axes
    along = next(i for i, axis in enumerate(axes) if axis.stride == 1 and axis.size % size == 0)
    steps = [np.arange(a.size) * a.stride for i, a in enumerate(axes) if i != along]
    firsts = np.asarray(sum(np.ix_(*steps, np.arange(0, axes[along].size, size)), layout.offset))
    starts = firsts.reshape(-1, 1) // size * layout.dtype.block_bytes
    k, result = EagerBuilder(range(size), {"data": data}), np.empty((len(starts), size), type)
    for rows in slices(len(starts), _CHUNK // size):
        result[rows] = format.load(k.buffer("data", U8) + k.literal(starts[rows]), k.item).ref
    return np.moveaxis(result.reshape(*firsts.shape[:-1], -1), -1, along)


def codes(layout: Layout, data: np.ndarray) -> np.ndarray:
    """An integer for each element."""
    dtype = layout.dtype
    if isinstance(dtype, Block):
        return _decoded(layout, data, dtype.unscaled, dtype.code_type)
    scalar = storage(dtype)
    if scalar.is_packed:
        start, stop, offset = layout.reach
        data = unpack(scalar, data.reshape(-1).view(U8)[start:stop])
        layout = replace(layout, offset=offset)
    return view(layout, data, scalar.code)


def per_element(layout: Layout, table: np.ndarray, type: Type) -> np.ndarray:
    """An affine tensor's scales or zero points, in a shape that broadcasts against it."""
    shape = [ceil_div(a.size, a.group) if a.scale_stride else 1 for a in layout.axes]
    strides = [a.scale_stride * type.itemsize for a in layout.axes]
    found = np.lib.stride_tricks.as_strided(table.reshape(-1).view(type), shape, strides)
    for i, axis in enumerate(layout.axes):
        if axis.group > 1 and axis.scale_stride:
            found = found.repeat(axis.group, i)[(slice(None),) * i + (slice(axis.size),)]
    return found


def values(layout: Layout, buffers: Sequence[np.ndarray]) -> np.ndarray:
    """The decoded elements, in the dtype's numpy type."""
    dtype = layout.dtype
    if isinstance(dtype, Block):
        return _decoded(layout, buffers[0], dtype, F32)
    stored = codes(layout, buffers[0])
    if isinstance(dtype, Affine):
        exact = I64 if stored.itemsize == 4 else F32
        steps = np.subtract(stored, per_element(layout, buffers[2], I32), dtype=exact)
        return np.asarray(steps.astype(F32, copy=False) * per_element(layout, buffers[1], F32))
    return stored.view(dtype.numpy)


@needs_room
def pack(scalar: Scalar, codes: np.ndarray) -> np.ndarray:
    """The bytes that hold codes in row-major order."""
    flat = np.ascontiguousarray(codes, scalar.code).reshape(-1).view(U8)
    if not scalar.is_packed:
        return flat
    packed = np.empty((ceil_div(flat.size, scalar.block_size), scalar.block_bytes), U8)
    for at in range(0, len(packed), _CHUNK):
        words = _words(flat, at, scalar.block_size, scalar.block_size)
        joined = sum(
            (words >> 8 * i & 2**scalar.bits - 1) << scalar.bits * i
            for i in range(scalar.block_size)
        )
        for byte in range(scalar.block_bytes):
            packed[at : at + _CHUNK, byte] = joined >> 8 * byte
    return packed.reshape(-1)[: scalar.row_size(flat.size)]


@needs_room
def unpack(scalar: Scalar, packed: np.ndarray) -> np.ndarray:
    """The codes in the bytes of a packed type, up to a whole block."""
    result = np.empty(ceil_div(packed.size, scalar.block_bytes), f"<u{scalar.block_size}")
    for at in range(0, len(result), _CHUNK):
        words = _words(packed, at, scalar.block_bytes, scalar.block_size)
        result[at : at + _CHUNK] = sum(
            (words >> scalar.bits * i & 2**scalar.bits - 1) << 8 * i
            for i in range(scalar.block_size)
        )
    codes = result.view(scalar.code)
    if scalar.kind == "i":
        codes ^= 8
        codes -= 8
    return codes


def _words(data: np.ndarray, first: int, size: int, width: int) -> np.ndarray:
    """A chunk of the runs of `size` bytes, each as an integer of `width` bytes."""
    part = data[first * size : (first + _CHUNK) * size]
    if part.size % size:
        part = np.append(part, np.zeros(-part.size % size, U8))
    if size in (1, width):
        return part.view(f"<u{size}").astype(f"<u{width}", copy=False)
    words = part[::size].astype(f"<u{width}")
    for byte in range(1, size):
        words |= part[byte::size].astype(words.dtype) << 8 * byte
    return words
