"""What a measurement depends on besides the call: the hardware, its driver, and our own code."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import platform
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import llvmlite

from .. import backends
from ..backends import HOST
from ..backends.cpu import runtime


@functools.cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else []
    wanted = [line.partition(":")[2].strip() for line in lines if line.startswith(_NAMING)]
    return f"{' '.join(wanted) or platform.processor() or platform.machine()} x{os.cpu_count()}"


_NAMING = ("model name", "CPU implementer", "CPU part")


@functools.cache
def _code() -> str:
    """Changes with any file that kernels are generated from."""
    root, hashed = Path(__file__).parents[1], hashlib.sha256(llvmlite.__version__.encode())
    for folder in ("kernel", "dtypes", "backends", "ops"):
        for path in sorted((root / folder).rglob("*.py")):
            hashed.update(path.read_bytes())
    return hashed.hexdigest()[:16]


def hardware(device: str) -> str:
    """Times are ranked together only where this is the same."""
    if (device := backends.resolve(device)) in HOST:
        return f"{_processor()}, {runtime.isa().name}"
    info = backends.module(device, "runtime").device(device).info
    return f"{info.name.strip()} x{info.max_compute_units}, driver {driver(device)}"


def driver(device: str) -> str:
    info = backends.module(device, "runtime").device(device).info
    return f"{info.driver_version} ({info.platform.name})"


def environment(device: str) -> str:
    """A stored result holds only where this is the same."""
    threads = f", {runtime.threads()} threads" * (backends.resolve(device) in HOST)
    return f"{hardware(device)}{threads}, toolkit {_code()}"


inside = threading.local()


@contextlib.contextmanager
def host_lock(alone: bool) -> Iterator[None]:
    """Timings have the host to themselves. Compiling and checking share it."""
    if getattr(inside, "trial", False):  # the function under test runs a sweep of its own
        yield
        return
    path = os.path.join(tempfile.gettempdir(), f"toolkit-{os.getuid()}")
    with open(f"{path}.turn", "ab") as turn, open(f"{path}.timing", "ab") as lock:
        fcntl.flock(turn, fcntl.LOCK_EX)  # or else a stream of sharers would starve a timing
        try:
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        finally:
            fcntl.flock(turn, fcntl.LOCK_UN)
        inside.trial = True
        try:
            yield
        finally:
            inside.trial = False
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if the trial forked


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
