"""Guard zones around OpenCL buffers, and a device that passes for a GPU."""

import copy
import functools
import os

import numpy as np
import pyopencl as cl
import pytest

from toolkit import backends, plans
from toolkit.backends.opencl import memory, runtime
from toolkit.backends.opencl.memory import image as _image
from toolkit.kernel.opencl import OpenCLBuilder

SAMPLES = int(os.environ.get("OPENCL_SAMPLES", 1))
ZONE = 4096


@functools.cache
def as_gpu(on):
    gpu = copy.copy(on)
    vars(gpu).update(is_cpu=False, lanes=1, has_local_memory=True, builder=OpenCLBuilder)
    return gpu


@functools.cache
def as_standard(on):
    """As another CPU driver would be."""
    other = copy.copy(on)
    other.builder = OpenCLBuilder
    return other


class Guards:
    """Allocates buffers full of NaN, between zones of it."""

    def __init__(self):
        self.buffers = []

    def allocate(self, device, nbytes):
        on, nbytes = runtime.device(device), max(nbytes, 1)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        whole = cl.Buffer(on.context, flags, hostbuf=np.full(nbytes + 2 * ZONE, 255, "u1"))
        self.buffers.append((on.queue, whole))
        return whole.get_sub_region(ZONE, nbytes)

    def image(self, device, buffer, *format):
        """PoCL makes no images of sub-buffers."""
        on = runtime.device(device)
        copy = cl.Buffer(on.context, cl.mem_flags.READ_WRITE, buffer.size)
        cl.enqueue_copy(on.queue, copy, buffer)
        return _image(device, copy, *format)

    def are_intact(self):
        for queue, whole in self.buffers:
            found = np.empty(whole.size, "u1")
            cl.enqueue_copy(queue, found, whole)
            if (found[:ZONE] != 255).any() or (found[-ZONE:] != 255).any():
                return False
        return True


@pytest.fixture(autouse=True)
def on(opencl, monkeypatch):
    """The device, with guard zones around every buffer."""
    guards = Guards()
    monkeypatch.setattr(memory, "allocate", guards.allocate)
    monkeypatch.setattr(memory, "image", guards.image)
    plans.forget()
    yield runtime.device(backends.resolve(opencl))
    plans.forget()
    assert guards.are_intact()


@pytest.fixture
def gpu(on, monkeypatch):
    """Kernels and defaults as a GPU gets them, whatever the device is."""
    monkeypatch.setitem(runtime._devices, on.name, as_gpu(on))
