"""Check and time the OpenCL products on one device, beside CLBlast and cuBLAS where they exist.

Exits with 1 if a result of ours is wrong.
"""

import argparse
import statistics
import sys
import time
from functools import partial

import numpy as np

import toolkit as tk
from benchmarks.board import normal, relative_error
from benchmarks.products import BOUNDS, DISTINCT_ROWS, label, repeat_rows
from toolkit import backends, plans
from toolkit.backends.opencl import runtime

# M x N x K: squares; layers of Llama 3 8B, GPT-2 and ResNet-50; primes.
LARGE = [
    (4096, 4096, 4096), (2048, 2048, 2048), (1024, 1024, 1024), (512, 14336, 4096),
    (64, 4096, 14336), (1024, 3072, 768), (12544, 256, 64), (2003, 3001, 1009),
]  # fmt: skip
SMALL = [(1024, 1024, 1024), (333, 1000, 777)]
DENSE = ["float32 highest", "float16 highest", "int8 highest"]
WEIGHTS = ["float16", "q8_0", "q6_k", "q4_0", "q4_k", "iq4_nl"]
ROUNDING = {"float16": 3e-4}  # of a result


def cases(is_cpu):
    """The weight's dtype, the precision and the shape."""
    shapes = SMALL if is_cpu else LARGE
    dense = [(*kind.split(), shape) for kind in DENSE for shape in shapes]
    # The weight is larger than any cache.
    vectors = [(weight, "highest", (1, 16384 if is_cpu else 128256, 4096)) for weight in WEIGHTS]
    batches = [(m, 2048 if is_cpu else 14336, 4096) for m in (4, 32, 512)]
    return dense + vectors + [("q4_k", "highest", shape) for shape in batches]


def seconds(call, wait):
    """The median time of a call, in a queue that is kept full."""

    def timed(count):
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    timed(1)
    count = min(max(int(0.01 / timed(1)), 1), 50)
    return statistics.median(timed(count) for _ in range(5))


class Problem:
    def __init__(self, weight, shape):
        (m, self.n, k), self.weight = shape, weight
        x, w = normal(DISTINCT_ROWS - 6, k), normal(DISTINCT_ROWS, k)
        if tk.dtype(weight).block_size > 1:
            self.rows = tk.quantize(w, weight, effort=0)
        else:
            x, w = ((each * 30 if weight == "int8" else each).clip(-127, 127) for each in (x, w))
            x, self.rows = x.astype(weight), tk.asarray(w.astype(weight))
        self.x, self.small = repeat_rows(x, m), x.astype("f8") @ self.rows.numpy().astype("f8").T

    def error(self, got):
        return relative_error(repeat_rows(repeat_rows(self.small.T, self.n).T, len(self.x)), got)


def ours(problem, precision, device):
    rows = np.frombuffer(problem.rows.tobytes(), "u1").reshape(DISTINCT_ROWS, -1)
    shape = problem.n, problem.x.shape[1]
    w = tk.frombuffer(repeat_rows(rows, problem.n).data, problem.weight, shape, device=device)
    call = partial(tk.matmul, tk.asarray(problem.x, device=device), w.T, precision=precision)
    with plans.recording() as launched:
        error = problem.error(call().numpy())
    wait = runtime.device(device).queue.finish
    elapsed = seconds(call, wait)
    with runtime.timeline() as events:
        for _ in range(5):
            call()
    wait()
    busy = sum(event.profile.end - event.profile.start for _, event in events) / 5e9
    return elapsed, busy, error, launched[0].config["strategy"], w.nbytes


def clblast(problem, device):
    """Its best config in float32. It has no float16 on NVIDIA, and no integers."""
    try:
        from benchmarks.peers.clblast import Gemm
    except ImportError:
        return None
    if len(problem.x) == 1 or problem.weight not in ("float32", "float16"):
        return None
    w = repeat_rows(problem.rows.numpy(), problem.n).T
    gemm = Gemm(runtime.device(device).info, problem.x.astype("f4"), w.astype("f4", order="C"))
    times = []
    for config in gemm.configs:
        try:
            gemm.run(config)
        except RuntimeError:  # the config asks too much of this device
            continue
        if problem.error(gemm.take_product(None)) < 1e-5:
            times.append(seconds(partial(gemm.enqueue, config), gemm.queue.finish))
    return min(times, default=None)


def cublas(problem, precision, device):
    """Through torch. Block weights are decoded beforehand: to float16 unless at "highest"."""
    try:
        import torch
    except ImportError:
        return None
    if not (runtime.device(device).is_nvidia and torch.cuda.is_available()):
        return None
    torch.set_float32_matmul_precision("medium" if precision == "fast" else "highest")
    x, rows = (torch.tensor(each, device="cuda") for each in (problem.x, problem.rows.numpy()))
    if problem.rows.dtype.block_size > 1 and (precision == "fast" or len(x) == 1):
        x, rows = x.half(), rows.half()
    w = rows[torch.arange(problem.n) % DISTINCT_ROWS]
    multiply = torch._int_mm if problem.weight == "int8" else torch.mm
    if problem.weight == "int8" and any(size % 8 for size in w.shape):
        return None
    layouts = w.T, w.T.contiguous()
    return min(seconds(partial(multiply, x, each), torch.cuda.synchronize) for each in layouts)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.device", description=__doc__)
    parser.add_argument("device", nargs="?", default="opencl")
    parser.add_argument("-k", default="", metavar="WORDS", help="cases with all these words")
    args = parser.parse_args()
    device, wrong = backends.resolve(args.device), 0
    on = runtime.device(device)
    print(f"{on.info.name}, driver {on.info.driver_version}. A ratio above 1 means we are faster.")
    row = "{:36} {:18} {:>9} {:>9} {:>9} {:>6} {:>8} {:>8} {:>8}".format
    titles = "call us", "device us", "GFLOP/s", "GB/s", "error", "CLBlast", "cuBLAS"
    print(row("case", "strategy", *titles))
    for weight, precision, shape in cases(on.is_cpu):
        name = f"{weight} {precision} {label(shape)}"
        if not all(word in name for word in args.k.split()):
            continue
        problem = Problem(weight, shape)
        elapsed, busy, error, strategy, nbytes = ours(problem, precision, device)
        peers = clblast(problem, device), cublas(problem, precision, device)
        rates = 2e-9 * np.prod(shape) / elapsed, 1e-9 * nbytes / elapsed
        figures = [f"{figure:,.0f}" for figure in (1e6 * elapsed, 1e6 * busy, *rates)]
        ratios = ["-" if peer is None else f"{peer / elapsed:.2f}x" for peer in peers]
        right = error <= (0 if weight == "int8" else ROUNDING.get(weight, BOUNDS[precision]))
        wrong += not right
        print(row(name, strategy, *figures, f"{error:.1e}", *ratios), "" if right else "WRONG")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
