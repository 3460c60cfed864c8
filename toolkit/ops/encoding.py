"""Encoding a tensor in a block format, and explaining why a value cannot be."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import plans
from ..backends.encode import NO_FAULT, encoding
from ..backends.items import device_lanes, planned
from ..dtypes import Block, DType, Scalar
from ..dtypes.grids import GRID_FORMATS
from ..errors import BadType, BadValue
from ..kernel import I64
from ..layout import Layout, coalesce, contiguous
from ..tensor import Tensor
from .calls import launch_with_flag
from .storage import block_rows, borrow, empty, frombuffer, stretched, to

_CLEAN = np.array([NO_FAULT], I64)


def spread(weights: np.ndarray, tensor: Tensor) -> Tensor:
    return stretched(to(borrow(weights), tensor.device), tensor.shape)


def check_encodable(format: Block) -> None:
    if format in GRID_FORMATS:
        raise BadType(
            f"{format} can be decoded, but not encoded; the nearest that can are q2_k, q3_k, "
            "tq1_0 and tq2_0"
        )


@plans.cached
def _plan(format: Block, effort: int, *inputs: Layout) -> tuple[Layout, plans.Plan | None]:
    check_encodable(format)
    source = inputs[0]
    place = contiguous(format, source.shape, source.device)
    if place.size == 0:
        return place, None
    work = encoding(format, effort, coalesce(inputs), device_lanes(place.device))
    signature = f"{source.dtype} to {format}, effort {effort}" + ", weighted" * (len(inputs) - 1)
    moved = source.nbytes + place.nbytes
    problem = plans.Problem("quantize", signature, (place.size,), place.device, place.size, moved)
    return place, planned(work, problem)


def encode(
    tensor: Tensor, format: Block, effort: int = 1, weights: np.ndarray | None = None
) -> Tensor:
    """A tensor in a block format, on the same device."""
    if weights is None:
        place, plan = _plan(format, effort, tensor.layout)
        return launch(plan, empty(format, place), tensor, tensor.buffers)
    wide = spread(weights, tensor)
    place, plan = _plan(format, effort, tensor.layout, wide.layout)
    result = launch(plan, empty(format, place), tensor, tensor.buffers + wide.buffers)
    rows = np.broadcast_to(weights, (*weights.shape[:-1], place.shape[-1]))
    live = rows.reshape(*rows.shape[:-1], place.shape[-1] // format.block_size, format.block_size)
    if live.any(axis=-1).all():
        return result
    keep = live.any(axis=-1).repeat(format.block_bytes, axis=-1)
    merged = np.where(keep, block_rows(result), block_rows(encode(tensor, format, effort)))
    return frombuffer(merged, format, place.shape, device=place.device)


def launch(
    plan: plans.Plan | None, out: Tensor, source: Tensor, buffers: tuple[Any, ...]
) -> Tensor:
    """Launch a kernel that writes blocks, and explain its fault if it reports one."""
    if plan is None:
        return out
    fault = launch_with_flag(plan, out.buffers + buffers, out.layout.device, _CLEAN)
    if fault != NO_FAULT:
        size = out.dtype.block_size
        *row, start = map(int, np.unravel_index(fault * size, out.shape))
        whole = source.astype("float32") if source.layout.has_transposed_blocks else source
        line = whole[*row].numpy() if isinstance(whole.dtype, Block) else whole[*row]
        values = np.asarray(line[start : start + size])
        worst = int(np.argmax(abs(values.astype(float))))
        raise refusal(out.dtype, values[worst], [*row, start + worst])
    return out


def refusal(dtype: DType, value: Any, at: list[int]) -> BadValue:
    found = f"cannot quantize to {dtype}: the value at {at} is {float(value):g}"
    if math.isfinite(value):
        what = "range" if isinstance(dtype, Scalar) else "scale"
        return BadValue(f"{found}, which overflows its {what}. Rescale the tensor, or clip it")
    return BadValue(f"{found}. Replace it first, for example with numpy.nan_to_num")
