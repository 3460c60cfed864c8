"""What a measurement depends on besides the call: the hardware, its driver, and our own code."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
from pathlib import Path
from typing import Any

import llvmlite

from .. import backends
from ..backends import HOST
from ..backends.cpu import runtime

_NAMING = ("model name", "CPU implementer", "CPU part")


@functools.cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else []
    wanted = [line.partition(":")[2].strip() for line in lines if line.startswith(_NAMING)]
    return f"{' '.join(wanted) or platform.processor() or platform.machine()} x{os.cpu_count()}"


@functools.cache
def _code() -> str:
    """Changes with any file that kernels are generated from."""
    root, hashed = Path(__file__).parents[1], hashlib.sha256(llvmlite.__version__.encode())
    for pattern in ("*.py", "kernel/*.py", "dtypes/*.py", "backends/**/*.py", "ops/*.py"):
        for path in sorted(root.glob(pattern)):
            hashed.update(path.read_bytes())
    return hashed.hexdigest()[:16]


def opencl(device: str) -> Any:
    return backends.module(device, "runtime").device(device)


def hardware(device: str) -> str:
    """Times are ranked together only where this is the same."""
    if (device := backends.resolve(device)) in HOST:
        return f"{_processor()}, {runtime.isa().name}"
    info = opencl(device).info
    return f"{info.name.strip()} x{info.max_compute_units}, driver {driver(device)}"


def is_processor(device: str) -> bool:
    """Whether the device's kernels run on this process's own threads."""
    device = backends.resolve(device)
    return device in HOST or opencl(device).is_cpu


def driver(device: str) -> str:
    info = opencl(device).info
    return f"{info.driver_version} ({info.platform.name})"


def environment(device: str) -> str:
    """A stored result holds only where this is the same."""
    threads = f", {runtime.threads()} threads" * (backends.resolve(device) in HOST)
    return f"{hardware(device)}{threads}, toolkit {_code()}"
