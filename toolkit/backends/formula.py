"""A formula is a chain of elementwise operations. It runs inside any kernel, or in numpy."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..dtypes import DType, Scalar
from ..dtypes import dtype as as_dtype
from ..dtypes.promotion import holds, promote
from ..dtypes.scalar import FLOAT16, FLOAT32, FLOAT64, SCALARS
from ..errors import BadType, Overflow
from ..kernel import BOOL, U8, Pointer, Value
from .operations import OPERATIONS

Number: TypeAlias = bool | int | float
Kind: TypeAlias = DType | type  # a Python number is weak: it adopts the other operand's type
_BOOL, _INT8, _INT32, _INT64, _UINT64 = map(
    SCALARS.__getitem__, ("bool", "int8", "int32", "int64", "uint64")
)


class Node(NamedTuple):
    """An operation on earlier slots. The inputs fill the first slots, and each node the next."""

    operation: str
    operands: tuple[int, ...]


class Types(NamedTuple):
    """Floats narrower than float32 are widened once, and rounded only when they are stored."""

    inputs: tuple[Scalar, ...]
    operands: tuple[tuple[Scalar, ...], ...]  # for each node
    results: tuple[Scalar, ...]  # for each node
    result: Scalar


@dataclass(frozen=True, eq=False)
class Formula:
    """The value is that of the last node, or without nodes, of the first input."""

    name: str
    arity: int
    nodes: tuple[Node | Number, ...]

    @functools.cached_property
    def _text(self) -> str:
        """Unlike the numbers themselves, it tells 1 from 1.0, and 0.0 from -0.0."""
        return repr((self.name, self.arity, self.nodes))

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._text == other._text

    def __str__(self) -> str:
        return f"{self.name}#{hashlib.sha256(self._text.encode()).hexdigest()[:12]}"

    @functools.cached_property
    def tables(self) -> set[int]:
        """The inputs that are looked into, and not walked."""
        return {n.operands[1] for n in self.nodes if isinstance(n, Node) and n.operation == "table"}

    def apply(self, *values: Any, types: Types | None = None) -> Value:
        """The result inside a kernel. Its type follows numpy's promotion."""
        k = values[0].k
        lanes = max(value.lanes for value in values if isinstance(value, Value))

        def call(operation: str, operands: list[Any], scalars: Sequence[Scalar]) -> Value:
            rule, kernel, _ = OPERATIONS[operation]
            typed = []
            for operand, scalar in zip(operands, scalars, strict=True):
                if isinstance(operand, Pointer):
                    typed.append(operand)
                    continue
                if not isinstance(operand, Value):
                    operand = k.constant(number(operand, scalar), scalar.compute)
                operand = operand.cast(scalar.compute).spread(lanes)
                counted = operand.type == BOOL and rule in ("number", "compare")
                typed.append(operand.cast(U8) if counted else operand)
            return kernel(*typed)

        types = types or infer(self, tuple(as_dtype(value.type) for value in values))
        return self._run(values, types, call, lambda value, scalar: value.cast(scalar.compute))

    def evaluate(self, *arrays: np.ndarray, types: Types | None = None) -> np.ndarray:
        """The same in numpy, with no arithmetic shared."""

        def typed(operand: Any, scalar: Scalar) -> np.ndarray:
            array = operand if isinstance(operand, np.ndarray) else number(operand, scalar)
            return np.atleast_1d(array).astype(scalar.compute, copy=False)

        def call(operation: str, operands: list[Any], scalars: Sequence[Scalar]) -> np.ndarray:
            return OPERATIONS[operation].reference(*map(typed, operands, scalars))

        arrays = tuple(map(np.asarray, arrays))
        types = types or infer(self, tuple(as_dtype(array.dtype) for array in arrays))
        with np.errstate(all="ignore"):
            result = self._run(arrays, types, call, typed)
        return result if any(array.ndim for array in arrays) else result.reshape(())

    def _run(
        self,
        inputs: Sequence[Any],
        types: Types,
        call: Callable[..., Any],
        cast: Callable[..., Any],
    ) -> Any:
        slots = list(inputs)
        for node, operands, result in zip(self.nodes, types.operands, types.results, strict=True):
            if isinstance(node, Node):
                value = call(node.operation, [slots[slot] for slot in node.operands], operands)
                slots.append(cast(value, result))
            else:
                slots.append(node)
        return slots[-1 if self.nodes else 0]


def single(operation: str, arity: int) -> Formula:
    return Formula(operation, arity, (Node(operation, tuple(range(arity))),))


IDENTITY = Formula("cast", 1, ())


def number(value: Number, scalar: Scalar) -> np.ndarray:
    """A Python number as an operand of that type. Past a float's range, it is infinite."""
    if scalar.min <= value <= scalar.max:
        array = np.array(float(value) if scalar.kind == "f" else value, scalar.numpy)
    elif scalar.kind == "b":
        array = np.array(True)
    elif scalar.is_integer or isinstance(value, int) and abs(value) > FLOAT64.max:
        raise Overflow(f"{value} does not fit {scalar}; ask for a wider type with dtype=")
    else:
        with np.errstate(over="ignore"):
            array = np.array(float(value), scalar.numpy)
    return array.astype(scalar.compute) if scalar.minifloat else array


@functools.lru_cache(maxsize=2048)
def infer(formula: Formula, kinds: tuple[Kind, ...], target: DType | None = None) -> Types:
    """The type of every step. As in numpy, a wider `target` widens the arithmetic."""
    rules = _Rules(kinds, target)
    slots = [kind if isinstance(kind, Scalar | type) else FLOAT32 for kind in kinds]
    uses: list[list[Scalar]] = [[] for _ in range(len(kinds) + len(formula.nodes))]
    operands: list[tuple[Scalar, ...]] = []
    results = []
    for position, node in enumerate(formula.nodes, 1):
        if not isinstance(node, Node):
            slots.append(type(node))
            operands.append(())
            results.append(_BOOL)
            continue
        given = [slots[slot] for slot in node.operands]
        typed, result = rules.of(node.operation, given, last=position == len(formula.nodes))
        for slot, scalar in zip(node.operands, typed, strict=True):
            uses[slot].append(scalar)
        weak = result is not _BOOL and all(isinstance(kind, type) for kind in given)
        slots.append((float if result.kind == "f" else int) if weak else result)
        operands.append(typed)
        results.append(result)
    inputs = tuple(
        kind if isinstance(kind, Scalar) else promote(*(uses[slot] or [rules.common([kind])]))
        for slot, kind in enumerate(slots[: len(kinds)])
    )
    return Types(inputs, tuple(operands), tuple(results), results[-1] if results else inputs[0])


class _Rules:
    """How the operations of one formula choose their types."""

    def __init__(self, kinds: Sequence[Kind], target: DType | None) -> None:
        self.target = target if isinstance(target, Scalar | None) else FLOAT32
        dtypes = [kind for kind in kinds if isinstance(kind, DType)]
        floats = [d if isinstance(d, Scalar) else FLOAT32 for d in dtypes if d.compute.kind == "f"]
        self.real = promote(*floats) if floats else FLOAT64  # for integers that meet a fraction
        self.wants_float = self.target is not None and self.target.kind == "f"
        quantized = not all(isinstance(dtype, Scalar) for dtype in dtypes)
        self.avoids_double = (quantized or self.wants_float) and FLOAT64 not in floats

    def _float(self, scalar: Scalar) -> Scalar:
        if self.target is FLOAT64:
            return FLOAT64
        return FLOAT32 if scalar is FLOAT64 and self.avoids_double else scalar

    def common(self, kinds: Sequence[Any]) -> Scalar:
        scalar = promote(_BOOL, *(kind for kind in kinds if isinstance(kind, Scalar)))
        if float in kinds and scalar.kind != "f":
            scalar = self.real
        elif int in kinds and scalar is _BOOL:
            scalar = _INT64
        return self._float(scalar) if scalar.kind == "f" else scalar

    def _widened(self, scalar: Scalar) -> Scalar:
        target = self.target
        return target if target and target.is_integer and holds(target, scalar) else scalar

    def of(self, operation: str, kinds: list[Any], last: bool) -> tuple[tuple[Scalar, ...], Scalar]:
        """The types of an operation's operands, and of its result."""
        rule = OPERATIONS[operation].rule
        if rule == "logical":
            return (_BOOL,) * len(kinds), _BOOL
        if rule == "select":
            operands, result = self.of("add", kinds[1:], last)
            return (_BOOL, *operands), result
        if rule == "fixed":
            return self._fixed(operation, kinds)
        scalar = self.common(kinds)
        if rule == "compare":
            return self._compared(scalar, kinds), _BOOL
        if scalar is _BOOL and rule in ("arithmetic", "shift", "word"):
            scalar = _INT8
        if rule in ("bits", "shift", "word"):
            if scalar.kind == "f" or rule == "word" and scalar.bits != 8 * scalar.numpy.itemsize:
                raise _not_integers(operation, kinds)
            scalar = scalar if rule == "word" else self._widened(scalar)
        elif scalar.kind != "f":
            if rule == "real":
                scalar = self._float(promote(scalar, FLOAT16))
            elif rule == "quotient":
                scalar = self._float(self.real)
            else:
                scalar = (
                    self._float(FLOAT64) if last and self.wants_float else self._widened(scalar)
                )
        return (FLOAT32 if scalar.minifloat else scalar,) * len(kinds), scalar

    def _compared(self, scalar: Scalar, kinds: list[Any]) -> tuple[Scalar, ...]:
        if all(isinstance(kind, Scalar) and kind.kind != "f" for kind in kinds):
            if scalar.kind == "f":
                return tuple(_UINT64 if kind is _UINT64 else _INT64 for kind in kinds)
        elif scalar.is_integer and scalar.bits < 64:  # the Python integer may lie outside its range
            scalar = _INT32 if scalar.bits < 32 else _INT64
        # A Python number is rounded to a 16-bit float first, so that `x == 0.1` can hold.
        return (FLOAT32 if scalar.minifloat and scalar.bits < 16 else scalar,) * len(kinds)

    def _fixed(self, operation: str, kinds: list[Any]) -> tuple[tuple[Scalar, ...], Scalar]:
        operands = tuple(_INT32 if kind is int else self.common([kind]) for kind in kinds)
        narrow = operation != "shifted_product" or all(holds(_INT32, each) for each in operands)
        if not narrow or not all(each.is_integer for each in operands):
            raise _not_integers(operation, kinds, "plain integers that fit int32")
        return operands, _INT64 if operation.startswith("rescale") else self._widened(_INT32)


def _not_integers(
    operation: str, kinds: Sequence[Any], wanted: str = "plain integers of one of numpy's types"
) -> BadType:
    names = " and ".join(kind.__name__ if isinstance(kind, type) else str(kind) for kind in kinds)
    return BadType(f"{operation} takes {wanted}; got {names}. Convert with .astype(...)")
