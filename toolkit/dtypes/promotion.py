"""The type that holds the values of several others: numpy's rule, extended to the small types."""

from __future__ import annotations

from .scalar import FLOAT64, SCALARS, Scalar

_INTEGERS = [SCALARS[f"{sign}int{bits}"] for bits in (8, 16, 32, 64) for sign in ("", "u")]
_FLOATS = [SCALARS[f"float{bits}"] for bits in (16, 32)]


def holds(wide: Scalar, narrow: Scalar) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if wide is narrow or narrow.kind == "b":
        return True
    if wide.kind != "f":
        return narrow.is_integer and wide.min <= narrow.min and narrow.max <= wide.max
    if narrow.is_integer:
        return narrow.max < 2 / wide.eps and narrow.max < wide.max
    return wide.eps <= narrow.eps and narrow.max <= wide.max


def promote(*types: Scalar) -> Scalar:
    """One of `types` if it holds the rest; else the smallest of numpy's that does, or float64."""
    ladder = _FLOATS if any(each.kind == "f" for each in types) else _INTEGERS
    fitting = (wide for wide in (*types, *ladder) if all(holds(wide, each) for each in types))
    return next(fitting, FLOAT64)
