"""The elementwise functions, and the decorator that fuses them."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from ..backends.formula import Formula, single
from ..backends.operations import EASY_POWERS, OPERATIONS
from ..errors import BadType, BadValue, Overflow
from .apply import Config, apply
from .trace import trace

Function = Callable[..., Any]


def _named(function: Function, name: str, doc: str) -> Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _unary(name: str, doc: str) -> Function:
    formula = single(name, 1)

    def function(x: Any, *, dtype: Any = None, out: Any = None, config: Config = None) -> Any:
        return apply(formula, (x,), dtype, out, config)

    return _named(function, name, doc)


def _binary(name: str, doc: str) -> Function:
    formula, compares = single(name, 2), OPERATIONS[name].rule == "compare"

    def function(
        a: Any, b: Any, *, dtype: Any = None, out: Any = None, config: Config = None
    ) -> Any:
        try:
            return apply(formula, (a, b), dtype, out, config)
        except Overflow:  # an integer beyond the other operand's range compares as infinity does
            if not compares or type(a) is type(b):
                raise
            far = [(math.inf if x > 0 else -math.inf) if type(x) is int else x for x in (a, b)]
            return apply(formula, far, dtype, out, config)

    return _named(function, name, doc)


add = _binary("add", "`a + b`. Integers wrap.")
subtract = _binary("subtract", "`a - b`. Integers wrap.")
divide = _binary("divide", "`a / b`, as a float.")
floor_divide = _binary("floor_divide", "`a // b`. An integer over zero gives 0.")
remainder = _binary("remainder", "`a % b`, with the sign of `b`.")
trunc_divide = _binary("trunc_divide", "`a / b` rounded toward zero: TOSA's INTDIV.")
squared_difference = _binary("squared_difference", "`(a - b) ** 2`.")
maximum = _binary("maximum", "The larger operand; NaN if either is.")
minimum = _binary("minimum", "The smaller operand; NaN if either is.")
fmax = _binary("fmax", "The larger operand, ignoring a NaN.")
fmin = _binary("fmin", "The smaller operand, ignoring a NaN.")
equal = _binary("equal", "`a == b`.")
not_equal = _binary("not_equal", "`a != b`.")
less = _binary("less", "`a < b`.")
less_equal = _binary("less_equal", "`a <= b`.")
greater = _binary("greater", "`a > b`.")
greater_equal = _binary("greater_equal", "`a >= b`.")
isnan = _unary("isnan", "Whether `x` is NaN.")
logical_and = _binary("logical_and", "Whether neither operand is zero.")
logical_or = _binary("logical_or", "Whether either operand is not zero.")
logical_xor = _binary("logical_xor", "Whether just one operand is zero.")
logical_not = _unary("logical_not", "Whether `x` is zero.")
bitwise_and = _binary("bitwise_and", "`a & b`.")
bitwise_or = _binary("bitwise_or", "`a | b`.")
bitwise_xor = _binary("bitwise_xor", "`a ^ b`.")
invert = bitwise_not = _unary("invert", "`~x`.")
left_shift = _binary("left_shift", "`a << b`. A negative or oversized shift gives 0.")
logical_right_shift = _binary("logical_right_shift", "`a >> b`, filling with zeros.")
clz = _unary("clz", "The number of leading zero bits.")
abs = absolute = _unary("abs", "The magnitude.")
negative = _unary("negative", "`-x`.")
positive = _unary("positive", "`+x`: a copy of the values.")
square = _unary("square", "`x * x`.")
ceil = _unary("ceil", "`x` rounded up.")
floor = _unary("floor", "`x` rounded down.")
trunc = _unary("trunc", "`x` rounded toward zero.")
rint = _unary("rint", "The nearest integer, with ties to even.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.")
reciprocal = _unary("reciprocal", "`1 / x`, as a float.")
exp = _unary("exp", "`e ** x`.")
log = _unary("log", "The natural logarithm.")
sin = _unary("sin", "The sine of radians.")
cos = _unary("cos", "The cosine of radians.")
erf = _unary("erf", "The error function.")
tanh = _unary("tanh", "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
relu = _unary("relu", "`maximum(x, 0)`.")
softplus = _unary("softplus", "`log(1 + exp(x))`.")
gelu = _unary("gelu", "`x * (1 + erf(x / sqrt(2))) / 2`.")
silu = _unary("silu", "`x * sigmoid(x)`.")
hard_swish = _unary("hard_swish", "`x * clip(x + 3, 0, 6) / 6`.")

_MULTIPLY, _POWER, _SHIFT, _ROUNDING_SHIFT, _LEAKY_RELU, _ELU = (
    single(name, 2)
    for name in ("multiply", "power", "right_shift", "rounding_right_shift", "leaky_relu", "elu")
)
_EASY_POWERS = {exponent: single(f"power_of_{exponent}", 2) for exponent in EASY_POWERS}
_SHIFTED_PRODUCT, _CLIP, _WHERE = (single(name, 3) for name in ("shifted_product", "clip", "where"))


def multiply(
    a: Any, b: Any, *, shift: int | None = None,
    dtype: Any = None, out: Any = None, config: Config = None,
) -> Any:  # fmt: skip
    """`a * b`. With `shift`, TOSA's MUL: a 64-bit product, shifted with ties going up, as int32."""
    if shift is None:
        return apply(_MULTIPLY, (a, b), dtype, out, config)
    if shift not in range(64):
        raise BadValue(f"shift is an integer from 0 to 63; got {shift!r}")
    return apply(_SHIFTED_PRODUCT, (a, b, range(64).index(shift)), dtype, out, config)


def power(a: Any, b: Any, *, dtype: Any = None, out: Any = None, config: Config = None) -> Any:
    """`a ** b`. For integers, a negative exponent gives the true power, truncated."""
    if type(b) is int and b == 2:
        return square(a, dtype=dtype, out=out, config=config)
    formula = _EASY_POWERS.get(b, _POWER) if isinstance(b, int | float) else _POWER
    return apply(formula, (a, b), dtype, out, config)


def right_shift(
    a: Any, b: Any, *, round: bool = False,
    dtype: Any = None, out: Any = None, config: Config = None,
) -> Any:  # fmt: skip
    """`a >> b`, keeping the sign. With `round`, to the nearest integer, and ties go up."""
    return apply(_ROUNDING_SHIFT if round else _SHIFT, (a, b), dtype, out, config)


def leaky_relu(
    x: Any, negative_slope: Any = 0.01, *, dtype: Any = None, out: Any = None, config: Config = None
) -> Any:
    """`x`, times `negative_slope` where it is negative."""
    return apply(_LEAKY_RELU, (x, negative_slope), dtype, out, config)


def elu(
    x: Any, alpha: Any = 1.0, *, dtype: Any = None, out: Any = None, config: Config = None
) -> Any:
    """`x`, or `alpha * (exp(x) - 1)` where it is negative."""
    return apply(_ELU, (x, alpha), dtype, out, config)


def clip(
    x: Any, min: Any = None, max: Any = None, *,
    dtype: Any = None, out: Any = None, config: Config = None,
) -> Any:  # fmt: skip
    """`minimum(maximum(x, min), max)`. A bound of None is left out."""
    if min is not None and max is not None:
        return apply(_CLIP, (x, min, max), dtype, out, config)
    if min is None and max is None:
        return positive(x, dtype=dtype, out=out, config=config)
    function, bound = (minimum, max) if min is None else (maximum, min)
    return function(x, bound, dtype=dtype, out=out, config=config)


def where(
    condition: Any, a: Any, b: Any, *, dtype: Any = None, out: Any = None, config: Config = None
) -> Any:
    """`a` where the condition is not zero, and `b` elsewhere."""
    return apply(_WHERE, (condition, a, b), dtype, out, config)


class Fused:
    """A function that was traced once, and runs as one kernel. It takes dtype, out and config."""

    def __init__(self, function: Function) -> None:
        self._function, self._signature = function, inspect.signature(function)
        parameters = self._signature.parameters.values()
        variadic = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
        if variadic or not parameters or {"dtype", "out", "config"} & {p.name for p in parameters}:
            raise BadType(
                "an elementwise function takes a fixed number of operands, at least one, and none "
                f"is called dtype, out or config; got {self._signature}"
            )
        self._arity = len(parameters)
        self._positional = sum(p.kind != p.KEYWORD_ONLY for p in parameters)
        functools.update_wrapper(self, function, updated=())

    @functools.cached_property
    def formula(self) -> Formula:
        keywords = list(self._signature.parameters)[self._positional :]

        @functools.wraps(self._function)
        def positional(*values: Any) -> Any:
            named = dict(zip(keywords, values[self._positional :], strict=True))
            return self._function(*values[: self._positional], **named)

        return trace(positional, self._arity)

    def __call__(
        self, *values: Any, dtype: Any = None, out: Any = None, config: Config = None, **named: Any
    ) -> Any:
        if named or not len(values) == self._arity == self._positional:
            try:
                bound = self._signature.bind(*values, **named)
            except TypeError as error:
                raise BadType(f"{self.formula.name}{self._signature}: {error}") from None
            bound.apply_defaults()
            values = tuple(bound.arguments.values())
        return apply(self.formula, values, dtype, out, config)

    def __getstate__(self) -> dict[str, Any]:
        """The formula travels in place of the function, which another process may not find."""
        state = {"formula": self.formula} | vars(self)
        return {name: v for name, v in state.items() if name not in ("_function", "__wrapped__")}

    def __repr__(self) -> str:
        return f"<elementwise function {getattr(self, '__name__', '')}{self._signature}>"


def elementwise(function: Function) -> Fused:
    """Fuse a function of elementwise operations into one pass, for any dtypes and device.

    It is traced on its first call, and numbers that it reads from outside are fixed then. Pass
    those that change as arguments: that costs no recompilation.
    """
    if not callable(function):
        raise BadType(f"tk.elementwise decorates a function; got {function!r}")
    return Fused(function)


def activation(function: str | Function) -> Formula:
    """The formula of a function of one operand, or of the toolkit's function of that name."""
    if isinstance(function, str | Fused) or getattr(function, "__module__", None) == __name__:
        return _lasting_activation(function)
    return _activation(function)


def _activation(function: Any) -> Formula:
    if isinstance(function, str):
        function = globals().get(function.lower()) if function.lower() in OPERATIONS else function
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        raise (BadValue if isinstance(function, str) else BadType)(
            "an activation is a name such as 'relu', 'gelu' or 'silu', or an elementwise function "
            f"of one operand; got {function!r}"
        ) from None
    return trace(function, 1)


_lasting_activation = functools.lru_cache(maxsize=256)(_activation)
