"""Elementwise work in any shape, memory order and config, and into existing memory."""

import itertools

import numpy as np
import pytest
from products import guarded
from scalars import ALL_CASES, SCALARS, every_value, nearest, same, sample, values

import toolkit as tk
from toolkit import plans
from toolkit.kernel import isa

ORDERS = {
    "transposed": lambda a: a.T,
    "every other": lambda a: a[:, ::2],
    "reversed": lambda a: a[::-1, ::-1],
    "big-endian": lambda a: a.astype(">f4"),
    "broadcast": lambda a: np.broadcast_to(a[0], (4, 70)),
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), "f4", offset=1),
    "field": lambda a: np.rec.fromarrays([a.astype("u1"), a], names="x,y")["y"],
}


@pytest.mark.parametrize("order", ORDERS)
def test_memory_order_changes_nothing(order):
    a = ORDERS[order](np.arange(37 * 70, dtype="f4").reshape(37, 70))
    plain = np.ascontiguousarray(a, "f4")
    same(tk.add(a, plain), plain * 2)
    same(tk.asarray(a), plain)
    same(tk.asarray(a, "int16"), plain.astype("i2"))
    assert tk.asarray(a, copy=False).tobytes() == plain.tobytes()


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(16, 17), (131, 259), (3, 47, 130), (35, 3, 129)])
def test_transposed_tiles_with_ragged_edges(dtype, shape):
    a = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
    x = guarded(tk.asarray(a)).T
    same(x - np.ascontiguousarray(a.T[::-1]), a.T - a.T[::-1])


@pytest.mark.oclgrind
def test_broadcasting(device):
    rng = np.random.default_rng(0)
    shapes = [((5, 1, 19), (3, 1)), ((), ()), ((0, 3), (3,)), ((2, 1), (1, 0)), ((33,), (1, 1))]
    shapes += [((2, 1, 3, 1, 5), (4, 1, 2, 1)), ((1,) * 40, (2,))]
    for first, second in sample(shapes, device, 2):
        a, b = (np.array(rng.standard_normal(shape), "f4") for shape in (first, second))
        same(tk.asarray(a, device=device) - b, a - b)


def test_a_result_keeps_its_operands_memory_order():
    a = np.arange(24, dtype="f4").reshape(2, 3, 4).transpose(1, 2, 0)
    got = tk.add(a, a[0]).numpy()
    same(got, a + a[0])
    assert got.strides == a.strides and tk.asarray(a, "int8").numpy().flags.c_contiguous


def random_dtype(rng, shape):
    kind = rng.choice(["scalar", "scalar", "affine", "block"])
    if kind == "block" and shape[-1] % 32 == 0:
        return tk.dtype(rng.choice(["q4_0", "q5_1", "q8_0", "iq4_nl", "mxfp6"]))
    if kind != "affine":
        return tk.dtype(rng.choice(SCALARS))
    axis = int(rng.integers(len(shape)))
    group = int(rng.choice([n for n in range(1, 33) if shape[axis] % n == 0]))
    options = [{}, {"axis": axis}, {"axis": axis, "group": group}][rng.integers(3)]
    storage = rng.choice(["int4", "uint8", "int16"])
    scales = tk.affine(storage, **options).scale_shape(shape)
    zero_point = rng.integers(0, 4, scales) * rng.integers(2)
    return tk.affine(storage, scale=rng.uniform(0.2, 1, scales), zero_point=zero_point, **options)


def random_view(rng, shape, device, dtype=None):
    """A tensor in any memory order, which ends at a protected page, and its values."""
    order = rng.permutation(len(shape)) if rng.integers(2) else np.arange(len(shape))
    steps = rng.choice([1, 1, 1, 1, 2, -1], len(shape))
    margins = rng.integers(0, 2, len(shape)) * rng.integers(2)
    stored = tuple(int(shape[i] * abs(steps[i]) + margins[i]) for i in order)
    dtype = tk.dtype(dtype) if dtype else random_dtype(rng, stored)
    if dtype.block_size >= 32 and (steps[order[-1]] != 1 or margins[order[-1]]):
        dtype = tk.dtype("bfloat16")
    whole = tk.asarray(rng.uniform(0, 6, stored).astype("f4"), dtype, device="reference")
    key = (
        tuple(slice(margins[i], None) for i in order),
        tuple(slice(None, None, steps[i]) for i in order),
    )
    back = np.argsort(order).tolist()
    view = guarded(whole).to(device)[key[0]][key[1]].transpose(back)
    return view, values(whole)[key[0]][key[1]].transpose(back)


OPERATIONS = {
    tk.maximum: np.maximum,
    tk.less: np.less,
    tk.elementwise(lambda a, b: tk.where(a > 2, b, a)): lambda a, b: np.where(a > 2, b, a),
    tk.elementwise(lambda a, b: tk.floor(a * 0.5) + tk.ceil(b)): lambda a, b: a // 2 + np.ceil(b),
}


def random_case(seed, device):
    rng = np.random.default_rng(seed)
    shape = tuple(map(int, rng.choice([1, 2, 3, 7, 17, 32, 64, 67], rng.integers(1, 4))))
    other = tuple(size if rng.integers(3) else 1 for size in shape)[rng.integers(len(shape)) :]
    (a, x), (b, y) = (
        random_view(rng, each, device)
        for each in rng.permutation(np.array([shape, other, ()], object)[:2])
    )
    function, exact = list(OPERATIONS.items())[rng.integers(len(OPERATIONS))]
    target = rng.choice(["float32", "float16", "bfloat16", "float8_e5m2", "float6_e2m3fn"])
    if rng.integers(2):
        got = function(a, b, dtype=target)
    else:
        got = function(a, b, out=random_view(rng, shape, device, target)[0])
    want = nearest(exact(x, y).astype("f4").astype("f8"), target)
    same(values(got.to("reference")), want, (seed, a.layout, b.layout, got.layout))


SEEDS = range(1000 if ALL_CASES else 30)


@pytest.mark.oclgrind
def test_random_types_shapes_and_strides(device):
    for seed in sample(SEEDS[:150], device, 12):
        random_case(seed, device)


def test_random_types_shapes_and_strides_on_each_instruction_set(each_isa):
    for seed in SEEDS:
        random_case([seed, list(isa.available()).index(each_isa), 1], "cpu")


@pytest.mark.parametrize("name", [name for name in SCALARS if tk.dtype(name).bits <= 8])
def test_no_length_reads_past_the_end(name, each_isa):
    codes, exact = (np.resize(each, 70) for each in every_value(name))
    for size in range(1, 70):
        x = guarded(tk.frombuffer(codes[:size], name, size))
        same(values(x.astype("float32")), exact[:size])


OVERLAPS = [
    np.s_[:, :], np.s_[1:, :-1], np.s_[:-1, 1:], np.s_[::-1, :], np.s_[:1, :], np.s_[:70:2, :35],
]  # fmt: skip


@pytest.mark.parametrize("dtype", ["int32", "int4"])
def test_out_may_overlap_an_input(dtype, device):
    for source, target in sample(OVERLAPS, device, 99):
        a = np.random.default_rng(0).integers(-3, 4, 99).astype("i4")
        x = tk.asarray(a, dtype, device=device)
        tk.add(x[source], x[target], out=x[target])
        a[target] = a[source] + a[target]
        assert x.to("cpu").tolist() == a.tolist()


def test_out_may_be_a_numpy_array_that_overlaps():
    for source, target in OVERLAPS:
        got, want = np.arange(99.0), np.arange(99.0)
        tk.add(got[source], 1, out=got[target])
        np.add(want[source], 1, out=want[target])
        same(got, want)
    square = np.arange(400.0).reshape(20, 20)
    want = square + square.T
    same(tk.add(square, square.T, out=square), want)


@pytest.mark.parametrize("dtype", [">f4", "f2", tk.dtype("fp4").numpy])
def test_out_may_be_any_numpy_array(dtype):
    out = np.zeros((3, 4), dtype)
    tk.add(np.float32([1, 2, 3]), 1, out=out.T[::2])
    assert out.tolist() == [[n, 0, n, 0] for n in (2, 3, 4)]


def test_out_may_be_rows_of_a_block_tensor():
    a = np.random.default_rng(0).normal(size=(3, 64)).astype("f4")
    w = tk.asarray(a, "q8_0")
    want = w.numpy().copy()
    want[1:, 32:] = tk.asarray(a[:2, :32] * 2, "q8_0").numpy()
    tk.multiply(a[:2, :32], 2, out=w[1:, 32:])
    same(w, want)


def test_a_failed_call_leaves_out_alone():
    out = tk.asarray([1, 2, 3], "int8")
    with pytest.raises(ValueError, match="cannot hold the 400"):
        tk.multiply([1.0, 2.0, 200.0], 2, dtype="int8", out=out)
    assert out.tolist() == [1, 2, 3]


def test_out_drops_a_packed_copy():
    ones, w = np.ones((40, 64), "f4"), tk.asarray(np.ones((64, 64), "f4"))
    for factor in (1, 1, 1, 3):
        tk.multiply(w[:32], factor, out=w[:32])
        assert (ones @ w).numpy()[0, 0] == 32 * factor + 32


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.zeros(2), "shape"),
        (np.zeros(3, int), "lose the fractions"),
        (np.broadcast_to(0.0, 3), "read-only"),
        (tk.asarray(np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,)), copy=False), "share"),
        (tk.frombuffer(bytes(12), "float32", 3, copy=False), "read-only"),
        (tk.asarray(np.zeros(3), device="reference"), "move one"),
        ([0, 0, 0], "got a list"),
    ],
)
def test_unfit_outs_are_refused(out, message):
    with pytest.raises(tk.ToolkitError, match=message):
        tk.add(np.ones(3).view(), tk.asarray(np.ones(3)), out=out)


@pytest.mark.oclgrind
def test_every_value_of_every_parameter_gives_the_same_result(device):
    a = np.random.default_rng(0).normal(size=(3, 11_008 if device == "cpu" else 80)).astype("f4")
    x, row = tk.asarray(a, device=device)[:, :-3], a[0, 3:]
    out = tk.asarray(np.zeros_like(a), device=device)
    with plans.recording() as launched:
        tk.multiply(x, row, out=out[:, :-3])
    space = launched[0].space
    expected = {"cpu": "lanes unroll threads stream", "opencl": "lanes unroll group"}
    assert list(space) == expected.get(device, "").split()
    configs = [{name: value} for name in space for value in space[name]]
    for config in sample(configs[::-1], device, 7):
        out[...] = 0
        with plans.recording() as launched:
            tk.multiply(x, row, out=out[:, :-3], config=config)
        assert launched[0].config.items() >= config.items()
        same(out, np.pad(a[:, :-3] * row, ((0, 0), (0, 3))), config)


def test_streaming_stores_into_memory_of_any_alignment(each_isa):
    a, room = np.arange(999, dtype="f4"), np.zeros(1020, "f4")
    for start, lanes in itertools.product(range(17), (4, 64)):
        out = room[start : start + 999]
        same(tk.add(a, start, out=out, config={"stream": 1, "lanes": lanes}), a + start)


@pytest.mark.parametrize("config", [{"lanes": 3}, {"tile": 4}, {"threads": 0}, {"unroll": 1.5}, 8])
def test_bad_configs_are_refused(config):
    with pytest.raises(tk.errors.BadConfig):
        tk.exp(np.ones(9), config=config)


@pytest.mark.parametrize("dtype", ["q4_0", "q4_k"])
def test_transposed_blocks_beside_a_row_major_operand(dtype):
    a = np.random.default_rng(0).normal(size=(131, 512)).astype("f4")
    w, other = guarded(tk.quantize(a, dtype, effort=0)), np.ascontiguousarray(a.T)
    same(w.T - guarded(tk.asarray(other)), w.numpy().T - other)
