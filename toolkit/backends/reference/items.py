"""Runs work-items in numpy, many at a time."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from ... import plans
from ...kernel.eager import EagerBuilder
from ...sizes import cut
from ..items import Items

_CHUNK = 2048


def lanes(device: str) -> int:
    return 1


class _Interpreted(plans.Plan):
    def __init__(self, work: Items) -> None:
        self.work, self.config, self.space = work, {}, {}

    @np.errstate(all="ignore")
    def run(self, buffers: tuple[Any, ...]) -> None:
        work = self.work
        arguments = work.scalars | dict(zip(work.buffers, buffers, strict=True))
        chunk = _CHUNK * (8 if work.cost <= 128 else 1)  # cheap items need little memory too
        for items in cut(work.items, chunk):
            k = EagerBuilder(items, arguments)
            work.write(k, k.item, 1, *work.args)

    def source(self) -> str:
        return inspect.getsource(self.work.write)


def plan(device: str, work: Items) -> plans.Plan:
    return _Interpreted(work)
