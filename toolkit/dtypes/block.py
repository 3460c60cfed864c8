"""Block formats: runs of values along a row that share scales."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from ..errors import BadValue
from ..kernel import I8, I32, U8, Index, Pointer, Type, Value
from .base import DType
from .fields import Field, Formula
from .levels import Floats, Levels, Uniform


class Number(NamedTuple):
    """A quantity in a block: where its codes are, and what they stand for."""

    field: Field
    levels: Levels

    @property
    def ladder(self) -> np.ndarray:
        return self.levels.ladder(self.field.bits)

    def encode(self, level: Value, move: Value | None = None) -> Value:
        return self.levels.encode(level, self.field.bits, move)

    def snap(self, level: Value) -> Value:
        return self.levels.snap(level, self.field.bits)


_ONE = Number(Formula(1, lambda block, *_: block.k.constant(1, I32)), Uniform())


@dataclass(frozen=True, repr=False)
class Block(DType):
    """`value = scale * group_scale * code + offset * group_offset`, in float32, left to right.

    `scale` and `offset` hold for a block, the other two for each `group` values of it. A missing
    factor is 1; without `offset` there is no sum.

    `rule` names the closed form in `rules.py` that the format's owners encode by. Without one,
    scales are searched for. `sums` holds sums of the values, which only ggml's dot products read.
    `recipe` holds the options that `block_format` made a user's format from.
    """

    name: str
    block_size: int
    block_bytes: int
    code: Number
    scale: Number | None = None
    offset: Number | None = None
    group_scale: Number | None = None
    group_offset: Number | None = None
    group: int = 0
    ggml_type: int | None = None
    rule: str | None = None
    sums: Number | None = None
    recipe: tuple[tuple[str, Any], ...] = ()

    def __post_init__(self) -> None:
        vars(self).update(
            bits=8 * self.block_bytes / self.block_size, group=self.group or self.block_size
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Block):
            return super().__eq__(other)
        return all(getattr(self, each.name) == getattr(other, each.name) for each in fields(self))

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Built-in formats pickle by name; some hold functions."""
        from .names import dtype, dtypes

        if self in dtypes():
            return dtype, (self.name,)
        return Block, tuple(getattr(self, each.name) for each in fields(self))

    @property
    def code_type(self) -> Type:
        return I8 if getattr(self.code.levels, "signed", False) else U8

    @property
    def has_scaled_sums(self) -> bool:
        """Whether one float holds the sum of the values; or else integers, of 16 codes each."""
        return self.sums is not None and isinstance(self.sums.levels, Floats)

    @property
    def entries(self) -> dict[str, int]:
        """The parts that a block has, and how many codes of each."""
        groups = self.block_size // self.group
        sums = 1 if self.has_scaled_sums else self.block_size // 16
        counts = dict(code=self.block_size, scale=1, offset=1, sums=sums)
        counts |= dict(group_scale=groups, group_offset=groups)
        return {part: count for part, count in counts.items() if getattr(self, part)}

    @functools.cached_property
    def unscaled(self) -> Block:
        """The same bytes, as a format whose values are the codes themselves."""
        code = Number(self.code.field, Uniform(signed=self.code_type == I8))
        return Block(f"{self.name} codes", self.block_size, self.block_bytes, code, _ONE)

    def row_size(self, n: int) -> int:
        if n % self.block_size:
            raise BadValue(f"{self} has blocks of {self.block_size}, which do not divide {n}")
        return super().row_size(n)

    def scales(self, read: Callable[[str], Value]) -> tuple[Value, Value | None]:
        """A group's scale and offset, given a function that reads each part's code by name."""

        def product(*names: str) -> Value | None:
            parts = [(name, getattr(self, name)) for name in names]
            factors = [part.levels.decode(read(name)) for name, part in parts if part]
            return factors[0] * factors[1] if len(factors) == 2 else next(iter(factors), None)

        scale = product("scale", "group_scale")
        assert scale is not None
        return scale, product("offset", "group_offset")

    def read(self, part: str, data: Pointer, index: Index, lanes: int = 1) -> Value:
        """One part's codes for the values from element `index`, a multiple of `lanes`."""
        index = data.k.to_index(index)
        block = data.view(U8) + index // self.block_size * self.block_bytes
        field, within = getattr(self, part).field, index % self.block_size
        if part == "code":
            return field.read(block, within, lanes)
        return field.read(block, within // (self.group if "group" in part else self.block_size))

    def load(self, data: Pointer, index: Index, lanes: int = 1) -> Value:
        """At most 16 values from element `index`, a multiple of `lanes`."""
        scale, offset = self.scales(lambda part: self.read(part, data, index))
        value = scale * self.code.levels.decode(self.read("code", data, index, lanes))
        return value if offset is None else value + offset
