"""A workbench for low-precision number formats and the kernels that run them."""

# ruff: noqa: F401

from .backends import devices
from .backends.cpu.runtime import set_isa, set_threads
from .dtypes import DType, affine, dtype, dtypes
from .errors import ToolkitError
from .files.tensors import load, save
from .ops.cast import asarray
from .ops.storage import frombuffer
from .tensor import Tensor
