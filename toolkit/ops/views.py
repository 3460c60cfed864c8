"""Transposes, slices and reshapes. They share storage, and carry affine scales along."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends.host import needs_room
from ..dtypes import Affine, Block, DType
from ..errors import BadIndex, BadValue
from ..layout import Shape, check_rows, row_major, strided
from ..tensor import Tensor
from .storage import (
    adopted,
    as_shape,
    block_rows,
    check_blocks,
    codes,
    copied,
    scale_buffers,
    stored,
)

_AT_A_TIME = 1 << 20  # values


def _view(tensor: Tensor, dtype: DType, shape: Shape, strides: Shape, offset: int) -> Tensor:
    place = strided(dtype, shape, strides, offset, tensor.device)
    scales = tensor.buffers[1:] if dtype is tensor.dtype else scale_buffers(dtype, tensor.device)
    return Tensor(dtype, place, (tensor.buffers[0], *scales), tensor.packed)


def transpose(tensor: Tensor, *axes: Any) -> Tensor:
    """A view with the axes in another order; by default, reversed."""
    rank, dtype = tensor.ndim, tensor.dtype
    given = as_shape(axes[0] if len(axes) == 1 else axes) if axes else range(rank)[::-1]
    order = [axis + rank if axis < 0 else axis for axis in given]
    if sorted(order) != list(range(rank)):
        raise BadValue(f"{tuple(given)} is no order of the {rank} axes of shape {tensor.shape}")
    if isinstance(dtype, Affine) and order != sorted(order):
        dtype = dtype.transposed(tuple(order))
        if dtype.group:
            shape, strides, *_ = zip(*(tensor.layout.axes[axis] for axis in order), strict=True)
            return _view(tensor, dtype, shape, strides, tensor.layout.offset)
    place = tensor.layout.with_axes(tensor.layout.axes[axis] for axis in order)
    return Tensor(dtype, place, tensor.buffers, tensor.packed)


def transposed(tensor: Tensor) -> Tensor:
    """A view with the axes reversed."""
    dtype = tensor.dtype
    if isinstance(dtype, Affine):
        if dtype.group:
            return transpose(tensor)
        dtype = dtype.transposed(tuple(range(tensor.ndim))[::-1])
    return Tensor(dtype, tensor.layout.T, tensor.buffers, tensor.packed)


def swap_last(tensor: Tensor) -> Tensor:
    """A view with the last two axes swapped."""
    *batch, rows, columns = range(tensor.ndim)
    return transpose(tensor, (*batch, columns, rows))


def reshape(tensor: Tensor, *shape: Any) -> Tensor:
    """The same values in another shape: a view if they lie in order. One size may be -1."""
    new = as_shape(shape[0] if len(shape) == 1 else shape)
    if new.count(-1) == 1 and (known := -math.prod(new)) > 0:
        new = tuple(tensor.size // known if size == -1 else size for size in new)
    if math.prod(new) != tensor.size or any(size < 0 for size in new):
        raise BadValue(f"cannot reshape {tensor.shape} to {shape[0] if len(shape) == 1 else shape}")
    dtype = tensor.dtype
    if isinstance(dtype, Block):
        if not tensor.layout.is_contiguous:
            check_blocks(tensor)
        check_rows(dtype, new)
    if isinstance(dtype, Affine) and dtype.axis is not None:
        dtype = _reshaped_scales(dtype, tensor.shape, new)
    if not tensor.layout.is_contiguous:
        tensor = copied(tensor, tensor.device)
    return _view(tensor, dtype, new, row_major(new), tensor.layout.offset)


def _reshaped_scales(dtype: Affine, old: Shape, new: Shape) -> Affine:
    assert dtype.axis is not None
    inner = row_major(old)[dtype.axis]
    for axis, (size, stride) in enumerate(zip(new, row_major(new), strict=True)):
        if stride == inner and (
            size % dtype.group == 0 if dtype.group else size == old[dtype.axis]
        ):
            shape = replace(dtype, axis=axis).scale_shape(new)
            return dtype.moved(axis, dtype.group, operator.methodcaller("reshape", shape))
    raise BadValue(
        f"reshaping {old} to {new} would break up the scales of {dtype}; decode it first with "
        ".astype('float32')"
    )


def _expand(key: Any, shape: Shape) -> list[range | int | None]:
    """A range, a position or a new axis for each entry of an index."""
    parts = list(key) if isinstance(key, tuple) else [key]
    dots = [i for i, part in enumerate(parts) if part is Ellipsis]
    missing = len(shape) - sum(part is not None and part is not Ellipsis for part in parts)
    if missing < 0 or len(dots) > 1:
        raise BadIndex(f"too many indices for shape {shape}")
    at = dots[0] if dots else len(parts)
    parts[at : at + 1] = [slice(None)] * missing
    if any(isinstance(part, bool) for part in parts):
        raise BadIndex(f"True and False are no positions; got {key!r}")
    sizes = iter(shape)
    try:
        return [None if part is None else range(next(sizes))[part] for part in parts]
    except (IndexError, TypeError, ValueError) as error:
        raise BadIndex(f"cannot index shape {shape} with {key!r}: {error}") from None


def picks_rows(key: Any) -> bool:
    return isinstance(key, list | np.ndarray | Tensor) and np.ndim(key) > 0


def index(tensor: Tensor, key: Any) -> Tensor:
    """A view by integers and slices; or a copy of the rows that a list or a mask picks."""
    if picks_rows(key):
        return _rows(tensor, np.asarray(key))
    picks = _expand(key, tensor.shape)
    axes, offset, shape, strides = iter(tensor.layout.axes), tensor.layout.offset, [], []
    for pick in picks:
        stride = 0 if pick is None else next(axes).stride
        if isinstance(pick, int):
            offset += pick * stride
        else:
            pick = range(1) if pick is None else pick
            offset += pick.start * stride if pick else 0
            shape.append(len(pick))
            strides.append(stride * pick.step)
    dtype = tensor.dtype
    if isinstance(dtype, Block) and all(shape):
        whole = any(
            s == 1 and n % dtype.block_size == 0 for n, s in zip(shape, strides, strict=True)
        )
        if offset % dtype.block_size or not whole:
            raise BadIndex(
                f"{key!r} cuts through the blocks of {dtype.block_size} values of {dtype}; "
                "index .numpy() for single values"
            )
    if isinstance(dtype, Affine) and dtype.axis is not None:
        dtype = _sliced_scales(dtype, picks)
    return _view(tensor, dtype, tuple(shape), tuple(strides), offset)


def _as_slice(pick: range | int | None) -> slice | int | None:
    if not isinstance(pick, range):
        return pick
    return slice(pick.start, pick.stop if pick.stop >= 0 else None, pick.step) if pick else slice(0)


@needs_room
def _sliced_scales(dtype: Affine, picks: list[range | int | None]) -> Affine:
    assert dtype.axis is not None
    at = [i for i, pick in enumerate(picks) if pick is not None][dtype.axis]
    pick, axis = picks[at], sum(not isinstance(pick, int) for pick in picks[:at])
    assert pick is not None
    if dtype.group is None:
        return dtype.moved(
            None if isinstance(pick, int) else axis, None, lambda table: table[_as_slice(pick)]
        )
    kept, key = [each for each in picks if not isinstance(each, int)], list(map(_as_slice, picks))
    group, positions = 1, None
    if isinstance(pick, int):
        key[at] = pick // dtype.group
    elif pick.step == 1 and pick.start % dtype.group == len(pick) % dtype.group == 0:
        group = dtype.group
        key[at] = slice(pick.start // group, (pick.start + len(pick)) // group)
    else:  # the slice cuts through groups, so smaller ones repeat their scales
        group = math.gcd(dtype.group, pick.start, len(pick)) if pick.step == 1 else 1
        key[at] = slice(None)
        positions = np.arange(pick.start, pick.stop, pick.step * group) // dtype.group

    def part(table: np.ndarray) -> np.ndarray:
        return table[*key] if positions is None else table[*key].take(positions, axis)

    return (
        dtype.moved(min(axis, len(kept) - 1), group, part)
        if kept
        else dtype.moved(None, None, part)
    )


@needs_room
def _rows(tensor: Tensor, key: np.ndarray) -> Tensor:
    dtype, place, step = tensor.dtype, tensor.layout, tensor.dtype.block_size
    if key.ndim != 1 or tensor.ndim < 1 + isinstance(dtype, Block):
        raise BadIndex(f"a list picks whole rows; shape {tensor.shape} has none for {key.shape}")
    whole = place.size > 0 and place.offset % step == place.size // len(tensor) % step == 0
    if isinstance(dtype, Block):
        rows = block_rows(tensor)
    elif whole and place.is_contiguous:  # no need to unpack the other rows
        rows = stored(tensor).reshape(len(tensor), -1)
    else:
        rows = codes(tensor)
    key = key if key.size else key.astype(np.intp)
    try:
        picked = rows[key]
    except IndexError as error:
        raise BadIndex(f"cannot pick those rows of shape {tensor.shape}: {error}") from None
    if isinstance(dtype, Affine) and dtype.axis is not None:
        if dtype.axis % tensor.ndim == 0:
            at = np.arange(len(tensor))[key] // (dtype.group or 1)
            dtype = dtype.moved(dtype.axis, dtype.group and 1, lambda table: table[at])
        elif dtype.group:
            dtype = dtype.moved(dtype.axis, dtype.group, lambda table: table[key])
    return adopted(picked, dtype, (len(picked), *tensor.shape[1:]), tensor.device)


def find(tensor: Tensor, test: Callable[[np.ndarray], Any]) -> tuple[Any, list[int]] | None:
    """The first value that passes a test, and its index. It decodes a few MB at a time."""
    if tensor.layout.has_transposed_blocks:
        tensor = tensor.astype("float32")
    if tensor.size <= _AT_A_TIME:
        values = tensor.astype(tensor.dtype.compute).numpy()
        at = np.argwhere(test(values))
        return (values[tuple(at[0])], at[0].tolist()) if len(at) else None
    rows = _AT_A_TIME * len(tensor) // tensor.size
    for start in range(0, len(tensor), rows or 1):
        if found := find(tensor[start : start + rows] if rows else tensor[start], test):
            first, *rest = found[1] if rows else [0, *found[1]]
            return found[0], [start + first, *rest]
    return None
