"""exp, log, erf and their kin, within 4 ulp over float32's whole range.

float32 is vector arithmetic on polynomials; float64 goes to the target's own library.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from .llvm import LLVMBuilder
from .value import BOOL, F32, F64, I32, U32, Value

ROUNDINGS = {"even": "rint", "away": "trunc", "trunc": "trunc", "floor": "floor", "ceil": "ceil"}
ROUNDER = 1.5 * 2**23  # adding it leaves a small number's nearest integer in the low bits
_LN2_HIGH = 355 / 512  # so short that its products with exponents are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
_LARGE_ANGLE = 1e5  # beyond it, those three parts of pi / 2 are too few


def to_integer(x: Value, rounding: str) -> Value:
    """The integer that `x` rounds to, as a float."""
    return x.k.call(ROUNDINGS[rounding], nudged(x) if rounding == "away" else x)


def nudged(x: Value) -> Value:
    """A number that truncates to the integer nearest to `x`, with ties away from zero."""
    almost_half = np.nextafter(x.type.type(0.5), x.type.type(0))
    return x + with_sign(x.k.constant(almost_half, x.type), x)


def isnan(x: Value) -> Value:
    return x.ne(x) if x.type.kind == "f" else x.k.constant(False, BOOL, x.lanes)


def with_sign(magnitude: Value, source: Value) -> Value:
    """A number that is not negative, with the sign of `source`."""
    word = np.dtype(f"u{source.type.itemsize}")
    return (magnitude.view(word) | source.view(word) & 1 << 8 * word.itemsize - 1).view(source.type)


def bounded(x: Value, low: float, high: float) -> Value:
    """The nearest value in a range; NaN stays."""
    return x.k.min(high, x.k.max(low, x))


def _fitted(low: float, high: float, degree: int) -> Callable[..., Callable[[Value], Value]]:
    """Turn a function into its Chebyshev interpolant, which is fitted on first use."""

    def decorate(function: Callable[[float], float]) -> Callable[[Value], Value]:
        @functools.cache
        def coefficients() -> list[float]:
            fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
            return fit.convert(kind=np.polynomial.Polynomial).coef.tolist()[::-1]

        def horner(x: Value) -> Value:
            first, *rest = coefficients()
            return functools.reduce(lambda s, c: x.k.mad(s, x, c), rest, x.k.constant(first, F32))

        return horner

    return decorate


@_fitted(-0.347, 0.347, 5)
def _exp_series(r: float) -> float:
    return (math.expm1(r) - r) / r**2


@_fitted(0, 1 / 9, 4)
def _atanh_series(z: float) -> float:
    return 2 * (math.atanh(z**0.5) / z**0.5 - 1) / z


@_fitted(0, 0.03, 2)
def _atanh_rest(z: float) -> float:
    return sum(2 * z**i / (2 * i + 5) for i in range(12))


@_fitted(0, 0.64, 3)
def _sin_series(z: float) -> float:
    return (math.sin(z**0.5) / z**0.5 - 1) / z


@_fitted(0, 0.64, 3)
def _cos_series(z: float) -> float:
    return (math.cos(z**0.5) - 1) / z


@_fitted(0, 1, 6)
def _erf_series(z: float) -> float:
    return math.erf(z**0.5) / z**0.5 - 1


@_fitted(0, 3, 7)
def _log_erfc(beyond_one: float) -> float:
    return math.log(math.erfc(1 + beyond_one))


@_fitted(0, 0.5625, 4)
def _normal_middle(z: float) -> float:
    return math.erf((z / 2) ** 0.5) / 2 / z**0.5


@_fitted(-0.6, 0.67, 11)
def _normal_tail(u: float) -> float:
    """What is left of the normal distribution's tail at `t` without its steep factors."""
    t = 3 * (1 + u) / (1 - u)
    return math.erfc(t / 2**0.5) / 2 * math.exp(t * t / 2) * (t + 0.75) - 0.4375


def _split_exp(x: Value, low: Value | None = None) -> tuple[Value, Value]:
    """`p` and a whole `n` with `exp(x + low) = (1 + p) * 2**n`."""
    k = x.k
    n = k.mad(x, 1 / math.log(2), ROUNDER) - ROUNDER
    r = k.mad(n, -_LN2_HIGH, x)
    r = k.mad(n, -_LN2_LOW, r) if low is None else r + k.mad(n, -_LN2_LOW, low)
    return k.mad(r * r, _exp_series(r), r), n


def _two_to(n: Value, plus: int = 0) -> Value:
    """For a whole exponent from -126 to 127."""
    return ((n + (ROUNDER + 127 + plus)).view(U32) << 23).view(F32)


def _scaled(x: Value, n: Value, shrinks: bool = False) -> Value:
    """`x * 2**n`, rounded once, for a whole `n` from -180 to 180; to 0 if it `shrinks`."""
    k = x.k
    if isinstance(k, LLVMBuilder) and k.isa.has("avx512f") and x.lanes % 16 == 0:
        name, parts = "x86.avx512.mask.scalef.ps.512", range(0, x.lanes, 16)
        pairs = [(x[at : at + 16], n[at : at + 16]) for at in parts]
        return k.join([k.intrinsic(name, a, a, b, a, "i16 -1", "i32 4") for a, b in pairs])
    if shrinks:
        return x * _two_to(n, 64) * 2.0**-64
    both = (n + (ROUNDER + 2 * 127)).view(U32)
    return x * (both >> 1 << 23).view(F32) * (both - (both >> 1) << 23).view(F32)


def exp(x: Value) -> Value:
    if x.type == F64:
        return x.k.call("exp", x)
    p, n = _split_exp(bounded(x, -110, 90))
    return _scaled(p + 1, n)


def _decay(x: Value) -> Value:
    """`exp(-abs(x))`."""
    if x.type == F64:
        return exp(-abs(x))
    p, n = _split_exp(x.k.max(-110, -abs(x)))
    return _scaled(p + 1, n, shrinks=True)


def _expm1(x: Value) -> Value:
    """`exp(x) - 1`, for `x` from -80 to 80."""
    if x.type == F64:
        return x.k.call("expm1", x)
    p, n = _split_exp(x)
    return x.k.mad(p, _two_to(n), _two_to(n) - 1)


def _log1p(f: Value) -> Value:
    """`log(1 + f)`, for `f` from -1/2 to 1."""
    if f.type == F64:
        return f.k.call("log1p", f)
    s = f / (f + 2)
    return f.k.mad(s, f.k.mad(s * s, _atanh_series(s * s), -f), f)


def _split_log(x: Value) -> tuple[Value, Value]:
    """`m` within a factor sqrt(2) of 1, and a whole `e`, with `x = m * 2**e`."""
    k, tiny = x.k, x < 2.0**-126
    bits = abs(k.where(tiny, x * 2.0**23, x)).view(I32)
    e = bits - int(np.float32(0.5**0.5).view(I32)) >> 23
    return (bits - e * 2**23).view(F32), k.where(tiny, e - 23, e).cast(F32)


def _log_limits(x: Value, usual: Value) -> Value:
    k = x.k
    usual = k.where(x < np.inf, usual, x)
    return k.where(x.eq(0), -np.inf, k.where(x < 0, np.nan, usual))


def log(x: Value) -> Value:
    if x.type == F64:
        return x.k.call("log", x)
    m, e = _split_log(x)
    return _log_limits(x, x.k.mad(e, _LN2_HIGH, x.k.mad(e, _LN2_LOW, _log1p(m - 1))))


def _sum(large: Value, small: Value) -> tuple[Value, Value]:
    """A sum and its rounding error."""
    total = large + small
    return total, large - total + small


def _product(a: Value, b: Value | float) -> tuple[Value, Value]:
    """A product and its rounding error."""
    product = a * b
    return product, a.k.fma(a, b, -product)


def _long_log(x: Value) -> tuple[Value, Value]:
    """The logarithm to about 33 bits, as a sum: `log(m) = 2 atanh((m - 1) / (m + 1))`."""
    m, e = _split_log(x)
    divisor = m + 1
    s = (m - 1) / divisor
    s_low = (x.k.fma(-s, divisor, m - 1) - s * (m - (divisor - 1))) / divisor
    z, z_low = _product(s, s)
    cube, cube_low = _product(z, s)
    term, term_low = _product(cube, 2 / 3)
    term_low += cube * (2 / 3 - float(np.float32(2 / 3))) + (cube_low + z_low * s) * (2 / 3)
    high, first_low = _sum(e * _LN2_HIGH, s * 2)
    high, second_low = _sum(high, term)
    rest = s_low * (z + 1) * 2 + term_low + first_low + second_low + cube * z * _atanh_rest(z)
    return _sum(high, x.k.mad(e, _LN2_LOW, rest))


def power(x: Value, y: Value) -> Value:
    k = x.k
    if x.type == F64:
        return k.call("pow", x, y)
    high, low = _long_log(abs(x))
    exponent, error = _product(_log_limits(abs(x), high), y)
    error = k.where(abs(exponent) < 110, k.mad(low, y, error), 0)
    p, n = _split_exp(bounded(exponent, -110, 90), error)
    result = k.where(y.eq(0) | abs(x).eq(1) & y.eq(y) | x.eq(1), 1, _scaled(p + 1, n))
    whole = k.call("trunc", y).eq(y)
    odd = whole & k.call("trunc", y * 0.5).ne(y * 0.5)
    result = k.where(odd, with_sign(result, x), result)
    return k.where((x < 0) & (x > -np.inf) & ~whole, np.nan, result)


def fmod(a: Value, b: Value) -> Value:
    """The exact remainder of truncated division, with either sign if it is zero."""
    k, size, step = a.k, abs(a), abs(b)
    count = k.call("trunc", size / step)  # at most one too many
    rest = k.fma(-count, step, size)
    result = k.variable(with_sign(k.where(rest < 0, rest + step, rest), a))
    with k.when(k.any(~((count < 2.0**22) & (step < np.inf)))):
        result.value = k.call("fmod", a, b)
    return result.value


def _sine(x: Value, name: str, quarter_turns: int) -> Value:
    k = x.k
    if x.type == F64:
        return k.call(name, x)
    rounded = k.mad(x, 2 / math.pi, ROUNDER)
    quadrant, r = rounded.view(U32) + quarter_turns, x
    for part in _HALF_PI:
        r = k.fma(rounded - ROUNDER, -part, r)
    z = r * r
    sine, cosine = k.mad(r * z, _sin_series(z), r), k.mad(z, _cos_series(z), 1)
    near = (k.where((quadrant & 1).eq(0), sine, cosine).view(U32) ^ quadrant >> 1 << 31).view(F32)
    result = k.variable(near if quarter_turns else k.where(x.eq(0), x, near))
    large = abs(x) > _LARGE_ANGLE
    with k.when(k.any(large)):
        result.value = k.where(large, k.call(name, x), result.value)
    return result.value


def sin(x: Value) -> Value:
    return _sine(x, "sin", 0)


def cos(x: Value) -> Value:
    return _sine(x, "cos", 1)


def erf(x: Value) -> Value:
    k = x.k
    if x.type == F64:
        return k.call("erf", x)
    t = k.min(4, abs(x))
    far = -_expm1(_log_erfc(t - 1))
    return with_sign(k.where(t < 1, k.mad(t, _erf_series(t * t), t), far), x)


def tanh(x: Value) -> Value:
    grown = _expm1(x.k.min(20, abs(x)) * 2)
    return with_sign(grown / (grown + 2), x)


def sigmoid(x: Value) -> Value:
    small = _decay(x)
    return x.k.where(x < 0, small, 1) / (small + 1)


def silu(x: Value) -> Value:
    k = x.k
    if x.type == F64:
        return k.max(-800, x) * sigmoid(x)
    below = k.max(-120, -abs(x))
    p, n = _split_exp(below)
    tail, small = (_scaled(each, n, shrinks=True) for each in (k.mad(below, p, below), p + 1))
    return k.where(x < 0, tail, x) / (small + 1)


def softplus(x: Value) -> Value:
    return x.k.max(0, x) + _log1p(_decay(x))


def elu(x: Value, alpha: Value) -> Value:
    return x.k.where(x < 0, alpha * _expm1(bounded(x, -40, 0)), x)


def gelu(x: Value) -> Value:
    k = x.k
    if x.type == F64:
        return k.max(-40, x) * 0.5 * k.call("erfc", x * -(0.5**0.5))
    t = k.min(15, abs(x))
    p, n = _split_exp(*_product(t * -0.5, t))
    ratio = t / (t + 0.75)
    flat = k.fma(ratio, 0.4375, ratio * _normal_tail((t - 3) / (t + 3)))
    tail = _scaled(k.fma(flat, p, flat), n, shrinks=True)
    near = k.mad(x * x, _normal_middle(x * x), x * 0.5)
    return k.where(t < 0.75, near, k.where(x < 0, -tail, x - tail))
