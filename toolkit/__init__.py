"""A workbench for low-precision number formats and the kernels that run them."""

# ruff: noqa: F401

import importlib as _importlib
from typing import Any as _Any

from . import plans as _plans
from .backends import Devices as _Devices
from .backends import devices
from .backends.cpu.runtime import set_isa, set_threads
from .dtypes import DType, affine, block_format, dtype, dtypes
from .errors import ToolkitError
from .files.mapping import TensorFile as _TensorFile
from .files.tensors import load, save
from .ops.calibration import Hessian
from .ops.cast import asarray
from .ops.convolution import conv2d, conv3d, depthwise_conv2d, transpose_conv2d
from .ops.elementwise import (
    abs,
    absolute,
    add,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    ceil,
    clip,
    clz,
    cos,
    divide,
    elementwise,
    elu,
    equal,
    erf,
    exp,
    floor,
    floor_divide,
    fmax,
    fmin,
    gelu,
    greater,
    greater_equal,
    hard_swish,
    invert,
    isnan,
    leaky_relu,
    left_shift,
    less,
    less_equal,
    log,
    logical_and,
    logical_not,
    logical_or,
    logical_right_shift,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    positive,
    power,
    reciprocal,
    relu,
    remainder,
    right_shift,
    rint,
    rsqrt,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    square,
    squared_difference,
    subtract,
    tanh,
    trunc,
    trunc_divide,
    where,
)
from .ops.integer import rescale, table
from .ops.matmul import fully_connected, matmul
from .ops.quantize import quantize
from .ops.reshape import reshape_lhs, reshape_rhs
from .ops.storage import frombuffer
from .tensor import Tensor
from .tuning import tuned as _tuned

_plans.sources.append(_tuned.configs)


def _html(value: _Any) -> str:
    return _importlib.import_module(".ui.reprs", __name__).html(value)


for _shown in (Tensor, DType, _Devices, _TensorFile):
    _shown._repr_html_ = _html  # type: ignore[union-attr]

# These load on first use. Each name is in the module given, or is that module itself.
_LAZY = {
    "OpenCLKernel": "tuning.opencl_kernel",
    "bench": "tuning.timing",
    "compare": "tuning.accuracy",
    "explore": "ui.explore",
    "forget_tuning": "tuning.tune",
    "models": "models",
    "parameters": "tuning.launches",
    "plots": "ui.plots",
    "quantization_benchmark": "tuning.quantizers",
    "read_shapes": "files.shapes",
    "results": "tuning.exports",
    "roofline": "tuning.roofline",
    "source": "tuning.launches",
    "sweep": "tuning.sweep",
    "tune": "tuning.tune",
    "tune_shapes": "tuning.shapes",
}


def __getattr__(name: str) -> _Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    module = _importlib.import_module(f".{_LAZY[name]}", __name__)
    globals()[name] = value = getattr(module, name, module)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
