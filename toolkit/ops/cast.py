"""Conversions between dtypes: the identity as an elementwise operation."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import backends, plans
from ..backends import HOST
from ..backends.conversion import Cast
from ..backends.formula import IDENTITY
from ..backends.reference import storage as host
from ..dtypes import Block, Scalar
from ..dtypes import dtype as as_dtype
from ..dtypes.scalar import FLOAT32, FLOAT64
from ..errors import BadIndex, BadValue
from ..kernel.math import ROUNDINGS
from ..layout import Layout
from ..options import check_choice
from ..tensor import Tensor
from . import views
from .apply import Config, apply
from .calls import PLAIN, prepare
from .storage import borrow, copied, on_host, to


def _is_sparse(place: Layout) -> bool:
    """Whether a device had better gather these values than send all that lies between them."""
    start, stop, _ = place.reach
    return stop - start > 2 * place.nbytes + (1 << 20)


def numpy(tensor: Tensor) -> np.ndarray:
    """The values: float32 for quantized types, and a read-only view where nothing is decoded."""
    dtype, place = tensor.dtype, tensor.layout
    plain = type(dtype) is Scalar
    if plain and dtype.block_size == 1 and (place.device in HOST or not _is_sparse(place)):
        place, raw = on_host(tensor)
        return host.view(place, raw, dtype.numpy)
    call = prepare(IDENTITY, (place,), dtype if plain else FLOAT32)
    data = call.allocate()
    plans.launch(call.plan, (*tensor.buffers, data))
    if place.device not in HOST:
        nbytes = place.size * dtype.numpy.itemsize
        data = backends.module(place.device, "memory").download(place.device, data, 0, nbytes)
    if call.place.is_contiguous:
        return np.ndarray(place.shape, dtype.numpy, data)
    return host.view(call.place, data, dtype.numpy)


def astype(
    tensor: Tensor,
    dtype: Any,
    *,
    rounding: str | None = None,
    saturate: bool = False,
    config: Config = None,
) -> Tensor:
    """A copy in another dtype, rounded once.

    Floats round to nearest, ties to even. Integers truncate, and affine types follow their own
    rule, unless `rounding` is "even", "away", "trunc", "floor" or "ceil". NaN and floats outside an
    integer's range raise an error. With `saturate`, every value clamps to the dtype's finite
    range, and a NaN that has no code becomes 0.
    """
    dtype, cast = as_dtype(dtype), PLAIN
    if rounding is not None or saturate:
        cast = _cast(dtype, rounding, bool(saturate))
    return apply(IDENTITY, (tensor,), dtype, None, config, cast)


def _cast(dtype: Any, rounding: str | None, saturate: bool) -> Cast:
    if isinstance(dtype, Block):
        raise BadValue(f"{dtype} has its own rule: it takes neither rounding= nor saturate=")
    if rounding is not None:
        check_choice("rounding", rounding, ROUNDINGS)
    if isinstance(dtype, Scalar) and not dtype.is_integer and rounding not in (None, "even"):
        raise BadValue(f"casts to {dtype} round to nearest, ties to even; leave rounding= out")
    return Cast(rounding, saturate)


def convert_into(source: Tensor, out: Any) -> None:
    """Write a tensor's values into a tensor or array of the same shape, as `astype` gives them."""
    apply(IDENTITY, (source,), getattr(out, "dtype", None), out)


def assign(tensor: Tensor, key: Any, value: Any) -> None:
    """`tensor[key] = value`. The value broadcasts, and converts as `astype` would convert it."""
    if views.picks_rows(key):
        raise BadIndex("assignment takes integers and slices; for a mask, use tk.where(..., out=)")
    view = views.index(tensor, key)
    if not isinstance(value, Tensor):
        scalar = view.dtype if isinstance(view.dtype, Scalar) else None
        value = asarray(value, scalar, device=view.device)
    extra = value.ndim - view.ndim
    if extra > 0 and value.shape[:extra] == (1,) * extra:  # numpy drops these too
        value = value[(0,) * extra]
    convert_into(value, view)


def asarray(a: Any, dtype: Any = None, *, device: str | None = None, copy: bool = True) -> Tensor:
    """A tensor from an array, a list, a number or a tensor.

    The device is "cpu", or a tensor's own. With `copy=False`, the tensor reads the array in place,
    and sees later changes to it.
    """
    source = borrow(a)
    if isinstance(a, list | tuple) and dtype is not None and as_dtype(dtype).name == "uint64":
        source = _exactly(a, source)
    device = backends.resolve(source.device if device is None else device)
    if dtype is None or as_dtype(dtype) == source.dtype:
        return copied(source, device) if copy else to(source, device)
    if not copy:
        raise BadValue(f"converting {source.dtype} to {dtype} makes a copy; use copy=True")
    if not isinstance(a, Tensor | np.ndarray | np.generic):
        _check_fits(source, as_dtype(dtype))
    return to(astype(to(source, device) if device in HOST else source, dtype), device)


def _exactly(values: Any, source: Tensor) -> Tensor:
    """numpy reads a list as float64 if only some of its integers are past int64."""
    entries = np.array(values, object).ravel() if source.dtype is FLOAT64 else ()
    whole = len(entries) and all(isinstance(x, int) and x >= 0 for x in entries)
    return borrow(np.array(values, np.uint64)) if whole else source


def _check_fits(source: Tensor, dtype: Any) -> None:
    """Arrays wrap when they narrow, but as in numpy, integers that were written out must fit."""
    if isinstance(dtype, Scalar) and dtype.is_integer and source.dtype.compute.kind in "iu":
        values = numpy(source)
        for end in (values.min(), values.max()) if values.size else ():
            if not dtype.min <= end <= dtype.max:
                raise BadValue(f"{dtype} holds {dtype.min} to {dtype.max}; got {end}")
