"""compare, bench, source, parameters and the roofline."""

import math

import numpy as np
import pytest
from tuning_kernels import normal

import toolkit as tk
from toolkit.backends.cpu import jit
from toolkit.errors import BadType, BadValue
from toolkit.kernel import isa
from toolkit.kernel.llvm import LLVMBuilder
from toolkit.tuning import cpu_probes, timing
from toolkit.tuning.roofline import Roofline


def test_compare_by_hand():
    found = tk.compare([[3.0, 0.0], [0.0, 0.0]], [[3.0, 0.0], [4.0, 0.0]])
    assert (found.rmse, found.relative_rmse, found.max_abs, found.worst) == (2, 0.8, 4, (1, 0))
    assert found.cosine == pytest.approx(0.6)
    assert found.snr_db == pytest.approx(10 * math.log10(25 / 16))


def test_compare_spans_chunks_orders_and_devices(device):
    want = normal(300, 256)
    got = tk.quantize(want, "q4_0").to(device)
    error = got.numpy().astype(np.float64) - want
    found = tk.compare(got.T, want.T.astype(">f4"))
    assert found.rmse == pytest.approx(np.sqrt(np.mean(error**2)))
    assert found.max_abs == abs(error).max() == abs(error.T[found.worst])
    assert math.isnan(found.max_ulp)


@pytest.mark.parametrize(
    "dtype, step", [("float32", 2**-23), ("float16", 2**-10), ("bfloat16", 2**-7)]
)
def test_ulps_are_steps_of_the_results_dtype(dtype, step):
    assert tk.compare(tk.asarray([4 + 12 * step, 0], dtype), [4.0, 0.0]).max_ulp == 3


@pytest.mark.parametrize(
    "got, want, relative, snr, cosine",
    [
        ([0.0, 0.0], [0.0, 0.0], 0, math.inf, 1),
        ([], [], 0, math.inf, 1),
        ([1.0], [0.0], math.inf, -math.inf, 0),
        ([0.0], [1.0], 1, 0, 0),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], 0, math.inf, 1),
        ([np.nan, 1], [1.0, 1], math.inf, -math.inf, math.nan),
        ([np.inf, 1], [-np.inf, 1], math.inf, -math.inf, math.nan),
        ([1.1e200], [1e200], 0.1, 20, 1),
        ([1.1e-200], [1e-200], 0.1, 20, 1),
    ],
)
def test_degenerate_signals(got, want, relative, snr, cosine):
    found = tk.compare(got, want)
    wanted = pytest.approx((relative, snr, cosine), nan_ok=True)
    assert (found.relative_rmse, found.snr_db, found.cosine) == wanted


def test_wide_integers_keep_their_low_bits():
    assert tk.compare(np.array([2**62 + 1, -(2**63)]), np.array([2**62, -(2**63)])).max_abs == 1


def test_compare_finds_the_first_worst_value_at_any_length():
    for size in (*range(1, 10), 8193, 16391):
        got, want = np.ones(size, "f4"), np.ones(size, "f4")
        got[[size // 2, -1]] = 3
        found = tk.compare(got, want)
        assert (found.worst, found.max_abs) == ((size // 2,), 2)
        assert found.rmse == pytest.approx(np.sqrt(np.mean((got - want) ** 2)))


def test_compare_does_not_broadcast():
    with pytest.raises(BadValue, match=r"\(3, 1\) with \(3,\)"):
        tk.compare(np.ones((3, 1)), np.ones(3))


def test_bench_leaves_out_the_first_call_and_outliers(monkeypatch):
    now, costs = [0.0], iter([5.0, 0.01, 0.02, 0.01, 0.04, 0.02, 0.9])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    found = tk.bench(lambda: now.__setitem__(0, now[0] + next(costs)), seconds=0.5)
    assert (found.median, found.minimum, found.spread) == pytest.approx((0.02, 0.01, 0.01))
    assert found.compile_seconds == pytest.approx(4.98)
    assert "20 ms ± 10 ms" in repr(found) and math.isnan(found.gflops)


def test_bench_counts_the_work():
    found = tk.bench(tk.matmul, normal(8, 64), tk.quantize(normal(16, 64), "q8_0").T, seconds=0.01)
    assert (found.flops, found.bytes) == (2 * 8 * 16 * 64, 8 * 64 * 4 + 16 * 2 * 34 + 8 * 16 * 4)
    assert found.gflops == pytest.approx(found.flops / found.median / 1e9)


def test_bench_keeps_packing_and_transfers_apart(opencl):
    w = tk.asarray(normal(32, 32), device=opencl)
    found = tk.bench(tk.matmul, normal(32, 32), w, config={"strategy": "reshaped"}, seconds=0.01)
    assert min(found.kernel, found.pack, found.transfer) > 0
    assert found.kernel < found.median < found.wall


def test_source_and_parameters(opencl):
    x = normal(64)
    assert "__kernel" in tk.source(tk.exp, tk.asarray(x, device=opencl))
    assert tk.source(tk.exp, x, config={"unroll": 1}) != tk.source(tk.exp, x, config={"unroll": 2})
    found = tk.parameters(tk.exp, x, config={"unroll": 2})
    assert found.config["unroll"] == 2 and 2 in found.space["unroll"]
    with pytest.raises(BadValue, match="no toolkit kernel"):
        tk.source(np.exp, x)
    with pytest.raises(BadType, match="pass the function"):
        tk.bench(tk.exp(x))


@pytest.mark.parametrize("device", ["cpu", "opencl"], indirect=True)
def test_the_roofline_is_measured_once(device, monkeypatch):
    roof = tk.roofline(device)
    assert {"float32"} <= roof.peaks.keys() and list(roof.bandwidth)[-1] == "memory"
    assert all(0.01 < rate < 1e7 for rate in (*roof.peaks.values(), *roof.bandwidth.values()))
    monkeypatch.setattr("toolkit.tuning.roofline._measure", None)
    monkeypatch.setattr("toolkit.tuning.roofline._known", lambda *_: {})
    assert tk.roofline(device) == roof


def test_the_limit_is_the_slower_of_memory_and_arithmetic():
    roof = Roofline(
        "cpu", "", {"L2": 100, "memory": 10}, {"L2": 2e5, "memory": math.inf}, {"float32": 50}
    )
    square = tk.bench(tk.matmul, normal(100, 100), normal(100, 100), seconds=0.001)
    assert roof.limit(square) == (pytest.approx(2e6 / 50e9), "float32")
    long = tk.bench(tk.negative, normal(10**5), seconds=0.001)
    assert roof.limit(long) == (pytest.approx(8e5 / 10e9), "memory bandwidth")


@pytest.mark.parametrize(
    "name, probe, argument, instruction",
    [
        ("amx", cpu_probes._tiles, True, "tdpbf16ps"),
        ("amx", cpu_probes._tiles, False, "tdpbusd"),
        ("amx", cpu_probes._multiplying, "bfloat16", "vdpbf16ps"),
        ("amx", cpu_probes._multiplying, "int8", "vpdpbusd"),
        ("neon", cpu_probes._multiplying, "float32", "fmla"),
    ],
)
def test_probes_for_other_processors_keep_their_work(name, probe, argument, instruction):
    target = next(each for each in isa.LADDER if each.name == name)
    probe(k := LLVMBuilder(target), argument)
    assert jit.assembly(k.text(), target).count(instruction) >= 4
