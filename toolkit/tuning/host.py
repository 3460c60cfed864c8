"""Gives each timing the host to itself, across threads, workers and a user's other processes."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import IO, Any, TypeAlias

from ..errors import FileError

Pause: TypeAlias = Callable[[], contextlib.AbstractContextManager[Any]]


class Cancelled(Exception):
    """The turn was no longer wanted when it came."""


inside = ContextVar("inside", default=False)  # a trial, which already has its turn
_entering = threading.Lock()  # held for the whole of a timing, and by a sharer while it enters
_pausing = threading.Lock()  # held by a timing alone, so that a sharer can leave while one enters
_pausable: dict[IO[bytes], Pause] = {}


def _forget() -> None:
    global _entering, _pausing
    _entering, _pausing = threading.Lock(), threading.Lock()
    _pausable.clear()


os.register_at_fork(after_in_child=_forget)


def scratch() -> str:
    """`tempfile` would write a test file, and so choose another folder on a full disk."""
    return os.environ.get("TMPDIR") or "/tmp"


def _open(kind: str) -> IO[bytes]:
    path = os.path.join(scratch(), f"toolkit-{os.getuid()}.{kind}")
    try:
        return open(path, "ab")
    except OSError as error:
        raise FileError(
            f"cannot open the lock {path}: {error.strerror}. Set TMPDIR to a writable folder"
        ) from error


def _take(file: IO[bytes], mode: int, cancelled: Callable[[], bool]) -> None:
    """It polls, because nothing could interrupt a thread that waits in `flock`."""
    pause = 2e-4
    while True:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(file, mode | fcntl.LOCK_NB)
        if cancelled():
            raise Cancelled
        time.sleep(pause := min(1.2 * pause, 0.02))


@contextlib.contextmanager
def _entry(cancelled: Callable[[], bool]) -> Iterator[None]:
    while not _entering.acquire(timeout=0.05):
        if cancelled():
            raise Cancelled
    try:
        yield
    finally:
        _entering.release()


@contextlib.contextmanager
def _held(mode: int, cancelled: Callable[[], bool]) -> Iterator[IO[bytes]]:
    with _open("turn") as turn, _open("timing") as lock:
        try:
            _take(turn, fcntl.LOCK_EX, cancelled)  # or a stream of sharers would starve a timing
            _take(lock, mode, cancelled)
            fcntl.flock(turn, fcntl.LOCK_UN)
            inside.set(True)
            yield lock
        finally:
            inside.set(False)
            for file in (turn, lock):
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if the trial forked


def _share_again(lock: IO[bytes], cancelled: Callable[[], bool]) -> None:
    with contextlib.suppress(Cancelled):
        _take(lock, fcntl.LOCK_SH, cancelled)


@contextlib.contextmanager
def host_lock(
    alone: bool, cancelled: Callable[[], bool] = bool, pause: Pause | None = None
) -> Iterator[None]:
    """Timings are `alone`. Compiling and checking share the host.

    A timing waits for the sharers, and leaves cores idle meanwhile. But one in this process that
    gave a way to `pause` its work is paused instead.
    """
    if inside.get():  # the function under test runs a sweep of its own
        yield
        return
    with contextlib.ExitStack() as stack:
        if alone:
            stack.enter_context(_entry(cancelled))
            stack.enter_context(_pausing)
            for lock, paused in _pausable.items():
                stack.enter_context(paused())
                stack.callback(_share_again, lock, cancelled)
                fcntl.flock(lock, fcntl.LOCK_UN)
            stack.enter_context(_held(fcntl.LOCK_EX, cancelled))
        else:
            with _entry(cancelled):
                lock = stack.enter_context(_held(fcntl.LOCK_SH, cancelled))
                if pause:
                    _pausable[lock] = pause
                    stack.callback(_leave, lock)
        yield


def _leave(lock: IO[bytes]) -> None:
    with _pausing:
        del _pausable[lock]


def await_rest() -> None:
    """Wait, for a while at most, until this process's other threads use no processor.

    After a product, BLAS's threads spin for a tenth of a second, and would slow a timing by half.
    """
    pause = 0.011  # the system adds up the time of other threads only at its ticks
    for _ in range(25):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 4:
            return
