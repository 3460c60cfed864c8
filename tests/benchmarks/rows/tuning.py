"""How soon a tuner measures a config within 5% of the best. Five rounds make ten seeds."""

import functools
import itertools

from benchmarks import tuning_task
from benchmarks.board import Case, Row, Variant, side


def searching(label, tuner, times):
    run = functools.partial(tuning_task.two_seeds, tuner, itertools.count(), times)
    return Variant(label, run, self_timed=True)


@side("fresh")
def ours(d):
    yield searching("ours", "ours", d.times)


@side("fresh")
def kernel_tuner(d):
    yield searching(f"Kernel Tuner {d.strategy}", d.strategy, d.times)


def case(strategy):
    def prepare():
        return {"times": tuning_task.true_times(), "strategy": strategy}, None

    return Case(f"gemm 384, 540 configs, {strategy}", prepare, ours, [kernel_tuner], 2)


# In `tuning_replay`, these strategies need the fewest tries: in the geometric mean, and the median.
CASES = [case("diff_evo"), case("bayes_opt")]
ROWS = [Row("tuning", "Time to within 5% of the best config", "time", CASES)]
