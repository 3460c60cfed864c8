"""Quantizing for the least error of a layer's output."""

import pickle

import gguf
import numpy as np
import pytest

import toolkit as tk
from golden.make_quantizers import DATA
from toolkit.backends.cpu import runtime
from toolkit.ops import calibration

RNG = np.random.default_rng(0)
MIXING = RNG.standard_normal((256, 256)) / np.arange(1, 257)[:, None] ** 0.7
SEEN, UNSEEN = (RNG.standard_normal((2, 4096, 256)) @ MIXING).astype("f4")
W = RNG.standard_normal((43, 256)).astype("f4")
HESSIAN = tk.Hessian.of(SEEN)


def damage(got, w=W, x=UNSEEN):
    return np.linalg.norm(x.astype("f8") @ (np.asarray(got, "f8") - w).T) ** 2


def gain(dtype, w=W, seen=SEEN, unseen=UNSEEN, **options):
    """The output's squared error on other inputs, over that of importance weighting."""
    weighted = tk.quantize(w, dtype, importance=np.square(seen, dtype="f8").mean(axis=0))
    got = tk.quantize(w, dtype, calibration=seen, **options)
    assert got.shape == w.shape
    return damage(got, w, unseen) / damage(weighted, w, unseen)


@pytest.mark.parametrize(
    "dtype",
    ["q4_0", "q5_1", "q8_0", "q2_k", "q4_k", "q6_k", "iq4_nl", "tq2_0", "nvfp4", "float8_e4m3fn"]
    + ["int8", tk.affine("uint4", group=64), tk.affine("int4", axis=0, symmetric=True)],
    ids=str,
)
def test_error_falls_on_unseen_inputs(dtype):
    assert gain(dtype) < 0.5


@pytest.mark.parametrize(
    ("layer", "most"), [("gate_proj", 0.95), ("v_proj", 0.9), ("down_proj", 1)]
)
def test_real_layers_with_fewer_samples_than_columns(layer, most):
    with np.load(DATA / "smollm2.npz") as layers:
        w, x = layers[f"{layer}.weight"][:128].astype("f4"), layers[f"{layer}.input"]
    assert gain("q4_0", w, x[:96], x[96:]) < most


def test_effort_0_is_gptq():
    """The paper's rule, by the inverse Hessian, in the order of the factor."""
    dtype, hessian = tk.affine("int8", scale=0.25), tk.Hessian.of(SEEN, damping=0)
    order = hessian.factored(dtype).order
    x, want = SEEN[:, order].astype("f8"), W[:, order].astype("f8")
    inverse = np.linalg.inv(x.T @ x + 0.005 * (x**2).sum(axis=0).mean() * np.eye(256))
    for j in range(256):
        error = want[:, j] - np.rint(want[:, j] / 0.25) * 0.25
        want[:, j:] -= np.outer(error, inverse[j, j:] / inverse[j, j])
        assert hessian.costs(dtype)[order[j]] == pytest.approx(1 / inverse[j, j], rel=1e-3)
        inverse -= np.outer(inverse[j], inverse[j]) / inverse[j, j]
    got = tk.quantize(W, dtype, calibration=hessian, effort=0).numpy()[:, order]
    assert np.isclose(got, want).all(axis=1).mean() > 0.9  # a near tie sends a row another way


def test_effort_lowers_the_error():
    w = np.random.default_rng(1).standard_normal((1024, 256)).astype("f4")
    errors = [damage(tk.quantize(w, "q4_0", calibration=HESSIAN, effort=e), w) for e in range(3)]
    assert errors[0] > errors[1] > errors[2]


def test_blocks_are_ordinary():
    tensor = tk.quantize(W, "q4_k", calibration=HESSIAN)
    blocks = np.frombuffer(tensor.tobytes(), "u1").reshape(len(W), -1)
    assert (gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_K) == tensor.numpy()).all()


def test_a_ready_hessian_stands_for_its_inputs():
    x = SEEN.astype("f8")
    ready = pickle.loads(pickle.dumps(tk.Hessian(x.T @ x, samples=len(x))))
    want = damage(tk.quantize(W, "q4_0", calibration=SEEN.reshape(4, -1, 256)))
    assert damage(tk.quantize(W, "q4_0", calibration=ready)) == pytest.approx(want, rel=0.02)


def test_rows_are_independent_of_threads_order_and_slabs(monkeypatch):
    w, before = np.tile(W, (32, 1)), runtime.threads()
    want = tk.quantize(W, "q4_0", calibration=HESSIAN).tobytes() * 32
    monkeypatch.setattr(calibration, "_SCRATCH_BYTES", 1)
    try:
        for threads, view in (1, w), (3, np.asfortranarray(w.reshape(2, -1, 256))):
            tk.set_threads(threads)
            assert tk.quantize(view, "q4_0", calibration=HESSIAN).tobytes() == want
    finally:
        tk.set_threads(before)


def test_every_device(device):
    w, x = W[:, :64], SEEN[:, :64]
    want = damage(tk.quantize(w, "q4_0", calibration=x, effort=0), w, x)
    got = tk.quantize(tk.asarray(w, device=device), "q4_0", calibration=x, effort=0)
    assert got.device.startswith(device)
    assert damage(got.to("cpu"), w, x) == pytest.approx(want, rel=0.02)


def test_rows_of_any_length_for_affine_types():
    assert gain("int8", W[:, :255], SEEN[:, :255], UNSEEN[:, :255]) < 0.5
    assert tk.quantize(W[0], "int8", calibration=HESSIAN).shape == (256,)
    assert tk.quantize(W[:0], "q4_0", calibration=HESSIAN).shape == (0, 256)


@pytest.mark.parametrize("dead", [slice(3, 256, 7), slice(32, 96), slice(None)], ids=str)
def test_dead_columns_stay_near_their_weights(dead):
    x = SEEN.copy()
    x[:, dead] = 0
    errors = (
        q.numpy() - W for q in (tk.quantize(W, "q4_0", calibration=x), tk.quantize(W, "q4_0"))
    )
    ours, plain = (np.std(each[:, dead]) for each in errors)
    assert ours < 1.3 * plain


def test_one_sample_does_no_harm():
    assert gain("q4_0", seen=SEEN[:1]) < 1


@pytest.mark.parametrize("factor", [2.0**-100, 2.0**100])
def test_the_inputs_scale_does_not_matter(factor):
    want = tk.quantize(W, "q4_0", calibration=HESSIAN).tobytes()
    assert tk.quantize(W, "q4_0", calibration=SEEN * np.float32(factor)).tobytes() == want


@pytest.mark.parametrize(
    "dtype", ["q4_0", "q5_1", "q4_k", "q6_k", tk.affine("int8", axis=0)], ids=str
)
def test_degenerate_rows(dtype):
    w = np.repeat(np.array([[0], [1e-38], [5], [-5]], "f4"), 256, axis=1)
    got = tk.quantize(w, dtype, calibration=HESSIAN).numpy()
    assert not got[0].any()
    # Feedback may move a value by one of q6_k's 31 or 32 steps, from a scale that is rounded too.
    np.testing.assert_allclose(got, w, rtol=1.5 / 31, atol=1e-37)


def spoiled(array, value):
    array = array.copy()
    array[5, 40] = value
    return array


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        (spoiled(W, np.nan), dict(calibration=SEEN), r"\[5, 40\] is nan"),
        (spoiled(W, 1e7), dict(calibration=SEEN), r"\[5, 40\].*overflows its scale"),
        (W, dict(calibration=spoiled(SEEN, np.inf)), "sample 5 has inf in column 40"),
        (W, dict(calibration=SEEN[:, :32]), "last axis must match"),
        (W[:, :32], dict(calibration=HESSIAN), "last axis must match"),
        (W, dict(calibration=SEEN[:0]), "at least one sample"),
        (W, dict(calibration=SEEN, importance=np.ones(256)), "give it or importance"),
    ],
)
def test_bad_calibration_is_refused(w, options, message):
    with pytest.raises(ValueError, match=message):
        tk.quantize(w, "q4_0", **options)


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (SEEN, {}, "square"),
        (abs(SEEN[:256]), {}, "symmetric"),
        ([[1, 3], [3, 1]], {}, "positive semidefinite"),
        ([[np.nan]], {}, "NaN"),
        ([[1]], dict(damping=-1), "damping is"),
        ([[1]], dict(samples=0), "samples is"),
    ],
)
def test_bad_hessians_are_refused(matrix, options, message):
    with pytest.raises(ValueError, match=message):
        tk.Hessian(matrix, **options).costs("int8")
