"""Tensors on the host, as numpy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...dtypes import Affine, Block, Scalar
from ...kernel import F32, I32, I64, U8, Pointer, Type, Value
from ...kernel.eager import EagerBuilder
from ...layout import Layout
from ..access import storage
from ..host import needs_room

_CHUNK = 1 << 15  # keeps the temporaries in cache


def view(layout: Layout, data: np.ndarray, type: Type) -> np.ndarray:
    """The elements in place, where each takes whole bytes."""
    if layout.size == 0:
        return np.empty(layout.shape, type)
    strides = [axis.stride * type.itemsize for axis in layout.axes]
    raw = data.reshape(-1).view(U8)
    return np.ndarray(layout.shape, type, raw, layout.offset * type.itemsize, strides)


@needs_room
def _each(
    layout: Layout, data: np.ndarray, type: Type, read: Callable[[Pointer, Value], Value]
) -> np.ndarray:
    result = np.empty(layout.size, type)
    for start in range(0, layout.size, _CHUNK):
        k = EagerBuilder(range(start, min(start + _CHUNK, layout.size)), {"data": data})
        index, rest = k.to_index(layout.offset), k.item
        for axis in reversed(layout.axes):
            index, rest = index + rest % axis.size * axis.stride, rest // axis.size
        result[start : start + _CHUNK] = read(k.buffer("data", U8), index).ref
    return result.reshape(layout.shape)


def codes(layout: Layout, data: np.ndarray) -> np.ndarray:
    """An integer for each element."""
    dtype = layout.dtype
    if isinstance(dtype, Block):
        unsigned = _each(layout, data, U8, lambda *at: dtype.read("code", *at))
        return unsigned.view("i1") if getattr(dtype.code.levels, "signed", False) else unsigned
    scalar = storage(dtype)
    if scalar.is_packed:
        return _each(layout, data, scalar.code, scalar.load)
    return view(layout, data, scalar.code)


def per_element(layout: Layout, table: np.ndarray, type: Type) -> np.ndarray:
    """An affine tensor's scales or zero points, in a shape that broadcasts against it."""
    axes = layout.axes
    steps = [np.arange(a.size if a.scale_stride else 1) // a.group * a.scale_stride for a in axes]
    return table.reshape(-1).view(type)[sum(np.ix_(*steps))]


def values(layout: Layout, buffers: Sequence[np.ndarray]) -> np.ndarray:
    """The decoded elements, in the dtype's numpy type."""
    dtype = layout.dtype
    if isinstance(dtype, Block):
        return _each(layout, buffers[0], F32, dtype.load)
    stored = codes(layout, buffers[0])
    if isinstance(dtype, Affine):
        steps = stored.astype(I64) - per_element(layout, buffers[2], I32)
        return np.asarray(steps.astype(F32) * per_element(layout, buffers[1], F32))
    return stored.view(dtype.numpy)


@needs_room
def pack(scalar: Scalar, codes: np.ndarray) -> np.ndarray:
    """The bytes that hold codes in row-major order."""
    flat = np.ascontiguousarray(codes, scalar.code).reshape(-1).view(U8)
    if not scalar.is_packed:
        return flat
    packed = np.empty(scalar.row_size(flat.size), U8)
    for start in range(0, flat.size, _CHUNK):
        bits = np.unpackbits(flat[start : start + _CHUNK, None], 1, scalar.bits, "little")
        chunk = np.packbits(bits, bitorder="little")
        packed[scalar.row_size(start) :][: chunk.size] = chunk
    return packed
