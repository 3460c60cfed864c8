"""A call's arguments in other shapes and formats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..dtypes import Affine, Scalar
from ..dtypes import dtype as as_dtype
from ..errors import BadValue
from ..ops.cast import asarray
from ..ops.product_types import is_float
from ..ops.quantize import quantize
from ..ops.storage import as_shape, borrow
from ..ops.views import swap_last
from ..tensor import Tensor
from .operands import is_data
from .space import Point

MOST_VALUES = 1 << 31  # of a random operand


def _is_turned(tensor: Tensor) -> bool:
    """Whether it is a view such as `w.T`, whose columns are what lies together."""
    axes = tensor.layout.axes
    return len(axes) > 1 and abs(axes[-2].stride) == 1 != abs(axes[-1].stride)


def stored_as(value: Any, dtype: Any, **options: Any) -> Tensor:
    """`value` in another format, in the same memory order, with a scale fitted if it needs one."""
    tensor, dtype = borrow(value), as_dtype(dtype)
    if _is_turned(tensor):
        return swap_last(stored_as(swap_last(tensor), dtype, **options))
    fractions = not isinstance(tensor.dtype, Scalar) or is_float(tensor.dtype)
    if isinstance(dtype, Scalar) and not (dtype.is_integer and fractions):
        return tensor.astype(dtype)
    return quantize(tensor, dtype, **options)


def random_tensor(shape: tuple[int, ...], dtype: Any, seed: int, turned: bool = False) -> Tensor:
    if turned and len(shape) > 1:
        return swap_last(random_tensor((*shape[:-2], shape[-1], shape[-2]), dtype, seed))
    if min(shape, default=0) < 0 or np.prod(shape, dtype=float) > MOST_VALUES:
        raise BadValue(f"cannot make an operand of shape {shape}: the limit is 2**31 values")
    rng, dtype = np.random.default_rng([seed, *shape]), as_dtype(dtype)
    if isinstance(dtype, Scalar) and not is_float(dtype):
        low, high = max(dtype.min, -100), min(dtype.max, 100)
        return asarray(rng.integers(low, high, shape, dtype.numpy, endpoint=True), dtype)
    if isinstance(dtype, Affine):
        dtype = dtype.unfitted
    return stored_as(rng.standard_normal(shape, np.float32), dtype, effort=0)


def random_like(value: Any, shape: tuple[int, ...], seed: int) -> Any:
    tensor = borrow(value)
    turned = _is_turned(tensor) and len(shape) > 1
    made = random_tensor(shape, (swap_last(tensor) if turned else tensor).dtype, seed, turned)
    return made if isinstance(value, Tensor) else np.array(made, order="K")


def reshaped(operation: str, args: Sequence[Any], shape: Any) -> list[Any]:
    """Random operands on the host, of the same kinds, dtypes and memory orders."""
    shape = as_shape(shape)
    shapes = [shape] * len(args)
    if operation in ("matmul", "fully_connected"):
        if len(shape) not in (3, 4):
            raise BadValue(f"a product's shape is (M, N, K) or (M, N, K, B); got {shape}")
        (m, n, k), batch = shape[:3], shape[3:] if shape[3:] != (1,) else ()
        shapes = [(*batch, m, k), (*batch, k, n) if operation == "matmul" else (n, k), (n,)]
    elif "conv" in operation:
        raise BadValue("a convolution has no single shape: vary its operands with inputs=")
    pairs = enumerate(zip(args, shapes, strict=False))
    return [random_like(x, size, i) if is_data(x) else x for i, (x, size) in pairs]


def converted(args: Sequence[Any], chosen: Point, outputs: Sequence[int]) -> list[Any]:
    """`format` is for the weights, which come second; `input_dtype` for the rest of the two."""
    at = [i for i, x in enumerate(args) if is_data(x) and i not in outputs][:2]
    places = {"input_dtype": at[:1] if "format" in chosen else at, "format": at[-1:]}
    made, effort = list(args), {"effort": chosen["effort"]} if "effort" in chosen else {}
    for name in (name for name in places if name in chosen):
        if not at:
            raise BadValue(f"{name} converts an array or a tensor, and the call has none")
        for i in places[name]:
            made[i] = stored_as(made[i], chosen[name], **effort)
    return made
