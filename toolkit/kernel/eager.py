"""Runs a one-lane kernel at once in numpy, with an array element for each work-item.

The reference device reads and writes block formats this way, so that a layout is stated once.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from .builder import Builder, Variable
from .value import F32, I64, U8, U16, Pointer, Type, Value


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return (np.multiply(a, b, dtype="f8") + c).astype(a.dtype)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": _divide, "%": np.fmod,
    "&": operator.and_, "|": operator.or_, "^": operator.xor,
    "<<": operator.lshift, ">>": operator.rshift,
    "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal,
    "==": np.equal, "!=": np.not_equal,
    "neg": np.negative, "fabs": np.fabs, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil,
    "trunc": np.trunc, "rint": np.rint, "fma": _multiply_add, "mad": _multiply_add,
}  # fmt: skip
_START = np.zeros(1, I64)


class _Address(NamedTuple):
    """Private memory has a row for each element, so that a load for all work-items is a copy."""

    memory: np.ndarray  # bytes; or if it is private, elements by work-items
    offsets: np.ndarray  # in bytes: one for all work-items, or one for each


class EagerBuilder(Builder):
    """`arguments` holds the scalars and the contiguous buffers. Loop bounds must be uniform.

    The caller silences numpy's floating-point warnings.
    """

    index = I64
    converts_half = True

    def __init__(self, items: range, arguments: Mapping[str, Any]) -> None:
        self.item = self._wrap(np.arange(items.start, items.stop, items.step, dtype=I64))
        self._arguments = arguments
        self._active: np.ndarray | None = None

    def _wrap(self, array: Any) -> Value:
        return Value(self, array, array.dtype)

    def _apply(self, function: Callable[..., Any], *args: Value) -> Value:
        return self._wrap(function(*[arg.ref for arg in args]))

    def parameter(self, name: str, type: Type | None = None) -> Value:
        return self.constant(self._arguments[name], I64 if type is None else type)

    def buffer(self, name: str, type: Type) -> Pointer:
        return self.table(self._arguments[name]).view(type)

    def array(self, type: Type, size: int) -> Pointer:
        return Pointer(self, _Address(np.empty((size, len(self.item.ref)), type), _START), type)

    def table(self, values: np.ndarray) -> Pointer:
        return Pointer(self, _Address(values.reshape(-1).view(U8), _START), values.dtype)

    def variable(self, first: Value) -> Variable:
        held = [first]

        def put(new: Value) -> None:
            active = self._active
            held[0] = new if active is None else self.choose(self._wrap(active), new, held[0])

        return Variable(lambda: held[0], put, first)

    def literal(self, values: np.ndarray) -> Value:
        return self._wrap(values)

    def binary(self, symbol: str, a: Value, b: Value) -> Value:
        return self._apply(_FUNCTIONS[symbol], a, b)

    def call(self, name: str, *args: Value) -> Value:
        return self._apply(_FUNCTIONS[name], *args)

    def choose(self, condition: Value, a: Value, b: Value) -> Value:
        return self._apply(np.where, condition, a, b)

    def convert(self, value: Value, type: Type) -> Value:
        return self._apply(lambda array: array.astype(type), value)

    def reinterpret(self, value: Value, type: Type, lanes: int) -> Value:
        return self._wrap(value.ref.view(type))

    def shuffle(self, a: Value, b: Value, picks: list[int]) -> Value:
        raise TypeError("eager kernels have one lane")

    def any(self, condition: Value) -> Value:
        return condition

    def from_half(self, bits: Value) -> Value:
        return self._wrap(bits.ref.view("f2").astype(F32))

    def to_half(self, value: Value) -> Value:
        return self._apply(lambda array: array.astype("f2").view(U16), value)

    def advance(self, pointer: Pointer, index: Value) -> Pointer:
        (memory, offsets), steps = pointer.ref, index.ref
        if offsets.ndim > steps.ndim and (steps == steps[0]).all():
            steps = steps[:1]  # so that a column of blocks reads each scale once
        return Pointer(
            self, _Address(memory, offsets + steps * pointer.type.itemsize), pointer.type
        )

    def _select(self, pointer: Pointer, count: Value | None) -> tuple[np.ndarray, Any, Any]:
        """An array of elements, the work-items' index into it, and which of them may go there."""
        (memory, offsets), type, active = pointer.ref, pointer.type, self._active
        if count is not None:
            active = count.ref > 0 if active is None else active & (count.ref > 0)
        if memory.ndim == 2:
            row, byte = divmod(offsets.item(), memory.itemsize)
            return (
                memory[row].view(type)[byte // type.itemsize :: memory.itemsize // type.itemsize],
                ...,
                active,
            )
        size = max(len(memory) - type.itemsize + 1, 0)
        return np.ndarray(size, type, memory, strides=(1,)), offsets, active

    def load(self, pointer: Pointer, lanes: int, count: Value | None) -> Value:
        elements, index, active = self._select(pointer, count)
        if index is ...:
            found = elements.copy()
        else:
            found = elements[index if active is None else index * active]
        return self._wrap(found if active is None else np.where(active, found, found.dtype.type(0)))

    def store(self, pointer: Pointer, value: Value, count: Value | None) -> None:
        elements, index, active = self._select(pointer, count)
        if index is ...:
            np.copyto(elements, value.ref, where=True if active is None else active)
        elif active is None and index.size >= value.ref.size:
            elements[index] = value.ref
        else:
            index, values, on = np.broadcast_arrays(
                index, value.ref, True if active is None else active
            )
            elements[index[on]] = values[on]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        outer = self._active
        self._active = condition.ref if outer is None else outer & condition.ref
        yield
        self._active = outer

    def loop(self, start: Value, stop: Value, step: Value) -> Iterator[Value]:
        for i in range(start.ref.item(), stop.ref.item(), step.ref.item()):
            yield self.constant(i, I64)
