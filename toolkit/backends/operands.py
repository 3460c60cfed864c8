"""A product inside a kernel: its tensors, its window, and the epilogue that all kernels share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ..dtypes import Affine, Scalar
from ..kernel import BOOL, F32, I32, I64, Builder, Index, Type, Value
from .access import Access, Run, storage, unravel
from .product import Shapeless

EPILOGUE_INPUTS = {"bias"} | {
    f"{name}_{table}" for name in ("a", "b", "bias", "out") for table in ("scale", "zero_point")
}


class Operands:
    def __init__(self, k: Builder, product: Shapeless) -> None:
        self.k, self.product, self.epilogue = k, product, product.epilogue
        self.a, self.b = Access(k, "a", product.a), Access(k, "b", product.b)
        self.out = Access(k, "out", product.out)
        self.bias = None if product.bias is None else Access(k, "bias", product.bias)
        self.M, self.N, self.K = map(k.parameter, "MNK")

    def batch(self, index: Value) -> list[Value]:
        """The coordinates of a batch, given its number."""
        rank = len(self.product.out.strides) - 2
        sizes = [self.k.parameter(f"batch{axis}") for axis in range(1, rank)]
        return unravel(index, sizes)[:rank]

    def window(self, name: str) -> list[Value]:
        """A field of the window, or "inputs", for each spatial axis."""
        return [self.k.parameter(f"{name}{axis}") for axis in range(self.product.spatial)]

    def pixel(self, m: Value) -> list[Value]:
        """The image and the output position of a convolution's row."""
        return unravel(m, self.window("outputs"))

    def source(self, axis: int, output: Value, tap: Index) -> tuple[Value, Value]:
        """Along one axis: the input position that a tap reads, and whether it exists."""
        stride, before = self.window("stride")[axis], self.window("before")[axis]
        if self.product.transposed:
            spread = output - before - tap
            at, exists = spread / stride, (spread >= 0) & (spread % stride).eq(0)
        else:
            at = output * stride + self.window("dilation")[axis] * tap - before
            exists = at >= 0
        return at, exists & (at < self.window("inputs")[axis])

    def sources(self, pixel: Sequence[Value], taps: Sequence[Index]) -> tuple[list[Value], Value]:
        """The input pixel that a tap reads, and whether it exists. Padding adds nothing."""
        at, exists = [pixel[0]], self.k.constant(True, BOOL)
        for axis, tap in enumerate(taps):
            position, inside = self.source(axis, pixel[axis + 1], tap)
            at, exists = [*at, position], exists & inside
        return at, exists

    def terms(self, tensor: Access, run: Run) -> Value:
        """The factors of the sums, in their type."""
        sums = self.epilogue.sums
        if sums.kind == "f":
            return tensor.values(run).cast(sums)
        codes = storage(tensor.dtype).decode(tensor.words(run)).cast(sums)
        zero_point = tensor.scales(run)[1] if isinstance(tensor.dtype, Affine) else None
        return codes if zero_point is None else codes - zero_point.cast(sums)

    def counts(self, n: Value, lanes: int, ragged: bool = True) -> Iterator[Value | None]:
        """A branch for a run of columns that is whole, and if `ragged`, one with its count."""
        for whole in (True, False)[: 1 + ragged]:
            with self.k.when((n + lanes <= self.N) ^ (not whole)):
                yield None if whole else self.N - n

    def runs(self, run: Run) -> tuple[Run, Run]:
        """Where `a` and `b` keep the scales and zero points for a run along a row of `out`."""
        *batch, m, n = run.at
        a_at = [0] * len(self.product.a.strides) if self.product.spatial else [*batch, m, 0]
        return Run(a_at), Run([*batch, n, 0], -2, run.lanes, run.count)

    def finish(self, run: Run, sums: Value) -> None:
        """Turn the sums for a run along a row of `out` into results, and store them.

        Integer sums may come in any type that holds them exactly.
        """
        out = self.out.dtype
        if self.epilogue.sums.kind == "f":
            self._finish_real(run, sums, None)
        elif isinstance(out, Scalar) and out.is_integer:
            self._finish_integer(run, sums.cast(self.epilogue.sums), out)
        elif self.epilogue.requantize != "float":
            self._requantize(run, sums.cast(self.epilogue.sums))
        elif isinstance(out, Affine) and self.epilogue.activation is None:
            self._finish_affine(run, sums.cast(F32), out)
        else:
            self._finish_real(run, sums.cast(out.compute), self._step(run))

    def _step(self, run: Run) -> Value | None:
        """What one unit of an integer sum stands for."""
        pairs = zip((self.a, self.b), self.runs(run), strict=True)
        scales = [x.scales(at)[0] for x, at in pairs if isinstance(x.dtype, Affine)]
        return scales[0] * scales[1] if len(scales) == 2 else next(iter(scales), None)

    def _activate(self, value: Value) -> Value:
        activation = self.epilogue.activation
        return value if activation is None else activation.apply(value).cast(value.type)

    def _scaled(self, name: str, value: Value) -> Value:
        return value * self.k.parameter(name, value.type) if self.epilogue.scaled else value

    def _real_bias(self, run: Run, type: Type, step: Value | None) -> Value:
        assert self.bias is not None
        bias = self.bias.values(run)
        if step is not None and bias.type.kind != "f":  # plain integers count in steps too
            bias = bias.cast(type) * step.cast(type)
        return self._scaled("beta", bias.cast(type))

    def _finish_real(self, run: Run, sums: Value, step: Value | None) -> None:
        value = self._scaled("alpha", sums if step is None else sums * step.cast(sums.type))
        if self.bias is not None:
            value += self._real_bias(run, sums.type, step)
        value = self._activate(value).cast(self.out.dtype.compute)
        self._refuse_nan(run, value)
        self.out.write(run, value)

    def _refuse_nan(self, run: Run, value: Value) -> None:
        if self.epilogue.checked:
            self._refuse(run, ~(value <= math.inf))

    def _refuse(self, run: Run, bad: Value) -> None:
        with self.k.when(self.k.any(run.zero_missing(bad))):
            self.k.buffer("overflow", I32)[0] = 1

    def _finish_affine(self, run: Run, sums: Value, out: Affine) -> None:
        """The divisions are the same for every row, so they leave the loop."""
        step, (scale, zero_point) = self._step(run), self.out.scales(run)
        ratio = self._scaled("alpha", (1 if step is None else step) / scale)
        if self.bias is None:
            steps = sums * ratio
        else:
            steps = self.k.mad(sums, ratio, self._real_bias(run, F32, step) / scale)
        self._refuse_nan(run, steps)
        self.out.write_words(run, out.code(steps, zero_point))

    def _integer_bias(self, run: Run) -> Value:
        assert self.bias is not None
        return self.bias.words(run).cast(I64)

    def _finish_integer(self, run: Run, sums: Value, out: Scalar) -> None:
        value, epilogue = sums, self.epilogue
        if self.bias is not None or epilogue.scaled or epilogue.checked or epilogue.activation:
            value = self._scaled("alpha", sums.cast(I64))
        if self.bias is not None:
            value += self._scaled("beta", self._integer_bias(run))
        value = self._activate(value)
        if self.epilogue.checked:
            self._refuse(run, (value < out.min) | (value > min(out.max, 2**63 - 1)))
        self.out.write(run, value.cast(out.compute))

    def _requantize(self, run: Run, sums: Value) -> None:
        """TOSA's rescale. The float32 ratio of the scales is its own 24-bit multiplier."""
        k, out, step = self.k, self.out.dtype, self._step(run)
        assert isinstance(out, Affine)
        scale, zero_point = self.out.scales(run)
        ratio = ((k.constant(1, F32) if step is None else step) / scale).view(I32)
        multiplier = (ratio & 2**23 - 1 | 2**23).cast(I64)
        shift, value = k.clip(150 - (ratio >> 23), 1, 87).cast(I64), sums.cast(I64)
        wide = self.bias is not None and self.bias.dtype.bits > 32
        if self.bias is not None:
            bias = self._integer_bias(run)
            value += k.clip(bias, -(2**62), 2**62) if wide else bias
        nudge = k.constant(0, I64)
        if self.epilogue.requantize == "double":
            nudge = k.where(shift > 24, k.where(value < 0, nudge - 2**23, 2**23), 0)
        if wide:  # the product could overflow, so its low 24 bits go first, or else it saturates
            high = (value >> 24) * multiplier + ((value & 2**24 - 1) * multiplier + nudge >> 24)
            product = k.where(shift > 24, high, k.clip(value, -(2**38), 2**38) * multiplier)
            shift = k.where(shift > 24, shift - 24, shift)
        else:
            product, shift = value * multiplier + nudge, k.min(shift, 63)
        code = product + (1 << shift - 1) >> shift
        code = code if zero_point is None else code + zero_point.cast(I64)
        code = k.clip(code, out.storage.min, out.storage.max).cast(out.storage.word)
        if self.epilogue.activation is not None:
            value = self._activate(out.decode(code, scale, zero_point))
            self._refuse_nan(run, value)
            code = out.encode(value, scale, zero_point)
        self.out.write_words(run, code)
