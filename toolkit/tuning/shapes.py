"""Tune a list of GEMM shapes."""

from __future__ import annotations

import collections
import json
import math
import os
from collections.abc import Sequence
from typing import Any

from .. import backends
from ..dtypes import Affine, DType
from ..dtypes import dtype as as_dtype
from ..errors import BadValue
from ..files.disk import as_path
from ..files.shapes import ACL_FIELDS, read_configs, read_shapes
from ..files.tensors import load
from ..ops.matmul import matmul
from ..ops.storage import as_shape
from ..options import as_amount, as_seconds
from .arguments import random_tensor
from .shape_results import Gemm, Shapes
from .sweep import sweep
from .tune import tune

_MODEL_SUFFIXES = (".gguf", ".safetensors", ".npz", ".json")
_SEARCHING = ("space", "search", "work_groups", "restrictions")
_MOST_CANDIDATES, _SECONDS_EACH = 6, 10


def _dtype(name: Any) -> DType:
    """Arm Compute Library's name for asymmetric bytes lacks Arm NN's "u"."""
    return as_dtype("qasymmu8" if str(name).lower() == "qasymm8" else name)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _gemms(shapes: Any, format: DType | None, usual: DType, rows: Sequence[int]) -> list[Gemm]:
    found = []
    path = as_path(shapes) if _is_path(shapes) else None
    if path and (path.is_dir() or path.suffix.lower() in _MODEL_SUFFIXES):
        for entry in load(shapes, copy=False).entries.values():
            if entry.dtype and len(entry.shape) == 2 and min(entry.shape) > 1:
                (n, k), stored = entry.shape, format or entry.dtype
                found += [Gemm(m, n, k, 1, stored) for m in as_shape(rows)]
    else:
        for shape in map(as_shape, read_shapes(path) if path else shapes):
            if len(shape) not in (3, 4) or min(shape) < 1:
                raise BadValue(f"a shape is (M, N, K) or (M, N, K, B), each from 1; got {shape}")
            m, n, k, b = (*shape, 1)[:4]
            found.append(Gemm(m, n, k, b, format or usual))
    if not found:
        raise BadValue("there are no shapes to tune, or no matrices in the model")
    return list(dict.fromkeys(found))


def tune_shapes(
    shapes: Any,
    *,
    dtype: Any = "float32",
    format: Any = None,
    device: str = "cpu",
    configs: Any = None,
    rows: Sequence[int] = (1, 64),
    transposed: bool | None = None,
    seconds: float | None = None,
    within: float = 0.05,
    **options: Any,
) -> Shapes:
    """Tune `matmul` on each shape, and try each shape's winner on the others.

    `shapes` is a list, a CSV file of `M,N,K,B`, or a model file, whose matrices meet `rows` rows.
    The weights have `format`, or else their own or `dtype`, and are stored as `[N, K]` if
    `transposed`. `configs` lists what to try, as dicts or Arm Compute Library's CSV files.
    `seconds` is for all shapes together. Other options go to `tune`.
    """
    dtype, format = _dtype(dtype), None if format is None else _dtype(format)
    gemms, listed = _gemms(shapes, format, dtype, rows), None
    if configs is not None:
        given = [configs] if _is_path(configs) or isinstance(configs, dict) else configs
        listed = [c for x in given for c in (read_configs(x) if _is_path(x) else [x])]
        if device == "cpu" and any(config.get("strategy") in ACL_FIELDS for config in listed):
            raise BadValue("Arm Compute Library's strategies run on device='opencl'")
        options = {"space": listed, "search": "exhaustive"} | options
    if seconds is not None:
        seconds = as_seconds("seconds", seconds)
    each = seconds / len(gemms) if seconds else math.inf if listed else _SECONDS_EACH
    if isinstance(dtype, Affine) and all(isinstance(gemm.format, Affine) for gemm in gemms):
        options = {"dtype": "int32"} | options
    device, turned = backends.resolve(device), listed is None if transposed is None else transposed
    result = Shapes(listed, as_amount("within", within))

    def operands(gemm: Gemm) -> list[Any]:
        batch, blocks = (gemm.B,) * (gemm.B > 1), gemm.format.block_size > 4
        a = random_tensor((*batch, gemm.M, gemm.K), dtype, 0)
        b = random_tensor((*batch, gemm.K, gemm.N), gemm.format, 1, turned or blocks)
        return [a.to(device), b.to(device)]

    try:
        for gemm in gemms:
            try:
                args = operands(gemm)
            except (BadValue, MemoryError) as refusal:
                result.skipped[gemm] = str(refusal)
                continue
            tuning = tune(matmul, *args, seconds=each if listed else 0.85 * each, **options)
            result.tunings[gemm] = tuning
            if tuning.stopped:
                raise KeyboardInterrupt
        if not listed:
            _cross(result, operands, {k: v for k, v in options.items() if k not in _SEARCHING})
    except KeyboardInterrupt:
        result.stopped = True
    return result


def _cross(result: Shapes, operands: Any, options: dict[str, Any]) -> None:
    """Measure the commonest winners on the shapes that have not tried them."""
    winners = collections.Counter(map(json.dumps, result.best.config))
    candidates = [json.loads(name) for name, _ in winners.most_common(_MOST_CANDIDATES)]
    for gemm, tuning in result.tunings.items():
        tried = [row.get("config") for row in tuning.rows]
        if new := [config for config in candidates if config not in tried]:
            runs = sweep(matmul, *operands(gemm), space=new, **options)
            last = max(row["number"] for row in tuning.rows)
            late = (
                {**r, "number": r["number"] + last, "won": False, "tie": False} for r in runs.rows
            )
            tuning.rows += late
            if runs.stopped:
                raise KeyboardInterrupt
