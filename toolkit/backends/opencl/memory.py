"""Buffers on an OpenCL device."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl

from ...errors import DeviceError
from ...kernel import U8
from .. import host
from . import runtime

_MOST_IDLE_BYTES = 256 << 20


def allocate(device: str, nbytes: int) -> Any:
    on = runtime.device(device)
    if nbytes > on.info.max_mem_alloc_size:
        limit = on.info.max_mem_alloc_size
        raise DeviceError(f"{on.info.name} takes buffers of {limit:,} bytes; this needs {nbytes:,}")
    try:
        buffer = on.pool.allocate(max(nbytes, 1))
    except cl.Error as error:
        raise runtime.failure(device, f"allocate {nbytes:,} bytes", error) from error
    if on.pool.managed_bytes - on.pool.active_bytes > max(_MOST_IDLE_BYTES, 2 * nbytes):
        on.pool.free_held()
    return buffer


def image(device: str, buffer: Any, channel: cl.channel_type, pixels: int) -> cl.Image:
    """A buffer seen as a line of pixels, with four values each."""
    context, format = runtime.device(device).context, cl.ImageFormat(cl.channel_order.RGBA, channel)
    memory = cl.Buffer.from_int_ptr(buffer.int_ptr)
    with runtime.reporting(device, "make an image"):
        return cl.create_image(context, cl.mem_flags.READ_ONLY, format, (pixels,), buffer=memory)


def _copy(device: str, target: Any, source: Any, **where: Any) -> None:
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
    raw = host.allocate(device, stop - start)
    if raw.size:
        _copy(device, raw, buffer, src_offset=start)
    return raw


def synchronize(device: str) -> None:
    """Wait for everything that was launched."""
    with runtime.reporting(device, "finish its work"):
        runtime.device(device).queue.finish()
