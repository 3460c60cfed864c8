"""Which point to try next."""

from __future__ import annotations

import collections
import itertools
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .host import host_lock
from .space import Grid, Point, Space
from .trials import Row

METHODS = ("model", "random", "exhaustive")
_FIRST_RANDOM, _DRAWS, _CLIMBERS = 2, 256, 3
_EXHAUSTIBLE = 20_000
_MOST_OBSERVED = 80  # BLAS solves this on one thread, so none is left spinning beside a timing
_NOISE, _BOLDNESS = 0.01, 1.0
_PATIENCE = 8  # tries without a gain, after which every other one is a leap


def _name(point: Point) -> str:
    return repr(sorted(point.items()))


def settings_of(row: Row, space: Space) -> Point:
    """A row as a point of the space, with the values that defaults filled in."""
    known = (row.get("config") or {}) | row["point"]
    return {name: known[name] for name in space.names if name in known}


class _Axes:
    """Points as coordinates: sizes from 0 to 1 on a log scale, and other values as labels."""

    def __init__(self, space: Space) -> None:
        self._names, self._spans = space.names, {}
        self._labels: dict[str, int] = {}
        for name in space.names:
            lists = (grid.get(name, ()) for grid in space.grids)
            values = [v for x in lists for v in ((x[0], x[-1]) if isinstance(x, range) else x)]
            if all(isinstance(value, int | float) and math.isfinite(value) for value in values):
                low, high = math.asinh(2 * min(values)), math.asinh(2 * max(values))
                self._spans[name] = low, high - low or 1

    def _coordinate(self, name: str, value: Any) -> float:
        if name in self._spans and isinstance(value, int | float):
            low, width = self._spans[name]
            return (math.asinh(2 * value) - low) / width
        return 2 + self._labels.setdefault(repr(value), len(self._labels))

    def __call__(self, points: Sequence[Point]) -> np.ndarray:
        return np.array([[self._coordinate(n, p.get(n)) for n in self._names] for p in points])


def _gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.minimum(np.abs(a[:, None] - b), 1)


def _likeness(gaps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.exp(-np.einsum("ijd,d->ij", gaps, weights))  # rough, as kernels' times are


class _Model:
    """A Gaussian process over the ranks of times, which learns how much each parameter matters."""

    def __init__(self, dimensions: int, rng: random.Random) -> None:
        self._weights, self._rng = np.full(dimensions, 0.5), rng

    def _misfit(self, weights: np.ndarray, gaps: np.ndarray, y: np.ndarray) -> float:
        matrix = _likeness(gaps, weights) + _NOISE * np.eye(len(y))
        scale = max(y @ np.linalg.solve(matrix, y), 1e-12)
        prior = np.sum(np.log(weights / 0.5) ** 2) / 4
        return len(y) * math.log(scale) + np.linalg.slogdet(matrix)[1] + prior

    def promise(self, x: np.ndarray, y: np.ndarray, pending: Any, new: np.ndarray) -> np.ndarray:
        """An optimistic guess at each new point's value. Pending ones are no longer unexplored."""
        # Ranks tell the leaders apart, however slow the rest are.
        ranks = ((y[:, None] > y).sum(1) + (y[:, None] == y).sum(1) / 2) / len(y)
        y, gaps = np.array([*map(statistics.NormalDist().inv_cdf, ranks)]), _gaps(x, x)
        least = self._misfit(self._weights, gaps, y)
        for d in self._rng.sample(range(len(self._weights)), min(len(self._weights), 8)):
            for factor in (3, 1 / 3):
                trial = self._weights.copy()
                trial[d] *= factor
                if (misfit := self._misfit(trial, gaps, y)) < least:
                    self._weights, least = trial, misfit
                    break
        known = np.concatenate([x, pending]) if len(pending) else x
        matrix = _likeness(_gaps(known, known), self._weights) + _NOISE * np.eye(len(known))
        across, n = _likeness(_gaps(new, known), self._weights), len(y)
        shares = np.linalg.solve(matrix[:n, :n], y)
        explained = (np.einsum("ij,jk->ik", across, np.linalg.inv(matrix)) * across).sum(1)
        doubt = np.sqrt(np.maximum(1 - explained, 0) * (y @ shares) / n)
        return np.einsum("ij,j", across[:, :n], shares) - _BOLDNESS * doubt


def _home(point: Point, space: Space) -> Grid:
    """The grid that a point lies on, if any."""
    on = (g for g in space.grids if all(n in point and point[n] in x for n, x in g.items()))
    return next(on, {})


def _neighbours(point: Point, space: Space, rng: random.Random) -> Iterator[Point]:
    """The points that differ in one parameter, and some that differ in two."""
    grid = _home(point, space)
    base = {name: point[name] for name in grid}
    for name, values in grid.items():
        at = values.index(base[name])
        for value in values[max(at - 3, 0) : at + 4]:
            other = rng.choice(list(grid))
            yield base | {name: value}
            yield base | {other: rng.choice(grid[other]), name: value}


def _leaps(points: Sequence[Point], space: Space, rng: random.Random) -> Iterator[Point]:
    """Good points with about half their values drawn anew: a model cannot see behind a cliff."""
    for point in rng.choices(points, k=16):
        if grid := _home(point, space):
            yield {n: rng.choice(x) if rng.random() < 0.5 else point[n] for n, x in grid.items()}


def _observed(rows: Sequence[Row]) -> list[tuple[Row, float]]:
    """Log times on the usual hardware. A failure counts as the slowest; a refusal does not."""
    tried = [row for row in rows if row["status"] not in ("invalid", "lost")]
    usual = collections.Counter(row.get("hardware") for row in tried).most_common(1)
    tried = [row for row in tried if row.get("hardware") == usual[0][0]]
    worst = max((row["seconds"] for row in tried if "seconds" in row), default=1)
    pairs = [(row, math.log(max(row.get("seconds", worst), 1e-12))) for row in tried]
    pairs.sort(key=lambda pair: pair[1])
    half = _MOST_OBSERVED // 2
    return pairs[:half] + sorted(pairs[half:], key=lambda pair: -pair[0]["number"])[:half]


def search(
    space: Space, rows: Sequence[Row], allows: Callable[[Point], bool], method: str, seed: int
) -> Iterator[Point]:
    """Each point at most once, and none that `rows` has. The caller adds results to `rows`."""
    rng, seen = random.Random(seed), {_name(settings_of(row, space)) for row in rows}
    order = range(space.size) if method == "exhaustive" else space.shuffled(seed)
    unseen = (p for p in map(space.__getitem__, order) if _name(p) not in seen)
    if method != "model":
        yield from unseen
        return
    axes, model = _Axes(space), _Model(len(space.names), rng)
    given: list[Point] = []
    pool: list[Point] = []
    record, stale = math.inf, 0

    def is_new(point: Point) -> bool:
        return _name(point) not in seen and allows(point)

    while True:
        observed = _observed(rows)
        drawn = list(itertools.islice(unseen, _DRAWS if len(pool) < _DRAWS else _DRAWS // 8))
        pool += filter(allows, drawn)
        if space.size > _EXHAUSTIBLE:  # then old draws can make way for good
            del pool[:-_DRAWS]
        if not pool:
            if not drawn:
                return
            yield drawn[0]  # a restricted one, so that the caller can look at its clock
            continue
        point = pool[0]
        if len(observed) > _FIRST_RANDOM:
            points = [settings_of(row, space) for row, _ in observed]
            if observed[0][1] < record - 0.03:
                record, stale = observed[0][1], 0
            stale += 1
            if stale > _PATIENCE and stale % 2:
                point = next(filter(is_new, _leaps(points[:8], space, rng)), point)
            else:
                near = (q for p in points[:_CLIMBERS] for q in _neighbours(p, space, rng))
                landed = {id(row["point"]) for row in rows[-64:]}
                given, y = (
                    [p for p in given[-64:] if id(p) not in landed],
                    np.array([v for _, v in observed]),
                )
                with host_lock(alone=False):
                    new = pool[-_DRAWS:] + list(filter(is_new, near))
                    point = new[model.promise(axes(points), y, axes(given), axes(new)).argmin()]
        seen.add(_name(point))
        pool = [p for p in pool if p != point]
        given.append(point)
        yield point
