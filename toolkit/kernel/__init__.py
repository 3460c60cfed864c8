"""Kernels are Python: a typed-vector builder that prints LLVM IR or OpenCL C, or runs on numpy."""

from .builder import Builder, Variable, transpose
from .value import BOOL, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Index, Pointer, Type, Value

__all__ = [
    "BOOL", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64",
    "Builder", "Index", "Pointer", "Type", "Value", "Variable", "transpose",
]  # fmt: skip
