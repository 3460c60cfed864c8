"""The CPU backend's settings, and jobs: kernels bound to their scalars."""

from __future__ import annotations

import functools
import itertools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ... import plans
from ...errors import BadValue
from ...kernel import isa as isas
from ...kernel.llvm import LLVMBuilder
from . import jit, pool

ANY_THREADS = range(1, pool.MAX_THREADS + 1)
_TASKS_IN_A_ROUND = 4  # for each thread, at the least
_settings: dict[str, Any] = {}
os.register_at_fork(after_in_child=plans.forget)  # new jobs then start the child's own workers


def threads() -> int:
    """The most threads that one call uses: by default, the cores that this process may use."""
    if "threads" in _settings:
        return _settings["threads"]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, pool.MAX_THREADS)


def thread_counts() -> list[int]:
    """Those worth trying in a config."""
    return sorted({1, threads()})


def set_threads(count: int) -> None:
    """Set the most threads that one call uses."""
    if not isinstance(count, int | np.integer) or not 1 <= count <= pool.MAX_THREADS:
        raise BadValue(f"threads must be an integer from 1 to {pool.MAX_THREADS}; got {count!r}")
    _settings["threads"] = operator.index(count)
    plans.forget()


def isa() -> isas.Isa:
    if "isa" not in _settings:
        _settings["isa"] = isas.capped(os.environ.get("TOOLKIT_ISA") or isas.LADDER[0].name)
    return _settings["isa"]


def set_isa(cap: str | isas.Isa) -> None:
    """Cap the instruction set, as `TOOLKIT_ISA` does at the start."""
    _settings["isa"] = cap if isinstance(cap, isas.Isa) else isas.capped(str(cap))
    plans.forget()


@functools.lru_cache(maxsize=1024)
def _compile(target: isas.Isa, write: Callable[..., None], *args: Any) -> jit.Kernel:
    k = LLVMBuilder(target)
    write(k, *args)
    return jit.Kernel(k)


def kernel(write: Callable[..., None], *args: Any) -> jit.Kernel:
    """What `write(k, *args)` builds, compiled once. Sizes belong in parameters, not in `args`."""
    return _compile(isa(), write, *args)


def _in_rounds(words: np.ndarray, rounds: int, buffers: tuple[Any, ...]) -> None:
    words, tasks = words.copy(), int(words[pool.TASKS])
    for first, stop in itertools.pairwise(tasks * i // rounds for i in range(rounds + 1)):
        words[[pool.FIRST, pool.TASKS]] = first, stop - first
        pool.runner()(words.ctypes.data, buffers)


class Job(plans.Plan):
    """`tasks` runs of a kernel. `run` takes numpy arrays, in the order that `buffers` names.

    A long job goes in `rounds`, between which Ctrl-C can stop it.
    """

    def __init__(
        self,
        code: jit.Kernel,
        buffers: Sequence[str],
        scalars: Mapping[str, Any],
        tasks: int = 1,
        threads: int = 1,
        rounds: int = 1,
    ) -> None:
        self.code, self.threads = code, max(min(threads, tasks), 1)
        self.config, self.space = {}, {}
        self._words = words = np.zeros(pool.SCALARS + len(code.parameters), np.int64)
        words[[pool.KERNEL, pool.TASKS, pool.THREADS]] = code.address, tasks, self.threads
        for at, (name, type) in enumerate(code.parameters.items(), pool.SCALARS):
            value = buffers.index(name) if name in code.buffers else scalars[name]
            words[at:].view(type)[0] = value
        pool.grow(self.threads)
        self.start: Callable[[Any], None] = functools.partial(pool.runner(), words.ctypes.data)
        if (rounds := min(rounds, tasks // (_TASKS_IN_A_ROUND * self.threads))) > 1:
            self.start = functools.partial(_in_rounds, words, rounds)

    def run(self, buffers: tuple[Any, ...]) -> None:
        self.start(buffers)

    def source(self) -> str:
        return jit.assembly(self.code.ir, self.code.isa)
