"""Search spaces. A point is computed from its number, so a space of any size costs nothing."""

from __future__ import annotations

import bisect
import itertools
import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias

import numpy as np

from ..errors import BadType, BadValue

Point: TypeAlias = dict[str, Any]
Grid: TypeAlias = dict[str, Sequence[Any]]
MOST_LISTED = 10**6  # values of one parameter, unless they are a range


class Values(dict[str, Any]):
    """What restrictions and grids receive: `p["TILE"]` and `p.TILE` both work."""

    def __missing__(self, name: str) -> Any:
        raise Unset(name, self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]


class Unset(BadValue, KeyError):
    def __str__(self) -> str:
        name, given = self.args
        return f"parameter {name!r} has no value; those set are: {', '.join(given) or 'none'}"


def as_restrictions(given: Any) -> tuple[Callable[..., Any], ...]:
    rules = tuple(given) if isinstance(given, list | tuple) else () if given is None else (given,)
    for rule in rules:
        if not callable(rule):
            raise BadType(f"a restriction is a function such as `lambda p: p.A < 9`; got {rule!r}")
    return rules


def plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _values(name: Any, given: Any) -> Sequence[Any]:
    if not isinstance(name, str):
        raise BadType(f"a parameter's name is a string; got {name!r}")
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        given = [given]
    most = sys.maxsize if isinstance(given, range) else MOST_LISTED
    if not isinstance(given, range):
        listed = list(map(plain, itertools.islice(given, most + 1)))
        given = sorted(listed, key=repr) if isinstance(given, Set) else listed
    if given[most:]:
        raise BadValue(
            f"parameter {name!r} has too many values: a list may have {MOST_LISTED:,}, "
            "and a range 2**63 - 1"
        )
    if not given:
        raise BadValue(f"parameter {name!r} has no values to try")
    return given


def _grid(given: Any) -> Grid:
    if not isinstance(given, Mapping):
        raise BadType(
            f"a space maps names to lists of values, as in {{'TILE': [4, 8]}}; got {given!r}"
        )
    return {name: _values(name, values) for name, values in given.items()}


class Space:
    """Every combination in one mapping of names to values, or in each of a list of them."""

    def __init__(self, given: Any, is_slow: Callable[[str], bool] = bool) -> None:
        """The parameters that `is_slow` picks change least often."""
        grids = list(map(_grid, given if isinstance(given, list | tuple) else [given]))
        if not grids:
            raise BadValue("the space is an empty list; {} stands for the defaults")
        self.names = list(dict.fromkeys(name for grid in grids for name in grid))
        self.grids = [dict(sorted(g.items(), key=lambda kv: not is_slow(kv[0]))) for g in grids]
        sizes = (math.prod(map(len, grid.values())) for grid in grids)
        self._starts = [0, *itertools.accumulate(sizes)]
        self.size = self._starts[-1]

    def __getitem__(self, number: int) -> Point:
        which = bisect.bisect_right(self._starts, number) - 1
        number, point = number - self._starts[which], {}
        for name, values in reversed(self.grids[which].items()):
            number, digit = divmod(number, len(values))
            point[name] = values[digit]
        return dict(reversed(point.items()))

    def shuffled(self, seed: int) -> Iterator[int]:
        """Each point's number once, in random order, and in constant memory."""
        bits, rng = max(self.size.bit_length(), 8), random.Random(seed)
        keys = [(rng.getrandbits(bits) | 1, rng.getrandbits(bits)) for _ in range(4)]
        for number in range(1 << bits):
            for odd, shift in keys:  # each step can be undone, so no two numbers meet
                number = (number * odd + shift) % (1 << bits)
                number ^= number >> bits // 2
            if number < self.size:
                yield number
