"""Turns a Python function of elementwise operations into a formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..backends.formula import Formula, Node, Number
from ..errors import BadType
from ..tensor import Tensor


class Traced:
    """Stands for every element of an operand, or of a result, while a function is traced.

    `tape` lists the steps of the trace so far. `toolkit.ops` supplies the operators.
    """

    __slots__ = ("slot", "tape")

    def __init__(self, tape: list[Any], slot: int) -> None:
        self.tape, self.slot = tape, slot

    def __bool__(self) -> NoReturn:
        raise BadType(
            "an elementwise function is traced once for all elements, so `if`, `while`, `and`, "
            "`or`, `min` and `max` cannot look at a value: use tk.where(condition, a, b), `&` and "
            "`|`, tk.minimum and tk.maximum"
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BadType(
            "a traced value is neither a number nor an array: inside an elementwise function, use "
            "operators and the toolkit's own functions, such as tk.exp and tk.where"
        )

    __float__ = __int__ = __index__ = __array__ = __getitem__ = __len__ = astype = _refuse


def _slot(tape: list[Any], value: Any) -> int:
    if isinstance(value, Traced) and value.tape is tape:
        return value.slot
    if isinstance(value, np.generic | np.ndarray | Tensor) and not value.shape:
        value = value.item()
    if not isinstance(value, bool | int | float):
        raise BadType(
            f"an elementwise function works on its arguments and on numbers, but met a "
            f"{type(value).__name__}: pass tensors as arguments, and return one value"
        )
    tape.append(value)
    return len(tape) - 1


def extend(formula: Formula, values: Sequence[Any], plain: bool = True) -> Traced:
    """Add a formula's steps to the trace that some of the values belong to."""
    if not plain:
        raise BadType("dtype=, out= and config= go to the elementwise function, not inside it")
    tape = next(value.tape for value in values if isinstance(value, Traced))
    slots = [_slot(tape, value) for value in values]
    for node in formula.nodes:
        if isinstance(node, Node):
            node = Node(node.operation, tuple(slots[slot] for slot in node.operands))
        slots.append(len(tape))
        tape.append(node)
    return Traced(tape, slots[-1])


def trace(function: Callable[..., Any], arity: int) -> Formula:
    """What the function does to that many positional arguments."""
    tape: list[Any] = [None] * arity
    result = _slot(tape, function(*(Traced(tape, slot) for slot in range(arity))))
    nodes: list[Node | Number] = tape[arity:]
    if result != len(tape) - 1 or not isinstance(tape[-1], Node):
        nodes.append(Node("positive", (result,)))
    return Formula(getattr(function, "__name__", "elementwise"), arity, tuple(nodes))
