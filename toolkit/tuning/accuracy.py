"""How far one result is from another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dtypes import Affine, Block, DType, Scalar
from ..errors import BadValue
from ..ops.storage import borrow
from .display import Shown

_CHUNK = 1 << 15  # values at once: they stay in the cache, and no whole float64 copy is made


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


def _steps(dtype: DType, want: np.ndarray) -> Any:
    """The distance between a dtype's neighbouring values, around each of `want`."""
    if isinstance(dtype, Affine):
        return dtype.scale.item() if dtype.scale.size == 1 else math.nan
    if isinstance(dtype, Block) or not isinstance(dtype, Scalar) or dtype.kind != "f":
        return math.nan if isinstance(dtype, Block) else 1
    import ml_dtypes

    info = ml_dtypes.finfo(dtype.numpy)
    binade = (want.view(np.int64) & 0x7FF << 52).view(np.float64)
    return np.maximum(binade * float(info.eps), float(info.smallest_subnormal))


def _chunk(got: np.ndarray, want: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both in float64, and their distance. NaN and infinities count only where they differ."""
    g, w = got.astype(np.float64), want.astype(np.float64)
    distance = np.abs(g - w)
    if got.dtype == want.dtype and got.dtype.kind in "iu" and got.itemsize == 8:
        exact = np.maximum(got, want) - np.minimum(got, want)  # float64 loses their low bits
        distance = exact.view(np.uint64).astype(np.float64)
    elif not np.isfinite(distance.max()):
        odd, same = ~np.isfinite(distance), (g == w) | (np.isnan(g) & np.isnan(w))
        distance[odd] = np.where(same[odd], 0, np.inf)
        g[~np.isfinite(g)] = w[~np.isfinite(w)] = 0
    return g, w, distance


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.einsum("i,i", a, b))  # BLAS would leave threads spinning beside a timing


@np.errstate(all="ignore")
def compare(got: Any, want: Any) -> Comparison:
    """The error of `got`. Either may be a tensor on any device, an array or a list.

    NaN matches NaN, and an infinity matches itself; anything else in their place is an infinite
    error. Against a signal of zeros, the relative error is 0 or infinite.
    """
    ours, theirs = borrow(got), borrow(want)
    if ours.shape != theirs.shape:
        raise BadValue(f"cannot compare shape {ours.shape} with {theirs.shape}")
    a, b = ours.numpy(), theirs.numpy()
    # Squares of float64 values can overflow or vanish, so those are scaled first.
    wide = [x for x in (a, b) if x.dtype == np.float64]
    top = max((np.max(np.abs(x), where=np.isfinite(x), initial=0) for x in wide), default=0)
    unit = float(top) if top > 1e100 or 0 < top < 1e-100 else 1.0
    sums, largest, ulps, worst = np.zeros(4), 0.0, 0.0, 0
    flat = [x.reshape(-1) for x in (a, b)]
    for start in range(0, a.size, _CHUNK):
        g, w, distance = _chunk(flat[0][start : start + _CHUNK], flat[1][start : start + _CHUNK])
        if distance[at := int(distance.argmax())] > largest:
            largest, worst = float(distance[at]), start + at
        ulps = np.maximum(ulps, (distance / _steps(ours.dtype, w)).max())
        if unit != 1:
            g, w, distance = g / unit, w / unit, distance / unit
        sums += _dot(distance, distance), _dot(w, w), _dot(g, g), _dot(g, w)
    noise, signal, power, overlap = sums
    relative = float(np.sqrt(noise / signal)) if noise else 0.0
    cosine = overlap / np.sqrt(signal) / np.sqrt(power) if signal and power else not noise
    return Comparison(
        rmse=math.sqrt(noise / max(a.size, 1)) * unit,
        relative_rmse=relative,
        max_abs=largest,
        snr_db=float(-20 * np.log10(relative)),
        cosine=float(np.clip(cosine, -1, 1)) if math.isfinite(largest) else math.nan,
        max_ulp=float(ulps),
        worst=tuple(map(int, np.unravel_index(worst, a.shape))) if a.size else None,
    )
