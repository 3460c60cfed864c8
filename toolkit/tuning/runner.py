"""Turns points into rows: from the database where it has them, and else by measuring."""

from __future__ import annotations

import contextlib
import contextvars
import math
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from .. import plans
from ..backends import HOST
from ..backends.cpu import runtime
from ..errors import BadValue, OutOfMemory
from ..options import as_count, as_seconds
from . import cluster, machine, tuned
from .cases import REFUSALS, Cases
from .payload import Case, Trial, digest
from .space import Point, Unset, Values, as_restrictions
from .store import Store
from .timing import spread
from .trials import Row, applied, failure
from .workers import Lane, Worker

DEFAULT_TIMEOUT = 30
_SAMPLING = 0.03  # seconds for each config, unless its time settles sooner
_MARGIN = 1.03  # less than this is no gain, however steady
_USUAL_WORKERS, _MOST_LANES = 4, 1024


def beats(times: Sequence[float], rival: Sequence[float]) -> bool:
    """Whether one side of a race is clearly faster: a sign test at about 99.5%, with a margin."""
    ratios = sorted(theirs / max(ours, 1e-12) for ours, theirs in zip(times, rival, strict=True))
    rank = max(int(len(ratios) / 2 - 1.3 * len(ratios) ** 0.5), 0)
    return ratios[rank] > 1.01 and statistics.median(ratios) > _MARGIN


class Runner:
    """`stop` may come from any thread; everything else belongs to one."""

    def __init__(
        self, cases: Cases, restrictions: Any, timeout: float | None, isolate: bool | None,
        workers: int | None, executor: Any, resume: bool | None,
    ) -> None:  # fmt: skip
        timeout = None if timeout is None else as_seconds("timeout", timeout)
        workers = None if workers is None else as_count("workers", workers, most=_MOST_LANES)
        if isolate is False and (timeout or workers or executor):
            raise BadValue(
                "timeout, workers and executor need worker processes: omit isolate=False"
            )
        self.cases, subject = cases, cases.subject
        own = subject.kernel.restrictions if subject.kernel else ()
        self.restrictions = (*own, *as_restrictions(restrictions))
        self._isolate = True if timeout or workers else isolate
        self._workers, self.timeout = workers, timeout or DEFAULT_TIMEOUT
        self._resume = subject.is_known if resume is None else resume
        cases.local = executor is None
        self._pool = [] if cases.local else cluster.lanes(executor, workers, self.timeout)
        self._inline = Lane(self.timeout)
        self._environments: dict[Any, set[str]] = {}
        self.cutoffs: dict[str, float] = {}  # by hardware: a slower call is dropped
        self.names: Collection[str] = ()  # of all the parameters in the space
        self.stopped = False
        self.count, self.started, self._usual = 0, 0.0, 0.0

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        self.started, self.store = time.perf_counter(), Store(tuned.database())
        with contextlib.closing(self.store), ThreadPoolExecutor(_MOST_LANES) as self._threads:
            try:
                yield
            finally:
                self._cancel()
                self._threads.shutdown()
                for lane in (self._inline, *self._pool):
                    lane.close()
                self.cases.release()

    def _submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """A sweep inside a trial has that trial's turn on the host, and so must its threads."""
        try:
            return self._threads.submit(contextvars.copy_context().run, function, *args)
        except RuntimeError as error:
            raise OutOfMemory(f"there is no room for a worker's thread: {error}") from error

    def _cancel(self) -> None:
        for lane in (self._inline, *self._pool):
            lane.cancel()

    def stop(self) -> None:
        self.stopped = True
        self._cancel()

    def allows(self, point: Point) -> bool:
        if not self.restrictions:
            return True
        kernel = self.cases.subject.kernel
        values = Values(kernel.config | point if kernel else point)
        return all(self._holds(rule, values) for rule in self.restrictions)

    def _holds(self, rule: Any, values: Values) -> bool:
        try:
            return rule(values)
        except Unset as unset:
            if unset.args[0] in self.names:  # the rule is about another part of the space
                return True
            raise

    def _lanes(self, device: str) -> list[Lane]:
        """Our own kernels on the host are validated before they run, and so need no worker."""
        safe = self.cases.subject.is_operation and device in HOST
        if self.cases.local and (safe if self._isolate is None else not self._isolate):
            return [self._inline]
        if not self._pool:  # several can compile at once, which is most of an OpenCL trial
            count = 1 if device in HOST else min(runtime.threads(), _USUAL_WORKERS)
            self._pool = [Worker(self.timeout) for _ in range(self._workers or count)]
        return self._pool

    def start(self) -> int:
        """Start the lanes for the call as it was given, and count them.

        A worker takes a while to load, which it can do while the reference is computed.
        """
        lanes = self._lanes(self.cases.device((), {}) or "cpu")
        for lane in lanes:
            lane.start()
        return len(lanes)

    def _here(self, case: Case, trial: Trial) -> set[str]:
        """The environments whose stored results count as our own."""
        key, plain = (case.device, trial.threads), trial._replace(keywords={})
        if key not in self._environments and self.cases.local:
            with applied(plain):
                self._environments[key] = {machine.environment(case.device)}
        elif key not in self._environments:
            asked = [self._submit(x.environment, case.device, plain) for x in self._pool]
            wait(asked)
            self._environments[key] = {x.result()[1] for x in asked if not x.exception()}
        return self._environments[key]

    def _stored(self, key: str, case: Case, trial: Trial) -> Row | None:
        for environment in self._here(case, trial) if self._resume else ():
            row = self.store.get(key, environment)
            if not isinstance(row, dict) or row.get("timeout", math.inf) < self.timeout:
                continue
            cutoff = self.cutoffs.get(row.get("hardware", ""), math.inf)
            if row.get("passing") or (row.get("status") == "slow" and row["seconds"] <= cutoff):
                continue
            if row.get("problem"):
                operation, signature, sizes, *rest = row["problem"]
                row["problem"] = plans.Problem(operation, signature, tuple(sizes), *rest)
            return row | {"resumed": True}
        return None

    def _begin(self, point: Point) -> tuple[Row, tuple[Case, Trial] | None]:
        """A point's row so far, and the trial that it still needs."""
        shaping, trial = self.cases.split(point)
        self.count += 1
        ours = {"point": point, "number": self.count}
        try:
            case = self.cases.case(shaping)
            ours |= {"case": case.label, "key": self.cases.key(case, trial)}
            stored = self._stored(ours["key"], case, trial)  # type: ignore[arg-type]
        except REFUSALS as refusal:
            if not shaping:  # then no point is to blame
                raise
            return ours | failure(refusal, True).row, None
        return (stored | ours, None) if stored else (ours, (case, trial))

    def _finish(self, row: Row) -> Row:
        if "environment" in row and not row.get("resumed"):
            self._usual += (row.get("compile_seconds", self._usual) - self._usual) / 4
            self.store.put(row["key"], row["environment"], "trial", row)
        row["elapsed"] = time.perf_counter() - self.started
        return row

    def run(
        self, points: Iterable[Point], deadline: float = math.inf, exempt: bool = False
    ) -> Iterator[Row]:
        """Rows as they finish. A point is drawn only when a lane is free for it."""
        flying: dict[Future[Row], tuple[Row, Lane]] = {}
        for point in points:
            if self.stopped or time.perf_counter() + self._usual > deadline:
                break
            if not (exempt or self.allows(point)):
                continue
            row, needed = self._begin(point)
            if needed is None:
                yield self._finish(row)
                continue
            lanes, task = self._lanes(needed[0].device), (*needed, _SAMPLING, self.cutoffs)
            if lanes[0] is self._inline:
                row |= self._inline.measure(*task)
                if row["status"] != "lost":
                    yield self._finish(row)
                continue
            _ = needed[0].pickled  # once, and refused here if it cannot be
            lane = next(x for x in lanes if all(x is not busy for _, busy in flying.values()))
            lane.timeout = self.timeout
            flying[self._submit(lane.measure, *task)] = row, lane
            if len(flying) == len(lanes):
                yield from self._land(flying, deadline)
        while flying:
            yield from self._land(flying, deadline)

    def _land(self, flying: dict[Future[Row], tuple[Row, Lane]], deadline: float) -> Iterator[Row]:
        done: set[Future[Row]] = set()
        deadline += 2 * self._usual  # killing a worker would cost more, as the final needs one
        while not (done or self.stopped or time.perf_counter() > deadline):
            done = wait(flying, 0.05, FIRST_COMPLETED).done
        for future in done:
            row, lane = flying.pop(future)
            measured = future.result()
            if not lane.cancelled:
                yield self._finish(row | measured)
        if not done:  # what is in flight is given up
            for _, lane in flying.values():
                lane.cancel()
            wait(flying)
            for _, lane in flying.values():
                lane.close()
                lane.cancelled = self.stopped
            flying.clear()

    def _race(self, rows: Sequence[Row], seconds: float) -> list[list[float]] | None:
        key, environment = digest([row["key"] for row in rows]), rows[0]["environment"]
        if all(row.get("resumed") for row in rows) and (times := self.store.get(key, environment)):
            return times
        splits = [self.cases.split(row["point"]) for row in rows]
        case, trials = self.cases.case(splits[0][0]), [trial for _, trial in splits]
        lanes = sorted(self._lanes(case.device), key=lambda lane: lane.loaded != case.key)
        hardware = rows[0]["hardware"]
        for lane in lanes[:1] if self.cases.local else lanes * 2:  # until the hardware is right
            if not self.stopped and (times := lane.race(case, trials, seconds, hardware)):
                self.store.put(key, environment, "race", times)
                return times
        return None

    def settle(self, rows: Sequence[Row], seconds: float) -> None:
        """Time finalists in turns, and mark the winner and its ties. The first wins a tie."""
        rows[0]["won"] = len(rows) == 1
        times = self._race(rows, seconds) if rows[1:] else None
        if times is None:
            return
        for row, each in zip(rows, times, strict=True):
            faster = row["seconds"] / max(statistics.median(each), 1e-12)
            row |= {name: row[name] * faster for name in ("gflops", "gbps")}
            row |= {"seconds": statistics.median(each), "spread": spread(each)}
        fastest = min(range(len(rows)), key=lambda i: rows[i]["seconds"])
        tied = [i for i, each in enumerate(times) if not beats(times[fastest], each)]
        level = (i for i in tied if rows[i]["seconds"] <= _MARGIN * rows[fastest]["seconds"])
        won = 0 if 0 in tied else next(i for i in level if beats(times[i], times[0]))
        for i, row in enumerate(rows):
            row["tie"], row["won"] = i in tied and len(tied) > 1, i == won
