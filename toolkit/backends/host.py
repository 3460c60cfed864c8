"""Memory on the host, for the devices that work on numpy arrays."""

from __future__ import annotations

import atexit
import ctypes
import functools
import weakref
from typing import Any

import numpy as np

from ..errors import OutOfMemory
from ..kernel import U8

_LINE = 64
_WORTH_ALIGNING, _WORTH_KEEPING = 1 << 14, 1 << 18
KEPT_BYTES, _KEPT_BLOCKS = 1 << 28, 8

# The system clears every page that it hands out, which takes longer than most kernels, so recently
# freed blocks are kept. A block can come back at any moment, so each step here is atomic.
_free: dict[int, memoryview] = {}
_leases: dict[int, Any] = {}


def allocate(device: str, nbytes: int) -> np.ndarray:
    """Uninitialised bytes. Large ones start on a cache line, so that no vector straddles two."""
    if nbytes < _WORTH_ALIGNING:
        return np.empty(nbytes, U8)
    if not _WORTH_KEEPING <= nbytes <= KEPT_BYTES:
        return _aligned(nbytes)
    for key, block in reversed(_free.copy().items()):
        if nbytes <= len(block) <= nbytes + nbytes // 8 and _free.pop(key, None) is block:
            break
    else:
        block = _aligned(nbytes).data
    data = np.frombuffer(block, U8, nbytes)  # every view of it keeps it alive
    _leases[id(block)] = weakref.ref(data, functools.partial(_take_back, block))
    return data


def _take_back(block: memoryview, _: Any) -> None:
    _leases.pop(id(block), None)
    _free[id(block)] = block
    total = 0
    for age, (key, each) in enumerate(reversed(_free.copy().items())):
        total += len(each)
        if total > KEPT_BYTES or age >= _KEPT_BLOCKS:
            _free.pop(key, None)


def _aligned(nbytes: int) -> np.ndarray:
    try:
        spare = np.empty(nbytes + _LINE, U8)
    except MemoryError:
        if not _free:
            raise OutOfMemory(f"there is no room in memory for {nbytes:,} more bytes") from None
        _free.clear()
        return _aligned(nbytes)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(spare)) % _LINE
    return spare[start : start + nbytes]


atexit.register(_leases.clear)  # nothing need come back while modules are torn down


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
