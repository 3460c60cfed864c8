"""A persistent pool of native threads. Workers never touch Python, so a hand-off costs no GIL.

Each thread has a slot: a state and a range of tasks. It runs its own range, which keeps its data
in its own cache from call to call, and then helps with the others'. A worker that wakes too late
is not waited for, and a caller that finds the pool busy runs its job alone.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ...kernel import BOOL, I32, I64, Index, Pointer, Value, isa
from ...kernel.llvm import LLVMBuilder, operand
from .jit import Kernel

MAX_THREADS = 256
KERNEL, FIRST, TASKS, THREADS, SCALARS = range(5)  # a job's words
_STATE, _LOCK, _JOB, _ARRAYS, _NEXT, _END, _THREAD = range(7)  # a slot's words
_SLOT_WORDS = 16  # two cache lines, so that the prefetcher does not pair neighbours
_IDLE, _POSTED, _RUNNING, _ASLEEP = range(4)
_SPINS_BEFORE_SLEEP, _SPINS_PER_YIELD = 1 << 14, 1 << 10
_CORE_WORDS = 16  # in a cpu_set_t

_libc = ctypes.CDLL(None)
_api = ctypes.pythonapi  # its locks and threads are portable, and need no GIL
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", _api))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", _api)
)
_start = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", _api)
)
_spare = np.zeros((MAX_THREADS + 1) * _SLOT_WORDS, np.int64)
_slots = np.ndarray((MAX_THREADS, _SLOT_WORDS), np.int64, _spare, -_spare.ctypes.data % 128)
_growing = threading.Lock()
_size = 1


class _Atomics(LLVMBuilder):
    def __init__(self) -> None:
        super().__init__(isa.available()["generic"])
        self.slots = self.pointer(self.constant(_slots.ctypes.data, I64), I64)

    def slot(self, thread: Index) -> Pointer:
        return self.slots + thread * _SLOT_WORDS

    def read(self, at: Pointer) -> Value:
        return self.emit(f"load atomic i64, {operand(at)} acquire, align 8")

    def update(self, how: str, at: Pointer, number: int) -> Value:
        return self.emit(f"atomicrmw {how} {operand(at)}, i64 {number} acq_rel")

    def replace(self, at: Pointer, old: int, new: int) -> Value:
        pair = self.emit(f"cmpxchg {operand(at)}, i64 {old}, i64 {new} acq_rel acquire")
        return self.emit(f"extractvalue {{i64, i1}} {pair.ref}, 1", BOOL)

    def invoke(self, function: Any, *args: Index) -> Value:
        if not isinstance(function, Value):
            function = self.constant(ctypes.cast(function, ctypes.c_void_p).value, I64)
        arguments = ", ".join(operand(self.to_index(arg)) for arg in args)
        return self.emit(f"call i32 {self.pointer(function, I64).ref}({arguments})", I32)

    def wake(self, slot: Pointer) -> None:
        """Linux often wakes a thread on its waker's core, and leaves it there for milliseconds."""
        if hasattr(_libc, "pthread_setaffinity_np") and hasattr(os, "sched_getaffinity"):
            cores, size = self.array(I64, _CORE_WORDS), 8 * _CORE_WORDS
            address = self.emit(f"ptrtoint {operand(cores)} to i64")
            here = self.invoke(_libc.sched_getcpu).cast(I64)
            with self.when(self.invoke(_libc.sched_getaffinity, 0, size, address).eq(0)):
                cores[here // 64 % _CORE_WORDS] &= ~(1 << here % 64)
                self.invoke(_libc.pthread_setaffinity_np, slot[_THREAD], size, address)
        self.invoke(_api.PyThread_release_lock, slot[_LOCK])

    def wait(self, at: Pointer, state: int, limit: int) -> None:
        """Spin until a word has that state, at most `limit` times."""
        spins = self.variable(self.constant(0, I64))
        with self.repeat() as again:
            spins.value += 1
            again.value = self.read(at).ne(state) & (spins.value < limit)
            with self.when(again.value):
                if isa.HOST_ARCH == "x86_64":
                    self.intrinsic("x86.sse2.pause", None)
                with self.when((spins.value % _SPINS_PER_YIELD).eq(0)):
                    self.invoke(_libc.sched_yield)

    def run_task(self, job: Value, arrays: Value, task: Value, previous: Value, me: Index) -> None:
        kernel = self.pointer(job, I64)[KERNEL]
        self.invoke(kernel, job + 8 * SCALARS, arrays, task, previous, me)

    def share_work(self, job: Value, arrays: Value, me: Index) -> None:
        threads, previous = self.pointer(job, I64)[THREADS], self.variable(self.constant(-1, I64))
        for distance in self.range(threads):
            slot = self.slot((distance + me) % threads)
            with self.when(self.read(slot + _NEXT) < slot[_END]), self.repeat() as again:
                task = self.update("add", slot + _NEXT, 1)
                again.value = task < slot[_END]
                with self.when(again.value):
                    self.run_task(job, arrays, task, previous.value, me)
                    previous.value = task


def _immortal(k: _Atomics) -> int:
    """Workers may still spin while the interpreter shuts down, so their memory is never freed."""
    kernel = Kernel(k)
    _api.Py_IncRef(ctypes.py_object((kernel, _slots)))
    return kernel.address


@functools.cache
def _worker() -> int:
    k = _Atomics()
    me = k.arguments[0]
    slot = k.slot(me)
    with k.repeat():
        k.wait(slot + _STATE, _POSTED, _SPINS_BEFORE_SLEEP)
        with k.when(k.replace(slot + _STATE, _POSTED, _RUNNING)):
            k.share_work(slot[_JOB], slot[_ARRAYS], me)
            k.update("xchg", slot + _STATE, _IDLE)
            k.wait(slot + _STATE, _POSTED, _SPINS_BEFORE_SLEEP)
        with k.when(k.read(slot + _STATE).eq(_IDLE)), k.when(k.replace(slot, _IDLE, _ASLEEP)):
            k.invoke(_acquire, slot[_LOCK], 1)
    return _immortal(k)


@functools.cache
def runner() -> Callable[[int, tuple[np.ndarray, ...]], None]:
    """A function that takes a job's address and its arrays, and returns when all tasks are done."""
    k = _Atomics()
    job, arrays = k.arguments[0], k.arguments[1] + tuple.__basicsize__
    first, tasks, threads = (k.pointer(job, I64)[word] for word in (FIRST, TASKS, THREADS))
    shared = k.variable(threads > 1)
    with k.when(shared.value):
        shared.value = k.replace(k.slot(0) + _STATE, _IDLE, _RUNNING)
    with k.when(~shared.value):
        for task in k.range(first, first + tasks):
            k.run_task(job, arrays, task, k.where(task > first, task - 1, -1), 0)
    with k.when(shared.value):
        for thread in k.range(threads):
            slot = k.slot(thread)
            slot[_JOB], slot[_ARRAYS] = job, arrays
            slot[_NEXT], slot[_END] = (first + tasks * (thread + i) // threads for i in (0, 1))
        for thread in k.range(1, threads):
            with k.when(k.update("xchg", k.slot(thread) + _STATE, _POSTED).eq(_ASLEEP)):
                k.wake(k.slot(thread))
        k.share_work(job, arrays, 0)
        for thread in k.range(1, threads):
            state = k.slot(thread) + _STATE
            with k.when(~k.replace(state, _POSTED, _IDLE)), k.repeat() as again:
                k.wait(state, _IDLE, _SPINS_PER_YIELD + 1)
                again.value = k.read(state).eq(_RUNNING)
        k.update("xchg", k.slot(0) + _STATE, _IDLE)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)(_immortal(k))


def grow(threads: int) -> None:
    """Start workers until `threads` can run, the caller included."""
    global _size
    with _growing:
        while _size < threads:
            _slots[_size, _LOCK] = lock = _new_lock()
            _acquire(lock, 1)
            _slots[_size, _THREAD] = _start(_worker(), _size)  # if refused, others do its tasks
            _size += 1


def _start_over() -> None:
    global _size, _growing
    _slots[:], _size, _growing = 0, 1, threading.Lock()


os.register_at_fork(after_in_child=_start_over)
