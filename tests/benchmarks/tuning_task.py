"""Two tuners search one kernel's space, until they measure a config within 5% of the best."""

import functools
import importlib
import inspect
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.board import normal
from benchmarks.install import KERNEL_TUNER, PEERS
from benchmarks.rows.startup import BYTECODE

LONGEST = 60  # seconds; a search that has not arrived by then counts as this
STARTLESS = ["hybrid_vndx", "adaptive_tabu_greywolf"]  # strategies that refuse a first point
FOLDERS = ["TOOLKIT_HOME", "POCL_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR"]
SIZE = 384
SOURCE = """
#define JOIN(a, b) a##b
#define WIDE(name, width) JOIN(name, width)
kernel void gemm(global const float *a, global const float *b, global float *c, int n) {
    int column = get_global_id(0) * VECTORS * WIDTH, row = get_global_id(1) * ROWS;
    WIDE(float, WIDTH) sums[ROWS][VECTORS] = {0};
    for (int first = 0; first < n; first += UNROLL)
        #pragma unroll
        for (int step = 0; step < UNROLL; step++)
            #pragma unroll
            for (int i = 0; i < ROWS; i++)
                #pragma unroll
                for (int j = 0; j < VECTORS; j++)
                    sums[i][j] += a[(row + i) * n + first + step]
                        * WIDE(vload, WIDTH)(j, b + (first + step) * n + column);
    #pragma unroll
    for (int i = 0; i < ROWS; i++)
        #pragma unroll
        for (int j = 0; j < VECTORS; j++)
            WIDE(vstore, WIDTH)(sums[i][j], j, c + (row + i) * n + column);
}
"""
SPACE = {
    "ROWS": [1, 2, 4, 6, 8],
    "VECTORS": [1, 2, 3],
    "WIDTH": [4, 8, 16],
    "UNROLL": [1, 4],
    "block_size_x": [1, 4],
    "block_size_y": [1, 4, 16],
}
CONFIGS = [dict(zip(SPACE, values, strict=True)) for values in itertools.product(*SPACE.values())]


def arguments():
    a, b = normal(SIZE, SIZE, seed=1), normal(SIZE, SIZE, seed=2)
    return [a, b, np.zeros_like(a), np.int32(SIZE)]


def grid(p):
    whole = SIZE // (p["VECTORS"] * p["WIDTH"]), SIZE // p["ROWS"]
    return whole, (p["block_size_x"], p["block_size_y"])


def product(a, b, c, n):
    return np.einsum("mk,kn", a.astype(np.float64), b)  # without BLAS, whose threads would spin


def name(config):
    return " ".join(str(config[parameter]) for parameter in SPACE)


def start_of(seed):
    return random.Random(seed).choice(CONFIGS)


def our_kernel(**options):
    import toolkit as tk

    return tk.OpenCLKernel(SOURCE, "gemm", grid=grid, outputs=[2], **options)


def retimed(configs):
    """The configs' times when they take turns."""
    import toolkit as tk

    *matrices, size = arguments()
    call = [our_kernel(), *(tk.asarray(x, device="opencl") for x in matrices), size]
    rounds = [[tk.bench(*call, config=c, seconds=0.003).median for c in configs] for _ in range(15)]
    return dict(zip(map(name, configs), np.median(rounds, 0).tolist(), strict=True))


def true_times():
    """Every config's time, with the leaders timed again. It is found once for each device."""
    import toolkit as tk
    from toolkit.tuning import machine

    path = PEERS / "tuning-times.json"
    key = f"{machine.hardware('opencl')} {SPACE} {SOURCE}"
    known = json.loads(path.read_text()) if path.exists() else {}
    if key not in known:
        runs = tk.sweep(our_kernel(), *arguments(), space=SPACE, reference=product, resume=False)
        rows = sorted((row for row in runs if row["status"] == "ok"), key=lambda r: r["seconds"])
        times = {name(row): row["seconds"] for row in rows}
        known[key] = times | retimed([row["config"] for row in rows[:40]])
        path.write_text(json.dumps(known))
    return known[key]


class Arrived(BaseException):
    pass


def ours(seed, start):
    import toolkit as tk

    tune, kernel = tk.tune, our_kernel(config=start)

    def run(args, want, seen):
        options = {"reference": want, "seconds": 2 * LONGEST, "seed": seed, "lazy": True}
        for row in tune(kernel, *args, space=SPACE, **options):
            seen(row)

    return run


def start_bayes_opt(module, start):
    """It takes no start, so the start replaces one point of its first sample."""
    search = module.BayesianOptimization
    draw = inspect.unwrap(search.draw_latin_hypercube_samples)

    @functools.wraps(draw)
    def from_start(self, count):
        first = self.normalize_param_config(tuple(start.values()))
        others = [pair for pair in draw(self, count) if pair[0] != first]
        return [(first, self.find_param_config_index(first)), *others][:count]

    search.draw_latin_hypercube_samples = from_start


def kernel_tuner(seed, start, strategy):
    sys.path.append(str(KERNEL_TUNER))
    import kernel_tuner
    from scipy.stats import qmc

    module = importlib.import_module(kernel_tuner.interface._STRATEGY_IMPORTS[strategy])  # untimed
    random.seed(seed), np.random.seed(seed)
    module.LatinHypercube = qmc.LatinHypercube = functools.partial(qmc.LatinHypercube, rng=seed)
    options = {"max_fevals": len(CONFIGS)}
    if strategy == "bayes_opt":
        start_bayes_opt(module, start)
    elif strategy not in STARTLESS:
        options["x0"] = list(start.values())

    def run(args, want, seen):
        kernel_tuner.tune_kernel(
            "gemm", SOURCE, (SIZE, SIZE), args, SPACE, lang="OpenCL",
            grid_div_x=["block_size_x", "VECTORS", "WIDTH"], grid_div_y=["block_size_y", "ROWS"],
            answer=[None, None, want.astype(np.float32), None], atol=1e-3,
            strategy=strategy, strategy_options=options, metrics={"seen": seen}, quiet=True,
        )  # fmt: skip

    return run


def search(tuner, seed, times):
    """Seconds since the start, and the best config so far as a multiple of the best of all."""
    start, best, curve = start_of(seed), min(times.values()), []
    run = ours(seed, start) if tuner == "ours" else kernel_tuner(seed, start, tuner)
    args = arguments()
    want = product(*args)

    def seen(config):
        slowdown = min([times.get(name(config), np.inf) / best, *(y for _, y in curve)])
        curve.append((min(time.perf_counter() - began, LONGEST), slowdown))
        if slowdown <= 1.05 or curve[-1][0] == LONGEST:
            raise Arrived
        return 0

    began = time.perf_counter()
    try:
        run(args, want, seen)
    except Arrived:
        return curve
    return [*curve, (LONGEST, curve[-1][1])]


def cold_search(tuner, seed, times):
    """A search in a new process with empty caches. Its curve is added to a file.

    Python's bytecode is cached on both sides, as it is for an installed package.
    """
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(BYTECODE)}
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(FOLDERS, empty)
        command = [sys.executable, "-W", "ignore", "-m", __spec__.name, tuner, str(seed)]
        printed = subprocess.check_output(
            command, input=json.dumps(times), env=os.environ | caches | bytecode, text=True
        )
    curve = json.loads(printed.splitlines()[-1])
    with open(PEERS / "tuning-curves.jsonl", "a") as curves:
        print(json.dumps({"tuner": tuner, "seed": seed, "curve": curve}), file=curves)
    return curve[-1][0]


def two_seeds(tuner, seeds, times):
    return statistics.geometric_mean(cold_search(tuner, next(seeds), times) for _ in range(2))


if __name__ == "__main__":
    print(json.dumps(search(sys.argv[1], int(sys.argv[2]), json.load(sys.stdin))))
