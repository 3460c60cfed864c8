"""Names beside points, placed when the figure is drawn, so that they fit it at any size."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.text import Annotation
from matplotlib.transforms import IdentityTransform

from .style import GREY

_MOST = 80
_MARKER = 4  # points from a marker's centre to its edge
_TURNS = np.radians([90, 180, 0, 135, 45, 270, 315, 225, 20, 160, 340, 200, 70, 110, 290, 250])
_WAYS = np.tile(np.stack([np.cos(_TURNS), np.sin(_TURNS)], 1), (5, 1))
_REACH = np.repeat([6, 14, 22, 31, 42], len(_TURNS))[:, None]  # points, nearest first


class _Placer(Artist):
    """Gives each label the nearest free spot, in order, and hides those that find none."""

    zorder = 1.9  # drawn before the labels are

    def __init__(self) -> None:
        super().__init__()
        self.labels: list[Annotation] = []
        self.points: list[tuple[float, float]] = []
        self.set_in_layout(False)

    def draw(self, renderer: Any) -> None:
        ax, unit = self.axes, renderer.points_to_pixels(1)
        assert isinstance(ax, Axes)
        centres = ax.transData.transform(self.points)
        lows, highs, leaders = centres - _MARKER * unit, centres + _MARKER * unit, []
        is_far = _REACH[:, 0] > _REACH[0, 0]  # these spots get a line to their point
        for label in self.labels:
            label.set_visible(True)
            point = ax.transData.transform(label.xy)
            half = np.array(label.get_window_extent(renderer).size) / 2 + 0.6 * unit
            tips = point + _WAYS * _REACH * unit
            middles = tips + np.clip(2 * _WAYS, -1, 1) * half
            low, high = (middles - half)[:, None], (middles + half)[:, None]
            near = ((low.min(0) < highs) & (high.max(0) > lows)).all(1)  # a crowd is mostly far
            overlaps = (low < highs[near]) & (high > lows[near])
            free = ~(overlaps[..., 0] & overlaps[..., 1]).any(1)
            free &= ((low >= ax.bbox.min) & (high <= ax.bbox.max)).all((1, 2))
            for spot in np.flatnonzero(free & ~is_far):
                each = np.vstack([point, centres])
                gaps = np.hypot(*(np.clip(each, low[spot], high[spot]) - each).T)
                free[spot] = gaps.min() >= gaps[0] - 0.1  # else it would seem to name another
            label.set_visible(bool(free.any()))
            if free.any():
                spot = free.argmax()
                label.xyann = tuple((middles[spot] - point) / unit)
                lows, highs = np.vstack([lows, low[spot]]), np.vstack([highs, high[spot]])
                leaders += [(point, tips[spot])] * bool(is_far[spot])
        lines = LineCollection(leaders, colors=GREY, linewidths=0.5, transform=IdentityTransform())
        lines.set_figure(ax.figure)
        lines.draw(renderer)


def name_points(ax: Axes, points: Any, names: Any, colours: Any) -> None:
    """Label points, the most important first. An empty name only keeps labels off its point."""
    placer = next((each for each in ax.artists if isinstance(each, _Placer)), None)
    if placer is None:
        ax.add_artist(placer := _Placer())
    for (x, y), name, colour in zip(points, names, colours, strict=True):
        placer.points.append((x, y))
        if name and len(placer.labels) < _MOST:
            label = ax.annotate(
                name, (x, y), (0, 0), textcoords="offset points", ha="center", va="center",
                fontsize=8, color=colour, bbox={"fc": "white", "lw": 0, "pad": 0.3, "alpha": 0.8},
            )  # fmt: skip
            label.set_in_layout(False)
            placer.labels.append(label)
    placer.set_visible(bool(placer.points))
