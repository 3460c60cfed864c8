"""From a formula and its operands' layouts to a plan that is ready to launch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import backends, plans
from ..backends import HOST, access
from ..backends.conversion import Cast
from ..backends.elementwise import Work
from ..backends.formula import Formula, infer
from ..dtypes import DType, Scalar
from ..errors import BadValue
from ..kernel import I32
from ..layout import Layout, Shape, contiguous
from ..sizes import round_up

Places: TypeAlias = tuple[Layout | type, ...]  # a Python number has only its type
PLAIN = Cast()
NO_FAILURE = np.zeros(1, I32)


class Call(NamedTuple):
    plan: plans.Plan
    place: Layout  # of the output
    allocate: Callable[[], Any]
    numbers: tuple[tuple[int, Scalar], ...]  # where they lie among the buffers, and their types
    checked: bool  # whether it sets a flag on meeting a value that the output cannot hold
    unpacked: bool  # whether it writes a byte for each code, of a type that has narrower ones


def shared_device(layouts: Iterable[Layout]) -> str:
    first, *others = sorted({place.device for place in layouts}) or ["cpu"]
    if others:
        raise BadValue(
            f"the operands are on {first!r} and {others[0]!r}; move one with .to({others[0]!r})"
        )
    return first


@functools.lru_cache(maxsize=2048)
def extent(places: Places) -> tuple[Shape, str]:
    """The shape that the operands broadcast to, and their device."""
    layouts = [place for place in places if isinstance(place, Layout)]
    device = shared_device(layouts)
    columns = itertools.zip_longest(*(place.shape[::-1] for place in layouts), fillvalue=1)
    sizes = [set(column) - {1} or {1} for column in columns]
    if any(len(each) > 1 for each in sizes):
        shapes = " and ".join(str(place.shape) for place in layouts)
        raise BadValue(
            f"shapes {shapes} do not broadcast: from the last axis on, sizes must be equal or 1"
        )
    return tuple(each.pop() for each in reversed(sizes)), device


def kinds(places: Places) -> tuple[DType | type, ...]:
    return tuple(place.dtype if isinstance(place, Layout) else place for place in places)


@plans.cached
def prepare(
    formula: Formula,
    places: Places,
    target: Layout | DType | None,
    cast: Cast = PLAIN,
    chosen: plans.Choices = (),
) -> Call:
    """`target` is the output's layout, or its dtype, or None for the promoted type."""
    if isinstance(target, Layout):
        types, place = infer(formula, kinds(places), target.dtype), target
    else:
        types = infer(formula, kinds(places), target)
        place = _output(formula, places, target or types.result)
    shape, device = extent((*places, place))
    inputs = tuple(p.broadcast(shape) if isinstance(p, Layout) else None for p in places)
    work = Work(formula, types, cast, inputs, place).arranged()
    build = functools.partial(backends.module(device, "elementwise").plan, work)
    plan = plans.make(_problem(work, (*places, place)), build, chosen)
    group = place.dtype.block_size
    nbytes = round_up(place.size, group) if group > 1 else place.nbytes
    allocate = functools.partial(backends.module(device, "memory").allocate, device, nbytes)
    names = work.buffers()
    numbers = [(names.index(f"x{i}"), s) for i, s in enumerate(types.inputs) if not inputs[i]]
    return Call(plan, place, allocate, tuple(numbers), work.checked, group > 1)


def _output(formula: Formula, places: Places, dtype: DType) -> Layout:
    """As in numpy, a result keeps the memory order that its operands share.

    Blocks and packed codes are slow to read across, so theirs wins. Other casts are row-major.
    """
    shape, device = extent(places)
    full = [p for p in places if isinstance(p, Layout) and p.shape == shape and not p.repeats]
    orders = {p.order for p in full if p.dtype.block_size > 1}
    orders = orders or {p.order for p in full if formula.nodes}
    if len(orders) != 1 or dtype.block_size > 1 or all(p.is_contiguous for p in full):
        return contiguous(dtype, shape, device)
    order = orders.pop()
    stored = contiguous(dtype, tuple(shape[axis] for axis in order), device)
    return stored.with_axes(stored.axes[order.index(axis)] for axis in range(len(shape)))


def _problem(work: Work, places: Places) -> plans.Problem:
    def describe(place: Layout | None, scalar: Scalar) -> str:
        if place is None:
            return str(scalar)
        strides = ",".join("n" if s is None else str(s) for s in access.form(place).strides)
        return f"{place.dtype.name}[{strides}]"

    formula, out = work.formula, work.output
    inputs = " ".join(map(describe, work.inputs, work.types.inputs))
    options = "".join(f" {name}={value}" for name, value in work.cast._asdict().items() if value)
    signature = f"{formula} {inputs} -> {describe(out, work.types.result)}{options}"
    nbytes = sum(place.nbytes for place in places if isinstance(place, Layout))
    flops = out.size * sum(isinstance(node, tuple) for node in formula.nodes)
    return plans.Problem(formula.name, signature, work.shape, out.device, flops, nbytes)


def launch_with_flag(
    plan: plans.Plan, buffers: tuple[Any, ...], device: str, first: np.ndarray, *after: Any
) -> int:
    """Launch with one more buffer, a number that starts as `first`, and return what it becomes."""
    if device in HOST:
        plans.launch(plan, buffers + (flag := first.copy(), *after))
        return flag.item()
    memory = backends.module(device, "memory")
    remote = memory.upload(device, first)
    plans.launch(plan, (*buffers, remote, *after))
    return memory.download(device, remote, 0, first.nbytes).view(first.dtype).item()
