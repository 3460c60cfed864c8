"""Convolutions, in TOSA's layouts: channels last, and a weight's output channels first."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..backends.product import Window, keep
from ..backends.reference.storage import per_element
from ..dtypes import Affine
from ..dtypes import dtype as as_dtype
from ..errors import BadType, BadValue
from ..kernel import F32, I32
from ..layout import MAX_SIZE, Axis, Layout, Shape, coalesce, contiguous
from ..tensor import Tensor
from . import outputs
from .matmul import matmul
from .product import Arranged, run
from .product_types import natural, refuse_steps
from .storage import borrow, copied, empty, frombuffer, operands

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(matmul).parameters.items()
    if name not in ("a", "b", "bias")
}
_WEIGHTS = {2: "[out, height, width, in]", 3: "[out, depth, height, width, in]"}


class _Phase(NamedTuple):
    """Outputs a stride apart meet the same taps, so they make a product with no zeros."""

    taps: tuple[slice, ...]
    outputs: tuple[slice, ...]
    pads: tuple[tuple[int, int], ...]


def _frozen(value: Any) -> Any:
    """Nested sequences of integers, as tuples."""
    if type(value) is int:
        return value
    if isinstance(value, list | tuple) or np.ndim(value):
        return tuple(map(_frozen, value))
    try:
        return operator.index(value)
    except TypeError:
        raise BadType(f"stride, padding and dilation take integers; got {value!r}") from None


def _per_axis(name: str, value: Any, rank: int) -> Shape:
    sizes = (value,) * rank if isinstance(value, int) else value
    if len(sizes) != rank or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise BadValue(f"{name} is a positive integer, or {rank} of them; got {value}")
    return sizes


def _pairs(name: str, value: Any, rank: int) -> list[tuple[int, int]]:
    entries = (value,) * rank if isinstance(value, int) else value
    pairs = [(entry, entry) if isinstance(entry, int) else entry for entry in entries]
    if len(pairs) != rank or any(tuple(map(type, pair)) != (int, int) for pair in pairs):
        raise BadValue(
            f"{name} is a number, {rank} numbers, or {rank} (before, after) pairs; got {value}"
        )
    return pairs


def _window(x: Layout, taps: Shape, stride: Any, padding: Any, dilation: Any) -> Window:
    """No dilation stands for a transposed convolution."""
    rank, transposed = len(taps), dilation is None
    if len(x.axes) != rank + 2:
        spatial = ", ".join(("depth", "height", "width")[-rank:])
        raise BadValue(f"the input has shape [images, {spatial}, channels]; got {x.shape}")
    stride = _per_axis("stride", stride, rank)
    dilation = _per_axis("dilation", 1 if transposed else dilation, rank)
    pads = _pairs("out_pad" if transposed else "padding", padding, rank)
    if max(*stride, *dilation, *(abs(side) for pad in pads for side in pad)) > MAX_SIZE:
        raise BadValue("stride, padding and dilation are at most 2**56")
    if not transposed and min(map(min, pads)) < 0:
        raise BadValue(f"padding cannot be negative; got {padding}")
    outputs = tuple(
        (size - 1) * s + sum(pad) + t
        if transposed
        else (size + sum(pad) - (t - 1) * d - 1) // s + 1
        for size, t, s, d, pad in zip(x.shape[1:-1], taps, stride, dilation, pads, strict=True)
    )
    if min(*outputs, *taps) < 1:
        raise BadValue(
            f"a {taps} kernel leaves no output from {x.shape[1:-1]}, padded by {padding}"
        )
    return Window(taps, stride, dilation, tuple(pad[0] for pad in pads), outputs, transposed)


def _merged(place: Layout, axes: Sequence[Axis]) -> Axis | None:
    """The one axis that walks these, if there is one."""
    left = coalesce([place.with_axes(axes)])[0].axes
    if any(axis.size == 0 for axis in axes):
        return Axis(0, 0)
    return None if len(left) > 1 else left[0] if left else Axis(1, 0)


def _as_matrix(place: Layout) -> Layout:
    rows = _merged(place, place.axes[:-1])
    if rows is None:
        raise BadValue(
            "a convolution's bias and output scales vary by channel alone, or else by every axis "
            "and contiguously"
        )
    return place.with_axes([rows, place.axes[-1]])


def _arranged(x: Layout, w: Layout, window: Window) -> Arranged:
    shape = (x.shape[0], *window.outputs, w.shape[0])
    pointwise = math.prod(window.taps + window.stride) == 1 and window.outputs == x.shape[1:-1]
    pixels = _merged(x, x.axes[:-1])
    if pointwise and not any(window.before) and not window.depthwise and pixels is not None:
        return Arranged(x.with_axes([pixels, x.axes[-1]]), w, shape, _as_matrix)
    return Arranged(x, w, shape, _as_matrix, window)


def _convolution(x: Layout, w: Layout, *geometry: Any) -> Arranged:
    window, depth = _window(x, w.shape[1:-1], *geometry), _merged(w, w.axes[1:])
    if x.shape[-1] != w.shape[-1]:
        raise BadValue(
            f"the input {x.shape} has {x.shape[-1]} channels and the weight {w.shape} takes "
            f"{w.shape[-1]}; channels come last in both"
        )
    assert depth is not None
    return _arranged(x, w.with_axes([w.axes[0], depth]), window)


def _depthwise(x: Layout, w: Layout, *geometry: Any) -> Arranged:
    window = _window(x, w.shape[:2], *geometry)._replace(depthwise=True)
    channels = x.shape[-1]
    if w.shape[2] % max(channels, 1) if len(w.axes) == 3 and channels else w.shape[2] != channels:
        raise BadValue(f"the weight {w.shape} does not suit the input's {channels} channels")
    taps, columns = _merged(w, w.axes[:2]), _merged(w, w.axes[2:])
    assert taps is not None and columns is not None
    return _arranged(x, w.with_axes([columns, taps]), window)


@functools.lru_cache(maxsize=2048)
def _flattens(place: Layout, split: int) -> bool:
    return None not in (_merged(place, place.axes[:split]), _merged(place, place.axes[split:]))


def _flattenable(w: Tensor, split: int) -> Tensor:
    """The weight, in a form where the axes before and after `split` each walk as one."""
    if _flattens(w.layout, split):
        return w
    if w.layout.has_transposed_blocks:
        w = w.astype("float32")
    if _flattens((w := copied(w, w.device)).layout, split):
        return w
    dtype = w.dtype
    assert isinstance(dtype, Affine)
    tables = per_element(w.layout, dtype.scale, F32), per_element(w.layout, dtype.zero_point, I32)
    if math.prod(tables[0].shape[:split]) > 1 or split == 1:
        return w.astype("float32")
    spread = [np.broadcast_to(table[0, 0], w.shape[2:]).reshape(-1) for table in tables]
    dtype = replace(dtype, axis=2, group=None).with_scales(*spread)
    return frombuffer(w.codes(), dtype, (*w.shape[:2], spread[0].size), device=w.device)


def _convolve(
    arranger: Callable[..., Arranged], x: Tensor, w: Tensor, split: int,
    bias: Any, geometry: Any, options: Any,
) -> Tensor:  # fmt: skip
    if len(settings := _DEFAULTS | options) > len(_DEFAULTS):
        unknown = min(options.keys() - _DEFAULTS.keys())
        raise BadType(f"unknown option {unknown!r}; the others are {', '.join(_DEFAULTS)}")
    flat = _flattenable(w, split)
    if type(flat.dtype) is not type(w.dtype):  # decoding the weight must change no rule
        if settings["dtype"] is settings["out"] is None:
            settings["dtype"] = natural(x.dtype, w.dtype)
        result = settings["dtype"] or borrow(settings["out"]).dtype
        refuse_steps(
            x.dtype, w.dtype, None if bias is None else borrow(bias).dtype, as_dtype(result)
        )
    return run(arranger, geometry, x, flat, bias, *settings.values())


def _dense(rank: int, x: Any, w: Any, bias: Any, geometry: Any, options: Any) -> Tensor:
    x, w = operands(x, w)
    if w.ndim != rank + 2:
        raise BadValue(f"the weight has shape {_WEIGHTS[rank]}; got {w.shape}")
    return _convolve(_convolution, x, w, 1, bias, geometry, options)


def conv2d(
    x: Any, w: Any, bias: Any = None, *,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, **options: Any,
) -> Tensor:  # fmt: skip
    """`[N, H, W, C]` by `[OC, KH, KW, C]`. It takes `matmul`'s options.

    `padding` is a number, one for each axis, or a (before, after) pair for each.
    """
    return _dense(2, x, w, bias, (_frozen(stride), _frozen(padding), _frozen(dilation)), options)


def conv3d(
    x: Any, w: Any, bias: Any = None, *,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, **options: Any,
) -> Tensor:  # fmt: skip
    """`[N, D, H, W, C]` by `[OC, KD, KH, KW, C]`; otherwise as `conv2d`."""
    return _dense(3, x, w, bias, (_frozen(stride), _frozen(padding), _frozen(dilation)), options)


def transpose_conv2d(
    x: Any, w: Any, bias: Any = None, *, stride: Any = 1, out_pad: Any = 0, **options: Any
) -> Tensor:
    """Input `i` and tap `t` add to output `i * stride + before + t`; a negative pad crops."""
    (x, w), geometry = operands(x, w), (_frozen(stride), _frozen(out_pad), None)
    if w.ndim == 4 and x.device != "reference" and options.get("out") is None:
        size, phases = _phases(x.layout, w.shape[1:3], *geometry[:2])
        if phases and _varies_by_channel_only(w, bias, options.get("dtype")):
            return _by_phases(x, w, bias, size, phases, options)
    return _dense(2, x, w, bias, geometry, options)


def _varies_by_channel_only(w: Tensor, bias: Any, dtype: Any) -> bool:
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(dtype, Affine) and (dtype.group or dtype.axis not in (None, 3, -1)):
        return False
    if w.layout.has_transposed_blocks:
        return False
    return _flattens(w.layout, 1) and (bias is None or borrow(bias).ndim < 2)


@functools.lru_cache(maxsize=256)
def _phases(x: Layout, taps: Shape, stride: Any, pad: Any) -> tuple[Shape, list[_Phase]]:
    """The outputs, and their phases unless those would not pay or some would be empty."""
    window, phases = _window(x, taps, stride, pad, None), []
    sizes = zip(window.stride, taps, window.outputs, strict=True)
    splits = max(window.stride) > 1 and all(step <= min(rest) for step, *rest in sizes)
    for phase in np.ndindex(window.stride) if splits else ():
        own, places, pads = [slice(None)], [slice(None)], []
        for axis, (first, step) in enumerate(zip(phase, window.stride, strict=True)):
            shift, tap = divmod(first - window.before[axis], step)
            reach = x.shape[axis + 1] - 1 + len(range(tap, taps[axis], step))
            pads.append((-shift, len(range(first, window.outputs[axis], step)) - reach + shift))
            own.append(slice(tap, None, step))
            places.append(slice(first, None, step))
        phases.append(_Phase(tuple(own), tuple(places), tuple(pads)))
    return window.outputs, phases


def _by_phases(
    x: Tensor, w: Tensor, bias: Any, size: Shape, phases: list[_Phase], options: Any
) -> Tensor:
    result, kept = None, {} if w.packed is None else w.packed
    for taps, places, pads in phases:
        view = w[taps]
        if (filters := kept.get(key := (view.layout, "phase"))) is None:
            keep(kept, key, filters := copied(view, w.device), w.nbytes)
        part = _dense(2, x, filters, bias, (1, pads, None), options)
        if result is None:
            result = empty(part.dtype, contiguous(part.dtype, (len(x), *size, len(w)), x.device))
        outputs.copy_codes(part, result[places])
    assert result is not None
    return result


def depthwise_conv2d(
    x: Any, w: Any, bias: Any = None, *,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, **options: Any,
) -> Tensor:  # fmt: skip
    """`[N, H, W, C]` by `[KH, KW, C, M]`, to channel `c * M + m`; otherwise as `conv2d`.

    The weight may also be `[KH, KW, C * M]`, where `axis=2` gives each output channel a scale.
    """
    x, w = operands(x, w)
    if w.ndim not in (3, 4):
        raise BadValue(f"the weight has shape [height, width, channels, multiplier]; got {w.shape}")
    geometry = _frozen(stride), _frozen(padding), _frozen(dilation)
    return _convolve(_depthwise, x, w, 2, bias, geometry, options)
