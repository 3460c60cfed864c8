"""The kernel that encodes blocks, on any device. A work-item has a block in each of its lanes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..dtypes import Block, Scalar
from ..dtypes.batch import Batch, Column, inverse, runs
from ..dtypes.fields import Bits
from ..dtypes.formats import half
from ..dtypes.rules import RULES
from ..dtypes.scalar import FLOAT32
from ..dtypes.search import search
from ..kernel import F32, I8, I32, I64, U8, U16, U32, Builder, Index, Value, transpose
from ..kernel.llvm import LLVMBuilder
from ..kernel.math import nearest
from ..layout import Layout
from ..sizes import ceil_div, floor_power_of_two
from . import access
from .access import Access, Form, Run, coordinates, sizes
from .items import Items, arguments

NO_FAULT = np.iinfo(I64).max
_SETS = 4  # of blocks in an item of `encode_bytes`, so that their divisions overlap


def encoding(format: Block, effort: int, inputs: Sequence[Layout], lanes: int) -> Items:
    """`inputs` are the values, and their importance if there is any."""
    (scalars, buffers), blocks = arguments(inputs), inputs[0].size // format.block_size
    closed = format.rule is not None and (effort == 0 or effort == 1 == len(inputs))
    scalars, buffers = scalars | sizes(inputs[0]) | {"blocks": blocks}, ["out", *buffers, "fault"]
    source, items = inputs[0], ceil_div(blocks, lanes)
    cost = format.block_size * (2 if closed else 4 + 20 * effort**2)
    across = lanes > 1 and is_transposed(source) and source.shape[0] >= lanes
    if across:
        items = ceil_div(source.shape[0], lanes) * (blocks // source.shape[0])
    elif closed and lanes > 1 and _has_plain_bytes(format):
        items, form = ceil_div(items, _SETS), access.form(source)
        return Items(encode_bytes, (format, form), items, cost * _SETS, buffers, scalars)
    args = format, None if closed else effort, across, *map(access.form, inputs)
    return Items(encode, args, items, cost, buffers, scalars)


def is_transposed(layout: Layout) -> bool:
    """Whether a matrix's columns lie in order, so that a vector is best loaded across its rows."""
    plain = isinstance(layout.dtype, Scalar) and not layout.dtype.is_packed
    return plain and len(layout.axes) == 2 and layout.axes[0].stride == 1


def encode(
    k: Builder,
    item: Value,
    lanes: int,
    format: Block,
    effort: int | None,
    across: bool,
    *forms: Form,
) -> None:
    """Without an effort, by the format's rule. Lanes take blocks along a row, or `across` rows."""
    batch, source, size = Batch(k, format, lanes), Access(k, "values", forms[0]), format.block_size
    first, step = item * lanes, k.to_index(1)

    def block(lane: Index) -> Value:
        return k.min(first + step * lane, k.parameter("blocks") - 1)  # spare lanes repeat the last

    if across:
        rows, step = k.parameter("size0"), k.parameter("size1") // size
        strips = (rows + (lanes - 1)) // lanes
        row, column = k.min(item % strips * lanes, rows - lanes), item // strips
        first = row * step + column
        for i in k.range(size):
            batch.values[i] = source.values(Run([row, column * size + i], 0, lanes)).cast(F32)
    else:
        _read(source, block, batch.values)
    batch.require(are_finite(batch.values))
    if len(forms) > 1:
        batch.weights = batch.column(format.block_size)
        _read(Access(k, "weights", forms[1]), block, batch.weights)
    if effort is None:
        RULES[str(format.rule)](batch)
    else:
        search(batch, effort)
    write(batch, block)


def _has_plain_bytes(format: Block) -> bool:
    layout = format.scale, format.code.field, format.rule, format.sums
    return layout == (half(0), Bits(2, 8), "magnitude", None)


def encode_bytes(k: Builder, item: Value, lanes: int, format: Block, form: Form) -> None:
    """The rule "magnitude", where codes are bytes in order: only the scales need transposing."""
    assert format.scale is not None
    source, size = Access(k, "values", form), format.block_size
    first = item * (lanes * _SETS)
    count = k.min(k.parameter("blocks") - first, lanes * _SETS)

    def values(block: Value, step: int) -> list[Value]:
        *outer, start = coordinates(k, (first + block) * size, len(form.strides))
        places = (Run([*outer, start + at], -1, step) for at in range(0, size, step))
        return [source.values(place).cast(F32) for place in places]

    # As integers, magnitudes keep their order, and NaN is the greatest.
    tops = Column.private(k, lanes * _SETS, lanes, I32)
    for i in k.range(count):
        tops[i] = functools.reduce(k.max, (x.view(I32) & 2**31 - 1 for x in values(i, lanes)))
    for i in k.range(count, tops.size):
        tops[i] = k.constant(0, I32)
    factors, scales = k.array(F32, tops.size), k.array(I32, tops.size)
    for i in k.range(0, count, lanes):
        top = _greatest_of_each([tops[i + lane] for lane in range(lanes)])
        scale = top.view(F32) / format.code.ladder[-1]
        factors[i], scales[i] = inverse(scale), format.scale.encode(scale)
        report(~(scale <= format.scale.ladder[-1]), (first + i).__add__)
    for i in k.range(count):
        out, factor = k.buffer("out", U8) + (first + i) * format.block_bytes, factors[i]
        if form.strides == (1,) and isinstance(form.dtype, Scalar):
            ahead = source.index([(first + i + tops.size) * size]) * form.dtype.bits // 8
            for line in range(0, form.dtype.row_size(size), 64):
                k.prefetch(source.data + (ahead + line))
        out.view(U16)[0] = scales[i].cast(U16)
        step = 32 if isinstance(k, LLVMBuilder) else 16
        for at, x in zip(range(2, size, step), values(i, step), strict=True):
            out.view(I8)[at] = k.saturate(nearest(x * factor, "away"), I8)


def _greatest_of_each(vectors: list[Value]) -> Value:
    """A lane for each vector. Every round halves their number, and the lanes left of each."""
    lanes = len(vectors)
    for step in (1 << i for i in range(lanes.bit_length() - 1)):
        own = [lanes + j if j & step else j for j in range(lanes)]
        other = [j ^ step for j in own]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.k.max(a.shuffle(own, b), a.shuffle(other, b)) for a, b in pairs]
    return vectors[0]


def are_finite(values: Column) -> Value:
    """By their bits: Mesa's compiler takes `x * 0` and `x - x` for 0."""
    k = values.data.k
    top = k.variable(k.constant(0, I32, values.lanes))
    for (run,) in runs(values):
        magnitudes = (abs(run[i]).view(I32) for i in range(run.size))
        top.value = k.max(top.value, functools.reduce(k.max, magnitudes))
    return top.value < 0x7F800000


def _transpose_squares(column: Column) -> None:
    lanes = column.lanes
    for number in column.data.k.range(column.size // lanes) if lanes > 1 else ():
        square = column.part(number, lanes)
        for i, vector in enumerate(transpose([square[i] for i in range(lanes)])):
            square[i] = vector


def _read(source: Access, block: Callable[[Index], Value], column: Column) -> None:
    k, lanes = source.k, column.lanes
    for lane in k.range(lanes):
        *outer, first = coordinates(k, block(lane) * column.size, len(source.form.strides))
        step = min(column.size & -column.size, 2 * lanes)
        for start in k.range(0, column.size, step):
            for at in (start + i for i in range(0, step, lanes)):
                column[at + lane] = source.values(Run([*outer, first + at], -1, lanes)).cast(F32)
    _transpose_squares(column)


def write(batch: Batch, block: Callable[[Index], Value]) -> None:
    """Store a fitted batch in the buffer "out", and report a block that failed."""
    k, format, lanes = batch.k, batch.format, batch.lanes
    top = abs(format.code.ladder).max()
    if math.prod(float(n.ladder[-1]) for n in (format.scale, format.code) if n) > FLOAT32.max:
        for group in k.range(batch.groups):
            scale, offset = batch.scales(group)
            reach = abs(scale) * top
            batch.require((reach if offset is None else reach + abs(offset)) <= FLOAT32.max)
    words = batch.words()
    words += words[:1] * (-len(words) % lanes)
    rows = batch.column(len(words), U32)
    for i, word in enumerate(words):
        rows[i] = word
    _transpose_squares(rows)
    unit = np.dtype(f"u{math.gcd(format.block_bytes, 4)}")
    for lane in k.range(lanes):
        out, done = k.buffer("out", U8) + block(lane) * format.block_bytes, 0
        while done < format.block_bytes:
            count = min(floor_power_of_two((format.block_bytes - done) // unit.itemsize), 16)
            count = min(count, 4 * lanes // unit.itemsize if lanes > 1 else 1)
            square, within = divmod(done, 4 * lanes)
            at = (rows.data + (square * lanes + lane) * lanes).view(U8) + within
            (out + done).view(unit).store(0, at.view(unit).load(0, count))
            done += count * unit.itemsize
    report(batch.failed.value, block)


def report(failed: Value, block: Callable[[Index], Value]) -> None:
    """Note the first failed lane's block in the buffer "fault"."""
    k, lanes = failed.k, failed.lanes
    with k.when(k.any(failed)):
        fault, lane = k.buffer("fault", I64), k.fold(k.min, k.where(failed, k.iota(lanes), lanes))
        fault[0] = k.min(fault[0], block(k.to_index(lane)).cast(I64))
