"""exp, log, erf and their kin, within 4 ulp over the whole range, as vector arithmetic.

In float64, `power`, `erf` and `gelu` go to the target's own library.
"""

from __future__ import annotations

import math

import numpy as np

from . import series
from .llvm import LLVMBuilder
from .value import BOOL, F32, F64, I32, Value, unsigned

ROUNDINGS = {"even": "rint", "away": "trunc", "trunc": "trunc", "floor": "floor", "ceil": "ceil"}
ROUNDER = 1.5 * 2**23  # adding it leaves a small number's nearest integer in the low bits
_LN2_HIGH = 355 / 512  # so short that its products with exponents are exact
_LN2_LOW = -2.1219444005469057e-4
_HALF_PI = {
    F32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    F64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}
_EXP_RANGE = {F32: (-110, 90), F64: (-750, 710)}  # beyond it, the result is 0 or infinite
_LARGE_ANGLE = 1e5  # beyond it, those three parts of pi / 2 are too few


def to_integer(x: Value, rounding: str) -> Value:
    """The integer that `x` rounds to, as a float."""
    if rounding == "away":
        x += with_sign(x.k.constant(np.nextafter(x.type.type(0.5), 0), x.type), x)
    return x.k.call(ROUNDINGS[rounding], x)


def nearest(x: Value, rounding: str) -> Value:
    """The nearest int32 to a float32 within 2**22. Ties go to "even", or "away" from zero."""
    k = x.k
    if rounding == "away":  # a tie's last bit is clear; setting it moves nothing else across one
        x = (x.view(I32) | 1).view(F32)
    if isinstance(k, LLVMBuilder) and k.isa.has("ssse3") and x.lanes > 1:
        return k.intrinsic(f"lrint.v{x.lanes}i32.v{x.lanes}f32", x.view(I32), x)
    return (x + ROUNDER).view(I32) - k.constant(ROUNDER, F32).view(I32)


def isnan(x: Value) -> Value:
    return x.ne(x) if x.type.kind == "f" else x.k.constant(False, BOOL, x.lanes)


def with_sign(magnitude: Value, source: Value) -> Value:
    """A number that is not negative, with the sign of `source`."""
    return (unsigned(magnitude) | unsigned(source) & 1 << 8 * source.type.itemsize - 1).view(
        source.type
    )


def _signed(x: Value) -> Value:
    return x.view(np.dtype(f"i{x.type.itemsize}"))


def _rounder(x: Value) -> float:
    return 1.5 * 2 ** np.finfo(x.type).nmant


def bounded(x: Value, low: float, high: float) -> Value:
    """The nearest value in a range; NaN stays."""
    return x.k.min(high, x.k.max(low, x))


def _split_exp(x: Value, low: Value | None = None) -> tuple[Value, Value]:
    """`p` and a whole `n` with `exp(x + low) = (1 + p) * 2**n`."""
    k = x.k
    n = k.mad(x, 1 / math.log(2), _rounder(x)) - _rounder(x)
    r = k.mad(n, -_LN2_HIGH, x)
    r = k.mad(n, -_LN2_LOW, r) if low is None else r + k.mad(n, -_LN2_LOW, low)
    return k.mad(r * r, series.exp(r), r), n


def _two_to(n: Value, plus: int = 0) -> Value:
    """For the whole exponent of a normal float."""
    info = np.finfo(n.type)
    return (unsigned(n + (_rounder(n) + info.maxexp - 1 + plus)) << info.nmant).view(n.type)


def _scaled(x: Value, n: Value, shrinks: bool = False) -> Value:
    """`x * 2**n`, rounded once, for a whole `n` up to 80 out of range; to 0 if it `shrinks`."""
    k, info = x.k, np.finfo(x.type)
    if isinstance(k, LLVMBuilder) and k.isa.has("avx512f") and x.type == F32 and x.lanes % 16 == 0:
        name, parts = "x86.avx512.mask.scalef.ps.512", range(0, x.lanes, 16)
        pairs = [(x[at : at + 16], n[at : at + 16]) for at in parts]
        return k.join([k.intrinsic(name, a, a, b, a, "i16 -1", "i32 4") for a, b in pairs])
    if shrinks:
        return x * _two_to(n, 80) * 2.0**-80
    both = unsigned(n + (_rounder(n) + 2 * (info.maxexp - 1)))
    first, second = ((half << info.nmant).view(x.type) for half in (both >> 1, both - (both >> 1)))
    return x * first * second


def exp(x: Value) -> Value:
    p, n = _split_exp(bounded(x, *_EXP_RANGE[x.type]))
    return _scaled(p + 1, n)


def _decay(x: Value) -> Value:
    """`exp(-abs(x))`."""
    p, n = _split_exp(x.k.max(_EXP_RANGE[x.type][0], -abs(x)))
    return _scaled(p + 1, n, shrinks=True)


def _expm1(x: Value) -> Value:
    """`exp(x) - 1`, for `x` from -80 to 80."""
    p, n = _split_exp(x)
    return x.k.mad(p, _two_to(n), _two_to(n) - 1)


def _log1p(f: Value) -> Value:
    """`log(1 + f)`, for `f` from -1/2 to 1."""
    s = f / (f + 2)
    return f.k.mad(s, f.k.mad(s * s, series.atanh(s * s), -f), f)


def _split_log(x: Value) -> tuple[Value, Value]:
    """`m` within a factor sqrt(2) of 1, and a whole `e`, with `x = m * 2**e`."""
    k, digits, tiny = x.k, np.finfo(x.type).nmant, x < np.finfo(x.type).tiny
    bits = _signed(abs(k.where(tiny, x * 2.0**digits, x)))
    e = bits - _signed(k.constant(0.5**0.5, x.type)) >> digits
    return (bits - e * 2**digits).view(x.type), k.where(tiny, e - digits, e).cast(I32).cast(x.type)


def _log_limits(x: Value, usual: Value) -> Value:
    k = x.k
    usual = k.where(x < np.inf, usual, x)
    return k.where(x.eq(0), -np.inf, k.where(x < 0, np.nan, usual))


def log(x: Value) -> Value:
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
    rest = s_low * (z + 1) * 2 + term_low + first_low + second_low + cube * z * series.atanh_rest(z)
    return _sum(high, x.k.mad(e, _LN2_LOW, rest))


def power(x: Value, y: Value) -> Value:
    k = x.k
    if x.type == F64:
        return k.call("pow", x, y)
    high, low = _long_log(abs(x))
    exponent, error = _product(_log_limits(abs(x), high), y)
    error = k.where(abs(exponent) < 110, k.mad(low, y, error), 0)
    p, n = _split_exp(bounded(exponent, *_EXP_RANGE[F32]), error)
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
    rounded = k.mad(x, 2 / math.pi, _rounder(x))
    quadrant, r = unsigned(rounded) + quarter_turns, x
    for part in _HALF_PI[x.type]:
        r = k.fma(rounded - _rounder(x), -part, r)
    z = r * r
    sine, cosine = k.mad(r * z, series.sin(z), r), k.mad(z, series.cos(z), 1)
    sign = quadrant >> 1 << 8 * x.type.itemsize - 1
    near = (unsigned(k.where((quadrant & 1).eq(0), sine, cosine)) ^ sign).view(x.type)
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
    far = -_expm1(series.log_erfc(t - 1))
    return with_sign(k.where(t < 1, k.mad(t, series.erf(t * t), t), far), x)


def tanh(x: Value) -> Value:
    grown = _expm1(x.k.min(20, abs(x)) * 2)
    return with_sign(grown / (grown + 2), x)


def sigmoid(x: Value) -> Value:
    small = _decay(x)
    return x.k.where(x < 0, small, 1) / (small + 1)


def silu(x: Value) -> Value:
    k = x.k
    below = k.max(_EXP_RANGE[x.type][0] - 10, -abs(x))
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
    flat = k.fma(ratio, 0.4375, ratio * series.normal_tail((t - 3) / (t + 3)))
    tail = _scaled(k.fma(flat, p, flat), n, shrinks=True)
    near = k.mad(x * x, series.normal_middle(x * x), x * 0.5)
    return k.where(t < 0.75, near, k.where(x < 0, -tail, x - tail))
