"""The look that all plots share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.container import Container

from ...errors import BadType
from ...sizes import ceil_div
from ...tuning.operands import is_data

# Okabe and Ito's palette, which stays distinct under every common colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#7A6F00")
GREY, SIZE = "#666666", (7.5, 4.2)
_LONGEST_LABEL = 48
_MARKERS = "osD^vPX<>"
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def look(series: int) -> dict[str, Any]:
    """Shape repeats what colour says, and tells series apart when the colours run out."""
    return {"color": COLOURS[series % len(COLOURS)], "marker": _MARKERS[series % len(_MARKERS)]}


def axes(ax: Axes | None, size: tuple[float, float] = SIZE, grid: bool = True) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=size, layout="constrained").add_subplot()
    elif not isinstance(ax, Axes):
        raise BadType(f"ax is one matplotlib Axes; got a {type(ax).__name__}")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    if grid:
        ax.grid(color="#E8E8E8")
    return ax


def name_of(value: Any) -> str:
    if isinstance(value, tuple):
        return "×".join(map(str, value))
    if is_data(value) and value.size > 4:
        return f"{value.dtype} {name_of(value.shape)}"
    return getattr(value, "__name__", None) or str(value)


def text(value: Any) -> str:
    """A value as a label. Matplotlib would typeset `$...$`, and keep `_name` out of legends."""
    words = f"{value:g}" if isinstance(value, float) else name_of(value)
    words = "default" if value is None else words
    if len(words) > _LONGEST_LABEL:
        words = f"{words[: _LONGEST_LABEL // 2]}…{words[1 - _LONGEST_LABEL // 2 :]}"
    return "\u200b" * words.startswith("_") + words.replace("$", r"\$")


def number(value: float, _: Any = None) -> str:
    """A tick's label, without mathtext, whose parser is slow and unsafe in threads."""
    if value == 0 or 1e-3 <= abs(value) < 1e8:
        return f"{value:,.8g}"
    mantissa, exponent = f"{value:.2e}".split("e")
    power = "10" + str(int(exponent)).translate(_SUPERSCRIPTS)
    return power if mantissa == "1.00" else f"{float(mantissa):g}×{power}"


def logarithmic(axis: Axis, values: Any) -> None:
    """A log scale with room for zero if that occurs, and enough ticks on a short range."""
    values = np.asarray(values, float)
    positive = values[np.isfinite(values) & (values > 0)]
    if not positive.size:
        return
    set_scale = getattr(axis.axes, "set_xscale" if isinstance(axis, XAxis) else "set_yscale")
    decades = math.log10(positive.max()) - math.log10(positive.min())
    if (values == 0).any():
        set_scale("symlog", linthresh=10 ** math.floor(math.log10(positive.min())))
    else:
        set_scale("log")
        steps = (1,) if decades > 2.5 else (1, 2, 5) if decades > 0.6 else None
        axis.set_major_locator(ticker.LogLocator(subs=steps) if steps else ticker.MaxNLocator(5))
    axis.set_major_formatter(number)
    axis.set_minor_locator(ticker.NullLocator())


def categories(axis: Axis, values: Sequence[Any], room: float = 70) -> None:
    """A tick for each value, slanted or thinned if they would collide in `room` characters."""
    labels = [text(each) for each in values]
    step = ceil_div(len(labels), 40) or 1
    widest = max((len(a + b) / 2 for a, b in itertools.pairwise(labels)), default=0)
    crowded = isinstance(axis, XAxis) and (widest + 1) * len(labels) > room
    if crowded and widest <= 3:  # counts, of which some can go
        step, crowded = math.ceil((widest + 1) * len(labels) / room), False
    slant: dict[str, Any] = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(
        range(0, len(labels), step), labels[::step], fontsize=9, **slant if crowded else {}
    )


def legend(ax: Axes, title: str | None = None) -> None:
    """Beside the axes, where it hides no data."""
    entries = list(zip(*ax.get_legend_handles_labels(), strict=True))
    entries.sort(key=lambda entry: not isinstance(entry[0], Container))  # the series come first
    if entries:
        ax.legend(
            *zip(*entries, strict=True),
            title=title, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9,
            title_fontsize=9, alignment="left",
        )  # fmt: skip


def notice(ax: Axes, words: str) -> Axes:
    ax.text(0.5, 0.5, words, transform=ax.transAxes, ha="center", va="center", color=GREY)
    ax.set(xticks=[], yticks=[])
    return ax
