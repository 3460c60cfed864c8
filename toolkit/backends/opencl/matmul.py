"""Products and convolutions: a config becomes launches that reshape operands and multiply them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import pyopencl as cl

from ... import plans
from ...dtypes import Scalar
from ...dtypes.scalar import FLOAT16
from ...errors import BadConfig
from .. import access
from ..product import Product
from . import depthwise, direct, memory, runtime, staged, strategies
from .design import check_group, design
from .matrices import Reading
from .reshape import Reshaper
from .tile import Design

# A left side, an unrolled window and a decoded weight are reshaped in slabs of about this size.
_SLAB_BYTES = {"cpu": 4 << 20, "gpu": 64 << 20}
_MOST_GROWTH = 4  # a tensor keeps reshaped copies of up to so many times its own bytes


def _cut(size: int, step: int) -> list[range]:
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


class _Side:
    """A reshaped operand: how it is cut into slabs, and whether its copy can be kept."""

    def __init__(self, product: Product, name: str, reading: Reading) -> None:
        assert reading.blocking is not None
        m, n, k, batches = product.sizes
        place, window = product.layouts[name], product.window if name == "a" else None
        self.name, self.reading, self.rows = name, reading, m if name == "a" else n
        shape, sums = (*product.out.shape[:-2], self.rows, k), product.epilogue.sums
        self.reshaper = Reshaper(place, shape, reading.held, reading.blocking, sums, window)
        self.key = place, reading.held, reading.blocking, reading.image, sums
        first = product.buffers.index(name)
        self.buffers = slice(first, first + len(access.buffers(name, place.dtype)))

        outer = () if window else place.axes[:-2]
        self.shared = all(axis.stride == axis.scale_stride == 0 for axis in outer)
        self.batches = 1 if self.shared else batches
        budget = _SLAB_BYTES["cpu" if self.reshaper.on.is_cpu else "gpu"]
        tall = reading.blocking.rows * reading.blocking.together
        line = max(self.reshaper.nbytes(range(1), range(tall)), 1)
        lines, most = -(-self.rows // tall), self._most_bytes()
        if line > most:
            raise BadConfig(
                f"a line of the reshaped operand would take {line:,} bytes, of at most {most:,} "
                "here; lower h0 or v0, or use strategy 'native'"
            )
        own = place.dtype.bits / 8 * k * self.rows * self._distinct(outer)
        decoded = sums.kind == "f" and not isinstance(place.dtype, Scalar)
        whole = line * lines * self.batches
        self.kept = name == "b" and not decoded and whole <= min(_MOST_GROWTH * own + budget, most)
        lines_at_once = lines * self.batches if self.kept else max(min(budget, most) // line, 1)
        slabs = -(-lines // lines_at_once)
        self.slabs = _cut(self.rows, -(-lines // slabs) * tall)
        self.batches_at_once = batches if self.shared else max(lines_at_once // lines, 1)

    @staticmethod
    def _distinct(axes: Any) -> int:
        count = 1
        for axis in axes:
            count *= axis.size if axis.stride else 1
        return count

    def _most_bytes(self) -> int:
        info = self.reshaper.on.info
        if self.reading.image:
            pixel = 4 * self.reading.held.word.itemsize
            return min(info.max_mem_alloc_size, info.image_max_buffer_size * pixel)
        return info.max_mem_alloc_size

    def copy(self, batches: range, rows: range) -> tuple[range, range]:
        """The batches and rows of the copy that serves these."""
        return range(self.batches) if self.kept or self.shared else batches, rows

    def fill(self, launch: runtime.Launch, nbytes: int, buffers: tuple[Any, ...]) -> _Copy:
        on = self.reshaper.on
        data = memory.allocate(on.name, max(nbytes, 16))
        launch.run((*buffers[self.buffers], data))
        if not self.reading.image:
            return _Copy(data, data, nbytes)
        word = self.reading.held.word.itemsize
        kind = cl.channel_type.HALF_FLOAT if self.reading.held is FLOAT16 else cl.channel_type.FLOAT
        return _Copy(memory.image(on.name, data, kind, max(nbytes // (4 * word), 1)), data, nbytes)


class _Copy(NamedTuple):
    argument: Any
    data: Any  # an image does not keep its memory out of the pool
    nbytes: int


class _Fill(NamedTuple):
    side: _Side
    launch: runtime.Launch
    nbytes: int


def _keep(packed: dict[Any, Any], key: Any, copy: _Copy, own: int) -> None:
    """The oldest copies make room."""
    room = _MOST_GROWTH * own - copy.nbytes
    for old, other in reversed(list(packed.items())):
        room -= other.nbytes
        if room < 0:
            packed.pop(old, None)
    packed[key] = copy


class _Plan(plans.Plan):
    def __init__(self, product: Product, on: runtime.Device, config: plans.Config) -> None:
        self.config, self.space = config, strategies.space(product, on, config)
        made, (m, n, _, batches) = design(product, on, config), product.sizes
        readings = {"a": made.a, "b": made.b}
        sides = {
            s: _Side(product, s, reading) for s, reading in readings.items() if reading.blocking
        }
        at_once = min((side.batches_at_once for side in sides.values()), default=batches)
        copies = [s.reshaper.nbytes(*s.copy(range(at_once), s.slabs[0])) for s in sides.values()]
        index = runtime.index_type(product.layouts.values(), *copies, *_reaches(product))
        write, *args = _KERNELS.get(config["strategy"], (direct.gemm,))
        self.code = runtime.kernel(on, index, write, made, *args)
        group = config["lws_x"], config["lws_y"]
        check_group(on, group, self.code.largest_group)

        self.steps: list[tuple[list[_Fill], runtime.Launch]] = []
        names = [*product.buffers, "packed", "a_reshaped", "b_reshaped"]
        slabs = [
            sides[s].slabs if s in sides else [range(size)] for s, size in (("b", n), ("a", m))
        ]
        held: dict[str, tuple[range, range]] = {}
        for some, columns, rows in itertools.product(_cut(batches, at_once), *slabs):
            scalars = product.scalars | {"M": rows.stop, "N": columns.stop}
            scalars |= {"first_m": rows.start, "first_n": columns.start, "first_batch": some.start}
            fills = []
            for name, side in sides.items():
                part = side.copy(some, rows if name == "a" else columns)
                scalars |= side.reshaper.scalars(name, *part)
                if held.get(name) != part:
                    held[name], reshaper = part, side.reshaper
                    fills.append(_Fill(side, reshaper.launch(*part, index), reshaper.nbytes(*part)))
            grid = (*_grid(made, config, len(rows), len(columns)), len(some))
            self.steps.append((fills, runtime.Launch(self.code, names, scalars, grid, (*group, 1))))

    def run(self, buffers: tuple[Any, ...]) -> None:
        copies: dict[str, _Copy] = {}
        arguments: dict[str, Any] = {"a": None, "b": None}
        for fills, launch in self.steps:
            for side, fill, nbytes in fills:
                packed = buffers[-1] if side.kept else None
                copies.pop(side.name, None)  # the next slab can have its memory
                copy = packed.get(side.key) if packed else None
                if copy is None:
                    arguments[side.name] = None
                    copy = side.fill(fill, nbytes, buffers)
                    if packed is not None:
                        _keep(packed, side.key, copy, buffers[side.buffers.start].size)
                copies[side.name], arguments[side.name] = copy, copy.argument
            launch.run((*buffers, *arguments.values()))

    def source(self) -> str:
        return self.code.source


_KERNELS: dict[str, tuple[Callable[..., None], *tuple[Any, ...]]] = {
    "vector": (direct.gemv,),
    "local": (staged.gemm_local, False),
    "tensor": (staged.gemm_local, True),
}


def _reaches(product: Product) -> list[int]:
    """The largest coordinates that a kernel computes."""
    if (window := product.window) is None:
        return list(product.sizes)
    axes = zip(*window[:5], strict=True)
    return [*product.sizes, *(t * d + o * s + abs(before) for t, s, d, before, o in axes)]


def _grid(made: Design, config: plans.Config, m: int, n: int) -> tuple[int, int]:
    across, down = config["lws_x"], config["lws_y"]
    columns, rows = across, down  # the tiles of a work-group
    if config["strategy"] == "vector":
        columns, rows = down if made.b.along_k else across, 1
    return -(-n // (made.n0 * columns)) * across, -(-m // (made.m0 * rows)) * down


def plan(product: Product, config: plans.Config) -> plans.Plan:
    on, refusals = runtime.device(product.out.device), []
    if product.window and product.window.depthwise:
        index = runtime.index_type(product.layouts.values(), *_reaches(product))
        return depthwise.plan(product, on, index, config)
    for candidate in strategies.candidates(product, on, config):
        try:
            return _Plan(product, on, candidate)
        except BadConfig as refusal:
            refusals.append(refusal)
    raise refusals[0]
