"""What a kernel computes with: typed vectors, and pointers to memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..errors import BadType

if TYPE_CHECKING:
    from .builder import Builder

Type: TypeAlias = np.dtype[Any]
BOOL, F32, F64 = np.dtype(bool), np.dtype("f4"), np.dtype("f8")
I8, I16, I32, I64 = np.dtype("i1"), np.dtype("i2"), np.dtype("i4"), np.dtype("i8")
U8, U16, U32, U64 = np.dtype("u1"), np.dtype("u2"), np.dtype("u4"), np.dtype("u8")


def _operator(symbol: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        a, b = self.k.unify(self, other)
        return self.k.binary(symbol, b, a) if swapped else self.k.binary(symbol, a, b)

    return apply


class Value:
    """A vector of `lanes` numbers of one type, known only when the kernel runs.

    Python numbers take the other operand's type, and one lane spreads over many. Types never mix.
    `//` and `%` are for operands that are not negative; `/` on integers truncates.
    """

    __slots__ = ("k", "lanes", "ref", "type")
    __array_ufunc__ = None  # so that numpy scalars defer to the reflected operators

    def __init__(self, k: Builder, ref: Any, type: Type, lanes: int = 1) -> None:
        self.k, self.ref, self.type, self.lanes = k, ref, type, lanes

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __and__, __rand__ = _operator("&"), _operator("&", swapped=True)
    __or__, __ror__ = _operator("|"), _operator("|", swapped=True)
    __xor__, __rxor__ = _operator("^"), _operator("^", swapped=True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", swapped=True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", swapped=True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    eq, ne = _operator("=="), _operator("!=")

    def __floordiv__(self, divisor: Index) -> Value:
        if isinstance(divisor, int) and divisor.bit_count() == 1:
            return self >> divisor.bit_length() - 1
        return self / divisor

    def __mod__(self, divisor: Index) -> Value:
        if isinstance(divisor, int) and divisor.bit_count() == 1:
            return self & divisor - 1
        return self.k.binary("%", *self.k.unify(self, divisor))

    def __neg__(self) -> Value:
        return self.k.call("neg", self) if self.type.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        return self.k.call("fabs", self) if self.type.kind == "f" else self.k.max(self, -self)

    def __invert__(self) -> Value:
        return self ^ (True if self.type == BOOL else -1)

    def __bool__(self) -> bool:
        raise BadType("a traced value has no truth value: choose between results with `where`")

    def __getitem__(self, lanes: int | slice) -> Value:
        picked = range(self.lanes)[lanes]
        return self.shuffle([picked] if isinstance(picked, int) else picked)

    def cast(self, type: Type) -> Value:
        """Convert as C does. A float must fit the integer type that it is truncated to."""
        if type == self.type:
            return self
        return self.ne(0) if type == BOOL else self.k.convert(self, type)

    def view(self, type: Type) -> Value:
        """The same bits as another type; the number of lanes follows from the sizes."""
        lanes = self.lanes * self.type.itemsize // type.itemsize
        return self if type == self.type else self.k.reinterpret(self, type, lanes)

    def shuffle(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """Pick lanes by number, from this vector followed by `other`."""
        picks = [int(lane) for lane in lanes]
        if picks == list(range(self.lanes)):
            return self
        return self.k.shuffle(self, self if other is None else other, picks)

    def spread(self, lanes: int) -> Value:
        """A single lane, repeated."""
        return self if self.lanes == lanes else self.shuffle([0] * lanes)


def unsigned(x: Value) -> Value:
    """The bits of each lane."""
    return x.view(np.dtype(f"u{x.type.itemsize}"))


Index: TypeAlias = Value | int


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address, and the type of what lies there. An index counts elements of that type.

    An index of many lanes gathers or scatters. With `count`, only that many leading lanes touch
    memory (it may lie outside 0 to `lanes`), and the others load as zero.
    """

    k: Builder
    ref: Any
    type: Type
    space: str = "global"

    def __add__(self, index: Index) -> Pointer:
        if isinstance(index, int) and index == 0:
            return self
        return self.k.advance(self, self.k.to_index(index))

    def view(self, type: Type) -> Pointer:
        return replace(self, type=type)

    def load(self, index: Index = 0, lanes: int = 1, count: Index | None = None) -> Value:
        limit = None if count is None else self.k.to_index(count)
        if isinstance(index, Value) and index.lanes > 1:
            return self.k.gather(self, index, limit)
        return self.k.load(self + index, lanes, limit)

    def store(self, index: Index, value: Value | float, count: Index | None = None) -> None:
        value = self.k.typed(value, self.type)
        limit = None if count is None else self.k.to_index(count)
        if isinstance(index, Value) and index.lanes > 1:
            self.k.scatter(self, index, value.spread(index.lanes), limit)
        else:
            self.k.store(self + index, value, limit)

    def __getitem__(self, index: Index) -> Value:
        return self.load(index)

    def __setitem__(self, index: Index, value: Value | float) -> None:
        self.store(index, value)
