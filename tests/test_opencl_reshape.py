"""The reshaped layouts, against Arm Compute Library's definition."""

import itertools

import numpy as np
import pytest
from products import operand

import toolkit as tk

# Values 1 to 15, in blocks of 2 x 2 and lines of two blocks; keyed by transpose and interleave.
LHS = {
    (0, 0): "1 2 4 5 7 8 10 11 3 0 6 0 9 0 12 0   13 14 0 0 0 0 0 0 15 0 0 0 0 0 0 0",
    (0, 1): "1 2 7 8 4 5 10 11 3 0 9 0 6 0 12 0   13 14 0 0 0 0 0 0 15 0 0 0 0 0 0 0",
    (1, 0): "1 4 2 5 7 10 8 11 3 6 0 0 9 12 0 0   13 0 14 0 0 0 0 0 15 0 0 0 0 0 0 0",
    (1, 1): "1 4 7 10 2 5 8 11 3 6 9 12 0 0 0 0   13 0 0 0 14 0 0 0 15 0 0 0 0 0 0 0",
}
RHS = {
    (0, 0): "1 2 6 7 3 4 8 9 11 12 0 0 13 14 0 0   5 0 10 0 0 0 0 0 15 0 0 0 0 0 0 0",
    (0, 1): "1 2 3 4 6 7 8 9 11 12 13 14 0 0 0 0   5 0 0 0 10 0 0 0 15 0 0 0 0 0 0 0",
    (1, 0): "1 6 2 7 3 8 4 9 11 0 12 0 13 0 14 0   5 10 0 0 0 0 0 0 15 0 0 0 0 0 0 0",
    (1, 1): "1 6 3 8 2 7 4 9 11 0 13 0 12 0 14 0   5 10 0 0 0 0 0 0 15 0 0 0 0 0 0 0",
}


@pytest.mark.oclgrind
@pytest.mark.parametrize(("transpose", "interleave"), LHS)
def test_the_worked_examples(transpose, interleave, device):
    values = tk.asarray(np.arange(1, 16, dtype="f4"), device=device)
    for reshape, shape, layouts in ((tk.reshape_lhs, (5, 3), LHS), (tk.reshape_rhs, (3, 5), RHS)):
        got = reshape(values.reshape(shape), 2, 2, 2, interleave=interleave, transpose=transpose)
        want = np.array(layouts[transpose, interleave].split(), "f4").reshape(2, 16)
        np.testing.assert_array_equal(got.numpy(), want, strict=True)


def by_formula(side, p0, k0, together, interleave, k_fastest):
    batches, size, depth = side.shape
    shape = batches, -(-size // (p0 * together)), p0 * k0 * together * -(-depth // k0)
    result = np.zeros(shape, side.dtype)
    for p, k in itertools.product(range(size), range(depth)):
        row, g = divmod(p // p0, together)
        r, c, w = (p % p0, k % k0, k0) if k_fastest else (k % k0, p % p0, p0)
        within = (r * together + g) * w + c if interleave else g * p0 * k0 + r * w + c
        result[:, row, k // k0 * p0 * k0 * together + within] = side[:, p, k]
    return result


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "int64"])
def test_bits_move_by_the_formula(dtype, device):
    rng = np.random.default_rng(tk.dtype(dtype).bits)
    bits = rng.bytes(2 * 37 * 21 * tk.dtype(dtype).block_bytes)  # among them, every kind of NaN
    x = tk.frombuffer(bits, dtype, (2, 37, 21), device=device)
    for left in (True, False):
        sizes = *rng.choice([2, 3, 4, 8, 16], 2), rng.integers(1, 5)
        interleave, transpose = rng.integers(0, 2, 2)
        reshape = tk.reshape_lhs if left else tk.reshape_rhs
        got = reshape(x, *sizes, interleave=interleave, transpose=transpose)
        side = x.codes() if left else x.codes().swapaxes(1, 2)
        assert (got.dtype, got.device) == (x.dtype, x.device)
        want = by_formula(side, *sizes, interleave, left != transpose)
        np.testing.assert_array_equal(got.codes(), want, strict=True)


def test_padding_is_code_zero_and_the_scale_stays(device):
    dtype = tk.affine("uint8", scale=0.5, zero_point=3)
    got = tk.reshape_lhs(tk.frombuffer([[7]], dtype, (1, 1), device=device), 2, 1)
    assert (got.codes().tolist(), got.numpy().tolist()) == ([[7, 0]], [[2, -1.5]])


@pytest.mark.parametrize(("shape", "result"), [((0, 5), (0, 16)), ((3, 0), (2, 0))])
def test_nothing_to_move(shape, result, device):
    assert tk.reshape_lhs(tk.asarray(np.ones(shape), device=device), 2, 4).shape == result


def test_bad_input():
    rng, x = np.random.default_rng(0), np.ones((4, 4), "f4")
    for message, call in {
        "m0 is at least 1": lambda: tk.reshape_lhs(x, 0, 4),
        "h0 is an integer": lambda: tk.reshape_rhs(x, 4, 4, 1.5),
        "transpose is True or False": lambda: tk.reshape_rhs(x, 4, 4, transpose="no"),
        "takes a matrix": lambda: tk.reshape_lhs(x[0], 4, 4),
        "whole bytes": lambda: tk.reshape_lhs(operand(rng, "int4", (4, 4)), 4, 4),
        "scales cannot": lambda: tk.reshape_lhs(tk.quantize(x, tk.affine("int8", axis=0)), 2, 2),
        "would pad": lambda: tk.reshape_lhs(x, 4, 4, 10**12),
    }.items():
        with pytest.raises(tk.ToolkitError, match=message):
            call()
