"""What is saved comes back exactly, and agrees with each format's own library."""

import json
import os
import pickle
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import toolkit as tk
from golden import tosa_npy_files, tosa_npy_values
from toolkit.dtypes import Block, Scalar
from toolkit.files.gguf import TYPES

KINDS = ["npz", "safetensors", "gguf"]
A = np.arange(24, dtype="f4").reshape(4, 6)


def sample(dtype, shape=(3, 256)):
    """A tensor of random bits."""
    rng, size = np.random.default_rng(0), int(np.prod(shape))
    if dtype.name in ("bool", "int48"):
        return tk.frombuffer(rng.integers(dtype.min, dtype.max + 1, shape), dtype, shape)
    return tk.frombuffer(rng.bytes(dtype.row_size(size)), dtype, shape)


def assert_same(got, want):
    assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_every_dtype_that_a_format_holds_comes_back(kind, copy, tmp_path):
    scalars = [d for d in tk.dtypes() if isinstance(d, Scalar)]
    held = {"npz": scalars, "safetensors": tk.dtypes(), "gguf": TYPES.values()}[kind]
    tensors = {
        f"{d} {shape}": sample(d, shape)
        for d in held
        for shape in [(3, 256), (0, 256)] + ([] if isinstance(d, Block) else [(), (3, 1, 5)])
    }
    tk.save(tmp_path / f"t.{kind}", tensors)
    loaded = tk.load(tmp_path / f"t.{kind}", copy=copy)
    assert list(loaded) == list(tensors)
    for name, tensor in tensors.items():
        assert_same(loaded[name], tensor)
        assert loaded.entries[name][:2] == (tensor.dtype, tensor.shape)


def test_affine_tensors_keep_their_scales(tmp_path):
    rng = np.random.default_rng(1)
    types = [
        tk.affine("QAsymmU8", scale=0.1, zero_point=3),
        tk.affine("int32", scale=rng.random(4) + 1, axis=0, symmetric=True),
        tk.affine("uint4", scale=rng.random((4, 2)) + 1, zero_point=np.eye(4, 2, 0, int), group=3),
    ]
    tensors = {str(i): sample(dtype, (4, 6)) for i, dtype in enumerate(types)}
    tensors |= {"transposed": tensors["2"].T, "sliced": tensors["2"][1:, 1:4]}
    tk.save(tmp_path / "a.safetensors", tensors)
    tk.save(tmp_path / "b.safetensors", tk.load(tmp_path / "a.safetensors"))
    loaded = tk.load(tmp_path / "b.safetensors")
    assert list(loaded) == list(tensors) and loaded.metadata == {}
    for name, tensor in tensors.items():
        assert_same(loaded[name], tensor)
        np.testing.assert_array_equal(loaded[name].numpy(), tensor.numpy())


def test_the_stored_description_of_version_1_still_opens(tmp_path):
    affine = {"affine": "uint4", "axis": 0, "group": None, "symmetric": False, "rounding": "even"}
    notes = {"a": {"dtype": affine, "shape": [2, 2]}, "q": {"dtype": "q8_0", "shape": [32]}}
    arrays = {
        "a": np.uint8([0x21, 0x43]),
        "a:scale": np.float32([0.5, 2]),
        "a:zero_point": np.int32([0, 4]),
        "q": np.uint8([0x00, 0x40, *range(32)]),  # a scale of 2.0
    }
    metadata = {"toolkit": json.dumps({"version": 1, "tensors": notes})}
    safetensors.numpy.save_file(arrays, tmp_path / "t.safetensors", metadata)
    loaded = tk.load(tmp_path / "t.safetensors")
    assert loaded["a"].numpy().tolist() == [[0.5, 1], [-2, 0]]
    assert loaded["q"].numpy().tolist() == list(range(0, 64, 2))


@pytest.mark.parametrize("kind", ["npy", *KINDS])
@pytest.mark.parametrize("array", [A.T, A[:, ::2], A[::-1], A.astype(">f4"), A.tolist()])
def test_memory_order_does_not_matter(kind, array, tmp_path):
    path = tmp_path / f"t.{kind}"
    tk.save(path, array if kind == "npy" else {"a": array})
    loaded = tk.load(path) if kind == "npy" else tk.load(path)["a"]
    np.testing.assert_array_equal(loaded.numpy(), array)


def test_a_tensor_is_saved_from_any_device(device, tmp_path):
    tk.save(tmp_path / "t.npy", tk.asarray(A, device=device).T[1:])
    np.testing.assert_array_equal(np.load(tmp_path / "t.npy"), A.T[1:])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpy_and_the_toolkit_read_each_other(save, tmp_path):
    arrays = {"f": A.T, "big": A.astype(">i2"), "one": np.int64(7), "dir/mask": A > 5}
    save(tmp_path / "a.npz", **arrays)
    tk.save(tmp_path / "b.npz", tk.load(tmp_path / "a.npz"))
    with np.load(tmp_path / "b.npz") as back:
        for name, array in arrays.items():
            np.testing.assert_array_equal(back[name], array)
            assert back[name].dtype.name == array.dtype.name


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_arrays_of_ml_dtypes_as_numpy_saves_them(name, tmp_path):
    values = [0, 1, 6 if name == "uint4" else -3]
    np.save(tmp_path / "t.npy", np.array(values).astype(getattr(ml_dtypes, name)))
    assert tk.load(tmp_path / "t.npy", dtype=name).numpy().astype("f4").tolist() == values


@pytest.mark.parametrize("kind", list(tosa_npy_files()))
def test_files_of_the_tosa_reference_model(kind, tmp_path):
    theirs, values = tosa_npy_files()[kind], tosa_npy_values()[kind]
    (tmp_path / "theirs.npy").write_bytes(theirs)
    tensor = tk.load(tmp_path / "theirs.npy", dtype=kind)
    np.testing.assert_array_equal(tensor.numpy().astype("f8"), values)
    tk.save(tmp_path / "ours.npy", tensor)
    ours = (tmp_path / "ours.npy").read_bytes()
    assert ours[:10] == theirs[:10] and ours[128:] == theirs[128:]
    assert f"'descr': '{tosa_npy_values().meta['descr'][kind]}'".encode() in ours[:128]
    assert np.load(tmp_path / "ours.npy").shape == values.shape


def test_dtype_says_what_bits_mean_and_never_converts(tmp_path):
    path = tmp_path / "t.npz"
    blocks = np.uint8([[0x00, 0x40, *range(32)]])
    np.savez(path, old=np.float32([1.5]), wide=np.int32([-8, 7]), q=blocks, f=np.float32([0.1]))
    types = {"old": "bf16", "wide": "int4", "q": "q8_0", "f": "bf16"}
    loaded = tk.load(path, dtype=types)
    assert loaded["old"].codes().tolist() == [0x3FC0]
    assert loaded["wide"].tobytes() == b"\x78"
    assert loaded["q"].numpy().tolist() == [list(range(0, 64, 2))]
    with pytest.raises(ValueError, match="astype"):
        loaded["f"]
    with pytest.raises(ValueError, match="astype"):
        tk.load(path, dtype={"wide": "float32"})["wide"]
    with pytest.raises(ValueError, match="from 0 to 15"):
        tk.load(path, dtype={"wide": "uint4"})["wide"]
    with pytest.raises(KeyError, match="'wide'"):
        tk.load(path, dtype={"wde": "int4"})


def test_any_nonzero_byte_is_true(tmp_path):
    np.save(tmp_path / "t.npy", np.uint8([0, 1, 2, 255]).view(bool))
    assert tk.load(tmp_path / "t.npy").tobytes() == b"\0\1\1\1"


def test_safetensors_and_the_toolkit_read_each_other(tmp_path):
    arrays = {"mask": A > 5, "steps": np.array(7), "w": A.astype("f2"), "odd": np.uint8([1, 2, 3])}
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors", {"format": "pt"})
    tk.save(tmp_path / "b.safetensors", tk.load(tmp_path / "a.safetensors"))
    with safetensors.safe_open(tmp_path / "b.safetensors", "numpy") as back:
        assert back.metadata() == {"format": "pt"}
        for name, array in arrays.items():
            np.testing.assert_array_equal(back.get_tensor(name), array, strict=True)


def test_shards_open_as_one(tmp_path):
    homes = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
    for name, home in homes.items():
        safetensors.numpy.save_file({name: A + ord(name)}, tmp_path / home)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": homes}), encoding="utf-8-sig")
    for path in (tmp_path, index):
        assert {n: t.numpy()[0, 0] for n, t in tk.load(path).items()} == {"a": 97, "b": 98}
    for home, cause in [("model-1.safetensors", "no such"), ("../x", "outside"), ("gone", "gone")]:
        index.write_text(json.dumps({"weight_map": homes | {"b": home}}))
        with pytest.raises(OSError, match=cause):
            tk.load(index)


def write_with_gguf(path, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_uint8("small", 3)
    writer.add_float64("precise", 0.1)
    writer.add_bool("flag", True)
    writer.add_array("tokens", ["a", "é", ""])
    writer.add_array("nested", [[1, 2], [3]])
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(np.linspace(-1, 1, 192, dtype="f4").reshape(3, 64), q4_0)
    writer.add_tensor("q", blocks, raw_dtype=q4_0)
    writer.add_tensor("a", A[:1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return gguf.dequantize(blocks, q4_0)


def test_a_gguf_is_rewritten_byte_for_byte(tmp_path):
    values = write_with_gguf(tmp_path / "a.gguf")
    loaded = tk.load(tmp_path / "a.gguf")
    np.testing.assert_array_equal(loaded["q"].numpy(), values)
    assert loaded.metadata["tokens"] == ["a", "é", ""] and loaded.metadata["small"].dtype == "u1"
    tk.save(tmp_path / "b.gguf", loaded)
    assert (tmp_path / "b.gguf").read_bytes() == (tmp_path / "a.gguf").read_bytes()


def test_any_part_of_a_split_gguf_opens_the_whole(tmp_path):
    write_with_gguf(tmp_path / "whole.gguf")
    write_with_gguf(tmp_path / "m.gguf", split_max_tensors=1)
    tk.save(tmp_path / "joined.gguf", tk.load(tmp_path / "m-00002-of-00002.gguf"))
    assert (tmp_path / "joined.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    (tmp_path / "m-00002-of-00002.gguf").unlink()
    with pytest.raises(FileNotFoundError, match="00002-of"):
        tk.load(tmp_path / "m-00001-of-00002.gguf")


def test_python_values_in_gguf_metadata(tmp_path):
    given = {
        "general.alignment": (256, "UINT32"), "minus": (-1, "INT32"), "big": (2**40, "INT64"),
        "half": (0.5, "FLOAT32"), "huge": (1e300, "FLOAT64"), "no": (False, "BOOL"),
        "tiny": (1e-60, "FLOAT64"), "endless": (float("inf"), "FLOAT32"),
        "ids": ([1, 2], "INT32"), "mixed": ([1, 0.5], "FLOAT32"), "text": ("", "STRING"),
    }  # fmt: skip
    tk.save(tmp_path / "t.gguf", {"a": A, "b": -A}, metadata={k: v[0] for k, v in given.items()})
    reader = gguf.GGUFReader(tmp_path / "t.gguf")
    fields = {key: reader.fields[key] for key in given}
    assert {key: (f.contents(), f.types[-1].name) for key, f in fields.items()} == given
    np.testing.assert_array_equal(reader.tensors[1].data, -A)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_saving_over_the_source(kind, copy, tmp_path):
    path = tmp_path / f"t.{kind}"
    tk.save(path, {"a": A, "b": -A})
    path.chmod(0o600)
    old = tk.load(path, copy=copy)
    tk.save(path, {"b": old["a"], "c": old["b"]})
    assert old["b"].numpy()[0, 1] == -1 and tk.load(path)["b"].numpy()[0, 1] == 1
    assert os.listdir(tmp_path) == [path.name] and path.stat().st_mode & 0o777 == 0o600


def test_only_tensors_that_own_their_bytes_may_be_kept_packed(tmp_path):
    tk.save(tmp_path / "t.gguf", {"a": A})
    assert tk.load(tmp_path / "t.gguf")["a"].packed == {}
    assert tk.load(tmp_path / "t.gguf", copy=False)["a"].packed is None


@pytest.mark.parametrize("kind", KINDS)
def test_memory_follows_one_tensor(kind, tmp_path):
    path, megabyte = tmp_path / f"t.{kind}", np.zeros(1 << 18, "f4")
    tk.save(path, {str(i): megabyte for i in range(16)})
    tracemalloc.start()
    tk.save(path, tk.load(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * megabyte.nbytes


@pytest.mark.parametrize("kind", ["npy", *KINDS])
def test_long_tensors_move_in_pieces(kind, tmp_path, monkeypatch):
    for module in ("disk", "mapping"):
        monkeypatch.setattr(f"toolkit.files.{module}.PIECE", 100)
    path = tmp_path / f"t.{kind}"
    for name in ["float32"] + ["int4", "float6_e2m3fn"] * (kind != "gguf"):
        whole = sample(tk.dtype(name), (37, 21))
        for tensor in (whole, whole.T, whole[1::3], whole.reshape(-1)[1:]):
            tk.save(path, tensor if kind == "npy" else {"a": tensor})
            assert_same(tk.load(path) if kind == "npy" else tk.load(path)["a"], tensor)


def test_a_transposed_tensor_is_saved_without_a_whole_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("toolkit.files.mapping.PIECE", 1 << 16)
    array = sample(tk.dtype("float32"), (1000, 1000)).numpy().T
    tracemalloc.start()
    tk.save(tmp_path / "t.npy", array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 4 and np.load(tmp_path / "t.npy").tobytes() == array.tobytes()


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_tensor_that_lies_past_four_gigabytes(kind, tmp_path):
    """The file is sparse, so it takes no room."""
    path, size = tmp_path / f"t.{kind}", 2**32 + 64
    if kind == "gguf":
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_tensor_info("vast", (size,), np.dtype("i1"), size)
        writer.add_tensor_info("a", A.shape, A.dtype, A.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        start = -(-path.stat().st_size // 32) * 32
    else:
        fields = {
            "vast": {"dtype": "I8", "shape": [size], "data_offsets": [0, size]},
            "a": {"dtype": "F32", "shape": A.shape, "data_offsets": [size, size + A.nbytes]},
        }
        header = json.dumps(fields).encode()
        start = path.write_bytes(len(header).to_bytes(8, "little") + header)
    with path.open("r+b") as file:
        file.seek(start + size - 1)
        file.write(b"\7" + A.tobytes())
    np.testing.assert_array_equal(tk.load(path)["a"].numpy(), A)
    assert tk.load(path, copy=False)["vast"][-2:].tolist() == [0, 7]


def test_headers_that_only_old_or_odd_writers_give(tmp_path):
    np.save(path := tmp_path / "t.npy", A)
    path.write_bytes(path.read_bytes().replace(b"(4, 6), }  ", b"(4L, 6L), }"))
    np.testing.assert_array_equal(tk.load(path).numpy(), A)
    np.save(path, np.ones((1,) * 40))
    assert tk.load(path).ndim == 40


@pytest.mark.parametrize("kind", KINDS)
def test_an_open_file_is_pickled_by_its_path(kind, tmp_path):
    tk.save(path := tmp_path / f"t.{kind}", {"a": np.zeros(9999, "f4"), "b": A})
    data = pickle.dumps(tk.load(path))
    assert len(data) < 999 and pickle.loads(data)["b"].tolist() == A.tolist()
    tk.save(path, {"b": -A})
    with pytest.raises(OSError, match="was changed"):
        pickle.loads(data)
