"""Buffers on an OpenCL device."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
import pyopencl as cl

from ...errors import DeviceError
from ...kernel import U8
from .. import host
from . import runtime

_MOST_IDLE_BYTES = 256 << 20
# A small upload does not wait for the queue. Its event holds its bytes, and waits if it is dropped.
_MOST_QUEUED_BYTES = 64 << 10
_queued: deque[cl.Event] = deque(maxlen=64)


def allocate(device: str, nbytes: int) -> Any:
    on = runtime.device(device)
    pool, limit = on.pool, on.largest_buffer
    if nbytes > limit:
        raise DeviceError(f"{on.info.name} takes buffers of {limit:,} bytes; this needs {nbytes:,}")
    try:
        if nbytes + (nbytes >> runtime.POOL_BITS) > limit:  # the pool would round it past the limit
            return cl.Buffer(on.context, cl.mem_flags.READ_WRITE, nbytes)
        buffer = pool.allocate(max(nbytes, 1))
    except cl.Error as error:
        raise runtime.failure(device, f"allocate {nbytes:,} bytes", error) from error
    if pool.managed_bytes - pool.active_bytes > max(_MOST_IDLE_BYTES, 2 * nbytes):
        synchronize(device)  # queued work keeps its buffers, however far ahead the host runs
        pool.free_held()
    return buffer


def image(device: str, buffer: Any, channel: cl.channel_type, pixels: int) -> cl.Image:
    """A buffer seen as a line of pixels, with four values each."""
    context, format = runtime.device(device).context, cl.ImageFormat(cl.channel_order.RGBA, channel)
    memory = cl.Buffer.from_int_ptr(buffer.int_ptr)
    with runtime.reporting(device, "make an image"):
        return cl.create_image(context, cl.mem_flags.READ_ONLY, format, (pixels,), buffer=memory)


def _copy(device: str, target: Any, source: Any, **how: Any) -> cl.Event:
    with runtime.reporting(device, "finish its work and copy a tensor"):
        event = cl.enqueue_copy(runtime.device(device).queue, target, source, **how)
    runtime.record("transfer", event)
    return event


def upload(device: str, array: np.ndarray) -> cl.Buffer:
    """A row-major copy of an array."""
    buffer = allocate(device, array.nbytes)
    raw = np.ascontiguousarray(array).reshape(-1).view(U8)
    if raw.size > _MOST_QUEUED_BYTES:
        _copy(device, buffer, raw)
    elif raw.size:
        _queued.append(_copy(device, buffer, raw.copy(), is_blocking=False))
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
