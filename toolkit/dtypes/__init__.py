"""A dtype is data: scalars, affine types and block formats describe their bits to the kernels."""

from .affine import Affine
from .base import DType
from .block import Block
from .names import affine, dtype, dtypes
from .scalar import Scalar

__all__ = ["Affine", "Block", "DType", "Scalar", "affine", "dtype", "dtypes"]
