"""One kernel gives numpy's results as machine code, as OpenCL C, and run eagerly."""

import numpy as np
import pytest

import toolkit as tk
from toolkit import backends
from toolkit.backends.cpu import jit, runtime
from toolkit.kernel import F32, I8, I32, U8, U16, U32, isa, math, transpose
from toolkit.kernel.eager import EagerBuilder
from toolkit.kernel.llvm import LLVMBuilder
from toolkit.kernel.math import to_integer

SIZE = 48
LEVELS, BYTES = np.linspace(-1, 2, 16, dtype="f4") ** 3, np.float32(np.arange(16) ** 2 - 100)


def triangle(k, n):
    total = k.variable(n - n)
    for i in k.range(1, 20, 3):
        total.value += k.where(n > i.cast(I32), i.cast(I32), 0)
    return total.value


def private(k, x):
    room = k.array(F32, 2 * x.lanes)
    room[0], room[x.lanes] = x, x + 1
    return room.load(x.lanes, x.lanes) - room.load(0, x.lanes)


# The kernel's form, and numpy's, of a float32 `x` and an int32 `n`.
LANEWISE = [
    (lambda k, x, n: (x * 3 - 1) / (2 + abs(x)), lambda x, n: (x * 3 - 1) / (2 + abs(x))),
    (lambda k, x, n: k.fma(x, x, -(x * x)), lambda x, n: x.astype("f8") ** 2 - x * x),
    (lambda k, x, n: k.clip(-x, -1, 2), lambda x, n: np.clip(-x, -1, 2)),
    (lambda k, x, n: to_integer(x, "away"), lambda x, n: np.sign(x) * np.floor(abs(x) + 0.5)),
    (lambda k, x, n: k.call("rint", x), lambda x, n: np.rint(x)),
    (lambda k, x, n: k.call("sqrt", abs(x)), lambda x, n: np.sqrt(abs(x))),
    (lambda k, x, n: x.cast(I32), lambda x, n: np.trunc(x)),
    (lambda k, x, n: x.view(U32) >> 23, lambda x, n: x.view("u4") >> 23),
    (lambda k, x, n: n >> 2 ^ ~n << 1 | 4, lambda x, n: n >> 2 ^ ~n << 1 | 4),
    (lambda k, x, n: n / 7, lambda x, n: np.trunc(n / 7)),
    (lambda k, x, n: abs(n) // 4 + abs(n) % 5, lambda x, n: abs(n) // 4 + abs(n) % 5),
    (lambda k, x, n: n.cast(I8), lambda x, n: n.astype("i1")),
    (lambda k, x, n: n.cast(U8) * 3, lambda x, n: n.astype("u1") * 3),
    (lambda k, x, n: n.cast(U16) > 300, lambda x, n: n.astype("u2") > 300),
    (lambda k, x, n: ~(x < 0) & n.ne(3) ^ (n >= 9), lambda x, n: ~(x < 0) & (n != 3) ^ (n >= 9)),
    (lambda k, x, n: k.lookup(LEVELS, n & 15), lambda x, n: LEVELS[n & 15]),
    (lambda k, x, n: k.lookup(BYTES, n & 15), lambda x, n: BYTES[n & 15]),
    (lambda k, x, n: triangle(k, n), lambda x, n: [sum(range(1, min(i, 20), 3)) for i in n]),
    (lambda k, x, n: private(k, x), lambda x, n: (x + 1) - x),
    (lambda k, x, n: x * k.parameter("factor", F32), lambda x, n: x * 2.5),
]


def lanewise(k, first, lanes):
    """Also the buffers' ends: the last vector is partial."""
    count = k.parameter("size") - first
    x, n = (
        k.buffer("x", F32).load(first, lanes, count),
        k.buffer("n", I32).load(first, lanes, count),
    )
    with k.when(count > 0):
        for row, (compute, _) in enumerate(LANEWISE):
            k.buffer("out", F32).store(first + row * SIZE, compute(k, x, n).cast(F32), count)


def across_lanes(k, first, lanes):
    x, out = k.buffer("x", F32), k.buffer("out", F32)
    with k.when(first.eq(0)):
        rows = [x.load(4 * i, 4) for i in range(4)]
        out[0] = k.join(transpose(rows))
        out[16] = k.fold(k.max, x.load(0, 16))
        out[17] = k.any(rows[0] > 99).cast(F32) + k.any(rows[0].eq(rows[0][2])).cast(F32) * 2
        out[k.iota(4) * 2 + 18] = x[40 - k.iota(4) * 9]
        out[26] = rows[0].shuffle([7, 0], rows[1])


def in_a_loop(k, write, lanes):
    for first in k.range(0, SIZE, lanes):
        write(k, first, lanes)


def on_work_items(k, write, lanes):
    write(k, k.work_item() * lanes, lanes)


def run(device, write, lanes):
    rng = np.random.default_rng(0)
    x = np.r_[np.float32([0.5, -2.5, 1.5, 0]), rng.standard_normal(SIZE - 7, "f4") * 3]
    n = np.r_[3, 9, rng.integers(-400, 400, 30), 0:13].astype("i4")
    arrays = {"x": x, "n": n, "out": np.full((len(LANEWISE), SIZE), -7, "f4")}
    scalars = {"size": len(x), "factor": 2.5}
    if device == "reference":
        k = EagerBuilder(range(SIZE), arrays | scalars)
        with np.errstate(all="ignore"):
            write(k, k.item, 1)
    elif device == "cpu":
        job = runtime.Job(runtime.kernel(in_a_loop, write, lanes), list(arrays), scalars)
        job.run(tuple(arrays.values()))
    else:
        opencl, memory = (backends.module(device, name) for name in ("runtime", "memory"))
        device = backends.resolve(device)
        code = opencl.kernel(opencl.device(device), I32, on_work_items, write, lanes)
        buffers = tuple(memory.upload(device, array) for array in arrays.values())
        opencl.Launch(code, list(arrays), scalars, (SIZE // lanes,)).run(buffers)
        raw = memory.download(device, buffers[2], 0, arrays["out"].nbytes)
        arrays["out"] = raw.view(F32).reshape(-1, SIZE)
    return arrays.values()


def check_lanewise(device, lanes):
    x, n, out = run(device, lanewise, lanes)
    for row, (_, exact) in enumerate(LANEWISE):
        np.testing.assert_array_equal(
            out[row], np.float32([*exact(x, n), -7, -7, -7]), f"row {row}"
        )


@pytest.mark.oclgrind
@pytest.mark.parametrize("lanes", [1, 4])
def test_the_targets_agree(device, lanes):
    check_lanewise(device, lanes)


@pytest.mark.parametrize("lanes", [8, 16])
def test_the_instruction_sets_agree(each_isa, lanes):
    check_lanewise("cpu", lanes)


@pytest.mark.oclgrind
@pytest.mark.parametrize("on", ["cpu", "opencl"])
def test_moves_between_lanes(on, request):
    x, _, out = run(on if on == "cpu" else request.getfixturevalue(on), across_lanes, 16)
    scattered = np.c_[x[40::-9][:4], [-7] * 4].ravel()
    want = np.r_[x[:16].reshape(4, 4).T.ravel(), x[:16].max(), 2, scattered, x[7], x[0]]
    np.testing.assert_array_equal(out[0, :28], want)


@pytest.mark.parametrize(("name", "instruction"), [("avx512", "vscalefps"), ("neon", "fmla")])
def test_kernels_compile_for_other_processors(name, instruction):
    target = next(each for each in isa.LADDER if each.name == name)
    k = LLVMBuilder(target)
    in_a_loop(k, lanewise, 16)
    k.buffer("out", F32)[0] = math.gelu(k.buffer("x", F32).load(0, 32))
    assert instruction in jit.assembly(k.text(), target)


def test_types_never_mix_and_values_have_no_truth():
    k = LLVMBuilder(runtime.isa())
    x, n = k.parameter("x", F32), k.parameter("n", I32)
    with pytest.raises(TypeError, match="mixes int32 with float32"):
        x + n
    with pytest.raises(tk.ToolkitError, match="where"):
        bool(x > 0)
