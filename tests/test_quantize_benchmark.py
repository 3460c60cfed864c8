"""The quantization benchmark's table. Nothing here depends on how fast anything runs."""

import numpy as np
import pytest

import toolkit as tk
from toolkit.backends.cpu import runtime

OPERATIONS = ["reference encode", "encode", "decode", "encode activations", "dot"]


def test_table():
    threads = runtime.threads()
    table = tk.quantization_benchmark(
        ["q4_0", "bf16"], [4096, 1 << 17], offsets=[0, 3], seconds=1e-4
    )
    assert runtime.threads() == threads
    assert len(table) == 2 * 2 * (5 + 4)
    rows = table.query("format == 'q4_0' and size == 4096 and offset == 3").set_index("operation")
    assert list(rows.index) == OPERATIONS
    np.testing.assert_allclose(rows.values_per_second * rows.seconds, 4096)
    np.testing.assert_allclose(rows.float32_gbps * rows.seconds * 1e9, 4 * 4096)
    nbytes = [128 * 18] * 3 + [128 * 34, 128 * 18 + 256]
    np.testing.assert_allclose(rows.quantized_gbps * rows.seconds * 1e9, nbytes)
    assert (rows.cycles_per_32 > 0).all()
    # Normal values span about 2.35 deviations in a block, and rounding errs by step / sqrt(12).
    rounding = 2.35 / np.array([8, 8, 8, 127]) / 12**0.5
    np.testing.assert_allclose(rows.error[:4], rounding, rtol=0.1)
    assert 0.03 < rows.error["dot"] < 0.2


def test_own_data_on_every_device(device):
    on_grid = np.arange(32) % 16 - 8
    options = dict(operations=["encode", "decode"], data=on_grid, device=device, seconds=1e-4)
    table = tk.quantization_benchmark("q4_0", 96, **options)
    assert table.operation.tolist() == ["encode", "decode"]
    assert not table.error.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(formats="q4_k", sizes=4128), "multiples of 256"),
        (dict(formats="iq2_s"), "not encoded"),
        (dict(formats="int8"), "block formats and float types"),
        (dict(offsets=65), "0 to 64"),
        (dict(operations="vec_dot"), "the operations are"),
        (dict(data=[]), "no values"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(tk.ToolkitError, match=message):
        tk.quantization_benchmark(**options)
