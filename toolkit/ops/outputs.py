"""Moves finished codes to where they belong: packs narrow ones, and fills existing tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import backends, plans
from ..backends import HOST
from ..backends.access import storage
from ..backends.formula import IDENTITY, Formula
from ..backends.reference import storage as host
from ..dtypes import Block
from ..dtypes.scalar import SCALARS
from ..errors import BadValue
from ..kernel import U8
from ..layout import Layout, contiguous, strided
from ..sizes import ceil_div
from ..tensor import Tensor
from .calls import prepare
from .storage import codes, retyped
from .trace import trace

_BYTE = SCALARS["uint8"]


def _run(formula: Formula, source: Layout, data: Any, place: Layout, target: Any) -> None:
    plans.launch(prepare(formula, (source,), place).plan, (data, target))


@functools.cache
def _packer(bits: int, byte: int) -> Formula:
    """From a word that holds a code in each byte, to one byte of the packed codes."""

    def pack(word: Any) -> Any:
        first, second = ((word >> 8 * i) & 2**bits - 1 for i in (byte, byte + 1))
        return (first | second << bits) >> (8 - bits) * byte

    return trace(pack, 1)


def packed(unpacked: Any, place: Layout) -> Any:
    """The storage for a contiguous layout's codes, given a byte for each."""
    scalar, device = storage(place.dtype), place.device
    words, spare = ceil_div(place.size, scalar.block_size), -place.size % scalar.block_size
    data = backends.module(device, "memory").allocate(device, words * scalar.block_bytes)
    if spare:
        padding = strided(_BYTE, (spare,), (1,), place.size, device)
        plans.launch(prepare(IDENTITY, (bool,), padding).plan, (np.zeros((), U8), unpacked))
    source = contiguous(SCALARS[f"uint{8 * scalar.block_size}"], (words,), device)
    for byte in range(scalar.block_bytes):
        target = strided(_BYTE, (words,), (scalar.block_bytes,), byte, device)
        _run(_packer(scalar.bits, byte), source, unpacked, target, data)
    return data


def check_writable(out: Tensor) -> None:
    if out.layout.device in HOST and not out.buffers[0].flags.writeable:
        raise BadValue("`out` lies in read-only memory; pass a copy, such as tk.asarray(out)")
    if out.layout.repeats:
        raise BadValue("`out` is a broadcast view, whose elements share memory; pass a copy")


def disturbs(out: Tensor, operands: Sequence[Any]) -> bool:
    """Whether writing an element of `out` could change another element of an operand."""
    ours = out.buffers[0]
    for operand in operands:
        if type(operand) is not Tensor:
            continue
        theirs, borrowed = operand.buffers[0], out.packed is None or operand.packed is None
        if ours is theirs:
            if operand.layout is not out.layout:
                return True
        elif borrowed and out.layout.device in HOST and np.may_share_memory(ours, theirs):
            return True
    return False


def copy_codes(source: Tensor, out: Tensor) -> None:
    """Store a new, contiguous tensor in one of the same dtype and shape."""
    data, here, there = source.buffers[0], source.layout, out.layout
    if out.size == 0:
        return
    if isinstance(out.dtype, Block):
        if there.axes[-1].stride != 1:
            raise BadValue(
                f"the blocks of `out` ({out.dtype}) must run along its last axis; transpose it"
            )
        here, there = here.in_bytes, there.in_bytes
    elif out.dtype.block_size > 1:
        data, there = _merged(source, out)
        here = contiguous(_BYTE, there.shape, out.device)
    else:
        here, there = (retyped(each, storage(out.dtype)) for each in (here, there))
    _run(IDENTITY, here, data, there, out.buffers[0])


def _merged(source: Tensor, out: Tensor) -> tuple[Any, Layout]:
    """New bytes for packed codes, and where they go. A view's neighbours may share its bytes."""
    scalar, place, device = storage(out.dtype), out.layout, out.device
    aligned = place.offset % scalar.block_size == place.size % scalar.block_size == 0
    if aligned and place.is_contiguous:
        start = scalar.row_size(place.offset)
        return source.buffers[0], strided(_BYTE, (place.nbytes,), (1,), start, device)
    memory = backends.module(device, "memory")
    start, stop, offset = place.reach
    old = host.unpack(scalar, memory.download(device, out.buffers[0], start, stop))
    host.view(replace(place, offset=offset), old, scalar.code)[...] = codes(source)
    merged = host.pack(scalar, old)[: stop - start]
    return memory.upload(device, merged), strided(_BYTE, merged.shape, (1,), start, device)
