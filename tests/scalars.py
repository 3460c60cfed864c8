"""Values of every scalar type, and what they round to, by numpy and ml_dtypes alone."""

import functools
import os

import numpy as np

import toolkit as tk
from toolkit.dtypes import Scalar

ALL_CASES = bool(os.environ.get("ALL_CASES"))
SCALARS = [dtype.name for dtype in tk.dtypes() if isinstance(dtype, Scalar)]
FLOATS = [name for name in SCALARS if "float" in name]
INTEGERS = [name for name in SCALARS if "int" in name]
SMALL_FLOATS = [name for name in FLOATS if tk.dtype(name).bits <= 16]


def sample(cases, device, step):
    """An OpenCL kernel is slow to build, so every `step`-th case must do, without ALL_CASES=1."""
    cases = list(cases)
    return cases if device != "opencl" or ALL_CASES else cases[::step]


def limits(name):
    bits = int(name.partition("int")[2])
    return (0, 2**bits - 1) if name[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


@functools.cache
def every_value(name):
    """All codes of a type of at most 16 bits, and their values as float64."""
    dtype = tk.dtype(name)
    if name not in FLOATS:
        low, high = (0, 1) if name == "bool" else limits(name)
        return np.arange(low, high + 1), np.arange(low, high + 1.0)
    codes = np.arange(2**dtype.bits).astype(f"u{dtype.numpy.itemsize}")
    with np.errstate(invalid="ignore"):
        exact = codes.view(dtype.numpy).astype("f8")
        return codes, np.where(exact == exact, exact, np.nan)  # a signalling NaN would warn


@functools.cache
def ladder(name):
    """A small float's magnitudes in the order of their codes, and the one that would come next."""
    values = every_value(name)[1]
    finite = values[np.isfinite(values) & ~np.signbit(values)]
    return np.append(finite, 2 * finite[-1] - finite[-2])


def nearest(x, name, saturate=False):
    """float64 values rounded once to a float type, with ties going to the even code."""
    if name not in SMALL_FLOATS:
        largest = np.finfo(name).max if saturate else np.inf
        with np.errstate(over="ignore"):
            return np.clip(x, -largest, largest).astype(name).astype("f8")
    rungs = ladder(name)
    middles = (rungs[:-1] + rungs[1:]) / 2
    below, above = (np.searchsorted(middles, abs(x), side) for side in ("left", "right"))
    specials = every_value(name)[1]
    beyond = np.inf if np.isinf(specials).any() else np.nan
    has_nan = np.isnan(specials).any()
    rungs = np.append(rungs[:-1], beyond if has_nan and not saturate else rungs[-2])
    rounded = np.copysign(rungs[np.where(below % 2, above, below)], x)
    return np.where(np.isnan(x), np.nan if has_nan else 0, rounded)


def values(tensor):
    with np.errstate(invalid="ignore"):
        return tensor.numpy().astype("f8")


def same(got, want, note=""):
    """The same dtype, shape and values."""
    np.testing.assert_array_equal(np.asarray(got), want, str(note), strict=True)
