"""Buffers on an OpenCL device."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl

from ...errors import DeviceError
from ...kernel import U8
from . import runtime


def allocate(device: str, nbytes: int) -> cl.Buffer:
    on = runtime.device(device)
    if nbytes > on.info.max_mem_alloc_size:
        limit = on.info.max_mem_alloc_size
        raise DeviceError(f"{on.info.name} takes buffers of {limit:,} bytes; this needs {nbytes:,}")
    try:
        return cl.Buffer(on.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))
    except cl.Error as error:
        raise runtime.failure(device, f"allocate {nbytes:,} bytes", error) from error


def _copy(device: str, target: Any, source: Any, **where: int) -> None:
    with runtime.reporting(device, "finish its work and copy a tensor"):
        event = cl.enqueue_copy(runtime.device(device).queue, target, source, **where)
    runtime.record("transfer", event)


def upload(device: str, array: np.ndarray) -> cl.Buffer:
    """A row-major copy of an array."""
    buffer = allocate(device, array.nbytes)
    if array.size:
        raw = np.ascontiguousarray(array).reshape(-1).view(U8)
        _copy(device, buffer, raw)
    return buffer


def download(device: str, buffer: cl.Buffer, start: int, stop: int) -> np.ndarray:
    """A range of a buffer's bytes."""
    raw = np.empty(stop - start, U8)
    if raw.size:
        _copy(device, raw, buffer, src_offset=start)
    return raw


def synchronize(device: str) -> None:
    """Wait for everything that was launched."""
    with runtime.reporting(device, "finish its work"):
        runtime.device(device).queue.finish()
