"""Plots are checked by what they hold: positions, labels and texts."""

import itertools
import json
import re
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import toolkit as tk
from toolkit.tuning import pareto
from toolkit.tuning.runs import Runs
from toolkit.ui.plots.formats import bit_owners

matplotlib.use("Agg")
NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
MARKUP = "<img src=x onerror=alert(1)> $\\nope$"


@pytest.fixture
def ax():
    return Figure((7.5, 4.2), layout="constrained").add_subplot()


def made(*rows, case="matmul(...)"):
    """Results of one GFLOP and half a gigabyte each: (point, seconds or a status, error)."""
    records = []
    for number, (point, outcome, *error) in enumerate(rows):
        row = {"point": point, "number": number, "case": case, "elapsed": number + 1.0}
        if isinstance(outcome, str):
            row |= {"status": outcome, "reason": "why"}
        else:
            row |= {"status": "ok", "seconds": outcome, "spread": outcome / 10}
            row |= {"gflops": 1 / outcome, "gbps": 0.5 / outcome, "error": (*error, 0.0)[0]}
        records.append(row)
    return Runs(rows[0][0], records)


def drawn(ax):
    ax.figure.savefig(Path("/dev/null"), format="raw")
    return ax


def texts(artists):
    return [each.get_text() for each in artists if each.get_visible()]


def test_a_curve_has_each_speed_and_its_spread(ax):
    runs = made(({"mr": 4}, 0.25), ({"mr": 1}, 0.5), ({"mr": 8}, "wrong"), ({"mr": 2}, 0.1))
    assert runs.plot(ax=ax) is ax
    line, _, (whiskers,) = ax.containers[0]
    assert line.get_xydata().tolist() == [[1, 2], [2, 10], [4, 4]]
    np.testing.assert_allclose(whiskers.get_segments()[1], [[2, 9], [2, 11]])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("mr", "throughput (GFLOP/s)")


def test_elementwise_work_is_shown_as_bandwidth(ax):
    made(({"lanes": 4}, 0.25), ({"lanes": 8}, 0.5), case="add(...)").plot(ax=ax)
    assert ax.get_ylabel() == "bandwidth (GB/s)"
    assert ax.containers[0][0].get_ydata().tolist() == [2, 1]


def test_names_give_bars_and_hidden_parameters_their_best(ax):
    points = [{"strategy": s, "m0": m} for s in ("b", "a") for m in (1, 2)]
    runs = made(*zip(points, (0.5, 0.25, 0.1, 0.2), strict=True))
    tk.plots.throughput(runs, "strategy", by=[], ax=ax)
    assert [bar.get_height() for bar in ax.patches] == [4, 10]
    assert texts(ax.get_xticklabels()) == ["b", "a"]
    assert ax.get_xlabel() == "strategy (the best over m0)"


def test_a_heat_map_marks_failures_and_the_best(ax):
    outcomes = [1, 0.5, 0.25, 0.2, 0.1, "crash", 1, "invalid", 0.5]
    points = [{"mr": mr, "nr": nr} for nr in (8, 16, 32) for mr in (1, 2, 3)]
    made(*zip(points, outcomes, strict=True)).plot(ax=ax)
    assert ax.images[0].get_array().tolist() == [[1, 2, 4], [5, 10, None], [1, None, 2]]
    written = {each.get_position(): each.get_text() for each in ax.texts}
    assert (written[2, 1], written[1, 2], written[1, 1]) == ("crash", "invalid", "10")
    assert ax.patches[0].get_xy() == (0.5, 0.5)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("mr", "nr")


def test_the_front_is_the_points_that_nothing_beats():
    for seed in range(20):
        points = np.random.default_rng(seed).integers(0, 8, (15, 2))
        unbeaten = {
            (cost, gain)
            for cost, gain in points.tolist()
            if not any(c <= cost and g >= gain and (c, g) != (cost, gain) for c, g in points)
        }
        assert list(
            map(tuple, points[pareto.unbeaten(points[:, 0], -points[:, 1])].tolist())
        ) == sorted(unbeaten)


def test_speed_against_error_shows_exact_results_and_the_baseline(ax):
    rows = ("exact", 0.5, 0), ("good", 0.1, 1e-3), ("beaten", 0.2, 1e-2), ("unfit", "invalid", 0)
    runs, numpy = made(*(({"format": n}, *rest) for n, *rest in rows)), made(({}, 0.25, 1e-7))
    numpy.rows[0] |= {"gflops": np.nan, "gbps": np.nan}
    drawn(runs.plot(baseline={"numpy": numpy}, ax=ax))
    lines = {line.get_label(): line.get_xydata().tolist() for line in ax.lines}
    assert lines["Pareto front"] == [[0, 2], [1e-3, 10]] and lines["numpy"] == [[1e-7, 4]]
    assert texts(ax.texts) == ["exact", "good", "beaten"]
    assert ax.get_xlim()[0] <= 0 and ax.get_xlabel() == "error (relative RMSE)"


@pytest.mark.parametrize("size", [(7.5, 4.2), (5, 3)])
def test_crowded_labels_never_overlap(size):
    ax, rng = Figure(size, layout="constrained").add_subplot(), np.random.default_rng(0)
    rows = [
        ({"format": f"format{i}"}, rng.uniform(1, 1.3), rng.uniform(0.01, 0.1)) for i in range(30)
    ]
    drawn(tk.plots.pareto(made(*rows), ax=ax))
    boxes = [each.get_window_extent() for each in ax.texts if each.get_visible()]
    assert len(boxes) >= 15
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(ax.bbox.contains(*box.min) and ax.bbox.contains(*box.max) for box in boxes)


def test_hardware_is_never_ranked_together(ax):
    runs = made(*(({"mr": m, "nr": n}, 1 / m) for m in (1, 2) for n in (1, 2)))
    for row in runs.rows:
        row["hardware"] = f"chip {row['point']['nr']}"
    tk.plots.throughput(runs, "mr", ax=ax)
    assert texts(ax.get_legend().texts) == ["1, chip 1", "2, chip 2"]
    with pytest.raises(ValueError, match="different hardware"):
        tk.plots.heatmap(runs, ax=ax)


def test_a_search_shows_the_best_so_far(ax):
    tk.plots.search(made(*(({"mr": i}, s) for i, s in enumerate((0.5, 1, 0.25)))), ax=ax)
    assert ax.lines[1].get_xydata().tolist() == [[1, 2], [2, 2], [3, 4]]


def test_the_roofline_bends_where_bandwidth_meets_arithmetic(ax):
    roof = SimpleNamespace(device="cpu", bandwidth={"memory": 20}, peaks={"float32": 100})
    timing = SimpleNamespace(flops=8e6, bytes=4e6, gflops=30)
    drawn(tk.plots.roofline(roof, {"mine": timing}, made(({"m": 1}, 0.1)), ax=ax))
    slope, ceiling, points = (line.get_xydata() for line in ax.lines)
    assert slope[1].tolist() == ceiling[0].tolist() == [5, 100] and slope[0, 1] == 20 * slope[0, 0]
    assert points.tolist() == [[2, 30], [2, 10]] and texts(ax.texts) == ["mine"]
    with pytest.raises(ValueError, match="only toolkit kernels"):
        tk.plots.roofline(roof, SimpleNamespace(flops=np.nan, bytes=np.nan, gflops=np.nan), ax=ax)


def test_a_histogram_counts_every_finite_error(ax):
    want = np.array([1, 1, 1, 1, np.inf])
    tk.plots.errors({"mine": want + [-1, 0, 1, 1, 0]}, want, bins=3, ax=ax)
    assert ax.patches[0].get_data().values.tolist() == [1, 1, 2]
    with pytest.raises(ValueError, match="shape"):
        tk.plots.errors(want[:2], want, ax=ax)


@pytest.mark.parametrize("name", ["float16", "float8_e4m3fn", "float6_e3m2fn", "float4_e2m1fn"])
def test_spacing_is_the_gap_between_codes(name, ax):
    dtype = tk.dtype(name)
    with np.errstate(invalid="ignore"):
        values = np.arange(2 ** (dtype.bits - 1)).astype(dtype.code).view(dtype.numpy).astype(float)
    values = values[np.isfinite(values)][1:]
    starts, gaps = tk.plots.spacing(name, ax=ax).lines[0].get_data()
    assert (starts[0], starts[-1]) == (values[0], values[-1])
    assert (
        gaps[np.searchsorted(starts, values[:-1], "right") - 1].tolist() == np.diff(values).tolist()
    )


def test_rounding_joins_each_value_to_its_level(ax):
    tk.plots.rounding([0.7, 2.4], "float4_e2m1fn", ax=ax)
    assert [line.get_xdata().tolist() for line in ax.lines[:2]] == [[0.7, 0.5], [2.4, 2]]


@pytest.mark.parametrize("name", ["q4_0", "q5_1", "q4_k", "q6_k"])
def test_a_drawn_bit_changes_the_values_that_it_is_said_to(name):
    dtype, rng = tk.dtype(name), np.random.default_rng(0)
    block = tk.quantize(rng.normal(size=dtype.block_size), name)
    flips = np.packbits(np.eye(8 * dtype.block_bytes, dtype="u1"), axis=1, bitorder="little")
    flipped = flips ^ np.frombuffer(block.tobytes(), "u1")
    changed = tk.frombuffer(flipped, name, (len(flips), dtype.block_size)).numpy() != block.numpy()
    for (part, entry), row in zip(bit_owners(dtype), changed, strict=True):
        span = 1 if part == "code" else dtype.group if "group" in part else dtype.block_size
        assert set(np.flatnonzero(row) // span) == {entry}


def test_every_block_format_has_its_bits_accounted_for(ax):
    for dtype in (each for each in tk.dtypes() if each.block_size >= 16):
        assert len(bit_owners(dtype)) == 8 * dtype.block_bytes
    assert [part for part, _ in bit_owners(tk.dtype("q8_k"))].count("sums") == 256
    drawn(tk.plots.block("q4_0", ax=ax))
    assert texts(ax.texts)[:3] == ["scale", "0", "16"]


def test_a_layout_shows_where_elements_go_and_leaves_padding_blank(ax):
    tk.plots.layout(tk.reshape_lhs, (2, 3), m0=2, k0=2, ax=ax)
    cells = {int(each.get_position()[0]): int(each.get_text()) for each in ax.texts}
    assert cells == {0: 0, 1: 1, 2: 3, 3: 4, 4: 2, 6: 5}


@pytest.mark.parametrize("plot", ["sweep", "throughput", "heatmap", "pareto", "search"])
def test_nothing_to_show_is_said_and_names_stay_text(plot, ax):
    points = [{"format": MARKUP, "$x^$": (1, 2)}, {"format": None, "$x^$": [3]}]
    getattr(tk.plots, plot)(made(*((point, "crash") for point in points)), ax=ax)
    assert texts(ax.texts)[0].startswith("No ")
    ax.clear()
    drawn(getattr(tk.plots, plot)(made(*((point, 1, 0.1) for point in points)), ax=ax))


def test_legends_keep_underscores_and_never_hold_a_crowd(ax):
    runs = made(
        *(
            ({"format": "q4_0", "kind": kind, "n": n}, 1 + n, 0.1)
            for kind in ("_a", "b")
            for n in range(12)
        )
    )
    legend = tk.plots.pareto(runs, ax=ax).get_legend()
    assert [words.lstrip("\u200b") for words in texts(legend.texts)] == ["_a", "b"]
    ax.clear()
    assert tk.plots.pareto(runs.table.query("kind == 'b'"), ax=ax).get_legend() is None


def test_a_real_sweep_plots_on_new_axes():
    from matplotlib import pyplot

    x = np.random.default_rng(0).standard_normal((4, 64), "f4")
    runs = tk.sweep(tk.matmul, x, x.T, space={"format": ["q8_0", "q4_0", "q4_k"]})
    ax = drawn(runs.plot())
    assert sorted(texts(ax.texts)) == ["q4_0", "q8_0"]
    pyplot.close(ax.figure)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda ax: tk.plots.throughput(made(({"mr": 1}, 1)), "nr", ax=ax), "no column 'nr'"),
        (lambda ax: tk.plots.heatmap(made(({"mr": 1}, 1)), ax=ax), "two parameters"),
        (lambda ax: tk.plots.pareto([1, 2], ax=ax), "sweep's result or a DataFrame"),
        (lambda ax: tk.plots.matrix(pd.DataFrame([["a"]]), ax=ax), "a number or NaN"),
        (lambda ax: tk.plots.block("float16", ax=ax), "no block format"),
        (lambda ax: tk.plots.spacing("q4_0", ax=ax), "depends on its data"),
        (lambda ax: tk.plots.rounding(np.ones(999), "int8", ax=ax), "1 to 256"),
        (lambda ax: tk.plots.layout(np.asarray, (999, 999), ax=ax), "1 to 2048"),
        (lambda ax: tk.plots.block("q4_0", ax=[ax]), "one matplotlib Axes"),
    ],
)
def test_bad_input_is_explained(call, message, ax):
    with pytest.raises(tk.ToolkitError, match=message):
        call(ax)


def cells(value):
    return re.findall(r"<td[^>]*>([^<]*)</td>", value._repr_html_())


def test_a_tensor_shows_its_first_values(device):
    values = np.arange(2 * 5 * 9).reshape(2, 5, 9)
    shown = cells(tk.asarray(values, "int16", device=device))
    assert shown[:10] == [*"01234567", "…", "9"] and shown[-1] == "⋮" and len(shown) == 5 * 9
    assert cells(tk.asarray(1.5, device=device)) == ["1.5"]
    assert cells(tk.asarray(np.ones((0, 3)), device=device)) == []


@pytest.mark.parametrize(
    "dtype",
    ["q4_k", "bfloat16", "float6_e2m3fn", "int4", tk.affine("int8", axis=0),
     tk.affine("uint4", axis=1, group=32)],
    ids=str,
)  # fmt: skip
def test_quantized_tensors_and_their_views_show_their_values(dtype):
    tensor = tk.quantize(np.random.default_rng(0).normal(size=(6, 512)), dtype)
    for view in (tensor, tensor.T, tensor[1]):
        first = np.atleast_2d(view.numpy())[0, :6].astype(float)
        np.testing.assert_allclose(np.array(cells(view)[:6], float), first, rtol=1e-3)
    assert f"{tensor.nbytes:,} bytes on cpu" in tensor._repr_html_()


def test_a_vast_tensor_shows_at_the_cost_of_a_few_blocks():
    zeros = np.zeros(2**26 // 256 * 144, "u1")
    tensor = tk.frombuffer(zeros, "q4_k", (8, 64, 256, 512), copy=False)
    assert cells(tensor.transpose((1, 0, 2, 3)))[0] == "0"
    tracemalloc.start()
    assert cells(tensor)[0] == "0"
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


def test_dtypes_devices_and_files_describe_themselves(tmp_path):
    assert all(cells(dtype)[1] == f"{dtype.bits:g}" for dtype in tk.dtypes())
    assert "256 values in 144 bytes, in groups of 32" in cells(tk.dtype("q4_k"))
    assert "-128 to 127" in cells(tk.dtype("int8")) and "0 to 15" in cells(tk.affine("uint4"))
    assert cells(tk.devices())[::2] == tk.devices()
    tk.save(tmp_path / "a.safetensors", {MARKUP: np.ones(2)})
    page = tk.load(tmp_path / "a.safetensors")._repr_html_()
    assert "<img" not in page and "&lt;img src=x" in page and "mathjax_ignore" in page


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_ready_to_read(path):
    code = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in code for output in cell["outputs"]]
    data = [output.get("data", {}) for output in outputs]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert any("image/png" in each for each in data) and path.stat().st_size < 300_000
    assert not any("widget" in kind for each in data for kind in each), "run `make notebooks`"
    assert not re.search(r"[\s'\"(]/(home|tmp|root|Users|var)/|site-packages", json.dumps(outputs))
    for target in re.findall(r"\]\(([\w-]+\.ipynb)\)", path.read_text(encoding="utf-8")):
        assert (path.parent / target).exists()
