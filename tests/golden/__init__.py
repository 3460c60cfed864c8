"""Results recorded from ggml, the TOSA reference model and Arm NN. README.md lists the keys."""

import functools
import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
SEED = 1
NPY_FILES, NPY_VALUES = "npy_files", "npy_values"  # entries of tosa.npz that are no operator


class Case(dict):
    """Arrays by key, with their description in `meta`."""

    def __init__(self, meta, /, **arrays):
        super().__init__(arrays)
        self.meta = meta


def cases(system):
    """The cases of "ggml", "tosa" or "armnn", by name. Their arrays are shared, so read-only."""
    return {k: case for k, case in _read(system).items() if k not in (NPY_FILES, NPY_VALUES)}


def tosa_npy_files():
    """The bytes of .npy files as the reference model wrote them, by TOSA type ("bf16", ...)."""
    return {kind: data.tobytes() for kind, data in _read("tosa")[NPY_FILES].items()}


def tosa_npy_values():
    """The values in those files, by TOSA type. `meta["descr"]` has each header's type string."""
    return _read("tosa")[NPY_VALUES]


def write(path, named_cases):
    """Store cases as one archive, with the entries `NAME/meta` (JSON) and `NAME/KEY`."""
    entries = {}
    for name, case in sorted(named_cases.items()):
        entries[f"{name}/meta"] = json.dumps(case.meta).encode()
        entries |= {f"{name}/{key}": array for key, array in case.items()}
    np.savez_compressed(path, **entries)


@functools.cache
def _read(system):
    grouped = {}
    with np.load(FOLDER / f"{system}.npz") as archive:
        for entry, array in archive.items():
            name, key = entry.split("/")
            array.flags.writeable = False
            grouped.setdefault(name, {})[key] = array
    return {name: Case(json.loads(a.pop("meta").item()), **a) for name, a in grouped.items()}
