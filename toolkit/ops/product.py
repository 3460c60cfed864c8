"""What `matmul` and the convolutions share: from operands and options to a launch."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import backends, plans
from ..backends.product import Product, Window, shares_batches
from ..dtypes import Affine, DType, Scalar
from ..dtypes import dtype as as_dtype
from ..dtypes.scalar import FLOAT64
from ..errors import BadType, BadValue, Overflow
from ..kernel import F64, I8
from ..layout import Layout, Shape, broadcasts, coalesce, contiguous
from ..tensor import Tensor
from . import cast, elementwise, outputs
from .calls import NO_FAILURE, launch_with_flag
from .product_types import Options, Typing, resolve
from .storage import borrow, empty, operands, with_storage

_Owner: TypeAlias = tuple[bool, bool]  # a product's `keeps` and `seven_bits`


class Arranged(NamedTuple):
    """An operation's operands, as a `Product` wants them."""

    a: Layout
    b: Layout
    shape: Shape  # of the result
    arrange: Callable[[Layout], Layout]  # turns a layout of that shape into `[..., M, N]`
    window: Window | None = None
    swapped: bool = False  # whether `a` is the caller's second operand


class _Call(NamedTuple):
    plan: plans.Plan | None  # None for an empty result
    typing: Typing
    place: Layout
    swapped: bool
    in_place: bool  # whether the kernel writes to the caller's `out`
    allocate: Callable[[str, int], Any]


def _is_int8(dtype: DType) -> bool:
    return (dtype.storage if type(dtype) is Affine else dtype).name == "int8"


def _owner(weight: Tensor) -> _Owner:
    """Models made for AVX2 keep to 7 bits, on which its byte product cannot saturate."""
    kept, place = weight.packed, weight.layout
    if kept is None or not _is_int8(place.dtype) or place.device != "cpu":
        return kept is not None, False
    if (seven_bits := kept.get("seven bits")) is None:
        codes = weight.buffers[0].view(I8)
        seven_bits = kept["seven bits"] = -64 <= codes.min(initial=0) <= codes.max(initial=0) <= 64
    return True, bool(seven_bits)


def _options(alpha: Any, beta: Any, formula: Any, dtype: Any, *rest: Any) -> Options:
    if not (isinstance(alpha, numbers.Real) and isinstance(beta, numbers.Real)):
        raise BadType(f"alpha and beta are numbers; got {alpha!r} and {beta!r}")
    exact: list[Any] = [
        int(x) if isinstance(x, numbers.Integral) else float(x) for x in (alpha, beta)
    ]
    if any(isinstance(x, int) and abs(x) > FLOAT64.max for x in exact):
        raise BadValue("alpha and beta must lie within the range of float64")
    return Options(exact[0], exact[1], formula, dtype and dtype.form, *rest)


def _stretched(bias: Layout, shape: Shape) -> Layout:
    if not broadcasts(bias.shape, shape):
        raise BadValue(f"a bias of shape {bias.shape} does not broadcast to the result's {shape}")
    return bias.broadcast(shape)


def _fewest_batches(a: Layout, b: Layout, out: Layout, bias: Layout | None) -> list[Any]:
    """Merge batch axes; where all batches share one `b`, they become more rows."""
    rowwise = [a, out] if bias is None else [a, out, bias]
    if shares_batches(b):
        flat = coalesce(rowwise, keep=1)
        if len(flat[0].axes) == 2:
            return [flat[0], b.with_axes(b.axes[-2:]), *flat[1:], None][:4]
    b, a, *rest = coalesce([b, *rowwise], keep=2)
    return [a, b, *rest, None][:4]


@plans.cached
def _prepare(
    arranger: Callable[..., Arranged],
    geometry: tuple[Any, ...],
    first: Layout,
    second: Layout,
    bias: Layout | None,
    out: Layout | None,
    apart: bool,
    owners: tuple[_Owner, _Owner],
    settings: tuple[Any, ...],
    chosen: plans.Choices,
) -> _Call:
    a, b, shape, arrange, window, swapped = arranger(first, second, *geometry)
    options, dtype, device = _options(*settings), settings[3], first.device
    if out is not None and out.shape != shape:
        raise BadValue(f"out has shape {out.shape}; the result has {shape}")
    bias = None if bias is None else arrange(_stretched(bias, shape))
    typing = resolve(a, b, None if bias is None else bias.dtype, options, window is not None)
    place = contiguous(dtype if typing.written == options.dtype else typing.written, shape, device)
    may_fail = typing.epilogue.checked or typing.may_wrap  # and then `out` stays as it was
    in_place = apart and not may_fail and out is not None and out.is_contiguous
    in_place &= typing.written == options.dtype
    place = out if out is not None and in_place else place
    allocate = backends.module(device, "memory").allocate
    if place.size == 0:
        return _Call(None, typing, place, swapped, in_place, allocate)
    rows = arrange(place)
    if window is None:
        a, b, rows, bias = _fewest_batches(a, b, rows, bias)
    product = Product(
        a, b, rows, bias, typing.epilogue, options.precision,
        options.alpha, options.beta, window, typing.bound, *owners[not swapped],
    )  # fmt: skip
    m, n, k, batches = product.sizes
    forms = [f"{name}={at.dtype} {_order(at)}" for name, at in product.layouts.items()]
    details = [options.precision, options.requantize, options.activation, window]
    details += [] if product.keeps else ["b is borrowed"]
    details += ["b has 7 bits"] * product.seven_bits
    problem = plans.Problem(
        arranger.__name__.strip("_"),
        "; ".join([*forms, *(str(detail) for detail in details if detail is not None)]),
        (m, n, k, batches),
        device,
        2 * m * n * k * batches,
        first.nbytes + second.nbytes + place.nbytes,
    )
    build = backends.module(device, "matmul").plan
    plan = plans.make(problem, lambda config: build(product, config), chosen)
    return _Call(plan, typing, place, swapped, in_place, allocate)


def _order(place: Layout) -> str:
    """Which of the last two axes is contiguous."""
    return (
        "rows" if place.axes[-1].stride == 1 else "columns" if place.axes[-2].stride == 1 else "any"
    )


def run(
    arranger: Callable[..., Arranged],
    geometry: tuple[Any, ...],
    a: Any, b: Any, bias: Any, alpha: float, beta: float, activation: Any,
    dtype: Any, precision: str, requantize: str, config: Any, out: Any,
) -> Tensor:  # fmt: skip
    target, named = None, dtype is not None
    if bias is not None and (isinstance(beta, np.ndarray) or beta != 0):
        a, b, bias = operands(a, b, bias)
    else:
        (a, b), bias = operands(a, b), None
    if dtype is not None:
        dtype = as_dtype(dtype)
    if out is not None:
        target = _destination(out, dtype, a)
        dtype = target.dtype
    formula = None if activation is None else elementwise.activation(activation)
    settings = alpha, beta, formula, dtype, precision, requantize
    apart = target is not None and _is_apart(target, out, (a, b, bias))
    try:
        plan, typing, place, swapped, in_place, allocate = _prepare(
            arranger, geometry, a.layout, b.layout, None if bias is None else bias.layout,
            None if target is None else target.layout, apart,
            ((a.packed is not None, False), _owner(b)), settings, plans.choices(config),
        )  # fmt: skip
    except TypeError:
        _require_hashable(settings)
        raise
    if target is not None and not named and typing.fractional and dtype.compute.kind != "f":
        raise BadType(
            f"`out` holds {dtype} and would lose the fractions of the result; "
            f"pass dtype='{dtype}' too if that is meant"
        )
    if in_place and target is not None:
        result = target
    elif isinstance(typing.written, Affine):
        result = empty(dtype, place)
    else:
        result = Tensor(typing.written, place, (allocate(place.device, place.nbytes),), {})
    if plan is not None:
        left, right = (b, a) if swapped else (a, b)
        buffers = left.buffers + right.buffers + (() if bias is None else bias.buffers)
        buffers += result.buffers
        if not typing.epilogue.checked:
            plans.launch(plan, (*buffers, right.packed))
        elif launch_with_flag(plan, buffers, place.device, NO_FAILURE, right.packed):
            raise _failure(result.dtype)
        if typing.may_wrap:
            again = functools.partial(_again, arranger, geometry, alpha, beta)
            if formula is None:
                _refuse_wrapped(result, again, a, b, bias, alpha * plan.problem.sizes[2] ** 2)
            else:
                again(a, b, bias, "int64")
        if (
            type(dtype) is Scalar
            and dtype.is_packed
            and dtype.is_integer
            and typing.written.name == "int64"
        ):
            _refuse_beyond(result, dtype)
    if target is None:
        return result if dtype is None or result.dtype is dtype else cast.astype(result, dtype)
    if result is not target:
        cast.convert_into(result, out)
    if target.packed:
        target.packed.clear()
    return out


def _require_hashable(settings: tuple[Any, ...]) -> None:
    names = "alpha", "beta", "activation", "dtype", "precision", "requantize"
    for name, value in zip(names, settings, strict=True):
        if isinstance(value, list | dict | set | np.ndarray):
            raise BadType(f"{name} takes a single value; got a {type(value).__name__}") from None


def _destination(out: Any, dtype: Any, operand: Tensor) -> Tensor:
    if not isinstance(out, Tensor | np.ndarray):
        raise BadType(f"`out` is a tensor or a numpy array; got a {type(out).__name__}")
    target = operands(operand, out)[1] if isinstance(out, Tensor) else borrow(out)
    outputs.check_writable(target)
    if dtype is not None and dtype != target.dtype:
        raise BadType(f"dtype is {dtype}, but `out` holds {target.dtype}; leave one of them out")
    return target


def _is_apart(target: Tensor, out: Any, inputs: tuple[Any, ...]) -> bool:
    """Whether a kernel can write to `out` itself, while it still reads the inputs."""
    ours, theirs = target.buffers[0], [x.buffers[0] for x in inputs if x is not None]
    if target.device != inputs[0].device or not (target is out or np.may_share_memory(ours, out)):
        return False
    if target.device in backends.HOST:
        return not any(np.may_share_memory(ours, other) for other in theirs)
    return not any(ours is other for other in theirs)


def _failure(dtype: DType) -> Exception:
    if isinstance(dtype, Affine):
        return BadValue(f"a result is NaN, which {dtype} cannot hold; ask for a float dtype")
    return Overflow(f"a sum does not fit {dtype}; ask for a wider dtype")


def _refuse_beyond(sums: Tensor, dtype: Scalar) -> None:
    """Kernels write no packed integers, and the cast to them would wrap."""
    values = sums.numpy()
    if values.min() < dtype.min or values.max() > dtype.max:
        raise _failure(dtype)


def _in_steps(x: Tensor) -> Tensor:
    """The same codes, with every scale 1."""
    if not isinstance(x.dtype, Affine):
        return x
    dtype = x.dtype.with_scales(np.ones_like(x.dtype.scale), x.dtype.zero_point)
    return with_storage(dtype, x.layout, x.buffers[0], owned=False)


def _again(
    arranger: Any, geometry: Any, alpha: float, beta: float, a: Any, b: Any, bias: Any, dtype: str
) -> Tensor:
    """The product with no activation."""
    return run(
        arranger, geometry, a, b, bias, alpha, beta, None, dtype, "highest", "float", None, None
    )


def _refuse_wrapped(
    result: Tensor, again: Callable[..., Tensor], a: Tensor, b: Tensor, bias: Any, growth: float
) -> None:
    """Sums that wrap on the way are right in the end if the result fits, which float64 can tell."""
    a, b, real = _in_steps(a), _in_steps(b), None if bias is None else cast.astype(bias, "float64")
    wrapped = np.abs(again(a, b, real, "float64").numpy() - result.numpy()).max() >= 2.0**63
    if max(a.dtype.bits, b.dtype.bits) > 32 or abs(growth) >= 2**48:  # unless its errors are huge
        largest = (np.abs(x.numpy().astype(F64)).max(initial=0) for x in (a, b))
        wrapped |= math.prod(largest) * abs(growth) >= 2.0**114
    if wrapped:
        raise Overflow("a sum does not fit int64; ask for dtype='float64'")
