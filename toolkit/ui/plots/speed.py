"""Plots of speed: against a parameter, against error, against the hardware's limits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from ...errors import BadValue
from ...tuning.display import duration
from ...tuning.pareto import unbeaten
from ...tuning.runs import Runs
from .grids import heatmap
from .labels import name_points
from .results import Results, is_numeric, is_rate, spread, title
from .style import COLOURS, GREY, axes, categories, legend, logarithmic, look, notice, number, text

NOTHING = "No result is right and timed."
_TRADED = {"format", "precision", "dtype", "input_dtype", "effort", "accumulator"}
_MOST_SERIES = 9
_DASHES = ("--", ":", "-.")


def sweep(runs: Any, *names: str, baseline: Any = None, ax: Axes | None = None) -> Axes:
    """The plot that suits a sweep, or its parameters `names`: one gives a curve, two a map."""
    results = Results(runs)
    if len(names) > 2:
        raise BadValue(f"a plot shows one parameter or two; got {len(names)}")
    if not names and hasattr(runs, "verdict"):
        return search(runs, ax=ax)
    shown = results.columns(names) or results.varied
    numeric = [name for name in shown if is_numeric(results.values(name))]
    numeric.sort(key=lambda name: -len(results.values(name)))
    curves = numeric and len(results.values(numeric[0])) > 3
    errors = results.ok.get("error", np.zeros(0))
    if not names and not curves and _TRADED & set(shown) and (errors > 0).any():
        return pareto(runs, baseline=baseline, ax=ax)
    if len(names) == 2:
        return heatmap(runs, *names, ax=ax)
    if len(numeric) > 1 and len(results.values(numeric[1])) > 2:
        return heatmap(runs, *sorted(numeric[:2], key=shown.index), ax=ax)
    return throughput(runs, next(iter(numeric + shown), None), baseline=baseline, ax=ax)


def _measure_axis(ax: Axes, measure: str, values: Any) -> None:
    ax.set_ylabel(title(measure))
    if is_rate(measure):
        ax.set_ylim(0, 1.12 * max(ax.dataLim.y1, 1e-9))
    else:
        logarithmic(ax.yaxis, values)
        ax.margins(y=0.1)
    if measure.endswith("seconds"):
        ax.yaxis.set_major_formatter(lambda seconds, _: duration(seconds))
        ax.set_ylabel(title(measure).removesuffix(" (s)"))


def throughput(
    runs: Any, x: str | None = None, *, by: Any = None, y: str | None = None,
    baseline: Any = None, ax: Axes | None = None,
) -> Axes:  # fmt: skip
    """Speed against the parameter `x`, with whiskers for the spread, and a series for each `by`.

    Where other parameters vary too, each point is the best over those.
    """
    results = Results(runs)
    x = results.column(x or next(iter(results.varied + results.parameters), "case"))
    others = [name for name in results.varied if name != x]
    if by is None:
        by = [name for name in others if name in ("hardware", "device")]
        for name in (name for name in others if name not in by):
            by += [name] * (math.prod(len(results.values(n)) for n in (*by, name)) <= _MOST_SERIES)
        by.sort(key=others.index)
    by, y, ax = results.columns(by), results.speed(y), axes(ax)
    if results.ok.empty:
        return notice(ax, NOTHING)
    values, series = results.values(x), list(results.series(by))
    is_curve = is_numeric(values) and len(values) > 1
    place = {value: value if is_curve else i for i, value in enumerate(values)}
    for i, (label, rows) in enumerate(series):
        if (rows := results.best(rows, [x], y)).empty:
            continue
        rows = rows.iloc[np.argsort([place[value] for value in rows[x]])]
        at, whiskers = np.array([place[value] for value in rows[x]], float), spread(rows, y)
        if is_curve:
            ax.errorbar(at, rows[y], whiskers, label=label, capsize=2, ms=5, **look(i))
        elif is_rate(y):
            width = 0.8 / len(series)
            at += (i + 0.5) * width - 0.4
            ax.bar(at, rows[y], width, yerr=whiskers, label=label, color=look(i)["color"])
        else:
            ax.errorbar(at, rows[y], whiskers, label=label, capsize=2, ls="", **look(i))
    for i, (label, rows) in enumerate(results.baselines(baseline)):
        line: dict[str, Any] = {"color": "black", "ls": _DASHES[i % 3], "lw": 1.2, "label": label}
        if x in rows and len(rows := rows[rows[x].isin(values)]) > 1:
            rows = results.best(rows, [x], y).sort_values(x, key=lambda each: each.map(place))
            ax.plot([place[value] for value in rows[x]], rows[y], marker="*", **line)
        elif len(rows := results.best(rows, [], y)):
            ax.axhline(level := rows[y].iloc[0], **line)
            ax.update_datalim([(place[values[0]], level)])
    _parameter_axis(ax, values, is_curve)
    hidden = [name for name in others if name not in by]
    ax.set_xlabel(title(x) + f" (the best over {', '.join(map(text, hidden))})" * bool(hidden))
    _measure_axis(ax, y, results.ok[y])
    legend(ax, ", ".join(map(text, by)))
    return ax


def _parameter_axis(ax: Axes, values: list[Any], is_curve: bool) -> None:
    if not is_curve:
        ax.grid(False, axis="x")
        ax.set_xlim(-0.7, len(values) - 0.3)
        return categories(ax.xaxis, values, room=65)
    spots = np.array(values, float)
    if values[0] > 0 and values[-1] >= 16 * values[0]:
        logarithmic(ax.xaxis, values)
        spots = np.log(spots)
    widest = max(len(number(value)) for value in values)
    if np.diff(spots).min() > np.ptp(spots) * (widest + 1) / 60:
        ax.xaxis.set_major_locator(ticker.FixedLocator(values))
        ax.xaxis.set_major_formatter(number)


def pareto(
    runs: Any, x: str = "error", y: str | None = None, *, label: Any = None, by: Any = None,
    baseline: Any = None, ax: Axes | None = None,
) -> Axes:  # fmt: skip
    """Speed against error, or any `y` against the cost `x`. A line joins the unbeaten points.

    `label` names the parameters written beside each point, and `by` those that colour it.
    """
    results = Results(runs)
    x, y, named = results.column(x), results.speed(y), results.varied or results.parameters[:1]
    if label is None:
        rest = [name for name in named if name not in results.columns(by or []) + [x, "hardware"]]
        label = [name for name in ("format", "dtype") if name in results.parameters][:1] or rest[:1]
    label = results.columns(label)
    if by is None:
        by = [name for name in results.varied if name not in (*label, x)]
        if math.prod(len(results.values(name)) for name in by) > _MOST_SERIES:
            few = [name for name in by if len(results.values(name)) <= _MOST_SERIES][:1]
            label, by = [*label, *(name for name in by if name not in few)], few
    by, ax = results.columns(by), axes(ax)
    drawn = results.ok[np.isfinite(results.ok[[x, y]].astype(float)).all(axis=1)]
    if drawn.empty:
        return notice(ax, NOTHING if results.ok.empty else f"No result has both {x} and {y}.")
    costs = list(drawn[x])
    for i, (name, rows) in enumerate(results.series(by)):
        if len(rows := rows[rows.index.isin(drawn.index)]):
            whiskers = spread(rows, y)
            ax.errorbar(rows[x], rows[y], whiskers, label=name, ls="", elinewidth=0.7, **look(i))
    for i, (name, rows) in enumerate(results.baselines(baseline)):
        if len(rows := results.best(rows, [], y)):
            level, cost = rows[y].iloc[0], rows[x].iloc[0] if x in rows else math.nan
            ax.axhline(level, color="black", ls=_DASHES[i % 3], lw=0.8)
            ax.plot(cost, level, "k*", ls=_DASHES[i % 3], lw=0.8, ms=10, label=name)
            ax.update_datalim([(costs[0], level)])
            costs.append(cost)
            name_points(ax, [(cost, level)], [""], ["black"])
    best = drawn.iloc[unbeaten(drawn[x], -drawn[y] if is_rate(y) else drawn[y])]
    line = "Pareto front" if len(best) > 1 else None
    ax.step(best[x], best[y], where="post", color="#AAAAAA", lw=1.2, zorder=1, label=line)
    ordered = drawn.loc[[*best.index, *drawn.index.difference(best.index)]]
    names = [", ".join(map(text, row)) for row in ordered[label].to_numpy()]
    colours = ["black" if i < len(best) else GREY for i in range(len(ordered))]
    name_points(ax, ordered[[x, y]].to_numpy(float), names, colours)
    if "error" in x or np.nanmax(costs) > 50 * np.nanmin(costs):
        logarithmic(ax.xaxis, costs)
    ax.margins(x=0.1)
    ax.autoscale_view(scaley=False)
    ax.set_xlabel(title(x))
    _measure_axis(ax, y, drawn[y])
    legend(ax, ", ".join(map(text, by)))
    return ax


def search(runs: Runs, *, y: str | None = None, ax: Axes | None = None) -> Axes:
    """Each trial of a search against when it ended, and the best so far."""
    results = Results(runs)
    y, ax = results.speed(y), axes(ax)
    if results.ok.empty:
        return notice(ax, NOTHING)
    rows = results.ok.sort_values(results.column("elapsed"))
    records = rows[y].cummax() if is_rate(y) else rows[y].cummin()
    ax.plot(rows["elapsed"], rows[y], "o", ms=4, color=COLOURS[0], alpha=0.6, label="a config")
    ax.step(rows["elapsed"], records, where="post", color=COLOURS[1], label="the best so far")
    ax.axhline(results.ok[y].iloc[0], color="black", ls="--", lw=1, label="the starting config")
    ax.set(xlabel=title("elapsed"), xlim=(0, None))
    _measure_axis(ax, y, rows[y])
    legend(ax)
    return ax


def _work(timings: Any) -> list[tuple[str, float, float]]:
    """The name, operations per byte and GFLOP/s of each timing, or of each row of a sweep."""
    found = []
    for each in timings:
        if isinstance(each, Runs):
            results = Results(each)
            for _, row in results.ok.iterrows():
                name = ", ".join(text(row[parameter]) for parameter in results.varied)
                found.append((name, row["gflops"] / row["gbps"], row["gflops"]))
        else:
            named = each if isinstance(each, Mapping) else {"": each}
            found += [(text(name), t.flops / t.bytes, t.gflops) for name, t in named.items()]
    if not all(math.isfinite(intensity) and intensity > 0 for _, intensity, _ in found):
        raise BadValue("a roofline needs operations and bytes, which only toolkit kernels report")
    return found


def roofline(roof: Any, *timings: Any, ax: Axes | None = None) -> Axes:
    """The limits from `tk.roofline`, with timings, `{name: timing}` or sweeps under them."""
    work, ax = _work(timings), axes(ax)
    peak, widest = max(roof.peaks.values()), max(roof.bandwidth.values())
    narrowest, intensities = min(roof.bandwidth.values()), [each[1] for each in work]
    left = min([min(roof.peaks.values()) / widest, *intensities]) / 2
    right = max([peak / narrowest * 2, *intensities]) * 3
    for i, (level, rate) in enumerate(roof.bandwidth.items()):
        dashes = "-" if rate == narrowest else _DASHES[i % 3]
        label = f"{text(level)}: {rate:,.0f} GB/s"
        ax.plot([left, peak / rate], [left * rate, peak], color=GREY, ls=dashes, lw=1, label=label)
    for i, (family, rate) in enumerate(sorted(roof.peaks.items(), key=lambda each: -each[1])):
        label = f"{text(family)}: {rate:,.0f} GFLOP/s"
        ax.plot([rate / widest, right], [rate, rate], color=look(i)["color"], label=label)
    points, rates = [each[1:] for each in work], [each[2] for each in work]
    ax.plot(intensities, rates, "ko", ms=5)
    name_points(ax, points, [each[0] for each in work], ["black"] * len(work))
    bottom, top = min([left * narrowest, *rates]) / 1.5, max([peak, *rates]) * 1.5
    logarithmic(ax.xaxis, [left, right])
    logarithmic(ax.yaxis, [bottom, top])
    ax.set(xlim=(left, right), ylim=(bottom, top), ylabel=title("gflops"))
    ax.set_xlabel("arithmetic intensity (FLOP per byte of operands and result)")
    legend(ax, f"limits of {text(roof.device)}")
    return ax
