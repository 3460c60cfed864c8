"""Casts between scalar and affine types: each rounds once."""

import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from scalars import (
    ALL_CASES,
    INTEGERS,
    SCALARS,
    SMALL_FLOATS,
    every_value,
    ladder,
    limits,
    nearest,
    same,
    sample,
    values,
)

import toolkit as tk

NARROW = [name for name in SCALARS if tk.dtype(name).bits <= 16]


def check(tensor, exact, target, saturate):
    """Against Python's integers, or the nearest of the target's values."""
    note = f"{tensor.dtype} to {target}, saturate={saturate}"
    if target == "bool":
        return same(tensor.astype(target, saturate=saturate), exact != 0, note)
    if target not in INTEGERS:
        got, want = (
            values(tensor.astype(target, saturate=saturate)),
            nearest(exact, target, saturate),
        )
        same(got, want, note)
        return same(np.signbit(got[want == want]), np.signbit(want[want == want]), note)
    (low, high), got = limits(target), tensor.astype(target, saturate=saturate).numpy()
    if not saturate and tensor.dtype.is_integer:
        whole = (exact.astype("i8").astype(object) - low) % (high - low + 1) + low
        return same(got, whole.astype(got.dtype), note)
    whole = np.trunc(np.where(exact == exact, exact, 0))
    want = np.where((whole >= low) & (whole < high + 1), whole, 0).astype(got.dtype)
    want[whole >= high + 1], want[whole < low] = high, low
    return same(got, want, note)


def representable(exact, target):
    if target in INTEGERS:
        low, high = limits(target)
        return (np.trunc(exact) >= low) & (np.trunc(exact) < high + 1)
    return (exact == exact) | (target[:6] not in ("float4", "float6"))


def test_every_value_of_every_narrow_type_to_every_type(device):
    cases = [*itertools.product(NARROW, SCALARS, [False])]
    cases += itertools.product(NARROW if ALL_CASES else ["int16", "bfloat16"], SCALARS, [True])
    for source, target, saturate in sample(cases, device, 83):
        codes, exact = every_value(source)
        if source in SMALL_FLOATS and not saturate:
            codes, exact = (each[representable(exact, target)] for each in (codes, exact))
        check(tk.frombuffer(codes, source, codes.shape, device=device), exact, target, saturate)


def around_ties(target, source):
    """Each value of the target and each tie, with their nearest neighbours in the source."""
    rungs = ladder(target)
    with np.errstate(over="ignore"):
        marks = np.r_[rungs, (rungs[:-1] + rungs[1:]) / 2, 1e300, np.inf, np.nan].astype(source)
    marks = np.r_[marks, np.nextafter(marks, 0), np.nextafter(marks, np.inf)]
    return np.r_[marks, -marks][representable(np.r_[marks, -marks], target)]


def test_wide_floats_round_once_at_every_tie(device):
    cases = itertools.product(SMALL_FLOATS, ("float32", "float64"), (False, True))
    for target, source, saturate in sample(cases, device, 9):
        x = around_ties(target, source)
        check(tk.asarray(x, device=device), x.astype("f8"), target, saturate)


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_small_floats_on_each_instruction_set(name, each_isa):
    codes, exact = every_value(name)
    check(tk.frombuffer(codes, name, codes.shape), exact, "float32", False)
    x = around_ties(name, "float32")
    check(tk.asarray(x), x.astype("f8"), name, False)


def test_wide_integers_round_once(device):
    for source, target in sample(
        itertools.product(("int32", "int64", "uint64"), ("bfloat16", "float32")), device, 6
    ):
        digits, top = ml_dtypes.finfo(tk.dtype(target).numpy).nmant + 1, limits(source)[1]
        powers = range(digits + 1, top.bit_length())
        ties = [2**p + (2 * odd + 1) * 2 ** (p - digits) for p in powers for odd in (0, 1)]
        numbers = [tie + nudge for tie in ties for nudge in (-1, 0, 1)] + [top]
        numbers += [-n for n in numbers] if source != "uint64" else []
        steps = [2 ** (abs(n).bit_length() - digits) for n in numbers]
        want = [float(round(Fraction(n, s)) * s) for n, s in zip(numbers, steps, strict=True)]
        assert (
            values(tk.asarray(np.array(numbers, source), device=device).astype(target)).tolist()
            == want
        )


def test_wide_types_to_integers_at_the_ends_of_their_range(device):
    for target in sample(INTEGERS[::-1], device, 99):
        low, high = limits(target)
        for source in ("float32", "float64"):
            ends = np.array(
                [low, high, low - 1, high + 1, 0.5, -0.5, np.inf, -np.inf, np.nan], source
            )
            x = np.r_[ends, np.nextafter(ends, 0), np.nextafter(ends, ends * 2)]
            check(tk.asarray(x, device=device), x.astype("f8"), target, True)
        for source in sample(("int64", "uint64", "int32"), device, 99):
            first, last = limits(source)
            numbers = [n for n in (first, last, low, high, low - 1, high + 1) if first <= n <= last]
            x = tk.asarray(np.array(numbers, source), device=device)
            assert x.astype(target, saturate=True).tolist() == [
                min(max(n, low), high) for n in numbers
            ]
            assert x.astype(target).tolist() == [
                (n - low) % (high - low + 1) + low for n in numbers
            ]


@pytest.mark.parametrize("on", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("rounding", "want"),
    [
        (None, [0, 1, 2, -2, 0, 0]),
        ("even", [0, 2, 2, -2, 0, -1]),
        ("away", [1, 2, 3, -3, 0, -1]),
        ("floor", [0, 1, 2, -3, 0, -1]),
        ("ceil", [1, 2, 3, -2, 1, 0]),
    ],
)
def test_roundings(rounding, want, on):
    x = tk.asarray(np.float32([0.5, 1.5, 2.5, -2.5, 0.49999997, -0.7]), device=on)
    assert x.astype("int8", rounding=rounding).tolist() == want


@pytest.mark.oclgrind
def test_a_value_without_a_code_is_an_error_that_says_where(device):
    for bad, at in itertools.product((np.nan, np.inf, 128, -129), (3, 69)):
        x = np.zeros((2, 35), "f4")
        x.flat[at] = bad
        with pytest.raises(ValueError, match=rf"int8 cannot .* index \({at // 35}, {at % 35}\)"):
            tk.asarray(x, device=device).astype("int8")


@pytest.mark.parametrize("target", ["fp4", tk.affine("int8", scale=1.0)], ids=str)
def test_nan_is_not_turned_into_a_number_unasked(target):
    x = tk.asarray(np.float32([1, np.nan] * 64))
    with pytest.raises(ValueError, match=r"nan at index \(1,\)"):
        x.astype(target)
    assert x.astype(target, saturate=True).tolist() == [1, 0] * 64


@pytest.mark.parametrize("on", ["reference", "cpu"])
def test_known_traps(on):
    x = tk.asarray(np.float32([448, 464, 465, -1000]), device=on)
    same(values(x.astype("float8_e4m3fn")), np.array([448, 448, np.nan, np.nan]))
    assert x.astype("float8_e4m3fn", saturate=True).tolist() == [448, 448, 448, -448]
    assert float(tk.asarray(1 + 2**-8 + 2**-40, "bfloat16", device=on)) == 1.0078125
    shifted = tk.affine("int8", scale=1.0, zero_point=1)
    assert tk.asarray(0.5, shifted, device=on).codes() == 1


@pytest.mark.parametrize("storage", ["int4", "uint4", "int8", "uint8", "int16", "uint16", "int32"])
@pytest.mark.parametrize("on", ["reference", "cpu"])
def test_affine_codes_round_then_shift_then_saturate(storage, on):
    rng, (low, high) = np.random.default_rng(0), limits(storage)
    scale, zero = rng.uniform(0.1, 2, (3, 5)).astype("f4"), rng.integers(0, 7, (3, 5))
    dtype = tk.affine(storage, scale=scale, zero_point=zero, group=20)
    scale, zero = scale.repeat(20, 1), zero.repeat(20, 1)
    x = (rng.uniform(-1.5, 1.5, (3, 100)) * high * 2).round().astype("f4") / 2 * scale
    want = np.clip(np.rint(x / scale).astype("i8") + zero, low, high)
    got = tk.asarray(x, dtype, device=on)
    same(got.codes().astype("i8"), want)
    same(got, (want - zero).astype("f4") * scale)


@pytest.mark.parametrize("rounding", ["even", "away"])
def test_affine_codes_come_from_true_division(rounding, each_isa):
    """Each hard value stands alone in its vector, so that no neighbour chooses its path."""
    for scale in np.float32([0.1, 0.0473, 3, 2**-5, 1e-41, 1e36, 1.9999999]):
        ties = np.float32(np.arange(-130.5, 131)) * scale
        hard = [(ties.view("i4") + ulps).view("f4") for ulps in range(-6, 7)]
        far = np.float32([np.inf, 3e38, *np.clip(scale * 2.0 ** np.arange(20, 34), 0, 3e38)])
        x = np.concatenate([*hard, far, -far])[:, None]
        with np.errstate(over="ignore"):
            steps = (x / scale).astype("f8")
        whole = np.rint(steps) if rounding == "even" else np.trunc(steps + np.sign(steps) / 2)
        dtype = tk.affine("int8", scale=scale, zero_point=3, rounding=rounding)
        codes = tk.asarray(np.pad(x, ((0, 0), (0, 63))), dtype).codes()
        same(codes[:, :1], np.clip(whole + 3, -128, 127).astype("i1"), scale)


def test_a_copy_keeps_every_bit():
    codes = every_value("float16")[0]
    same(tk.frombuffer(codes, "float16", codes.shape).astype("float16").codes(), codes)


@pytest.mark.parametrize("source", ["bfloat16", "int8", "float64", "bool", "q4_0"])
def test_a_cast_to_blocks_encodes_the_float32_values(source):
    x = tk.asarray(np.random.default_rng(0).normal(0, 9, (64, 32)), source)
    for view in (x, x.T):
        assert view.astype("q8_0").tobytes() == view.astype("float32").astype("q8_0").tobytes()


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("FP32", "float32"),
        ("fp16", "float16"),
        ("BF16", "bfloat16"),
        ("fp8e4m3", "float8_e4m3fn"),
        ("Signed32", "int32"),
        ("Boolean", "bool"),
        (np.uint16, "uint16"),
        (np.dtype(">f4"), "float32"),
        (ml_dtypes.float8_e5m2, "float8_e5m2"),
        (ml_dtypes.int4, "int4"),
        (float, "float64"),
    ],
)
def test_spellings(spelling, name):
    assert tk.asarray([1]).astype(spelling).dtype.name == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "i8"}, "reads int64.*read int8"),
        ({"dtype": "f4"}, "reads float32.*read float4"),
        ({"dtype": "flaot16"}, "did you mean 'float16'"),
        ({"dtype": np.complex64}, "complex64"),
        ({"dtype": "QAsymmU8"}, "no scale"),
        ({"dtype": "int8", "rounding": "up"}, "rounding is one of"),
        ({"dtype": "float16", "rounding": "floor"}, "ties to even"),
        ({"dtype": "q8_0", "saturate": True}, "its own rule"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(tk.ToolkitError, match=message):
        tk.asarray(np.ones(32)).astype(**arguments)


@pytest.mark.parametrize("target", ["int4", "int8", "uint8"])
def test_whole_vectors_narrow_to_bytes_in_order(target, each_isa):
    x, (low, high) = np.arange(-300, 300, dtype="i4") ** 3 // 9000, limits(target)
    want = np.clip(x, low, high)
    for source in (x, x.astype("f4")):
        same(tk.asarray(source).astype(target, saturate=True).numpy().astype("i4"), want)
    same(tk.asarray(x).astype(target).numpy().astype("i4"), (x - low) % (high - low + 1) + low)
