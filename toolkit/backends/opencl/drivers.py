"""Starts the OpenCL drivers, and lists their devices."""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import shutil
import sys
import tempfile
import threading
from contextlib import suppress

import pyopencl as cl

from ...errors import DeviceError

_NO_DRIVER = (
    "no OpenCL device was found. Install your GPU's driver, or PoCL to run OpenCL on the CPU: "
    "`conda install -c conda-forge pocl-cpu`, `apt install pocl-opencl-icd`, or "
    "`pip install 'pyopencl[pocl]'`"
)
_POCL_THREAD_COUNTS = "POCL_CPU_MAX_CU_COUNT", "POCL_MAX_PTHREAD_COUNT", "POCL_MAX_COMPUTE_UNITS"
_starting = threading.Lock()


def _may_pin() -> bool:
    """PoCL pins its n-th thread to core n, and aborts if that core is not ours."""
    cores = os.cpu_count() or 1
    counts = {os.environ.get(name, str(cores)) for name in _POCL_THREAD_COUNTS}
    ours = os.sched_getaffinity(0) if sys.platform == "linux" else None
    return "POCL_AFFINITY" not in os.environ and counts == {str(cores)} and ours == {*range(cores)}


def _may_cache() -> bool:
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    while os.path.isabs(folder) and not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


def _settings() -> dict[str, str]:
    """Environment variables that hold only while the drivers start."""
    settings = {}
    if _may_pin():  # left alone, Linux often wakes all of PoCL's threads on one core
        settings["POCL_AFFINITY"] = "1"
    if not _may_cache():  # PoCL would hide its device, and pyopencl would fail at the first kernel
        folder = settings["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="toolkit-opencl-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return settings


@functools.cache
def _found() -> tuple[int, list[cl.Device]]:
    found: list[cl.Device] = []
    with _starting:
        settings = _settings()
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            if "XDG_CACHE_HOME" in settings:
                importlib.import_module("pyopencl.invoker")  # which opens its cache
            with suppress(cl.Error):  # there are no platforms
                for platform in cl.get_platforms():
                    with suppress(cl.Error):  # one broken driver must not hide the others
                        found += platform.get_devices()
        finally:
            for name in settings:
                del os.environ[name]
            os.environ.update(before)
    return os.getpid(), found


def hardware() -> list[cl.Device]:
    process, found = _found()
    if not found:
        raise DeviceError(_NO_DRIVER)
    if process != os.getpid():
        raise DeviceError("OpenCL drivers hang after a fork: start workers with the 'spawn' method")
    return found


def rank(info: cl.Device) -> tuple[bool, bool, bool, int]:
    """Vendors count compute units differently, so a GPU with its own memory comes first."""
    usable = info.available and info.compiler_available and info.version >= "OpenCL 1.2"
    gpu = bool(info.type & cl.device_type.GPU)
    return bool(usable), gpu, not info.host_unified_memory, info.max_compute_units
