"""NVIDIA's tensor cores, through the inline PTX that its OpenCL compiler accepts."""

from __future__ import annotations

from collections.abc import Sequence

import pyopencl as cl

from ...dtypes import Affine, Block, DType, Scalar
from ...dtypes.scalar import BFLOAT16, FLOAT16
from ...kernel import F32, U32, Pointer, Value
from ...kernel.opencl import OpenCLBuilder
from ..access import storage
from ..product import Product
from .tile import Tile

WARP = 4, 8  # its members across and down the result
COLUMN_RUN = 8
SLICE_BYTES = 64  # of a row, for two instructions
_NAMES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8"}


def exist(info: cl.Device) -> bool:
    nvidia = "cl_nv_device_attribute_query" in info.extensions.split()
    return nvidia and info.compute_capability_major_nv >= 8


def _fits(dtype: DType, held: Scalar) -> bool:
    return dtype is held or (isinstance(dtype, Scalar) and dtype.bits <= 8)


def factors(product: Product) -> tuple[Scalar, Scalar] | None:
    """The types to multiply in, if there are any that keep the product's precision."""
    a, b = dtypes = product.a.dtype, product.b.dtype
    sums = product.epilogue.sums
    if sums == F32:
        exact = [held for held in (FLOAT16, BFLOAT16) if _fits(a, held) and _fits(b, held)]
        held = exact[0] if exact else BFLOAT16 if product.precision == "fast" else None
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


def add(tile: Tile, a: Pointer, b: Pointer, pitches: tuple[int, int], lane: Value) -> None:
    """Add a step's products, from the shelves' first rows for this warp.

    A sum does not care for the order of its terms, so each member takes 16 adjacent bytes of a
    row. The right side's rows are dealt so that each member ends up with adjacent columns.
    """
    design, deep = tile.design, SLICE_BYTES // a.type.itemsize
    types = ".".join(_NAMES[side.held.name] for side in (design.a, design.b))
    line, quarter = lane // 4, lane % 4 * (deep // 4)
    a, b = a + line * deep + quarter, b + (line // 2 * COLUMN_RUN + line % 2) * deep + quarter
    sums = {place: [pair.value[0], pair.value[1]] for place, pair in tile.sums.items()}
    for slice in range(design.k0 // deep):
        rows = [
            a.load(slice * pitches[0] + 8 * i * deep, deep // 4).view(U32) for i in range(design.m0)
        ]
        for j in range(0, design.n0, 2):
            row = j // COLUMN_RUN * COLUMN_RUN * WARP[0] + j % COLUMN_RUN
            column = b.load(slice * pitches[1] + row * deep, deep // 4).view(U32)
            for word in (0, 2):
                for i in range(0, design.m0, 2):
                    left = [rows[i + below][word + on] for on in (0, 1) for below in (0, 1)]
                    right = column[word], column[word + 1]
                    multiply(tile.k, types, sums[i, j] + sums[i + 1, j], left, right)
    for place, pair in tile.sums.items():
        pair.value = tile.k.join(sums[place])
