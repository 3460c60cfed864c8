"""The search, and what plain calls make of its results."""

import math
import os
import random
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from tuning_kernels import (
    DOUBLE,
    NO_TAIL,
    doubled,
    doubling,
    doubling_arguments,
    normal,
    write_nothing_at,
)

import toolkit as tk
from toolkit import plans
from toolkit.backends.cpu import runtime
from toolkit.errors import BadConfig, BadType, BadValue, FileError
from toolkit.tuning import machine, trials, tuned, work_groups
from toolkit.tuning.search import search
from toolkit.tuning.space import Space
from toolkit.tuning.store import Store, StoreWarning


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("toolkit.tuning.runner._SAMPLING", 1e-4)
    plans.forget()
    yield tmp_path / "home"
    plans.forget()


@pytest.fixture
def costs(monkeypatch):
    """Kernels run and are checked, and take the time that the test gives their config."""
    rng, rule, real = random.Random(0), [None], trials.Timer.sample

    def sample(timer):
        seconds = rule[0](timer.launched[0].config) * rng.uniform(0.95, 1.05)
        return real(timer)._replace(seconds=seconds)

    monkeypatch.setattr(trials.Timer, "sample", sample)
    monkeypatch.setattr("toolkit.tuning.tune._LONGEST_FINAL", 0.05)
    return lambda function: rule.__setitem__(0, function)


def unroll(x, **options):
    return tk.parameters(tk.exp, x, **options).config["unroll"]


def tune_unroll(costs, x, fastest=8):
    costs(lambda config: 0.01 if config["unroll"] == fastest else 0.02)
    return tk.tune(tk.exp, x, space={"unroll": [1, 2, 8]})


def test_plain_calls_use_the_winner_here_and_nearby(costs):
    x = normal(4096)
    usual, found = unroll(x), tune_unroll(costs, x)
    assert (found.verdict, found.config["unroll"], found.stored) == ("faster", 8, True)
    assert found.speedup == pytest.approx(2, 0.1) and "times as fast" in repr(found)
    assert unroll(x) == unroll(tk.asarray(x[:3000])) == 8 != usual
    assert unroll(x, config={}) == unroll(x[:100]) == usual and unroll(x, config={"unroll": 1}) == 1
    assert unroll(x.astype(np.float16)) != 8
    tune_unroll(costs, x[:2048], fastest=2)
    assert (unroll(x[:2500]), unroll(x[:3500])) == (2, 8)
    tk.forget_tuning()
    assert unroll(x) == usual


def test_a_new_process_uses_it_without_loading_the_tuner(costs):
    tune_unroll(costs, normal(4096))
    script = """
import sys, numpy as np, toolkit as tk
with tk.plans.recording() as launched:
    tk.exp(np.ones(4096, "f4"))
heavy = {"pandas", "toolkit.tuning.tune", "pyopencl"}
print(launched[0].config["unroll"], heavy & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "8 set()\n"


def test_a_tuned_config_holds_only_for_its_threads_and_code(costs, monkeypatch):
    x, threads = normal(4096), runtime.threads()
    tune_unroll(costs, x)
    tk.set_threads(threads + 1)
    elsewhere = unroll(x)
    tk.set_threads(threads)
    assert elsewhere != 8 == unroll(x)
    monkeypatch.setattr(machine, "_code", lambda: "another release")
    plans.forget()
    assert unroll(x) != 8


def test_a_tie_keeps_the_default_and_a_later_search_must_beat_the_winner(costs):
    x = normal(4096)
    usual = unroll(x)
    costs(lambda config: 0.01)
    found = tk.tune(tk.exp, x, space={"unroll": [1, 2, 8]})
    assert (found.verdict, found.config["unroll"], unroll(x)) == ("tie", usual, usual)
    tune_unroll(costs, x + 1)
    assert tk.tune(tk.exp, x + 2, space={"unroll": [1]}).config["unroll"] == unroll(x) == 8


def test_a_products_own_space_is_searched_and_its_winner_is_right_elsewhere(costs):
    x, w = normal(20, 256), tk.quantize(normal(48, 256), "q4_0")
    usual = tk.parameters(tk.matmul, x, w.T, precision="fast").config
    costs(lambda config: 0.02 if config == usual else 0.01)
    found = tk.tune(tk.matmul, x, w.T, precision="fast", seconds=1.5)
    assert tk.parameters(tk.matmul, x, w.T, precision="fast").config == found.config != usual
    assert set(found.table.status) <= {"ok", "invalid", "slow"}
    borrowed = tk.frombuffer(w.tobytes(), "q4_0", w.shape, copy=False)
    for rows, weight in [(x[:7], w[:17]), (x, borrowed)]:
        got = tk.matmul(rows, weight.T, precision="fast")
        assert tk.compare(got, rows.astype(float) @ weight.numpy().T).relative_rmse < 8e-3


def test_a_config_that_was_slow_beside_a_faster_one_can_win_without_it(costs):
    x = normal(4096)
    costs(lambda config: {8: 0.01, 4: 0.02}.get(config["unroll"], 0.04))
    first = tk.tune(tk.exp, x, space={"unroll": [8, 4]}, search="exhaustive")
    assert list(first.table.status) == ["ok", "ok", "slow"]
    # Nor may the earlier winner, which is now ruled out, make it look slow.
    found = tk.tune(tk.exp, x, space={"unroll": [8, 4]}, restrictions=lambda p: p.unroll < 8)
    assert found.config["unroll"] == unroll(x) == 4


def test_a_stopped_search_claims_no_tie_and_stores_nothing(costs):
    costs(lambda config: 0.01 if config["unroll"] == 8 else 0.02)
    found = tk.tune(tk.exp, normal(4096), space={"unroll": [8, 2]}, search="exhaustive", lazy=True)
    for row in found:
        if row["unroll"] == 8:
            found.stop()
    assert (found.verdict, found.stored, len(found)) == ("unfinished", False, 2)
    found = tk.tune(tk.exp, normal(4096), lazy=True)
    found.stop()
    assert found.wait().verdict == "unfinished"


def test_plain_calls_get_no_float16_sums_however_well_they_did(costs):
    ones = np.ones((8, 64), np.float32)  # which they sum exactly
    costs(lambda config: 0.01 if config.get("accumulator") == "float16" else 0.02)
    found = tk.tune(tk.matmul, ones, ones.T, space={"accumulator": ["float16"]})
    assert (found.verdict, found.stored) == ("faster", False)
    x = normal(8, 64)
    assert tk.compare(tk.matmul(x, x.T), x.astype(float) @ x.T).relative_rmse < 3e-6


def test_plain_calls_get_nothing_that_only_a_loose_tolerance_let_through(costs, monkeypatch):
    write_nothing_at(monkeypatch, unroll=8)
    costs(lambda config: 0.01 if config["unroll"] == 8 else 0.02)
    found = tk.tune(tk.exp, normal(99), space={"unroll": [8]}, tolerance=math.inf)
    assert (found.verdict, found.stored) == ("faster", False) and unroll(normal(99)) != 8


def test_a_winner_that_never_met_the_default_is_not_stored(costs):
    costs(lambda config: {4: 0.03, 8: 0.02}.get(config["unroll"], 0.01))
    found = tk.tune(tk.exp, normal(99), space={"unroll": [8]}, config={"unroll": 4})
    assert found.config["unroll"] == 8 != unroll(normal(99))


def test_restrictions_bind_an_operations_own_space(costs):
    costs(lambda config: 0.01 / config["unroll"])
    found = tk.tune(tk.exp, normal(99), restrictions=lambda p: p.unroll < 8 and p.lanes == 4)
    assert set(found.table.lanes[1:]) == {4} and found.config["unroll"] == 4


def test_a_config_that_fails_at_launch_gives_way_to_the_default(monkeypatch):
    class Picky(plans.Plan):
        def __init__(self, config):
            self.config, self.space = config, {}

        def run(self, buffers):
            if self.config:
                raise BadConfig("not with these operands")
            buffers[0].append("ran")

    monkeypatch.setattr(plans, "sources", [lambda problem: [{"tuned": 1}]])
    plan, log = plans.make(None, Picky, ()), []
    plans.launch(plan, (log,)), plans.launch(plan, (log,))
    assert log == ["ran", "ran"] and plan.config == {}


def test_float16_sums_are_not_stored_past_the_bound(opencl, costs):
    a = tk.asarray(normal(8, 64), device=opencl)
    costs(lambda config: 0.01 if config["accumulator"] == "float16" else 0.02)
    options = {"space": {"accumulator": ["float16"]}, "isolate": False}
    found = tk.tune(tk.matmul, a, a.T, **options)
    assert list(found.table.status) == ["ok", "wrong"] and found.verdict == "tie"
    assert tk.tune(tk.matmul, a, a.T, precision="fast", **options).verdict == "faster"
    longer = tk.asarray(normal(8, 128), device=opencl)
    assert (
        tk.parameters(tk.matmul, longer, longer.T, precision="fast").config["accumulator"]
        == "float32"
    )


def test_a_users_winner_is_used_only_where_it_was_checked(opencl):
    kernel = tk.OpenCLKernel(
        NO_TAIL, "gemm", grid=lambda p, a, b, c, n, k: (c.shape[::-1], None), outputs=[2],
        config={"STEP": 1},
    )  # fmt: skip

    def arguments(m, n, k):
        return normal(m, k), normal(k, n), np.zeros((m, n), np.float32), n, k

    found = tk.tune(
        kernel, *arguments(64, 64, 64), space={"STEP": [1, 16, 48]},
        reference=lambda a, b, *_: a.astype(float) @ b,
    )  # fmt: skip
    assert found.config == {"STEP": 16} and "wrong" in set(found.table.status)
    assert tk.parameters(kernel, *arguments(64, 64, 64)).config == {"STEP": 16}
    a, b, *rest = arguments(1, 17, 33)
    np.testing.assert_allclose(kernel(a, b, *rest), a @ b, atol=1e-4)


def test_an_unused_macro_is_a_tie(opencl, costs):
    costs(lambda config: 0.001)
    options = {"space": {"UNUSED": [0, 1]}, "reference": doubled, "isolate": False}
    found = tk.tune(doubling(""), *doubling_arguments(), **options)
    assert (found.verdict, found.config, list(found.table.tie)) == (
        "tie",
        {"UNUSED": 0},
        [True] * 2,
    )


@pytest.mark.parametrize(
    "line, is_read",
    [("", False), ("TILE_X", True), ("TI\\\nLE_X", True), ("#include NAME", True)]
    + [("#define J(a, b) a##b\nJ(TILE_, X)", True), ("#define J(a, b) a##b\nJ(TILE_, Y)", False)],
)
def test_only_what_the_source_may_read_needs_a_build(opencl, line, is_read):
    assert ("TILE_X" in doubling(line).defines({"TILE_X": 1})) == is_read
    assert "TILE_X" in doubling("OTHER").defines({"TILE_X": 1, "OTHER": "TILE_X"})


def test_local_memory_and_numpy_numbers_reach_a_worker(opencl):
    import pyopencl as cl

    source = "kernel void k(global int *a, local int *l) { l[0] = N; a[0] = l[0]; }"
    kernel = tk.OpenCLKernel(
        source, "k", grid=lambda p: (1, 1), outputs=[0], config={"N": np.int8(7)}
    )
    args, options = (np.zeros(1, np.int32), cl.LocalMemory(4)), {"workers": 1, "seed": np.int8(1)}
    found = tk.tune(kernel, *args, space={}, reference=np.int32([7]), **options)
    assert found.stored and found.config == {"N": 7}


def test_any_change_is_a_miss(opencl, monkeypatch, tmp_path):
    header = tmp_path / "factor.h"
    header.write_text("// one\n")

    def resumed(source=DOUBLE % "", size=64, options="", grid=64, dtype="f4", **more):
        source = '#include "factor.h"\n' + source.replace("float", "T")
        kernel = tk.OpenCLKernel(
            source, "twice", grid=lambda p: (grid, None), outputs=[1],
            options=f"-I {tmp_path} {options}",
        )  # fmt: skip
        a = np.ones(size, dtype)
        more = {"space": {"T": "float"}, "reference": doubled, "isolate": False} | more
        return tk.sweep(kernel, a, a.copy(), **more).table.resumed[0]

    assert not resumed() and resumed()
    changes = [
        {"source": DOUBLE % " "}, {"size": 65}, {"dtype": "i4"}, {"options": "-cl-mad-enable"},
        {"grid": 32}, {"reference": lambda a, c: 3 * a}, {"tolerance": 0}, {"resume": False},
    ]  # fmt: skip
    assert not any(resumed(**change) for change in changes) and resumed()
    with monkeypatch.context() as patch:
        patch.setattr(machine, "driver", lambda device: "a newer driver")
        assert not resumed()
    header.write_text("// two\n")
    assert not resumed()


def test_a_plain_callable_is_measured_afresh():
    assert not any(tk.sweep(abs, -1, isolate=False).table.resumed[0] for _ in range(2))


def test_work_group_modes(opencl, costs):
    assert work_groups.sizes("rapid", (100, 1)) == [[1, 2, 8], [1]]
    assert work_groups.sizes("normal", (12, 100)) == [
        [1, 2, 3, 4, 6, 8, 12],
        [1, 2, 4, 5, 8, 10, 16, 20, 25, 32],
    ]
    assert list(map(len, work_groups.sizes("exhaustive", (100, 100, 3)))) == [64, 32, 3]
    costs(lambda config: 0.01 if config.get("lws_x") == 8 else 0.02)
    kernel, arguments = doubling(""), doubling_arguments()
    found = tk.tune(kernel, *arguments, reference=doubled, work_groups="rapid", isolate=False)
    assert len(found) == 4 and tk.parameters(kernel, *arguments).config == {"lws_x": 8}


def bowl(p):
    return 1 + sum(
        math.log2(p[name] / best) ** 2 for name, best in zip("abcd", (4, 64, 16, 2), strict=True)
    )


def explore(space, method, allows=lambda p: True, seed=0):
    rows = []
    for point in search(Space(space), rows, allows, method, seed):
        if allows(point):
            rows.append(
                {"point": point, "status": "ok", "seconds": bowl(point), "number": len(rows)}
            )
            yield point


@pytest.mark.parametrize("seed", range(3))
def test_the_model_finds_the_best_of_millions_in_a_few_dozen_tries(seed):
    space = dict.fromkeys("abcd", [2**i for i in range(8)]) | {"unused": range(10**6)}
    assert any(
        bowl(p) == 1 for p, _ in zip(explore(space, "model", seed=seed), range(70), strict=False)
    )


@pytest.mark.parametrize("method", ["model", "random", "exhaustive"])
def test_every_search_tries_each_allowed_point_once(method):
    space = {"a": [1, 2, 4], "b": [1, 2, 4], "c": [1, 2], "d": [1]}
    tried = [tuple(p.values()) for p in explore(space, method, lambda p: p["a"] != p["b"])]
    assert len(tried) == len(set(tried)) == 12


def test_the_budget_holds_and_slow_configs_are_dropped(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def call(n):
        now[0] += 0.01 * (1 if n == 0 else 5)
        return 1.0

    found = tk.tune(call, space={"n": range(10**9)}, reference=1.0, seconds=3, isolate=False)
    assert 2.5 < now[0] < 3.2 and found.config == {"n": 0} and not found.stored
    assert list(found.table.status[1:].unique()) == ["slow"] and len(found) > 20


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: tk.tune(tk.quantize, x, "q8_0"), "no parameters to tune"),
        (lambda x: tk.tune(tk.matmul, x, x, space={"precision": ["fast"]}), "changes the problem"),
        (lambda x: tk.tune(tk.exp, tk.asarray(x, device="reference")), "no parameters to tune"),
        (lambda x: tk.tune(np.exp, x, space={"n": [1]}), "reference="),
        (lambda x: tk.tune(tk.exp, x, search="clever"), "search is one of"),
        (lambda x: tk.tune(tk.exp, x, seconds=0), "more than 0"),
        (lambda x: tk.tune(tk.exp, x, work_groups="rapid"), "OpenCL device"),
        (lambda x: tk.tune(tk.matmul, x, x[:5]), "cannot multiply"),
    ],
)
def test_what_cannot_be_tuned(call, message):
    with pytest.raises(BadValue, match=message):
        call(normal(32))


def test_a_kernels_arguments_are_checked(opencl):
    kernel, (a, c) = doubling(""), doubling_arguments()
    assert kernel(a[::-1], c) is c and (c == 2 * a[::-1]).all()
    for args, message in [((a,), "takes 2"), ((a.astype(float), c), "float64"), ((a, 1), "output")]:
        with pytest.raises(BadType, match=message):
            kernel(*args)
    with pytest.raises(BadConfig, match="a line of text"):
        kernel(a, c, config={"X": "1\n#error"})
    with pytest.raises(BadConfig, match="restriction"):
        doubling("", restrictions=lambda p: p.X < 3)(a, c, config={"X": 3})


def damaged(path):
    path.write_bytes(path.read_bytes()[:100] + b"\xff" * 5000)


def newer(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 2")


def foreign(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE notes (text)")


@pytest.mark.parametrize("spoil", [damaged, newer, foreign])
def test_an_unusable_database_stops_nothing_and_is_left_alone(costs, spoil):
    x, path = normal(4096), tuned.database()
    tune_unroll(costs, x)
    spoil(path)
    before = path.read_bytes()
    plans.forget()
    assert unroll(x) != 8
    with pytest.warns(StoreWarning, match="results.sqlite"):
        tune_unroll(costs, x, fastest=2)
    assert unroll(x) == 2 and path.read_bytes() == before


def test_a_read_only_database_is_still_read(costs, monkeypatch):
    x, path, connect = normal(4096), tuned.database(), sqlite3.connect
    tune_unroll(costs, x)
    before = path.read_bytes()

    def read_only(name, *args, **options):  # permissions do not bind root
        name = name if options.get("uri") else f"{name.as_uri()}?immutable=1"
        return connect(name, *args, **options | {"uri": True})

    monkeypatch.setattr(sqlite3, "connect", read_only)
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.warns(StoreWarning, match="readonly"):
        tk.sweep(tk.sin, x)
    tuned._read.cache_clear(), plans.forget()
    assert unroll(x) == 8 and path.read_bytes() == before
    with pytest.warns(StoreWarning), pytest.raises(FileError, match="cannot change"):
        tk.forget_tuning()


@pytest.mark.filterwarnings("error")
def test_many_can_write_at_once():
    def write(writer):
        with closing(Store(tuned.database())) as store:
            for i in range(50):
                store.put(f"{writer} {i}", "", "trial", {"point": {"i": i}, "status": "error"})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(6)))
    assert len(tk.results()) == 300
