"""What a row of the scoreboard is made of. Peers import this too, so it needs only numpy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_CPUINFO = Path("/proc/cpuinfo")
HAS_AMX = _CPUINFO.exists() and "amx_tile" in _CPUINFO.read_text()


def values(result):
    """A numpy, toolkit or torch result as an array of a type that every process knows."""
    if hasattr(result, "is_quantized"):
        result = result.dequantize() if result.is_quantized else result
        return (result.float() if result.is_floating_point() else result).numpy()
    array = np.asarray(result)
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


@dataclass
class Variant:
    """One way in which a side does the work, such as one weight layout."""

    label: str
    run: Callable  # the call that is timed
    read: Callable = values  # turns its result into what the case checks
    scored: bool = True  # False shows it for comparison only
    self_timed: bool = False  # `run` checks its own result and returns its seconds


def side(process):
    """Marks a generator of `Variant`s from a case's inputs, and names the process that runs it."""

    def mark(function):
        function.process = process
        return function

    return mark


@dataclass
class Case:
    name: str
    prepare: Callable  # () -> (inputs as a dict, a function from a result to its error)
    ours: Callable
    peers: Sequence[Callable]
    target: float | None  # the least ratio of our speed to the fastest peer's
    tolerance: float = 0  # the most error that we may have
    peer_tolerance: float = 0  # a peer is wrong past both tolerances
    work: float | None = None  # operations or values a call; without it, times are shown
    traffic: float | None = None  # bytes a call, if memory binds it
    limit: float | None = None  # seconds, where the target is a time
    group: str | None = None  # a row's mean weighs groups equally
    quick: bool = False  # whether --quick runs it
    timed: bool = True  # False: sides report some other cost in place of seconds


@dataclass
class Row:
    name: str
    title: str
    unit: str  # of 1e9 `Case.work` a second
    cases: Sequence[Case]
    mean_target: float | None = None
    threads: int | None = None  # for rows that compare one thread with one thread


def with_matrix_units(target):
    """Targets that count on AMX become "level with the peer" on other processors."""
    return target if HAS_AMX else 1.0


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def relative_error(want, got):
    if got.shape != want.shape:
        return np.inf
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))
