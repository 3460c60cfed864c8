"""Heat maps."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.patches import Rectangle

from ...errors import BadType, BadValue
from .results import Results, is_rate, title
from .style import GREY, SIZE, axes, categories, notice, number, text

_MOST_WRITTEN = 14, 24  # columns and rows whose cells have room for their numbers
_MISSING = "#EEEEEE"


def matrix(
    frame: Any, *, unit: str = "", log: bool | None = None, ax: Axes | None = None
) -> Axes:  # fmt: skip
    """A DataFrame's numbers as colours, on a log scale if they span two decades. NaN is grey."""
    if not isinstance(frame, pd.DataFrame):
        raise BadType(f"this plots a DataFrame; got {type(frame).__name__}")
    try:
        values = np.ma.masked_invalid(frame.to_numpy(float, na_value=np.nan))
    except (TypeError, ValueError):
        raise BadType("a heat map needs a number or NaN in every cell") from None
    rows, columns = values.shape
    ax = axes(ax, (SIZE[0], min(max(1.4 + 0.3 * rows, 3), 7.5)), grid=False)
    if not values.count():
        return notice(ax, "No cell has a value.")
    low, high = values.min(), values.max()
    log = low > 0 and high > 100 * low if log is None else log and high > 0
    norm = LogNorm(values[values > 0].min(), high, clip=True) if log else Normalize(low, high)
    colours = colormaps["viridis"].with_extremes(bad=_MISSING)
    image = ax.imshow(values, colours, norm, aspect="auto", interpolation="nearest")
    bar = ax.figure.colorbar(image, ax=ax, label=title(unit), format=ticker.FuncFormatter(number))
    bar.ax.minorticks_off()
    categories(ax.xaxis, list(frame.columns))
    categories(ax.yaxis, list(frame.index))
    ax.set(xlabel=text(frame.columns.name or ""), ylabel=text(frame.index.name or ""))
    ax.spines[:].set_visible(False)
    if _has_room(values):
        for row, column in np.argwhere(~np.ma.getmaskarray(values)):
            value = values[row, column]
            words = f"{value:,.0f}" if 100 <= value < 1e5 else f"{value:.{2 + (value >= 1)}g}"
            _write(ax, row, column, words, "black" if norm(value) > 0.6 else "white")
    return ax


def _has_room(values: Any) -> bool:
    return values.shape[1] <= _MOST_WRITTEN[0] and values.shape[0] <= _MOST_WRITTEN[1]


def _write(ax: Axes, row: int, column: int, words: str, colour: str) -> None:
    ax.text(column, row, words, ha="center", va="center", fontsize=8, color=colour)


def heatmap(
    runs: Any, x: str | None = None, y: str | None = None, *, value: str | None = None,
    ax: Axes | None = None,
) -> Axes:  # fmt: skip
    """Speed, or the column `value`, over two parameters. The best cell has a frame.

    A cell holds the best over any other parameters, or the status of a point that failed.
    """
    results = Results(runs)
    spare = iter(n for n in dict.fromkeys(results.varied + results.parameters) if n not in (x, y))
    x, y = x or next(spare, None), y or next(spare, None)
    if x is None or y is None or x == y:
        raise BadValue(f"a heat map needs two parameters; these results have {results.parameters}")
    (x, y), value = results.columns([x, y]), results.speed(value)
    if "hardware" in results.varied and "hardware" not in (x, y):
        raise BadValue("these rows ran on different hardware; plot the rows of each on their own")
    across, down = ({each: i for i, each in enumerate(results.values(n))} for n in (x, y))
    cells = np.full((len(down), len(across)), np.nan)
    best = results.best(results.ok, [x, y], value)
    cells[[down[each] for each in best[y]], [across[each] for each in best[x]]] = best[value]
    index, columns = (pd.Index(list(v), tupleize_cols=False) for v in (down, across))
    ax = matrix(pd.DataFrame(cells, index, columns), unit=value, ax=ax)
    hidden = [text(name) for name in results.varied if name not in (x, y)]
    ax.set_xlabel(text(x) + f" (the best over {', '.join(hidden)})" * bool(hidden))
    ax.set_ylabel(text(y))
    if best.empty:
        return ax
    if "status" in results.table and _has_room(cells):
        for _, row in results.table.drop_duplicates([x, y]).iterrows():
            if np.isnan(cells[at := (down[row[y]], across[row[x]])]):
                _write(ax, *at, text(row["status"]).replace(" ", "\n"), GREY)
    if is_rate(value) or value == "seconds":
        corner = across[best[x].iloc[0]] - 0.5, down[best[y].iloc[0]] - 0.5
        ax.add_patch(Rectangle(corner, 1, 1, fill=False, ec="#D55E00", lw=2.5, clip_on=False))
    return ax
