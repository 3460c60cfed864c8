"""A workbench for low-precision number formats and the kernels that run them."""

# ruff: noqa: F401

from .backends import devices
from .backends.cpu.runtime import set_isa, set_threads
from .dtypes import DType, affine, dtype, dtypes
from .errors import ToolkitError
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
from .ops.storage import frombuffer
from .tensor import Tensor
