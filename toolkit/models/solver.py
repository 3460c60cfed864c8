"""Choosing one option from each group: the multiple-choice knapsack problem.

Options are rows. `groups` numbers each row's group, from 0 and in rising order.
"""

from __future__ import annotations

import numpy as np

from ..tuning.pareto import records, unbeaten
from .extra import require

_LEVELS = 1 << 15  # of cost that the front tells apart
_GAP = 1e-3  # from the proven optimum, far below the error of a damage estimate


def _rows(groups: np.ndarray) -> list[np.ndarray]:
    return np.split(np.arange(len(groups)), np.flatnonzero(np.diff(groups)) + 1)


def cheapest(groups: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """The row of least cost in each group."""
    return np.array([rows[cost[rows].argmin()] for rows in _rows(groups)])


def best(
    groups: np.ndarray, damage: np.ndarray, costs: np.ndarray, limits: np.ndarray
) -> np.ndarray | None:
    """The rows of least damage for which each line of `costs` adds up to its limit at most."""
    chosen = cheapest(groups, damage)
    if (costs[:, chosen].sum(1) <= limits).all():
        return chosen
    optimize, sparse = require("scipy.optimize"), require("scipy.sparse")
    one_each = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
    # The solver's tolerances are absolute, so typical damage and each budget are made about 1e3.
    excess = damage - damage[chosen][groups]
    objective = excess / (np.median(excess[excess > 0]) if excess.any() else 1) * 1e3
    scaled, margin = costs / np.maximum(limits, 1e-300)[:, None] * 1e3, 0.0
    while True:
        constraints = [(one_each, 1, 1), (scaled, -np.inf, 1e3 - margin)]
        result = optimize.milp(
            objective, integrality=1, bounds=(0, 1), constraints=constraints,
            options={"mip_rel_gap": _GAP},
        )  # fmt: skip
        if result.x is None:
            ends = (cheapest(groups, cost) for cost in costs)
            return next((rows for rows in ends if (costs[:, rows].sum(1) <= limits).all()), None)
        chosen = np.flatnonzero(result.x > 0.5)
        if (costs[:, chosen].sum(1) <= limits).all():
            return chosen
        margin = 4 * margin or 1e-6  # it went over by less than its tolerance


def front(groups: np.ndarray, damage: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """The rows of each choice that none beats in both cost and damage, cheapest first.

    Dynamic programming over the total cost. It is exact for integer costs that span at most
    `_LEVELS` multiples of their common divisor, and otherwise rounds them to that many levels.
    """
    members, extra = _rows(groups), cost - cost[cheapest(groups, cost)][groups]
    unit = np.gcd.reduce(extra) if extra.dtype.kind == "i" else 0
    unit = max(unit, sum(extra[rows].max() for rows in members) / _LEVELS) or 1
    steps = np.ceil(extra / unit).astype(int)
    least, picks = np.zeros(1), []  # the least damage so far, by total cost
    for rows in members:
        totals = np.full((len(rows), len(least) + steps[rows].max()), np.inf)
        for total, row in zip(totals, rows, strict=True):
            total[steps[row] :][: len(least)] = least + damage[row]
        least = totals.min(0)
        picks.append(totals.argmin(0).astype(np.uint8))
    level = records(least)
    chosen = np.empty((len(level), len(members)), np.int32)
    for group in reversed(range(len(members))):
        chosen[:, group] = members[group][picks[group][level]]
        level = level - steps[chosen[:, group]]
    return chosen[unbeaten(cost[chosen].sum(1), damage[chosen].sum(1))]
