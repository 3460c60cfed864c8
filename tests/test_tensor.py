"""Tensors: their storage, their views, and moves between devices and processes."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from scalars import SCALARS, same

import toolkit as tk
from toolkit.backends import host

A = np.random.default_rng(0).uniform(0, 6, (4, 6, 32)).astype("f4")
SCALES = np.random.default_rng(1).uniform(0.1, 1, (4, 6, 32))
ELEMENT_TYPES = {
    "float32": "float32",
    "int4": "int4",
    "fp6": "float6_e2m3fn",
    "per tensor": tk.affine("uint8", scale=0.1, zero_point=3),
    "per channel": tk.affine("int8", scale=SCALES[0, :, 0], zero_point=np.arange(6), axis=1),
    "per group": tk.affine("uint4", scale=SCALES[..., :4], group=8),
    "groups of rows": tk.affine("int8", scale=SCALES[:, :2], axis=1, group=3),
}
TYPES = ELEMENT_TYPES | {"blocks": "q4_1"}


def tensor(kind):
    return tk.asarray(A, TYPES[kind], device="reference")


def test_attributes():
    w = tk.asarray(A, "q4_0")
    assert (w.shape, w.ndim, w.size, len(w), w.device) == ((4, 6, 32), 3, 768, 4, "cpu")
    assert w.nbytes == len(w.tobytes()) == 24 * 18
    assert repr(w) == "Tensor(shape=(4, 6, 32), dtype=q4_0, device='cpu')"
    assert [row.shape for row in w] == [(6, 32)] * 4
    one = tk.asarray([2.5], "bfloat16")
    assert (float(one), int(one), bool(one), one.tolist()) == (2.5, 2, True, [2.5])


def test_a_tensor_owns_its_memory_unless_it_borrows():
    for size in (9, 2**18):
        a = np.zeros(size, "f4")
        owners = tk.asarray(a), tk.frombuffer(a, "float32", size), tk.asarray(a, copy=False) + 0
        borrowers = tk.asarray(a, copy=False), tk.frombuffer(a, "float32", size, copy=False)
        a[-1] = 1
        assert [x[-1].item() for x in owners + borrowers] == [0, 0, 0, 1, 1]
        with pytest.raises(ValueError, match="WRITEABLE"):
            owners[0].numpy().flags.writeable = True


def test_memory_is_reused_only_when_no_view_is_left():
    a = np.ones(2**16, "f4")
    views = [(x := tk.add(a, 1)).numpy()[5:], tk.add(a, 2)[::2], tk.add(a, 3).codes().view("f4")]
    address = x.buffers[0].ctypes.data
    del x
    for _ in range(20):
        tk.negative(a)
    assert [np.unique(view).tolist() for view in views] == [[2], [3], [4]]
    del views
    assert address in [each.buffers[0].ctypes.data for each in [tk.abs(a) for _ in range(8)]]


def test_kept_memory_is_bounded():
    for megabytes in (*range(1, 12), 100, 120, 140, 300):
        host.allocate("cpu", megabytes << 20)
        assert sum(len(block) for block, _ in host._kept.values()) <= host.KEPT_BYTES


def test_narrow_codes_are_packed_lowest_bits_first(device):
    assert tk.asarray([1, -2, 7], "int4", device=device).tobytes() == bytes([0xE1, 0x07])
    six = tk.frombuffer([1, 2, 3, 63, 5], "fp6e2m3", 5, device=device)
    assert six.tobytes() == (1 + (2 << 6) + (3 << 12) + (63 << 18) + (5 << 24)).to_bytes(
        4, "little"
    )
    assert six[::-2].codes().tolist() == [5, 3, 1]


@pytest.mark.parametrize("dtype", SCALARS)
def test_bytes_codes_and_arrays_round_trip(dtype):
    x = tk.asarray(A[0, :3, :7], dtype, device="reference")
    rebuilt = [tk.frombuffer(stored, dtype, (3, 7)) for stored in (x.tobytes(), x.codes())]
    for each in (*rebuilt, tk.asarray(x.numpy(), dtype, device="reference")):
        assert each.tobytes() == x.tobytes()


@pytest.mark.parametrize("kind", ELEMENT_TYPES)
@given(data=st.data())
def test_views_hold_what_numpys_do(kind, data):
    x = tensor(kind)
    a = x.numpy()
    for _ in range(2):
        order = data.draw(st.permutations(range(a.ndim)))
        x, a = x.transpose(order), a.transpose(order)
        key = data.draw(basic_indices(a.shape, allow_newaxis=True))
        x, a = x[key], np.asarray(a[key])
        same(x, a)


@pytest.mark.parametrize("kind", TYPES)
def test_rows_reshapes_and_copies(kind):
    x = tensor(kind)
    a = x.numpy()
    same(x[[3, 0, -1]], a[[3, 0, -1]])
    same(x[np.array([True, False, False, True])], a[::3])
    same(x[::-1, 3:].reshape(2, 2, -1, 32), a[::-1, 3:].reshape(2, 2, -1, 32))
    for view, want in ((x, a), (x.T, a.T), (x[1:3, ::2], a[1:3, ::2])):
        for twin in (pickle.loads(pickle.dumps(view)), copy.deepcopy(view)):
            same(twin, want)
            assert twin.device == "reference" and twin.dtype == view.dtype
            assert not np.shares_memory(twin.buffers[0], x.buffers[0])


@pytest.mark.parametrize("kind", TYPES)
def test_views_move_between_devices(kind, opencl):
    x = tensor(kind)
    for pick in (lambda t: t[2:, ::-2].T, lambda t: t[:0]):
        for moved in (
            pick(x).to(opencl),
            pick(x.to(opencl)),
            pickle.loads(pickle.dumps(pick(x.to(opencl)))),
        ):
            assert moved.device.startswith("opencl:")
            same(moved.to("reference"), pick(x.numpy()))


@pytest.mark.parametrize("kind", TYPES)
def test_assignment(kind):
    x, a = tensor(kind), A.copy()
    for target in (x, a):
        target[0], target[1, 2:], target[-1, ::5] = 1, A[0, 0], 0
    same(x, tk.asarray(a, TYPES[kind], device="reference").numpy())


W, GROUPS = tk.frombuffer(bytes(72), "q4_0", (2, 64)), tensor("per group")
REFUSALS = [
    (lambda: W[:, 1:33], IndexError, "cuts through the blocks"),
    (lambda: W[2], IndexError, "cannot index"),
    (lambda: W[0, 0, 0], IndexError, "too many"),
    (lambda: W[True], IndexError, "no positions"),
    (lambda: W[[0, 2]], IndexError, "cannot pick"),
    (lambda: W.__setitem__([0], 1), IndexError, "integers and slices"),
    (lambda: tensor("int4").__setitem__(0, 8), ValueError, "-8 to 7"),
    (lambda: W.reshape(8, 16), ValueError, "rows of 16"),
    (lambda: W.reshape(3, -1), ValueError, "cannot reshape"),
    (lambda: W.transpose(0, 0), ValueError, "no order"),
    (lambda: W.T.tobytes(), ValueError, "transpose it back"),
    (lambda: GROUPS.reshape(-1, 4), ValueError, "break up the scales"),
    (lambda: bool(W), ValueError, "np.any"),
    (lambda: W.to("gpu"), ValueError, "unknown device"),
    (lambda: tk.frombuffer(bytes(71), "q4_0", (2, 64)), ValueError, "takes 72 bytes; got 71"),
    (lambda: tk.frombuffer([16], "uint4", 1), ValueError, "from 0 to 15"),
    (lambda: tk.frombuffer("text", "uint8", 4), TypeError, "bytes or an array"),
    (lambda: tk.frombuffer(b"", "uint8", (0, -1)), ValueError, "negative"),
    (lambda: tk.asarray([[1], [2, 3]]), ValueError, "cannot make a tensor"),
    (lambda: tk.asarray([300], "int8"), ValueError, "-128 to 127"),
    (lambda: tk.asarray(A, "float16", copy=False), ValueError, "makes a copy"),
    (lambda: tk.set_threads(0), ValueError, "from 1 to"),
]


@pytest.mark.parametrize(("call", "kind", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_refusals(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, tk.ToolkitError)


def test_views_with_new_axes_pickle():
    q = tk.quantize(np.arange(64.0).reshape(2, 32), "q8_0")
    for view in q[None], q[0][:, None]:
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(view)).numpy(), view.numpy())
    assert not pickle.loads(
        pickle.dumps(tk.affine("int8", scale=[1], axis=0))
    ).scale.flags.writeable


def test_rows_of_packed_codes():
    codes = np.arange(24, dtype="i1").reshape(4, 6) % 16 - 8
    tensor = tk.asarray(codes, "int4")
    for pick in (lambda a: a[[3, 0]]), (lambda a: a[1:][[2]]), (lambda a: a[:, 1:4][[1, 2]]):
        np.testing.assert_array_equal(pick(tensor).codes(), pick(codes))


def test_a_list_reaches_uint64_exactly():
    assert tk.asarray([2**63 + 1, 1], "uint64").tolist() == [2**63 + 1, 1]


def test_assignment_drops_leading_axes_of_one():
    tensor = tk.asarray(np.zeros((2, 2)))
    tensor[1] = [[3, 4]]
    assert tensor.tolist() == [[0, 0], [3, 4]]


def test_a_dtype_equals_its_names():
    assert tk.dtype("float32") == "FP32" and tk.dtype("float32") == np.float32
    assert tk.dtype("q4_k") == "Q4_K" and tk.dtype("q4_k") != "q4_0"
    assert tk.affine("uint8", rounding="away") == "QAsymmU8" and tk.affine("uint8") != "qasymmu8"
    assert tk.dtype("int8") != "no such type" and tk.dtype("int8") != tk.affine("int8", scale=1)


@pytest.mark.parametrize("dtype", ["int4", "float6_e3m2fn", "bfloat16", "q8_0", "q5_k", "mxfp4"])
def test_large_tensors_unpack_and_copy_as_small_ones_do(dtype):
    x = tk.asarray(np.random.default_rng(0).uniform(-7, 7, (300, 256)), dtype)
    small = np.concatenate([x[at : at + 100].codes() for at in range(0, 300, 100)])
    same(x.codes(), small)
    same(x[::-1].T.codes(), small[::-1].T)
    same(tk.asarray(x[::-1]).codes(), small[::-1])


def test_a_slice_through_groups_keeps_the_largest_ones_that_fit():
    x = tensor("per group")
    for key, group in (np.s_[..., 4:28], 4), (np.s_[..., 8:10], 2), (np.s_[..., 1:], 1):
        assert x[key].dtype.group == group
        same(x[key], x.numpy()[key])
