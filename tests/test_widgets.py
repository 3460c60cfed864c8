"""The controls are moved as a browser would move them, and the results are checked."""

import gc
import threading
import weakref

import numpy as np
import pytest
import tiny_llama

import toolkit as tk

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((8, 64), "f4"), RNG.standard_normal((32, 64), "f4")
MARKUP = "<img src=x onerror=alert(1)>"
PATIENCE = 120


def settled(panel):
    return panel.wait(PATIENCE)


def press(explorer, name, *labels):
    for label in labels:
        explorer.controls[name].buttons[label].value ^= True


def blank(runs, ax):
    ax.axis("off")


class Gate:
    """A function to sweep, which records its calls and waits at one value until it is let go."""

    def __init__(self, at):
        self.at, self.seen = at, []
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, n):
        self.seen += [n] * (n not in self.seen)
        if n == self.at:
            self.reached.set()
            assert self.opened.wait(PATIENCE)


def test_the_controls_choose_what_is_measured():
    space = {"format": ["q8_0", "q4_0", "q4_k"], "batch": [1, 2, 8]}
    explorer = tk.explore(
        tk.matmul, inputs=lambda batch: (X[:batch], W.T), space=space,
        start={"format": ["q8_0"], "batch": 8}, baseline={"numpy": np.matmul},
    )  # fmt: skip
    assert list(settled(explorer).table["format"]) == ["q8_0"]
    before = bytes(explorer.picture.value)

    press(explorer, "format", "q8_0", "q4_0", "q4_k")
    explorer.controls["batch"].slider.value = 2
    table = settled(explorer).table
    assert table[["format", "batch", "status"]].values.tolist() == [
        ["q4_0", 2, "ok"],
        ["q4_k", 2, "invalid"],
    ]
    exact = X[:2].astype(float) @ W.T
    loss = np.linalg.norm(X[:2] @ tk.quantize(W, "q4_0").numpy().T - exact) / np.linalg.norm(exact)
    assert table["error"][0] == pytest.approx(loss, rel=1e-3)
    assert "format=q4_k" in explorer.message.value and "256" in explorer.message.value
    assert bytes(explorer.picture.value) != before and before.startswith(b"\x89PNG")
    (star,) = (line for line in explorer.figure.axes[0].lines if line.get_label() == "numpy")
    assert 0 < star.get_xdata()[0] < 1e-6 and star.get_ydata()[0] > 0

    press(explorer, "format", "q4_0", "q4_k")
    assert settled(explorer).table.empty and "at least one" in explorer.status.value
    assert explorer.picture.layout.display == "none"


def test_an_operation_offers_its_own_space():
    space = tk.parameters(tk.matmul, X, W.T).space
    explorer = settled(tk.explore(tk.matmul, X, W.T, start={"kc": space["kc"][:2]}, plot=blank))
    assert {"precision", "mr", "nr"} <= explorer.controls.keys()
    assert explorer.space == {"precision": ["highest"], "kc": space["kc"][:2]}
    explorer.controls["mr"].slider.value = 3
    assert [config["mr"] for config in settled(explorer).table["config"]] == [3, 3]
    assert explorer.table["resumed"].tolist() == [False, False]
    explorer.run()
    assert settled(explorer).table["resumed"].all()
    explorer.run_button.click()
    assert not settled(explorer).table["resumed"].any()


def test_the_controls_follow_the_strategy(opencl):
    x, w = (tk.asarray(each, device=opencl) for each in (X, W.T))
    start = {"strategy": "native", "m0": 2, "n0": [4, 8]}
    explorer = tk.explore(tk.matmul, x, w, start=start, plot=blank, isolate=False)
    assert "v0" not in settled(explorer).controls
    press(explorer, "strategy", "native", "reshaped")
    press(explorer, "n0", "4")
    (config,) = settled(explorer).table["config"]
    assert "v0" in explorer.controls
    assert (config["strategy"], config["m0"], config["n0"]) == ("reshaped", 2, 8)


def test_the_plot_fills_in_and_stop_acts_within_one_config():
    gate, sizes = Gate(at=3), []

    def plot(runs, ax):
        sizes.append(len(runs))

    explorer = tk.explore(gate, space={"n": range(100)}, isolate=False, plot=plot)
    assert gate.reached.wait(PATIENCE)
    assert sizes[0] == 1 and (explorer.progress.value, explorer.progress.max) == (3, 100)
    explorer.stop_button.click()
    gate.opened.set()
    assert list(settled(explorer).table["n"]) == gate.seen == [0, 1, 2, 3] and sizes[-1] == 4
    assert explorer.status.value == "Stopped after 4 of 100." and explorer.stop_button.disabled


def test_work_ends_with_the_last_view_and_close_frees_the_operands():
    gate, operand = Gate(at=3), np.ones(9)
    options = {"space": {"n": range(100)}, "isolate": False, "plot": blank}
    explorer, held = tk.explore(lambda x, n: gate(n), operand, **options), weakref.ref(operand)
    assert gate.reached.wait(PATIENCE)
    for views in (1, 2, 1):
        explorer.widget.set_state({"_view_count": views})
    assert not explorer.runs.stopped
    explorer.widget.set_state({"_view_count": 0})
    gate.opened.set()
    assert len(settled(explorer).table) == 4
    explorer.close()
    del explorer, operand
    gc.collect()
    assert held() is None


def test_arrays_can_be_the_values_of_a_control():
    space = {"calibration": [None, X, W]}
    explorer = tk.explore(tk.quantize, W, "q4_0", space=space, start={"calibration": [None, W]})
    assert list(explorer.controls["calibration"].buttons) == [
        "None",
        "float32 8×64",
        "float32 32×64",
    ]
    first, second = settled(explorer).table["calibration"]
    assert first is None and second is W


def test_a_heat_map_has_all_its_cells_from_the_first_result():
    gate = Gate(at=2)
    space = {"m": [1, 2, 3], "n": [1, 2, 3]}
    explorer = tk.explore(lambda m, n: gate(n), space=space, isolate=False)
    assert gate.reached.wait(PATIENCE)
    cells = explorer.figure.axes[0].images[0].get_array()
    gate.opened.set()
    assert (cells.shape, cells.count()) == ((3, 3), 1)
    assert settled(explorer).figure.axes[0].images[0].get_array().count() == 9


def test_a_dragged_slider_queues_no_stale_work():
    gate = Gate(at=0)
    explorer = tk.explore(gate, space={"n": range(50)}, start={"n": 0}, isolate=False, plot=blank)
    assert gate.reached.wait(PATIENCE)
    for n in range(1, 50):
        explorer.controls["n"].slider.value = n
    gate.opened.set()
    assert list(settled(explorer).table["n"]) == [49] and gate.seen == [0, 49]


def test_an_error_shows_as_text_and_is_raised_to_whoever_waits():
    def plot(runs, ax):
        if runs.table["n"][0] == 3:
            raise RuntimeError(MARKUP)

    explorer = tk.explore(
        lambda n: 1 / (n - 2), space={"n": [1, 2, 3]}, start={"n": 1}, isolate=False, plot=plot
    )
    assert settled(explorer).message.value == ""
    explorer.controls["n"].slider.value = 2
    assert "ZeroDivisionError" in settled(explorer).message.value
    explorer.controls["n"].slider.value = 3
    with pytest.raises(RuntimeError):
        settled(explorer)
    assert "&lt;img" in explorer.message.value and "<img" not in explorer.message.value
    assert explorer.picture.layout.display == "none"
    explorer.controls["n"].slider.value = 1
    assert settled(explorer).message.value == "" and explorer.picture.layout.display is None


def test_a_file_replaces_the_weight(tmp_path):
    mine, wide = RNG.standard_normal((16, 64), "f4"), RNG.standard_normal((8, 96), "f4")
    tk.save(path := tmp_path / "my model.safetensors", {"a": np.ones(3), MARKUP: mine, "z": wide})
    explorer = tk.explore(tk.matmul, X, W.T, space={"format": ["q4_0"]}, plot=blank)
    explorer.file.path.value = f' "{path}" '
    exact = X.astype(float) @ mine.T
    loss = np.linalg.norm(X @ tk.quantize(mine, "q4_0").numpy().T - exact) / np.linalg.norm(exact)
    assert settled(explorer).table["error"][0] == pytest.approx(loss, rel=1e-3)

    explorer.file.tensor.value = "z"
    assert "[8, 96]" in settled(explorer).table["case"][0] and "random" in explorer.message.value
    explorer.file.tensor.value = "a"
    with pytest.raises(ValueError, match="needs 2 axes"):
        settled(explorer)
    explorer.file.path.value = str(tmp_path / "missing.npy")
    with pytest.raises(FileNotFoundError):
        settled(explorer)
    assert "missing.npy" in explorer.message.value and explorer.table.empty
    explorer.file.path.value = ""
    assert "[64, 32]" in settled(explorer).table["case"][0]


def test_a_file_replaces_the_first_array_of_other_calls(tmp_path):
    np.save(path := tmp_path / "mine.npy", mine := RNG.standard_normal((3, 32), "f4"))
    start = {"dtype": "q8_0", "effort": 1}
    table = settled(tk.explore(tk.quantize, W, start=start, file=path, plot=blank)).table
    loss = np.linalg.norm(tk.quantize(mine, "q8_0").numpy() - mine) / np.linalg.norm(mine)
    assert table["error"].tolist() == [pytest.approx(loss)]
    table = settled(tk.explore(tk.add, W, W, space={"unroll": [1]}, file=path, plot=blank)).table
    assert table["case"][0].count("[3, 32]") == 2 and table["status"][0] == "ok"


@pytest.mark.parametrize(
    "function, options, message",
    [
        (np.matmul, {}, "say what to vary"),
        (np.matmul, {"space": [{"a": 1}, {"b": 1}]}, "one mapping"),
        (tk.matmul, {"space": {"mr": range(10**9)}}, "holds 1,000 values"),
        (tk.matmul, {"space": {"mr": [1, 2]}, "start": {"mr": 3}}, "mr=3"),
        (tk.matmul, {"space": {"mr": [1, 2]}, "start": {"nr": 3}}, "the parameters"),
        (tk.matmul, {"start": ["mr"]}, "start maps"),
        (tk.matmul, {"baseline": "numpy"}, "baseline is a function"),
        (tk.matmul, {"precision": "hihgest"}, "precision"),
    ],
)
def test_bad_arguments_are_refused_at_once(function, options, message):
    with pytest.raises(tk.ToolkitError, match=message):
        tk.explore(function, X, W.T, **options)


def test_the_budget_slider_plans_and_saves(tmp_path):
    tiny_llama.write(tmp_path)
    model = tk.models.open(tmp_path)
    survey = model.survey(formats=["q4_0", "q8_0"], tokens=64, context=32, timed=False)
    slider = settled(tk.explore(survey))
    assert list(slider.cost.options) == ["file size"] and slider.plan.bytes <= slider.budget.value
    for index, format in ((0, "q4_0"), (len(slider.budget.options) - 1, "q8_0")):
        slider.budget.index = index
        assert set(settled(slider).plan.formats.values()) == {format}

    slider.path.value = str(path := tmp_path / "out.gguf")
    said = []
    slider.status.observe(lambda change: said.append(change.new), "value")
    slider.save_button.click()
    assert settled(slider).plan.bytes == path.stat().st_size and "Quantizing: 1 of 2…" in said
    path.write_text("something else")
    slider.save_button.click()
    with pytest.raises(ValueError, match="exists"):
        settled(slider)
    assert path.read_text() == "something else" and not slider.budget.disabled
