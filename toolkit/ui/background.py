"""Runs the latest request in a thread, and drops those that it overtook."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

_PAUSE = 0.15  # seconds that a control must rest, so that dragging it starts nothing


class Job:
    """`work` gets its job, and returns soon after it is cancelled."""

    def __init__(self, work: Callable[[Job], None]) -> None:
        self.work, self.cancelled, self.overtaken = work, False, False
        self._halt: Callable[[], Any] = bool

    def on_cancel(self, halt: Callable[[], Any]) -> None:
        self._halt = halt
        if self.cancelled:
            halt()

    def cancel(self) -> None:
        self.cancelled = True
        self._halt()


class Latest:
    """One job runs and at most one waits. `report` gets each job's error, or None, at its end."""

    def __init__(self, report: Callable[[BaseException | None], None]) -> None:
        self._report, self._changed = report, threading.Condition()
        self._running: Job | None = None
        self._waiting: Job | None = None
        self._due, self._serving = 0.0, False

    def submit(self, work: Callable[[Job], None]) -> None:
        with self._changed:
            if self._running:
                self._running.overtaken = True
            self.cancel()
            self._waiting, self._due = Job(work), time.monotonic() + _PAUSE
            if not self._serving:
                self._serving = True
                threading.Thread(target=self._serve, name="toolkit widget", daemon=True).start()

    def cancel(self) -> None:
        with self._changed:
            for job in filter(None, (self._running, self._waiting)):
                job.cancel()

    def wait(self, timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._serving, timeout)

    def _serve(self) -> None:
        while True:
            with self._changed:
                while (early := self._due - time.monotonic()) > 0:
                    self._changed.wait(early)
                job = self._running = self._waiting
                self._waiting = None
                if job is None:
                    self._serving = False
                    return self._changed.notify_all()
            error = None
            try:
                if not job.cancelled:
                    job.work(job)
            except BaseException as raised:  # a thread has nobody else to tell
                error = raised
            with self._changed:
                if not job.overtaken:  # else the news is stale
                    self._report(error)
