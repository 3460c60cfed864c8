"""Plots of the model study."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes

from ...tuning.display import duration
from .labels import name_points
from .results import Results, title
from .style import COLOURS, axes, legend, logarithmic, text

_TITLES = {
    "bytes": "file size (MB)",
    "token_seconds": "time in products, for one token",
    "prompt_seconds": "time in products, for a prompt",
}


def budget(
    front: Any, plans: Mapping[str, Any] | None = None, *, cost: str = "bytes",
    ax: Axes | None = None,
) -> Axes:  # fmt: skip
    """The least damage at each budget, from `survey.front(cost)`, with `{name: plan}` marked."""
    Results(front).columns([cost, "damage"])
    ax, unit, plans = axes(ax), 1e6 if cost == "bytes" else 1, plans or {}
    costs = front[cost] / unit
    ax.step(costs, front["damage"], where="post", color=COLOURS[0], label="Pareto front")
    points = [(getattr(plan, cost) / unit, plan.damage) for plan in plans.values()]
    if points:
        ax.plot(*zip(*points, strict=True), "o", color=COLOURS[5], label="a plan")
    name_points(ax, points, map(text, plans), ["black"] * len(points))
    logarithmic(ax.yaxis, [*front["damage"], *(damage for _, damage in points)])
    if cost != "bytes":
        ax.xaxis.set_major_formatter(lambda seconds, _: duration(seconds))
    ax.set(xlabel=_TITLES.get(cost, text(cost)), ylabel=title("damage"))
    ax.margins(0.08)
    legend(ax)
    return ax
