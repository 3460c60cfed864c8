"""What `matmul` means, on every device."""

import numpy as np
import pytest
from products import BOUNDS, error, operand, wide

import toolkit as tk


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5, 7), (7, 3)), ((7,), (7, 3)), ((5, 7), (7,)), ((7,), (7,)), ((1, 1), (1, 1)),
        ((2, 5, 7), (7, 3)), ((5, 7), (4, 7, 3)), ((2, 1, 5, 7), (3, 7, 2)), ((7,), (2, 7, 3)),
        ((0, 7), (7, 3)), ((5, 7), (7, 0)), ((5, 0), (0, 3)), ((0, 5, 7), (7, 3)),
    ],
)  # fmt: skip
def test_shapes_follow_numpy(a, b, device, rng):
    a, b = rng.standard_normal(a, "f4"), rng.standard_normal(b, "f4")
    got = tk.asarray(a, device=device) @ tk.asarray(b, device=device)
    assert (got.device.partition(":")[0], got.dtype.name) == (device, "float32")
    assert error(got, np.asarray(a.astype("f8") @ b)) < 3e-6


ORDERS = {
    "transposed": np.asfortranarray,
    "strided": lambda x: x.repeat(2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "list": lambda x: x.tolist(),
}


@pytest.mark.parametrize("order", ORDERS)
def test_any_memory_order(order, rng):
    a, b = rng.standard_normal((19, 37), "f4"), rng.standard_normal((37, 21), "f4")
    for left, right in ((ORDERS[order](a), b), (a, ORDERS[order](b))):
        assert error(tk.matmul(left, right), a.astype("f8") @ b) < 3e-6


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("float16", "float16", "float16"), ("float16", "bfloat16", "float32"),
        ("float64", "float32", "float64"), ("bfloat16", "q4_0", "bfloat16"),
        ("float8_e4m3fn", "float8_e5m2", "float32"), ("q8_0", "q4_0", "float32"),
        ("int8", "uint8", "int32"), ("int16", "int8", "int48"), ("bool", "int4", "int32"),
        ("int16", "float16", "float32"),
    ],
)  # fmt: skip
def test_result_types(a, b, result, device, rng):
    x, w = operand(rng, a, (3, 64)), operand(rng, b, (5, 64))
    got = x.to(device) @ w.to(device).T
    assert got.dtype.name == result
    limit = {"float16": 5e-4, "bfloat16": 4e-3, "float32": 3e-6, "float64": 1e-15}.get(result, 0)
    assert error(got, wide(x) @ wide(w).T) <= limit


def test_a_quantized_weight_on_the_left_or_across_its_blocks(device, rng):
    w, x = operand(rng, "q4_0", (40, 64)).to(device), rng.standard_normal((64, 40), "f4")
    assert error(w @ x, wide(w) @ x) < 3e-6
    assert error(x @ w, x @ wide(w)) < 3e-6


@pytest.mark.parametrize("bias", [(), (21,), (19, 1), (19, 21)])
def test_epilogue(bias, device, rng):
    a, b = rng.standard_normal((19, 37), "f4"), rng.standard_normal((37, 21), "f4")
    bias = rng.standard_normal(bias, "f4")
    linear = 0.5 * a.astype("f8") @ b - 2 * bias
    left = tk.asarray(a, device=device)
    got = tk.matmul(left, b, bias=bias, alpha=0.5, beta=-2, activation="silu")
    assert error(got, linear / (1 + np.exp(-linear))) < 3e-6


def test_an_activation_reads_the_present_value_of_a_variable():
    def capped(x):
        return tk.minimum(x, cap)

    for cap in (1.0, 2.0):
        assert tk.matmul([[3.0]], [[1.0]], activation=capped).item() == cap


@pytest.mark.parametrize("size", [1, 17])
def test_an_unused_bias_is_not_read(size, device):
    a = tk.asarray(np.ones((size, size), "f4"), device=device)
    got = tk.matmul(a, a, bias=np.full((size, size), np.nan, "f4"), beta=0)
    assert (got.numpy() == size).all()


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("weight", ["float32", "q4_0"])
def test_a_nan_spoils_its_row_alone(weight, precision, rng):
    x, w = rng.standard_normal((30, 64), "f4"), operand(rng, weight, (9, 64))
    x[2, 40], x[5] = np.nan, 0
    got = tk.matmul(x, w.T, precision=precision).numpy()
    assert (np.isnan(got) == (np.arange(30) == 2)[:, None]).all()
    assert not got[5].any()


def test_a_changed_operand_gives_the_new_product():
    x, array = np.ones((8, 40), "f4"), np.ones((40, 24), "f4")
    borrowed, owned = tk.asarray(array, copy=False), tk.asarray(array)
    for w in (array, borrowed, owned):
        assert (tk.matmul(x, w).numpy() == 40).all()
    array *= 2
    tk.add(owned[:20], 2, out=owned[:20])
    for w in (array, borrowed, owned):
        assert (tk.matmul(x, w).numpy() == 80).all()
    tk.matmul(np.ones((40, 3), "f4"), np.ones((3, 24), "f4"), out=owned)
    assert (tk.matmul(x, owned).numpy() == 120).all()


@pytest.mark.parametrize("depth", [1, 5])
@pytest.mark.parametrize("dtype", ["i1", "u1", "f4"])
def test_operands_that_repeat_along_the_sum(dtype, depth, device):
    for rows in (2, 9):
        a, b = (np.arange(1, 2 * n, 2, dtype)[:, None] for n in (rows, 34))
        a, b = np.broadcast_to(a, (rows, depth)), np.broadcast_to(b[::2], (17, depth)).T
        x, y = (tk.asarray(each, copy=False).to(device) for each in (a, b))
        np.testing.assert_array_equal(x @ y, a.astype(int) @ b)


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_a_slice_that_ends_within_a_byte(dtype, device):
    codes = np.arange(90).reshape(9, 10) % 7 + 1
    x = tk.frombuffer(codes, dtype, codes.shape, device=device)[:, :5]
    np.testing.assert_array_equal(x @ x.T, codes[:, :5] @ codes[:, :5].T)


def test_an_activation_of_integer_sums_does_not_wrap(device):
    a = tk.asarray(np.full((1, 8), 100, "i1"), device=device)
    assert tk.matmul(a, a.T, dtype="int64", activation=tk.square).item() == 80000**2


@pytest.mark.parametrize("requantize", ["single", "double"])
def test_requantizing_a_bias_of_any_size(requantize, device):
    bias = np.array([2**40, -(2**40), 3 * 2**38, -7 * 2**55, 2**61, -5, 2**39 - 8])
    a, b = (tk.asarray(np.ones(shape, "i1"), device=device) for shape in ((1, 8), (8, 7)))
    for shift in (0, 34, 40, 56, 70):
        steps = tk.affine("int8", scale=2.0**shift)
        got = tk.matmul(a, b, bias=bias, dtype=steps, requantize=requantize).codes()
        want = [(2 * (each + 8) + 2**shift) >> shift + 1 for each in bias.tolist()]
        assert got[0].tolist() == np.clip(want, -128, 127).tolist()


def test_what_counts_in_steps_is_refused_where_there_are_none():
    ones, half = np.ones((1, 2, 2, 2), "f4"), tk.affine("int8", scale=0.5)
    x, bias = tk.quantize(ones, half), np.int32([100])
    assert tk.conv2d(x, x, bias).item() == 8 + 100 / 4
    w = tk.quantize(ones, tk.affine("int8", scale=[0.5, 0.5], axis=3))
    for product in (tk.conv2d, lambda x, w, **options: tk.matmul(w, x, **options)):
        with pytest.raises(TypeError, match="Pass a float bias"):
            product(x, w, bias=bias)
        with pytest.raises(TypeError, match="Ask for a float dtype"):
            product(x, w, dtype="int32")
    with pytest.raises(TypeError, match="plain integer bias"):
        tk.conv2d(x, x, tk.quantize(np.float32([5]), half), dtype=half, requantize="single")


def test_sums_of_codes_never_wrap_whatever_their_scale():
    steps = tk.affine("int32", scale=1e-6)
    large, small = (tk.frombuffer(np.full(8, n, "i4"), steps, (8,)) for n in (2**31 - 1, 3))
    assert tk.matmul(small, large, bias=np.int64(1), dtype="int64").item() == 24 * (2**31 - 1) + 1
    with pytest.raises(OverflowError):
        tk.matmul(large, large, dtype="int64")


def test_int64_sums_at_their_limits():
    assert tk.matmul(np.int64([2**63 - 1]), np.int64([1])).item() == 2**63 - 1
    assert tk.matmul(np.int64([2**50 + 1, 2**50]), np.int64([2**40, -(2**40)])).item() == 2**40
    for options in ({}, {"activation": "relu"}):
        with pytest.raises(OverflowError):  # float64 makes 0 of this 2**68
            tk.matmul(np.int64([2**62 + 256, 2**62]), np.int64([2**60, -(2**60)]), **options)


def test_a_long_vector_keeps_no_padded_copy():
    v = tk.asarray(np.full(2**22, 3, "i1"))
    assert tk.matmul(v, v, dtype="int64").item() == 9 * 2**22
    assert sum(copy.nbytes for copy in v.packed.values()) <= 2**25


def test_views_of_one_weight_keep_their_own_packed_copies(rng):
    x, w = rng.standard_normal((3, 32), "f4"), operand(rng, "float32", (64, 32))
    for view in (w[:32], w[32:], w[:32].T, w[::2], w[:32]):
        assert error(x @ view, x @ wide(view)) < 3e-6


def test_one_weight_serves_integer_and_real_products(device):
    w = tk.frombuffer(
        np.full((8, 8), 3, "i2"), tk.affine("int16", scale=0.5), (8, 8), device=device
    )
    codes = np.ones((8, 8), "i1")
    for x in (codes, codes.astype("f4"), codes.astype("f8"), codes):
        assert (tk.matmul(x, w).numpy() == 12).all()


def test_out(device, rng):
    a, b = rng.standard_normal((2, 20, 20), "f4")
    want = a.astype("f8") @ b
    for pick in (lambda t: t, lambda t: t.T):
        left = tk.asarray(a, device=device)
        out = pick(left)
        assert tk.matmul(left, b, out=out) is out
        assert error(out, want) < 3e-6
    for array in (np.zeros((20, 20), "f4"), np.zeros((20, 40), "f8")[:, ::2], a.astype(">f4")):
        assert tk.matmul(tk.asarray(a, device=device), b, out=array) is array
        assert error(array, want) < 3e-6
    total = tk.asarray(b, device=device)
    tk.matmul(tk.asarray(a, device=device), b, bias=total, out=total)
    assert error(total, want + b) < 3e-6


def affine(rng, name, shape, axis):
    count = () if axis is None else shape[axis]
    codes = operand(rng, name, shape).numpy()
    scale = rng.uniform(0.01, 0.02, count).astype("f4")
    zero_point = rng.integers(tk.dtype(name).min, tk.dtype(name).max, count)
    dtype = tk.affine(name, scale=scale, zero_point=zero_point, axis=axis)
    steps = codes.astype("i8") - np.reshape(zero_point, (-1, 1))
    return tk.frombuffer(codes, dtype, shape), steps, np.reshape(scale, (-1, 1))


@pytest.mark.parametrize(
    ("a", "b", "a_axis"), [("uint8", "int8", None), ("int8", "uint8", 0), ("int16", "int4", None)]
)
def test_raw_sums_are_exact(a, b, a_axis, device, rng):
    (x, left, _), (w, right, _) = affine(rng, a, (13, 301), a_axis), affine(rng, b, (35, 301), 0)
    bias = rng.integers(-999, 999, 35, "i4")
    got = tk.matmul(x.to(device), w.to(device).T, bias=bias, dtype="int64")
    np.testing.assert_array_equal(got.numpy(), left @ right.T + bias)


@pytest.mark.parametrize("requantize", ["float", "single", "double"])
def test_requantization(requantize, device, rng):
    x, left, x_scale = affine(rng, "uint8", (13, 70), None)
    w, right, w_scale = affine(rng, "int8", (35, 70), 0)
    out = tk.affine("int8", scale=0.9, zero_point=-3)
    got = tk.matmul(x.to(device), w.to(device).T, dtype=out, requantize=requantize).codes()
    sums, ratio = left @ right.T, x_scale * w_scale.T / np.float32(0.9)
    if requantize == "float":
        assert np.abs(got - np.clip(sums * ratio.astype("f8") - 3, -128, 127)).max() < 0.5001
        return
    fraction, exponent = np.frexp(ratio[0])
    want = tk.rescale(
        tk.asarray(sums.astype("i4"), device="reference"),
        (fraction.astype("f8") * 2**31).astype("i4"),
        31 - exponent,
        dtype="int8", output_zero_point=-3, rounding=requantize,
    )  # fmt: skip
    np.testing.assert_array_equal(got, want.numpy())


def test_sums_never_wrap(device):
    a = tk.asarray(np.full((1, 140_000), -128, "i1"), device=device)
    with pytest.raises(OverflowError, match="int32"):
        a @ a.T
    assert tk.matmul(a, a.T, dtype="int64").item() == 140_000 * 128**2
    out = tk.asarray([[7]], dtype="int32", device=device)
    with pytest.raises(OverflowError):
        tk.matmul(a, a.T, out=out)
    assert out.item() == 7
    large = tk.asarray([[2**40, 1]], device=device)
    assert tk.matmul(large, [[3], [1]]).item() == 3 * 2**40 + 1
    with pytest.raises(OverflowError, match="int64"):
        large @ large.T


def test_four_bit_sums_never_wrap():
    a = np.int8([[3, 3], [3, 1]])
    assert tk.matmul(a, np.int8([1, 1]), dtype="int4").tolist() == [6, 4]
    with pytest.raises(OverflowError, match="does not fit int4"):
        tk.matmul(a, np.int8([2, 1]), dtype="int4")


def test_fractions_are_not_dropped_unasked():
    a, out = tk.asarray(np.int8([[1, 2]]), device="reference"), np.zeros((1, 1), "i4")
    assert tk.matmul(a, a.T, activation="sigmoid").item() == pytest.approx(1 / (1 + np.exp(-5)))
    with pytest.raises(TypeError, match="lose the fractions"):
        tk.matmul(a / 2, a.T, out=out)
    assert tk.matmul(a / 2, a.T, out=out, dtype="int32") == 2


def test_a_nan_has_no_affine_code(device):
    a, dtype = np.ones((5, 3), "f4"), tk.affine("int8", scale=0.5)
    b = tk.asarray(a.T, device=device)
    out = tk.matmul(a, b, dtype=dtype)
    a[4, 2] = np.nan
    with pytest.raises(ValueError, match="a result is NaN"):
        tk.matmul(a, b, out=out)
    assert (out.codes() == 6).all()


def test_half_sums_in_float32(device):
    a = tk.asarray(np.ones((2, 4100), "f2"), device=device)
    assert ((a @ a.T).numpy() == 4100).all()  # float16 sums would stop at 2048


@pytest.mark.parametrize("device", ["cpu", "opencl"], indirect=True)
def test_half_sums_on_request(device):
    a = tk.asarray(np.ones((32, 4100), "f2"), device=device)
    assert (tk.matmul(a, a.T, config={"accumulator": "float16"}).numpy() == 2048).all()


def test_fully_connected(rng):
    x, w = rng.standard_normal((2, 3, 64), "f4"), operand(rng, "q8_0", (5, 64))
    bias = rng.standard_normal(5, "f4")
    want = np.maximum(x @ wide(w).T + bias, 0)
    assert error(tk.fully_connected(x, w, bias, activation="relu"), want) < 3e-6


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ((2, 3), (4, 3), {}, r"needs \.T"),
        ((), (3, 3), {}, "Use multiply"),
        ((2, 2, 3), (3, 3, 4), {}, "do not broadcast"),
        ((2, 3), (3, 4), {"bias": np.ones(3)}, "bias of shape"),
        ((2, 3), (3, 4), {"precision": "low"}, "precision is"),
        ((2, 3), (3, 4), {"precision": ["fast"]}, "single value"),
        ((2, 3), (3, 4), {"alpha": "2"}, "are numbers"),
        ((2, 3), (3, 4), {"alpha": 10**400}, "range of float64"),
        ((2, 3), (3, 4), {"bias": 1, "beta": np.ones(4)}, "single value"),
        ((2, 3), (3, 4), {"activation": "rleu"}, "activation is a name"),
        ((2, 3), (3, 4), {"dtype": "f8"}, "f8"),
        ((2, 3), (3, 4), {"requantize": "single"}, "needs an affine dtype"),
        ((2, 3), (3, 4), {"config": {"tile": 4}}, "unknown config parameter 'tile'"),
        ((2, 3), (3, 4), {"config": {"mr": 0}}, "mr=0"),
        ((2, 3), (3, 4), {"config": {"family": "int8"}}, "float32"),
        ((2, 3), (3, 4), {"out": np.ones((4, 2))}, "has shape"),
        ((2, 3), (3, 4), {"out": [0]}, "tensor or a numpy array"),
        ((2, 3), (3, 4), {"out": np.broadcast_to(1.0, (2, 4))}, "read-only"),
        ((2, 3), (3, 4), {"out": np.ones((2, 4)), "dtype": "float32"}, "leave one"),
    ],
)
def test_bad_input(a, b, options, message):
    with pytest.raises(tk.ToolkitError, match=message):
        tk.matmul(np.ones(a, "f4"), np.ones(b, "f4"), **options)


def test_mixed_devices():
    a = tk.asarray(np.ones((2, 2), "f4"))
    for call in (lambda: a @ a.to("reference"), lambda: tk.matmul(a, a, out=a.to("reference"))):
        with pytest.raises(tk.ToolkitError, match=r"\.to\("):
            call()
