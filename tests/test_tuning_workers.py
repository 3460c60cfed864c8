"""Whatever crashes or hangs, on this machine or on an executor's workers."""

import ctypes
import fcntl
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
from tuning_kernels import doubled, doubling, doubling_arguments, faults

import toolkit as tk
from toolkit.kernel import isa
from toolkit.tuning import host
from toolkit.tuning.payload import Trial
from toolkit.tuning.workers import Worker


def until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


def state(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0]


def is_gone(pid):
    try:
        return state(pid) == "Z"
    except (ProcessLookupError, FileNotFoundError):
        return True


def test_a_sweep_survives_bad_kernels_and_resumes(opencl):
    def run():
        space = faults("good", "endless", "typo", "wild", "also good")
        options = {"reference": doubled, "timeout": 2, "workers": 1}
        return tk.sweep(doubling(), *doubling_arguments(), space=space, **options).table

    first = run()
    assert list(first.status) == ["ok", "timeout", "build error", "crash", "ok"]
    assert "nonsense" in first.reason[2] and ":4:" in first.reason[2]
    assert list(first.seconds > 0) == [True, False, False, False, True] and not first.resumed.any()
    again = run()
    assert again.resumed.all() and again.seconds.equals(first.seconds)


@pytest.mark.parametrize("scale", [1, 1e-6])
def test_broken_kernels_are_rejected_with_their_reasons(opencl, scale):
    wanted = {
        "good": ("ok", ""),
        "nothing": ("unwritten", "left 64 of the 64"),
        "zeros": ("wrong", "has 0 at"),
        "tail": ("unwritten", "left 1 of the 64"),
        "past": ("out of bounds", "wrote 1 past the end of argument 1"),
        "before": ("out of bounds", "wrote 3 before the start of argument 1"),
        "input": ("changed input", "argument 0"),
        "reads past": ("wrong", r"has nan at \(63,\)"),
        "also good": ("ok", ""),
    }
    options = {"space": faults(*wanted), "reference": doubled, "isolate": False}
    runs = tk.sweep(doubling(), *doubling_arguments(scale), **options)
    for row, (status, reason) in zip(runs, wanted.values(), strict=True):
        assert row["status"] == status and re.search(reason, row["reason"])


def test_a_callable_may_fail_in_any_way():
    def call(how):
        {
            "fine": lambda: None,
            "raise": lambda: 1 / 0,
            "exit": sys.exit,
            "fault": lambda: ctypes.string_at(8),
            "hang": lambda: re.match("(a*)*b", "a" * 99),  # it never lets go of the interpreter
        }[how]()

    space = {"how": ["raise", "exit", "fault", "hang", "fine"]}
    table = tk.sweep(call, space=space, timeout=0.5).table
    assert list(table.status) == ["error", "error", "crash", "timeout", "ok"]
    assert "ZeroDivisionError" in table.reason[0] and "Segmentation" in table.reason[2]


def test_stop_ends_a_call_in_flight(tmp_path):
    def call(n, marker=tmp_path / "pid"):
        if n == 2:
            marker.with_name("new").write_text(str(os.getpid()))
            marker.with_name("new").rename(marker)
            time.sleep(600)

    runs = tk.sweep(call, space={"n": range(100)}, timeout=600, lazy=True)
    thread = threading.Thread(target=runs.wait)
    thread.start()
    until((tmp_path / "pid").exists)
    runs.stop()
    thread.join()
    assert list(runs.table.n) == [0, 1] and is_gone(int((tmp_path / "pid").read_text()))


UNGUARDED = """
import os, pathlib, re, sys
import toolkit as tk
print("started", flush=True)
def call(n):
    if n == 3 and not os.path.exists("pid"):
        pathlib.Path("new").write_text(str(os.getpid()))
        os.rename("new", "pid")
        re.match("(a*)*b", "a" * 99)
print(list(tk.sweep(call, space={"n": range(5)}, resume=True).table.resumed))
"""


def test_a_killed_script_leaves_no_worker_and_loses_only_the_config_in_flight(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    command = [sys.executable, "script.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as script:
        until((tmp_path / "pid").exists)
        script.kill()
    until(lambda: is_gone(int((tmp_path / "pid").read_text())))
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed == "started\n[True, True, True, False, False]\n"


def logging_call(folder):
    def call(n):
        start = time.time()
        time.sleep(0.004)
        with open(folder / str(n), "a") as log:
            print(start, time.time(), file=log)

    return call


def assert_timings_are_alone(folder):
    """A config's first call is its check, which may overlap with other checks only."""
    calls = [
        (*map(float, line.split()), i > 0)
        for path in folder.iterdir()
        for i, line in enumerate(path.read_text().splitlines())
    ]
    for ours in (call for call in calls if call[2]):
        assert not [c for c in calls if c is not ours and c[0] < ours[1] and ours[0] < c[1]]


def test_timings_on_one_host_never_overlap(tmp_path):
    with ThreadPoolExecutor(2) as executor:
        runs = tk.sweep(logging_call(tmp_path), space={"n": range(6)}, executor=executor)
    assert list(runs.table.status) == ["ok"] * 6 and all(runs.table.host)
    assert_timings_are_alone(tmp_path)


def test_a_sharer_leaves_while_another_waits_behind_a_second_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def share(entered, leave):
        with host.host_lock(alone=False, pause=nullcontext):
            entered.set()
            leave.wait(60)

    inside, leave = threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool, open(tmp_path / f"toolkit-{os.getuid()}.turn", "w") as turn:
        first = pool.submit(share, inside, leave)
        assert inside.wait(60)
        fcntl.flock(turn, fcntl.LOCK_EX)  # as a process does whose timing waits for the first
        pool.submit(share, threading.Event(), leave)
        until(host._entering.locked)
        leave.set()
        assert first.exception(20) is None


def test_a_timing_freezes_a_worker_that_compiles_and_stops_its_clock():
    def timing():
        with host.host_lock(alone=True):
            until(lambda: state(pid) == "T")
            frozen.set()
            time.sleep(0.6)

    with closing(Worker(timeout=0.3)) as worker, ThreadPoolExecutor(1) as pool:
        worker.environment("cpu", trial := Trial({}, None, None))
        pid, frozen = worker._process.pid, threading.Event()
        with worker._turn(pausable=True):
            pool.submit(timing)
            assert frozen.wait(60)
            assert worker._ask(worker.timeout, "environment", "cpu", trial)


def test_ctrl_c_ends_a_wait_for_another_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    interrupt = threading.get_ident(), signal.SIGINT
    with open(tmp_path / f"toolkit-{os.getuid()}.timing", "w") as lock:

        def inputs(n):
            if n == 1:
                fcntl.flock(lock, fcntl.LOCK_SH)  # as another process does while it compiles
                threading.Timer(0.2, signal.pthread_kill, interrupt).start()
            return n

        runs = tk.sweep(abs, inputs=inputs, space={"n": range(3)})
    assert runs.stopped and list(runs.table.n) == [0]


def test_a_trial_may_run_a_sweep_of_its_own():
    (row,) = tk.sweep(lambda: len(tk.sweep(abs, -1)), reference=2, isolate=False)
    assert "has 1 at" in row["reason"]


def test_different_hardware_is_never_ranked_together():
    names = list(isa.available())
    if len(names) < 2:
        pytest.skip("it takes two instruction sets to stand for two machines")
    context = multiprocessing.get_context("spawn")
    pools = [
        ProcessPoolExecutor(1, context, os.putenv, ("TOOLKIT_ISA", name))
        for name in (names[0], names[-1])
    ]
    by_thread = {}

    def submit(*task):
        turn = by_thread.setdefault(threading.get_ident(), len(by_thread))
        return pools[turn % 2].submit(*task)

    with pools[0], pools[1]:
        options = {"executor": SimpleNamespace(submit=submit), "workers": 2}
        runs = tk.sweep(lambda n: n, space={"n": range(6)}, **options)
    assert len(runs.winners) == runs.table.hardware.nunique() == 2
    with pytest.raises(tk.ToolkitError, match="different hardware"):
        runs.best  # noqa: B018


def test_a_dask_cluster_may_lose_a_worker():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.Client(**options, host="127.0.0.1", silence_logs=50) as client:
        x, space = doubling_arguments()[0], {"unroll": [1, 2, 4, 8], "lanes": [1, 2, 4]}
        victim = next(iter(client.run(os.getpid).values()))
        runs = tk.sweep(tk.exp, x, space=space, executor=client, lazy=True)
        for _ in runs:
            if len(runs) == 3:
                os.kill(victim, signal.SIGKILL)
        assert list(runs.table.status) == ["ok"] * 12 and (runs.table.error < 1e-6).all()
        assert tk.sweep(tk.exp, x, space=space, executor=client).table.resumed.all()
