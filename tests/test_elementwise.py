"""What each elementwise operation computes, and in which type."""

import itertools
import operator
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from scalars import limits, nearest, same, sample, values

import toolkit as tk
from toolkit import plans

NUMPY_TYPES = [f"{s}int{b}" for b in (8, 16, 32, 64) for s in ("", "u")]
NUMPY_TYPES += ["bool", "float16", "float32", "float64"]
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
SHARED = [
    "floor_divide", "remainder", "add", "subtract", "multiply", "divide", "maximum", "minimum",
    "fmax", "fmin", "logical_and", "logical_or", "logical_xor", "logical_not", "absolute",
    "negative", "positive", "square", *COMPARISONS,
]  # fmt: skip
FLOAT_ONLY = ["ceil", "floor", "trunc", "rint", "sqrt", "reciprocal", "isnan"]
INTEGER_ONLY = ["left_shift", "right_shift", "bitwise_and", "bitwise_or", "bitwise_xor", "invert"]


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "int" in dtype:
        low, high = limits(dtype)
        numbers = [low, low + 1, -65, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 64, 100, high - 1, high]
        return np.array([n for n in numbers if n >= low], dtype)
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, 0.1, 0.5, 1, 2.5, 3, 1001, info.max, np.inf, np.nan]
    return np.array(sizes + [-size for size in sizes], dtype)


def pairs(first, second):
    return [each.ravel() for each in np.meshgrid(edges(first), edges(second))]


def test_edge_values_give_what_numpy_gives(device):
    cases = [
        *itertools.product(SHARED + INTEGER_ONLY, ["int32", "int8", "uint64"]),
        *itertools.product(SHARED + FLOAT_ONLY, ["float32"]),
        *itertools.product(SHARED[:8], ["float64", "int64", "uint16"]),
        *itertools.product(SHARED[2:8] + ["sqrt"], ["float16"]),
    ]
    for name, dtype in sample(cases, device, 45):
        operands = pairs(dtype, dtype)[: getattr(np, name).nin]
        with np.errstate(all="ignore"):
            want = getattr(np, name)(*operands)
        got = getattr(tk, name)(*(tk.asarray(each, device=device) for each in operands))
        same(got, want, (name, dtype))


def test_types_promote_as_in_numpy():
    for first, second in itertools.product(NUMPY_TYPES, repeat=2):
        a, b = pairs(first, second)
        x = tk.asarray(a, device="reference")
        with np.errstate(all="ignore"):
            for name in ("add", "multiply", "maximum", "divide", "less"):
                same(getattr(tk, name)(x, b), getattr(np, name)(a, b), (name, first, second))
            for number in (True, 3, 2.5):
                same(x * number, a * number, (first, number))
            assert tk.exp(x).dtype.name == np.exp(a).dtype.name


@pytest.mark.parametrize(
    "types",
    ["int8 uint8", "int64 uint64", "uint64 int8", "int32 float32", "bool bool", "bool int8"],
)
def test_kernels_mix_types_as_numpy_does(types):
    a, b = pairs(*types.split())
    for name in ("add", "less", "equal"):
        with np.errstate(all="ignore"):
            same(getattr(tk, name)(a, b), getattr(np, name)(a, b), name)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", "float16", "float32"),
        ("bfloat16", "int8", "bfloat16"),
        ("float8_e4m3fn", "float8_e5m2", "float16"),
        ("float8_e4m3fn", "fp4", "float8_e4m3fn"),
        ("int4", "uint4", "int8"),
        ("int48", "int32", "int48"),
        ("q8_0", "q4_0", "float32"),
        ("q8_0", "int32", "float32"),
        ("q8_0", "float64", "float64"),
        (tk.affine("int8", scale=0.5), "float16", "float32"),
    ],
    ids=str,
)
def test_the_types_that_numpy_lacks(first, second, result):
    a, b = (tk.asarray(np.arange(32) % 4, dtype) for dtype in (first, second))
    assert (a + b).dtype.name == result
    np.testing.assert_allclose(values(a + b), values(a) + values(b), rtol=1e-7)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float6_e3m2fn"])
def test_small_floats_round_their_result_once(name):
    a, b = (tk.asarray(each, name) for each in np.random.default_rng(0).normal(0, 4, (2, 999)))
    same(values(a * b), nearest(values(a) * values(b), name))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "u4", "i2"])
def test_floored_division_is_exact_beside_whole_quotients(dtype):
    rng = np.random.default_rng(0)
    bits = 12 if dtype[0] == "f" else 4 * np.dtype(dtype).itemsize - 1
    b = rng.normal(size=9999) if dtype[0] == "f" else rng.integers(1, 2**bits, 9999)
    a, b = (
        (b.astype(dtype) * rng.integers(-(2**bits), 2**bits, 9999)).astype(dtype),
        b.astype(dtype),
    )
    a = (
        np.nextafter(a, a * rng.choice([0, 1, 2], 9999).astype(dtype))
        if dtype[0] == "f"
        else a - (a & 1)
    )
    same(tk.floor_divide(a, b), a // b)
    same(tk.remainder(a, b), a % b)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integer_division_by_one_number(dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    top = min(info.max, 2**32)
    for b in {1, 3, 7, 127, top // 3, top - 1, top, *([0, -1, -7, -top] if info.min else [0])}:
        multiples = np.sort(rng.integers(-top * (info.min < 0), top, 999)) // (b or 1) * b
        a = np.r_[edges(info.dtype.name), (multiples[:, None] + [-1, 0, 1]).ravel().astype(dtype)]
        with np.errstate(all="ignore"):
            same(tk.floor_divide(a, b), a // b, b)
            same(tk.trunc_divide(a, b), (a - np.fmod(a, b)) // b, b)


@pytest.mark.parametrize("on", ["reference", "cpu"])
def test_easy_powers_are_the_general_ones(on):
    for dtype, exponent in itertools.product(("float32", "int8"), (2.0, 0.5, -1, 3)):
        x = tk.asarray(edges(dtype), device=on)
        general = tk.elementwise(lambda a, b: a**b)(x, exponent)
        np.testing.assert_allclose(x**exponent, general, rtol=3e-7, strict=True)


def test_dtype_widens_the_arithmetic():
    x = np.int8([100, -128])
    assert tk.add(x, x).tolist() == [-56, 0]
    assert tk.add(x, x, dtype="int16").tolist() == [200, -256]
    assert tk.add(x, 1000, dtype="int16").tolist() == [1100, 872]
    assert tk.multiply(x, x, dtype="float32").tolist() == [10000, 16384]
    assert tk.add(np.float32(1), np.float32(2**-30), dtype="float64").item() == 1 + 2**-30


def test_python_numbers_outside_the_type():
    x, wide = tk.asarray(np.int8([-128, 127])), tk.asarray(np.uint64([0, 2**64 - 1]))
    for answer in (x < 128, x < 2**40, x > -(2**70), wide > -1, wide != 2**64):
        assert answer.tolist() == [True, True]
    assert (tk.asarray(np.float32(1)) * 1e300).item() == np.inf
    for operand, number in ((x, 128), (wide, -1), (x.astype("float32"), 10**400)):
        with pytest.raises(OverflowError, match="does not fit"):
            operand + number


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint16"])
@pytest.mark.parametrize("on", ["reference", "cpu"])
def test_integer_forms_against_python(dtype, on):
    low, bits = limits(dtype)[0], np.iinfo(dtype).bits

    def shift(b):
        return b if 0 <= b < bits else bits + 1

    rules = {
        tk.trunc_divide: lambda a, b: b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
        tk.power: lambda a, b: pow(a, b, 2**bits) if b >= 0 else (abs(a) == 1) * a ** (b % 2),
        tk.squared_difference: lambda a, b: (a - b) ** 2,
        tk.logical_right_shift: lambda a, b: a % 2**bits >> shift(b),
        lambda a, b: tk.right_shift(a, b, round=True): (
            lambda a, b: (
                2 * a + 2 ** (b if b == bits else shift(b)) >> min(shift(b), b % 2**bits) + 1
                if b
                else a
            )
        ),
        lambda a, b: tk.clz(a): lambda a, b: bits - (a % 2**bits).bit_length(),
    }
    a, b = pairs(dtype, dtype)
    for function, rule in rules.items():
        want = [(n - low) % 2**bits + low for n in map(rule, a.tolist(), b.tolist())]
        assert function(tk.asarray(a, device=on), b).tolist() == want


@pytest.mark.oclgrind
def test_no_integer_operand_kills_the_process(device):
    a, b = pairs("int32", "int32")
    hazards = tk.elementwise(lambda a, b: a // b ^ a % b ^ a << b ^ a >> b)
    with np.errstate(all="ignore"):
        same(hazards(tk.asarray(a, device=device), b), a // b ^ a % b ^ a << b ^ a >> b)


@pytest.mark.parametrize("on", ["reference", "cpu"])
def test_clip_where_and_the_simple_activations(on):
    a, b = pairs("float32", "float32")
    x = tk.asarray(a, device=on)
    same(tk.clip(x, -1, b), np.clip(a, -1, b))
    same(tk.clip(x, max=2), np.minimum(a, 2))
    same(tk.where(x, b, 7), np.where(a, b, np.float32(7)))
    same(tk.relu(x), np.maximum(a, 0))
    same(tk.leaky_relu(x, 0.25), np.where(a < 0, a / 4, a))


@pytest.mark.parametrize("source", ["int8", "int32", "int48"])
@pytest.mark.parametrize("rounding", ["single", "double"])
@pytest.mark.parametrize("on", ["reference", "cpu"])
def test_rescale_against_python(source, rounding, on):
    rng, before = np.random.default_rng(0), -5 * (source == "int8")
    x = rng.integers(*limits(source), (40, 61)) >> rng.integers(0, 8, (40, 1))
    multiplier, shift = rng.integers(0, 2**31, 61), np.arange(2, 63)
    got = tk.rescale(
        tk.asarray(x, source, device=on), multiplier, shift, dtype="int32",
        input_zero_point=before, output_zero_point=9, rounding=rounding,
    )  # fmt: skip
    v, m, s = (each.astype(object) for each in (x - before, multiplier, shift))
    nudge = np.where(v < 0, -(2**30), 2**30) * (shift > 31) * (rounding == "double")
    same(got, np.clip((v * m + 2 ** (s - 1) + nudge >> s) + 9, *limits("int32")).astype("i4"))


def test_the_two_roundings_of_rescale_differ():
    x, roundings = np.int32(7984), ("single", "double")
    got = [tk.rescale(x, 1583594044, 40, dtype="int8", rounding=r).item() for r in roundings]
    assert got == [11, 12]


@pytest.mark.oclgrind
def test_table_reaches_both_ends(device):
    entries, x = np.arange(513) * 7 - 1000, np.int16([-32768, -32767, 0, 32767] * 9)
    got = tk.table(tk.asarray(x, device=device), entries)
    same(got, (x.astype("i4") + 32768) * 7 - 128000)


SYMBOLS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"


@pytest.mark.parametrize("symbol", SYMBOLS.split())
def test_operators(symbol):
    function, a, b = getattr(operator, symbol), np.int32([5, 3, 2]), np.int32([2, 3, 4])
    x, y = tk.asarray(a, device="reference"), tk.asarray(b, device="reference")
    for left, right, want in [(x, y, (a, b)), (a, y, (a, b)), (x, 3, (a, 3)), (3, y, (3, b))]:
        got = function(left, right)
        assert isinstance(got, tk.Tensor) and got.device == "reference"
        same(got, function(*want))


def test_operators_in_place_change_the_tensor():
    x = alias = tk.asarray(np.float32([[1, 2], [3, 4]]), "bfloat16")
    x *= 2
    x[1] -= x[0]
    assert x is alias and x.dtype.name == "bfloat16" and (-abs(+x)).tolist() == [[-2, -4], [-4, -4]]


def test_numpys_functions_take_tensors():
    a = np.random.default_rng(0).uniform(0, 1, (2, 32)).astype("f4")
    w = tk.asarray(a, "q8_0")
    decoded, out = w.numpy(), np.zeros_like(a)
    assert isinstance(np.sqrt(w), tk.Tensor) and np.multiply(w, 2, out=out) is out
    same(out, decoded * 2)
    out += w
    same(out, decoded * 2 + decoded)
    for function in (np.arctan, np.sum, np.add.reduce, np.max, np.sqrt):
        same(function(w), function(decoded))
    assert np.add(w, w, dtype=ml_dtypes.bfloat16).dtype.name == "bfloat16"


@tk.elementwise
def gated(a, b, slope=0.5):
    return tk.where(a > 0, a * b + 1, np.sqrt(abs(b)) * slope)


@pytest.mark.oclgrind
def test_a_fused_function_is_one_kernel_for_any_mix_of_types(device):
    rng = np.random.default_rng(0)
    a = tk.asarray(rng.normal(size=(3, 64)), "q5_0").to(device)
    rows = tk.affine("uint8", scale=[0.1, 0.2, 0.3], zero_point=[1, 9, 30], axis=0)
    b = tk.asarray(rng.normal(size=(3, 1)), rows).to(device)
    with plans.recording() as launched:
        got = gated(a, b, dtype="float16")
    x, y = a.to("reference").numpy(), b.to("reference").numpy()
    assert len(launched) == 1
    same(got, np.where(x > 0, x * y + 1, np.sqrt(abs(y)) * 0.5).astype("f2"))


def test_fused_functions_nest_pickle_and_take_keywords():
    a = np.float32([-1, 4])
    twice = tk.elementwise(lambda x, *, by: gated(x, x, by) * 2)
    assert pickle.loads(pickle.dumps(twice))(a, by=3).tolist() == [6, 34]
    assert gated(b=a, a=a).tolist() == [0.5, 17]


def test_a_fused_chain_allocates_only_its_output():
    a, row = np.ones((111, 256), "f4"), np.ones(256, "f4")
    gated(a, row)
    tracemalloc.start()
    try:
        gated(a, row)
        assert a.nbytes <= tracemalloc.get_traced_memory()[1] < 1.05 * a.nbytes
    finally:
        tracemalloc.stop()


X = np.float32([1, 2, 3])
REFUSALS = [
    (lambda: tk.elementwise(lambda a: a if a > 0 else -a)(X), TypeError, r"tk\.where"),
    (lambda: tk.elementwise(lambda a: max(a, 0))(X), TypeError, r"tk\.maximum"),
    (lambda: tk.elementwise(lambda a: float(a))(X), TypeError, "traced value"),
    (lambda: tk.elementwise(lambda a: a + X)(X), TypeError, "pass tensors as arguments"),
    (lambda: tk.elementwise(lambda a: (a, a))(X), TypeError, "one value"),
    (lambda: tk.elementwise(lambda *a: a), TypeError, "fixed number"),
    (lambda: gated(X), TypeError, "missing a required argument: 'b'"),
    (lambda: tk.add(X, X[:2]), ValueError, r"\(3,\) and \(2,\) do not broadcast"),
    (lambda: tk.asarray(X) + tk.asarray(X, device="reference"), ValueError, r"\.to\("),
    (lambda: tk.bitwise_and(X, 1), TypeError, "integers"),
    (lambda: tk.add(X, 1j), TypeError, "complex"),
    (lambda: tk.add(X, np.ma.masked_equal(X, 2)), TypeError, "masked"),
    (lambda: tk.multiply(1, 2, shift=64), ValueError, "0 to 63"),
    (lambda: tk.rescale(np.int32([1]), 1, 63, dtype="int8"), ValueError, "2 to 62"),
    (lambda: tk.rescale(np.int32([1] * 3), [1, 2], 9, dtype="int8"), ValueError, "last axis's 3"),
    (lambda: tk.table(np.int8([1]), np.zeros(255, int)), ValueError, "256 entries"),
]


@pytest.mark.parametrize(("call", "kind", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_refusals(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, tk.ToolkitError)
