"""Random dtypes, shapes and strides on OpenCL, as a CPU and as a GPU. OPENCL_SAMPLES draws more."""
# ruff: noqa: F811

from contextlib import suppress

import numpy as np
import pytest
from opencl_doubles import SAMPLES, as_gpu, as_standard, on  # noqa: F401
from products import BOUNDS, error, wide
from test_elementwise_layouts import random_case, random_view

import toolkit as tk
from toolkit import plans
from toolkit.backends.opencl import runtime
from toolkit.errors import BadConfig

SIZES = [1, 2, 3, 5, 8, 17, 32, 33, 64, 96]


@pytest.fixture(autouse=True)
def _each_kind_of_device(seed, on, monkeypatch):
    kinds = as_gpu(on), on, as_standard(on)
    monkeypatch.setitem(runtime._devices, on.name, kinds[seed % 3])


def agrees(function, operands, want, rng, **options):
    """With the default config, or else with one from the space of a random strategy."""

    def call(config):
        with plans.recording() as launched:
            got = function(*operands, dtype="float32", config=config, **options)
        note = [x.layout for x in operands], options, [plan.config for plan in launched]
        assert error(got, want) < BOUNDS["highest"], note
        return next((p.space for p in launched if "n0" in p.space), {})

    space = call(None)
    if rng.integers(2) and "strategy" in space:
        strategy = {"strategy": str(rng.choice(space["strategy"]))}
        space = call(strategy) | {"strategy": [strategy["strategy"]]}
    if rng.integers(2):
        with suppress(BadConfig):
            call({name: values[rng.integers(len(values))] for name, values in space.items()})


@pytest.mark.parametrize("seed", range(6 * SAMPLES))
def test_elementwise(seed):
    random_case([seed, 2], "opencl")


@pytest.mark.parametrize("seed", range(5 * SAMPLES))
def test_products(seed):
    rng = np.random.default_rng(seed)
    m, n, k = map(int, rng.choice(SIZES, 3))
    batches = [[(), ()], [(), ()], [(3,), ()], [(2, 1), (3,)]][rng.integers(4)]
    a, x = random_view(rng, (*batches[0], m, k), "opencl")
    b, y = random_view(rng, (*batches[1], n, k), "opencl")
    b, want = b.transpose((*range(b.ndim - 2), b.ndim - 1, b.ndim - 2)), x * 1.0 @ y.mT
    if rng.integers(2):
        return agrees(tk.matmul, (a, b), want, rng)
    bias, z = random_view(rng, (n,), "opencl", "float16")
    agrees(
        tk.matmul, (a, b), np.maximum(2 * want + z, 0), rng, bias=bias, alpha=2, activation="relu"
    )


@pytest.mark.parametrize("seed", range(7 * SAMPLES))
def test_convolutions(seed):
    rng = np.random.default_rng(seed)
    channels, filters = map(int, rng.choice(SIZES, 2))
    taps, stride = (tuple(map(int, rng.integers(1, 4, 2))) for _ in range(2))
    options = {"padding": rng.integers(0, 3, (2, 2)), "dilation": rng.integers(1, 3, 2)}
    function, shape, options = [
        (tk.conv2d, (filters, *taps, channels), options),
        (tk.depthwise_conv2d, (*taps, channels, int(rng.choice([1, 1, 2]))), options),
        (tk.transpose_conv2d, (filters, *taps, channels), {}),
    ][seed // 3 % 3]
    image = int(rng.integers(1, 3)), *map(int, rng.integers(5, 12, 2)), channels
    (x, values), (w, weights) = (random_view(rng, each, "opencl") for each in (image, shape))
    plain = (tk.asarray(each, "float64", device="reference") for each in (values, weights))
    want = wide(function(*plain, stride=stride, **options))
    agrees(function, (x, w), want, rng, stride=stride, **options)
