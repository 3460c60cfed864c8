"""Checks of the options that public functions take."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from .errors import BadType, BadValue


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


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in tuple(choices):  # by equality, as the value may have no hash
        raise BadValue(f"{name} is one of {', '.join(map(repr, choices))}; got {value!r}")


def several(value: Any) -> list[Any]:
    """An option that takes one value or many."""
    return [value] if isinstance(value, str | type) or not np.iterable(value) else list(value)
