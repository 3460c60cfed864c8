"""How far one result is from another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import plans
from ..backends.access import storage
from ..backends.comparison import RESULTS, comparing
from ..backends.cpu import items
from ..dtypes import Affine, DType, Scalar
from ..errors import BadValue
from ..ops.storage import borrow, copied
from ..tensor import Tensor
from .display import Shown


@dataclass(frozen=True, repr=False)
class Comparison(Shown):
    """`max_ulp` counts steps of `got`'s dtype; it is NaN for formats whose step varies by block."""

    rmse: float
    relative_rmse: float
    max_abs: float
    snr_db: float
    cosine: float
    max_ulp: float
    worst: tuple[int, ...] | None  # the index of `max_abs`

    def _facts(self) -> dict[str, str]:
        facts = {name: f"{value:.4g}" for name, value in vars(self).items() if name != "worst"}
        facts["max_abs"] += f" at {self.worst}" if self.max_abs else ""
        return facts | {"cosine": f"{self.cosine:.8g}"}


def _steps(dtype: DType) -> tuple[float, float]:
    """The distance between a dtype's neighbouring values: as a part of a binade, and at least."""
    if isinstance(dtype, Scalar):
        return dtype.eps, dtype.least_step
    if isinstance(dtype, Affine) and dtype.scale.size == 1:
        return 0, dtype.scale.item()
    return 0, math.nan


def _flat(tensor: Tensor) -> Tensor:
    """The values on the host, row by row from the start of their buffer."""
    if tensor.dtype.block_size > 1 and isinstance(tensor.dtype, Scalar):
        tensor = tensor.astype("float32")
    array = tensor.numpy()
    return borrow(array) if array.flags.c_contiguous else copied(borrow(array), "cpu")


@plans.cached
def _plan(got: DType, want: DType, size: int) -> tuple[plans.Plan, int]:
    work = comparing(storage(got), storage(want), size)
    return items.plan("cpu", work), work.items


@np.errstate(all="ignore")
def compare(got: Any, want: Any) -> Comparison:
    """The error of `got`. Either may be a tensor on any device, an array or a list.

    NaN matches NaN, and an infinity matches itself; anything else in their place is an infinite
    error. Against a signal of zeros, the relative error is 0 or infinite.
    """
    ours, theirs = borrow(got), borrow(want)
    if ours.shape != theirs.shape:
        raise BadValue(f"cannot compare shape {ours.shape} with {theirs.shape}")
    sides = [_flat(each) for each in (ours, theirs)]
    plan, segments = _plan(sides[0].dtype, sides[1].dtype, ours.size)
    found, steps = np.empty((segments, RESULTS)), _steps(ours.dtype)
    data = [side.buffers[0] for side in sides]
    plan.run((found, np.array([1.0, *steps]), *data))
    largest, ulps, top = found[:, 4:7].max(axis=0, initial=0).tolist()
    unit = max(top, 1e-300) if top > 1e100 or 0 < top < 1e-100 else 1.0
    if unit != 1:  # the squares overflowed or vanished
        plan.run((found, np.array([1 / unit, *steps]), *data))
    noise, signal, power, overlap = found[:, :4].sum(axis=0)
    relative = float(np.sqrt(noise / signal)) if noise else 0.0
    cosine = overlap / np.sqrt(signal) / np.sqrt(power) if signal and power else not noise
    worst = int(found[found[:, 4].argmax(), 7]) if largest else 0
    return Comparison(
        rmse=math.sqrt(noise / max(ours.size, 1)) * unit,
        relative_rmse=relative,
        max_abs=largest,
        snr_db=float(-20 * np.log10(relative)),
        cosine=min(max(float(cosine), -1.0), 1.0) if math.isfinite(largest) else math.nan,
        max_ulp=math.nan if math.isnan(steps[1]) else ulps,
        worst=tuple(map(int, np.unravel_index(worst, ours.shape))) if ours.size else None,
    )
