"""Drivers, buffers and launches; and devices that do less than the one at hand."""

import copy
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from opencl_doubles import as_gpu
from scalars import same

import toolkit as tk
from toolkit import backends, plans
from toolkit.backends.opencl import drivers, memory, runtime
from toolkit.errors import BadConfig, DeviceError
from toolkit.kernel.opencl import OpenCLBuilder
from toolkit.kernel.pocl import PoclBuilder


@pytest.fixture
def on(opencl):
    return runtime.device(backends.resolve(opencl))


@pytest.fixture
def pretend(on, monkeypatch):
    """Put a changed copy in the device's place. It has no kernels yet."""

    def pretend(original, **changes):
        changed = copy.copy(original)
        vars(changed).update(changes)
        monkeypatch.setitem(runtime._devices, on.name, changed)
        plans.forget()

    yield pretend
    plans.forget()


class Sloppy(OpenCLBuilder):
    """Its quotients and roots are two ulp too large, which OpenCL allows."""

    def emit(self, expression, type, lanes=1):
        if type == "f4" and (" / " in expression or expression.startswith("sqrt")):
            expression = f"({expression}) * 1.0000002f"
        return super().emit(expression, type, lanes)


@pytest.mark.parametrize("trusted", [False, True])
def test_rough_division_is_refined(trusted, on, pretend):
    pretend(as_gpu(on), builder=Sloppy, divides_exactly=trusted)
    a, b = np.random.default_rng(0).lognormal(0, 9, (2, 4000)).astype("f4")
    a[:6], b[:6] = [0, -0.0, np.inf, 1, 1, np.nan], [1, 1, 1, np.inf, 0, 1]
    x = tk.asarray(a, device="opencl")
    with np.errstate(all="ignore"):
        for got, want in ((x / b, a / b), (tk.sqrt(x), np.sqrt(a))):
            assert np.array_equal(got, want, equal_nan=True) != trusted


class WithoutAvx2(PoclBuilder):
    def text(self):
        return "#undef __AVX2__\n#undef __F16C__\n" + super().text()


def test_pocl_on_other_processors(on, pretend):
    if on.builder is not PoclBuilder:
        pytest.skip("not PoCL")
    pretend(on, builder=WithoutAvx2)
    values = np.random.default_rng(0).standard_normal((3, 128), "f4")
    for weights in (tk.quantize(values, name) for name in ("iq4_nl", "nf4")):
        want = weights.to("reference").numpy().astype("f2")
        same(weights.to("opencl").astype("float16"), want)


def test_kernels_that_allow_only_small_groups(on, pretend, monkeypatch):
    pretend(as_gpu(on))
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: 24)
    groups, enqueue = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(
        cl, "enqueue_nd_range_kernel", lambda *a: groups.append(a[3]) or enqueue(*a)
    )
    x = tk.asarray(np.full((32, 32), 2, "f4"), device="opencl")
    assert ((tk.quantize(x + x, "q4_0").astype("float32") @ x).numpy() == 256).all()
    assert on.is_nvidia or max(map(np.prod, groups)) <= 24
    with pytest.raises(BadConfig, match="at most 24"):
        tk.add(x, x, config={"group": 32})


def test_a_buffer_may_have_the_largest_size(on, pretend):
    pretend(on, largest_buffer=1 << 20)
    held = memory.allocate(on.name, 1 << 20)
    assert cl.Buffer.from_int_ptr(held.int_ptr).size == 1 << 20
    with pytest.raises(DeviceError, match="takes buffers of 1,048,576 bytes"):
        memory.allocate(on.name, (1 << 20) + 1)


def test_an_upload_does_not_see_later_changes(on):
    gate, values = cl.UserEvent(on.context), np.arange(100, dtype="f4")
    cl.enqueue_barrier(on.queue, [gate])
    x = tk.asarray(values, device="opencl")
    values[:] = 0
    gate.set_status(cl.command_execution_status.COMPLETE)
    same(x, np.arange(100, dtype="f4"))


def test_the_best_device():
    def info(type, unified, units, version="OpenCL 3.0"):
        facts = {"host_unified_memory": unified, "max_compute_units": units, "version": version}
        return SimpleNamespace(type=type, available=1, compiler_available=1, **facts)

    cpu, gpu = cl.device_type.CPU, cl.device_type.GPU
    rising = [info(gpu, 0, 60, "OpenCL 1.1 Mesa"), info(cpu, 1, 128), info(gpu, 1, 96)]
    rising += [info(gpu, 0, 28), info(gpu, 0, 46)]
    assert sorted(rising[::-1], key=drivers.rank) == rising


def test_threads_start_one_device(on, monkeypatch):
    monkeypatch.setattr(runtime, "_devices", {})
    monkeypatch.setattr(runtime, "Device", lambda name: time.sleep(0.02) or object())
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(runtime.device, [on.name] * 4))) == 1


def test_threads_share_kernels(on):
    weight = tk.asarray(np.ones((40, 24), "f4"), device="opencl")

    def work(i):
        x = tk.asarray(np.full((9 + i % 7, 40), i, "f4"), device="opencl")
        return (((x + i) @ weight).numpy() == 80 * i).all()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as threads:
            assert all(threads.map(work, range(300)))
    finally:
        sys.setswitchinterval(interval)


def test_changing_shapes_compile_nothing_and_hold_little(on, monkeypatch):
    monkeypatch.setattr(memory, "_MOST_IDLE_BYTES", 1 << 20)
    a = tk.asarray(np.ones((300, 300), "f4"), device="opencl")

    def calls(numbers):
        for i in numbers:
            x = a[: 33 + 4 * (i % 61), : 36 + 4 * (i % 53)]
            y = tk.matmul(x + x[0], a[: x.shape[1], :64], config={"strategy": "reshaped_rhs_only"})
            assert on.pool.managed_bytes - on.pool.active_bytes < 2 << 20
        assert (y.numpy() == 2 * x.shape[1]).all()
        return runtime.kernel.cache_info().misses

    assert calls(range(200)) == calls(range(200, 600))


def test_a_column_is_read_without_its_matrix(on, monkeypatch):
    values, sizes, download = np.arange(2**19, dtype="i4").reshape(-1, 512), [], memory.download
    monkeypatch.setattr(memory, "download", lambda *a: sizes.append(a[3] - a[2]) or download(*a))
    same(tk.asarray(values, device="opencl")[::-1, 5].numpy(), values[::-1, 5])
    assert sizes == [4 * len(values)]


PINNING = """
import os
from toolkit.backends.opencl import drivers
if {confined}:
    os.sched_setaffinity(0, [os.cpu_count() - 1])
drivers.hardware()
assert "POCL_AFFINITY" not in os.environ
cores = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
print(len({{min(each) for each in cores if len(each) == 1}}))
"""


@pytest.mark.parametrize("confined", [False, True])
def test_pocl_pins_its_threads_only_to_our_cores(confined, on):
    if on.builder is not PoclBuilder or not drivers._may_pin():
        pytest.skip("not PoCL on a whole Linux machine")
    found = subprocess.check_output([sys.executable, "-c", PINNING.format(confined=confined)])
    assert int(found) == (1 if confined else os.cpu_count())
