"""Casts inside a kernel: from any value to the words of any scalar or affine type, rounded once."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..dtypes import Affine, DType, Scalar
from ..kernel import BOOL, F32, F64, I32, I64, U32, U64, Value, math
from ..kernel.llvm import LLVMBuilder
from ..kernel.value import unsigned
from . import integer

_LONG_INTEGERS = (I32, U32, I64, U64)  # which float32 cannot hold


class Cast(NamedTuple):
    """How a result becomes the output's type. Without `rounding`, the type's own rule applies."""

    rounding: str | None = None
    saturate: bool = False

    def can_fail(self, source: Scalar, target: DType) -> bool:
        """Whether some values have no counterpart, and are to be reported."""
        if self.saturate or source.kind != "f":
            return False
        if not isinstance(target, Scalar):
            return True
        return target.is_integer or target.kind == "f" and not has_nan(target)


def has_nan(scalar: Scalar) -> bool:
    return not scalar.minifloat or scalar.minifloat.specials != "none"


def to_affine(
    x: Value, dtype: Affine, scale: Value, zero_point: Value | None, cast: Cast
) -> tuple[Value, Value]:
    """The codes, and a condition with a true lane if some value has none."""
    x, dtype = x.cast(F32), replace(dtype, rounding=cast.rounding or dtype.rounding)
    k = x.k

    def divided() -> tuple[Value, Value]:
        return dtype.encode(_without_nan(x) if cast.saturate else x, scale, zero_point), _nans(x)

    fuses = isinstance(k, LLVMBuilder) and (k.isa.has("fma") or k.isa.has("neon"))
    to_nearest = dtype.rounding in ("even", "away") and dtype.storage.bits <= 8
    if not (fuses and to_nearest and scale.lanes == 1 and x.lanes >= 8):
        return divided()
    # Division is slow. Its result lies between these two products, which mostly round alike.
    inverse = k.where((scale > 2.0**-120) & (scale < 2.0**120), 1 / scale, np.nan)
    low, high = (k.fma(x, inverse * (1 + slack), math.ROUNDER) for slack in (-(2**-22), 2**-22))
    excess = k.constant(math.ROUNDER, F32).view(I32) - (0 if zero_point is None else zero_point)
    storage, gap = dtype.storage, (high - low).view(I32)
    codes = k.variable(storage.saturate(low.view(I32) - excess))
    failed = k.variable(k.constant(False, BOOL))
    with k.when(k.any(_folded(operator.or_, lambda part: part, gap).ne(0))):
        codes.value, nans = divided()
        failed.value = k.any(nans)
    return codes.value, failed.value


def to_scalar(x: Value, scalar: Scalar, cast: Cast) -> tuple[Value, Value]:
    """The words, and a condition with a true lane if some value has none."""
    if scalar.kind == "b":
        return scalar.encode(x.cast(BOOL)), math.isnan(x)
    x = x.cast(I32) if x.type == BOOL else x
    if scalar.is_integer and x.type.kind == "f":
        return _float_to_integer(x, scalar, cast)
    if scalar.is_integer:
        return _integer_to_integer(x, scalar, cast.saturate), math.isnan(x)
    value = x.cast(scalar.compute)
    if scalar.minifloat and (x.type == F64 or scalar.max > 2**24 and x.type in _LONG_INTEGERS):
        value = _rounded_to_odd(x)
    if cast.saturate:
        value = value if has_nan(scalar) else _without_nan(value)
        value = math.bounded(value, scalar.min, scalar.max)
    return scalar.encode(value), _nans(x)


def _folded(combine: Callable[..., Value], test: Callable[[Value], Value], x: Value) -> Value:
    """A test's results in one register, which is cheaper to look at than a lane for each value."""
    return functools.reduce(combine, (test(x[at : at + 8]) for at in range(0, x.lanes, 8)))


def _nans(x: Value) -> Value:
    return _folded(operator.or_, math.isnan, x)


def _without_nan(x: Value) -> Value:
    return x.k.where(math.isnan(x), 0, x)


def _float_to_integer(x: Value, scalar: Scalar, cast: Cast) -> tuple[Value, Value]:
    k, real, wide = x.k, x.type.type, I32 if scalar.bits < 32 else scalar.compute
    x = math.to_integer(x, cast.rounding) if cast.rounding else x  # converting truncates
    below = min(real(scalar.min - 1), np.nextafter(real(scalar.min), real(-np.inf)))
    beyond = real(scalar.max + 1)  # a power of two, so exact
    fits = _folded(operator.and_, lambda part: (part > below) & (part < beyond), x)
    if not cast.saturate:  # the codes of a cast that fails are never read
        return scalar.saturate(x.cast(wide)), ~fits
    last = np.nextafter(beyond, real(0))
    whole = k.clip(_without_nan(x), scalar.min, last).cast(wide)
    if int(last) < scalar.max:
        whole = k.where(x > last, scalar.max, whole)
    return scalar.saturate(whole), ~fits


def _integer_to_integer(x: Value, scalar: Scalar, saturate: bool) -> Value:
    if saturate:
        return scalar.saturate(x)
    x, spare = x.cast(scalar.word), 8 * scalar.word.itemsize - scalar.bits
    return (unsigned(x) << spare).view(x.type) >> spare if spare else x


def _rounded_to_odd(x: Value) -> Value:
    """A float32 whose last bit is set if it is inexact, so that rounding it again does no harm."""
    k = x.k
    if x.type == F64:  # 13 digits: two more than float16's, and bfloat16's subnormals keep them
        return _sticky(x.view(U64), k.constant(2**40 - 1, U64)).view(F64).cast(F32)
    magnitude, excess = unsigned(integer.absolute(x)), 8 * x.type.itemsize - 24
    dropped = (1 << excess - k.min(k.call("clz", magnitude), excess)) - 1
    kept = _sticky(magnitude, dropped).cast(F32)
    return k.where(x < 0, -kept, kept)


def _sticky(bits: Value, dropped: Value) -> Value:
    """Clears some low bits, and sets the next one if any of them was set."""
    return (bits | (bits & dropped) + dropped) & ~dropped
