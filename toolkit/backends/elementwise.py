"""The step that every elementwise kernel repeats: decode each input, operate, encode the output."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..dtypes import Affine, Block
from ..kernel import I32, Builder, Type, Value
from ..layout import Layout, Shape, coalesce
from . import access
from .access import Access, Form, Run, storage
from .conversion import Cast, to_affine, to_scalar
from .formula import Formula, Types


class Step(NamedTuple):
    """What a kernel is compiled for. An input without a form is a number, given at each launch."""

    formula: Formula
    types: Types
    cast: Cast
    inputs: tuple[Form | None, ...]
    output: Form
    copies: bool
    checked: bool

    @property
    def rank(self) -> int:
        return len(self.output.strides)

    @property
    def blocks(self) -> list[Block]:
        """The formats whose blocks run along the last axis."""
        forms = [form for form in self.inputs if form and form.strides[-1] == 1]
        return [form.dtype for form in forms if isinstance(form.dtype, Block)]

    @property
    def crosses(self) -> bool:
        """Whether some tensor runs down the columns."""
        return any(form.strides[-2:] == (1, None) for form in (*self.inputs, self.output) if form)

    def widths(self, most: int) -> list[int]:
        """The vector widths that work: a vector must not span two groups of a block."""
        limit = math.gcd(most, *(math.gcd(block.group, 16) for block in self.blocks))
        return [1 << i for i in range(limit.bit_length())]

    @property
    def widest(self) -> int:
        """The bytes of the widest type that is computed in."""
        scalars = [*self.types.inputs, *(s for each in self.types.operands for s in each)]
        return max(dtype.compute.itemsize for dtype in (*scalars, self.output.dtype))


class Work(NamedTuple):
    """A formula over layouts of one shape. Codes narrower than a byte are written a byte each.

    A launch takes each input's buffers or its number, then the output's buffers, and if it is
    `checked`, an int32 that it sets to 1 on meeting a value that the output cannot hold.
    """

    formula: Formula
    types: Types
    cast: Cast
    inputs: tuple[Layout | None, ...]
    output: Layout

    @property
    def shape(self) -> Shape:
        return self.output.shape

    @property
    def copies(self) -> bool:
        """Whether codes pass through unchanged, a NaN's payload included."""
        source, dtype = self.inputs[0], self.output.dtype
        plain = not (self.formula.nodes or self.cast.saturate or isinstance(dtype, Affine))
        return plain and source is not None and source.dtype is dtype

    @property
    def checked(self) -> bool:
        return not self.copies and self.cast.can_fail(self.types.result, self.output.dtype)

    @property
    def places(self) -> dict[str, Layout]:
        named = {f"x{i}": place for i, place in enumerate(self.inputs) if place}
        return named | {"out": self.output}

    def step(self) -> Step:
        forms = tuple(access.form(place) if place else None for place in self.inputs)
        output = access.form(self.output)
        return Step(self.formula, self.types, self.cast, forms, output, self.copies, self.checked)

    def buffers(self) -> list[str]:
        names = []
        for i, place in enumerate(self.inputs):
            names += access.buffers(f"x{i}", place.dtype) if place else [f"x{i}"]
        return [*names, *access.buffers("out", self.output.dtype), "failed"]

    def scalars(self) -> dict[str, int]:
        values = access.sizes(self.output)
        for name, place in self.places.items():
            values |= access.scalars(name, place)
        return values

    def arranged(self) -> Work:
        """The same work on as few axes as possible; the last runs along blocks, or the output."""
        places = list(self.places.values())
        leader = next((p for p in places if isinstance(p.dtype, Block)), self.output)

        def distance(axis: int) -> tuple[bool, bool, int]:
            """An axis that some operand runs along comes next, so that tiles can serve both."""
            sparse = all(place.axes[axis].stride != 1 or place.repeats for place in places)
            return leader.axes[axis].stride != 1, sparse, abs(self.output.axes[axis].stride)

        order = sorted(range(len(self.shape)), key=distance, reverse=True)
        places = coalesce([place.with_axes(place.axes[i] for i in order) for place in places])
        walked = iter(place if place.axes else place.broadcast((1,)) for place in places)
        inputs = tuple(place and next(walked) for place in self.inputs)
        return self._replace(inputs=inputs, output=next(walked))


def _decode(tensor: Access, runs: Sequence[Run], adjacent: bool) -> Iterable[Value]:
    dtype, lanes = tensor.dtype, runs[0].lanes
    if not (adjacent and isinstance(dtype, Block) and tensor.form.strides[-1] == 1):
        return [tensor.values(run) for run in runs]
    # Places within the blocks are constants here, so shifts fold and scales are read once.
    first = tensor.data + tensor.index(runs[0].at) // dtype.block_size * dtype.block_bytes
    return (dtype.load(first, i * lanes, lanes) for i in range(len(runs)))  # each when it is due


def write_step(
    k: Builder,
    step: Step,
    runs: Sequence[Run],
    number: Callable[[str, Type], Value],
    special: Mapping[str, Access] | None = None,
    adjacent: bool = False,
) -> None:
    """Compute some runs. If they are `adjacent`, they follow each other over whole blocks.

    `special` holds the tensors that a device has its own way to read or write.
    """

    def tensor(name: str, form: Form) -> Access:
        return (special or {}).get(name) or Access(k, name, form)

    out = tensor("out", step.output)
    columns: list[Iterable[Any]] = []
    for i, (form, scalar) in enumerate(zip(step.inputs, step.types.inputs, strict=True)):
        if form is None:
            word = scalar.word if scalar.kind == "b" else scalar.compute
            columns.append([number(f"x{i}", word).cast(scalar.compute)] * len(runs))
        elif i in step.formula.tables:
            columns.append([k.buffer(f"x{i}", scalar.compute)] * len(runs))
        elif step.copies:
            columns.append([tensor("x0", form).words(run) for run in runs])
        else:
            columns.append(_decode(tensor(f"x{i}", form), runs, adjacent))
    failures = []
    for run, *values in zip(runs, *columns, strict=True):
        value = step.formula.apply(*values, types=step.types).spread(run.lanes)
        if step.copies:
            words, failed = value, value
        elif isinstance(out.dtype, Affine):
            words, failed = to_affine(value, out.dtype, *out.scales(run), step.cast)
        else:
            words, failed = to_scalar(value, storage(out.dtype), step.cast)
        out.write_words(run, words)
        failures.append(failed)
    if step.checked:
        with k.when(k.any(functools.reduce(operator.or_, failures))):
            k.buffer("failed", I32)[0] = 1
