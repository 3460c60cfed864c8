"""How many tries each search needs on the recorded times: `python -m benchmarks.tuning_replay`.

Arguments name the searches; the default is all. It finds Kernel Tuner's best strategy.
"""

import contextlib
import math
import random
import statistics
import sys
import warnings
from unittest import mock

from benchmarks import tuning_task as task
from toolkit.tuning.search import search
from toolkit.tuning.space import Space

SEEDS, MOST_TRIES, NOISE = 30, 200, 0.03
OURS = ["model", "random"]
STRATEGIES = [
    "bayes_opt", "genetic_algorithm", "greedy_ils", "greedy_mls", "pso", "dual_annealing",
    "simulated_annealing", "diff_evo", "firefly_algorithm", *task.STARTLESS,
]  # fmt: skip


def ours(method, seed, measure):
    def row(point):
        return {"point": point, "status": "ok", "seconds": measure(point), "number": len(rows)}

    rows = []
    rows.append(row(task.start_of(seed)))
    for point in search(Space(task.SPACE), rows, lambda point: True, method, seed):
        rows.append(row(point))


def theirs(strategy, seed, measure):
    def benchmark(device, source, args, config, *options):
        spent = dict.fromkeys(["compile_time", "verification_time", "benchmark_time"], 0)
        return {"time": 1e3 * measure(config)} | spent

    run, args = task.kernel_tuner(seed, task.start_of(seed), strategy), task.arguments()
    with mock.patch("kernel_tuner.core.DeviceInterface.compile_and_benchmark", benchmark):
        run(args, args[2], lambda config: 0)


def tries(name, seed, times):
    tried, rng, near = set(), random.Random(seed), 1.05 * min(times.values())

    def measure(config):
        tried.add(task.name(config))
        if times[task.name(config)] <= near or len(tried) == MOST_TRIES:
            raise task.Arrived
        return times[task.name(config)] * math.exp(rng.gauss(0, NOISE))

    with contextlib.suppress(task.Arrived):
        (ours if name in OURS else theirs)(name, seed, measure)
        return MOST_TRIES  # it gave up
    return len(tried)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    times = task.true_times()
    for name in sys.argv[1:] or OURS + STRATEGIES:
        counts = [tries(name, seed, times) for seed in range(SEEDS)]
        usual, median = statistics.geometric_mean(counts), statistics.median(counts)
        missed = f"{counts.count(MOST_TRIES)} of {SEEDS} seeds had not arrived by {MOST_TRIES}"
        print(f"{name:23} geometric mean {usual:5.1f}, median {median:5.1f}; {missed}", flush=True)
