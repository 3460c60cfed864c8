"""A dtype is data: scalars, affine types and block formats describe their bits to the kernels."""

from .affine import Affine
from .base import DType
from .block import Block
from .custom import block_format
from .names import affine, dtype, dtypes
from .scalar import Scalar

__all__ = ["Affine", "Block", "DType", "Scalar", "affine", "block_format", "dtype", "dtypes"]
