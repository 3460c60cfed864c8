"""Runs work-items on the thread pool."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...kernel.llvm import LLVMBuilder
from ...sizes import ceil_div
from ..items import Items
from . import runtime

_TASK_NANOSECONDS, _ROUND_NANOSECONDS = 8000, 10**8


def lanes(device: str) -> int:
    return runtime.isa().lanes


def _items(k: LLVMBuilder, write: Callable[..., None], *args: Any) -> None:
    first = k.task * k.parameter("per_task")
    for item in k.range(first, k.min(first + k.parameter("per_task"), k.parameter("items"))):
        write(k, item, k.isa.lanes, *args)


def plan(device: str, work: Items) -> runtime.Job:
    per_task = ceil_div(_TASK_NANOSECONDS, work.cost)
    scalars = work.scalars | {"items": work.items, "per_task": per_task}
    code, tasks = runtime.kernel(_items, work.write, *work.args), ceil_div(work.items, per_task)
    rounds = work.items * work.cost // (runtime.threads() * _ROUND_NANOSECONDS)
    return runtime.Job(code, work.buffers, scalars, tasks, runtime.threads(), rounds)
