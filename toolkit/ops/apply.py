"""Runs a formula on operands of any kind: arrays and numbers, result types, and `out`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .. import plans
from ..backends import HOST
from ..backends.conversion import Cast
from ..backends.formula import IDENTITY, Formula, infer, number
from ..backends.reference.elementwise import missing
from ..dtypes import Affine, Block, DType, Scalar
from ..dtypes import dtype as as_dtype
from ..dtypes.scalar import FLOAT32, FLOAT64
from ..errors import BadType, BadValue
from ..layout import Layout, Shape, broadcasts, contiguous
from ..tensor import Tensor
from . import outputs
from .calls import NO_FAILURE, PLAIN, Call, Places, extent, kinds, launch_with_flag, prepare
from .encoding import encode
from .storage import borrow, copied, scale_buffers, stretched, to
from .trace import Traced, extend
from .views import find

Config: TypeAlias = Mapping[str, Any] | None
_NUMBERS = (float, int, bool)
_READY = (Tensor, *_NUMBERS)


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
        target = dtype = dtype if type(dtype) is Affine else as_dtype(dtype)
        if isinstance(dtype, Affine):
            target, scales = _affine_output(dtype, places)
        elif isinstance(dtype, Block):
            return _blocks(formula, values, dtype, config)
    call = prepare(formula, places, target, cast, () if config is None else plans.choices(config))
    plan, place, allocate, numbers, checked, unpacked = call
    data = (allocate(),) + scales
    if numbers:
        buffers = _with_numbers(call, buffers)
    if not checked:
        plans.launch(plan, buffers + data)
    elif launch_with_flag(plan, buffers + data, place.device, NO_FAILURE):
        raise _unrepresentable(formula, values, dtype or place.dtype, cast)
    if unpacked:
        data = (outputs.packed(data[0], place), *scales)
    return Tensor(dtype or place.dtype, place, data, {})


def _blocks(formula: Formula, values: Sequence[Any], dtype: Block, config: Config) -> Tensor:
    source = values[0]
    if formula is not IDENTITY or type(source) is not Tensor:
        source = apply(formula, values, FLOAT32, None, config)
    elif source.dtype == dtype and source.layout.axes[-1].stride == 1:
        return copied(source, source.device)
    return encode(source, dtype)


def _tensors(values: Sequence[Any], out: Any) -> list[Any]:
    """Arrays and lists join the tensors on their device."""
    device = "cpu"
    for each in (out, *values):
        if type(each) is Tensor:
            device = each.layout.device
    return [v if type(v) in _READY else to(borrow(v), device) for v in values]


def _affine_output(dtype: Affine, places: Places) -> tuple[Layout, tuple[Any, ...]]:
    latest = dtype.memo.get("output")
    if latest is None or latest[0] != places:
        shape, device = extent(places)
        output = contiguous(dtype, shape, device), scale_buffers(dtype, device)
        latest = dtype.memo["output"] = places, output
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
    ready = formula is IDENTITY and type(values[0]) is Tensor
    found = find(
        values[0] if ready else apply(formula, values, wide), lambda x: missing(x, dtype, cast)
    )
    assert found
    return BadValue(
        f"{dtype} cannot hold the {found[0]!s} at index {tuple(found[1])}; "
        ".astype(dtype, saturate=True) clamps what is out of range, and turns NaN into 0"
    )


@functools.lru_cache(maxsize=2048)
def _check_result(formula: Formula, places: Places, out: Layout, typed: bool) -> tuple[Shape, str]:
    """The operands' extent, if their result suits `out`."""
    shape, device = extent(places)
    if not broadcasts(shape, out.shape):
        raise BadValue(f"the result has shape {shape}, but `out` has {out.shape}")
    whole = not typed and out.dtype.compute.kind != "f"
    if whole and (result := infer(formula, kinds(places)).result).kind == "f":
        raise BadType(
            f"`out` holds {out.dtype} and would lose the fractions of a {result} result; "
            f"pass dtype='{out.dtype}' too if that is meant"
        )
    return shape, device


def _borrow_out(out: Any) -> Tensor:
    if not isinstance(out, np.ndarray):
        raise BadType(f"`out` is a tensor or a numpy array; got a {type(out).__name__}")
    if not out.flags.writeable:
        raise BadValue("`out` is a read-only array; pass a copy")
    return borrow(out)


def _fill(
    formula: Formula, values: Sequence[Any], dtype: Any, out: Any, config: Config, cast: Cast,
    places: Places, buffers: tuple[Any, ...],
) -> Any:  # fmt: skip
    """Write the result into `out`: through a new tensor if that could go wrong half way."""
    target = out if type(out) is Tensor else _borrow_out(out)
    shape, device = _check_result(formula, places, target.layout, dtype is not None)
    if dtype is not None and dtype is not target.dtype and as_dtype(dtype) != target.dtype:
        raise BadType(f"dtype is {dtype}, but `out` holds {target.dtype}; leave one of them out")
    if target is out and device != target.layout.device and Tensor in map(type, values):
        extent((*places, target.layout))  # refuses another device
    if shape != target.layout.shape:
        exact = target.dtype if isinstance(target.dtype, Scalar) else FLOAT32
        small = values[0]
        if formula is not IDENTITY or type(small) is not Tensor or small.dtype is not exact:
            small = apply(formula, values, exact, None, config, cast)
        return apply(
            IDENTITY, (stretched(to(small, target.device), target.shape),), target.dtype, out
        )
    if target is not out:
        data = target.buffers[0]
        if device not in HOST or data is not out and not np.may_share_memory(data, out):
            out[...] = apply(formula, values, target.dtype, None, config, cast).numpy()
            return out
        target = to(target, device)
    outputs.check_writable(target)
    call = None
    if target.dtype.block_size == 1 and not outputs.disturbs(target, values):
        call = prepare(formula, places, target.layout, cast, plans.choices(config))
    if call is None or call.checked:
        new = apply(formula, values, target.dtype, None, config, cast)
        outputs.copy_codes(to(new, target.device), target)
    else:
        buffers = _with_numbers(call, buffers) if call.numbers else buffers
        plans.launch(call.plan, buffers + target.buffers)
    if target.packed:
        target.packed.clear()
    return out
