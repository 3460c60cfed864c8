"""What a new process waits for, with empty caches."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.board import Case, Row, Variant, side

BYTECODE = Path(__file__).parents[3] / ".peers/bytecode"
SCRIPT = """
import time
{setup}
start = time.perf_counter()
{statement}
seconds = time.perf_counter() - start
assert {check}, "the result is wrong"
print(seconds)
"""
OPERANDS = """
import numpy as np, toolkit as tk
ones = np.ones((256, 256), np.float32)
block = np.float16(1).tobytes() + bytes([0x99] * 16)
q4_0 = tk.frombuffer(block * (256 * 8), "q4_0", (256, 256))
"""
# A call on matrices of ones, and the value that fills its result.
FIRST_CALLS = {
    "add": ("tk.add(ones, ones)", 2),
    "add OpenCL": ("tk.add(on_device, on_device).numpy()", 2),
    "decode q4_0": ("q4_0.numpy()", 1),
    "quantize q4_k": ('tk.quantize(ones, "q4_k")', 1),
    "matmul float32": ("tk.matmul(ones, ones)", 256),
    "matmul q4_0 M=1": ('tk.matmul(ones[:1], q4_0.T, precision="fast")', 256),
    "matmul q4_0 M=256": ('tk.matmul(ones, q4_0.T, precision="fast")', 256),
    "conv2d float32": ("tk.conv2d(ones.reshape(1, 32, 32, 64), ones.reshape(256, 2, 2, 64))", 256),
    "matmul float32 OpenCL": ("tk.matmul(on_device, on_device).numpy()", 256),
}


def in_new_process(label, statement, setup="", check="True"):
    """Python's bytecode is cached on every side, as it is for an installed package."""
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(BYTECODE)}

    def run():
        script = SCRIPT.format(setup=setup, statement=statement, check=check)
        with tempfile.TemporaryDirectory() as empty:
            env = os.environ | bytecode | {"TOOLKIT_HOME": empty, "POCL_CACHE_DIR": empty}
            done = subprocess.run(
                [sys.executable, "-c", script], env=env, capture_output=True, text=True
            )
        if done.returncode:
            raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
        return float(done.stdout)

    run()
    return Variant(label, run, self_timed=True)


@side("fresh")
def import_toolkit(d):
    yield in_new_process("ours", "import toolkit")


@side("fresh")
def import_numpy(d):
    yield in_new_process("import numpy", "import numpy")


@side("fresh")
def first_call(d):
    call, value = FIRST_CALLS[d.name]
    setup = OPERANDS + (
        'on_device = tk.asarray(ones, device="opencl")' if "OpenCL" in d.name else ""
    )
    check = f"np.allclose(np.asarray(result), {value}, rtol=0.01)"
    yield in_new_process("ours", f"result = {call}", setup, check)


def inputs(**values):
    return lambda: (values, None)


ROWS = [
    Row(
        "import",
        "Importing the package",
        "time",
        [Case("import toolkit", inputs(), import_toolkit, [import_numpy], 1 / 3, quick=True)],
    ),
    Row(
        "first-call",
        "The first call, compilation included",
        "time",
        [
            Case(name, inputs(name=name), first_call, [], None, limit=0.5, quick=True)
            for name in FIRST_CALLS
        ],
    ),
]
