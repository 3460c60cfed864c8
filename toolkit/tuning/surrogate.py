"""A model of how long configs take, from the few that have been timed."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .space import Point, Space
from .trials import Row

_MOST_KEPT = 80  # BLAS solves this on one thread, so none is left spinning beside a timing
_NOISE, _FITTING_STEPS = 0.003, 7
_USUAL_WEIGHT, _WEIGHT_SPREAD = 0.5, 2.0
_USUAL_POWER, _POWER_SPREAD = 0.5, 0.5
_erfc = np.frompyfunc(math.erfc, 1, 1)


class Axes:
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

    def __call__(self, point: Point) -> np.ndarray:
        return np.array([self._coordinate(n, point.get(n)) for n in self._names], np.float32)


def _log_gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """By parameter. Labels are all as far apart as the ends of a span."""
    gaps = np.abs(a.T[:, :, None] - b.T[:, None], order="C")
    return np.log(np.clip(gaps, 1e-18, 1, out=gaps), out=gaps)


def _likeness(log_gaps: np.ndarray, traits: np.ndarray) -> np.ndarray:
    """`traits` scales each parameter's weight, and then the power of the gaps, by its exponential.

    A low power makes even a small step count, as near a cliff. A power of 2 is a smooth valley.
    """
    weights = (_USUAL_WEIGHT * np.exp(traits[:-1])).astype(np.float32)
    gaps = np.exp(log_gaps * min(_USUAL_POWER * math.exp(traits[-1]), 2))
    return np.exp(-np.einsum("dij,d->ij", gaps, weights))


def _misfit(log_gaps: np.ndarray, traits: np.ndarray, y: np.ndarray) -> float:
    matrix = _likeness(log_gaps, traits) + _NOISE * np.eye(len(y))
    scale = max(y @ np.linalg.solve(matrix, y), 1e-12)
    prior = np.sum((traits[:-1] / _WEIGHT_SPREAD) ** 2) + (traits[-1] / _POWER_SPREAD) ** 2
    return len(y) * math.log(scale) + np.linalg.slogdet(matrix)[1] + prior


class Seen(NamedTuple):
    point: Point
    place: np.ndarray
    seconds: float  # infinite for a failure
    is_refused: bool


class Surrogate:
    """A Gaussian process, which learns how much each parameter matters."""

    def __init__(self, space: Space, rng: random.Random) -> None:
        self.axes, self._rng, self._traits = Axes(space), rng, np.zeros(len(space.names) + 1)
        self.seen: list[Seen] = []

    def ranked(self) -> list[Seen]:
        return sorted(self.seen, key=lambda each: each.seconds)

    def add(self, point: Point, row: Row) -> None:
        """Once it is full, it forgets the oldest of the slower half."""
        seconds = max(row.get("seconds", math.inf), 1e-12)
        self.seen.append(Seen(point, self.axes(point), seconds, row["status"] == "invalid"))
        if len(self.seen) > _MOST_KEPT:
            middle = self.ranked()[_MOST_KEPT // 2].seconds
            del self.seen[next(i for i, each in enumerate(self.seen) if each.seconds >= middle)]

    def _scores(self) -> np.ndarray:
        """Like log times, but bounded. A failure counts as the slowest, a refusal as average."""
        scores = -(np.array([each.seconds for each in self.seen]) ** -0.25)
        if (timed := scores[scores < 0]).size:
            refused = [each.is_refused for each in self.seen]
            scores = np.where(refused, np.median(timed), np.minimum(scores, timed.max()))
        return (scores - scores.mean()) / (scores.std() or 1)

    def _fit(self, gaps: np.ndarray, y: np.ndarray) -> None:
        """A few steps uphill, from the traits that fitted one result ago."""
        least, rng = _misfit(gaps, self._traits, y), self._rng
        for which in [-1, *rng.choices(range(len(gaps)), k=_FITTING_STEPS)]:
            trial = self._traits.copy()
            trial[which] += rng.gauss(0, 0.6 * (_POWER_SPREAD if which < 0 else _WEIGHT_SPREAD))
            if (misfit := _misfit(gaps, trial, y)) < least:
                self._traits, least = trial, misfit

    def gains(self, new: np.ndarray, pending: Sequence[np.ndarray]) -> np.ndarray:
        """The expected improvement at each new place. Pending ones are no longer unexplored."""
        known = np.array([*(each.place for each in self.seen), *pending][: _MOST_KEPT + 16])
        y, n, gaps = self._scores(), len(self.seen), _log_gaps(known, known)
        self._fit(gaps[:, :n, :n].copy(), y)
        matrix = _likeness(gaps, self._traits) + _NOISE * np.eye(len(known))
        across = _likeness(_log_gaps(known, new), self._traits)
        shares, inverse = np.linalg.solve(matrix[:n, :n], y), np.linalg.inv(matrix)
        explained = (np.einsum("ij,jk", inverse.astype(across.dtype), across) * across).sum(0)
        doubt = np.sqrt(np.maximum(1 - explained, 1e-6) * max(y @ shares / n, 1e-6))
        lead = (y.min() - np.einsum("i,ik", shares, across[:n])) / doubt
        chance = _erfc(-lead / 2**0.5).astype(float) / 2
        return doubt * (lead * chance + np.exp(-(lead**2) / 2) / math.tau**0.5)
