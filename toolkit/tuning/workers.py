"""Where trials run: in this process, or in a spawned one that may crash or hang."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from ..errors import DeviceError
from . import host
from .payload import Case, Trial, pickled
from .trials import Failed, Row, Station

_PATIENCE = 120  # seconds for what the timeout does not cover: starting, loading and building
_GLANCE = 0.05  # seconds between looks at whether a worker is paused


class Lane:
    """Runs one trial at a time, in this process."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self._station, self.loaded = timeout, Station(), ""
        self._environments: dict[Any, tuple[str, str]] = {}
        self.cancelled = self._pausable = False
        self._time_paused = 0.0

    _pause: Any = None

    def start(self) -> None:
        """Get ready, without waiting."""

    def cancel(self) -> None:
        """End the trial in flight if that is possible. Any thread may call this."""
        self.cancelled = True

    def _ask(self, deadline: float, step: str, *args: Any) -> Any:
        return self._station.do(step, *args)

    def _packed(self, case: Case) -> Any:
        return case

    def close(self) -> None:
        self._station, self.loaded = Station(), ""

    def environment(self, device: str, trial: Trial) -> tuple[str, str]:
        """The hardware, and all else that results depend on."""
        if (key := (device, trial.threads, trial.isa)) not in self._environments:
            settings = trial._replace(keywords={})
            self._environments[key] = self._ask(_PATIENCE, "environment", device, settings)
        return self._environments[key]

    def _load(self, case: Case) -> None:
        if self.loaded != case.key:
            self.loaded = ""
            self._pausable = self._ask(_PATIENCE, "load", self._packed(case))
            self.loaded = case.key

    def _turn(self, alone: bool = False, pausable: bool = False) -> Any:
        return host.host_lock(alone, lambda: self.cancelled, self._pause if pausable else None)

    def _check(self, case: Case, trial: Trial, row: Row) -> None:
        """Add to the row as it goes, so that a failure still says where it ran."""
        self.start()
        with self._turn(pausable=True):
            row["hardware"], row["environment"] = self.environment(case.device, trial)
            self._load(case)
            paused = self._time_paused
            building = self._ask(max(self.timeout, _PATIENCE), "build", trial)
        with self._turn(pausable=self._pausable):
            row |= self._ask(self.timeout, "check", trial)
        row["compile_seconds"] += building - (self._time_paused - paused)

    def measure(self, case: Case, trial: Trial, seconds: float, cutoffs: dict[str, float]) -> Row:
        """Check, then time. Past its hardware's cutoff, a call is not worth more samples."""
        row: Row = {"host": socket.gethostname()}
        try:
            self._check(case, trial, row)
            with self._turn(alone=True):
                cutoff = cutoffs.get(row["hardware"], math.inf)
                row |= self._ask(5 * self.timeout + seconds, "time", seconds, cutoff)
            row["compile_seconds"] = max(row["compile_seconds"] - row["seconds"], 0)
        except host.Cancelled:
            row |= {"status": "lost", "reason": "stopped"}
        except Failed as failed:
            row |= failed.row
            if failed.spoils:
                self.close()
        return row

    def race(self, case: Case, trials: Sequence[Trial], seconds: float, hardware: str) -> Any:
        """The trials' times by round, or None if they cannot be had here."""
        try:
            if self.environment(case.device, trials[0])[0] != hardware:
                return None
            for trial in trials:  # a finalist may come from the database, or another worker
                self._check(case, trial, {})
            with self._turn(alone=True):
                deadline = (seconds + 16 * self.timeout) * len(trials)
                return self._ask(deadline, "race", trials, seconds)
        except (Failed, host.Cancelled):
            self.close()
            return None


class Worker(Lane):
    """Runs them in a process of its own, which is started again after a crash or a hang."""

    _process: subprocess.Popen[bytes] | None = None
    _is_paused = False

    def start(self) -> None:
        if self._process:
            return
        # This shell kills its group when we close its input or die, whatever the worker is doing.
        reap = ["/bin/sh", "-c", "trap '' HUP; read _; kill -s KILL 0"]
        self._reaper = subprocess.Popen(reap, stdin=subprocess.PIPE, process_group=0)
        self._pipe, theirs = Pipe()
        self._errors = tempfile.TemporaryFile(dir=host.scratch())  # noqa: SIM115
        script = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as w; w.serve()"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", script, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL, stderr=self._errors,
                pass_fds=[theirs.fileno()], process_group=self._reaper.pid,
            )  # fmt: skip
        self._ready = False

    def _packed(self, case: Case) -> bytes:
        return case.pickled

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):  # a trial may kill its own group
            os.killpg(self._reaper.pid, number)

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        """Freeze the worker, and any compiler that it has started. The reaper stays awake."""
        self._is_paused, start = True, time.perf_counter()
        try:
            self._signal(signal.SIGSTOP)
            self._reaper.send_signal(signal.SIGCONT)
            yield
        finally:
            self._signal(signal.SIGCONT)
            self._is_paused = False
            self._time_paused += time.perf_counter() - start

    def _receive(self, deadline: float, doing: str) -> Any:
        left = deadline
        while not self._pipe.poll(step := min(left, _GLANCE)):
            left -= 0 if self._is_paused else step
            if left <= 0:
                reason = f"{doing} took over {deadline:g} s"
                raise Failed("timeout", reason, True, timeout=self.timeout)
        return self._pipe.recv()

    def _ask(self, deadline: float, step: str, *args: Any) -> Any:
        self.start()
        try:
            if self.cancelled:
                raise EOFError
            if not self._ready:
                self._ready = self._receive(_PATIENCE, "starting")
            self._pipe.send_bytes(pickled((step, *args)))
            answer = self._receive(deadline, "the call" if step == "check" else f"the {step} step")
        except (EOFError, ConnectionError):
            raise self._crash() from None
        if isinstance(answer, Failed):
            raise answer
        return answer

    def _crash(self) -> Exception:
        assert self._process
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self.cancelled else 5)
        code = self._process.returncode or 0
        self._errors.seek(max(self._errors.seek(0, os.SEEK_END) - 300, 0))
        said = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        reason = f"the worker died: {cause}. {said}".strip()
        if not self._ready and not self.cancelled:
            return DeviceError(f"a worker cannot start; {reason}")
        return Failed("crash", reason, True, passing=code == -signal.SIGKILL)

    def cancel(self) -> None:
        self.cancelled = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        process, self._process, self.loaded = self._process, None, ""
        if process:
            self._signal(signal.SIGKILL)
            process.wait()
            self._reaper.communicate()
            self._pipe.close()
            self._errors.close()


def serve() -> None:
    pipe, station = Connection(int(sys.argv[1])), Station()
    os.set_inheritable(pipe.fileno(), False)
    host.inside.set(True)
    pipe.send(True)
    while True:
        message = pipe.recv_bytes()
        try:
            answer = station.do(*pickle.loads(message))
        except Failed as failed:
            answer = failed
        sys.stdout.flush()
        pipe.send(answer)
