"""The sample data is what its README says, and the recorded results are all there."""

import io
import re
from pathlib import Path

import numpy as np
import pytest

from golden import cases, tosa_npy_files, tosa_npy_values

DATA = Path(__file__).parents[1] / "data"
ARRAYS = {key: a for path in DATA.glob("*.npz") for key, a in np.load(path).items()}


def test_data_stays_under_five_megabytes():
    assert sum(path.stat().st_size for path in DATA.rglob("*") if path.is_file()) < 5e6


def test_readme_lists_every_layer_with_its_shapes():
    table_row = r"\| `([\w.]+)` \|[^|]+\| ([\d x]+) \| ([\d x]+) \|"
    listed = {}
    for layer, *shapes in re.findall(table_row, (DATA / "README.md").read_text()):
        for part, shape in zip(["weight", "input"], shapes, strict=True):
            listed[f"{layer}.{part}"] = tuple(map(int, shape.split(" x ")))
    assert listed == {key: a.shape for key, a in ARRAYS.items() if not key.endswith(".bias")}


def test_arrays_survived_the_cast_to_float16():
    assert [key for key, a in ARRAYS.items() if not (np.isfinite(a).all() and a.any())] == []


@pytest.mark.parametrize(
    "model, shape",
    [
        ("smollm2-135m", (1, 49152, 576, 1)),
        ("gpt2", (512, 2304, 768, 1)),
        ("llama3-8b", (16, 4096, 14336, 1)),
        ("mobilenet-v2", (49, 1280, 320, 1)),
        ("resnet50", (3136, 64, 576, 1)),
    ],
)
def test_shape_lists_are_plain_csv(model, shape):
    header, *lines = (DATA / "shapes" / f"{model}.csv").read_text().splitlines()
    shapes = [tuple(map(int, line.split(","))) for line in lines]
    assert header == "M,N,K,B"
    assert shape in shapes
    assert all(len(s) == 4 and min(s) > 0 for s in shapes)


@pytest.mark.parametrize("system, count", [("ggml", 26), ("tosa", 195), ("armnn", 165)])
def test_no_recorded_case_is_missing(system, count):
    assert len(cases(system)) == count


@pytest.mark.parametrize("kind", ["fp16", "int4", "int48", "bool"])
def test_recorded_npy_files_hold_their_values(kind):
    stored = np.load(io.BytesIO(tosa_npy_files()[kind]))
    np.testing.assert_array_equal(stored, tosa_npy_values()[kind])
