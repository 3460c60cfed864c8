"""The type rules of products: what is summed, in what, and what comes out."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..backends.access import storage
from ..backends.formula import Node, infer
from ..backends.product import Epilogue
from ..dtypes import Affine, Block, DType, Scalar
from ..dtypes.scalar import BFLOAT16, FLOAT32, FLOAT64, SCALARS
from ..errors import BadType, BadValue
from ..kernel import F32, F64, I32, I64, Type
from ..layout import Layout

PRECISIONS = {"highest": 3e-6, "high": 5e-5, "fast": 8e-3}  # bounds on the relative error
_REQUANTIZE = ("float", "single", "double")


class Options(NamedTuple):
    alpha: float
    beta: float
    activation: Any
    dtype: DType | None  # without the values of its scales
    precision: str
    requantize: str


class Typing(NamedTuple):
    epilogue: Epilogue
    written: DType  # what the kernel stores; a cast follows if the caller asked for another type
    bound: float
    may_wrap: bool  # whether even int64 might not hold a result
    fractional: bool = True  # whether an integer dtype would truncate the results


def is_float(dtype: DType) -> bool:
    return isinstance(dtype, Scalar) and dtype.kind == "f"


def _is_whole(dtype: DType) -> bool:
    return isinstance(dtype, Scalar) and dtype.kind != "f"


def natural(a: DType, b: DType) -> Scalar:
    """The result's dtype when the caller names none."""
    if _is_whole(a) and _is_whole(b):
        bits = max(a.bits, b.bits)
        return SCALARS["int32" if bits <= 8 else "int48" if bits == 16 else "int64"]
    floats = [storage(x) for x in (a, b) if is_float(x) and x.bits >= 16]
    if not floats:
        return FLOAT32
    if len(floats) == 2:
        return floats[0] if a is b else FLOAT64 if FLOAT64 in floats else FLOAT32
    whole = [x.numpy for x in (a, b) if _is_whole(x) and x.bits > 8]
    if not whole:
        return floats[0]
    return SCALARS[np.result_type(F32 if floats[0] is BFLOAT16 else floats[0].numpy, *whole).name]


def _reach(dtype: DType) -> int:
    """The largest magnitude of a code less its zero point."""
    codes = storage(dtype)
    if isinstance(dtype, Affine) and not dtype.symmetric:
        return codes.max - codes.min
    return max(codes.max, -codes.min)


def _sums_codes(place: Layout, summed_axes: int) -> bool:
    """Whether the operand has integer codes whose scale is the same throughout a sum."""
    steady = all(a.scale_stride == 0 or a.size <= a.group for a in place.axes[-summed_axes:])
    return _is_whole(place.dtype) or (isinstance(place.dtype, Affine) and steady)


def refuse_steps(a: DType, b: DType, bias: DType | None, out: DType) -> None:
    """For operands that are summed as real numbers, though their types suggest integer sums."""
    if not all(isinstance(x, Affine) or _is_whole(x) for x in (a, b)) or _is_whole(natural(a, b)):
        return
    why = f"sums of {a} by {b} have no one step: a scale changes along them, or they pass 63 bits"
    if bias is not None and _is_whole(bias):
        raise BadType(f"{why}. Pass a float bias")
    if _is_whole(out) and out.bits >= 32:
        raise BadType(f"{why}. Ask for a float dtype")


def _check(options: Options) -> None:
    if options.precision not in PRECISIONS:
        raise BadValue(f"precision is 'highest', 'high' or 'fast'; got {options.precision!r}")
    if options.requantize not in _REQUANTIZE:
        raise BadValue(f"requantize is 'float', 'single' or 'double'; got {options.requantize!r}")


def resolve(a: Layout, b: Layout, bias: DType | None, options: Options, windowed: bool) -> Typing:
    _check(options)
    alpha, beta, activation, asked, _, requantize = options
    usual, scaled = natural(a.dtype, b.dtype), (alpha, beta) != (1, 1)
    floats = activation is not None and is_float(infer(activation, (SCALARS["int64"],)).result)
    out = asked or (FLOAT32 if floats and _is_whole(usual) else usual)
    exact = _sums_codes(a, len(a.axes) if windowed else 1) and _sums_codes(b, 1)
    bound = b.shape[-1] * _reach(a.dtype) * _reach(b.dtype) if exact else float("inf")
    raw = exact and _is_whole(out) and (_is_whole(usual) or out.bits >= 32)
    if raw or requantize != "float":
        if not raw:
            _check_requantization(exact and isinstance(out, Affine), scaled, bound)
        if bias is not None and not _is_whole(bias):
            raise BadType(
                f"integer sums take a plain integer bias, which counts in their steps, not {bias}; "
                "or ask for a float dtype"
            )
        if not (float(alpha).is_integer() and float(beta).is_integer()):
            raise BadValue("integer results need whole alpha and beta; or ask for a float dtype")
        if max(abs(alpha), abs(beta)) >= 2**63:
            raise BadValue("integer results need alpha and beta within int64; or ask for floats")
    elif bound >= 2**63:
        refuse_steps(a.dtype, b.dtype, bias, out)
    sums: Type = I32 if bound < 2**31 else I64
    if raw:
        total = abs(alpha) * bound + (0 if bias is None else abs(beta) * _reach(bias))
        whole = storage(out)
        whole = whole if whole.is_integer and not whole.is_packed else SCALARS["int64"]
        fits = total <= whole.max and whole.min < 0 and activation is None
        epilogue = Epilogue(sums, scaled, activation, "float", not fits and whole.name != "int64")
        return Typing(epilogue, whole, bound, total >= 2**63, floats)
    double = FLOAT64 in (usual, out)
    if bound >= 2**63:
        sums = F64 if double or exact else F32
    direct = (isinstance(out, Affine) or is_float(out)) and out.block_size == 1
    if not direct or (sums == F64 and out.bits < 32):
        if requantize != "float":
            raise BadType(f"requantize={requantize!r} writes 8 bits or more; got {out}")
        out = FLOAT64 if sums == F64 else FLOAT32
    checked = isinstance(out, Affine) and (not exact or _may_make_nan(bias, options))
    return Typing(Epilogue(sums, scaled, activation, requantize, checked), out, bound, False)


def _may_make_nan(bias: DType | None, options: Options) -> bool:
    """Whether the epilogue could, from integer sums."""
    activation = options.activation
    steps = () if activation is None else (n for n in activation.nodes if isinstance(n, Node))
    return (
        bias is not None
        and (is_float(bias) or isinstance(bias, Block))
        or not np.isfinite([float(options.alpha), float(options.beta)]).all()
        or any(step.operation not in ("relu", "clip", "maximum", "minimum") for step in steps)
    )


def _check_requantization(integers: bool, scaled: bool, bound: float) -> None:
    if not integers:
        raise BadType(
            "integer requantization needs an affine dtype, and integer or affine operands whose "
            "scales do not change along the summed axis; use requantize='float'"
        )
    if scaled:
        raise BadValue("integer requantization takes no alpha or beta; use requantize='float'")
    if bound >= 2**38:
        raise BadValue("integer requantization takes sums of 38 bits; use requantize='float'")
