"""Arguments as bytes that travel to a worker, where they lie between guard zones."""

from __future__ import annotations

import hashlib
import math
from typing import Any

import numpy as np

from .. import backends
from ..backends import HOST
from ..backends.host import upload
from ..backends.reference.storage import view
from ..dtypes import Affine, Scalar
from ..errors import ToolkitError
from ..kernel import U8
from ..layout import contiguous, layout
from ..ops.storage import borrow, on_host, stored, with_storage
from ..sizes import ceil_div
from ..tensor import Tensor
from . import machine

_GUARD = 1 << 14  # bytes on each side
# A read past an input gives NaN in every float type, and spreads to the result. An output's guard
# is an ordinary number, because adding to a NaN would leave no trace.
_AROUND_INPUTS, _AROUND_OUTPUTS, _POISON = 0xFFFA, 0x3C5A, 0x7FF9


def _pattern(word: int, nbytes: int) -> np.ndarray:
    return np.full(ceil_div(nbytes, 2), word, np.uint16).view(U8)[:nbytes]


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    whole = a.size // 8 * 8
    words = np.array_equal(a[:whole].view(np.uint64), b[:whole].view(np.uint64))
    return words and a[whole:].tobytes() == b[whole:].tobytes()


def is_data(value: Any) -> bool:
    """Whether a value is a tensor, or an array that could be one."""
    if type(value) is not np.ndarray:
        return isinstance(value, Tensor)
    try:
        return borrow(value).dtype.block_size == 1
    except ToolkitError:
        return False


class Operand:
    """A tensor or an array, in the same memory order, and the device that it is meant for."""

    def __init__(self, value: Any, device: str | None = None) -> None:
        tensor = borrow(value)
        place, self.raw = on_host(tensor)
        self.dtype, self.axes, self.offset = tensor.dtype, place.axes, place.offset
        self.shape, self.device = tensor.shape, device or tensor.device
        self.is_array = not isinstance(value, Tensor) and self.device == "cpu"
        self.keeps_packed = tensor.packed is not None or self.device not in HOST

    def digest(self) -> str:
        dtype = self.dtype
        hashed = hashlib.sha256(self.raw)
        for table in (dtype.scale, dtype.zero_point) if isinstance(dtype, Affine) else ():
            hashed.update(table.tobytes())
        form = repr(dtype), self.axes, self.offset, self.is_array, self.keeps_packed
        return f"{form} {hashed.hexdigest()}"

    def over(self, data: Any, device: str) -> Any:
        """The value, with its bytes in `data`."""
        dtype, place = self.dtype, layout(self.dtype.form, self.axes, self.offset, device)
        if self.is_array and device == "cpu":
            return view(place, data, dtype.numpy)
        return with_storage(dtype, place, data, self.keeps_packed)

    def host(self, device: str = "cpu") -> Any:
        """A copy that its reader may change."""
        return self.over(upload("cpu", self.raw), device)

    def poison(self, expected: np.ndarray | None) -> np.ndarray:
        """Bytes that are wrong in every element."""
        dtype, nbytes = self.dtype, self.raw.size
        floats = isinstance(dtype, Scalar) and dtype.kind == "f" and dtype.bits >= 16
        dense = layout(dtype.form, self.axes, 0, "cpu") is contiguous(dtype, self.shape, "cpu")
        if not floats and dense and expected is not None and expected.size == math.prod(self.shape):
            right = borrow(expected.reshape(self.shape))
            if right.dtype != dtype:
                right = right.astype(dtype, saturate=dtype.block_size == 1)
            if (raw := stored(right)).size == nbytes:
                return raw ^ (1 if dtype.name == "bool" else 0xA5)
        return _pattern(_POISON, nbytes)


class Guarded:
    """An operand on its device. `poison` stands for the contents of one that is only written."""

    def __init__(self, operand: Operand, written: bool, poison: np.ndarray | None = None) -> None:
        self.operand, self.written, self.poison = operand, written, poison
        self.device = device = backends.resolve(operand.device)
        self._memory, nbytes = backends.module(device, "memory"), operand.raw.size
        self._guard = _pattern(_AROUND_OUTPUTS if written else _AROUND_INPUTS, _GUARD)
        self._whole = self._memory.allocate(device, nbytes + 2 * _GUARD)
        if device in HOST:
            data = self._whole[_GUARD : _GUARD + nbytes]
        else:
            import pyopencl as cl

            buffer: Any = cl.Buffer.from_int_ptr(self._whole.int_ptr)
            data = buffer.get_sub_region(_GUARD, nbytes or 1)
        self.value = operand.over(data, device)
        self.restore(guards=True)

    def _write(self, start: int, raw: np.ndarray) -> None:
        if self.device in HOST:
            self._whole[start : start + raw.size] = raw
        elif raw.size:
            import pyopencl as cl

            queue = machine.opencl(self.device).queue
            cl.enqueue_copy(queue, self._whole, raw, dst_offset=start)

    def restore(self, guards: bool = False) -> None:
        raw = self.operand.raw if self.poison is None else self.poison
        self._write(_GUARD, raw)
        for start in (0, _GUARD + raw.size) if guards else ():
            self._write(start, self._guard)

    def forget_packed(self) -> None:
        if isinstance(self.value, Tensor) and self.value.packed:
            self.value.packed.clear()

    def read(self) -> tuple[np.ndarray, tuple[str, str] | None]:
        """The operand's bytes, and what is amiss with them or their guards."""
        raw, size = self.operand.raw, self.operand.dtype.bits / 8
        whole = self._memory.download(self.device, self._whole, 0, raw.size + 2 * _GUARD)
        before, data, after = whole[:_GUARD], whole[_GUARD:-_GUARD], whole[-_GUARD:]
        sides = ("past the end", after, 1), ("before the start", before, -1)
        for where, guard, step in sides:
            if not _same(guard, self._guard):
                distance = int(np.argmax((guard != self._guard)[::step]) / size) + 1
                return data, ("out of bounds", f"wrote {distance} {where} of")
        if not self.written and not _same(data, raw):
            return data, ("changed input", "changed")
        return data, None
