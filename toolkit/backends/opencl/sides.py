"""Reshaped operands: how they are cut into slabs, and which copies a tensor keeps."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pyopencl as cl

from ...dtypes.scalar import FLOAT16
from ...errors import BadConfig
from ...sizes import ceil_div, cut
from .. import access
from ..product import Product, keep, shares_batches
from . import memory, runtime
from .matrices import Reading, is_decoded
from .reshape import Reshaper, as_words

# A left side, an unrolled window and a decoded weight are reshaped in slabs of about this size.
SLAB_BYTES = {"cpu": 4 << 20, "gpu": 64 << 20}
_MOST_GROWTH = 4  # a tensor keeps reshaped copies of up to so many times its own bytes


class Copy(NamedTuple):
    argument: Any
    data: Any  # an image does not keep its memory out of the pool
    nbytes: int


class Side:
    def __init__(self, product: Product, name: str, reading: Reading, tile_rows: int) -> None:
        """Slabs are cut between tiles of `tile_rows`."""
        assert reading.blocking is not None
        m, n, _, batches = product.sizes
        place, window = product.layouts[name], product.window if name == "a" else None
        self.name, self.reading, self.rows = name, reading, m if name == "a" else n
        first, sums = product.buffers.index(name), product.epilogue.sums
        self.buffers = slice(first, first + len(access.buffers(name, place.dtype)))
        self.key = place, reading.held, reading.blocking, reading.image, reading.raw, sums
        place = as_words(place, reading.held) if reading.raw else place
        depth = place.shape[-1] if reading.raw else product.sizes[2]
        shape = (*product.out.shape[:-2], self.rows, depth)
        self.reshaper = Reshaper(place, shape, reading.held, reading.blocking, sums, window)

        self.shared = window is not None or shares_batches(place)
        self.batches = 1 if self.shared else batches
        budget = SLAB_BYTES["cpu" if self.reshaper.on.is_cpu else "gpu"]
        tall = math.lcm(reading.blocking.rows * reading.blocking.together, tile_rows)
        line = max(self.reshaper.nbytes(range(1), range(min(tall, self.rows))), 1)
        lines, most = ceil_div(self.rows, tall), self._most_bytes()
        if line > most:
            raise BadConfig(
                f"a line of the reshaped operand would take {line:,} bytes, of at most {most:,} "
                "here; lower h0 or v0, or use strategy 'native'"
            )
        distinct = math.prod(axis.size for axis in place.axes[:-2] if axis.stride and not window)
        own = place.dtype.bits / 8 * depth * self.rows * distinct
        decoded = is_decoded(place.dtype, sums)
        whole = line * lines * self.batches
        self.kept = name == "b" and not decoded and whole <= min(_MOST_GROWTH * own + budget, most)
        lines_at_once = lines * self.batches if self.kept else max(min(budget, most) // line, 1)
        slabs = ceil_div(lines, lines_at_once)
        self.slabs = cut(self.rows, ceil_div(lines, slabs) * tall)
        self.batches_at_once = batches if self.shared else max(lines_at_once // lines, 1)

    def _most_bytes(self) -> int:
        info = self.reshaper.on.info
        if self.reading.image:
            pixel = 4 * self.reading.held.word.itemsize
            return min(info.max_mem_alloc_size, info.image_max_buffer_size * pixel)
        return info.max_mem_alloc_size

    def part(self, batches: range, rows: range) -> tuple[range, range]:
        """The batches and rows of the copy that serves these."""
        return range(self.batches) if self.kept or self.shared else batches, rows

    def copy(self, fill: runtime.Launch, nbytes: int, buffers: tuple[Any, ...]) -> Copy:
        """The copy that the tensor kept, or a new one."""
        packed = buffers[-1] if self.kept else None
        if packed and (kept := packed.get(self.key)):
            return kept
        device, own = self.reshaper.on.name, buffers[self.buffers]
        argument = data = memory.allocate(device, max(nbytes, 16))
        fill.run((*own, data))
        if self.reading.image:
            held, channel = self.reading.held, cl.channel_type
            pixels = max(nbytes // (4 * held.word.itemsize), 1)
            kind = channel.HALF_FLOAT if held is FLOAT16 else channel.FLOAT
            argument = memory.image(device, data, kind, pixels)
        copy = Copy(argument, data, nbytes)
        if packed is not None:
            keep(packed, self.key, copy, own[0].size, _MOST_GROWTH)
        return copy
