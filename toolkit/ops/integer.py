"""TOSA's RESCALE and TABLE."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.conversion import Cast
from ..backends.formula import single
from ..dtypes import Scalar
from ..dtypes import dtype as as_dtype
from ..errors import BadType, BadValue
from ..kernel import I32
from ..layout import contiguous
from ..tensor import Tensor
from .apply import Config, apply
from .storage import borrow, copied

_RESCALE = {rounding: single(f"rescale_{rounding}", 5) for rounding in ("single", "double")}
_TABLE = single("table", 2)
_ENTRIES = {"int8": (256, "int8"), "int16": (513, "int32")}  # and the result's type


def _integers(name: str, value: Any, low: int, high: int) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "iu":
        raise BadType(f"{name} must be integer; got {array.dtype}")
    outside = array[(array < low) | (array > high)]
    if outside.size:
        raise BadValue(f"{name} must lie from {low} to {high}; got {outside[0]}")
    return array


def _parameter(name: str, value: Any, low: int, high: int, channels: int = 1) -> Any:
    """One Python integer, or an int32 for each channel."""
    array = _integers(name, value, low, high)
    if array.size == 1:
        return array.item()
    if array.shape != (channels,):
        choice = f", or one for each of the last axis's {channels}" * (channels > 1)
        raise BadValue(f"{name} is one number{choice}; got shape {array.shape}")
    return array.astype(I32)


def rescale(
    x: Any,
    multiplier: Any,
    shift: Any,
    *,
    dtype: Any,
    input_zero_point: Any = 0,
    output_zero_point: Any = 0,
    rounding: str = "single",
    out: Any = None,
    config: Config = None,
) -> Tensor:
    """`(x - input_zero_point) * multiplier / 2**shift + output_zero_point`, saturated.

    `multiplier` and `shift` are numbers, or have an entry for each index of the last axis. Ties go
    up with "single" rounding; "double" rounds at 31 bits first, as TOSA and gemmlowp do.
    """
    x, dtype = borrow(x), as_dtype(dtype)
    source = x.dtype
    if not (isinstance(source, Scalar) and source.is_integer):
        raise BadType(f"rescale takes plain integers; got {source}. An affine tensor has .codes()")
    if not (isinstance(dtype, Scalar) and dtype.is_integer and dtype.bits <= 32):
        raise BadType(f"rescale gives plain integers of at most 32 bits; got dtype={dtype}")
    if rounding not in tuple(_RESCALE):
        raise BadValue(f"rounding is 'single' or 'double'; got {rounding!r}")
    channels = x.shape[-1] if x.shape else 1
    before = (source.min, source.max) if source.bits < 32 else (0, 0)
    parameters = (
        _parameter("multiplier", multiplier, 0, 2**31 - 1, channels),
        _parameter("shift", shift, 2, 62, channels),
        _parameter(f"input_zero_point of {source}", input_zero_point, *before),
        _parameter(f"output_zero_point of {dtype}", output_zero_point, dtype.min, dtype.max),
    )
    return apply(_RESCALE[rounding], (x, *parameters), dtype, out, config, Cast(saturate=True))


def table(x: Any, table: Any, *, dtype: Any = None, out: Any = None, config: Config = None) -> Any:
    """Look each value up: int8 in 256 entries, from -128 on.

    int16 interpolates between 513 entries, and gives an int32 with seven bits of fraction.
    """
    x = borrow(x)
    source = x.dtype
    if not isinstance(source, Scalar) or source.name not in _ENTRIES:
        raise BadType(f"table takes int8 or int16; got {source}. Convert with .astype(...)")
    size, result = _ENTRIES[source.name]
    entries = _integers(f"a table for {source}", table, source.min, source.max)
    if entries.shape != (size,):
        raise BadValue(f"a table for {source} has {size} entries; got shape {entries.shape}")
    held = copied(borrow(entries.astype(I32)), x.device)
    first = Tensor(held.dtype, contiguous(held.dtype, (), x.device), held.buffers, None)
    return apply(_TABLE, (x, first), result if dtype is out is None else dtype, out, config)
