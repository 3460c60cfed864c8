"""The choices that no other beats in two measures at once."""

from __future__ import annotations

from typing import Any

import numpy as np


def records(values: np.ndarray) -> np.ndarray:
    """Where a value is lower than all before it."""
    return np.flatnonzero(values < np.minimum.accumulate(np.r_[np.inf, values[:-1]]))


def unbeaten(costs: Any, losses: Any) -> np.ndarray:
    """The positions of the points that no other beats, cheapest first."""
    costs, losses = np.asarray(costs, float), np.asarray(losses, float)
    order = np.lexsort((losses, costs))
    return order[records(losses[order])]
