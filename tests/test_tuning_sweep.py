"""Sweeps in this process: what parameters mean, the checks, and the results."""

import csv
import itertools
import json
import math
import random
import re
import threading
import time

import numpy as np
import pytest
from tuning_kernels import normal, write_nothing_at

import toolkit as tk
from toolkit.backends.cpu import runtime
from toolkit.errors import BadFile, BadType, BadValue
from toolkit.tuning import host
from toolkit.tuning.runner import beats
from toolkit.tuning.space import Space

X, W = normal(8, 256), normal(32, 256, seed=1)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("toolkit.tuning.runner._SAMPLING", 1e-4)
    monkeypatch.setattr("toolkit.tuning.sweep._FINAL_SECONDS", 1e-3)


def here(function, *args, **options):
    return tk.sweep(function, *args, isolate=False, **options)


def relative(got, want):
    return np.linalg.norm(np.asarray(got) - want) / np.linalg.norm(want)


def test_a_formats_loss_is_shown_and_is_no_fault():
    space = {"format": ["q4_0", "int8", "float16", "q4_q"], "precision": ["highest", "fast"]}
    table = tk.sweep(tk.matmul, X, W.T, space=space).table
    assert list(table.status) == ["ok"] * 6 + ["invalid"] * 2 and "q4_q" in table.reason[6]
    want = X.astype(np.float64) @ W.T
    assert table.error[0] == pytest.approx(
        relative(X @ tk.quantize(W, "q4_0").numpy().T, want), 1e-3
    )
    assert table.kernel_error[0] < 3e-6 < table.kernel_error[1] < 8e-3
    assert list(table.gflops[:6]) == pytest.approx(list(2 * 8 * 32 * 256 / table.seconds[:6] / 1e9))


def test_formats_of_one_name_are_different_cases():
    formats = [tk.affine("int8", axis=-1, group=group, symmetric=True) for group in (32, 64)]
    assert len(tk.sweep(tk.matmul, X, W.T, space={"format": formats}).winners) == 2


def test_effort_and_dtype_reach_the_quantizer():
    table = tk.sweep(tk.quantize, W, space={"dtype": ["q4_k"], "effort": [0, 1]}).table
    errors = [relative(tk.quantize(W, "q4_k", effort=effort), W) for effort in (0, 1)]
    assert list(table.error) == pytest.approx(errors, 1e-4)


def test_shapes_keep_dtypes_and_memory_order():
    shapes = [(1, 16, 64), (3, 5, 32, 2), (4, 4, 33)]
    table = tk.sweep(tk.matmul, X, tk.quantize(W, "q8_0").T, space={"shape": shapes}).table
    assert list(table.status) == ["ok", "ok", "invalid"] and "rows of 33" in table.reason[2]
    assert table.case[1].startswith("matmul(float32[2, 3, 32], q8_0[2, 32, 5]")


def test_inputs_make_the_arguments_once_for_each_of_their_values():
    made = []

    def inputs(side):
        made.append(side)
        return normal(1, side, side, 4), normal(8, 3, 3, 4)

    space = {"precision": ["highest", "high"], "side": [5, 6], "stride": [2]}
    runs = tk.sweep(tk.conv2d, inputs=inputs, space=space)
    assert made == [5, 6] and set(runs.table.status) == {"ok"} and len(runs.winners) == 2


def test_threads_and_devices():
    seen, before = set(), runtime.threads()
    here(lambda: seen.add(runtime.threads()), space={"threads": [1, 3]})
    assert seen == {1, 3} and runtime.threads() == before
    seen = set()
    here(lambda x: seen.add(getattr(x, "device", None)), X, space={"device": ["cpu", "reference"]})
    assert seen == {"cpu", "reference"}


@tk.elementwise
def gated(a, b):
    return a * tk.sigmoid(a) * b


@pytest.mark.parametrize(
    "function, args, keywords",
    [
        (gated, (X, tk.asarray(X, "bfloat16")), {}),
        (tk.less, (X[::-1, ::2], 0.5), {}),
        (tk.asarray(X).astype, ("int4",), {"saturate": True}),
        (tk.add, (X, X), {"dtype": tk.affine("uint8", scale=0.1, zero_point=100)}),
        (tk.exp, (X * 100,), {"out": np.zeros_like(X)}),
        (tk.matmul, (tk.quantize(X, "int8"), tk.quantize(W, "int8").T), {"dtype": "int32"}),
        (tk.matmul, (np.ones((2, 256), "f4"), (W - W.mean(1, keepdims=True)).T), {}),
        (tk.fully_connected, (X.astype("f2"), W.astype("f2"), W[:, 0]), {"activation": "relu"}),
        (tk.matmul, ([[1, 2]], [[3], [4]]), {}),
    ],
)
def test_right_operations_pass(function, args, keywords):
    (row,) = tk.sweep(function, *args, **keywords)
    assert (row["status"], row["reason"]) == ("ok", "")


def test_a_toolkit_kernel_cannot_pass_on_the_last_ones_output(monkeypatch):
    write_nothing_at(monkeypatch, unroll=2)
    whole = np.arange(77, dtype=np.int8)
    for x in (normal(77), whole):
        assert list(tk.sweep(tk.negative, x, space={"unroll": [1, 2]}).table.status) == [
            "ok",
            "unwritten",
        ]
    tk.plans.forget()


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_tolerance_is_relative_and_follows_the_dtype(dtype, scale):
    scale = scale if dtype != "float16" else scale**0.25
    a, b = (X * scale).astype(dtype), W.T.astype(dtype)

    def multiply(a, b, fault):
        result = a[:, : -1 if fault == "tail" else None] @ b[: -1 if fault == "tail" else None]
        result[3, 3] *= fault != "one"
        return result * {"zeros": 0, "slightly": 1 + 100 * np.finfo(dtype).eps}.get(fault, 1)

    space = {"fault": ["none", "tail", "one", "zeros", "slightly"]}
    reference = a.astype(np.longdouble) @ b
    table = here(multiply, a, b, space=space, reference=reference.astype(np.float64)).table
    assert list(table.status) == ["ok"] + ["wrong"] * 4 and "at (3, 3)" in table.reason[2]
    assert table.seconds[1:].isna().all()


def test_inputs_are_restored_and_the_callers_stay_untouched():
    def accumulate(x, y, spoil):
        y += x
        x *= not spoil

    x, y = normal(9), normal(9, seed=1)
    options = {"updates": [1], "reference": lambda x, y: x + y}
    table = here(accumulate, x, y, space={"spoil": [False, True, False]}, **options).table
    assert list(table.status) == ["ok", "changed input", "ok"]
    assert (x == normal(9)).all() and (y == normal(9, seed=1)).all()


def test_a_result_is_checked_again_after_its_timing():
    calls = iter(range(10**9))
    (row,) = here(lambda: min(next(calls), 1), reference=0)
    assert row["status"] == "wrong"


def test_a_reference_need_not_take_the_outputs():
    options = {"outputs": [1], "space": {"n": [1, 2]}}
    runs = here(lambda x, y, n: np.multiply(x, n, y), X, X, reference=lambda x, n: x * n, **options)
    assert list(runs.table.error) == [0, 0]


def test_a_billion_points_cost_nothing():
    space = {"a": range(1000), "b": range(10**6)}
    runs = here(
        lambda a, b: 0, space=space, samples=5, restrictions=lambda p: p.a % 2 == p["b"] % 2
    )
    assert len(runs) == 5 and all(row["a"] % 2 == row["b"] % 2 for row in runs)
    lazy = here(lambda a, b: 0, space=space, lazy=True)
    assert lazy.total == 10**9 and [row["b"] for row in itertools.islice(lazy, 3)] == [0, 1, 2]


def test_a_sample_ends_on_time_and_from_all_over_the_space():
    space, options = {"a": range(10**9)}, {"samples": 10**6, "seconds": 0.05}
    assert not len(here(lambda a: 0, space=space, restrictions=lambda p: False, **options))
    runs = here(lambda a: 0, space=space, lazy=True, **options | {"seconds": 600})
    assert max(row["a"] for row in itertools.islice(runs, 10)) > 10**8


def test_a_lack_of_memory_costs_one_row_and_is_not_remembered():
    def inputs(size):
        return np.zeros(size, np.uint8)

    table = here(len, inputs=inputs, space={"size": [1, 2**62, 2]}).table
    assert list(table.status) == ["ok", "error", "ok"] and "MemoryError" in table.reason[1]
    for _ in range(2):
        (row,) = here(bytes, 2**62, resume=True)
        assert (row["status"], row["resumed"]) == ("error", False)


def test_a_products_precision_sets_the_tolerance_against_any_reference():
    w = tk.quantize(W, "q4_0")
    (row,) = tk.sweep(tk.matmul, X, w.T, precision="fast", reference=X @ w.numpy().T)
    assert row["status"] == "ok" and row["error"] > 1e-5


def test_a_space_has_each_point_once():
    space = Space([{"a": [1, 2, 3], "b": np.arange(2)}, {"a": "text"}])
    want = [{"a": a, "b": b} for a in (1, 2, 3) for b in (0, 1)] + [{"a": "text"}]
    assert [space[i] for i in range(space.size)] == want
    assert sorted(space.shuffled(0)) == list(range(7))


def test_an_interrupt_keeps_what_was_measured():
    def call(n):
        if n == 3:
            raise KeyboardInterrupt

    runs = here(call, space={"n": range(100)})
    assert list(runs.table.n) == [0, 1, 2] and runs.stopped and "stopped early" in repr(runs)


def test_stop_acts_within_one_config():
    def call(n):
        if n == 4:
            stopper = threading.Thread(target=runs.stop)
            stopper.start(), stopper.join()

    runs = here(call, space={"n": range(100)}, lazy=True)
    assert [row["n"] for row in runs] == [0, 1, 2, 3, 4] == list(runs.table.n)


def test_a_race_tells_wins_from_noise():
    rng = np.random.default_rng(0)

    def wins(gain):
        drift = np.exp(rng.normal(0, 0.3, (500, 31)))
        ours, theirs = (drift * np.exp(rng.normal(0, 0.05, drift.shape)) for _ in range(2))
        return sum(map(beats, ours, gain * theirs))

    assert wins(1) <= 1 and wins(1.15) >= 495


def test_the_best_is_the_fastest_and_the_first_wins_a_tie(monkeypatch):
    now, rng = [0.0], random.Random(0)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def call(cost, unused):
        now[0] += cost * rng.uniform(0.97, 1.03)

    runs = here(call, space={"cost": [0.0012, 0.001], "unused": ["a", "b", "c"]})
    assert (runs.best.cost, runs.best.unused) == (0.001, "a")
    assert list(runs.ties.unused) == ["a", "b", "c"] and "tie with 2 more" in repr(runs)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"space": {"m": [1]}}, BadValue, "no parameter 'm'; it has: n"),
        ({"space": {"n": []}}, BadValue, "no values"),
        ({"space": [1, 2]}, BadType, "maps names"),
        ({"restrictions": "n < 3"}, BadType, "is a function"),
        ({"space": {"n": [1]}, "restrictions": lambda p: p.m}, BadValue, "'m' has no value"),
        ({"space": {"n": itertools.count()}}, BadValue, "too many values"),
        ({"space": {"n": range(10**20)}}, BadValue, "too many values"),
        ({"space": {"n": range(10**9)}}, BadValue, "pass samples= or seconds="),
        ({"samples": 10**9}, BadValue, "from 1 to 1,000,000"),
        ({"flops": "many"}, BadValue, "flops is a number"),
        ({"timeout": -1}, BadValue, "timeout"),
        ({"timeout": 1, "isolate": False}, BadValue, "need worker processes"),
        ({"outputs": [1]}, BadValue, "argument 1"),
        ({"executor": "cluster"}, BadType, "executor is"),
        ({"n": threading.Lock()}, BadType, "isolate=False"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        tk.sweep(lambda n=0: n, **options)


TEXTS = ["=1+1", "<b>$x$</b>", "4", 'a,"b"\nc', "'; DROP TABLE results; --", "é", "-x"]
TEXTS += ["", "007", "1-2", "True", "1,5", "\t@x"]


@pytest.fixture
def awkward():
    def call(text, size):
        if text == "4":
            raise OSError("<script>")

    return here(call, space={"text": TEXTS, "size": [(1, 2)]})


def test_text_stays_text(awkward, tmp_path):
    page = awkward._repr_html_()
    assert "<b>" not in page and "<script>" not in page and "&lt;script&gt;" in page
    awkward.save(tmp_path / "runs.csv")
    saved = (tmp_path / "runs.csv").read_text()
    assert all(f"\n'{text}," in saved for text in ("=1+1", "007", "1-2", "True", "\t@x"))
    assert set(TEXTS) <= set(tk.results().table.text)


@pytest.mark.parametrize("name", ["runs.csv", "runs.json"])
def test_exports_come_back_the_same(awkward, tmp_path, name):
    awkward.save(tmp_path / name)
    back = tk.results(tmp_path / name)
    assert back.table.equals(awkward.table) and back.best.text == awkward.best.text


def test_a_spreadsheet_may_save_the_file_again(awkward, tmp_path):
    awkward.save(path := tmp_path / "runs.csv")
    with open(path, newline="") as file:
        lines = [[re.sub(r"^(\d+)\.", r"\1,", cell) for cell in line] for line in csv.reader(file)]
    with open(path, "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["Title"], [], *lines, [""] * 20])
    assert tk.results(path).table.equals(awkward.table)


@pytest.mark.parametrize(
    "line, message",
    [
        ("ok,fast,{},1", "line 3: seconds cannot be 'fast'"),
        ("ok,-1,{},1", "seconds cannot be -1"),
        ("ok,,{},1", "has no time"),
        ("OK,1,{},1", "'OK' is no status"),
        ("ok,1,7,1", "config cannot be 7"),
        ("ok,1,5,{},1", "line 3 has 5 cells"),
        ('ok,1,"{', "unexpected end"),
    ],
)
def test_a_damaged_file_is_refused_with_its_line(tmp_path, line, message):
    (path := tmp_path / "r.csv").write_text(
        f"status,seconds,config,format_version\nok,1,,1\n{line}"
    )
    with pytest.raises(BadFile, match=message):
        tk.results(path)


def test_other_hardware_is_compared_and_never_ranked(awkward, tmp_path):
    awkward.save(tmp_path / "ours.json")
    theirs = json.loads((tmp_path / "ours.json").read_text(), parse_constant=pytest.fail)
    theirs["rows"] = [row | {"hardware": "another"} for row in theirs["rows"]]
    (tmp_path / "theirs.json").write_text(json.dumps(theirs))
    both = tk.results(tmp_path / "ours.json", tmp_path / "theirs.json")
    assert len(both.winners) == 2 and both.winners.hardware[1] == "another"
    with pytest.raises(BadValue, match="different hardware"):
        both.best  # noqa: B018
    (tmp_path / "theirs.json").write_text(json.dumps(theirs | {"format_version": 2}))
    with pytest.raises(BadFile, match="newer toolkit"):
        tk.results(tmp_path / "theirs.json")


def test_a_sweep_with_nothing_right_says_why():
    runs = tk.sweep(tk.add, X, X, space={"unrol": [1, 2]})
    with pytest.raises(BadValue, match="unknown config parameter 'unrol'"):
        runs.best  # noqa: B018
    assert math.isnan(runs.table.seconds[0])


def test_timing_waits_for_the_threads_that_a_reference_left_spinning(monkeypatch):
    clock = {"used": 0.0, "spins": 0}

    def sleep(seconds):
        clock["used"] += seconds * (clock["spins"] > 0)
        clock["spins"] = max(clock["spins"] - 1, 0)

    def reference():
        clock["spins"] = 10
        return np.zeros(1)

    fake = type("Clock", (), {"sleep": sleep, "process_time": lambda: clock["used"]})
    monkeypatch.setattr(host, "time", fake)
    runs = tk.sweep(lambda: np.full(1, clock["spins"], float), reference=reference, isolate=False)
    assert list(runs.table["status"]) == ["ok"]
