import itertools

import numpy as np
import pytest
from products import BOUNDS, error, guarded, operand, wide

import toolkit as tk
from golden import cases

PRODUCTS = ("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D", "MATMUL")
TOSA = {name: case for name, case in cases("tosa").items() if case.meta["op"] in PRODUCTS}
ARMNN = {name: case for name, case in cases("armnn").items() if name.startswith("depthwise")}


def tosa_tensor(case, key, device):
    dtype, array = tk.dtype(case.meta["types"][key]), case[key]
    zero_point = case[f"{key}_zp"].item() if f"{key}_zp" in case.meta["types"] else 0
    if zero_point:
        dtype = tk.affine(dtype, scale=1, zero_point=zero_point)
    return tk.frombuffer(array, dtype, array.shape, device=device)


@pytest.mark.parametrize("name", TOSA)
def test_agrees_with_tosa(name, device):
    case = TOSA[name]
    op, attrs = case.meta["op"].lower(), dict(case.meta["attrs"])
    want = tosa_tensor(case, "output", "reference")
    options = {key: attrs[key] for key in ("stride", "dilation") if key in attrs}
    for theirs, ours in (("pad", "padding"), ("out_pad", "out_pad")):
        if theirs in attrs:
            options[ours] = np.reshape(attrs[theirs], (-1, 2))
    keys = ("a", "b") if op == "matmul" else ("input", "weight", "bias")
    tensors = [tosa_tensor(case, key, device) for key in keys]
    got = getattr(tk, op)(*tensors, dtype=want.dtype, **options)
    assert got.dtype is want.dtype
    if want.dtype.is_integer:
        np.testing.assert_array_equal(got.numpy(), want.numpy())
    else:  # TOSA rounds the sum to the output type before it adds the bias
        limit = {"float32": 1e-6, "float16": 2e-3, "bfloat16": 8e-3}[want.dtype.name]
        assert error(got, wide(want)) < limit


@pytest.mark.parametrize("name", ARMNN)
@pytest.mark.parametrize("requantize", ["float", "double"])
def test_depthwise_is_within_a_step_of_arm_nn(name, requantize, device):
    case = ARMNN[name]
    meta = case.meta
    a_type, out_type = (
        tk.affine(meta[key]["type"], scale=meta[key]["scale"], zero_point=meta[key]["offset"])
        for key in ("a", "output")
    )
    weight = case["weight"].transpose(2, 3, 1, 0)
    weight = weight.reshape(*weight.shape[:2], -1)
    scales = np.broadcast_to(case["weight_scales"], weight.shape[2])
    got = tk.depthwise_conv2d(
        tk.frombuffer(case["a"], a_type, case["a"].shape, device=device),
        tk.frombuffer(weight, tk.affine("int8", scale=scales, axis=2), weight.shape, device=device),
        case["bias"],
        stride=meta["stride"],
        dilation=meta.get("dilation", 1),
        padding=np.reshape(meta["pad"], (2, 2)),
        dtype=out_type,
        requantize=requantize,
    )
    steps = np.abs(got.codes().astype(int) - case["output"])
    assert steps.max() <= 1
    if "ties" not in name and requantize == "float":
        assert steps.mean() < 0.01


def by_definition(x, w, stride, padding, dilation):
    x = np.pad(x, [(0, 0), *padding, (0, 0)])
    reach = [(t - 1) * d + 1 for t, d in zip(w.shape[1:3], dilation, strict=True)]
    patches = np.lib.stride_tricks.sliding_window_view(x, reach, axis=(1, 2))
    patches = patches[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    return np.einsum("nyxcij,oijc->nyxo", patches, w)


def geometry(rng):
    return {
        "stride": rng.integers(1, 4, 2),
        "padding": rng.integers(0, 4, (2, 2)),
        "dilation": rng.integers(1, 3, 2),
    }


@pytest.mark.parametrize(
    "types",
    ["float32 float32 highest", "float32 float16 fast", "uint8 int8 highest", "int8 int4 high"],
)
def test_random_geometry(types, each_isa):
    rng, (x_type, w_type, precision) = np.random.default_rng(1), types.split()
    limit = 0 if "int" in x_type else BOUNDS[precision]
    for channels, taps in itertools.product((3, 70), ((1, 1), (3, 2))):
        options, x = geometry(rng), operand(rng, x_type, (2, 9, 11, channels))
        w = operand(rng, w_type, (19, *taps, channels))
        got = tk.conv2d(guarded(x), guarded(w), precision=precision, **options)
        assert error(got, by_definition(wide(x), wide(w), **options)) <= limit
        w = operand(rng, w_type, (*taps, channels, taps[1]))
        dense = np.einsum("ijcm,cd->cmijd", wide(w), np.eye(channels)).reshape(-1, *taps, channels)
        got = tk.depthwise_conv2d(guarded(x), guarded(w), precision=precision, **options)
        assert error(got, by_definition(wide(x), dense, **options)) <= limit


@pytest.mark.parametrize("dtype", ["int4", "float6_e2m3fn"])
def test_one_channel_of_codes_narrower_than_a_byte(dtype, device):
    rng, plain = np.random.default_rng(0), ((1, 1), [(0, 0)] * 2, (1, 1))
    x, w = operand(rng, dtype, (1, 4, 12, 1)), operand(rng, dtype, (1, 2, 4, 1))
    want = by_definition(wide(x), wide(w), *plain)
    x, w = x.to(device), w.to(device)
    assert error(tk.conv2d(x, w), want) < 3e-6
    assert error(tk.depthwise_conv2d(x, w.reshape(2, 4, 1)), want) < 3e-6


def test_depthwise_windows_that_mostly_miss_the_image(device):
    x, w = (
        tk.asarray(np.arange(18.0, dtype="f4").reshape(s), device=device)
        for s in ((1, 3, 3, 2), (3, 3, 2))
    )
    whole = (wide(x) * wide(w)).sum((1, 2), keepdims=True)
    np.testing.assert_array_equal(tk.depthwise_conv2d(x, w, stride=10**9), whole)
    middle = tk.depthwise_conv2d(x, w, dilation=10**5, padding=10**5)
    np.testing.assert_array_equal(middle, wide(x) * wide(w)[1, 1])
    np.testing.assert_array_equal(
        tk.depthwise_conv2d(x, w, stride=2**56, padding=2**56)[:, 1:2, 1:2], whole
    )


@pytest.mark.parametrize("taps", [2, 5, 9])
def test_depthwise_integers_at_every_edge(taps):
    rng = np.random.default_rng(taps)
    codes, w = operand(rng, "int8", (2, 5, 21, 35)), operand(rng, "int8", (2, taps, 35))
    x = guarded(
        tk.frombuffer(codes.numpy(), tk.affine("int8", scale=1, zero_point=-9), codes.shape)
    )
    dense = np.einsum("ijc,cd->cijd", wide(w), np.eye(35))
    for stride, pad, pixels in ((1, (1, 2), 4), (2, (3, 30), 3), (3, (0, 1), 2)):
        options = {"stride": (1, stride), "padding": [(3, 0), pad], "dilation": (1, 1)}
        got = tk.depthwise_conv2d(x, w, dtype="int32", config={"pixels": pixels}, **options)
        np.testing.assert_array_equal(got, by_definition(wide(x), dense, **options))


@pytest.mark.parametrize("shape", [(2, 7, 10, 19, 21), (1, 3, 3, 32, 32), (1, 4, 5, 261, 17)])
@pytest.mark.parametrize("types", ["uint8 uint8", "float32 float16"])
def test_winograd(types, shape):
    rng, (x_type, w_type) = np.random.default_rng(4), types.split()
    x, w = operand(rng, x_type, shape[:4]), operand(rng, w_type, (shape[4], 3, 3, shape[3]))
    padding, shift = [(2, 0), (1, 0)], 7 * ("int" in x_type)
    want = by_definition(wide(x) - shift, wide(w), (1, 1), padding, (1, 1))
    if shift:
        x = tk.frombuffer(x.numpy(), tk.affine(x_type, scale=1, zero_point=shift), x.shape)
    for config in ({}, {"mr": 3, "mc": 7, "nc": 1, "threads": 3}):
        options = {"precision": "high", "config": {"family": "winograd"} | config}
        got = tk.conv2d(guarded(x), w, padding=padding, dtype="int32" if shift else None, **options)
        assert error(got, want) <= (0 if shift else 3e-6)


@pytest.mark.parametrize(
    ("taps", "stride", "pad"),
    [((4, 3), (2, 3), [(-1, 2), (3, -2)]), ((1, 2), (2, 2), [(0, 1)] * 2)],
)
def test_transposed_geometry(taps, stride, pad, device):
    rng = np.random.default_rng(5)
    x, bias = rng.standard_normal((2, 4, 5, 6), "f4"), rng.standard_normal(7, "f4")
    w = tk.quantize(rng.standard_normal((7, *taps, 6), "f4"), tk.affine("int8", axis=0))
    spread = np.zeros((2, 3 * stride[0] + 1, 4 * stride[1] + 1, 6))
    spread[:, :: stride[0], :: stride[1]] = x
    margins = [(t - 1 + lo, t - 1 + hi) for t, (lo, hi) in zip(taps, pad, strict=True)]
    want = by_definition(spread, wide(w)[:, ::-1, ::-1], (1, 1), margins, (1, 1)) + bias
    options = {"stride": stride, "out_pad": pad}
    assert error(tk.transpose_conv2d(x, w.to(device), bias, **options), want) < 3e-6
    steps = tk.affine("int16", scale=np.full(7, 0.01), axis=3)
    got = tk.transpose_conv2d(x, w.to(device), bias, dtype=steps, **options)
    assert np.abs(got.numpy() - want).max() < 0.0051


def test_weights_of_any_kind_and_order(device):
    rng = np.random.default_rng(2)
    x = rng.standard_normal((1, 32, 6, 7), "f4").transpose(0, 2, 3, 1)
    filters = rng.standard_normal((5, 32, 3, 3), "f4").transpose(0, 2, 3, 1)
    types = [
        "q4_0",
        tk.affine("int8", axis=0),
        tk.affine("int8", axis=3),
        tk.affine("uint4", group=16),
    ]
    for w in [tk.asarray(filters, copy=False), *(tk.quantize(filters, each) for each in types)]:
        want = by_definition(x.astype("f8"), wide(w), (1, 1), [(1, 1)] * 2, (1, 1))
        assert error(tk.conv2d(x, w.to(device), padding=1), want) < 3e-6


def test_a_depthwise_scale_for_each_input_channel(device):
    rng = np.random.default_rng(3)
    x = rng.standard_normal((1, 5, 5, 4), "f4")
    w = tk.quantize(rng.standard_normal((3, 3, 4, 2), "f4"), tk.affine("int8", axis=2))
    dense = np.einsum("ijcm,cd->cmijd", wide(w), np.eye(4)).reshape(-1, 3, 3, 4)
    want = by_definition(x.astype("f8"), dense, (1, 1), [(0, 0)] * 2, (1, 1))
    assert error(tk.depthwise_conv2d(x, w.to(device)), want) < 3e-6


def test_no_images():
    x, w = np.ones((0, 5, 5, 2), "f4"), np.ones((3, 2, 2, 2), "f4")
    assert tk.conv2d(x, w).shape == (0, 4, 4, 3)


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ((1, 3, 8, 8), (4, 3, 3, 3), {}, "channels come last"),
        ((8, 8, 3), (4, 3, 3, 3), {}, "images, height, width, channels"),
        ((1, 8, 8, 3), (3, 3, 3), {}, "out, height, width, in"),
        ((1, 2, 2, 3), (4, 3, 3, 3), {}, "leaves no output"),
        ((1, 8, 8, 3), (4, 3, 3, 3), {"stride": 0}, "stride is a positive"),
        ((1, 8, 8, 3), (4, 3, 3, 3), {"padding": -1}, "negative"),
        ((1, 8, 8, 3), (4, 3, 3, 3), {"padding": [1, 1, 1, 1]}, "pairs"),
        ((1, 8, 8, 3), (4, 3, 3, 3), {"padding": "same"}, "integers"),
        ((1, 8, 8, 3), (4, 3, 3, 3), {"groups": 2}, "unknown option 'groups'"),
        ((1, 8, 8, 3), (4, 3, 3, 3), {"bias": np.ones(3)}, "bias of shape"),
    ],
)
def test_bad_input(x, w, options, message):
    with pytest.raises(tk.ToolkitError, match=message):
        tk.conv2d(np.ones(x, "f4"), np.ones(w, "f4"), **options)


def test_a_weight_whose_blocks_run_along_its_outputs():
    rng = np.random.default_rng(0)
    x = tk.asarray(rng.standard_normal((1, 2, 2, 3)), "float16", device="reference")
    w = tk.quantize(rng.standard_normal((3, 2, 2, 32)), "q8_0").to("reference").T
    got = tk.conv2d(x, w)
    assert got.dtype == "float16"
    assert error(got, np.einsum("nhwc,ohwc->no", wide(x), wide(w))[:, None, None]) < 1e-3
