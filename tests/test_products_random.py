"""Products of random dtypes, shapes, strides and configs. PRODUCT_SAMPLES draws more."""

import os
from contextlib import suppress

import numpy as np
import pytest
from products import BOUNDS, wide
from test_elementwise_layouts import random_view

import toolkit as tk
from toolkit import plans
from toolkit.errors import BadConfig
from toolkit.kernel import isa

SEEDS = range(*map(int, os.environ.get("PRODUCT_SAMPLES", "12").split(":")))
SIZES = [1, 1, 2, 3, 5, 8, 17, 32, 33, 64, 96]


@pytest.fixture
def rng(seed, restore_isa):
    names = list(isa.available())
    tk.set_isa(names[seed % 3 % len(names)] if seed % 2 else names[0])
    return np.random.default_rng(seed)


def operands(rng, *shapes):
    """Views that end at a protected page, some claiming to own their memory, and their values."""
    codes = ["int8", "uint8", "int4", tk.affine("int8", scale=0.05, zero_point=-60)]
    integers = rng.integers(3) == 0
    for shape in shapes:
        x, values = random_view(rng, shape, "cpu", codes[rng.integers(4)] if integers else None)
        yield tk.Tensor(x.dtype, x.layout, x.buffers, {} if rng.integers(3) else None), values * 1.0


def agrees(function, tensors, want, rng, **options):
    """With the default config and then a random one, into a random kind of result."""
    options["precision"] = rng.choice(["highest", "highest", "high", "fast"])
    if rng.integers(2):
        options["bias"], bias = random_view(rng, want.shape[-1:], "cpu", "float16")
        options["activation"], want = "relu", np.maximum(want + bias, 0)
    step = float(want.max() or 1) / 200
    limit = 3 * BOUNDS[options["precision"]] * (want.max() + 6)
    if (kind := rng.integers(3)) == 0:
        options["dtype"], limit = tk.affine("int8", scale=step, zero_point=-100), limit + step / 2
    elif kind == 1:
        options["out"] = random_view(rng, want.shape, "cpu", "float32")[0]
    else:
        options["dtype"] = "float32"

    def call(config):
        with plans.recording() as launched:
            got = wide(function(*tensors, config=config, **options))
        note = [x.layout for x in tensors], options, [plan.config for plan in launched]
        assert got.shape == want.shape and np.abs(got - want).max() <= limit, note
        return next(plan.space for plan in launched if plan.problem.flops >= want.size // 9 * 2)

    def pick(space):
        return {name: values[rng.integers(len(values))] for name, values in space.items()}

    space = call(None)
    with suppress(BadConfig):
        family = pick({"family": space["family"]} if "family" in space else {})
        call(pick(call(family)) | family)


@pytest.mark.parametrize("seed", SEEDS)
def test_products(rng):
    m, n, k = (int(rng.choice(SIZES + more)) for more in ([], [], [256, 301]))
    batches = [[(), ()], [(), ()], [(3,), ()], [(2, 1), (3,)]][rng.integers(4)]
    (a, x), (b, y) = operands(rng, (*batches[0], m, k), (*batches[1], n, k))
    b = b.transpose((*range(b.ndim - 2), b.ndim - 1, b.ndim - 2))
    agrees(tk.matmul, (a, b), x @ y.mT, rng)


@pytest.mark.parametrize("seed", SEEDS)
def test_convolutions(rng):
    channels, filters = map(int, rng.choice(SIZES, 2))
    taps, stride = (tuple(map(int, rng.choice(of, 2))) for of in ([1, 2, 3, 3, 3], [1, 1, 2, 3]))
    options = {"padding": rng.integers(0, 4, (2, 2)), "dilation": rng.choice([1, 1, 1, 2], 2)}
    function, shape, options = [
        (tk.conv2d, (filters, *taps, channels), options),
        (tk.depthwise_conv2d, (*taps, channels, int(rng.choice([1, 1, 2]))), options),
        (tk.transpose_conv2d, (filters, *taps, channels), {"out_pad": rng.integers(-2, 3, (2, 2))}),
    ][rng.integers(3)]
    image = int(rng.integers(1, 3)), *map(int, rng.integers(5, 13, 2)), channels
    (x, values), (w, weights) = operands(rng, image, shape)
    plain = (tk.asarray(each, "float64", device="reference") for each in (values, weights))
    want = wide(function(*plain, stride=stride, **options))
    agrees(function, (x, w), want, rng, stride=stride, **options)
