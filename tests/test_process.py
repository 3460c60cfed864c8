"""Threads, forks, signals, limits and odd machines. Each test has a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

from toolkit.kernel import isa

PRELUDE = """
import faulthandler, gc, os, resource, signal, sys, threading, time
import numpy as np
import toolkit as tk
from toolkit.backends.cpu import runtime

faulthandler.dump_traceback_later(100, exit=True)

def work(seed):
    a = np.arange(200_000 + seed, dtype="f4") % 1000
    return np.array_equal(tk.add(tk.multiply(a, seed), a), a * (seed + 1))

def status(name):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name))

def refused(call):
    try:
        call()
    except tk.ToolkitError as error:
        return f"{isinstance(error, MemoryError)} {error}"
    raise AssertionError("no error")

if __name__ == "__main__":
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def run(tmp_path):
    def run(code, **env):
        script = tmp_path / "script.py"
        script.write_text(PRELUDE + textwrap.indent(textwrap.dedent(code), "    "))
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | env
        done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


def test_many_callers_and_more_threads_than_cores(run):
    run("""
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        for threads in (2, 13):
            tk.set_threads(threads)
            with ThreadPoolExecutor(6) as callers:
                assert all(callers.map(work, range(48)))
    """)


@on_linux
def test_forked_and_spawned_children_have_their_own_workers(run):
    run("""
        import multiprocessing
        tk.set_threads(3)
        assert work(0)
        compiling = threading.Thread(target=lambda: [f(1.0) for f in (tk.exp, tk.sin, tk.gelu)])
        compiling.start()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if work(0) and tk.log(1.0).item() == 0 and status("Threads") == 3 else 1)
        assert os.waitpid(child, 0)[1] == 0
        compiling.join()
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(2) as children:
                assert all(children.map(work, range(4)))
                assert children.apply(tk.negative, [tk.asarray([2], "int4")]).tolist() == [-2]
        assert work(1)
    """)


@on_linux
def test_idle_workers_sleep_and_wake_again(run):
    run("""
        def workers():
            tasks = set(os.listdir("/proc/self/task")) - others
            return [open(f"/proc/self/task/{t}/status").read().split() for t in sorted(tasks)]

        def naps():
            while any(words[words.index("State:") + 1] != "S" for words in workers()):
                time.sleep(0.01)
            return [words[words.index("voluntary_ctxt_switches:") + 1] for words in workers()]

        others = set(os.listdir("/proc/self/task"))
        tk.set_threads(3)
        assert work(0) and len(before := naps()) == 2
        assert work(0) and all(map(str.__ne__, naps(), before))
    """)


def test_ctrl_c_leaves_a_working_process(run):
    run("""
        tk.set_threads(2)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        angles = np.full(2_000_000, 1e22)
        for delay in (0.002, 0.01, 0.03, 0.1):  # while it compiles, and while it runs
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(1000):
                    tk.sin(angles)
                raise AssertionError("not interrupted")
            except KeyboardInterrupt:
                assert work(3) and np.allclose(tk.sin(angles[:50_000]), -0.8522008497671888)
    """)


@on_linux
def test_changing_shapes_leak_nothing_and_compile_nothing(run):
    run("""
        a = np.ones((200, 300), "f4")
        def calls(first):
            for i in range(first, first + 5000):
                x = a[: 2 + i % 197, : 2 + i % 293]
                assert tk.add(x, x[0], dtype="bfloat16").shape == x.shape
            gc.collect()
            return status("VmRSS"), status("Threads"), runtime._compile.cache_info().misses

        before, after = calls(0), calls(5000)
        assert after[0] - before[0] < 8000 and after[1:] == before[1:] and after[2] <= 8, after
    """)


@on_linux
def test_compiled_code_is_freed_even_from_a_cycle(run):
    run("""
        from toolkit.backends.cpu.jit import Kernel
        from toolkit.kernel.llvm import LLVMBuilder
        def cycles():
            for _ in range(4):
                cycle = [Kernel(LLVMBuilder(runtime.isa())) for _ in range(25)]
                cycle.append(cycle)
                del cycle
                gc.collect()
            return status("VmRSS")

        before = cycles()
        assert cycles() - before < 100 * 30  # kB
    """)


@on_linux
def test_impossible_sizes_are_refused_also_under_a_memory_cap(run):
    run("""
        assert work(0)
        room = status("VmSize") * 1024 + 2**28
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        column, vast = (np.broadcast_to(np.float32(1), (n, 1)) for n in (2**15, 2**40))
        square = np.broadcast_to(column, (2**15, 2**15))
        for call in (
            lambda: tk.add(column, column.T),
            lambda: tk.asarray(column, device="reference") + column.T,
            lambda: tk.asarray(square),
            lambda: tk.asarray(square, "int4"),
            lambda: tk.asarray(square, "q8_0"),
            lambda: tk.asarray(square, copy=False).tobytes(),
            lambda: tk.quantize(square, tk.affine("int8", axis=0), effort=2),
            lambda: tk.quantize(square[:1], "q4_0", calibration=square[:1]),
            lambda: tk.frombuffer(square, "float32", square.shape),
            lambda: tk.negative(np.broadcast_to(np.ones(1, ">f4"), square.shape)),
            lambda: tk.asarray(square, copy=False).reshape(-1),
        ):
            assert refused(call).startswith("True there is no room")
        assert "too large" in refused(lambda: tk.add(vast, vast.T))
        assert "too large" in refused(lambda: tk.frombuffer(b"", "int8", (0, 2**70)))
        assert "64 axes" in refused(lambda: tk.frombuffer(b"1", "int8", (1,) * 65))
        for rows in (1200, 1400):  # the first block is kept, until its room is needed
            assert tk.negative(square[:rows])[-1, -1].item() == -1
    """)


def test_the_environment_caps_the_instruction_set(run):
    show = "print(runtime.isa().name, work(2), 'ymm' in tk.source(tk.exp, np.ones(99, 'f4')))"
    assert run(show, TOOLKIT_ISA="Generic") == "generic True False"
    assert run("print(runtime.isa().name)", TOOLKIT_ISA="amx") == next(iter(isa.available()))
    assert "TOOLKIT_ISA takes amx" in run("print(refused(lambda: work(0)))", TOOLKIT_ISA="avx3")


def test_without_a_driver_the_other_devices_work(run):
    message = run("""
        import pyopencl
        def none():
            raise pyopencl.LogicError("clGetPlatformIDs failed: PLATFORM_NOT_FOUND_KHR")
        pyopencl.get_platforms = none
        assert tk.devices() == ["reference", "cpu"] and work(0)
        print(refused(lambda: tk.asarray(1, device="opencl")))
    """)
    assert "no OpenCL device was found" in message and "pocl" in message


def test_opencl_after_a_fork_is_an_error_and_no_hang(run, opencl):
    assert "spawn" in run("""
        x = tk.asarray([1, 2], device="opencl")
        if os.fork() == 0:
            signal.alarm(60)
            print(refused(x.numpy), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0 and x.tolist() == [1, 2]

        import multiprocessing
        with multiprocessing.get_context("fork").Pool(1) as children:
            for use in (tk.negative, tk.Tensor.numpy):
                assert "spawn" in refused(lambda: children.apply(use, [x]))
    """)


def test_a_home_that_cannot_be_written(run, tmp_path):
    """It lies below a file, which stops even root."""
    (tmp_path / "file").touch()
    names = "HOME", "TOOLKIT_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"
    code = """
        ones = np.ones((32, 32), "f4")
        assert work(0) and (ones @ tk.quantize(ones, "q4_0").T).numpy().max() == 32
        for device in tk.devices():
            assert (tk.asarray(ones, device=device) * 3).numpy().min() == 3
            print(device)
    """
    found = run(code, **dict.fromkeys(names, str(tmp_path / "file/home")))
    assert found == run("print(*tk.devices(), sep='\\n')")


def test_heavy_packages_load_only_on_use(run):
    heavy = {"pandas", "matplotlib", "pyopencl", "gguf", "safetensors", "ipywidgets", "scipy"}
    assert not heavy & set(run("assert work(0); print(*sys.modules)").split())


def test_a_user_without_a_home(run):
    """As in a container that runs under a number which the system has no name for."""
    run("""
        import pwd
        pwd.getpwuid = {}.__getitem__
        for name in ("HOME", "TOOLKIT_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
            os.environ.pop(name, None)
        assert tk.matmul([[2.0]], [[3.0]]).item() == 6
    """)


def test_ctrl_c_and_exit_while_saving_leave_the_old_file_alone(run, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "t.gguf").write_bytes(b"old")
    code = """
        from toolkit.files.mapping import Entry, TensorFile
        def save(midway):
            first = Entry(tk.dtype("int8"), (9,), lambda: tk.asarray(np.ones(9, "i1")))
            entries = {"a": first, "b": first._replace(read=lambda: midway() or first.read())}
            tk.save("t.gguf", TensorFile("gguf", entries, {}))

        os.chdir(os.environ["FOLDER"])
        try:
            save(lambda: signal.raise_signal(signal.SIGINT))
        except KeyboardInterrupt:
            print(*os.listdir())
        reached = threading.Event()
        stall = lambda: reached.set() or time.sleep(99)
        threading.Thread(target=save, args=[stall], daemon=True).start()
        assert reached.wait() and len(os.listdir()) == 2
    """
    assert run(code, FOLDER=str(folder)) == "t.gguf"
    assert [path.read_bytes() for path in folder.iterdir()] == [b"old"]


def test_a_thread_that_outlives_the_main_one_saves_and_loads(run, tmp_path):
    code = """
        def late():
            threading.main_thread().join()
            tk.save(os.environ["FILE"], np.arange(2_200_000))
            print(tk.load(os.environ["FILE"]).numpy().sum() == 2_199_999 * 1_100_000)

        threading.Thread(target=late).start()
    """
    assert run(code, FILE=str(tmp_path / "t.npy")) == "True"


def test_exit_while_threads_are_in_kernels(run):
    run("""
        a, busy = np.ones((512, 512), "f4"), threading.Semaphore(0)
        def repeat(call):
            while True:
                call(a.copy())
                busy.release()

        for call in (lambda x: tk.matmul(x, x), lambda x: tk.quantize(x, "q4_0")):
            call(a)
            threading.Thread(target=repeat, args=[call], daemon=True).start()
        for _ in range(20):
            busy.acquire()
    """)


def test_callers_share_a_weight_while_it_is_packed(run):
    run("""
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        x, values = np.random.default_rng(0).standard_normal((2, 96, 256), "f4")
        for threads in (2, 13):
            tk.set_threads(threads)
            w = tk.quantize(values, "q4_0")
            def is_right(rows):
                return np.allclose(x[:rows] @ w.T, x[:rows] @ w.numpy().T, atol=1e-3)
            with ThreadPoolExecutor(6) as callers:
                assert all(callers.map(is_right, [1, 96] * 20))
    """)


def test_forked_children_share_an_open_archive_with_a_thread(run, tmp_path):
    code = """
        import multiprocessing
        tk.save(os.environ["FILE"], {str(i): np.full(2000, i) for i in range(20)})
        file = tk.load(os.environ["FILE"])
        def read(passes):
            return all(t.tolist() == [int(n)] * 2000 for _ in passes for n, t in file.items())

        threading.Thread(target=read, args=[range(10**9)], daemon=True).start()
        with multiprocessing.get_context("fork").Pool(4) as children:
            assert all(children.map(read, [range(3)] * 8))
    """
    run(code, FILE=str(tmp_path / "t.npz"))
