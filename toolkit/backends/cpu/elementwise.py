"""Elementwise kernels on the CPU, where a task is a tile."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ... import plans
from ...kernel import Type, Value
from ...kernel.llvm import LLVMBuilder, operand
from ...layout import Layout
from .. import tiles
from ..access import Access, Run, storage
from ..elementwise import Work
from ..host import CACHE_LINE
from . import runtime

_BEYOND_CACHES = 1 << 25  # bytes of operands and output


class _Streamed(Access):
    """An output that goes around the caches, which saves reading each line before it is written."""

    k: LLVMBuilder

    def write_words(self, run: Run, words: Value) -> None:
        at, nbytes = self.data.view(words.type) + self.index(run.at), words.type.itemsize
        where = f"{operand(at)}, align {min(nbytes * run.lanes, CACHE_LINE)}"
        self.k.statement(f"store {operand(words)}, {where}, !nontemporal !{{i32 1}}")


def _elementwise(k: LLVMBuilder, tiling: tiles.Tiling, stream: bool) -> None:
    def number(name: str, type: Type) -> Value:
        return k.buffer(name, type)[0]

    output = {"out": _Streamed(k, "out", tiling.step.output)} if stream else {}
    tiles.write_tile(k, k.task, tiling, number, output)
    if stream:
        k.statement("fence seq_cst")


def _may_stream(out: Layout) -> bool:
    starts = [out.offset, *(axis.stride for axis in out.axes[:-1])]
    nbytes = storage(out.dtype).word.itemsize
    return out.axes[-1].stride == 1 and all(start * nbytes % CACHE_LINE == 0 for start in starts)


class _Streaming(plans.Plan):
    """Streaming stores must be aligned, and are a loss where the kernel reads those lines too."""

    def __init__(self, job: Callable[[bool], runtime.Job], position: int) -> None:
        self._job, self._position = functools.cache(job), position

    def run(self, buffers: tuple[Any, ...]) -> None:
        *inputs, out = buffers[: self._position + 1]
        suits = out.ctypes.data % CACHE_LINE == 0 and all(each is not out for each in inputs)
        self._job(suits).run(buffers)

    def source(self) -> str:
        return self._job(True).source()


def plan(work: Work, config: plans.Config) -> plans.Plan:
    step, size, columns = work.step(), work.output.size, work.shape[-1]
    space: plans.Space = {
        "lanes": step.widths(64)[-5:],
        "unroll": [1, 2, 4, 8],
        "threads": sorted({min(1 << i, runtime.threads()) for i in range(9)}),
        "stream": [0, 1] if _may_stream(work.output) else [0],
    }
    plans.check(config, space | {"lanes": step.widths(64), "threads": runtime.ANY_THREADS})
    is_large = sum(p.nbytes for p in work.places.values() if not p.repeats) >= _BEYOND_CACHES
    default = {"threads": runtime.threads(), "stream": int(is_large and _may_stream(work.output))}
    config = tiles.vectors(step, columns, runtime.isa().lanes, 64) | default | config
    tiling, scalars, tasks = tiles.cut(work, config)
    threads = min(config["threads"], max(size // tiles.TASK, 1))
    names = work.buffers()

    def job(stream: bool) -> runtime.Job:
        code = runtime.kernel(_elementwise, tiling, stream)
        return runtime.Job(code, names, scalars, tasks, threads)

    result = _Streaming(job, names.index("out")) if config["stream"] else job(False)
    result.config, result.space = config, space
    return result
