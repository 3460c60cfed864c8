"""The primitives that each target spells, and the conveniences written on them.

The builder emits what it is told, in order. Python loops unroll; `k.range` loops at run time.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from .value import I32, Index, Pointer, Type, Value

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


class Variable:
    """A vector that changes at run time: read and assign `.value`."""

    def __init__(self, get: Callable[[], Value], put: Callable[[Value], None], like: Value) -> None:
        self._get, self._put, self._like = get, put, like

    @property
    def value(self) -> Value:
        return self._get()

    @value.setter
    def value(self, new: Value) -> None:
        self._put(self._like.k.unify(self._like, new)[1])


class Builder(ABC):
    """One kernel in the making. `index` is the integer type of sizes and loop counters."""

    index: Type
    converts_half: bool  # whether `from_half` and `to_half` exist
    unchanging: set[str]  # the buffers whose memory nothing writes during a launch

    @abstractmethod
    def parameter(self, name: str, type: Type | None = None) -> Value:
        """The launch's scalar of that name; an index unless `type` says otherwise."""

    @abstractmethod
    def buffer(self, name: str, type: Type) -> Pointer:
        """The launch's buffer of that name."""

    @abstractmethod
    def array(self, type: Type, size: int) -> Pointer:
        """Uninitialised private memory."""

    @abstractmethod
    def table(self, values: np.ndarray) -> Pointer:
        """Constant memory."""

    @abstractmethod
    def variable(self, first: Value) -> Variable: ...

    @abstractmethod
    def literal(self, values: np.ndarray) -> Value: ...

    @abstractmethod
    def binary(self, symbol: str, a: Value, b: Value) -> Value: ...

    @abstractmethod
    def call(self, name: str, *args: Value) -> Value:
        """neg, fabs, sqrt, floor, ceil, trunc, rint, fma or mad on floats; clz on integers.

        Also pow, sin, cos, erf, erfc and fmod, from the target's library.
        """

    @abstractmethod
    def choose(self, condition: Value, a: Value, b: Value) -> Value: ...

    @abstractmethod
    def convert(self, value: Value, type: Type) -> Value: ...

    @abstractmethod
    def reinterpret(self, value: Value, type: Type, lanes: int) -> Value: ...

    @abstractmethod
    def shuffle(self, a: Value, b: Value, picks: list[int]) -> Value: ...

    @abstractmethod
    def any(self, condition: Value) -> Value:
        """Whether any lane is true."""

    @abstractmethod
    def from_half(self, bits: Value) -> Value:
        """float16, held in uint16, as float32."""

    @abstractmethod
    def to_half(self, value: Value) -> Value:
        """float32 rounded to float16, held in uint16."""

    @abstractmethod
    def advance(self, pointer: Pointer, index: Value) -> Pointer: ...

    @abstractmethod
    def load(self, pointer: Pointer, lanes: int, count: Value | None) -> Value: ...

    @abstractmethod
    def store(self, pointer: Pointer, value: Value, count: Value | None) -> None: ...

    @abstractmethod
    def loop(self, start: Value, stop: Value, step: Value) -> Iterator[Value]: ...

    @abstractmethod
    def when(self, condition: Value) -> AbstractContextManager[None]:
        """Run the body of the `with` only if a one-lane condition holds."""

    def prefetch(self, pointer: Pointer) -> None:  # noqa: B027
        """Hint that memory will be read soon. The address need not be valid."""

    def pin(self, value: Value) -> Value:
        """The same value, with a hint to compute all its lanes by here, and to regroup nothing."""
        return value

    def gather(self, pointer: Pointer, index: Value, count: Value | None) -> Value:
        lanes = range(index.lanes)
        counts = [None if count is None else count - lane for lane in lanes]
        return self.join([pointer.load(index[lane], 1, counts[lane]) for lane in lanes])

    def scatter(self, pointer: Pointer, index: Value, value: Value, count: Value | None) -> None:
        for lane in range(index.lanes):
            pointer.store(index[lane], value[lane], None if count is None else count - lane)

    def lookup(self, values: np.ndarray, index: Value) -> Value:
        """`values[index]`, lane by lane."""
        return self.table(values)[index]

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
        """A run-time loop upwards. Its Python body is traced once."""
        bounds = (0, start, step) if stop is None else (start, stop, step)
        return self.loop(*map(self.to_index, bounds))

    def constant(self, value: Any, type: Type, lanes: int = 1) -> Value:
        """A number in every lane, or a sequence with a number for each."""
        if type.kind in "iu" and isinstance(value, int):
            value = np.uint64(value % 2**64)  # so that masks wrap to either signedness
        values = np.asarray(value).astype(type)
        return self.literal(values if values.ndim else values.repeat(lanes))

    def iota(self, lanes: int, type: Type = I32) -> Value:
        return self.constant(np.arange(lanes), type)

    def typed(self, value: Any, type: Type) -> Value:
        if not isinstance(value, Value):
            return self.constant(value, type)
        if value.type != type:
            raise TypeError(f"a kernel mixes {value.type} with {type}")
        return value

    def to_index(self, index: Index) -> Value:
        if isinstance(index, Value):
            return index.cast(self.index)
        return self.constant(index, self.index)

    def unify(self, *operands: Any) -> list[Value]:
        """The operands, with one type and one number of lanes."""
        type, lanes = self.index, 1
        for x in reversed(operands):
            if isinstance(x, Value):
                type, lanes = x.type, max(lanes, x.lanes)
            elif not isinstance(x, int | float):
                lanes = max(lanes, np.size(x))
        return [
            self.typed(x, type).spread(lanes)
            if isinstance(x, Value)
            else self.constant(x, type, lanes)
            for x in operands
        ]

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        a, b = self.unify(a, b)
        lanes = max(a.lanes, condition.lanes)
        return self.choose(condition.spread(lanes), a.spread(lanes), b.spread(lanes))

    def min(self, a: Any, b: Any) -> Value:
        """The smaller operand; `b` if either is NaN."""
        a, b = self.unify(a, b)
        return self.choose(a < b, a, b)

    def max(self, a: Any, b: Any) -> Value:
        """The larger operand; `b` if either is NaN."""
        a, b = self.unify(a, b)
        return self.choose(a > b, a, b)

    def clip(self, value: Value, low: Any, high: Any) -> Value:
        """The nearest value in a range; `low` for NaN."""
        return self.min(self.max(value, low), high)

    def saturate(self, value: Value, type: Type) -> Value:
        """An integer as a narrower type: the nearest value that this holds."""
        return self.clip(value, np.iinfo(type).min, np.iinfo(type).max).cast(type)

    def fma(self, a: Any, b: Any, c: Any) -> Value:
        """`a * b + c`, rounded once."""
        return self.call("fma", *self.unify(a, b, c))

    def mad(self, a: Any, b: Any, c: Any) -> Value:
        """`a * b + c`, fused only where that is faster."""
        a, b, c = self.unify(a, b, c)
        return self.call("mad", a, b, c) if a.type.kind == "f" else a * b + c

    def join(self, parts: Sequence[Value]) -> Value:
        """Equal vectors end to end; there must be a power of two of them."""
        if len(parts) == 1:
            return parts[0]
        first, second = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        return first.shuffle(range(2 * first.lanes), second)

    def fold(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        """Combine all lanes into one, by halves."""
        while value.lanes > 1:
            value = combine(value[: value.lanes // 2], value[value.lanes // 2 :])
        return value


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors, by swapping ever smaller off-diagonal blocks."""
    rows, size = list(rows), len(rows)
    for step in (size >> level for level in range(1, size.bit_length())):
        upper = [size + j - step if j & step else j for j in range(size)]
        lower = [size + j if j & step else j + step for j in range(size)]
        for i in (i for i in range(size) if not i & step):
            a, b = rows[i], rows[i + step]
            rows[i], rows[i + step] = a.shuffle(upper, b), a.shuffle(lower, b)
    return rows
