"""OpenCL devices, their programs, and launches: kernels bound to their scalars and grids."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, cast

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from ... import plans
from ...errors import BadConfig, BadValue, DeviceError
from ...kernel import I32, I64, Type, Value
from ...kernel.opencl import OpenCLBuilder
from ...kernel.pocl import PoclBuilder
from ...layout import Layout
from ...sizes import floor_power_of_two
from .drivers import hardware, rank

_SHORT_REACH = 1 << 27  # elements whose bytes, and whose bits if they are packed, int32 can count
POOL_BITS = 6  # the pool rounds a size up to so many significant bits

Timeline: TypeAlias = list[tuple[str, cl.Event]]
_timelines: ContextVar[tuple[Timeline, ...]] = ContextVar("timelines", default=())


def timeline() -> AbstractContextManager[Timeline]:
    """Collect what this thread enqueues: events labelled "kernel", "pack" or "transfer".

    Once an event is complete, `event.profile.end - event.profile.start` is its time in ns.
    """
    return plans.collecting(_timelines)


def record(label: str, event: cl.Event) -> None:
    for events in _timelines.get():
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


def names() -> list[str]:
    return [f"opencl:{i}" for i in range(len(hardware()))]


@functools.cache
def _best() -> int:
    ranks = [rank(info) for info in hardware()]
    return ranks.index(max(ranks))


def resolve(name: str) -> str:
    if name == "opencl":
        return names()[_best()]
    if name not in names():
        raise BadValue(f"unknown device {name!r}; the OpenCL devices are {', '.join(names())}")
    return name


class Device:
    def __init__(self, name: str) -> None:
        self.name, self.info = name, hardware()[names().index(name)]
        with reporting(name, "start"):
            self.context = cl.Context([self.info])
            # Drivers cache builds. pyopencl's own cache fails, with a traceback on each build.
            vars(self.context)["cache_dir"] = False
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            self.queue = cl.CommandQueue(self.context, properties=profiling)
        simulated = self.info.platform.name == "Oclgrind"
        # The queue runs in order, so memory can be reused as soon as its tensor is gone.
        # Similar sizes share buffers, except where a stray access should be noticed.
        self.pool = MemoryPool(ImmediateAllocator(self.queue), 20 if simulated else POOL_BITS)
        self.largest_buffer = self.info.max_mem_alloc_size
        self.extensions = set(self.info.extensions.split())
        self.is_nvidia = "cl_nv_device_attribute_query" in self.extensions
        self.has_half = "cl_khr_fp16" in self.extensions
        self.has_local_memory = self.info.local_mem_type == cl.device_local_mem_type.LOCAL
        self.is_cpu = self.info.type & ~cl.device_type.DEFAULT == cl.device_type.CPU
        self.lanes = min(self.info.native_vector_width_float, 16) if self.is_cpu else 1
        is_pocl = self.is_cpu and self.info.platform.name == "Portable Computing Language"
        self.builder = PoclBuilder if is_pocl else OpenCLBuilder
        exact = self.info.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self.divides_exactly = bool(exact)
        self.options = ["-w"] + ["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)
        if simulated:  # it misreads some of its optimiser's vector code
            self.options.append("-cl-opt-disable")

    def check(self, group: tuple[int, int], most: int) -> None:
        sides = self.info.max_work_item_sizes
        if group[0] * group[1] > most or group[0] > sides[0] or group[1] > sides[1]:
            raise BadConfig(
                f"a work-group of {group[0]} x {group[1]} is too large: {self.info.name} runs at "
                f"most {most} work-items of this kernel, and {sides[0]} x {sides[1]}"
            )


_devices: dict[str, Device] = {}
_inherited: list[Device] = []  # after a fork, even releasing the parent's queue could hang
_building = threading.Lock()  # for contexts and programs


def device(name: str) -> Device:
    if name not in _devices:
        hardware()  # refuses after a fork
        with _building:
            _devices[name] = _devices.get(name) or Device(name)
    return _devices[name]


def _disown() -> None:
    _inherited.extend(_devices.values())
    _devices.clear()


os.register_at_fork(after_in_child=_disown)


def index_type(places: Iterable[Layout], *counts: int) -> Type:
    """The narrowest type for positions in these tensors, and for the other counts."""
    short = all(count < 1 << 30 for count in counts)
    for place in places:
        reach = place.offset + sum(max(abs(axis.stride), 1) * axis.size for axis in place.axes)
        short &= reach < (_SHORT_REACH if place.dtype.block_size > 1 else 1 << 30)
    return I32 if short else I64


class Kernel:
    """A built program of one kernel."""

    def __init__(self, on: Device, k: OpenCLBuilder) -> None:
        self.device, self.source = on, k.text()
        self.parameters = {
            name: p.type if isinstance(p, Value) else None for name, p in k.parameters.items()
        }
        missing = k.extensions - on.extensions
        if missing:
            raise DeviceError(f"{on.info.name} lacks {', '.join(missing)}; use the 'cpu' device")
        quiet = warnings.catch_warnings(action="ignore", category=cl.CompilerWarning)
        with _building, quiet, reporting(on.name, f"build {k.name}"):
            program = cl.Program(on.context, self.source).build([*on.options, *k.options])
            self.handle = cl.Kernel(program, k.name)
            size = cl.kernel_work_group_info.WORK_GROUP_SIZE
            self.largest_group = cast(int, self.handle.get_work_group_info(size, on.info))
        if k.group and on.is_nvidia:  # its compiler has made room, yet it reports 256 regardless
            self.largest_group = on.info.max_work_group_size
        self.setting_arguments = threading.Lock()
        self.scalars: object = None  # those that the handle holds now

    def group(self, most: int) -> int:
        """The largest power of two of work-items, up to `most`, that the kernel runs in a row."""
        most = min(most, self.largest_group, self.device.info.max_work_item_sizes[0])
        return floor_power_of_two(most)

    def check(self, group: tuple[int, int]) -> None:
        self.device.check(group, self.largest_group)


@functools.lru_cache(maxsize=1024)
def kernel(on: Device, index: Type, write: Callable[..., None], *args: Any) -> Kernel:
    """What `write(k, *args)` builds, compiled once. Sizes belong in parameters, not in `args`."""
    name = write.__name__.strip("_") + "_kernel"
    k = on.builder(name, index, on.has_local_memory, on.divides_exactly)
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
        parameters = list(enumerate(code.parameters.items()))
        self._buffers = [(i, buffers.index(name)) for i, (name, _) in parameters if name in buffers]
        self._scalars = [
            (i, np.array(scalars[name], type).tobytes())
            for i, (name, type) in parameters
            if name not in buffers
        ]

    def run(self, buffers: tuple[Any, ...]) -> None:
        code = self.code
        queue = device(code.device.name).queue
        if 0 in self.grid:  # an error in OpenCL 1.2
            return
        with code.setting_arguments:
            try:
                if code.scalars is not self._scalars:
                    code.scalars = None
                    for i, scalar in self._scalars:
                        code.handle.set_arg(i, scalar)
                    code.scalars = self._scalars
                for i, given in self._buffers:
                    code.handle.set_arg(i, buffers[given])
                event = cl.enqueue_nd_range_kernel(queue, code.handle, self.grid, self.group)
            except cl.Error as error:
                raise failure(code.device.name, "launch a kernel", error) from error
        record(self.label, event)

    def source(self) -> str:
        return self.code.source
