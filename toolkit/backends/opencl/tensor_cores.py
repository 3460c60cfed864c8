"""NVIDIA's tensor cores, through the inline PTX that its OpenCL compiler accepts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ...dtypes import Affine, Block, DType, Scalar
from ...dtypes.scalar import BFLOAT16, FLOAT16
from ...kernel import F32, I32, U16, U32, Pointer, Value
from ...kernel.opencl import OpenCLBuilder
from ..access import storage
from ..product import Product
from .tile import Tile

WARP = 4, 8  # its members across and down the result
COLUMN_RUN = 8
SLICE_BYTES = 64  # of a row, for two instructions
Place: TypeAlias = Callable[[Value, Value], Callable[[int, int], Pointer]]


class _Pair(Scalar):
    """A float as two bfloat16 that add up to it, the larger in the low half of a word."""

    def encode(self, value: Value) -> Value:
        # Infinity goes to the lesser half, which never meets the other side's lesser half.
        k, infinite = value.k, abs(value).eq(float("inf"))
        larger = k.where(infinite, k.clip(value, -1, 1), k.clip(value, BFLOAT16.min, BFLOAT16.max))
        code = BFLOAT16.encode(larger)
        return code.cast(U32) | BFLOAT16.encode(value - BFLOAT16.decode(code)).cast(U32) << 16


PAIR = _Pair("bfloat16 pair", 32, U32)
PAIR.compute = F32
_NAMES = {"float16": "f16", "bfloat16": "bf16", PAIR.name: "bf16", "int8": "s8", "uint8": "u8"}


def _fits(dtype: DType, held: Scalar) -> bool:
    return dtype is held or (isinstance(dtype, Scalar) and dtype.bits <= 8)


def factors(product: Product) -> tuple[Scalar, Scalar] | None:
    """The types to multiply in, if there are any that keep the product's precision."""
    a, b = dtypes = product.a.dtype, product.b.dtype
    sums = product.epilogue.sums
    if sums == F32:
        exact = [held for held in (FLOAT16, BFLOAT16) if _fits(a, held) and _fits(b, held)]
        held = exact[0] if exact else {"fast": BFLOAT16, "high": PAIR}.get(product.precision)
        return None if held is None else (held, held)
    if sums.itemsize > 4 or any(isinstance(x, Block) or storage(x).bits > 8 for x in dtypes):
        return None
    centred = not any(isinstance(x, Affine) and not x.symmetric for x in dtypes)
    if centred and storage(a).name in _NAMES and storage(b).name in _NAMES:
        return storage(a), storage(b)
    return FLOAT16, FLOAT16


def multiply(
    k: OpenCLBuilder, types: str, sums: Sequence[Value], a: Sequence[Value], b: Sequence[Value]
) -> None:
    """A warp adds 16 x 8 products of 32 bytes each to its members' four `sums`, in place."""
    floats = sums[0].type == F32
    shape, total, register = ("k16", "f32", "f") if floats else ("k32", "s32", "r")
    instruction = f"mma.sync.aligned.m16n8{shape}.row.col.{total}.{types}.{total}"
    outputs = ", ".join(f'"+{register}"({value.ref})' for value in sums)
    inputs = ", ".join(f'"r"({value.ref})' for value in (*a, *b))
    registers = "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}"
    k.statement(f'__asm__ volatile("{instruction} {registers};" : {outputs} : {inputs});')


def _local(pointer: Pointer) -> str:
    return f'"r"((uint)(size_t){pointer.ref})'


def copy(target: Pointer, source: Pointer, count: Value | None, lanes: int) -> None:
    """Start to copy a vector from global to local memory; words past `count` become zero."""
    k, size = target.k, target.type.itemsize
    assert isinstance(k, OpenCLBuilder)
    nbytes = k.constant(lanes * size, I32) if count is None else (count * size).cast(I32)
    instruction = f"cp.async.{'cg' if lanes * size == 16 else 'ca'}.shared.global"
    operands = f'{_local(target)}, "l"((ulong){source.ref}), "r"({nbytes.ref})'
    text = f"{instruction} [%0], [%1], {lanes * size}{'' if count is None else ', %2'};"
    k.statement(f'__asm__ volatile("{text}" :: {operands} : "memory");')


def close_copies(k: OpenCLBuilder) -> None:
    """The copies started since the last call become a batch."""
    k.statement('__asm__ volatile("cp.async.commit_group;" ::: "memory");')


def await_copies(k: OpenCLBuilder, but: int) -> None:
    """Wait for all batches but the last few."""
    k.statement(f'__asm__ volatile("cp.async.wait_group {but};" ::: "memory");')


def load(row: Pointer) -> list[Value]:
    """A warp reads four squares of 8 rows by 16 bytes; each member names a row, and gets 4 words.

    From each square, member `i` gets word `i % 4` of row `i // 4`.
    """
    k = row.k
    assert isinstance(k, OpenCLBuilder)
    words = [k.emit("0", U32) for _ in range(4)]
    outputs = ", ".join(f'"=r"({word.ref})' for word in words)
    text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
    k.statement(f'__asm__ volatile("{text}" : {outputs} : {_local(row)} : "memory");')
    return words


def _halves(words: Sequence[Value]) -> list[Value]:
    """Four pairs as two words of the larger halves, then two of the lesser."""
    halves = words[0].k.join(words).view(U16).shuffle([0, 2, 4, 6, 1, 3, 5, 7]).view(U32)
    return [halves[i] for i in range(4)]


def add(tile: Tile, a: Place, b: Place, lane: Value) -> None:
    """Add a step's products. `a` and `b` find a term of this warp's rows in local memory.

    The right side's rows are dealt so that each member ends up with adjacent columns.
    """
    design, quarter = tile.design, 16 // tile.design.a.held.word.itemsize
    types = ".".join(_NAMES[side.held.name] for side in (design.a, design.b))
    paired = design.a.held is PAIR
    meetings = [(2, 0), (0, 2), (0, 0)] if paired else [(0, 0), (2, 2)]  # of each side's words
    a_rows = [a(lane % 16, (lane // 16 + on) * quarter) for on in (0, 2)]
    b_row = b(lane % 8 // 2 * COLUMN_RUN + lane % 2, lane // 8 * quarter)
    sums = {place: [pair.value[0], pair.value[1]] for place, pair in tile.sums.items()}
    for depth in range(0, design.k0, 4 * quarter):
        rows = []
        for i in range(0, design.m0, 2):
            words = [word for row in a_rows for word in load(row(8 * i, depth))]
            rows += [_halves(each) if paired else each for each in (words[::2], words[1::2])]
        for j in range(0, design.n0, 2):
            column = load(b_row(j // COLUMN_RUN * COLUMN_RUN * WARP[0] + j % COLUMN_RUN, depth))
            column = _halves(column) if paired else column
            for ours, theirs in meetings:
                for i in range(0, design.m0, 2):
                    left = [rows[i + below][ours + on] for on in (0, 1) for below in (0, 1)]
                    right = column[theirs : theirs + 2]
                    multiply(tile.k, types, sums[i, j] + sums[i + 1, j], left, right)
    for place, pair in tile.sums.items():
        pair.value = tile.k.join(sums[place])
