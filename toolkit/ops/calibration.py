"""Quantizing a layer's weights for the least error of its output, through its inputs' Hessian."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .. import backends, plans
from ..backends.feedback import calibrating
from ..backends.feedback.rows import SCRATCH, TILE
from ..backends.host import needs_room
from ..backends.items import device_lanes, planned
from ..dtypes import Block, DType
from ..dtypes import dtype as as_dtype
from ..dtypes.scalar import FLOAT32
from ..errors import BadValue
from ..kernel import F32, F64, I32
from ..layout import coalesce, contiguous
from ..options import as_count
from ..sizes import ceil_div, cut, slices
from ..tensor import Tensor
from .encoding import launch
from .storage import borrow, empty, scale_buffers

_PANEL = 32  # columns that are factored at a time
_SAMPLES_AT_A_TIME = 2048
_SCRATCH_BYTES = 32 << 20
_USUAL_DAMPING = 0.08  # suits some thousands of samples


class Factor(NamedTuple):
    """The tables of `backends.feedback`. All but `order` are indexed by position in the order."""

    order: np.ndarray
    costs: np.ndarray
    factor: np.ndarray
    hessian: np.ndarray


class Hessian:
    """`x.T @ x` for a layer's inputs `x`. Pass it to `quantize` as `calibration`.

    It is factored once for each group size, however many weights and formats use it.

    Its diagonal grows by the fraction `damping`, so that chance correlations among the samples
    count for less. The default follows from `samples`, the number of rows of `x`.
    """

    columns: int
    damping: float
    _mean: float
    _matrix: np.ndarray  # damped, and divided by its mean diagonal

    @needs_room
    def __init__(
        self, matrix: Any, *, samples: int | None = None, damping: float | None = None
    ) -> None:
        array = np.array(borrow(matrix).numpy(), F64)
        if array.ndim != 2 or array.shape[0] != array.shape[1]:
            raise BadValue(f"a Hessian is a square matrix; got shape {array.shape}")
        if not np.isfinite(array).all():
            raise BadValue("the Hessian holds NaN or infinity")
        samples = None if samples is None else as_count("samples", samples)
        if damping is None:
            damping = min(0.02 + 0.7 * len(array) / samples, 3) if samples else _USUAL_DAMPING
        if not isinstance(damping, Real) or not 0 <= float(damping) < math.inf:
            raise BadValue(f"damping is a finite number, 0 or more; got {damping!r}")
        diagonal = array.diagonal().copy()
        if (diagonal < 0).any() or abs(array - array.T).max(initial=0) > diagonal.sum() * 1e-3:
            raise _indefinite()
        self._mean = float(diagonal.mean()) if diagonal.any() else 1.0
        array /= self._mean
        # The floor protects columns that the samples left idle, which other inputs may use.
        floor = 0.005 + 0.15 * damping
        np.fill_diagonal(array, (1 + damping) * array.diagonal() + floor)
        self.columns, self.damping, self._matrix = len(array), float(damping), array
        self._factors: dict[tuple[int, bool], Factor] = {}
        self._uploads: dict[tuple[int, bool, str], tuple[Any, ...]] = {}

    @classmethod
    @needs_room
    def of(cls, inputs: Any, *, damping: float | None = None) -> Hessian:
        """From sample inputs, with the layer's columns along their last axis."""
        x = borrow(inputs).numpy()
        if x.ndim == 0 or math.prod(x.shape[:-1]) == 0:
            raise BadValue(f"calibration needs at least one sample input; got shape {x.shape}")
        x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        total = np.zeros((x.shape[1],) * 2)
        for start in range(0, len(x), _SAMPLES_AT_A_TIME):
            part = x[start : start + _SAMPLES_AT_A_TIME].astype(F64)
            largest = abs(part).max(initial=0) or 1.0
            if not largest <= np.finfo(F32).max:
                row, column = np.unravel_index(abs(part).argmax(), part.shape)
                raise BadValue(
                    f"calibration sample {start + row} has {part[row, column]} in column {column}; "
                    "inputs must be finite in float32"
                )
            part = (part / largest).astype(F32)
            total += (part.T @ part).astype(F64) * largest**2
        return cls(total, samples=len(x), damping=damping)

    def costs(self, dtype: Any = "q4_0") -> np.ndarray:
        """What each column's squared rounding error adds to the output's, after the feedback.

        The order of the columns, and so the result, depends on the dtype's group size.
        """
        tables, result = self.factored(as_dtype(dtype)), np.empty(self.columns)
        result[tables.order] = tables.costs.astype(F64) * self._mean
        return result

    def _runs(self, dtype: DType) -> tuple[int, bool]:
        """The length of a run, and whether its columns must be a group of neighbours."""
        if isinstance(dtype, Block):
            dtype.row_size(self.columns)
            return dtype.group, True
        return math.gcd(self.columns, _PANEL), False

    def factored(self, dtype: DType) -> Factor:
        runs = self._runs(dtype)
        if runs not in self._factors:
            self._factors[runs] = _tables(self._matrix, *runs)
        return self._factors[runs]

    def _buffers(self, dtype: DType, device: str) -> tuple[Any, ...]:
        tables, key = self.factored(dtype), (*self._runs(dtype), device)
        if device in backends.HOST:
            return tables
        if key not in self._uploads:
            upload = backends.module(device, "memory").upload
            self._uploads[key] = tuple(upload(device, table) for table in tables)
        return self._uploads[key]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_uploads": {}}

    def __repr__(self) -> str:
        return f"Hessian(columns={self.columns}, damping={self.damping:.3g})"


def _indefinite() -> BadValue:
    return BadValue(
        "a Hessian is symmetric and positive semidefinite, as x.T @ x is; for the inputs x "
        "themselves, call Hessian.of(x)"
    )


def _cholesky(matrix: np.ndarray, panel: int, grouped: bool) -> tuple[np.ndarray, np.ndarray]:
    """An order and the lower factor in it. Each panel takes the cheapest columns that are left."""
    n = len(matrix)
    order, left, lower = np.arange(n), matrix.diagonal().copy(), np.zeros((n, n))
    for start in range(0, n, panel):
        here = slice(start, start + panel)
        if grouped:
            picks = np.arange(panel) + left[start:].reshape(-1, panel).sum(1).argmin() * panel
            picks = start + picks[np.argsort(left[start + picks], kind="stable")]
        else:
            picks = start + np.argsort(left[start:], kind="stable")[:panel]
        ahead = np.arange(start, start + len(picks))
        to = np.concatenate([ahead, np.setdiff1d(picks, ahead)])
        source = np.concatenate([picks, np.setdiff1d(ahead, picks)])
        for array in (order, left, lower[:, :start]):
            array[to] = array[source]
        rest = (
            matrix[order[here]][:, order[start:]].T - lower[start:, :start] @ lower[here, :start].T
        )
        try:
            corner = np.linalg.cholesky(rest[:panel])
        except np.linalg.LinAlgError:
            raise _indefinite() from None
        lower[start:, here] = strip = rest @ np.linalg.inv(corner).T
        left[start:] -= np.einsum("ij,ij->i", strip, strip)
    return order, lower


@needs_room
def _tables(matrix: np.ndarray, run: int, grouped: bool) -> Factor:
    """Columns are rounded in the reverse of the pivots' order: the dearest first.

    Above a run's diagonal block, `factor` maps earlier errors to the run's best shift. In the
    block, it maps the run's own misses to what its later columns owe.
    """
    order, lower = _cholesky(matrix, run if grouped else _PANEL, grouped)
    order, upper = order[::-1], lower[::-1, ::-1]
    pivots, factor = upper.diagonal(), np.zeros(upper.shape, F32)
    for here in slices(len(order), run):
        factor[: here.start, here] = upper[: here.start, here].copy() @ np.linalg.inv(
            upper[here, here]
        )
        factor[here, here] = np.triu(upper[here, here] / pivots[here], 1)

    def strips(square: np.ndarray) -> np.ndarray:
        square[abs(square) < 1e-12] = 0  # subnormal products are slow
        tiled = square.reshape(len(square), -1, math.gcd(run, TILE))
        return np.ascontiguousarray(tiled.swapaxes(0, 1))

    hessian = matrix.astype(F32)[order].take(order, axis=1)
    return Factor(order.astype(I32), (pivots**2).astype(F32), strips(factor), strips(hessian))


def as_hessian(calibration: Any, shape: tuple[int, ...]) -> Hessian:
    """The Hessian for a weight of that shape, from sample inputs unless it is one already."""
    ready = isinstance(calibration, Hessian)
    given = (calibration.columns,) * 2 if ready else borrow(calibration).shape
    if not shape or given[-1:] != shape[-1:]:
        raise BadValue(
            f"calibration takes inputs x of the layer x @ a.T, so its last axis must match that of "
            f"a, which has shape {shape}; got shape {given}"
        )
    return calibration if ready else Hessian.of(calibration)


def calibrated(tensor: Tensor, dtype: DType, effort: int, hessian: Hessian) -> Tensor:
    """In a block format; or finite values in a small float, or an affine type with its scales."""
    device, columns = tensor.device, hessian.columns
    grid, blocks = contiguous(dtype, tensor.shape, device), isinstance(dtype, Block)
    out = empty(dtype, grid) if blocks else empty(FLOAT32, contiguous(FLOAT32, grid.shape, device))
    rows = tensor.size // columns
    lanes, (values, grid) = device_lanes(device), coalesce([tensor.layout, grid], keep=1)
    item_bytes = 4 * SCRATCH * columns * lanes
    items = min(max(_SCRATCH_BYTES // item_bytes, 64), ceil_div(rows, lanes))
    scratch = backends.module(device, "memory").allocate(device, items * item_bytes)
    buffers = scratch, *hessian._buffers(dtype, device), *tensor.buffers
    buffers += scratch, *scale_buffers(dtype, device)
    signature, run = f"{tensor.dtype} to {dtype.form}, effort {effort}", hessian._runs(dtype)[0]
    for part in cut(rows, items * lanes):
        size = len(part) * columns
        work = calibrating(values, grid, effort, run, part, lanes)
        sizes = len(part), columns
        problem = plans.Problem("calibrate", signature, sizes, device, size * columns, 4 * size)
        launch(planned(work, problem), out, tensor, buffers)
    return out if blocks else out.astype(dtype)
