"""How a kernel reads and writes a tensor of any dtype and strides, on any device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..dtypes import Affine, Block, DType, Scalar
from ..kernel import F32, I32, U8, Builder, Index, Value
from ..layout import Layout


class Form(NamedTuple):
    """What a kernel knows of a tensor when it is compiled. A stride is 0, 1, or None for any."""

    dtype: DType
    strides: tuple[int | None, ...]
    scale_strides: tuple[int | None, ...]
    groups: tuple[int, ...]
    aligned: bool  # whether every row along a stride of 1 starts on a whole byte or block


@functools.lru_cache(maxsize=256)
def form(layout: Layout) -> Form:
    def known(stride: int) -> int | None:
        return stride if stride in (0, 1) else None

    axes, step = layout.axes, layout.dtype.block_size
    starts = [layout.offset, *(axis.stride for axis in axes if axis.size > 1 or axis.stride == 1)]
    if 1 in starts[1:]:  # a second such axis, even of one element, has rows that start anywhere
        del starts[starts.index(1, 1)]
    return Form(
        layout.dtype,
        tuple(known(axis.stride) for axis in axes),
        tuple(known(axis.scale_stride) for axis in axes),
        tuple(axis.group for axis in axes),
        all(start % step == 0 for start in starts),
    )


def scalars(name: str, layout: Layout) -> dict[str, int]:
    """The launch parameters of the tensor that a kernel calls `name`."""
    values = {f"{name}_offset": layout.offset}
    for i, axis in enumerate(layout.axes):
        values |= {f"{name}_stride{i}": axis.stride, f"{name}_scale_stride{i}": axis.scale_stride}
    return values


def buffers(name: str, dtype: DType) -> list[str]:
    """The names of a tensor's `buffers`."""
    return [name, f"{name}_scale", f"{name}_zero_point"] if isinstance(dtype, Affine) else [name]


def sizes(layout: Layout) -> dict[str, int]:
    return {f"size{axis}": size for axis, size in enumerate(layout.shape)}


def unravel(index: Value, sizes: Sequence[Index]) -> list[Value]:
    """The coordinates of a row-major position; `sizes` leaves out the first axis."""
    inner: list[Value] = []
    for size in reversed(sizes):
        index, inner = index // size, [index % size, *inner]
    return [index, *inner]


def coordinates(k: Builder, index: Value, rank: int) -> list[Value]:
    """Those of an element in the first `rank` axes of the row-major shape that `sizes` gave."""
    return unravel(index, [k.parameter(f"size{axis}") for axis in range(1, rank)])[:rank]


def storage(dtype: DType) -> Scalar:
    """The scalar type of the codes of a scalar or affine type."""
    codes = dtype.storage if isinstance(dtype, Affine) else dtype
    assert isinstance(codes, Scalar)
    return codes


@dataclass(frozen=True, eq=False)
class Run:
    """`lanes` neighbours along `axis`, from coordinates whose `axis` entry is a multiple of them.

    With `count`, only that many exist; the others read as code 0.
    """

    at: Sequence[Index]
    axis: int = -1
    lanes: int = 1
    count: Index | None = None

    def zero_missing(self, value: Value) -> Value:
        """The value, with 0 or false in the lanes that do not exist."""
        k = value.k
        if self.count is None:
            return value
        return k.where(k.iota(self.lanes, k.index) < k.to_index(self.count), value, 0)


class Access:
    """A tensor inside a kernel."""

    def __init__(self, k: Builder, name: str, form: Form) -> None:
        self.k, self.name, self.form, self.dtype = k, name, form, form.dtype
        self.data = k.buffer(name, U8)

    def _stride(self, kind: str, axis: int) -> Value:
        known = getattr(self.form, f"{kind}s")[axis]
        name = f"{self.name}_{kind}{axis % len(self.form.strides)}"
        return self.k.parameter(name) if known is None else self.k.to_index(known)

    def index(self, at: Sequence[Index]) -> Value:
        """The element's number in the buffer."""
        index = self.k.parameter(f"{self.name}_offset")
        if isinstance(self.dtype, Block):  # true already, but the compiler can use it
            index = index // self.dtype.block_size * self.dtype.block_size
        for axis, coordinate in enumerate(at):
            if self.form.strides[axis] != 0:
                stride = self._stride("stride", axis)
                if isinstance(self.dtype, Block) and self.form.strides[axis] is None:
                    stride = stride / self.dtype.block_size * self.dtype.block_size
                index += stride * coordinate
        return index

    def _spread(self, run: Run) -> list[Index]:
        """The run's coordinates, with a lane for each element."""
        at = list(run.at)
        at[run.axis] = self.k.iota(run.lanes, self.k.index) + at[run.axis]
        return at

    def words(self, run: Run) -> Value:
        """The stored codes of a scalar or affine type."""
        codes, stride = storage(self.dtype), self.form.strides[run.axis] if run.lanes > 1 else 0
        if stride == 0:
            word = codes.load(self.data, self.index(run.at), 1, run.count)
            return run.zero_missing(word.spread(run.lanes)) if run.lanes > 1 else word
        if stride == 1 and self.form.aligned:
            words = codes.load(self.data, self.index(run.at), run.lanes, run.count)
            return run.zero_missing(words) if codes.is_packed else words  # a last byte's other half
        if run.count is None and not codes.is_packed:
            first, step = self.index(run.at), self._stride("stride", run.axis)
            return self.k.join([codes.load(self.data, first + step * i) for i in range(run.lanes)])
        return codes.load(self.data, self.index(self._spread(run)), run.lanes, run.count)

    def scales(self, run: Run) -> tuple[Value, Value | None]:
        """An affine type's scales, and its zero points unless all are 0."""
        assert isinstance(self.dtype, Affine)
        k, form, at, lanes = self.k, self.form, run.at, 1
        if (
            run.lanes > 1
            and form.scale_strides[run.axis] != 0
            and form.groups[run.axis] % run.lanes
        ):
            adjacent = form.scale_strides[run.axis] == form.groups[run.axis] == 1
            at, lanes = (at, run.lanes) if adjacent else (self._spread(run), 1)
        varying = [axis for axis, stride in enumerate(form.scale_strides) if stride != 0]
        index = sum(self._stride("scale_stride", i) * (at[i] // form.groups[i]) for i in varying)
        count = run.count if varying else None
        scale = k.buffer(f"{self.name}_scale", F32).load(index, lanes, count)
        if self.dtype.symmetric:
            return scale, None
        return scale, k.buffer(f"{self.name}_zero_point", I32).load(index, lanes, count)

    def values(self, run: Run) -> Value:
        """Decoded values, in the dtype's `compute` type."""
        if isinstance(self.dtype, Block):
            return self._from_blocks(self.dtype, run)
        if isinstance(self.dtype, Affine):
            return self.dtype.decode(self.words(run), *self.scales(run))
        return storage(self.dtype).decode(self.words(run))

    def _from_blocks(self, dtype: Block, run: Run) -> Value:
        k, index = self.k, self.index(run.at)
        stride = self.form.strides[run.axis] if run.lanes > 1 else 0
        width = run.lanes if stride == 0 else min(run.lanes, 16) if stride == 1 else 1
        parts = []
        for lane in range(0, run.lanes, width):
            at = index + self._stride("stride", run.axis) * lane if lane else index
            exists = None if run.count is None else k.to_index(run.count) > lane
            at = at if exists is None else k.where(exists, at, 0)
            value = dtype.load(self.data, at, width if stride == 1 else 1).spread(width)
            parts.append(value if exists is None else k.where(exists, value, 0))
        return run.zero_missing(parts[0]) if stride == 0 and width > 1 else k.join(parts)

    def write_words(self, run: Run, words: Value) -> None:
        """Store codes of whole bytes. Narrower codes and blocks need a pass of their own."""
        adjacent = run.lanes == 1 or self.form.strides[run.axis] == 1
        index = self.index(run.at if adjacent else self._spread(run))
        self.data.view(storage(self.dtype).word).store(index, words.spread(run.lanes), run.count)

    def write(self, run: Run, values: Value) -> None:
        """Encode and store values of the dtype's `compute` type."""
        if isinstance(self.dtype, Affine):
            self.write_words(run, self.dtype.encode(values, *self.scales(run)))
        else:
            self.write_words(run, storage(self.dtype).encode(values))
