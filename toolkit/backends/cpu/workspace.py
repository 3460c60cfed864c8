"""Scratch memory for kernels: named areas, with a copy of each for every thread of a job."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from ... import plans
from ...kernel import U8, Index, Pointer, Value
from ...kernel.llvm import LLVMBuilder
from ...sizes import ceil_div, round_up
from ..host import allocate
from .jit import Kernel
from .runtime import Job

_LARGEST_KEPT = 64 << 20


class _Kept(threading.local):
    memory = np.empty(0, U8)


_kept = _Kept()


def memory(nbytes: int) -> np.ndarray:
    """Each calling thread keeps its workspace, so that a call touches no fresh pages."""
    if len(found := _kept.memory) < nbytes:
        found = allocate("cpu", max(nbytes, 1 << 16))
        if nbytes <= _LARGEST_KEPT:
            _kept.memory = found
    return found


def odd_lines(nbytes: Any) -> int:
    """A stride that puts neighbours in different cache sets."""
    return (ceil_div(nbytes, 64) | 1) * 64


def scalars(areas: Mapping[str, tuple[int, int]]) -> dict[str, int]:
    """The launch parameters for areas of so many items of so many bytes. One item serves all."""
    values: dict[str, int] = {}
    end = 0
    for name, (count, stride) in areas.items():
        values |= {f"{name}_start": end, f"{name}_stride": stride if count > 1 else 0}
        end += round_up(count * stride, 64)
    gap = 8192  # or threads would prefetch each other's lines
    return values | {"workspace_stride": end + gap}


def area(k: LLVMBuilder, name: str, item: Index = 0) -> Pointer:
    start = k.worker * k.parameter("workspace_stride") + k.parameter(f"{name}_start")
    return k.buffer("workspace", U8) + (start + k.parameter(f"{name}_stride") * item)


def has_rows(k: LLVMBuilder) -> Value:
    """Whether this thread's last task had the same rows, which its workspace then still holds."""
    across = k.parameter("column_blocks")
    return (k.previous_task >= 0) & (k.previous_task / across).eq(k.task / across)


class Plan(plans.Plan):
    """One job that takes a product's tensors, and a workspace."""

    def bind(self, code: Kernel, buffers: list[str], values: dict[str, Any], tasks: int) -> None:
        self._job = Job(code, [*buffers, "workspace"], values, tasks, self.config["threads"])
        self._nbytes = values["workspace_stride"] * self._job.threads

    def run(self, buffers: tuple[Any, ...]) -> None:
        self._job.start((*buffers[:-1], memory(self._nbytes)))

    def source(self) -> str:
        return self._job.source()
