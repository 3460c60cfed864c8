"""What all dtypes have in common."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from ..errors import BadValue, ToolkitError
from ..kernel import F32, Type
from ..sizes import ceil_div


class DType:
    """`block_size` values take `block_bytes` bytes; `bits` is the cost of one, scales included."""

    name: str
    bits: float
    block_size: int
    block_bytes: int
    compute: Type = F32  # what kernels hold a value in
    numpy: np.dtype = F32  # what `Tensor.numpy` returns

    @property
    def form(self) -> DType:
        """The part of the dtype that kernels are compiled for."""
        return self

    def row_size(self, n: int) -> int:
        """The bytes that `n` values in a row take."""
        if n < 0:
            raise BadValue(f"a row cannot have {n} values")
        return ceil_div(n * self.block_bytes, self.block_size)

    def __eq__(self, other: object) -> bool:
        """As in numpy, a dtype equals its names."""
        if isinstance(other, str | type | np.dtype):
            from .names import dtype

            with suppress(ToolkitError):
                return self == dtype(other)
        return self is other

    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"dtype({self.name!r})"
