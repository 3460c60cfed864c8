"""Python values as the arguments of a user's OpenCL kernel."""

from __future__ import annotations

import copyreg
from typing import Any

import numpy as np
import pyopencl as cl

from ..dtypes import Scalar
from ..errors import BadType, BadValue
from ..ops.storage import borrow, copied
from ..tensor import Tensor

_SCALARS = {
    "char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4",
    "long": "i8", "ulong": "u8", "half": "f2", "float": "f4", "double": "f8",
}  # fmt: skip

copyreg.pickle(cl.LocalMemory, lambda local: (cl.LocalMemory, (local.size,)))  # for workers


def form(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype.name}{value.shape}"
    return f"local({value.size})" if isinstance(value, cl.LocalMemory) else str(value)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout.is_contiguous and tensor.layout.offset == 0


def argument(position: int, value: Any, declared: str, device: str) -> Any:
    """A value as the kernel declares it. Bytes would fit anywhere, and mean nonsense."""
    base = declared.rstrip("*0123456789 ")
    wanted = np.dtype(_SCALARS[base]) if base in _SCALARS else None
    takes = f"argument {position} is declared {declared}"
    if not declared.endswith("*"):
        if wanted is None or base != declared:  # a vector, a struct or a typedef
            if type(value) in (int, float):
                raise BadType(f"{takes}; pass a numpy value of that type")
            return value
        if not isinstance(value, int | float | np.number | np.bool_):
            raise BadType(f"{takes}; got a {type(value).__name__}")
        if wanted.kind != "f" and not (
            np.iinfo(wanted).min <= value <= np.iinfo(wanted).max and value == int(value)
        ):
            raise BadValue(f"{takes}, which cannot hold {value}")
        return wanted.type(value)
    if isinstance(value, cl.LocalMemory):
        return value
    if not isinstance(value, Tensor | np.ndarray):
        raise BadType(f"{takes}; pass an array or a tensor, not a {type(value).__name__}")
    tensor = borrow(value)
    if wanted is not None and isinstance(tensor.dtype, Scalar):
        held = tensor.dtype.numpy
        if held != wanted and (
            wanted.kind == "f"
            or held.itemsize > max(wanted.itemsize, 4)
            or (held.kind == "f" and wanted.kind == "i")
        ):
            raise BadType(f"{takes}, but holds {tensor.dtype}; convert it with .astype('{wanted}')")
    there = tensor.device == device and is_dense(tensor)
    return (tensor if there else copied(tensor, device)).buffers[0]
