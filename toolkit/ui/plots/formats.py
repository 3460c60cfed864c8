"""Pictures of number formats and layouts, and of the errors that they cause."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_rgb
from matplotlib.patches import Patch

from ...dtypes import Block, DType, Scalar
from ...dtypes import dtype as as_dtype
from ...errors import BadType, BadValue
from ...ops.quantize import quantize
from ...ops.storage import borrow
from ...options import several
from ...sizes import ceil_div, slices
from ...tuning.accuracy import compare
from .style import COLOURS, SIZE, axes, legend, logarithmic, look, notice, text

_PARTS = ("code", "scale", "offset", "group_scale", "sums", "group_offset")
_MOST_CELLS, _CHUNK = 2048, 1 << 15
_TINTS = [0.5 + 0.5 * np.array(to_rgb(each)) for each in (*COLOURS, "#333333")]  # behind text


def _listed(dtypes: Any) -> list[DType]:
    return [as_dtype(each) for each in several(dtypes)]


def _differences(got: Any, want: np.ndarray) -> Iterator[np.ndarray]:
    """The finite ones, in parts that stay in cache."""
    values = borrow(got).numpy().ravel()
    for at in slices(want.size, _CHUNK):
        with np.errstate(invalid="ignore"):
            part = values[at].astype(float) - want[at].astype(float)
        if (finite := np.isfinite(part)).any():
            yield part if finite.all() else part[finite]


def errors(got: Any, want: Any, *, bins: int = 101, ax: Axes | None = None) -> Axes:
    """Histograms of `got - want`. `got` is a tensor or an array, or a mapping of names to them."""
    named = got if isinstance(got, Mapping) else {borrow(got).dtype.name: got}
    totals = {name: compare(each, want).relative_rmse for name, each in named.items()}
    right, ax = borrow(want).numpy().ravel(), axes(ax)
    sizes = [
        float(abs(part).max()) for each in named.values() for part in _differences(each, right)
    ]
    if not sizes:
        return notice(ax, "There are no finite values to compare.")
    reach = (-max(sizes), max(sizes)) if any(sizes) else (-1, 1)
    edges = np.histogram_bin_edges([], bins, reach)
    for i, (name, each) in enumerate(named.items()):
        parts = (np.histogram(part, bins, reach)[0] for part in _differences(each, right))
        counts = sum(parts, np.zeros(len(edges) - 1, int))
        label = f"{text(name)}: {totals[name]:.2g}"
        ax.stairs(counts, edges, color=look(i)["color"], lw=1.4, label=label)
    logarithmic(ax.yaxis, [1, right.size])
    ax.set(xlabel="error (value − original)", ylabel="values in each bin")
    ax.locator_params(axis="x", nbins=7)
    legend(ax, "relative RMSE")
    return ax


def _binades(dtype: DType) -> tuple[np.ndarray, np.ndarray]:
    """Each power of two that a type holds, and its largest value, with the gap that follows."""
    if not isinstance(dtype, Scalar) or dtype.kind == "b":
        raise BadType(f"the spacing of {dtype} depends on its data; `rounding` draws it for some")
    if dtype.is_integer:
        return np.array([1.0, dtype.max]), np.ones(2)
    if dtype.bits == 64:
        raise BadValue("float64's range is too wide for an axis, whose own numbers are float64")
    starts = np.exp2(np.arange(math.log2(dtype.least_step), math.frexp(dtype.max)[1]))
    gaps = np.maximum(starts * dtype.eps, dtype.least_step)
    return np.append(starts, dtype.max), np.append(gaps, gaps[-1])


def spacing(dtypes: Any, *, ax: Axes | None = None) -> Axes:
    """The gap between neighbouring values of scalar types, over each one's positive range."""
    curves, ax = {each: _binades(each) for each in _listed(dtypes)}, axes(ax)
    for i, (dtype, (values, gaps)) in enumerate(curves.items()):
        ax.step(values, gaps, where="post", markevery=[0, -1], ms=5, label=dtype.name, **look(i))
    for axis, part in ((ax.xaxis, 0), (ax.yaxis, 1)):
        logarithmic(axis, [each for curve in curves.values() for each in curve[part]])
    ax.set(xlabel="value", ylabel="gap to the next value")
    legend(ax)
    return ax


def rounding(values: Any, dtypes: Any, *, ax: Axes | None = None) -> Axes:
    """Where `quantize` moves each of a few values: a row for each format, below the originals."""
    original = borrow(values).numpy().astype(float)
    if not 0 < original.size <= 256:
        raise BadValue(f"this draws 1 to 256 values, such as one block; got {original.size:,}")
    rows = [(each.name, quantize(values, each).numpy().astype(float)) for each in _listed(dtypes)]
    ax, original = axes(ax, (SIZE[0], 1 + 0.6 * len(rows)), grid=False), original.ravel()
    for i, (_, rounded) in enumerate(rows):
        colour, heights = look(i)["color"], [i - 0.45, i + 0.1]
        ax.plot([original, rounded.ravel()], heights, color=colour, lw=0.6)
        ax.plot(original, np.full(original.size, heights[0]), "k.", ms=2.5)
        ax.plot(levels := np.unique(rounded), np.full(levels.size, heights[1]), ls="", **look(i))
    ax.set_yticks(np.arange(len(rows)) - 0.15, [name for name, _ in rows])
    ax.set(ylim=(len(rows) - 0.6, -0.7), xlabel="value (dots: original, markers: stored)")
    ax.spines["left"].set_visible(False)
    return ax


def bit_owners(dtype: DType) -> list[tuple[str, int]]:
    """For each bit of a block, the part that it belongs to and the entry's number."""
    if not isinstance(dtype, Block):
        raise BadType(f"{dtype} is no block format; try 'q4_0' or 'q4_k'")
    owners = [("code", -1)] * (8 * dtype.block_bytes)
    for part, count in dtype.entries.items():
        for entry in range(count):
            try:
                pieces = list(getattr(dtype, part).field.pieces(entry))
            except NotImplementedError:  # entries that share their bits, such as base-3 digits
                break
            for _, width, position in pieces:
                owners[position : position + width] = [(part, entry)] * width
    return owners


def block(dtype: Any, *, ax: Axes | None = None) -> Axes:
    """The bits of one block of a format, in memory order, with the number of each entry."""
    owners = bit_owners(dtype := as_dtype(dtype))
    width = 64 if len(owners) <= 512 else 128
    lines = ceil_div(len(owners), width)
    ax = axes(ax, (SIZE[0] + 1.5, 1.25 + 0.3 * lines), grid=False)
    starts = [i for i, owner in enumerate(owners) if i % width == 0 or owner != owners[i - 1]]
    tints = dict(zip(_PARTS, _TINTS, strict=False))
    spans = np.diff(starts, append=len(owners))
    parts = [owners[start][0] for start in starts]
    line, left = np.divmod(starts, width)
    ax.barh(line, spans / 8, 0.86, left / 8, color=[tints[p] for p in parts], ec="white", lw=0.7)
    for start, span, y, x in zip(starts, spans, line, left, strict=True):
        part, entry = owners[start]
        words = part if part in ("scale", "offset") else str(entry) * (entry >= 0)
        if span / width * 100 >= len(words):
            ax.text((x + span / 2) / 8, y, words, ha="center", va="center", fontsize=7)
    keys = [
        Patch(color=tints[part], label=f"{part.replace('_', ' ')}: {bits:,} bits")
        for part in _PARTS
        if (bits := sum(owner[0] == part for owner in owners))
    ]
    ax.legend(handles=keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    ax.set_yticks(range(lines), [str(i * width // 8) for i in range(lines)])
    ax.set(xlim=(0, width / 8), ylim=(lines - 0.5, -0.5), ylabel="first byte")
    ax.set_xlabel("byte in the line (lowest bit first)")
    size = f"{dtype.block_size} values in {dtype.block_bytes} bytes, {dtype.bits:g} bits each"
    ax.set_title(f"{dtype.name}: {size}", fontsize=10, loc="left")
    return ax


def layout(reshape: Any, shape: Any, *args: Any, ax: Axes | None = None, **options: Any) -> Axes:
    """Where `reshape(matrix, *args, **options)` puts each element of a matrix of that shape.

    A cell shows the element's row-major number in the original, in the colour of its row there.
    """
    if len(shape) != 2 or not 0 < math.prod(shape) <= _MOST_CELLS:
        raise BadValue(f"this draws a matrix of 1 to {_MOST_CELLS} elements; got shape {shape}")
    numbers = np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)
    moved = np.atleast_2d(np.asarray(reshape(numbers, *args, **options))) - 1
    if moved.ndim != 2 or moved.size > 4 * _MOST_CELLS:
        raise BadValue(f"a result of shape {moved.shape} is too large to draw")
    rows, columns = moved.shape
    cell = min(0.3, 8.5 / columns)
    ax = axes(ax, (0.4 + cell * columns, 0.5 + cell * rows), grid=False)
    origins = np.ma.masked_array(moved // shape[1] % len(_TINTS), moved < 0)
    colours = ListedColormap(_TINTS).with_extremes(bad="#F4F4F4")
    ax.pcolormesh(origins, cmap=colours, vmin=-0.5, vmax=len(_TINTS) - 0.5, ec="white", lw=0.5)
    for row, column in np.argwhere(moved >= 0) if columns <= 48 else ():
        ax.text(column + 0.5, row + 0.5, moved[row, column], ha="center", va="center", fontsize=7)
    ax.set(aspect="equal", ylim=(rows, 0), xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    return ax
