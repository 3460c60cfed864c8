"""Memory on the host, for the devices that work on numpy arrays."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import OutOfMemory
from ..kernel import U8

_LINE = 64
_WORTH_ALIGNING, _WORTH_KEEPING = 1 << 14, 1 << 17
KEPT_BYTES, _KEPT_BLOCKS = 1 << 28, 8

# The system clears every page that it hands out, which takes longer than most kernels. So the
# latest blocks are kept, each with a weak reference to the array that uses it. Whoever pops an
# entry owns it, so threads need no lock.
_kept: dict[int, tuple[memoryview, Callable[[], Any]]] = {}


def allocate(device: str, nbytes: int) -> np.ndarray:
    """Uninitialised bytes. Large ones start on a cache line, so that no vector straddles two."""
    if nbytes < _WORTH_ALIGNING:
        return np.empty(nbytes, U8)
    if not _WORTH_KEEPING <= nbytes <= KEPT_BYTES:
        return _aligned(nbytes)
    for block, user in reversed([*_kept.values()]):
        if 0 <= len(block) - nbytes <= nbytes >> 3 and user() is None and _kept.pop(id(user), ()):
            break
    else:
        _make_room(nbytes)
        block = _aligned(nbytes).data
    data = np.frombuffer(block, U8, nbytes)  # every view of it keeps it alive
    user = weakref.ref(data)
    _kept[id(user)] = block, user
    return data


def _make_room(nbytes: int) -> None:
    for count, (block, user) in enumerate(reversed([*_kept.values()]), 2):
        nbytes += len(block)
        if nbytes > KEPT_BYTES or count > _KEPT_BLOCKS:
            _kept.pop(id(user), None)


def _aligned(nbytes: int) -> np.ndarray:
    try:
        spare = np.empty(nbytes + _LINE, U8)
    except MemoryError:
        if not _kept:
            raise OutOfMemory(f"there is no room in memory for {nbytes:,} more bytes") from None
        _kept.clear()
        return _aligned(nbytes)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(spare)) % _LINE
    return spare[start : start + nbytes]


def upload(device: str, array: np.ndarray) -> np.ndarray:
    """A row-major copy of an array."""
    if array.nbytes < _WORTH_ALIGNING:
        return array.flatten().view(U8)
    data = allocate(device, array.nbytes)
    data.view(array.dtype).reshape(array.shape)[...] = array
    return data


def download(device: str, data: np.ndarray, start: int, stop: int) -> np.ndarray:
    """A range of a buffer's bytes, which nobody can make writeable."""
    return np.frombuffer(memoryview(data.reshape(-1).view(U8)).toreadonly(), U8)[start:stop]


def synchronize(device: str) -> None:
    """Host kernels have finished when they return."""
