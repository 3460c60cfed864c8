"""Which point to try next."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .host import host_lock
from .space import Point, Space
from .surrogate import Surrogate
from .trials import Row

METHODS = ("model", "random", "exhaustive")
_FIRST_RANDOM, _LEADERS = 3, 3
_POOL, _NEWCOMERS = 768, 32  # candidates; those drawn for each choice once it is full


def _name(point: Point) -> str:
    return repr(sorted(point.items()))


def _settings(row: Row, space: Space) -> Point:
    """A row as a point of the space, with the values that defaults filled in."""
    known = (row.get("config") or {}) | row["point"]
    return {name: known[name] for name in space.names if name in known}


def _position(values: Sequence[Any], value: Any) -> int:
    if isinstance(values, range) and not isinstance(value, int):  # `index` would try them all
        raise ValueError
    return values.index(value)


def _neighbours(point: Point, space: Space, rng: random.Random) -> Iterator[Point]:
    """Points that differ in one parameter, at every scale of distance, and some that do in two."""
    for grid in space.grids:
        with contextlib.suppress(KeyError, ValueError):  # it lies on another grid
            positions = {name: _position(values, point[name]) for name, values in grid.items()}
            base = {name: point[name] for name in grid}
            for name, values in grid.items():
                steps = 3, *(1 << k for k in range(len(values).bit_length()))
                near = (positions[name] + sign * step for step in steps for sign in (-1, 1))
                for value in (values[at] for at in near if 0 <= at < len(values)):
                    other = rng.choice(list(grid))
                    yield base | {name: value}
                    yield base | {other: rng.choice(grid[other]), name: value}


class _Guide:
    """Keeps a pool of candidates, random or near the leaders, and picks the most promising."""

    def __init__(
        self, space: Space, allows: Callable[[Point], bool], tried: set[str], seed: int
    ) -> None:
        self._space, self._allows, self._tried = space, allows, tried
        self._rng = random.Random(seed)
        self._model = Surrogate(space, self._rng)
        self._draws = map(space.__getitem__, space.shuffled(seed))
        self._pool: dict[str, tuple[Point, np.ndarray]] = {}
        self._pending: dict[str, np.ndarray] = {}
        self._climbed: set[str] = set()
        self._learnt = 0

    def _offer(self, points: Iterable[Point]) -> None:
        for point in points:
            if (name := _name(point)) not in self._tried and self._allows(point):
                self._pool[name] = point, self._model.axes(point)

    def _learn(self, rows: Sequence[Row]) -> None:
        for row in rows[self._learnt :]:
            self._pending.pop(_name(row["point"]), None)
            hardware = row.get("hardware"), rows[0].get("hardware")
            if row["status"] != "lost" and (None in hardware or hardware[0] == hardware[1]):
                self._model.add(_settings(row, self._space), row)
        self._learnt = len(rows)
        for leader in self._model.ranked()[:_LEADERS]:
            if (name := _name(leader.point)) not in self._climbed:
                self._climbed.add(name)
                self._offer(_neighbours(leader.point, self._space, self._rng))

    def _choose(self) -> str:
        names = list(self._pool)
        if len(self._model.seen) < _FIRST_RANDOM:
            return names[0]
        places = np.array([place for _, place in self._pool.values()])
        order = np.argsort(-self._model.gains(places, [*self._pending.values()]), kind="stable")
        for i in order[_POOL:]:
            del self._pool[names[i]]
        return names[order[0]]

    def points(self, rows: Sequence[Row]) -> Iterator[Point]:
        while True:
            with host_lock(alone=False):
                drawn = [*itertools.islice(self._draws, max(_POOL - len(self._pool), _NEWCOMERS))]
                self._offer(drawn)
                self._learn(rows)
                name = self._choose() if self._pool else None
            if name:
                point, self._pending[name] = self._pool.pop(name)
                self._tried.add(name)
                yield point
            elif not drawn:
                return
            elif _name(drawn[0]) not in self._tried:
                yield drawn[0]  # a restricted one, so that the caller can look at its clock


def search(
    space: Space, rows: Sequence[Row], allows: Callable[[Point], bool], method: str, seed: int
) -> Iterator[Point]:
    """Each allowed point once, unless `rows` has it. The caller adds its results to `rows`."""
    tried = {_name(_settings(row, space)) for row in rows}
    if method == "model" and space.names:
        yield from _Guide(space, allows, tried, seed).points(rows)
    order = range(space.size) if method == "exhaustive" else space.shuffled(seed)
    yield from (point for point in map(space.__getitem__, order) if _name(point) not in tried)
