"""Conversions between dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.access import storage
from ..backends.reference import storage as host
from ..dtypes import Affine
from ..dtypes import dtype as as_dtype
from ..errors import BadValue
from ..tensor import Tensor
from .storage import borrow, copied, frombuffer, on_host, scale_buffers, to


def numpy(tensor: Tensor) -> np.ndarray:
    """The values: float32 for quantized types, and a read-only view where nothing is decoded."""
    place, raw = on_host(tensor)
    return host.values(place, (raw, *scale_buffers(tensor.dtype, "cpu")))


def astype(tensor: Tensor, dtype: Any) -> Tensor:
    """The values in another dtype."""
    dtype, values = as_dtype(dtype), numpy(tensor)
    scalar = storage(dtype)
    if isinstance(dtype, Affine):
        place = frombuffer(np.zeros(tensor.shape, scalar.code), dtype, tensor.shape).layout
        steps = values.astype("f4") / host.per_element(place, dtype.scale, dtype.scale.dtype)
        zero = host.per_element(place, dtype.zero_point, dtype.zero_point.dtype)
        values = np.clip(np.rint(steps) + zero, scalar.min, scalar.max)
    codes = np.asarray(values.astype(scalar.numpy)).view(scalar.code)
    return frombuffer(codes, dtype, tensor.shape, device=tensor.device)


def asarray(a: Any, dtype: Any = None, *, device: str | None = None, copy: bool = True) -> Tensor:
    """A tensor from an array, a list, a number or a tensor.

    The device is "cpu", or a tensor's own. With `copy=False`, the tensor reads the array in place,
    and sees later changes to it.
    """
    source = borrow(a)
    device = source.device if device is None else device
    if dtype is None or as_dtype(dtype) == source.dtype:
        return copied(source, device) if copy else to(source, device)
    if not copy:
        raise BadValue(f"converting {source.dtype} to {dtype} makes a copy; use copy=True")
    return to(astype(source, dtype), device)
