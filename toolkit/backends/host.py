"""Memory on the host, for the devices that work on numpy arrays."""

from __future__ import annotations

import ctypes

import numpy as np

from ..kernel import U8

_LINE = 64
_WORTH_ALIGNING = 1 << 14


def allocate(device: str, nbytes: int) -> np.ndarray:
    """Uninitialised bytes. Large ones start on a cache line, so that no vector straddles two."""
    if nbytes < _WORTH_ALIGNING:
        return np.empty(nbytes, U8)
    spare = np.empty(nbytes + _LINE, U8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(spare)) % _LINE
    return spare[start : start + nbytes]


def upload(device: str, array: np.ndarray) -> np.ndarray:
    """A row-major copy of an array."""
    data = allocate(device, array.nbytes)
    data.view(array.dtype).reshape(array.shape)[...] = array
    return data


def download(device: str, data: np.ndarray, start: int, stop: int) -> np.ndarray:
    """A range of a buffer's bytes, which nobody can make writeable."""
    return np.frombuffer(memoryview(data.reshape(-1).view(U8)).toreadonly(), U8)[start:stop]


def synchronize(device: str) -> None:
    """Host kernels have finished when they return."""
