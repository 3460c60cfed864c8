"""Every strategy for products on OpenCL. With a GPU, OPENCL_SAMPLES=20 tries more configs."""
# ruff: noqa: F811

import zlib

import numpy as np
import pytest
from opencl_doubles import SAMPLES, gpu, on  # noqa: F401
from products import BOUNDS, error, operand, wide
from test_convolution import by_definition

import toolkit as tk
from toolkit import plans
from toolkit.backends.opencl import runtime, sides
from toolkit.dtypes import Block
from toolkit.errors import BadConfig

PORTABLE = ["native", "reshaped_rhs_only", "reshaped", "local", "vector"]


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


def side(rng, dtype, shape, along_k=True):
    """An operand `[..., rows, K]` on the device, with K in memory order or across it."""
    turned = not along_k and not isinstance(tk.dtype(dtype), Block)
    shape = (*shape[:-2], shape[-1], shape[-2]) if turned else shape
    if dtype == "uint8":
        codes, dtype = rng.integers(0, 256, shape), tk.affine(dtype, scale=1, zero_point=77)
        x = tk.frombuffer(codes, dtype, shape, device="opencl")
    else:
        x = operand(rng, dtype, shape).to("opencl")
    return swap(x) if turned else x


def swap(x):
    return x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def check(a, b, config=None):
    """Multiply, compare with numpy, and return the plan."""
    exact = all("int" in str(x.dtype) for x in (a, b))
    with plans.recording() as launched:
        got = tk.matmul(a, swap(b), config=config, dtype="int32" if exact else "float32")
    want = wide(a) @ wide(swap(b))
    assert error(got, want) <= (0 if exact else BOUNDS["highest"]), launched[0].config
    return launched[0]


def explore(rng, call, strategy):
    """Call with seeded draws from the strategy's space, until enough of them were valid."""
    space = call({"strategy": strategy}).space | {"strategy": [strategy]}
    valid = 0
    for _ in range(200 * SAMPLES):
        try:
            call({name: values[rng.integers(len(values))] for name, values in space.items()})
        except BadConfig:
            continue
        if (valid := valid + 1) == SAMPLES:
            return
    pytest.fail("hardly any config of this space is valid")


def explore_products(rng, types, strategy):
    a_type, b_type = types.split()
    k = 512 if isinstance(tk.dtype(b_type), Block) else rng.choice([131, 200, 208])
    m = 3 if strategy == "vector" else rng.choice([67, 136])
    a = side(rng, a_type, (m, k), rng.random() < 0.7)
    b = side(rng, b_type, (rng.choice([75, 152]), k), rng.random() < 0.6)
    explore(rng, lambda config: check(a, b, config), strategy)


TYPES = ["float32 float32", "float16 float16", "uint8 int8", "float32 q4_0", "bfloat16 q6_k"]
PAIRS = [
    (strategy, types)
    for i, strategy in enumerate(PORTABLE)
    for types in (TYPES if SAMPLES > 1 else [TYPES[i], TYPES[(i + 2) % 5]])
]


@pytest.mark.parametrize(("strategy", "types"), PAIRS)
def test_a_sample_of_the_space(strategy, types, rng, request):
    if PAIRS.index((strategy, types)) % 2:
        request.getfixturevalue("gpu")
    explore_products(rng, types, strategy)


SMALL = {"m0": 2, "n0": 4, "k0": 4, "lws_x": 2, "lws_y": 2}


@pytest.mark.oclgrind
@pytest.mark.parametrize(
    ("types", "config"),
    [
        ("int8 int4", {"strategy": "native", "m0": 3, "n0": 3, "k0": 3}),
        ("float32 float16", {"h0": 0, "transpose_rhs": 1, "export_to_cl_image_rhs": 1}),
        ("uint8 int8", {"v0": 2, "h0": 3, "interleave_lhs": 1, "interleave_rhs": 1}),
        ("float32 float32", {"strategy": "local", "split_k": 3, "reshape_lhs": 1}),
        ("float32 float16", {"strategy": "vector", "split_k": 2}),
    ],
)
def test_ragged_batches(types, config, on, gpu, rng):
    if config.get("export_to_cl_image_rhs") and not on.info.image_support:
        pytest.skip("no images")
    a_type, b_type = types.split()
    for m, n, k in ((5, 7, 11), (3, 2, 1), (9, 13, 0)):
        check(side(rng, a_type, (2, m, k)), side(rng, b_type, (2, n, k), False), SMALL | config)


BLOCKS = [each.name for each in tk.dtypes() if isinstance(each, Block)]


@pytest.mark.parametrize(
    "weight",
    BLOCKS if SAMPLES > 1 else [pytest.param("iq4_nl", marks=pytest.mark.oclgrind), "mxfp8"],
)
def test_a_vector_by_block_weights(weight, gpu, rng):
    w = side(rng, weight, (37, 3 * tk.dtype(weight).block_size))
    assert check(side(rng, "float32", (1, w.shape[1])), w[2:]).config["reshape_rhs"]


@pytest.mark.parametrize("strategy", ["local"] + PORTABLE[:3] * (SAMPLES > 1))
def test_windows(strategy, gpu, rng):
    geometry = {"stride": (2, 1), "padding": [(1, 2), (0, 1)], "dilation": (1, 2)}
    for channels in (24, 3)[:SAMPLES]:
        x, w = side(rng, "int8", (2, 9, 11, channels)), side(rng, "int8", (19, 3, 2, channels))

        def call(config, x=x, w=w):
            with plans.recording() as launched:
                got = tk.conv2d(x, w, config=config, **geometry)
            assert error(got, by_definition(wide(x), wide(w), **geometry)) == 0, config
            return launched[0]

        explore(rng, call, strategy)


@pytest.mark.oclgrind
def test_depthwise(rng):
    x, w = side(rng, "int8", (1, 4, 5, 6)), side(rng, "int8", (3, 3, 6, 1))
    dense = np.einsum("ijcm,cd->cijd", wide(w), np.eye(6))
    got = tk.depthwise_conv2d(x, w, padding=1, config={"n0": 4, "lws_x": 8})
    assert error(got, by_definition(wide(x), dense, (1, 1), [(1, 1)] * 2, (1, 1))) == 0


@pytest.mark.parametrize("config", [{"v0": 2}, {"reshape_lhs": 1, "reshape_rhs": 1, "split_k": 2}])
def test_operands_larger_than_a_slab(config, monkeypatch, rng):
    monkeypatch.setattr(sides, "SLAB_BYTES", {"cpu": 9000, "gpu": 9000})
    a, b = side(rng, "float32", (2, 70, 64)), side(rng, "q8_0", (2, 101, 64))
    with runtime.timeline() as events:
        check(a, b, SMALL | config)
    assert [label for label, _ in events].count("kernel") > 8
    assert not b.packed  # it would be a decoded copy


def test_a_weight_is_reshaped_once(rng):
    a, b = side(rng, "float32", (9, 16)), side(rng, "float32", (12, 16))
    for labels in (["pack", "kernel", "transfer"], ["kernel", "transfer"]):
        with runtime.timeline() as events:
            tk.matmul(a, b.T, config=SMALL | {"h0": 1}).numpy()
        assert [label for label, _ in events] == labels
        assert all(event.profile.end >= event.profile.start > 0 for _, event in events)
    tk.add(b, 1, out=b)
    check(a, b, SMALL | {"h0": 1})


def test_float16_sums_are_an_option():
    a = tk.asarray(np.ones((2, 4100), "f2"), device="opencl")
    config = SMALL | {"h0": 1, "accumulator": "float16"}
    assert (tk.matmul(a, a.T, config=config).numpy() == 2048).all()  # where adding 1 stops working


@pytest.mark.parametrize("types", ["float32 float32", "uint8 uint8", "bfloat16 bfloat16"])
def test_long_sums_stay_accurate(types, rng):
    check(*(side(rng, dtype, (17, 16384)) for dtype in types.split()))


def test_the_largest_codes_sum_exactly():
    a = tk.asarray(np.full((17, 30001), 255, "u1"), device="opencl")
    assert ((a @ a.T).numpy() == 30001 * 255**2).all()


@pytest.mark.parametrize("shape", [(1, 3_000_000), (70_000, 3)])
def test_grids_past_65535_groups(shape, gpu, rng):
    a, b = side(rng, "float32", (*shape, 2)), side(rng, "float32", (shape[0], 2, 2))
    check(a, b, SMALL | {"strategy": "local"})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"strategy": "fastest"}, "it takes native, reshaped_rhs_only"),
        ({"strategy": "native", "h0": 2}, "unknown config parameter 'h0'"),
        ({"n0": 5}, "n0=5"),
        ({"lws_x": 1024, "lws_y": 1024}, "work-group of 1024 x 1024"),
        ({"strategy": "local", "m0": 16, "k0": 64, "lws_x": 1, "lws_y": 256}, "local memory"),
        ({"strategy": "native", "m0": 16, "n0": 64, "k0": 64}, "too long to compile"),
        ({"export_to_cl_image_rhs": 1, "n0": 3}, "multiple of 4|no images"),
        ({"strategy": "vector", "reshape_rhs": 1}, "reshape_rhs=1"),
    ],
)
def test_invalid_configs_never_launch(config, message, gpu, rng):
    a = side(rng, "float32", (20, 20))
    with runtime.timeline() as events, pytest.raises(BadConfig, match=message):
        tk.matmul(a, a, config=config)
    assert not events
