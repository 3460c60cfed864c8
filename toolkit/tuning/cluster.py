"""Trials on an executor's workers. Each of those runs them in a process of its own in turn."""

from __future__ import annotations

import os
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from typing import Any, NamedTuple

from ..errors import BadType, DeviceError
from .payload import Case, Trial
from .trials import Failed, Row
from .workers import Lane, Worker

_IDLE_SECONDS, _ATTEMPTS = 3, 3
_NEEDS_CASE = "send the case"


class _Parcel(NamedTuple):
    """A case, as far as those who pass it on need to know."""

    key: str
    device: str
    pickled: bytes | None


_idle: list[tuple[str, Worker, _Parcel | None, threading.Timer]] = []
_idle_lock = threading.Lock()
os.register_at_fork(after_in_child=_idle.clear)


def _take(sweep: str, worker: Worker | None = None) -> tuple[Worker, _Parcel | None] | None:
    with _idle_lock:
        for i, (owner, found, parcel, timer) in enumerate(_idle):
            if owner == sweep and worker in (None, found):
                del _idle[i]
                timer.cancel()
                return found, parcel
    return None


def _retire(sweep: str, worker: Worker) -> None:
    if _take(sweep, worker):
        worker.close()


def _task(sweep: str, timeout: float, method: str, first: Any, *args: Any) -> Any:
    """Runs on the executor. Operands travel only to a worker that does not hold them yet."""
    worker, parcel = _take(sweep) or (Worker(timeout), None)
    worker.timeout = timeout
    try:
        if isinstance(first, _Parcel):
            parcel = first if first.pickled else parcel
            if parcel is None or parcel.key != first.key:
                return _NEEDS_CASE
            first = parcel
        return getattr(worker, method)(first, *args)
    except Failed as failed:
        worker.close()
        return failed
    finally:
        timer = threading.Timer(_IDLE_SECONDS, _retire, (sweep, worker))
        timer.daemon = True
        with _idle_lock:
            _idle.append((sweep, worker, parcel, timer))
        timer.start()


class Remote(Lane):
    """One task in flight on an executor."""

    def __init__(self, timeout: float, executor: Any, sweep: str) -> None:
        super().__init__(timeout)
        self._executor, self._sweep = executor, sweep

    def _submit(self, method: str, *args: Any) -> Any:
        for attempt in range(_ATTEMPTS):
            try:
                future = self._executor.submit(_task, self._sweep, self.timeout, method, *args)
                while not self.cancelled:
                    try:
                        return future.result(0.1)
                    except TimeoutError:
                        if future.done():
                            return future.result()
                future.cancel()
                return Failed("lost", "stopped")
            except (Exception, CancelledError) as error:
                lost = f"{type(error).__name__}: {error}"
                if isinstance(error, BrokenExecutor | ImportError | RuntimeError) and attempt:
                    raise DeviceError(f"the executor cannot run trials: {lost}") from error
        return Failed("lost", lost)

    def _with_case(self, method: str, case: Case, *args: Any) -> Any:
        answer = self._submit(method, _Parcel(case.key, case.device, None), *args)
        if isinstance(answer, str):
            answer = self._submit(method, _Parcel(case.key, case.device, case.pickled), *args)
        return answer

    def environment(self, device: str, trial: Trial) -> tuple[str, str]:
        if isinstance(answer := self._submit("environment", device, trial), Failed):
            raise answer
        return answer

    def measure(self, case: Case, trial: Trial, seconds: float, cutoffs: dict[str, float]) -> Row:
        answer = self._with_case("measure", case, trial, seconds, dict(cutoffs))
        return answer.row if isinstance(answer, Failed) else answer

    def race(self, case: Case, trials: Sequence[Trial], seconds: float, hardware: str) -> Any:
        answer = self._with_case("race", case, trials, seconds, hardware)
        return None if isinstance(answer, Failed) else answer


def lanes(executor: Any, count: int | None, timeout: float) -> list[Lane]:
    """As many as the executor has workers, unless `count` says otherwise."""
    if hasattr(executor, "get_executor"):  # a Dask client, which would merge equal tasks
        count, executor = count or len(executor.nthreads()), executor.get_executor(pure=False)
    if not hasattr(executor, "submit"):
        raise BadType(
            "executor is a dask.distributed client or a concurrent.futures executor; "
            f"got a {type(executor).__name__}"
        )
    count, sweep = count or getattr(executor, "_max_workers", 4), uuid.uuid4().hex
    return [Remote(timeout, executor, sweep) for _ in range(count)]
