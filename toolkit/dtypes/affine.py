"""Affine types: `value = (code - zero_point) * scale`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from ..errors import BadValue
from ..kernel import F32, I32, I64, Value
from ..kernel.math import ROUNDER, to_integer
from .base import DType
from .scalar import Scalar


@dataclass(frozen=True, eq=False, repr=False)
class Affine(DType):
    """One scale for the tensor, one for each index of `axis`, or one for each `group` along it.

    `scale` (float32) and `zero_point` (int32) are read-only arrays of one shape: `()`, the axis's
    length, or the tensor's shape with that length divided by `group`. None until they are fitted.
    """

    storage: Scalar
    scale: Any = None
    zero_point: Any = None
    axis: int | None = None
    group: int | None = None
    symmetric: bool = False
    rounding: str = "even"

    def __post_init__(self) -> None:
        storage = self.storage
        if self.scale is not None:  # also once unpickled: hashes and packed copies rely on it
            self.scale.flags.writeable = self.zero_point.flags.writeable = False
        overhead = (32 + (0 if self.symmetric else storage.bits)) / self.group if self.group else 0
        vars(self).update(
            name=f"affine_{storage.name}",
            bits=storage.bits + overhead,
            block_size=storage.block_size,
            block_bytes=storage.block_bytes,
        )

    def with_scales(self, scale: Any, zero_point: Any) -> Affine:
        """This type with copies of the given arrays."""
        scale = np.array(scale, F32, order="C")
        zero = np.full(scale.shape, zero_point, I32)
        return Affine(
            self.storage, scale, zero, self.axis, self.group, self.symmetric, self.rounding
        )

    @property
    def unfitted(self) -> Affine:
        """This type for other values: without its scales."""
        return replace(self, scale=None, zero_point=None)

    def moved(
        self, axis: int | None, group: int | None, pick: Callable[[np.ndarray], Any] = np.asarray
    ) -> Affine:
        """This type for a view, whose scales and zero points `pick` takes from these."""
        scale, zero = (np.asarray(pick(each), order="C") for each in (self.scale, self.zero_point))
        return Affine(self.storage, scale, zero, axis, group, self.symmetric, self.rounding)

    def transposed(self, order: tuple[int, ...]) -> Affine:
        """This type for a tensor whose axes were put in another order."""
        if self.axis is None:
            return self
        if order not in self.memo:
            axis, turn = order.index(self.axis % len(order)), order if self.group else None
            self.memo[order] = self.moved(axis, self.group, lambda table: table.transpose(turn))
        return self.memo[order]

    @functools.cached_property
    def memo(self) -> dict[Any, Any]:
        """What follows from the scales and is dear to make again, such as copies on a device."""
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Affine, tuple(getattr(self, field.name) for field in fields(self))

    @functools.cached_property
    def form(self) -> Affine:
        """Here `symmetric` means that every zero point is 0, so kernels need not read them."""
        centred = self.symmetric if self.scale is None else not self.zero_point.any()
        return _form(self.storage, centred, self.rounding)

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        arrays = () if self.scale is None else (self.scale, self.zero_point)
        contents = [(array.shape, array.tobytes()) for array in arrays]
        symmetric = self.symmetric and self.scale is None  # only a fit looks at it
        return self.storage.name, self.axis, self.group, symmetric, self.rounding, *contents

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Affine):
            return super().__eq__(other)
        return self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        parts = [repr(self.storage.name)]
        if self.scale is not None and self.scale.ndim:
            parts.append(f"scale=<{'x'.join(map(str, self.scale.shape))} values>")
        elif self.scale is not None:
            parts.append(f"scale={self.scale!s}, zero_point={self.zero_point}")
        usual = {"axis": None, "group": None, "symmetric": False, "rounding": "even"}
        parts += [f"{n}={getattr(self, n)!r}" for n, v in usual.items() if getattr(self, n) != v]
        return f"affine({', '.join(parts)})"

    __str__ = __repr__

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales for a tensor of that shape."""
        if self.axis is None:
            return ()
        if not -len(shape) <= self.axis < len(shape):
            raise BadValue(f"{self} has scales along an axis that shape {shape} lacks")
        length, axis = shape[self.axis], self.axis % len(shape)
        if self.group is None:
            return (length,)
        if length % self.group:
            raise BadValue(f"groups of {self.group} do not divide axis {axis} of shape {shape}")
        return (*shape[:axis], length // self.group, *shape[axis + 1 :])

    def addressing(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """For each axis of a tensor: the scales' stride, and how many indices share a scale."""
        if self.scale is None:
            raise BadValue(f"{self} has no scale: give one, or let tk.quantize fit it")
        expected = self.scale_shape(shape)
        if self.scale.shape != expected:
            raise BadValue(f"shape {shape} needs scales of shape {expected}; {self} has others")
        along = [self.axis is not None and i == self.axis % len(shape) for i in range(len(shape))]
        if self.group is None:
            return tuple(map(int, along)), (1,) * len(shape)
        strides = tuple(math.prod(expected[i + 1 :]) for i in range(len(shape)))
        return strides, tuple(self.group if here else 1 for here in along)

    def decode(self, code: Value, scale: Value, zero_point: Value | None) -> Value:
        wide = code.cast(I64 if self.storage.bits == 32 and zero_point is not None else I32)
        return (wide if zero_point is None else wide - zero_point.cast(wide.type)).cast(F32) * scale

    def encode(self, value: Value, scale: Value, zero_point: Value | None) -> Value:
        return self.code(value / scale, zero_point)

    def code(self, steps: Value, zero_point: Value | None) -> Value:
        """Round, add the zero point, saturate."""
        k, storage = steps.k, self.storage
        if self.rounding == "even" and storage.bits < 32:
            rounder = k.constant(ROUNDER, F32)
            excess = rounder.view(I32) if zero_point is None else rounder.view(I32) - zero_point
            return storage.saturate(k.max((steps + rounder).view(I32), 0) - excess)
        code = to_integer(steps, self.rounding)
        if storage.bits == 32:  # float32 holds every narrower code exactly
            code = k.clip(code, -(2.0**33), 2.0**33).cast(I64)
        if zero_point is not None:
            code += zero_point.cast(code.type)
        return k.clip(code, storage.min, storage.max).cast(I32).cast(storage.word)


@functools.cache
def _form(storage: Scalar, symmetric: bool, rounding: str) -> Affine:
    """One object for each, so that look-ups by it are quick."""
    return Affine(storage, symmetric=symmetric, rounding=rounding)
