"""Work as independent items, which any device can run: encoding, fitting and comparing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..layout import Layout
from ..plans import Plan, Problem
from . import access, module


class Items(NamedTuple):
    """`items` independent runs of `write(k, item, lanes, *args)`, which every backend can plan."""

    write: Callable[..., None]
    args: tuple[Any, ...]
    items: int
    cost: int  # of an item, in rough nanoseconds
    buffers: Sequence[str]
    scalars: dict[str, Any]


def arguments(
    inputs: Sequence[Layout], names: Sequence[str] = ("values", "weights")
) -> tuple[dict[str, Any], list[str]]:
    """The scalars and the buffers of the tensors, which take the first of the names."""
    scalars: dict[str, Any] = {}
    buffers = []
    for name, layout in zip(names, inputs, strict=False):
        scalars |= access.scalars(name, layout)
        buffers += access.buffers(name, layout.dtype)
    return scalars, buffers


def device_lanes(device: str) -> int:
    """How many lanes an item has there."""
    return module(device, "items").lanes(device)


def planned(work: Items, problem: Problem) -> Plan:
    """Such a plan has no parameters, so nothing that was tuned applies."""
    plan = module(problem.device, "items").plan(problem.device, work)
    plan.problem = problem
    return plan
