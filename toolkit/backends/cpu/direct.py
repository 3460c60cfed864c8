"""Products of a few rows by a matrix that is read where it lies: packing it would cost more."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product as pairs

from ... import plans
from ...dtypes import Block
from ...kernel import F32, Index, Value, Variable
from ...kernel.isa import Isa
from ...kernel.llvm import LLVMBuilder
from ...sizes import ceil_div, round_up
from ..access import Run, unravel
from ..operands import Operands
from ..product import Product, Shapeless
from . import runtime, schemes, workspace
from .code_panels import Integers
from .direct_codes import CodeDots
from .workspace import area

PARAMETERS = {"nc", "threads"}
_MOST_ROWS = 4
_CHUNK = 8192  # summing by chunks keeps errors small
_ROWS_AT_ONCE = 8
_VALUES_PER_THREAD = 50_000


def applies(product: Product, isa: Isa) -> bool:
    b = product.shapeless.b
    readable = b.strides[-1] == 1 or (b.strides[-2] == 1 and b.dtype.block_size == 1)
    most = _MOST_ROWS * (2 if _bytewise(product, isa) else 1)
    few = product.sizes[0] <= most and not product.window
    return few and readable and (product.epilogue.sums.kind == "f" or product.sizes[1] < 4)


def is_fastest(product: Product, isa: Isa) -> bool:
    return not product.keeps or product.sizes[1] < 4


def _dots(
    k: LLVMBuilder, operands: Operands, batch: Sequence[Value], n: Value, rows: int, columns: int
) -> None:
    """Lanes run along K."""
    type, K, tile = operands.epilogue.sums, operands.K, list(pairs(range(rows), range(columns)))
    lanes = 4 * k.isa.lanes // type.itemsize * (4 if len(tile) == 1 else 2 if len(tile) < 5 else 1)
    totals = {at: k.variable(k.constant(0, type)) for at in tile}

    def add(sums: dict[tuple[int, int], Variable], at: Value, count: Index | None) -> None:
        a = [
            operands.terms(operands.a, Run([*batch, i, at], -1, lanes, count)) for i in range(rows)
        ]
        for j in range(columns):
            run = Run([*batch, k.min(n + j, operands.N - 1), at], -1, lanes, count)
            b = run.zero_missing(operands.terms(operands.b, run))
            for i in range(rows):
                sums[i, j].value = k.mad(a[i], b, sums[i, j].value)

    for start in k.range(0, K, _CHUNK):
        sums = {at: k.variable(k.constant(0, type, lanes)) for at in tile}
        stop = k.min(start + _CHUNK, K)
        for at in k.range(start, stop // lanes * lanes, lanes):
            add(sums, at, None)
        with k.when((stop % lanes).ne(0)):
            add(sums, stop // lanes * lanes, stop % lanes)
        for each in tile:
            totals[each].value += k.fold(Value.__add__, sums[each].value)
    for i in range(rows):
        results = k.join([totals[i, j].value for j in range(columns)])
        operands.finish(Run([*batch, i, n], -1, columns, operands.N - n), results)


def _scaled_rows(
    k: LLVMBuilder, operands: Operands, batch: Sequence[Value], first: Value, stop: Value, rows: int
) -> None:
    """Lanes run along N, and the sums stay in cache."""
    type, K = operands.epilogue.sums, operands.K
    lanes = 4 * k.isa.lanes // type.itemsize
    sums, edge = [area(k, "sums", i).view(type) for i in range(rows)], stop // lanes * lanes

    def add(at: Value, depth: int) -> None:
        a = [
            [operands.terms(operands.a, Run([*batch, i, at + j])) for j in range(depth)]
            for i in range(rows)
        ]
        for bounds, count in (((first, edge), None), ((edge, stop), stop - edge)):
            for n in k.range(*bounds, lanes):
                runs = [Run([*batch, n, at + j], -2, lanes, count) for j in range(depth)]
                b = [operands.terms(operands.b, run) for run in runs]
                for line, factors in zip(sums, a, strict=True):
                    part = factors[0] * b[0]
                    for factor, vector in zip(factors[1:], b[1:], strict=True):
                        part = k.mad(factor, vector, part)
                    line.store(n - first, line.load(n - first, lanes) + part)

    for n in k.range(0, stop - first, lanes):
        for line in sums:
            line.store(n, k.constant(0, type, lanes))
    for at in k.range(0, K // _ROWS_AT_ONCE * _ROWS_AT_ONCE, _ROWS_AT_ONCE):
        add(at, _ROWS_AT_ONCE)
    for at in k.range(K // _ROWS_AT_ONCE * _ROWS_AT_ONCE, K):
        add(at, 1)
    for i in k.range(rows):
        for n in k.range(first, stop, lanes):
            results = area(k, "sums", i).view(type).load(n - first, lanes)
            operands.finish(Run([*batch, i, n], -1, lanes, stop - n), results)


def _task(k: LLVMBuilder, product: Shapeless) -> tuple[Operands, list[Value], Value, Value]:
    """The operands, the batch, and a range of columns."""
    operands, nc = Operands(k, product), k.parameter("nc")
    number, block = unravel(k.task, [k.parameter("column_blocks")])
    return operands, operands.batch(number), block * nc, k.min((block + 1) * nc, operands.N)


def _in_floats(k: LLVMBuilder, product: Shapeless, rows: int, columns: int) -> None:
    operands, batch, first, stop = _task(k, product)
    if product.b.strides[-1] != 1:
        return _scaled_rows(k, operands, batch, first, stop, rows)
    for n in k.range(first, stop, columns):
        _dots(k, operands, batch, n, rows, columns)


def _in_bytes(k: LLVMBuilder, product: Shapeless, rows: int, integers: Integers, span: int) -> None:
    operands, batch, first, stop = _task(k, product)
    codes = CodeDots(k, operands, integers, span, rows)
    with k.when(~workspace.has_rows(k)):
        codes.round_rows(batch)
    for n in k.range(first, stop):
        sums = k.array(F32, rows)
        for i, total in enumerate(codes.dots([*batch, n])):
            sums[i] = total
        for row in k.range(rows):
            operands.finish(Run([*batch, row, n]), sums[row])


def _bytewise(product: Product, isa: Isa) -> tuple[Integers, int] | None:
    """If the weight may be multiplied as bytes: its levels, and how many to take at once."""
    b, weights = product.shapeless.b, schemes.codes(product, isa)
    span = math.gcd(product.sizes[2], max(b.dtype.block_size, 128))
    whole = isinstance(b.dtype, Block) and b.aligned and span % b.dtype.block_size == 0
    if whole and weights and weights.integers and product.precision == "fast" and span <= 256:
        return (weights.integers, span) if span.bit_count() == 1 else None
    return None


class Plan(workspace.Plan):
    def __init__(self, product: Product, chosen: plans.Config) -> None:
        m, n, k, batches = product.sizes
        allowed = {"family": ["direct"], "nc": range(1, 4097), "threads": runtime.ANY_THREADS}
        plans.check(chosen, allowed)
        threads = min(runtime.threads(), n * k * batches // _VALUES_PER_THREAD + 1)
        threads, along = chosen.get("threads", threads), product.shapeless.b.strides[-1] == 1
        nc = chosen.get("nc", 64 if along else min(ceil_div(n, threads), 4096 // m))
        self.config = {"family": "direct", "nc": nc, "threads": threads}
        self.space = {"nc": [64, 256, 1024, 4096], "threads": runtime.thread_counts()}
        nc = round_up(nc, 16)
        if bytewise := _bytewise(product, runtime.isa()):
            sizes = {"codes": k, "scales": k // 4, "totals": k // 4}
            code = runtime.kernel(_in_bytes, product.shapeless, m, *bytewise)
        else:
            sizes, columns = {"sums": 8 * nc}, 1 if n == 1 else 4 if m < 3 else 2
            code = runtime.kernel(_in_floats, product.shapeless, m, columns)
        areas = {name: (m, workspace.odd_lines(size)) for name, size in sizes.items()}
        scalars = product.scalars | workspace.scalars(areas)
        scalars |= {"nc": nc, "column_blocks": ceil_div(n, nc)}
        self.bind(code, product.buffers, scalars, batches * scalars["column_blocks"])
