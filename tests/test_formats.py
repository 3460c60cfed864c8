"""Decoding block formats, and users' own formats."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import toolkit as tk
from golden import cases

GGML = cases("ggml") | {"q2_0": cases("quantizers")["q2_0"]}
DECODED = [name for name, case in GGML.items() if "random_blocks" in case]
X = np.random.default_rng(0).standard_normal((11, 512)).astype("f4")


def check_decoding(name, device="cpu"):
    case = GGML[name]
    blocks = case["random_blocks"]
    got = tk.frombuffer(blocks, name, case["random_decoded"].shape, device=device).numpy()
    np.testing.assert_array_equal(got.view("u4"), case["random_decoded"].view("u4"))


@pytest.mark.parametrize("name", GGML)
def test_sizes_are_ggmls(name):
    format, meta = tk.dtype(name), GGML[name].meta
    ours = format.ggml_type, format.block_size, format.block_bytes
    assert ours == (meta["type_id"], meta["block_size"], meta["block_bytes"])


@pytest.mark.parametrize("name", DECODED)
def test_decoding_gives_ggmls_bits(name, device):
    check_decoding(name, device)


@pytest.mark.parametrize("name", ["q5_k", "iq4_xs", "tq1_0", "nvfp4", "iq2_s"])
def test_decoding_on_every_instruction_set(name, each_isa):
    check_decoding(name)


def test_mxint8_is_a_power_of_two_times_sixty_fourths():
    groups = X.reshape(-1, 32).astype("f8")
    step = 2.0 ** np.floor(np.log2(abs(groups).max(axis=1, keepdims=True))) / 64
    want = np.clip(np.rint(groups / step), -127, 127) * step
    np.testing.assert_array_equal(tk.quantize(X, "mxint8").numpy(), want.reshape(X.shape))


OWN = {
    "signs": dict(bits=1, group=16),
    "offset": dict(bits=3, group=64, scale="bf16", offset=True),
    "powers": dict(bits=7, group=16, scale="e8m0"),
    "bytes": dict(bits=8, scale=np.float32, offset=True),
    "small_scales": dict(bits=6, scale="float8_e4m3fn"),
    "book": dict(codebook=[0.3, -1, -0.3, 0, 1], group=128),
}


def unpacked(tensor, bits, group=32, scale="float16", offset=False, codebook=None):
    """Each block's scale and offset, codes and levels, by the layout that the manual gives."""
    blocks = np.frombuffer(tensor.tobytes(), "u1").reshape(tensor.size // group, -1)
    type = np.dtype(ml_dtypes.float8_e8m0fnu) if scale == "e8m0" else tk.dtype(scale).numpy
    at, low, codes = type.itemsize * (1 + offset), 0, 0
    header = blocks[:, :at].copy().view(type).astype("f4")
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        size = group * width // 8
        plane = blocks[:, at : at + size].reshape(len(blocks), -1, 1, min(16, size))
        layers = plane >> np.arange(0, 8, width)[:, None] & 2**width - 1
        codes, at, low = codes + (layers.reshape(-1, group) << low), at + size, low + width
    levels = np.arange(2**bits) - (0 if offset else 2 ** (bits - 1))
    levels = codebook or ([-1, 1] if bits == 1 and not offset else levels)
    return header[:, :1], header[:, 1:] if offset else 0, codes, np.array(levels, "f4")


@pytest.mark.parametrize("name", OWN)
def test_own_format_stores_each_value_at_its_nearest_level(name):
    options = {"bits": 3} | OWN[name]
    tensor = tk.quantize(X, tk.block_format(name, **OWN[name]))
    scale, offset, codes, levels = unpacked(tensor, **options)
    np.testing.assert_array_equal(
        tensor.numpy().reshape(codes.shape), scale * levels[codes] + offset
    )
    x = X.reshape(codes.shape)
    nearest = abs(scale * levels[:, None, None] + offset - x).min(axis=0)
    np.testing.assert_allclose(abs(tensor.numpy() - X).ravel(), nearest.ravel(), atol=1e-5)
    assert np.std(tensor.numpy() - X) < 3 / len(levels)
    assert tensor.dtype.bits == 8 * tensor.nbytes / X.size


def test_own_format_can_restate_a_builtin():
    ours = tk.quantize(X, tk.block_format(bits=4), effort=2)
    assert ours.tobytes() == tk.quantize(X, "q4_0", effort=2).tobytes()


def test_own_format_gets_every_kernel(device):
    w = tk.quantize(tk.asarray(X, device=device), tk.block_format("offset", **OWN["offset"]))
    values = w.to("cpu").numpy()
    assert np.std(values - X) < 0.19
    np.testing.assert_array_equal(w.numpy(), values)
    np.testing.assert_allclose((X[:3] @ w.T).numpy(), X[:3] @ values.T.astype("f8"), atol=1e-3)


def test_own_formats_are_saved_with_their_definitions(tmp_path):
    tensors = {name: tk.quantize(X, tk.block_format(name, **OWN[name])) for name in OWN}
    tk.save(tmp_path / "own.safetensors", tensors)
    loaded = tk.load(tmp_path / "own.safetensors")
    for name, tensor in tensors.items():
        for copy in loaded[name], pickle.loads(pickle.dumps(tensor)):
            assert (copy.dtype, copy.tobytes()) == (tensor.dtype, tensor.tobytes())
    with pytest.raises(TypeError, match="save to .safetensors"):
        tk.save(tmp_path / "own.gguf", tensors)


def test_redefining_a_name_reuses_no_kernel():
    for codebook in [-1, 1], [-1, 3]:
        format = tk.block_format("mine", codebook=codebook)
        block = np.float16(2).tobytes() + bytes([255] * 4)
        assert (tk.frombuffer(block, format, [32]).numpy() == 2 * codebook[1]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "bits is an integer"),
        (dict(bits=9), "from 1 to 8"),
        (dict(bits=4, group=24), "group is one of"),
        (dict(bits=4, scale="int8"), "scale is one of"),
        (dict(bits=4, scale="e8m0", offset=True), "needs a sign"),
        (dict(bits=4, offset="float16"), "True or False"),
        (dict(bits=1, codebook=[1, 2, 3]), "address 2 levels"),
        (dict(codebook=[1, 1]), "not all equal"),
        (dict(codebook=[0, np.nan]), "largest magnitude"),
        (dict(codebook="abc"), "list of numbers"),
        (dict(name="Q4_0", bits=4), "already names"),
        (dict(name="a b", bits=4), "letters, digits"),
    ],
)
def test_bad_definitions_are_refused(options, message):
    with pytest.raises(tk.ToolkitError, match=message):
        tk.block_format(**options)
