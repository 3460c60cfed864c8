"""Checks of the numbers that the measuring functions take."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

from ..errors import BadType, BadValue


def as_seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise BadType(f"{name} is a number of seconds; got {value!r}")
    if not float(value) > 0:
        raise BadValue(f"{name} must be more than 0 seconds; got {value!r}")
    return float(value)


def as_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_whole and least <= value <= most):
        limit = f" to {most:,}" if most < math.inf else ""
        raise BadValue(f"{name} is a whole number from {least}{limit}; got {value!r}")
    return int(value)


def as_amount(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise BadValue(f"{name} is a number of 0 or more; got {value!r}")
    return float(value)
