"""Memory on the host, for the devices that work on numpy arrays."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from ..errors import OutOfMemory
from ..kernel import U8

Function = TypeVar("Function", bound=Callable[..., Any])
CACHE_LINE = 64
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
    block = _idle_block(nbytes) or _new_block(nbytes)
    data = np.frombuffer(block, U8, nbytes)  # every view of it keeps it alive
    user = weakref.ref(data)
    _kept[id(user)] = block, user
    return data


def _idle_block(nbytes: int) -> memoryview | None:
    for block, user in reversed([*_kept.values()]):
        fits = 0 <= len(block) - nbytes <= nbytes >> 3
        if fits and user() is None and _kept.pop(id(user), None) is not None:
            return block
    return None


def _new_block(nbytes: int) -> memoryview:
    sizes = {key: len(block) for key, (block, _) in _kept.copy().items()}
    for oldest in list(sizes):
        if nbytes + sum(sizes.values()) > KEPT_BYTES or len(sizes) >= _KEPT_BLOCKS:
            del sizes[oldest]
            _kept.pop(oldest, None)
    return _aligned(nbytes).data


def _aligned(nbytes: int) -> np.ndarray:
    try:
        spare = np.empty(nbytes + CACHE_LINE, U8)
    except MemoryError:
        if not _kept:
            raise OutOfMemory(f"there is no room in memory for {nbytes:,} more bytes") from None
        _kept.clear()
        return _aligned(nbytes)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(spare)) % CACHE_LINE
    return spare[start : start + nbytes]


def needs_room(function: Function) -> Function:
    """For a function that lets numpy allocate: its failure to do so becomes our error."""

    @functools.wraps(function)
    def guarded(*args: Any, **options: Any) -> Any:
        try:
            return function(*args, **options)
        except MemoryError as error:
            _kept.clear()
            if isinstance(error, OutOfMemory):
                raise
            raise OutOfMemory(f"there is no room in memory. {error}") from None

    return cast(Function, guarded)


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
