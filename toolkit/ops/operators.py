"""Python's operators and numpy's ufuncs, on tensors and on traced values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends.operations import OPERATIONS
from ..tensor import Tensor
from . import elementwise
from .trace import Traced

Method = Callable[..., Any]
_OPERANDS = (Tensor, float, int, Traced, np.ndarray, np.generic, list, tuple)
_ARITHMETIC = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide",
    "floordiv": "floor_divide", "mod": "remainder", "pow": "power", "and": "bitwise_and",
    "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift",
}  # fmt: skip
_COMPARISONS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip
_UNARY = {"neg": "negative", "pos": "positive", "abs": "abs", "invert": "invert"}


def _forward(function: Method) -> Method:
    return lambda a, b: function(a, b) if isinstance(b, _OPERANDS) else NotImplemented


def _reflected(function: Method) -> Method:
    return lambda b, a: function(a, b) if isinstance(a, _OPERANDS) else NotImplemented


def _in_place(function: Method) -> Method:
    return lambda a, b: function(a, b, out=a) if isinstance(b, _OPERANDS) else NotImplemented


def _array_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """The toolkit's function of that name, or else numpy's own on the decoded values."""
    name, outs = ufunc.__name__.replace("absolute", "abs"), options.get("out", (None,))
    if method == "__call__" and options.keys() <= {"dtype", "out"}:
        if name in OPERATIONS:
            return getattr(elementwise, name)(*inputs, dtype=options.get("dtype"), out=outs[0])
        if name == "matmul":
            from .matmul import matmul

            return matmul(*inputs, dtype=options.get("dtype"), out=outs[0])
    if any(isinstance(out, Tensor) for out in outs) or method == "at" and inputs[0] is self:
        return NotImplemented
    options = {name: _decoded(value) for name, value in options.items()}
    return getattr(ufunc, method)(*map(_decoded, inputs), **options)


def _decoded(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Tensor | Traced) else value


def attach() -> None:
    """Tensors keep their hash, which goes by identity."""
    methods: dict[str, Method] = {"array_ufunc": _array_ufunc}
    for symbol, name in (_ARITHMETIC | _COMPARISONS).items():
        methods[symbol] = _forward(getattr(elementwise, name))
    for symbol, name in _ARITHMETIC.items():
        methods[f"r{symbol}"] = _reflected(getattr(elementwise, name))
        setattr(Tensor, f"__i{symbol}__", _in_place(getattr(elementwise, name)))
    methods |= {symbol: getattr(elementwise, name) for symbol, name in _UNARY.items()}
    for symbol, method in methods.items():
        for kind in (Tensor, Traced):
            setattr(kind, f"__{symbol}__", method)
