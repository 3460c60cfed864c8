"""From what users write to a dtype."""

from __future__ import annotations

import difflib
from typing import Any

import numpy as np

from ..errors import BadType, BadValue
from .affine import Affine
from .base import DType
from .formats import FORMATS
from .grids import GRID_FORMATS
from .scalar import SCALARS, Scalar

_TABLE: dict[str, DType] = {**SCALARS, **{block.name: block for block in FORMATS + GRID_FORMATS}}
_SPELLINGS = {
    "bool": "boolean",
    "int16": "i16",
    "int32": "i32 signed32",
    "int48": "i48",
    "int64": "i64 signed64",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    "float16": "f16 fp16 half",
    "bfloat16": "bf16",
    "float32": "f32 fp32",
    "float64": "f64 fp64 double",
    "float8_e4m3fn": "fp8e4m3 f8e4m3 f8_e4m3",
    "float8_e5m2": "fp8e5m2 f8e5m2 f8_e5m2",
    "float6_e2m3fn": "fp6e2m3 f6_e2m3",
    "float6_e3m2fn": "fp6e3m2 f6_e3m2",
    "float4_e2m1fn": "fp4e2m1 fp4",
    "mxfp8": "mxfp8_e4m3",
    "mxfp6": "mxfp6_e2m3",
}
_NAMES = _TABLE | {other: _TABLE[n] for n, others in _SPELLINGS.items() for other in others.split()}
_NAMES |= {  # Arm NN's
    name: Affine(SCALARS[storage], symmetric=symmetric, rounding="away")
    for names, storage, symmetric in (
        ("qasymmu8 quantisedasymm8", "uint8", False),
        ("qasymms8", "int8", False),
        ("qsymms8 quantizedsymm8peraxis", "int8", True),
        ("qsymms16 quantisedsymm16", "int16", True),
    )
    for name in names.split()
}
_AMBIGUOUS = {
    "i4": "int4", "i8": "int8", "u4": "uint4", "u8": "uint8",
    "f4": "float4_e2m1fn", "f8": "float8_e4m3fn",
}  # fmt: skip
_AFFINE_STORAGE = ("int4", "uint4", "int8", "uint8", "int16", "uint16", "int32")


def dtypes() -> list[DType]:
    """Every built-in scalar type and block format."""
    return list(_TABLE.values())


def is_taken(name: str) -> bool:
    return name.lower() in _NAMES or name.lower() in _AMBIGUOUS


def dtype(spec: Any) -> DType:
    """The dtype for a name in any letter case, or for a numpy or ml_dtypes type."""
    if isinstance(spec, DType):
        return spec
    if not isinstance(spec, str | type | np.dtype):
        raise BadType(f"a dtype is a name such as 'q4_k' or a numpy type; got {spec!r}")
    name = spec.strip().lower() if isinstance(spec, str) else np.dtype(spec).name
    if name in _NAMES:
        return _NAMES[name]
    if not isinstance(spec, str):
        raise BadType(f"numpy's {name} has no toolkit dtype; tk.dtypes() lists them")
    if name in _AMBIGUOUS:
        raise BadValue(
            f"{spec!r} is ambiguous: numpy counts bytes and reads {np.dtype(name).name}, ggml and "
            f"TOSA count bits and read {_AMBIGUOUS[name]}. Write one of those."
        )
    close = " or ".join(map(repr, difflib.get_close_matches(name, _TABLE, 2)))
    hint = f"did you mean {close}? " if close else ""
    raise BadValue(f"unknown dtype {spec!r}; {hint}tk.dtypes() lists them")


def affine(
    storage: Any,
    *,
    scale: Any = None,
    zero_point: Any = None,
    axis: int | None = None,
    group: int | None = None,
    symmetric: bool = False,
    rounding: str | None = None,
) -> Affine:
    """An integer type whose codes stand for `(code - zero_point) * scale`.

    There is one scale, one for each index of `axis`, or one for each `group` values along `axis`
    (by default the last). Without `scale`, `quantize` fits them. `rounding` settles ties: "even",
    or "away", which Arm NN's type names imply.
    """
    base = dtype(storage)
    if isinstance(base, Affine):
        symmetric, rounding = symmetric or base.symmetric, rounding or base.rounding
        base = base.storage
    if not isinstance(base, Scalar) or base.name not in _AFFINE_STORAGE:
        raise BadType(f"an affine type stores {', '.join(_AFFINE_STORAGE)}; got {base}")
    if rounding not in (None, "even", "away"):
        raise BadValue(f"rounding is 'even' or 'away'; got {rounding!r}")
    if group is not None and (not isinstance(group, int | np.integer) or group < 1):
        raise BadValue(f"group must be a positive integer; got {group!r}")
    if axis is not None and not isinstance(axis, int | np.integer):
        raise BadType(f"axis must be an integer; got {axis!r}")
    axis = int(axis) if axis is not None else -1 if group else None
    group = int(group) if group else None
    result = Affine(base, None, None, axis, group, bool(symmetric), rounding or "even")
    if scale is None:
        if zero_point is not None:
            raise BadValue("a zero point needs a scale; without both, tk.quantize fits them")
        return result
    return _with_given_scales(result, np.asarray(scale), zero_point)


def _with_given_scales(type: Affine, scale: np.ndarray, zero_point: Any) -> Affine:
    storage, middle = type.storage, type.storage.middle
    zero = np.asarray((middle if type.symmetric else 0) if zero_point is None else zero_point)
    if scale.dtype.kind not in "fiuV" or zero.dtype.kind not in "iu":
        raise BadType("scales must be numbers, and zero points integers")
    if type.axis is None and scale.size == zero.size == 1:
        scale, zero = scale.reshape(()), zero.reshape(())
    if (scale.ndim == 0) != (type.axis is None) or (scale.ndim > 1 and not type.group):
        raise BadValue(
            f"scales of shape {scale.shape} do not suit axis={type.axis}, group={type.group}: give "
            "one number, a vector with `axis`, or an array with `group`"
        )
    if zero.size != 1 and zero.shape != scale.shape:
        raise BadValue(f"zero points of shape {zero.shape} do not match scales of {scale.shape}")
    if ((zero < storage.min) | (zero > storage.max)).any():
        raise BadValue(f"zero points of {storage} lie from {storage.min} to {storage.max}")
    if type.symmetric and (zero != middle).any():
        raise BadValue(f"the zero point of a symmetric {storage} is {middle}")
    with np.errstate(over="ignore"):
        result = type.with_scales(scale, zero)
    if not (np.isfinite(result.scale) & (result.scale > 0)).all():
        raise BadValue("scales must be positive and finite in float32")
    return result
