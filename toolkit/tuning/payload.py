"""What travels to a worker: a case, and the trials on it."""

from __future__ import annotations

import functools
import hashlib
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle

from ..errors import BadType
from .checks import Expected
from .operands import Operand


def pickled(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise BadType(
            f"the call cannot be sent to a worker ({error}); isolate=False runs it here"
        ) from error


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Trial(NamedTuple):
    """What differs between the calls on one case."""

    keywords: dict[str, Any]
    threads: int | None
    isa: str | None


@dataclass
class Case:
    """All that a worker needs. Arguments are keyed by position or by name."""

    function: Any
    arguments: dict[int | str, Any]
    outputs: tuple[int | str, ...]
    updates: tuple[int | str, ...]
    expected: list[Expected] | None
    unconverted: list[Expected] | None  # the result before `format` or `input_dtype` lost bits
    tolerance: float | None
    depth: int | None  # the length of the sums, where the toolkit knows it
    device: str
    flops: float | None
    label: str
    key: str = ""

    @property
    def views(self) -> list[Any]:
        """The positional arguments, read-only and on the host."""
        given = (value for name, value in self.arguments.items() if isinstance(name, int))
        return [x.over(x.raw, "cpu") if isinstance(x, Operand) else x for x in given]

    @functools.cached_property
    def pickled(self) -> bytes:
        return pickled(self)
