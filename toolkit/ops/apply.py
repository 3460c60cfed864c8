"""Runs a formula on operands of any kind: arrays and numbers, result types, and `out`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .. import plans
from ..backends import HOST
from ..backends.conversion import Cast
from ..backends.formula import Formula, infer, number
from ..backends.reference.elementwise import missing
from ..dtypes import Affine, Block, DType, Scalar
from ..dtypes import dtype as as_dtype
from ..dtypes.scalar import FLOAT32, FLOAT64
from ..errors import BadType, BadValue
from ..layout import Layout, Shape, contiguous
from ..tensor import Tensor
from . import outputs
from .calls import PLAIN, Call, Places, extent, fails, kinds, prepare
from .storage import borrow, scale_buffers, to
from .trace import Traced, extend

Config: TypeAlias = Mapping[str, Any] | None
_NUMBERS = (float, int, bool)


def apply(
    formula: Formula,
    values: Sequence[Any],
    dtype: Any = None,
    out: Any = None,
    config: Config = None,
    cast: Cast = PLAIN,
) -> Any:
    """The formula's result: a new tensor, or `out`. Small calls spend most of their time here."""
    places: Places = ()
    buffers: tuple[Any, ...] = ()
    for value in values:
        if type(value) is Tensor:
            places += (value.layout,)
            buffers += value.buffers
        elif type(value) in _NUMBERS:
            places += (type(value),)
            buffers += (value,)
        elif Traced in map(type, values):
            return extend(formula, values, plain=dtype is out is config is None)
        else:
            return apply(formula, _tensors(values, out), dtype, out, config, cast)
    if out is not None:
        return _fill(formula, values, dtype, out, config, cast, places, buffers)
    target: Any = dtype
    scales: tuple[Any, ...] = ()
    if dtype is not None and type(dtype) is not Scalar:
        target = dtype = as_dtype(dtype)
        if isinstance(dtype, Block):
            return encode(apply(formula, values, FLOAT32, None, config, cast), dtype)
        if isinstance(dtype, Affine):
            target, scales = _affine_output(dtype, *extent(places))
    call = prepare(formula, places, target, cast, () if config is None else plans.choices(config))
    plan, place, allocate, numbers, checked, unpacked = call
    data = (allocate(), *scales)
    if numbers:
        buffers = _with_numbers(call, buffers)
    if not checked:
        plans.launch(plan, buffers + data)
    elif fails(call, buffers + data):
        raise _unrepresentable(formula, values, dtype or place.dtype, cast)
    if unpacked:
        data = (outputs.packed(data[0], place), *scales)
    return Tensor(dtype or place.dtype, place, data, {})


def encode(tensor: Tensor, dtype: Block) -> Tensor:
    from . import quantize  # which builds on casts

    return quantize.encode(tensor, dtype)


def _tensors(values: Sequence[Any], out: Any) -> list[Any]:
    """Arrays and lists join the tensors on their device."""
    device = next((each.device for each in (*values, out) if isinstance(each, Tensor)), "cpu")
    return [v if type(v) in (Tensor, *_NUMBERS) else to(borrow(v), device) for v in values]


def _affine_output(dtype: Affine, shape: Shape, device: str) -> tuple[Layout, tuple[Any, ...]]:
    latest = dtype.memo.get("output")
    if latest is None or latest[0] != (shape, device):
        output = contiguous(dtype, shape, device), scale_buffers(dtype, device)
        latest = dtype.memo["output"] = (shape, device), output
    return latest[1]


def _with_numbers(call: Call, buffers: tuple[Any, ...]) -> tuple[Any, ...]:
    filled = list(buffers)
    for at, scalar in call.numbers:
        filled[at] = number(filled[at], scalar)
    return tuple(filled)


def _unrepresentable(formula: Formula, values: Sequence[Any], dtype: DType, cast: Cast) -> BadValue:
    """Kernels report only that they failed, so this computes the values again to say where."""
    places = tuple(value.layout if type(value) is Tensor else type(value) for value in values)
    wide = FLOAT64 if infer(formula, kinds(places), dtype.form).result is FLOAT64 else FLOAT32
    results = apply(formula, values, wide).numpy()
    where = np.unravel_index(np.argmax(missing(results, dtype, cast)), results.shape)
    return BadValue(
        f"{dtype} cannot hold the {results[where]!s} at index {tuple(map(int, where))}; "
        ".astype(dtype, saturate=True) clamps what is out of range, and turns NaN into 0"
    )


def _fill(
    formula: Formula, values: Sequence[Any], dtype: Any, out: Any, config: Config, cast: Cast,
    places: Places, buffers: tuple[Any, ...],
) -> Any:  # fmt: skip
    """Write the result into `out`: through a new tensor if that could go wrong half way."""
    if not isinstance(out, Tensor | np.ndarray):
        raise BadType(f"`out` is a tensor or a numpy array; got a {type(out).__name__}")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise BadValue("`out` is a read-only array; pass a copy")
    (shape, device), target = extent(places), borrow(out)
    if shape != target.shape:
        raise BadValue(f"the result has shape {shape}, but `out` has {target.shape}")
    if dtype is not None and as_dtype(dtype) != target.dtype:
        raise BadType(f"dtype is {dtype}, but `out` holds {target.dtype}; leave one of them out")
    whole = dtype is None and target.dtype.compute.kind != "f"
    if whole and (result := infer(formula, kinds(places)).result).kind == "f":
        raise BadType(
            f"`out` holds {target.dtype} and would lose the fractions of a {result} result; "
            f"pass dtype='{target.dtype}' too if that is meant"
        )
    if target is not out:
        if device not in HOST or not np.may_share_memory(target.buffers[0], out):
            out[...] = apply(formula, values, target.dtype, None, config, cast).numpy()
            return out
        target = to(target, device)
    elif any(isinstance(place, Layout) for place in places):
        extent((*places, target.layout))  # refuses another device
    outputs.check_writable(target)
    call = None
    if target.dtype.block_size == 1 and not any(
        type(value) is Tensor and outputs.disturbs(target, value) for value in values
    ):
        call = prepare(formula, places, target.layout, cast, plans.choices(config))
    if call is None or call.checked:
        new = apply(formula, values, target.dtype, None, config, cast)
        outputs.copy_codes(to(new, target.device), target)
    else:
        plans.launch(call.plan, _with_numbers(call, buffers) + target.buffers)
    if target.packed:
        target.packed.clear()
    return out
