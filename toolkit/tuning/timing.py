"""Times a call."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import backends, plans
from ..backends import HOST
from ..errors import OutOfMemory
from ..options import as_seconds
from .display import Shown, duration, settings
from .host import await_rest
from .subject import Subject

_SHORTEST_SAMPLE = 1e-4  # seconds; it hides the clock's own cost
_HICCUP = 0.01  # seconds that a cold cache or another process can add to one sample


class Sample(NamedTuple):
    """Seconds for one call. The last three come from an OpenCL device's own clock."""

    seconds: float
    wall: float
    kernel: float = math.nan
    pack: float = math.nan
    transfer: float = math.nan


def main_plan(launched: Sequence[plans.Plan]) -> plans.Plan | None:
    """The plan that does most of a call's work."""
    return max(launched, key=lambda plan: (plan.problem.flops, plan.problem.bytes), default=None)


def spread(values: Sequence[float]) -> float:
    """Half the distance between the quartiles."""
    low, _, high = statistics.quantiles(values, method="inclusive") if values[1:] else (0, 0, 0)
    return (high - low) / 2


class Timer:
    """A call that has run once. `reset` undoes what it changes, outside the timed part."""

    def __init__(
        self, call: Callable[[], Any], on_device: bool, reset: Callable[[], None] | None = None
    ) -> None:
        self._call, self._on_device, self._reset, self._batch = call, on_device, reset, 1
        start = time.perf_counter()
        with plans.recording() as self.launched:
            self.result = call()
        self._devices = {plan.problem.device for plan in self.launched} - set(HOST)
        self._wait()
        self.first = time.perf_counter() - start

    @classmethod
    def of(cls, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Timer:
        subject = Subject(function, args, keywords)
        call = functools.partial(subject.function, *subject.args, **subject.keywords)
        return cls(call, subject.is_known)

    def _wait(self) -> None:
        for device in self._devices:
            backends.module(device, "memory").synchronize(device)

    def sample(self) -> Sample:
        call, batch = self._call, self._batch
        if self._reset:
            self._reset()
        timeline = backends.module("opencl", "runtime").timeline if self._devices else None
        with timeline() if timeline else contextlib.nullcontext(()) as events:
            start = time.perf_counter()
            for _ in range(batch):
                call()
            self._wait()
            wall = (time.perf_counter() - start) / batch
        if not self._reset:
            self._batch = math.ceil(_SHORTEST_SAMPLE / max(wall, 1e-8))
        if not events:
            return Sample(wall, wall)
        parts = dict.fromkeys(Sample._fields[2:], 0.0)
        for label, event in events:
            parts[label] += (event.profile.end - event.profile.start) * 1e-9 / batch
        return Sample(parts["kernel"] + parts["pack"] if self._on_device else wall, wall, **parts)

    def samples(self, seconds: float, settled: float = 0, cutoff: float = math.inf) -> list[Sample]:
        """Samples for about `seconds`, after a warm-up.

        It stops early once the median is known to within `settled`, or if calls exceed `cutoff`.
        """
        start = time.perf_counter()
        taken = [self.sample()]
        if taken[0].seconds > max(2 * cutoff, cutoff + _HICCUP):
            return taken
        taken = taken if taken[0].wall > seconds else []
        look = 5
        while len(taken) < 3 or time.perf_counter() - start < seconds:
            taken.append(self.sample())
            if len(taken) == 2 and min(each.seconds for each in taken) > cutoff:
                break
            if settled and len(taken) == look:
                times, look = [each.seconds for each in taken], 2 * look
                if 2 * spread(times) < settled * statistics.median(times) * len(times) ** 0.5:
                    break
        return taken


@dataclass(frozen=True, repr=False)
class Timing(Shown):
    """Seconds for one call: the `median`, and the `spread` (half the interquartile range).

    On OpenCL, a toolkit operation's median is the device's time for `kernel` and `pack`; `wall`
    adds `transfer` and the host's work. Rates are NaN for a call that launches no toolkit kernel.
    """

    median: float
    spread: float
    minimum: float
    samples: tuple[float, ...]
    wall: float
    kernel: float
    pack: float
    transfer: float
    compile_seconds: float  # what the first call took beyond the others
    flops: float
    bytes: float
    device: str | None
    config: plans.Config
    problem: plans.Problem | None

    @classmethod
    def of(cls, timer: Timer, samples: Sequence[Sample]) -> Timing:
        times = [each.seconds for each in samples]
        median, wall, *parts = map(statistics.median, zip(*samples, strict=True))
        main, problems = main_plan(timer.launched), [plan.problem for plan in timer.launched]
        return cls(
            median, spread(times), min(times), tuple(times), wall, parts[0], parts[1], parts[2],
            max(timer.first - wall, 0),
            sum(problem.flops for problem in problems) or math.nan,
            sum(problem.bytes for problem in problems) or math.nan,
            main.problem.device if main else None,
            dict(main.config) if main else {},
            main.problem if main else None,
        )  # fmt: skip

    @property
    def gflops(self) -> float:
        return self.flops / max(self.median, 1e-12) / 1e9

    @property
    def gbps(self) -> float:
        return self.bytes / max(self.median, 1e-12) / 1e9

    @functools.cached_property
    def _limit(self) -> tuple[float, str]:
        from .roofline import limit

        if self.problem is None or self.problem.device == "reference":
            return math.nan, ""
        return limit(self)

    @property
    def share(self) -> float:
        """How near the call is to its device's roofline, which the first use measures."""
        return self._limit[0] / max(self.median, 1e-12)

    @property
    def bound(self) -> str:
        """What limits the call on the roofline: a family of arithmetic, or a level of memory."""
        return self._limit[1]

    def _facts(self) -> dict[str, str]:
        count = len(self.samples)
        facts = {"time": f"{duration(self.median)} ± {duration(self.spread)} ({count:,} samples)"}
        if not math.isnan(self.kernel):
            names = "kernel", "pack", "transfer", "wall"
            facts["parts"] = ", ".join(f"{name} {duration(getattr(self, name))}" for name in names)
        if self.device:
            rates = (self.gflops, "GFLOP/s"), (self.gbps, "GB/s")
            facts["rate"] = ", ".join(f"{x:,.4g} {unit}" for x, unit in rates if not math.isnan(x))
            facts["device"] = self.device
        with contextlib.suppress(OutOfMemory):  # the roofline reads far more than the caches hold
            if self.bound:
                facts["roofline"] = f"{self.share:.0%} of the {self.bound} limit"
        return facts | ({"config": settings(self.config)} if self.config else {})


def bench(function: Any, /, *args: Any, seconds: float = 0.2, **keywords: Any) -> Timing:
    """Time `function(*args, **keywords)` for about `seconds`, once it is compiled and warm."""
    seconds = as_seconds("seconds", seconds)
    await_rest()
    timer = Timer.of(function, args, keywords)
    timer.result = None  # so that the next call can have its memory
    return Timing.of(timer, timer.samples(seconds))
