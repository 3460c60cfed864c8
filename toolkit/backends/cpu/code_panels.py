"""Panels of quantized weights, which keep their codes at their own width.

A panel is a run of blocks. A block has its scales, then a unit for each 32 values of K; a unit has
its groups' scales, then its codes in planes of 8, 4, 2 or 1 bits. A byte of a plane holds codes
four apart, so a shift and a mask give each lane four neighbours: a quad, ready for a dot product.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...dtypes import Affine, Block, DType
from ...dtypes.levels import Codebook, Floats, Levels, Uniform
from ...dtypes.scalar import BFLOAT16, FLOAT32
from ...kernel import F32, I32, U8, Index, Pointer, Type, Value
from ...kernel.llvm import LLVMBuilder
from ...sizes import ceil_div
from ..access import Access, Form, Run
from . import simd
from .panels import UNIT, Panel, Source


class Part(NamedTuple):
    """A factor of the scale or of the offset, stored for each lane."""

    name: str
    type: Type
    levels: Levels


class Integers(NamedTuple):
    """Levels as `(byte - bias) * step`, where the byte is the code or its entry in `table`."""

    bias: int
    step: float
    top: int
    table: tuple[int, ...] = ()

    def bytes(self, k: LLVMBuilder, codes: Value) -> Value:
        return simd.byte_lookup(k, self.table, codes) if self.table else codes


@dataclass(frozen=True)
class CodePanel(Panel):
    bits: int
    levels: Levels
    span: int  # the values of a block
    group: int  # 16 or 32
    block_parts: tuple[Part, ...]
    group_parts: tuple[Part, ...]
    top: int = 255  # no code is larger
    centred: bool = False  # whether the offset counts in levels, as a zero point does

    @property
    def step(self) -> int:
        return self.span

    @property
    def planes(self) -> list[int]:
        return [width for width in (8, 4, 2, 1) if self.bits & width]

    @property
    def has_offset(self) -> bool:
        return any("offset" in part.name for part in self.block_parts + self.group_parts)

    def _bytes(self, parts: tuple[Part, ...]) -> int:
        return self.lanes * sum(part.type.itemsize for part in parts)

    @property
    def _unit_size(self) -> int:
        return UNIT // self.group * self._bytes(self.group_parts) + 4 * self.lanes * self.bits

    def size(self, depth: Index) -> Index:
        block = self._bytes(self.block_parts) + self.span // UNIT * self._unit_size
        return depth // self.span * block

    def unit(self, panel: Pointer, at: Value) -> Pointer:
        within = at % self.span // UNIT * self._unit_size
        return panel + self.size(at) + self._bytes(self.block_parts) + within

    def _places(self, panel: Pointer, at: Value, group: int) -> Iterator[tuple[Part, Pointer]]:
        in_unit = self.unit(panel, at) + group * self._bytes(self.group_parts)
        for parts, start in (
            (self.block_parts, panel + self.size(at)),
            (self.group_parts, in_unit),
        ):
            for i, part in enumerate(parts):
                yield part, (start + self._bytes(parts[:i])).view(part.type)

    def _quad(
        self, panel: Pointer, at: Value, quad: int
    ) -> Iterator[tuple[Pointer, int, int, int]]:
        """For each plane: the quad's word, its shift there, the code's lowest bit, the width."""
        words = (self.unit(panel, at) + UNIT // self.group * self._bytes(self.group_parts)).view(
            I32
        )
        for i, width in enumerate(self.planes):
            low, layers = sum(self.planes[:i]), 8 // width
            yield words + (low + quad // layers) * self.lanes, quad % layers * width, low, width

    def codes(self, panel: Pointer, at: Value, quad: int) -> Value:
        """Four codes in each lane, a byte each."""
        planes = []
        for word, shift, low, width in self._quad(panel, at, quad):
            bits = word.load(0, self.lanes)
            bits = bits >> shift - low if shift >= low else bits << low - shift
            planes.append(bits & (2**width - 1 << low) * 0x01010101)
        return functools.reduce(operator.or_, planes)

    def scales(self, panel: Pointer, at: Value, group: int) -> tuple[Value, Value | None]:
        found: dict[bool, Value] = {}
        for part, place in self._places(panel, at, group):
            factor = part.levels.decode(place.load(0, self.lanes).cast(I32))
            is_offset = "offset" in part.name
            found[is_offset] = found[is_offset] * factor if is_offset in found else factor
        return found[False], found.get(True)

    def floats(self, k: LLVMBuilder, panel: Pointer, at: Value, count: int) -> Iterator[Value]:
        levels = self.levels
        if self.bits <= 4 and k.isa.lanes == 16:  # one permute beats a mask and a conversion
            levels = Codebook(tuple(np.resize(levels.values(self.bits), 16).tolist()))
        for quad in range(count // 4):
            scale, offset = self.scales(panel, at, 4 * quad // self.group)
            codes = self.codes(panel, at, quad)
            for byte in range(4):
                level = levels.decode(codes >> 8 * byte & 255)
                if offset is None or self.centred:  # a rounded offset would bias every weight alike
                    yield (level if offset is None else level + offset) * scale
                else:
                    yield k.mad(level, scale, offset)

    @functools.cached_property
    def integers(self) -> Integers | None:
        """None if the levels do not fit bytes."""
        levels = self.levels
        if isinstance(levels, Uniform) and float(levels.bias).is_integer():
            return Integers(int(levels.bias), levels.step, min(2**self.bits - 1, self.top))
        for step in 2.0 ** -np.arange(8) if self.bits <= 4 else ():
            whole = levels.values(self.bits) / step
            if (whole == whole.round()).all() and np.ptp(whole) < 256:
                table = tuple((whole - whole.min()).astype(int).tolist())
                return Integers(-int(whole.min()), float(step), max(table), table)
        return None

    def bytes(self, k: LLVMBuilder, panel: Pointer, at: Value, quad: int) -> Value:
        assert self.integers
        return self.integers.bytes(k, self.codes(panel, at, quad))

    def byte_scales(self, panel: Pointer, at: Value, group: int) -> tuple[Value, Value | None]:
        """A value is `byte * scale + offset`, or without an offset, `(byte - bias) * scale`."""
        assert self.integers
        scale, offset = self.scales(panel, at, group)
        offset = offset * scale if offset is not None and self.centred else offset
        scale = scale * self.integers.step if self.integers.step != 1 else scale
        if offset is not None and self.integers.bias:
            offset -= scale * self.integers.bias
        return scale, offset

    @property
    def unpacked(self) -> CodePanel:
        """The same weights as whole bytes and float32 scales."""
        assert self.integers
        parts = _float_parts(self.has_offset)
        levels = Uniform(0 if self.has_offset else self.integers.bias)
        return CodePanel(self.lanes, 8, levels, UNIT, self.group, (), parts, self.integers.top)

    def unpack(self, k: LLVMBuilder, to: Pointer, kind: Panel, panel: Pointer, size: Value) -> None:
        assert isinstance(kind, CodePanel) and self == kind.unpacked
        for at in k.range(0, size, UNIT):
            for group in range(UNIT // self.group):
                places = self._places(to, at, group)
                for (_, place), value in zip(
                    places, kind.byte_scales(panel, at, group), strict=False
                ):
                    place.view(F32).store(0, k.typed(value, F32))
            for quad, words in enumerate([kind.bytes(k, panel, at, quad) for quad in range(8)]):
                next(self._quad(to, at, quad))[0].store(0, words)

    def pack(self, k: LLVMBuilder, to: Pointer, source: Source, start: Value, stop: Value) -> None:
        for column in k.range(self.lanes):
            row = source.first + k.min(column, source.columns - 1)
            for at in k.range(start, k.min(stop, source.operands.K), UNIT):
                runs = [Run([*source.batch, row, at + i], -1, 16) for i in (0, 16)]
                for group in range(UNIT // self.group):
                    for part, place in self._places(to, at - source.origin, group):
                        place[column] = _read_part(source, part, runs[group]).cast(part.type)
                codes = k.join([read_codes(source.b, run) for run in runs]).view(I32)
                for plane, width in enumerate(self.planes):
                    where = [
                        list(self._quad(to, at - source.origin, quad))[plane] for quad in range(8)
                    ]
                    bits = codes >> where[0][2] & (2**width - 1) * 0x01010101
                    bits <<= np.array([shift for _, shift, _, _ in where])
                    while bits.lanes > width:
                        bits = bits[0::2] | bits[1::2]
                    for word in range(width):
                        where[word * 8 // width][0][column] = bits[word]


def read_codes(b: Access, run: Run) -> Value:
    """As unsigned bytes."""
    dtype = b.dtype
    if isinstance(dtype, Affine):
        return (b.words(run).cast(I32) - dtype.storage.min).cast(U8)
    assert isinstance(dtype, Block)
    codes = dtype.read("code", b.data, b.index(run.at), run.lanes)
    return (codes ^ 128 if getattr(dtype.code.levels, "signed", False) else codes).cast(U8)


def _read_part(source: Source, part: Part, run: Run) -> Value:
    b, dtype = source.b, source.b.dtype
    if isinstance(dtype, Affine):
        scale, zero_point = b.scales(Run(run.at))
        if zero_point is not None and "offset" in part.name:
            return (dtype.storage.min - zero_point).cast(F32).view(I32)
        return scale.view(I32)
    assert isinstance(dtype, Block)
    code, levels = dtype.read(part.name, b.data, b.index(run.at)), getattr(dtype, part.name).levels
    if levels == part.levels:
        return code
    return levels.decode(code).view(I32) >> 32 - 8 * part.type.itemsize


def _float_parts(with_offset: bool) -> tuple[Part, ...]:
    return tuple(
        Part(name, I32, Floats(FLOAT32)) for name in ("scale", "offset")[: 1 + with_offset]
    )


def _part(dtype: Block, name: str) -> Part:
    """Codes that would need a gather are stored decoded."""
    field, levels = getattr(dtype, name)
    if isinstance(levels, Codebook):
        short = not (levels.values(field.bits).view(I32) & 0xFFFF).any()
        scalar = BFLOAT16 if short else FLOAT32
        return Part(name, scalar.code, Floats(scalar))
    return Part(name, np.dtype(f"u{ceil_div(field.bits, 8)}"), levels)


@functools.lru_cache(maxsize=256)
def _panel(dtype: DType, lanes: int, group: int) -> CodePanel:
    if isinstance(dtype, Affine):
        parts, codes = _float_parts(not dtype.symmetric), dtype.storage
        levels = Uniform(-codes.min if dtype.symmetric else 0)
        if group % UNIT:
            return CodePanel(lanes, codes.bits, levels, UNIT, 16, (), parts, centred=True)
        span = min(group & -group, 256)
        return CodePanel(lanes, codes.bits, levels, span, UNIT, parts, (), centred=True)
    assert isinstance(dtype, Block)
    names = [n for n in ("scale", "offset", "group_scale", "group_offset") if getattr(dtype, n)]
    whole_units = dtype.block_size % UNIT == 0
    shared = [name for name in names if whole_units and "group" not in name]
    field, code = dtype.code
    if isinstance(code, Uniform) and code.signed:
        code = Uniform(code.bias + 128, code.step)
    return CodePanel(
        lanes, field.bits, code, dtype.block_size if whole_units else UNIT,
        16 if group % UNIT else UNIT,
        tuple(_part(dtype, name) for name in shared),
        tuple(_part(dtype, name) for name in names if name not in shared),
    )  # fmt: skip


def code_panel(b: Form, depth: int, lanes: int) -> CodePanel | None:
    """The panel for a weight whose scales hold for runs of 16 along K, if it is such a weight."""
    dtype = b.dtype
    if depth % UNIT:
        return None
    if isinstance(dtype, Block) and b.strides[-1] == 1:
        return _panel(dtype, lanes, dtype.group)
    group = b.groups[-1] if b.scale_strides[-1] != 0 else 256
    if isinstance(dtype, Affine) and dtype.storage.bits <= 8 and group % 16 == 0:
        return _panel(dtype, lanes, group)
    return None
