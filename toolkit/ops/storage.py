"""Tensors from arrays and bytes, and back; and moves between devices."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import backends
from ..backends import HOST
from ..backends.access import storage
from ..backends.conversion import Cast
from ..backends.formula import IDENTITY
from ..backends.host import needs_room
from ..backends.reference import storage as host
from ..dtypes import Affine, Block, DType
from ..dtypes import dtype as as_dtype
from ..errors import BadType, BadValue, DeviceError
from ..kernel import U8
from ..layout import Layout, Shape, contiguous, layout, strided
from ..tensor import Tensor
from .calls import prepare, shared_device

_WORTH_A_KERNEL = 1 << 16  # values; numpy transposes and unpacks slowly
_WORTH_THREADS = 1 << 20  # bytes; numpy copies on one


def as_shape(shape: Any) -> Shape:
    try:
        return tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise BadType(f"a shape is a sequence of integers; got {shape!r}") from None


def scale_buffers(dtype: DType, device: str) -> tuple[Any, ...]:
    if not isinstance(dtype, Affine):
        return ()
    arrays = dtype.scale, dtype.zero_point
    if device in HOST:
        return arrays
    if device not in dtype.memo:
        upload = backends.module(device, "memory").upload
        dtype.memo[device] = tuple(upload(device, array) for array in arrays)
    return dtype.memo[device]


def with_storage(dtype: DType, place: Layout, data: Any, owned: bool = True) -> Tensor:
    """A tensor over a device's buffer. Unless that is `owned`, others may change it."""
    return Tensor(dtype, place, (data, *scale_buffers(dtype, place.device)), {} if owned else None)


def check_nbytes(raw: np.ndarray, dtype: DType, place: Layout) -> None:
    if raw.size != place.nbytes:
        takes = f"shape {place.shape} in {dtype} takes {place.nbytes:,} bytes"
        raise BadValue(f"{takes}; got {raw.size:,}")


def empty(dtype: DType, place: Layout) -> Tensor:
    """Uninitialised storage for a contiguous layout."""
    data = backends.module(place.device, "memory").allocate(place.device, place.nbytes)
    return with_storage(dtype, place, data)


def _converted(place: Layout, data: np.ndarray, scalar: DType) -> np.ndarray:
    """Row-major bytes, with narrow codes unpacked. No tool records it: it only moves storage."""
    cast = Cast(saturate=isinstance(place.dtype, Block))  # which spares the check
    call = prepare(IDENTITY, (place,), contiguous(scalar, place.shape, "cpu"), cast)
    result = call.allocate()
    call.plan.run((data, result))
    return result


def from_array(dtype: DType, place: Layout, array: np.ndarray) -> Tensor:
    """A tensor whose storage is a row-major copy of an array's bytes."""
    device = place.device
    if array.flags.c_contiguous:
        by_kernel = array.nbytes >= _WORTH_THREADS and device == "cpu"
    else:
        by_kernel = array.size >= _WORTH_A_KERNEL and device != "reference"
    if by_kernel:
        source = borrow(array.view(f"u{array.itemsize}"))
        array = _converted(source.layout, source.buffers[0], source.dtype)
    if not (by_kernel and device == "cpu"):
        array = backends.module(device, "memory").upload(device, array)
    return with_storage(dtype, place, array)


_copy_as = needs_room(np.ndarray.astype)


def _numbers(value: Any) -> np.ndarray:
    """An array that kernels can read: in place if it is aligned and in native byte order."""
    if isinstance(value, np.ma.MaskedArray):
        raise BadType("a masked array has entries without values; pass its `.filled(...)`")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise BadValue(f"cannot make a tensor of that {type(value).__name__}: {error}") from None
    if array.itemsize == 1 or array.dtype.isnative and array.flags.aligned:
        return array
    return _copy_as(array, array.dtype.newbyteorder("="))


@functools.lru_cache(maxsize=4096)
def _array_layout(type: np.dtype, shape: Shape, strides: Shape) -> Layout:
    steps = tuple(stride // type.itemsize for stride in strides)
    offset = sum((1 - n) * step for n, step in zip(shape, steps, strict=True) if step < 0 < n)
    return strided(as_dtype(type), shape, steps, offset, "cpu")


def borrow(value: Any) -> Tensor:
    """A tensor as it is; anything else as a "cpu" tensor, read in place where possible."""
    if isinstance(value, Tensor):
        return value
    usual = type(value) is np.ndarray and value.flags.carray and value.dtype.isnative
    array = value if usual else _numbers(value)
    place = _array_layout(array.dtype, array.shape, array.strides)
    scalar = place.dtype
    if scalar.block_size > 1:  # numpy spends a byte on each of these
        codes = _copy_as(array, scalar.numpy).view(storage(scalar).code)
        packed = host.pack(storage(scalar), codes)
        return Tensor(scalar, contiguous(scalar, array.shape, "cpu"), (packed,), {})
    if usual or array.flags.c_contiguous:
        return Tensor(scalar, place, (array,), None)
    if array.flags.f_contiguous:
        array = array.T
    else:
        rising = array[tuple(slice(None, None, -1 if s < 0 else 1) for s in array.strides)]
        span = sum((axis.size - 1) * abs(axis.stride) for axis in place.axes) + 1
        words = rising.view(f"u{array.itemsize}")
        array = np.lib.stride_tricks.as_strided(words, (span,), (array.itemsize,))
    return Tensor(scalar, place, (array,), None)


def operands(*values: Any) -> list[Tensor]:
    """Tensors on one device: that of the tensors among the values, or else "cpu"."""
    tensors = [value if type(value) is Tensor else borrow(value) for value in values]
    for tensor in tensors:
        if tensor.layout.device != tensors[0].layout.device:
            device = shared_device(value.layout for value in values if isinstance(value, Tensor))
            return [to(each, device) for each in tensors]
    return tensors


def to(tensor: Tensor, device: str) -> Tensor:
    """This tensor on a device. "reference" and "cpu" share memory; other moves copy."""
    old = tensor.layout
    if device == old.device or (device := backends.resolve(device)) == old.device:
        return tensor
    if device in HOST and old.device in HOST:
        moved = layout(old.dtype, old.axes, old.offset, device)
        return Tensor(tensor.dtype, moved, tensor.buffers, tensor.packed)
    place, raw = on_host(tensor)
    moved = layout(old.dtype, old.axes, place.offset, device)
    if device in HOST:
        return with_storage(tensor.dtype, moved, raw)
    return from_array(tensor.dtype, moved, raw)


def stretched(tensor: Tensor, shape: Shape) -> Tensor:
    """A scalar type's tensor, broadcast to a shape."""
    return Tensor(tensor.dtype, tensor.layout.broadcast(shape), tensor.buffers, None)


def on_host(tensor: Tensor) -> tuple[Layout, np.ndarray]:
    """A tensor's layout over read-only bytes on the host."""
    old = tensor.layout
    start, stop, offset = old.reach
    raw = backends.module(old.device, "memory").download(old.device, tensor.buffers[0], start, stop)
    return layout(old.dtype, old.axes, offset, "cpu"), raw


def codes(tensor: Tensor) -> np.ndarray:
    """An integer for each element: an integer's value, a float's bits, or a quantized code."""
    (place, raw), dtype = on_host(tensor), tensor.dtype
    if dtype.block_size == 1 or place.size < _WORTH_A_KERNEL or tensor.device == "reference":
        return host.codes(place, raw)
    source = dtype.unscaled if isinstance(dtype, Block) else storage(dtype)
    target = storage(as_dtype(dtype.code_type) if isinstance(dtype, Block) else dtype)
    return np.ndarray(place.shape, target.code, _converted(retyped(place, source), raw, target))


def retyped(place: Layout, dtype: DType) -> Layout:
    """The same elements, in a dtype without scales."""
    strides = tuple(axis.stride for axis in place.axes)
    return strided(dtype, place.shape, strides, place.offset, place.device)


def check_blocks(tensor: Tensor) -> None:
    if tensor.layout.has_transposed_blocks:
        raise BadValue(
            f"the blocks of this {tensor.dtype} tensor do not run along its last axis: transpose "
            "it back, or decode it with .astype('float32')"
        )


def block_rows(tensor: Tensor) -> np.ndarray:
    """A block tensor's bytes in place, with the last axis counting bytes."""
    check_blocks(tensor)
    place, raw = on_host(tensor)
    return host.view(place.in_bytes, raw, U8)


def stored(tensor: Tensor) -> np.ndarray:
    """The bytes of `tobytes` as a flat array, without a copy where they lie in order."""
    if isinstance(tensor.dtype, Block):
        return np.ascontiguousarray(block_rows(tensor)).reshape(-1)
    place, raw = on_host(tensor)
    if place.is_contiguous and place.offset == place.size % place.dtype.block_size == 0:
        return raw
    return host.pack(storage(tensor.dtype), codes(tensor))


@needs_room
def tobytes(tensor: Tensor) -> bytes:
    """What is stored, row by row, in the format's own layout."""
    return stored(tensor).tobytes()


@needs_room
def frombuffer(
    data: Any, dtype: Any, shape: Any, *, device: str = "cpu", copy: bool = True
) -> Tensor:
    """A tensor from stored bytes, or from an integer array with a code for each element.

    With `copy=False`, the tensor reads the bytes in place, and sees later changes to them.
    """
    dtype, shape, device = as_dtype(dtype), as_shape(shape), backends.resolve(device)
    if any(size < 0 for size in shape):
        raise BadValue(f"a shape has no negative sizes; got {shape}")
    place, raw = contiguous(dtype, shape, device), _as_bytes(data, dtype, shape)
    check_nbytes(raw, dtype, place)
    if copy:
        return from_array(dtype, place, raw)
    if device not in HOST or not np.may_share_memory(raw, _as_array(data)) and raw.size:
        raise BadValue(f"this data cannot be read in place as {dtype} on {device!r}; use copy=True")
    return with_storage(dtype, place, raw, owned=False)


def adopted(array: np.ndarray, dtype: DType, shape: Shape, device: str) -> Tensor:
    """As `frombuffer`, for an array that nobody else holds."""
    place, raw = contiguous(dtype, shape, device), _as_bytes(array, dtype, shape)
    if device not in HOST:
        return from_array(dtype, place, raw)
    return with_storage(dtype, place, raw)


def _as_array(data: Any) -> np.ndarray:
    if isinstance(data, np.ndarray | np.generic | list | tuple):
        return _numbers(data)
    try:
        return np.frombuffer(data, U8)
    except (TypeError, ValueError, BufferError) as error:
        raise BadType(f"frombuffer takes bytes or an array: {error}") from None


def _as_bytes(data: Any, dtype: DType, shape: Shape) -> np.ndarray:
    array = _as_array(data)
    if array.dtype.hasobject:
        raise BadType("frombuffer takes bytes or an array of numbers; got Python objects")
    one_each = array.size == math.prod(shape) and isinstance(data, np.ndarray | list | tuple)
    if isinstance(dtype, Block) or array.dtype.kind not in "iu" or not one_each:
        return np.ascontiguousarray(array).reshape(-1).view(U8)
    scalar = storage(dtype)
    low, high = (scalar.min, scalar.max) if scalar.is_integer else (0, 2**scalar.bits - 1)
    raw_bits = 8 * array.itemsize == scalar.bits
    if not raw_bits and array.size and not low <= array.min() <= array.max() <= high:
        found = f"{array.min()} to {array.max()}"
        raise BadValue(f"codes of {scalar} lie from {low} to {high}; got {found}")
    return host.pack(scalar, array.view(scalar.code) if raw_bits else array)


def copied(tensor: Tensor, device: str) -> Tensor:
    """A row-major copy of the same codes, which owns its storage."""
    check_blocks(tensor)
    dtype, device = tensor.dtype, backends.resolve(device)
    place = contiguous(dtype, tensor.shape, device)
    if tensor.layout is place and device in HOST and place.size % dtype.block_size == 0:
        return from_array(dtype, place, tensor.buffers[0].reshape(-1).view(U8)[: place.nbytes])
    if isinstance(dtype, Block):
        return from_array(dtype, place, block_rows(tensor))
    return from_array(dtype, place, stored(tensor) if dtype.block_size > 1 else codes(tensor))


def _restore(dtype: DType, raw: np.ndarray, shape: Shape, order: Shape, device: str) -> Tensor:
    place = contiguous(dtype, shape, device)
    try:
        backends.resolve(device)
    except DeviceError:  # its first use raises this; a pool whose worker dies here waits forever
        return Tensor(dtype, place, (raw,), None).transpose(order)
    return from_array(dtype, place, raw).transpose(order)


def pickled(tensor: Tensor) -> tuple[Any, ...]:
    """How `pickle` and `copy` rebuild a tensor, with its axes in the same memory order."""
    order = tuple(sorted(tensor.layout.order, key=lambda axis: tensor.shape[axis] != 1))
    plain, back = tensor.transpose(order), tuple(np.argsort(order).tolist())
    return _restore, (plain.dtype, stored(plain), plain.shape, back, tensor.device)
