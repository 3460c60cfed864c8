"""Operands for the tests of products, and their expected values by numpy alone."""

import ctypes
import mmap

import numpy as np

import toolkit as tk
from golden import cases
from toolkit.dtypes import Block

BOUNDS = {"highest": 3e-6, "high": 5e-5, "fast": 8e-3}


def operand(rng, dtype, shape):
    """Normal values, or codes over an integer type's whole range."""
    dtype = tk.dtype(dtype)
    if dtype.name == "bool":
        return tk.asarray(rng.random(shape) < 0.5)
    if getattr(dtype, "is_integer", False):
        return tk.frombuffer(rng.integers(dtype.min, dtype.max + 1, shape), dtype, shape)
    if isinstance(dtype, Block) and dtype.name.startswith(("iq1", "iq2", "iq3")):
        blocks = cases("ggml")[dtype.name]["random_blocks"]
        picks = rng.integers(0, len(blocks), np.prod(shape) // dtype.block_size)
        return tk.frombuffer(blocks[picks], dtype, shape)
    values = rng.standard_normal(shape)
    if hasattr(dtype, "numpy") and getattr(dtype, "kind", "") == "f":
        return tk.asarray(values.astype(dtype.numpy))
    return tk.quantize(values.astype("f4"), dtype, effort=0)


def wide(tensor):
    return tensor.to("reference").numpy().astype("f8")


def error(got, want):
    got = np.asarray(got).astype("f8")
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / (np.linalg.norm(want) or 1)


def guarded(tensor):
    """A borrowed copy whose last byte lies just before a page that cannot be touched."""
    data = tensor.tobytes()
    size = -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), "u1")
    end = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    room = memory[size - len(data) : size]
    room[:] = np.frombuffer(data, "u1")
    return tk.frombuffer(room.data, tensor.dtype, tensor.shape, copy=False)
