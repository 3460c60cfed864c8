"""Products and convolutions in plain numpy, summed in float64 or int64."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import plans
from ...dtypes import Affine, Scalar
from ...kernel import F32, F64, I32, I64
from ...layout import Layout, layout
from ...sizes import cut
from ..access import buffers as buffer_names
from ..access import storage
from ..conversion import Cast
from ..product import Product, Window
from .elementwise import to_affine
from .storage import codes, per_element, values, view

_VALUES_AT_ONCE = 1 << 20


def _rescale(sums: np.ndarray, ratio: np.ndarray, rounding: str) -> np.ndarray:
    """TOSA's RESCALE with a 32-bit multiplier: in Python's integers, if int64 is too narrow."""
    fraction, exponent = np.frexp(ratio)
    wide = I64 if abs(sums).max() < 2**31 and exponent.min() >= -30 else object
    multiplier = (fraction.astype(F64) * 2**31).astype(I64).astype(wide)
    shift = np.maximum(31 - exponent, 1).astype(wide)
    half = 1 << shift - 1
    if rounding == "double":
        half = half + np.where(shift > 31, np.where(sums < 0, -(2**30), 2**30), 0).astype(wide)
    return np.clip(sums.astype(wide) * multiplier + half >> shift, -(2**40), 2**40).astype(I64)


def _convolve(x: np.ndarray, w: np.ndarray, window: Window) -> np.ndarray:
    """For each tap, add the products of the pixels that it pairs."""
    columns, channels = len(w), x.shape[-1]
    w = w.reshape(columns, *window.taps, 1 if window.depthwise else channels)
    sums = np.zeros((len(x), *window.outputs, columns), x.dtype)
    for tap in np.ndindex(window.taps):
        sources, targets = [np.arange(len(x))], [np.arange(len(x))]
        for i, (inputs, outputs) in enumerate(zip(x.shape[1:], window.outputs, strict=False)):
            if window.transposed:
                source = np.arange(inputs)
                target = source * window.stride[i] + window.before[i] + tap[i]
            else:
                target = np.arange(outputs)
                source = target * window.stride[i] + tap[i] * window.dilation[i] - window.before[i]
            paired = (source >= 0) & (source < inputs) & (target >= 0) & (target < outputs)
            sources.append(source[paired])
            targets.append(target[paired])
        pixels, filters = x[np.ix_(*sources)], w[(slice(None), *tap)].T
        if window.depthwise:
            sums[np.ix_(*targets)] += pixels.repeat(columns // channels, axis=-1) * filters
        else:
            sums[np.ix_(*targets)] += pixels @ filters
    return sums.reshape(-1, columns)


class _Plan(plans.Plan):
    def __init__(self, product: Product) -> None:
        self.product, self.config, self.space = product, {}, {}
        self.exact = product.epilogue.sums.kind != "f"

    def source(self) -> str:
        return inspect.getsource(sys.modules[__name__])

    def run(self, buffers: tuple[Any, ...]) -> None:
        named = dict(zip(self.product.buffers, buffers, strict=False))
        held = {
            name: [named[each] for each in buffer_names(name, place.dtype)]
            for name, place in self.product.layouts.items()
        }
        out = self.product.out
        with np.errstate(all="ignore"):
            sums = self._sums(held)
            results = self._finish(sums.astype(I64) if self.exact else sums, held)
            scalar = storage(out.dtype)
            if self.product.epilogue.checked:
                fits = (results >= scalar.min) & (results <= scalar.max)
                named["overflow"].view(I32)[0] = not fits.all()
            view(out, named["out"], scalar.numpy)[...] = results

    def _terms(self, place: Layout, buffers: Sequence[np.ndarray]) -> np.ndarray:
        if not self.exact:
            return values(place, buffers).astype(F64)
        # numpy multiplies integer matrices slowly, and float64 sums smaller ones exactly
        terms = codes(place, buffers[0]).astype(F64 if self.product.bound < 2**53 else I64)
        return terms - per_element(place, buffers[2], I32) if len(buffers) > 1 else terms

    def _sums(self, held: dict[str, Any]) -> np.ndarray:
        a, b = self._terms(self.product.a, held["a"]), self.product.b
        if self.product.window:
            return _convolve(a, self._terms(b, held["b"]), self.product.window)
        *batch, rows, depth = b.axes
        step = max(_VALUES_AT_ONCE * rows.size // max(b.size, 1) // rows.group, 1) * rows.group
        parts = []
        for piece in cut(rows.size, step):  # so that no whole weight is ever decoded
            start, axes = piece.start, (*batch, rows._replace(size=len(piece)), depth)
            part = layout(b.dtype, axes, b.offset + start * rows.stride, b.device)
            skipped = start // rows.group * rows.scale_stride
            buffers = [held["b"][0], *(table.reshape(-1)[skipped:] for table in held["b"][1:])]
            parts.append(a @ self._terms(part, buffers).swapaxes(-1, -2))
        return np.concatenate(parts, axis=-1)

    def _step(self, held: dict[str, Any]) -> np.ndarray:
        """What one unit of a sum stands for."""
        product, step = self.product, np.ones((1, 1), F32)
        if self.exact and isinstance(product.a.dtype, Affine):
            scale = per_element(product.a, held["a"][1], F32)
            step = step * (scale.reshape(()) if product.window else scale)
        if self.exact and isinstance(product.b.dtype, Affine):
            step = step * per_element(product.b, held["b"][1], F32).swapaxes(-1, -2)
        return step

    def _finish(self, sums: np.ndarray, held: dict[str, Any]) -> np.ndarray:
        product, out = self.product, self.product.out.dtype
        epilogue, step = product.epilogue, self._step(held)
        activate = epilogue.activation.evaluate if epilogue.activation else lambda x: x
        raw = self.exact and isinstance(out, Scalar) and out.is_integer
        if raw or epilogue.requantize != "float":
            bias = 0 if product.bias is None else codes(product.bias, held["bias"][0]).astype(I64)
            result = int(product.alpha) * sums + int(product.beta) * bias
            if raw:
                return activate(result)
        else:
            real = out.compute if self.exact else F64
            result = real.type(product.alpha) * (sums.astype(real) * step)
            if product.bias is not None:
                bias = values(product.bias, held["bias"])
                bias = bias.astype(real) * (step if bias.dtype.kind in "iub" else 1)
                result = result + real.type(product.beta) * bias
            result = activate(result).astype(out.compute)
        if not isinstance(out, Affine):
            return result
        scale = per_element(product.out, held["out"][1], F32)
        zero = per_element(product.out, held["out"][2], I32).astype(I64)
        low, high = out.storage.min, out.storage.max
        if epilogue.requantize != "float":
            result = np.clip(_rescale(result, step / scale, epilogue.requantize) + zero, low, high)
            if not epilogue.activation:
                return result
            result = activate((result - zero).astype(F32) * scale)
        return np.where(np.isnan(result), np.nan, to_affine(result, out, scale, zero, Cast()))


def plan(product: Product, config: plans.Config) -> plans.Plan:
    plans.check(config, {})
    return _Plan(product)
