"""Integer arithmetic for kernels. It wraps as numpy's does, and no operand makes it undefined."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from ..kernel import F32, F64, I32, I64, U32, U64, Pointer, Value
from ..kernel.llvm import LLVMBuilder
from ..kernel.value import unsigned


def _width(x: Value) -> int:
    return 8 * x.type.itemsize


def _wrapping(function: Callable[..., Value]) -> Callable[..., Value]:
    """OpenCL C leaves signed overflow undefined. Floats pass through."""

    def apply(*args: Value) -> Value:
        signed = args[0].type.kind == "i"
        return function(*map(unsigned, args)).view(args[0].type) if signed else function(*args)

    return apply


add, subtract = _wrapping(operator.add), _wrapping(operator.sub)
multiply, negative = _wrapping(operator.mul), _wrapping(operator.neg)


def absolute(x: Value) -> Value:
    return x.k.where(x < 0, negative(x), x)


def _float_quotient(a: Value, b: Value, floored: bool) -> Value:
    """By a reciprocal, which leaves the loop if the divisor is one number.

    The product is moved off the whole numbers: by more than its error, and less than `1 / b`.
    """
    k, (real, slack) = a.k, (F32, 2.0**-20) if a.type.itemsize < 4 else (F64, 2.0**-40)
    inverse = k.where(b.eq(0), 0, 1 / b.cast(real))
    if floored:
        quotient = k.call("floor", k.mad(a.cast(real), inverse, abs(inverse) * 0.5))
    else:
        quotient = a.cast(real) * (inverse * (1 + slack))
    if a.type == I32:  # only -2**31 / -1 does not fit, and it wraps to its negative
        quotient = k.where(quotient < 2.0**31, quotient, -(2.0**31))
    return quotient.cast(U32 if a.type == U32 else I32).cast(a.type)


def _plain_quotient(a: Value, b: Value, floored: bool) -> Value:
    k = a.k
    if a.type.kind == "u":
        return k.where(b.eq(0), 0, a / k.max(b, 1))
    traps = b.eq(0) | b.eq(-1)
    quotient = k.where(traps, multiply(a, b), a / k.where(traps, 1, b))
    rest = subtract(a, multiply(quotient, b))
    crosses = rest.ne(0) & b.ne(0) & ((rest ^ b) < 0)
    return subtract(quotient, crosses.cast(a.type)) if floored else quotient


def _quotient(a: Value, b: Value, floored: bool) -> Value:
    """Division by zero gives zero. Processors divide vectors of floats only."""
    k = a.k
    if not isinstance(k, LLVMBuilder):
        return _plain_quotient(a, b, floored)
    if a.type.itemsize < 8:
        return _float_quotient(a, b, floored and a.type.kind == "i")
    result = k.variable(_float_quotient(a.cast(I32), b.cast(I32), floored).cast(a.type))
    with k.when(k.any(unsigned(absolute(a) | absolute(b)) >= 2**31)):
        result.value = _plain_quotient(a, b, floored)
    return result.value


trunc_divide, floor_divide = (functools.partial(_quotient, floored=f) for f in (False, True))


def remainder(a: Value, b: Value) -> Value:
    return a.k.where(b.eq(0), 0, subtract(a, multiply(floor_divide(a, b), b)))


def power(base: Value, exponent: Value) -> Value:
    """By repeated squaring. A negative exponent gives the true power, truncated."""
    k = base.k
    bits = unsigned(k.where(exponent < 0, exponent & 1, exponent))
    result, square = k.variable(k.constant(1, base.type, base.lanes)), k.variable(base)
    for bit in k.range(_width(base) - k.call("clz", k.fold(operator.or_, bits))):
        taken = (bits >> bit.cast(bits.type) & 1).ne(0)
        result.value = k.where(taken, multiply(result.value, square.value), result.value)
        square.value = multiply(square.value, square.value)
    return k.where((exponent < 0) & absolute(base).ne(1), 0, result.value)


def left_shift(a: Value, b: Value) -> Value:
    shifted = unsigned(a) << unsigned(b) % _width(a)
    return a.k.where(unsigned(b) < _width(a), shifted, 0).view(a.type)


def logical_right_shift(a: Value, b: Value) -> Value:
    shifted = unsigned(a) >> unsigned(b) % _width(a)
    return a.k.where(unsigned(b) < _width(a), shifted, 0).view(a.type)


def right_shift(a: Value, b: Value) -> Value:
    if a.type.kind == "u":
        return logical_right_shift(a, b)
    return a >> a.k.min(unsigned(b), _width(a) - 1).view(a.type)


def rounding_right_shift(a: Value, b: Value) -> Value:
    """Adds the last bit that was shifted out, so that ties go up."""
    last = right_shift(a, (unsigned(b) - 1).view(b.type)) & 1
    return a.k.where(b.eq(0), a, add(right_shift(a, b), last))


def shifted_product(a: Value, b: Value, shift: Value) -> Value:
    return rounding_right_shift(a.cast(I64) * b.cast(I64), shift.cast(I64))


def rescale(x: Value, multiplier: Value, shift: Value, double: bool) -> Value:
    """TOSA's `(x * multiplier + half) >> shift` as int64: exact up to 2**33, and saturating after.

    `multiplier` lies below 2**31, and `shift` from 2 to 62.
    """
    k, multiplier, shift = x.k, multiplier.cast(I64), shift.cast(I64)
    half = 1 << shift - 1
    if double:
        nudge = k.where(shift > 31, k.constant(1 << 30, I64), 0)
        half = k.where(x < 0, half - nudge, half + nudge)
    if np.can_cast(x.type, I32):
        return x.cast(I64) * multiplier + half >> shift
    low = (x.cast(U64) & 2**32 - 1) * multiplier.view(U64) + half.view(U64)
    high = (x >> 16 >> 16).cast(I64) * multiplier + (low >> 32).view(I64)
    raised = left_shift(k.clip(high, -(2**32), 2**32), 32 - shift)
    joined = raised | (low & 2**32 - 1).view(I64) >> shift
    return k.where(shift < 32, joined, high >> k.max(shift - 32, 0))


def table(x: Value, entries: Pointer) -> Value:
    """TOSA's look-up: direct for int8, and interpolated for int16."""
    wide = x.cast(I32)
    if x.type.itemsize == 1:
        return entries[wide + 128]
    base, following = (entries[(wide + 32768 >> 7) + step] for step in (0, 1))
    return base * 128 + (following - base) * (wide & 127)
