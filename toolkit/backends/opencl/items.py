"""Runs work-items on an OpenCL device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...kernel import I64
from ...kernel.opencl import OpenCLBuilder
from ...sizes import round_up
from ..items import Items
from . import runtime


def lanes(device: str) -> int:
    return runtime.device(device).lanes


def _items(k: OpenCLBuilder, lanes: int, write: Callable[..., None], *args: Any) -> None:
    item = k.work_item()
    with k.when(item < k.parameter("items")):
        write(k, item, lanes, *args)


def plan(device: str, work: Items) -> runtime.Launch:
    on = runtime.device(device)
    code = runtime.kernel(on, I64, _items, on.lanes, work.write, *work.args)
    group = code.group(1 if on.lanes > 1 else 32)  # private arrays are large
    grid, scalars = round_up(work.items, group), work.scalars | {"items": work.items}
    return runtime.Launch(code, work.buffers, scalars, (grid,), (group,))
