"""Fitting the scales of affine types."""

import numpy as np
import pytest

import toolkit as tk
from golden.make_quantizers import rmse, samples

W, IMPORTANCE = samples()["c_fc"]
X = np.random.default_rng(0).standard_t(4, (6, 10, 96)).astype("f4") + 0.5
GRAINS = [{}, dict(axis=0), dict(axis=-1), dict(group=32), dict(group=12), dict(group=5, axis=1)]


def by_scale(x, axis=None, group=None):
    """The values with those that share a scale along the last axis."""
    if group:
        axis = (-1 if axis is None else axis) % x.ndim
        split = x.reshape(*x.shape[:axis], -1, group, *x.shape[axis + 1 :])
        return np.moveaxis(split, axis + 1, -1)
    return x.ravel() if axis is None else np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)


def check_spans(storage, grain, device="cpu"):
    tensor = tk.quantize(tk.asarray(X, device=device), tk.affine(storage, **grain))
    x, codes = by_scale(X, **grain).astype("f8"), tk.dtype(storage)
    low, high = np.minimum(x.min(-1), 0), np.maximum(x.max(-1), 0)
    scale = (high - low) / (codes.max - codes.min)
    np.testing.assert_allclose(tensor.dtype.scale, scale, rtol=1e-6)
    np.testing.assert_allclose(tensor.dtype.zero_point, codes.min - low / scale, atol=0.51)
    assert (abs(by_scale(tensor.numpy(), **grain) - x).max(-1) <= 0.51 * scale).all()


@pytest.mark.parametrize("grain", GRAINS, ids=str)
@pytest.mark.parametrize("storage", ["int4", "uint8", "int16"])
def test_scales_span_the_values(storage, grain):
    check_spans(storage, grain)


def test_fitting_on_every_device(device):
    check_spans("uint8", dict(group=32), device)
    check_spans("uint8", dict(axis=-1), device)


@pytest.mark.parametrize("grain", GRAINS, ids=str)
def test_memory_order_does_not_matter(grain):
    x, dtype = X[:5], tk.affine("uint8", **grain)
    for view in np.asfortranarray(x), np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2):
        assert tk.quantize(view, dtype).dtype == tk.quantize(x, dtype).dtype


@pytest.mark.parametrize(("name", "top"), [("int4", 7), ("int8", 127), ("int32", 2**31 - 1)])
def test_a_signed_integer_type_is_symmetric(name, top):
    tensor = tk.quantize(X, name)
    assert tensor.dtype.zero_point == 0
    assert tensor.dtype.scale == pytest.approx(abs(X).max() / top)
    np.testing.assert_allclose(tensor.numpy(), X, atol=0.501 * tensor.dtype.scale, rtol=1e-6)


@pytest.mark.parametrize("grain", GRAINS[:4], ids=str)
def test_percentiles_are_numpys(grain):
    x = by_scale(X, **grain).astype("f8")
    symmetric = tk.quantize(X, tk.affine("int8", symmetric=True, **grain), percentile=97)
    np.testing.assert_allclose(symmetric.dtype.scale, np.percentile(abs(x), 97, -1) / 127, 1e-6)
    low, high = np.percentile(x, [3, 97], -1)
    shifted = tk.quantize(X, tk.affine("uint8", **grain), percentile=97)
    span = np.maximum(high, 0) - np.minimum(low, 0)
    np.testing.assert_allclose(shifted.dtype.scale, span / 255, 1e-6)


@pytest.mark.parametrize("grain", [dict(axis=1), dict(group=520, axis=0)], ids=str)
def test_long_runs_across_memory(grain):
    x = X.ravel()[:5200].reshape(1040, 5)
    got = tk.quantize(x, tk.affine("int8", symmetric=True, **grain), percentile=97)
    want = np.percentile(abs(by_scale(x, **grain)).astype("f8"), 97, -1) / 127
    np.testing.assert_allclose(got.dtype.scale, want, 1e-6)


def test_a_percentile_of_zero_gives_way_to_the_span():
    x = np.eye(1, 256, dtype="f4") / 100
    np.testing.assert_allclose(tk.quantize(x, "int8", percentile=99).numpy(), x, 1e-6)


def test_short_searches_on_every_device(device):
    x, dtype = tk.asarray(X[0], device=device), tk.affine("uint4", group=12)
    low, high = np.percentile(by_scale(X[0], group=12).astype("f8"), [10, 90], -1)
    span = np.maximum(high, 0) - np.minimum(low, 0)
    np.testing.assert_allclose(tk.quantize(x, dtype, percentile=90).dtype.scale, span / 15, 1e-6)
    assert rmse(tk.quantize(x, dtype, effort=2), X[0]) < 0.95 * rmse(tk.quantize(x, dtype), X[0])


def test_percentiles_among_equal_values():
    x = np.repeat([1.0, 2.0, 4.0], [5, 5, 1])
    for percentile in 60, 90, 95, 100:
        scale = tk.quantize(x, "int8", percentile=percentile).dtype.scale
        assert scale == pytest.approx(np.percentile(x, percentile) / 127)


@pytest.mark.parametrize("importance", [None, IMPORTANCE], ids=["plain", "weighted"])
def test_least_error_is_near_an_exhaustive_search(importance):
    w, weights = W[:16], 1 if importance is None else importance
    scales = abs(w).max(1, keepdims=True) / 7 * np.linspace(0.2, 1, 400)[:, None, None]
    squares = (np.clip(np.rint(w / scales), -8, 7) * scales - w) ** 2 * weights
    dtype = tk.affine("int4", axis=0, symmetric=True)
    got = tk.quantize(w, dtype, effort=2, importance=importance)
    assert rmse(got, w, importance) < 1.02 * np.sqrt(squares.mean(2).min(0).mean())


def test_least_error_beats_the_span_without_symmetry():
    dtype = tk.affine("uint4", group=128)
    assert rmse(tk.quantize(W, dtype, effort=2), W) < 0.97 * rmse(tk.quantize(W, dtype), W)


@pytest.mark.parametrize(("rounding", "codes"), [("even", [1, 3, 3, 1]), ("away", [2, 3, 4, 0])])
def test_rounding_comes_before_the_zero_point(rounding, codes):
    dtype = tk.affine("uint8", scale=1, zero_point=1, rounding=rounding)
    assert tk.quantize([0.5, 1.5, 2.5, -0.5], dtype).codes().tolist() == codes


@pytest.mark.parametrize("grain", GRAINS[1:4], ids=str)
def test_views_carry_their_scales(grain):
    tensor = tk.quantize(X, tk.affine("int8", **grain))
    for view in (
        (lambda a: a.T),
        (lambda a: a[1:5:2, 3]),
        (lambda a: a[..., 32:].transpose(1, 2, 0)),
    ):
        np.testing.assert_array_equal(view(tensor).numpy(), view(tensor.numpy()))


@pytest.mark.parametrize("effort", [1, 2])
@pytest.mark.parametrize("symmetric", [False, True])
def test_degenerate_and_extreme_rows(symmetric, effort):
    top = np.finfo("f4").max
    x = np.array([[0, 0], [1e-38, 1e-38], [5, 5], [-5, -5], [top, -top], [top, 0]], "f4")
    got = tk.quantize(x, tk.affine("int8", axis=0, symmetric=symmetric), effort=effort).numpy()
    assert not got[0].any()
    np.testing.assert_allclose(got, x, rtol=0.01, atol=1e-38)


@pytest.mark.parametrize("dtype", ["int8", tk.affine("uint8", scale=1), "float16"], ids=str)
def test_a_value_that_is_not_finite_is_named(dtype):
    x = X.copy()
    x[4, 2, 7] = np.nan
    with pytest.raises(ValueError, match=r"\[4, 2, 7\] is nan"):
        tk.quantize(x, dtype)


def test_a_float_type_does_not_overflow():
    with pytest.raises(ValueError, match=r"\[1\] is 1000, which overflows its range"):
        tk.quantize([1.0, 1000.0], "float8_e4m3fn")


def test_empty_and_scalar_tensors():
    assert tk.quantize(np.zeros((0, 4)), tk.affine("int8", axis=1)).shape == (0, 4)
    assert tk.quantize(-2.5, "int8").item() == pytest.approx(-2.5)


@pytest.mark.parametrize("percentile", [50.5, 99.9, 100])
def test_percentiles_of_long_runs_with_ties_and_outliers(percentile):
    x = np.random.default_rng(0).normal(size=(3, 2001)).astype("f4")
    x[0], x[1, 7] = np.rint(x[0] * 3), 1e30
    got = tk.quantize(x, tk.affine("int8", axis=0, symmetric=True), percentile=percentile)
    want = np.percentile(abs(x).astype("f8"), percentile, 1) / 127
    np.testing.assert_allclose(got.dtype.scale, want, 1e-6)


@pytest.mark.parametrize("shape", [(600_000, 2), (2, 1_100_000)])
def test_a_bad_value_is_found_far_into_a_large_tensor(shape):
    x = np.zeros(shape, "f4")
    x[-1, -2] = np.nan
    for call in (lambda: tk.quantize(x, "int8"), lambda: tk.asarray(x, "int8")):
        with pytest.raises(ValueError, match=f"{shape[0] - 1}, {shape[1] - 2}"):
            call()


@pytest.mark.parametrize("dtype", ["float16", "q4_0"])
def test_a_bad_value_is_named_in_transposed_blocks(dtype):
    x = np.zeros((2**15 + 32, 32), "f4")
    x[9, 5] = 2**20
    with pytest.raises(ValueError, match=r"\[5, 9\].*overflows"):
        tk.quantize(tk.quantize(x, "mxfp8").T, dtype)
