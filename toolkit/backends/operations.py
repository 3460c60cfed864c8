"""The table of elementwise operations: a type rule, a kernel and a numpy reference for each."""

from __future__ import annotations

import math as host_math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from ..kernel import F64, I64, Value, math
from ..kernel.value import unsigned
from . import integer

Kernel = Callable[..., Value]
Reference = Callable[..., Any]
Rule = Literal[
    "number",  # operands and result have the promoted type
    "arithmetic",  # the same, but bool counts as int8
    "real",  # integers become the smallest float that holds them
    "quotient",  # integers become float64
    "compare",  # promoted operands, and a bool
    "logical",  # all bool
    "bits",  # integers or bool
    "shift",  # integers
    "word",  # integers, whose width matters
    "select",  # a bool, then numbers
    "fixed",  # integers keep their types; the result has 32 bits or more
]


class Operation(NamedTuple):
    rule: Rule
    kernel: Kernel
    reference: Reference


def _either(floats: Kernel, integers: Kernel = lambda x: x) -> Kernel:
    return lambda *args: (floats if args[0].type.kind == "f" else integers)(*args)


def _rounding(mode: str) -> Kernel:
    return _either(lambda x: math.to_integer(x, mode))


def _comparison(compare: Callable[[Value, Any], Value]) -> Kernel:
    def apply(a: Value, b: Value) -> Value:
        if a.type == b.type:
            return compare(a, b)
        left, right = unsigned(a), unsigned(b)  # no type holds int64 and uint64
        return a.k.where((a < 0) | (b < 0), compare(a.cast(F64), b.cast(F64)), compare(left, right))

    return apply


def _maximum(a: Value, b: Value) -> Value:
    return a.k.where(math.isnan(a), a, a.k.max(a, b))


def _minimum(a: Value, b: Value) -> Value:
    return a.k.where(math.isnan(a), a, a.k.min(a, b))


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's floored quotient and remainder of floats, from the exact truncated remainder."""
    k, rest = a.k, math.fmod(a, b)
    crosses = rest.ne(0) & ((rest < 0) ^ (b < 0))
    nearly = (a - rest) / b - crosses.cast(a.type)
    floor = k.call("floor", nearly)
    quotient = math.with_sign(abs(k.where(nearly - floor > 0.5, floor + 1, floor)), a / b)
    rest = math.with_sign(abs(k.where(crosses, rest + b, rest)), b)
    return k.where(b.eq(0), a / b, quotient), rest


def _square(x: Value) -> Value:
    return integer.multiply(x, x)


def _hard_swish(x: Value) -> Value:
    return x.k.where(x > 3, x, x.k.max(-3, x) * x.k.max(0, x + 3) / 6)


def _wide(function: Reference) -> Reference:
    """Computed in float64, and rounded afterwards."""
    return lambda *arrays: function(*(array.astype(F64) for array in arrays))


def _each(function: Callable[[float], float]) -> Reference:
    """Three times as fast as `np.vectorize`."""
    return lambda x: np.fromiter(map(function, x.ravel().data), F64, x.size).reshape(x.shape)


_erf, _erfc = _each(host_math.erf), _each(host_math.erfc)


def _logistic(x: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return np.float_power(a, b)
    return np.where(b < 0, np.where(abs(a) == 1, a ** (b % 2), 0), a ** np.maximum(b, 0))


def _root(x: Value) -> Value:
    """As `pow` has it: never negative."""
    return x.k.where(x.eq(-np.inf), np.inf, x.k.call("sqrt", x) + 0)


EASY_POWERS: dict[float, Kernel] = {
    -1: lambda x: 1 / x, -0.5: lambda x: 1 / _root(x), 0.5: _root, 1: lambda x: x,
    2: _square, 3: lambda x: x * x * x, 4: lambda x: _square(x * x),
}  # fmt: skip


def _easy_power(exponent: float) -> tuple[Rule, Kernel, Reference]:
    """The exponent is still an operand, since it has a say in the result's type."""
    return "arithmetic", _either(lambda x, _: EASY_POWERS[exponent](x), integer.power), _power


def _trunc_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _unsigned(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def _clz(x: np.ndarray) -> np.ndarray:
    return sum((_unsigned(x) >> bit == 0 for bit in range(8 * x.itemsize)), np.zeros_like(x))


def _rounded_shift(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(b == 0, a, (a >> b) + (a >> b - 1 & 1))


def _rescale(double: bool) -> Operation:
    def kernel(x: Value, multiplier: Value, shift: Value, before: Value, after: Value) -> Value:
        centred = x.cast(before.type) - before if x.type.itemsize < 4 else x
        return integer.rescale(centred, multiplier, shift, double) + after.cast(I64)

    def reference(*arrays: np.ndarray) -> np.ndarray:
        exact = I64 if np.can_cast(arrays[0].dtype, "i4") else object
        x, multiplier, shift, before, after = (array.astype(exact) for array in arrays)
        half = (1 << shift - 1) + np.where(x < before, -(2**30), 2**30) * (double & (shift > 31))
        return np.clip((x - before) * multiplier + half >> shift, -(2**33), 2**33) + after

    return Operation("fixed", kernel, reference)


def _table(x: np.ndarray, entries: np.ndarray) -> np.ndarray:
    if x.itemsize == 1:
        return entries[x.astype(I64) + 128]
    return np.interp(x, np.arange(-32768, 32769, 128), entries) * 128


_ROWS: dict[str, tuple[Rule, Kernel, Reference]] = {
    "add": ("number", integer.add, np.add),
    "subtract": ("arithmetic", integer.subtract, np.subtract),
    "multiply": ("number", integer.multiply, np.multiply),
    "divide": ("quotient", operator.truediv, np.divide),
    "floor_divide": (
        "arithmetic", _either(lambda a, b: _divmod(a, b)[0], integer.floor_divide), np.floor_divide,
    ),
    "remainder": (
        "arithmetic", _either(lambda a, b: _divmod(a, b)[1], integer.remainder), np.remainder,
    ),
    "trunc_divide": (
        "arithmetic", _either(lambda a, b: a.k.call("trunc", a / b), integer.trunc_divide),
        _trunc_divide,
    ),
    "power": ("arithmetic", _either(math.power, integer.power), _power),
    **{f"power_of_{exponent}": _easy_power(exponent) for exponent in EASY_POWERS},
    "square": ("arithmetic", _square, np.square),
    "squared_difference": (
        "arithmetic", lambda a, b: _square(integer.subtract(a, b)), lambda a, b: np.square(a - b),
    ),
    "maximum": ("number", _maximum, np.maximum),
    "minimum": ("number", _minimum, np.minimum),
    "fmax": ("number", lambda a, b: a.k.where(math.isnan(b), a, a.k.max(a, b)), np.fmax),
    "fmin": ("number", lambda a, b: a.k.where(math.isnan(b), a, a.k.min(a, b)), np.fmin),
    "clip": ("number", lambda x, low, high: _minimum(_maximum(x, low), high), np.clip),
    "where": ("select", lambda condition, a, b: a.k.where(condition, a, b), np.where),
    "equal": ("compare", _comparison(Value.eq), np.equal),
    "not_equal": ("compare", _comparison(Value.ne), np.not_equal),
    "less": ("compare", _comparison(operator.lt), np.less),
    "less_equal": ("compare", _comparison(operator.le), np.less_equal),
    "greater": ("compare", _comparison(operator.gt), np.greater),
    "greater_equal": ("compare", _comparison(operator.ge), np.greater_equal),
    "isnan": ("compare", math.isnan, np.isnan),
    "logical_and": ("logical", operator.and_, np.logical_and),
    "logical_or": ("logical", operator.or_, np.logical_or),
    "logical_xor": ("logical", operator.xor, np.logical_xor),
    "logical_not": ("logical", operator.invert, np.logical_not),
    "bitwise_and": ("bits", operator.and_, np.bitwise_and),
    "bitwise_or": ("bits", operator.or_, np.bitwise_or),
    "bitwise_xor": ("bits", operator.xor, np.bitwise_xor),
    "invert": ("bits", operator.invert, np.invert),
    "left_shift": ("shift", integer.left_shift, np.left_shift),
    "right_shift": ("shift", integer.right_shift, np.right_shift),
    "rounding_right_shift": ("shift", integer.rounding_right_shift, _rounded_shift),
    "logical_right_shift": (
        "word", integer.logical_right_shift, lambda a, b: _unsigned(a) >> _unsigned(b),
    ),
    "clz": ("word", lambda x: x.k.call("clz", x), _clz),
    "abs": ("number", _either(abs, integer.absolute), np.abs),
    "negative": ("arithmetic", integer.negative, np.negative),
    "positive": ("number", lambda x: x, lambda x: x),
    "ceil": ("number", _rounding("ceil"), lambda x: np.ceil(x) if x.dtype.kind == "f" else x),
    "floor": ("number", _rounding("floor"), lambda x: np.floor(x) if x.dtype.kind == "f" else x),
    "trunc": ("number", _rounding("trunc"), lambda x: np.trunc(x) if x.dtype.kind == "f" else x),
    "rint": ("real", _rounding("even"), np.rint),
    "sqrt": ("real", lambda x: x.k.call("sqrt", x), np.sqrt),
    "rsqrt": ("real", lambda x: 1 / x.k.call("sqrt", x), lambda x: 1 / np.sqrt(x)),
    "reciprocal": ("quotient", lambda x: 1 / x, np.reciprocal),
    "exp": ("real", math.exp, _wide(np.exp)),
    "log": ("real", math.log, _wide(np.log)),
    "sin": ("real", math.sin, _wide(np.sin)),
    "cos": ("real", math.cos, _wide(np.cos)),
    "erf": ("real", math.erf, _wide(_erf)),
    "tanh": ("real", math.tanh, _wide(np.tanh)),
    "sigmoid": ("real", math.sigmoid, _wide(_logistic)),
    "relu": ("number", lambda x: x.k.max(0, x), lambda x: np.maximum(x, 0)),
    "leaky_relu": (
        "real", lambda x, slope: x.k.where(x < 0, x * slope, x),
        lambda x, slope: np.where(x < 0, x * slope, x),
    ),
    "elu": ("real", math.elu, _wide(lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x))),
    "softplus": ("real", math.softplus, _wide(lambda x: np.logaddexp(x, 0))),
    "gelu": ("real", math.gelu, _wide(lambda x: np.maximum(x, -40) / 2 * _erfc(-x / 2**0.5))),
    "silu": ("real", math.silu, _wide(lambda x: np.maximum(x, -800) * _logistic(x))),
    "hard_swish": (
        "real", _hard_swish,
        lambda x: np.where(x > 3, x, np.maximum(x, -3) * np.maximum(x + 3, 0) / 6),
    ),
    "shifted_product": (
        "fixed", integer.shifted_product,
        lambda a, b, shift: _rounded_shift(a.astype(I64) * b, shift.astype(I64)),
    ),
    "rescale_single": _rescale(double=False),
    "rescale_double": _rescale(double=True),
    "table": ("fixed", integer.table, _table),
}  # fmt: skip
OPERATIONS = {name: Operation(*row) for name, row in _ROWS.items()}
