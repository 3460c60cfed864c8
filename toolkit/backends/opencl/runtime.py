"""OpenCL devices, their programs, and launches: kernels bound to their scalars and grids."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl

from ... import plans
from ...errors import BadValue, DeviceError
from ...kernel import Pointer, Type
from ...kernel.opencl import OpenCLBuilder

_NO_DRIVER = (
    "no OpenCL device was found. Install your GPU's driver, or PoCL to run OpenCL on the CPU: "
    "`conda install -c conda-forge pocl-cpu`, `apt install pocl-opencl-icd`, or "
    "`pip install 'pyopencl[pocl]'`"
)

Timeline: TypeAlias = list[tuple[str, cl.Event]]
_timelines: list[tuple[int, Timeline]] = []


@contextmanager
def timeline() -> Iterator[Timeline]:
    """Collect what this thread enqueues: events labelled "kernel", "pack" or "transfer".

    Once an event is complete, `event.profile.end - event.profile.start` is its time in ns.
    """
    entry: tuple[int, Timeline] = (threading.get_ident(), [])
    _timelines.append(entry)
    try:
        yield entry[1]
    finally:
        _timelines[:] = [other for other in _timelines if other is not entry]


def record(label: str, event: cl.Event) -> None:
    for thread, events in _timelines:
        if thread == threading.get_ident():
            events.append((label, event))


@contextmanager
def reporting(device: str, doing: str) -> Iterator[None]:
    """Turn the driver's errors into ours."""
    try:
        yield
    except cl.Error as error:
        raise failure(device, doing, error) from error


def failure(device: str, doing: str, error: cl.Error) -> DeviceError:
    return DeviceError(f"{device} could not {doing}; the 'cpu' device needs no driver. {error}")


@functools.cache
def _found() -> tuple[int, list[cl.Device]]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    return os.getpid(), [device for platform in platforms for device in platform.get_devices()]


def _hardware() -> list[cl.Device]:
    process, found = _found()
    if not found:
        raise DeviceError(_NO_DRIVER)
    if process != os.getpid():
        raise DeviceError("OpenCL drivers hang after a fork: start workers with the 'spawn' method")
    return found


def names() -> list[str]:
    return [f"opencl:{i}" for i in range(len(_hardware()))]


def resolve(name: str) -> str:
    if name == "opencl":
        ranks = [(bool(d.type & cl.device_type.GPU), d.max_compute_units) for d in _hardware()]
        return names()[ranks.index(max(ranks))]
    if name not in names():
        raise BadValue(f"unknown device {name!r}; the OpenCL devices are {', '.join(names())}")
    return name


class Device:
    def __init__(self, name: str) -> None:
        self.name, self.info = name, _hardware()[names().index(name)]
        with reporting(name, "start"):
            self.context = cl.Context([self.info])
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            self.queue = cl.CommandQueue(self.context, properties=profiling)
        self.is_cpu = self.info.type == cl.device_type.CPU
        self.lanes = min(self.info.native_vector_width_float, 16) if self.is_cpu else 1
        exact = self.info.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self.options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else []


device = functools.cache(Device)
os.register_at_fork(after_in_child=device.cache_clear)


class Kernel:
    """A built program of one kernel."""

    def __init__(self, on: Device, k: OpenCLBuilder) -> None:
        self.device, self.source = on, k.text()
        self.parameters = {
            name: None if isinstance(p, Pointer) else p.type for name, p in k.parameters.items()
        }
        missing = k.extensions - set(on.info.extensions.split())
        if missing:
            raise DeviceError(f"{on.info.name} lacks {', '.join(missing)}; use the 'cpu' device")
        quiet = warnings.catch_warnings(action="ignore", category=cl.CompilerWarning)
        with quiet, reporting(on.name, f"build {k.name}"):
            program = cl.Program(on.context, self.source).build(on.options)
            self.handle = cl.Kernel(program, k.name)
        self.setting_arguments = threading.Lock()


@functools.lru_cache(maxsize=1024)
def kernel(on: Device, index: Type, write: Callable[..., None], *args: Any) -> Kernel:
    """What `write(k, *args)` builds, compiled once. Sizes belong in parameters, not in `args`."""
    k = OpenCLBuilder(write.__name__.strip("_") + "_kernel", index)
    write(k, *args)
    return Kernel(on, k)


class Launch(plans.Plan):
    """One enqueue of a kernel. `run` takes the buffers and scalars that `buffers` names."""

    def __init__(
        self,
        code: Kernel,
        buffers: Sequence[str],
        scalars: Mapping[str, Any],
        grid: tuple[int, ...],
        group: tuple[int, ...] | None = None,
        label: str = "kernel",
    ) -> None:
        self.code, self.grid, self.group, self.label = code, grid, group, label
        self.config, self.space = {}, {}
        self._arguments = [
            buffers.index(name) if name in buffers else np.array(scalars[name], type)[()]
            for name, type in code.parameters.items()
        ]

    def run(self, buffers: tuple[Any, ...]) -> None:
        code = self.code
        queue = device(code.device.name).queue
        with code.setting_arguments:
            try:
                for i, given in enumerate(self._arguments):
                    code.handle.set_arg(i, buffers[given] if type(given) is int else given)
                event = cl.enqueue_nd_range_kernel(queue, code.handle, self.grid, self.group)
            except cl.Error as error:
                raise failure(code.device.name, "launch a kernel", error) from error
        record(self.label, event)

    def source(self) -> str:
        return self.code.source
