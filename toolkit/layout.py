"""Where a tensor's elements lie. Plans are cached by their operands' layouts."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from .dtypes import Affine, Block, DType, dtypes
from .dtypes.scalar import SCALARS
from .errors import BadValue
from .sizes import ceil_div

Shape: TypeAlias = tuple[int, ...]
MAX_AXES, MAX_SIZE = 64, 2**56  # numpy's limit; and what keeps bit positions within int64


class Axis(NamedTuple):
    """Strides count elements. `group` neighbours share the scale of an affine type."""

    size: int
    stride: int
    scale_stride: int = 0
    group: int = 1


@dataclass(frozen=True, eq=False)
class Layout:
    """Make one with `layout`, which reuses equal ones, so that they can hash by identity."""

    dtype: DType  # without the values of its scales
    axes: tuple[Axis, ...]
    offset: int
    device: str

    def __post_init__(self) -> None:
        if len(self.axes) > MAX_AXES:
            raise BadValue(f"a tensor has at most {MAX_AXES} axes; got {len(self.axes)}")
        if math.prod(filter(None, self.shape)) > MAX_SIZE:
            raise BadValue(f"shape {self.shape} is too large: the limit is 2**56 values")

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def nbytes(self) -> int:
        return self.dtype.row_size(self.size)

    @functools.cached_property
    def T(self) -> Layout:
        return self.with_axes(self.axes[::-1])

    @functools.cached_property
    def is_contiguous(self) -> bool:
        pairs = zip(self.axes, row_major(self.shape), strict=True)
        return self.size == 0 or all(axis.size == 1 or axis.stride == s for axis, s in pairs)

    @functools.cached_property
    def repeats(self) -> bool:
        """Whether it is broadcast along some axis."""
        return self.size > 0 and any(axis.stride == 0 and axis.size > 1 for axis in self.axes)

    @functools.cached_property
    def has_transposed_blocks(self) -> bool:
        """Whether it is of a block format whose blocks do not run along the last axis."""
        if not isinstance(self.dtype, Block) or self.size == 0:
            return False
        return self.axes[-1].stride != 1 or self.axes[-1].size % self.dtype.block_size != 0

    @functools.cached_property
    def order(self) -> tuple[int, ...]:
        """The axes as they lie in memory, from the longest stride to the shortest."""
        return tuple(sorted(range(len(self.axes)), key=lambda i: -abs(self.axes[i].stride)))

    @functools.cached_property
    def reach(self) -> tuple[int, int, int]:
        """The first byte, the one after the last, and the offset counted from that first byte."""
        if self.size == 0:
            return 0, 0, 0
        reaches = [(axis.size - 1) * axis.stride for axis in self.axes]
        size, nbytes = self.dtype.block_size, self.dtype.block_bytes
        first = (self.offset + sum(min(reach, 0) for reach in reaches)) // size
        last = self.offset + sum(max(reach, 0) for reach in reaches)
        return first * nbytes, ceil_div((last + 1) * nbytes, size), self.offset - first * size

    @functools.cached_property
    def in_bytes(self) -> Layout:
        """The bytes of blocks that run along the last axis."""
        size, nbytes = self.dtype.block_size, self.dtype.block_bytes
        *outer, last = self.axes
        axes = [Axis(axis.size, axis.stride // size * nbytes) for axis in outer]
        axes.append(Axis(last.size * nbytes // size, 1))
        return layout(SCALARS["uint8"], tuple(axes), self.offset // size * nbytes, self.device)

    def with_axes(self, axes: Iterable[Axis]) -> Layout:
        return layout(self.dtype, tuple(axes), self.offset, self.device)

    def broadcast(self, shape: Shape) -> Layout:
        """This layout, stretched to a shape that it broadcasts to."""
        return self.with_axes(_stretched(self.axes, shape))


layout = functools.lru_cache(maxsize=8192)(Layout)


@functools.lru_cache(maxsize=1024)
def _stretched(axes: tuple[Axis, ...], shape: Shape) -> tuple[Axis, ...]:
    pairs = zip((Axis(1, 0),) * (len(shape) - len(axes)) + axes, shape, strict=True)
    return tuple(Axis(size, 0) if axis.size == 1 else axis for axis, size in pairs)


@functools.lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def strided(dtype: DType, shape: Shape, strides: Shape, offset: int, device: str) -> Layout:
    scales = dtype.addressing(shape) if isinstance(dtype, Affine) else ()
    return layout(dtype.form, _axes(shape, strides, *scales), offset, device)


@functools.lru_cache(maxsize=1024)
def _axes(*columns: Shape) -> tuple[Axis, ...]:
    return tuple(map(Axis, *columns))


def contiguous(dtype: DType, shape: Shape, device: str) -> Layout:
    if isinstance(dtype, Block):
        check_rows(dtype, shape)
    return strided(dtype, shape, row_major(shape), 0, device)


def broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size in (1, room) for size, room in pairs)


def check_rows(dtype: Block, shape: Shape) -> None:
    length = shape[-1] if shape else 1
    if length % dtype.block_size:
        fit = [d.name for d in dtypes() if isinstance(d, Block) and length % d.block_size == 0]
        raise BadValue(
            f"{dtype} stores blocks of {dtype.block_size} values along the last axis, but shape "
            f"{shape} has rows of {length}. Block formats that fit: "
            f"{', '.join(fit) or 'none; use a scalar or affine type'}"
        )


def coalesce(layouts: Sequence[Layout], keep: int = 0) -> list[Layout]:
    """Equal-shaped layouts with as few axes as walk the same elements. The last `keep` stay."""
    columns = list(zip(*(each.axes for each in layouts), strict=True))
    kept = columns[len(columns) - keep :]
    merged: list[tuple[Axis, ...]] = []
    for inner in (column for column in columns[: len(columns) - keep] if column[0].size != 1):
        if merged and all(map(_continues, merged[-1], inner)):
            size = merged.pop()[0].size * inner[0].size
            inner = tuple(axis._replace(size=size) for axis in inner)
        merged.append(inner)
    return [each.with_axes(c[i] for c in merged + kept) for i, each in enumerate(layouts)]


def _continues(outer: Axis, inner: Axis) -> bool:
    return (
        outer.stride == inner.size * inner.stride
        and outer.scale_stride == inner.size // inner.group * inner.scale_stride
        and outer.group == 1
    )
