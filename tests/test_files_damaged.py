"""Bad files and failing writes give clear errors, and lose nothing."""

import json
import os
import pickle
import resource
import signal
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import toolkit as tk

A = np.arange(64, dtype="f4").reshape(2, 32)
Q = tk.frombuffer(bytes(36), "q4_0", (2, 32))
AFFINE = tk.frombuffer(bytes(4), tk.affine("int4", scale=[1, 2], axis=0), (2, 4))
WRITERS = {
    "t.npy": lambda path: tk.save(path, tk.frombuffer(bytes(4), "int4", (2, 4))),
    "t.npz": lambda path: tk.save(path, {"a": A[0, :4], "b": A > 1}),
    "deflated.npz": lambda path: np.savez_compressed(path, a=A),
    "t.safetensors": lambda path: tk.save(path, {"a": A[0, :4], "q": Q, "i": AFFINE}),
    "t.gguf": lambda path: tk.save(
        path, {"q": Q, "a": A[0, :8]}, metadata={"s": ["a", "b"], "n": [[1], [2]], "x": 1.0}
    ),
}


def read_all(path):
    loaded = tk.load(path)
    with np.errstate(all="ignore"):
        return [t.numpy() for t in ([loaded] if isinstance(loaded, tk.Tensor) else loaded.values())]


def mutations(data, count):
    rng = np.random.default_rng(0)
    extremes = [b"\xff" * 8, struct.pack("<Q", 2**40), b"\xff\xff\xff\x7f", b"9999999", b"\0", b"-"]
    for _ in range(count):
        at = rng.integers(len(data))
        patch = extremes[rng.integers(len(extremes))] if rng.random() < 0.5 else rng.bytes(1)
        yield data[:at] + patch + data[at + len(patch) * (rng.random() < 0.9) :]


@pytest.mark.parametrize("name", WRITERS)
def test_a_mutated_file_loads_or_raises_a_toolkit_error(name, tmp_path):
    path, refused = tmp_path / name, 0
    WRITERS[name](path)
    read_all(path)
    tracemalloc.start()
    try:
        for data in mutations(path.read_bytes(), int(os.environ.get("MUTATIONS", 300))):
            path.write_bytes(data)
            try:
                read_all(path)
            except tk.ToolkitError as error:
                refused += 1
                assert name in str(error)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert refused > 100


@pytest.mark.parametrize("name", WRITERS)
def test_every_truncation_is_refused_on_opening(name, tmp_path):
    path = tmp_path / name
    WRITERS[name](path)
    for size in range(path.stat().st_size - 1, 0, -1):
        os.truncate(path, size)
        with pytest.raises(tk.ToolkitError, match="truncated|does not start"):
            tk.load(path)


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (pickle.dumps({"w": 1}), "pickle"),
        (b"a,b\n1,2\n", "not a .npy"),
        (b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 4, 2**60), "needs 4,611,686"),
    ],
)
def test_a_foreign_or_lying_file_is_named(data, cause, tmp_path):
    (tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(OSError, match=cause):
        tk.load(tmp_path / "model.gguf")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_pickles_are_never_loaded_and_spoil_only_themselves(tmp_path):
    np.savez(tmp_path / "t.npz", trap=np.array([Trap()]), text=np.array(["a"]), a=A)
    loaded = tk.load(tmp_path / "t.npz")
    np.testing.assert_array_equal(loaded["a"].numpy(), A)
    for name, cause in [("trap", "pickle"), ("text", "no dtype")]:
        with pytest.raises(ValueError, match=cause):
            loaded[name]
    with zipfile.ZipFile(tmp_path / "model.bin", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(Trap()))
    with pytest.raises(ValueError, match="PyTorch pickle"):
        tk.load(tmp_path / "model.bin")


def test_a_newer_description_is_refused(tmp_path):
    safetensors.numpy.save_file({"a": A}, tmp_path / "t.safetensors", {"toolkit": '{"version": 2}'})
    with pytest.raises(ValueError, match="newer release"):
        tk.load(tmp_path / "t.safetensors")


@pytest.mark.parametrize("copy", [True, False])
def test_a_file_rewritten_in_place_is_not_misread(copy, tmp_path):
    tk.save(tmp_path / "t.gguf", {"a": A})
    loaded = tk.load(tmp_path / "t.gguf", copy=copy)
    (tmp_path / "t.gguf").write_bytes(b"GGUF")
    with pytest.raises(OSError, match="load it again"):
        loaded["a"]


def test_wrong_paths_and_names(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    tk.save(tmp_path / "t.gguf", {"blk.1.w": A})
    for error, cause, call in [
        (FileNotFoundError, "gone.npy", lambda: tk.load(tmp_path / "gone.npy")),
        (FileNotFoundError, "cannot write", lambda: tk.save(tmp_path / "no" / "t.npy", A)),
        (FileNotFoundError, "no safetensors file", lambda: tk.load(tmp_path)),
        (OSError, "regular file", lambda: tk.load(tmp_path / "pipe")),
        (OSError, "too long", lambda: tk.load(tmp_path / ("a" * 300))),
        (ValueError, "null character", lambda: tk.save("a\0.npy", A)),
        (TypeError, "a path is", lambda: tk.save(A, "t.npy")),
        (ValueError, "must end in", lambda: tk.save(tmp_path / "t.pt", {"a": A})),
        (KeyError, "blk.1.w", lambda: tk.load(tmp_path / "t.gguf")["blk1.w"]),
    ]:
        with pytest.raises(error, match=cause) as caught:
            call()
        assert isinstance(caught.value, tk.ToolkitError)


@pytest.mark.parametrize(
    "name, tensors, metadata, cause",
    [
        ("t.npy", Q, None, "no place for the scales"),
        ("t.npy", {"a": A}, None, "one tensor"),
        ("t.npz", {"a": A, "i": AFFINE}, None, "scales of 'i'"),
        ("t.npz", {"a": A}, {"k": "v"}, "no place for metadata"),
        ("t.npz", {1: A}, None, "are strings"),
        ("t.npz", {"a\0b": A}, None, "cannot hold"),
        ("t.gguf", A, None, "by name"),
        ("t.gguf", {"a": A > 1}, None, "no type for 'a'"),
        ("t.gguf", {"a" * 64: A}, None, "63 bytes"),
        ("t.gguf", {"a": A, "q": Q.T}, None, "transpose it back"),
        ("t.gguf", {"a": A}, {"k": [1, "a"]}, "lists of one type"),
        ("t.gguf", {"a": A}, {"k": None}, "lists of one type"),
        ("t.gguf", {"a": A}, {"k": "\ud800"}, "surrogate"),
        ("t.gguf", {"a": A}, {"general.alignment": 24}, "power of two"),
        ("t.safetensors", {"a": "text"}, None, "cannot save 'a'"),
        ("t.safetensors", {"q": Q.T}, None, "'q'.*transpose it back"),
        ("t.safetensors", {"a": A}, {"k": "\udc80"}, "surrogate"),
        ("t.safetensors", {"a": A}, {"k": 1}, "only strings"),
        ("t.safetensors", {"i": AFFINE, "i:scale": A}, None, "rename"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(name, tensors, metadata, cause, tmp_path):
    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(tk.ToolkitError, match=cause):
        tk.save(tmp_path / name, tensors, metadata=metadata)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("name", ["t.npy", "t.npz", "t.safetensors", "t.gguf"])
def test_a_full_disk_leaves_the_old_file_whole(name, tmp_path):
    (tmp_path / name).write_bytes(b"old")
    large, limits = np.zeros(1 << 22, "f4"), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (large.nbytes // 2, limits[1]))
    try:
        with pytest.raises(tk.ToolkitError, match="cannot write .*too large"):
            tk.save(tmp_path / name, large if name == "t.npy" else {"a": large})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("offsets", [(0, 4, 0, 4), (0, 4, 8, 12), (0, 2, 2, 8), (0, 4, 4, 8.0)])
def test_safetensors_must_fill_their_file_as_the_library_demands(offsets, tmp_path):
    spans = {"a": offsets[:2], "b": offsets[2:]}
    fields = {n: {"dtype": "F32", "shape": [1], "data_offsets": at} for n, at in spans.items()}
    header = json.dumps(fields).encode()
    data = struct.pack("<Q", len(header)) + header + bytes(int(offsets[-1]))
    (tmp_path / "t.safetensors").write_bytes(data)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    with pytest.raises(tk.ToolkitError, match="header is not valid"):
        tk.load(tmp_path / "t.safetensors")


@pytest.mark.parametrize("offset", [224, 252])
def test_gguf_tensors_that_overlap_or_are_misaligned_are_refused(offset, tmp_path):
    tk.save(path := tmp_path / "t.gguf", {"a": A, "b": A})
    old, new = (struct.pack("<QQIQ", 32, 2, 0, n) for n in (256, offset))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(tk.ToolkitError, match="'b' is misaligned, or overlaps"):
        tk.load(path)


def test_a_false_length_in_a_vast_file_is_not_followed(tmp_path):
    path = tmp_path / "t.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**28))
    os.truncate(path, 2**32)
    with pytest.raises(tk.ToolkitError, match="header is over"):
        tk.load(path)
    with pytest.raises(tk.ToolkitError, match="may have 1,048,576"):
        tk.read_shapes(path)
