"""Transcendental functions stay within 4 ulp of float64 over all of float32."""

import math

import numpy as np
import pytest
from scalars import ALL_CASES, sample

import toolkit as tk

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
EXACT = {
    "sin": np.sin,
    "exp": np.exp,
    "log": np.log,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": erf,
    "sqrt": np.sqrt,
    "gelu": lambda x: np.where(x < -30, 0, x / 2 * erfc(-x / math.sqrt(2))),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: np.where(x < -700, 0, x / (1 + np.exp(-x))),
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
    "elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "hard_swish": lambda x: np.where(x < -3, 0, x * (np.clip(x + 3, 0, 6) / 6)),
}
SPECIAL = np.float32([0, 1, 2, 3, 0.5, np.inf, np.nan, 1e-45, 2**-126, 3.4028235e38, 88.72284])
SPECIAL = np.r_[SPECIAL, -SPECIAL]


def arguments():
    """Evenly spaced codes, the range where functions bend, and the floats nearest to k pi / 2."""
    step = 509 if ALL_CASES else 100_003
    spread = np.arange(0, 2**32, step).astype("u4").view("f4")
    busy = np.random.default_rng(0).normal(0, [[1], [5], [50]], (3, len(spread) // 4)).ravel()
    return np.r_[SPECIAL, spread, np.float32(busy), np.float32(np.arange(1, 2e5, 23) * np.pi / 2)]


@np.errstate(all="ignore")
def check(got, function, *x):
    exact = function(*(each.astype("f8") for each in x))
    got, rounded = got.numpy(), exact.astype("f4")
    assert got.dtype == np.float32
    ulp = 2.0 ** (np.clip(np.frexp(exact)[1], -125, 128) - 24)
    error = np.where(
        exact == 0, np.inf, abs(np.clip(got, -(2.0**128), 2.0**128, dtype="f8") - exact) / ulp
    )
    error[(got == rounded) | np.isnan(got) & np.isnan(exact)] = 0
    worst = np.argmax(np.nan_to_num(error, nan=np.inf))
    assert error[worst] <= 4, ([each[worst] for each in x], got[worst], exact[worst])


def test_functions(device):
    x = arguments()
    for name in sample(EXACT, device, 7):
        check(getattr(tk, name)(tk.asarray(x, device=device)), EXACT[name], x)


@pytest.mark.parametrize("name", ["exp", "log", "sin", "erf", "tanh", "gelu", "silu", "softplus"])
def test_functions_on_each_instruction_set(name, each_isa):
    check(getattr(tk, name)(arguments()), EXACT[name], arguments())


def powers():
    """Bases of every size, each with an exponent that leaves the result near float32's range."""
    x, rng = arguments(), np.random.default_rng(0)
    x = np.r_[x, np.float32(1 + rng.normal(0, 1e-3, 9999))]
    with np.errstate(all="ignore"):
        y = np.float32(rng.uniform(-110, 95, x.size) / np.log(abs(x)))
        y = np.where(x < 0, np.rint(y), y)
    return np.r_[x, SPECIAL.repeat(SPECIAL.size)], np.r_[y, np.tile(SPECIAL, SPECIAL.size)]


def test_power(device):
    x, y = powers()
    check(tk.power(tk.asarray(x, device=device), y), np.power, x, y)


def test_power_on_each_instruction_set(each_isa):
    check(tk.power(*powers()), np.power, *powers())


@pytest.mark.parametrize("exponent", [-1, -0.5, 0.5, 1, 2.0, 3, 4.0])
def test_powers_that_need_no_logarithm(exponent):
    check(tk.power(arguments(), exponent), lambda x: np.power(x, [exponent] * len(x)), arguments())


def test_float64_keeps_its_precision(device):
    rng = np.random.default_rng(0)
    edges = np.array([5e-324, 2.0**-1022, 709.78, 709.79, 745.13, 745.14, 1e5, 1.7e308])
    spread = rng.integers(0, 0x7FF << 52, 9999).view("f8")
    x = np.r_[SPECIAL[:7], edges, spread, rng.uniform(0, [[1], [9], [750]], (3, 9999)).ravel()]
    x = np.r_[x, -x, np.arange(1, 7e4, 7) * np.pi / 2]
    for name in sample(EXACT, device, 8):
        bent = x[~(x < -30)] if name in ("gelu", "silu", "sigmoid") else x  # EXACT gives up there
        with np.errstate(all="ignore"):
            want = EXACT[name](bent)
        got = getattr(tk, name)(tk.asarray(bent, device=device))
        rtol = 1e-12 if name == "gelu" else 4 * 2.0**-52
        np.testing.assert_allclose(got, want, rtol, 1e-323, err_msg=name, strict=True)
