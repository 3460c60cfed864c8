"""The quantization benchmark: each format's speed and error in each step of its life."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from ..backends.cpu import runtime
from ..dtypes import Block, DType
from ..dtypes import dtype as as_dtype
from ..dtypes.formats import FORMATS
from ..errors import BadValue
from ..kernel import F32, I64, U8
from ..kernel.llvm import LLVMBuilder
from ..ops.matmul import matmul
from ..ops.quantize import quantize
from ..ops.storage import borrow, frombuffer, stored
from ..options import as_count, as_seconds, several
from ..tensor import Tensor
from .accuracy import compare
from .arguments import MOST_VALUES
from .timing import Timer

OPERATIONS = ("reference encode", "encode", "decode", "encode activations", "dot")
SIZES = (1 << 12, 1 << 16, 1 << 20, 1 << 25)
_DISTINCT = 1 << 20  # values; longer inputs repeat them, and errors are measured on them
_MOST_FOR_REFERENCE = 1 << 16
_CHAIN, _LINKS = 32, 1 << 14


class _Step(NamedTuple):
    call: Callable[[], Tensor]
    quantized_bytes: int
    error: Callable[[Tensor], float]


def _chain(k: LLVMBuilder) -> None:
    word = k.buffer("word", I64)
    total, first, second = k.variable(word[0]), word[1], word[2]
    for _ in k.range(_LINKS):
        for _ in range(_CHAIN // 2):
            total.value = total.value + first ^ second
    word[0] = total.value


def _clock_rate() -> float:
    """Cycles a second, from a chain of operations that take one each. It follows turbo modes."""
    job = runtime.Job(runtime.kernel(_chain), ["word"], {})
    timer = Timer(functools.partial(job.run, (np.arange(3, dtype=I64),)), False)
    return _CHAIN * _LINKS / min(sample.seconds for sample in timer.samples(0.02))


def _partner(dtype: DType) -> str:
    """The format in which ggml multiplies activations by this one."""
    return "q8_k" if dtype.block_size == 256 else "q8_1" if getattr(dtype, "offset", 0) else "q8_0"


def _placed(tensor: Tensor, offset: int, device: str) -> Tensor:
    """A copy that starts `offset` bytes past a cache line."""
    if device not in backends.HOST:
        return tensor.to(device)
    spare = np.empty(tensor.nbytes + 128, U8)
    data = spare[-spare.ctypes.data % 64 + offset :][: tensor.nbytes]
    data[:] = stored(tensor)
    return frombuffer(data, tensor.dtype, tensor.shape, device=device, copy=False)


def _steps(x: Tensor, dtype: DType, effort: int, offset: int) -> Iterator[tuple[str, _Step]]:
    """`x` holds the weights, as a matrix on the device."""
    rows, w, partner = (
        max(_DISTINCT // x.shape[1], 1),
        quantize(x, dtype, effort=effort),
        _partner(dtype),
    )
    head = x[:rows].numpy()

    def error(got: Tensor) -> float:
        return compare(got[:rows], head).relative_rmse

    if x.size <= _MOST_FOR_REFERENCE:
        call = functools.partial(quantize, x.to("reference"), dtype, effort=effort)
        yield "reference encode", _Step(call, w.nbytes, error)
    yield "encode", _Step(lambda: quantize(x, dtype, effort=effort), w.nbytes, error)
    blocks = _placed(w, offset, x.device)
    yield "decode", _Step(lambda: blocks.astype("float32"), w.nbytes, error)
    if x.shape[1] % as_dtype(partner).block_size == 0:
        nbytes = as_dtype(partner).row_size(x.size)
        yield "encode activations", _Step(lambda: quantize(x, partner), nbytes, error)
    vector = np.random.default_rng(1).standard_normal(x.shape[1], F32)
    operands = borrow(vector).to(x.device), w.T
    want = np.einsum("nk,k", head, vector, dtype=float)
    yield "dot", _Step(
        lambda: matmul(*operands, precision="fast"),
        w.nbytes + vector.size,  # the activations are multiplied as bytes
        lambda got: compare(got[:rows], want).relative_rmse,
    )  # fmt: skip


def _measure(step: _Step, seconds: float, compiles: bool) -> tuple[float, float]:
    timer = Timer(step.call, True)
    error, timer.result = step.error(timer.result), None
    if not compiles and timer.first > seconds:
        return timer.first, error
    return statistics.median(sample.seconds for sample in timer.samples(seconds)), error


def _check(
    formats: list[DType], sizes: list[Any], offsets: list[Any], operations: list[Any]
) -> None:
    for dtype in formats:
        if not isinstance(dtype, Block) and getattr(dtype, "kind", "") != "f":
            raise BadValue(f"the benchmark takes block formats and float types; got {dtype}")
        quantize(np.zeros((0, dtype.block_size), F32), dtype)  # refuses those that only decode
        for size in sizes:
            if as_count("a size", size, most=MOST_VALUES) % dtype.block_size:
                raise BadValue(
                    f"sizes for {dtype} are multiples of {dtype.block_size}; got {size!r}"
                )
    for offset in offsets:
        as_count("an offset in bytes", offset, 0, 64)
    if bad := [name for name in operations if name not in OPERATIONS]:
        raise BadValue(f"the operations are {', '.join(map(repr, OPERATIONS))}; got {bad[0]!r}")


def _matrix(values: np.ndarray, size: int) -> np.ndarray:
    """Rows of up to 4096 values, and 16 rows or more where blocks of 256 allow it."""
    longest = min(max(1 << (size // 16).bit_length() >> 1, 256), 4096)
    return np.resize(values, size).reshape(-1, math.gcd(size, longest))


def quantization_benchmark(
    formats: Any = None,
    sizes: Any = SIZES,
    *,
    operations: Any = OPERATIONS,
    offsets: Any = 0,
    effort: int = 1,
    data: Any = None,
    device: str = "cpu",
    threads: int = 1,
    seconds: float = 0.05,
) -> Any:
    """A DataFrame with a row for each format, size (in values), offset and operation.

    `formats` defaults to all that ggml has and we encode. Encoders and the decoder read inputs that
    start `offsets` bytes past a cache line. `data` gives the values; the default is normal noise.
    The reference encoder runs on sizes up to 65,536. `error` is the relative RMSE against the
    float32 values, or for "dot" against their exact product. An interrupt keeps the rows so far.
    """
    import pandas as pd
    from tqdm.auto import tqdm

    usual = [format for format in FORMATS if format.ggml_type is not None and not format.sums]
    formats = usual if formats is None else [as_dtype(each) for each in several(formats)]
    sizes, offsets, operations = map(several, (sizes, offsets, operations))
    device = backends.resolve(device)
    _check(formats, sizes, offsets, operations)
    seconds = as_seconds("seconds", seconds)
    if device not in backends.HOST and any(offsets):
        raise BadValue(f"{device} aligns its buffers itself; offsets are for the 'cpu' device")
    noise = np.random.default_rng(0).standard_normal
    values = noise(_DISTINCT, F32) if data is None else borrow(data).numpy().astype(F32).ravel()
    if not values.size:
        raise BadValue("data has no values")

    before, rate, records = runtime.threads(), _clock_rate(), []
    runtime.set_threads(threads)
    try:
        cases = [(dtype, int(n), int(at)) for dtype in formats for n in sizes for at in offsets]
        for dtype, size, offset in tqdm(cases, delay=2, leave=False, unit="case", disable=None):
            x = _placed(borrow(_matrix(values, size)), offset, device)
            for name, step in _steps(x, dtype, effort, offset):
                if name not in operations:
                    continue
                time, error = _measure(step, seconds, compiles=name != "reference encode")
                cycles = time * rate * 32 / size if device in backends.HOST else math.nan
                rates = size / time, 4 * size / time / 1e9, step.quantized_bytes / time / 1e9
                records.append((dtype.name, size, offset, name, time, *rates, cycles, error))
    except KeyboardInterrupt:
        pass
    finally:
        runtime.set_threads(before)
    columns = (
        "format size offset operation seconds values_per_second float32_gbps quantized_gbps "
        "cycles_per_32 error"
    )
    return pd.DataFrame(records, columns=columns.split())
