"""Saving and loading, beside each format's own library. The files stay in the system's cache."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.board import Case, Row, Variant, normal, relative_error, side

CONTENTS = {"1x128MB": (1, 1 << 25), "32x4MB": (32, 1 << 20), "10000x1KB": (10_000, 256)}


def library(kind):
    """A function that saves a dict of arrays, and one that loads it into memory."""
    import gguf
    import safetensors.numpy

    def save_gguf(path, arrays):
        writer = gguf.GGUFWriter(path, "none")
        for name, array in arrays.items():
            writer.add_tensor(name, array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    return {
        "npy": (lambda path, arrays: np.save(path, arrays["0"]), lambda p: {"0": np.load(p)}),
        "npz": (lambda path, arrays: np.savez(path, **arrays), lambda path: dict(np.load(path))),
        "safetensors": (
            lambda path, arrays: safetensors.numpy.save_file(arrays, path),
            safetensors.numpy.load_file,
        ),
        "gguf": (save_gguf, lambda p: {t.name: t.data.copy() for t in gguf.GGUFReader(p).tensors}),
    }[kind]


def variant(label, d, save, load):
    """What we save is read back by the library, and what we load was saved by it."""
    folder, (their_save, their_load) = tempfile.TemporaryDirectory(), library(d.kind)
    arrays = {str(i): row for i, row in enumerate(d.rows)}
    their_save(Path(folder.name, f"t.{d.kind}"), arrays)

    def run():
        path = Path(folder.name, f"t.{d.kind}")
        if d.action == "load":
            return load(path)
        if d.action == "save":
            path.unlink()
        save(path, arrays)
        return path

    def read(result):
        loaded = result if d.action == "load" else their_load(result)
        return np.stack([np.asarray(loaded[name]) for name in arrays])

    return Variant(label, run, read)


@side("toolkit")
def ours(d):
    import toolkit as tk

    if d.kind == "npy":
        yield variant("ours", d, lambda p, a: tk.save(p, a["0"]), lambda p: {"0": tk.load(p)})
    else:
        # The library adds this key. Both write the same bytes, since a copy's speed varies with
        # its offset: on Zen 3, threefold.
        metadata = {"general.architecture": "none"} if d.kind == "gguf" else None
        save = functools.partial(tk.save, metadata=metadata)
        yield variant("ours", d, save, lambda path: dict(tk.load(path)))


@side("formats")
def theirs(d):
    yield variant("numpy" if d.kind.startswith("np") else d.kind, d, *library(d.kind))


def case(action, kind, contents):
    def prepare():
        rows = normal(*CONTENTS[contents])
        return dict(action=action, kind=kind, rows=rows), lambda got: relative_error(rows, got)

    nbytes, quick = 4 * np.prod(CONTENTS[contents]), contents == "1x128MB"
    return Case(f"{action} {kind} {contents}", prepare, ours, [theirs], 1, work=nbytes, quick=quick)


CASES = [
    case(action, kind, contents)
    for action in ("load", "save")
    for kind in ("npy", "npz", "safetensors", "gguf")
    for contents in (["1x128MB"] if kind == "npy" else CONTENTS)
]
ROWS = [Row("files", "Loading and saving", "GB/s", [*CASES, case("replace", "npy", "1x128MB")])]
