"""Plots of measurements and of formats. Each takes `ax=`, and returns the axes that it drew on."""

from .formats import block, errors, layout, rounding, spacing
from .grids import heatmap, matrix
from .speed import pareto, roofline, search, sweep, throughput
from .study import budget

__all__ = [
    "block",
    "budget",
    "errors",
    "heatmap",
    "layout",
    "matrix",
    "pareto",
    "roofline",
    "rounding",
    "search",
    "spacing",
    "sweep",
    "throughput",
]
