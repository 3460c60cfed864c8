"""The tensor: storage on a device, and a layout over it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from .dtypes import DType
from .errors import BadType, BadValue
from .layout import Layout, Shape


class Tensor:
    """An array of any toolkit dtype on one device. Make one with `asarray` or `quantize`.

    `buffers` holds the data, then an affine type's scales and zero points: contiguous numpy arrays
    on the host, or the device's own buffers. `packed` holds copies that kernels have rearranged;
    views share it, and it is None where the data can change behind our back.
    """

    __slots__ = ("__weakref__", "buffers", "dtype", "layout", "packed")

    def __init__(
        self, dtype: DType, layout: Layout, buffers: tuple[Any, ...], packed: dict[Any, Any] | None
    ) -> None:
        self.dtype, self.layout, self.buffers, self.packed = dtype, layout, buffers, packed

    # `toolkit.ops` supplies these, and the operators.
    numpy: ClassVar[Callable[..., np.ndarray]]
    codes: ClassVar[Callable[..., np.ndarray]]
    tobytes: ClassVar[Callable[..., bytes]]
    astype: ClassVar[Callable[..., Tensor]]
    to: ClassVar[Callable[..., Tensor]]
    reshape: ClassVar[Callable[..., Tensor]]
    transpose: ClassVar[Callable[..., Tensor]]
    T: Tensor
    __getitem__: ClassVar[Callable[..., Tensor]]
    __setitem__: ClassVar[Callable[..., None]]

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.layout.axes)

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def device(self) -> str:
        return self.layout.device

    @property
    def nbytes(self) -> int:
        """The length of `tobytes()`. An affine type's scales are in its dtype."""
        return self.layout.nbytes

    def __len__(self) -> int:
        if not self.shape:
            raise BadType("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        if self.size != 1:
            raise BadValue(
                f"a tensor of shape {self.shape} is neither one number nor one truth value; "
                "index it, or use np.any or np.all"
            )
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"
