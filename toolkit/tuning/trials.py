"""Runs trials where they are measured: in a worker, or in this process."""

from __future__ import annotations

import contextlib
import functools
import math
import pickle
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..backends.cpu import runtime
from ..errors import BadConfig, BadType, BadValue, BuildError, DeviceError
from ..ops.storage import borrow
from . import machine
from .checks import default_tolerance, judge
from .launches import describe
from .operands import Guarded, Operand
from .payload import Case, Trial
from .subject import Subject
from .timing import Timer, Timing

Row: TypeAlias = dict[str, Any]
STATUSES = (
    "ok", "slow", "invalid", "build error", "wrong", "unwritten", "out of bounds", "changed input",
    "error", "crash", "timeout", "lost",
)  # fmt: skip
_SETTLED, _LONGEST_REASON = 0.01, 4000
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 31


class Failed(Exception):
    """A trial's `status`, its `reason`, and what else is known.

    A `passing` failure may be the machine's, such as a lack of memory, so a rerun tries again.
    """

    def __init__(self, status: str, reason: str, spoils: bool = False, **known: Any) -> None:
        self.row: Row = {"status": status, "reason": reason[:_LONGEST_REASON], **known}
        self.spoils = spoils  # whether the process can no longer be trusted

    def __reduce__(self) -> tuple[Any, ...]:
        return Failed, ("", ""), vars(self)


def failure(error: BaseException, is_known: bool) -> Failed:
    if isinstance(error, BuildError):
        # Without a compiler's "error" line, the cause may be a full disk.
        return Failed("build error", str(error), passing="error" not in str(error))
    if isinstance(error, (BadValue, BadType) if is_known else BadConfig):
        return Failed("invalid", str(error))
    reason = f"{type(error).__name__}: {error}"
    return Failed("error", reason, isinstance(error, DeviceError), passing=True)


@contextlib.contextmanager
def applied(trial: Trial) -> Iterator[None]:
    """The trial's threads and instruction set, for a while."""
    threads, isa = runtime.threads(), runtime.isa()
    changes = [
        (runtime.set_threads, trial.threads, threads, trial.threads not in (None, threads)),
        (runtime.set_isa, trial.isa, isa, trial.isa not in (None, isa.name)),
    ]
    with contextlib.ExitStack() as undo:
        for setter, new, old, differs in changes:
            if differs:
                setter(new)  # type: ignore[operator]
                undo.callback(setter, old)  # type: ignore[arg-type]
        yield


def _label(name: int | str) -> str:
    return f"argument {name}" if isinstance(name, int) else f"`{name}`"


class Station:
    """Holds one case. Its methods are the steps of a trial, each with a deadline of its own."""

    def do(self, step: str, *args: Any) -> Any:
        try:
            return getattr(self, step)(*args)
        except Failed:
            raise
        except (Exception, SystemExit) as error:
            refusable = step in ("environment", "load") or self.subject.is_known
            raise failure(error, refusable) from None

    def environment(self, device: str, trial: Trial) -> tuple[str, str]:
        with applied(trial):
            return machine.hardware(device), machine.environment(device)

    def load(self, case: Case | bytes) -> bool:
        """Returns whether pausing this process would pause a call. A GPU would carry on."""
        self.case = case = pickle.loads(case) if isinstance(case, bytes) else case
        self.subject = Subject(case.function, (), {})
        written = [n for n in case.arguments if n in (*case.outputs, *case.updates)]
        if case.expected and written and len(case.expected) != len(written):
            count = len(case.expected)
            raise BadValue(f"the reference gives {count} results for {len(written)} outputs")
        wanted = dict(zip(written, (each.values for each in case.expected or ()), strict=False))
        self.guarded: dict[int | str, Guarded] = {}
        for name, value in case.arguments.items():
            if isinstance(value, Operand):
                poison = value.poison(wanted.get(name)) if name in case.outputs else None
                self.guarded[name] = Guarded(value, name in written, poison)
        values = case.arguments | {name: each.value for name, each in self.guarded.items()}
        self.args = [value for name, value in values.items() if isinstance(name, int)]
        self.keywords = {name: value for name, value in values.items() if isinstance(name, str)}
        return self.subject.is_known and machine.is_processor(case.device)

    def build(self, trial: Trial) -> float:
        start = time.perf_counter()
        if self.subject.kernel:
            self.subject.kernel.build(self.args, trial.keywords.get("config") or {})
        return time.perf_counter() - start

    def _start(self, trial: Trial, keywords: Row) -> Timer:
        def reset() -> None:
            for name in self.case.updates:
                self.guarded[name].restore()

        call = functools.partial(self.case.function, *self.args, **keywords | trial.keywords)
        return Timer(call, self.subject.is_known, reset if self.case.updates else None)

    def check(self, trial: Trial) -> Row:
        """Run once on clean inputs and poisoned outputs."""
        self._trial = trial
        for each in self.guarded.values():
            each.forget_packed()
            if each.written:
                each.restore()
        try:
            with applied(trial):
                self._timer = timer = self._start(trial, self.keywords)
            results, unwritten = self._results(timer)
        except BaseException:
            for each in self.guarded.values():
                each.restore(guards=True)
            raise
        row: Row = {"compile_seconds": timer.first}
        if self.subject.is_known and (found := describe(timer.launched)):
            row |= {"config": found.config, "space": found.space, "problem": found.problem}
        precision = (self.keywords | trial.keywords).get("precision", "highest")
        errors, reason = self._judge(results, precision)
        timer.result = None
        if reason or (unwritten and not self.case.expected):
            raise Failed("unwritten" if unwritten else "wrong", unwritten or reason, **row | errors)
        return row | errors

    def _results(self, timer: Timer) -> tuple[list[Any], str]:
        """What the call wrote, or else returned; and what it left poisoned."""
        results, unwritten = [], ""
        for name, each in self.guarded.items():
            data, fault = each.read()
            if fault:
                status, verb = fault
                raise Failed(status, f"{verb} {_label(name)}", status == "out of bounds")
            if each.written:
                results.append(each.operand.over(data, "cpu"))
            if each.poison is not None and data.size and not unwritten:
                word = f"u{min(each.operand.dtype.block_bytes, 8)}"
                left = np.count_nonzero(data.view(word) == each.poison.view(word))
                sure = self.case.expected or each.operand.dtype.bits >= 32 or left == data.size
                if left and sure and borrow(results[-1]).layout.is_contiguous:
                    size = math.prod(each.operand.shape)
                    unwritten = f"left {left:,} of the {size:,} values of {_label(name)} unwritten"
        returned = timer.result if isinstance(timer.result, tuple) else (timer.result,)
        return results or list(returned), unwritten

    def _judge(self, results: Sequence[Any], precision: str) -> tuple[Row, str]:
        case = self.case
        if not case.expected:
            return {}, ""
        if len(results) != len(case.expected) or any(each is None for each in results):
            count = sum(each is not None for each in results)
            return {}, f"gave {count} results, and the reference {len(case.expected)}"
        inputs = [g.operand for name, g in self.guarded.items() if name not in case.outputs]
        depth = max((size for each in inputs for size in each.shape), default=1)
        depth = depth if case.depth is None else case.depth
        multiplies = any(len(plan.problem.sizes) == 4 for plan in self._timer.launched)
        promised = precision if case.depth or multiplies else None
        errors, reasons, dtypes = [], [], [each.dtype for each in inputs]
        for i, (got, want) in enumerate(zip(results, case.expected, strict=True)):
            usual = default_tolerance(borrow(got).dtype, dtypes, depth, promised)
            error, reason = judge(got, want, usual if case.tolerance is None else case.tolerance)
            errors.append(error)
            if reason:
                reasons.append(f"result {i} {reason}" if results[1:] else f"the result {reason}")
        row = {"error": max(errors), "kernel_error": max(errors), "tolerance": usual}
        if case.unconverted and not reasons:
            pairs = zip(results, case.unconverted, strict=True)
            row["error"] = max(judge(got, want, math.inf)[0] for got, want in pairs)
        return row, next(iter(reasons), "")

    def time(self, seconds: float, cutoff: float) -> Row:
        """Time the call that was just checked."""
        with applied(self._trial):
            samples = self._timer.samples(seconds, _SETTLED, cutoff)
        found = Timing.of(self._timer, samples)
        if len(samples) > 2 and not self.subject.is_operation:  # a race may show only now and then
            self.check(self._trial)
        flops = found.flops if self.case.flops is None else self.case.flops
        return {
            "status": "ok" if len(samples) > 2 else "slow",
            "reason": "" if len(samples) > 2 else "right, but dropped as far slower than the best",
            "seconds": found.median,
            "spread": found.spread,
            "gflops": flops / max(found.median, 1e-12) / 1e9,
            "gbps": found.gbps,
            "pack_share": found.pack / max(found.kernel + found.pack, 1e-12),
        }

    def race(self, trials: Sequence[Trial], seconds: float) -> list[list[float]]:
        """Each trial's time in every round. They take turns, so that drift touches all alike."""
        timers = []
        for trial in trials:
            with applied(trial):
                timers.append(self._start(trial, self.keywords))
        times: list[list[float]] = [[] for _ in trials]
        start, turn = time.perf_counter(), seconds / _MOST_ROUNDS / len(trials)
        for round in range(_MOST_ROUNDS):
            if round >= _FEWEST_ROUNDS and time.perf_counter() - start > seconds:
                break
            for i in np.random.default_rng(round).permutation(len(trials)):
                with applied(trials[i]):
                    taken, end = [timers[i].sample()], time.perf_counter() + turn
                    # A short call is repeated, since the first pays for the other trials' traces.
                    while taken[0].wall < 0.02 and (len(taken) < 2 or time.perf_counter() < end):
                        taken.append(timers[i].sample())
                times[i].append(statistics.median(each.seconds for each in taken[1:] or taken))
        return times
