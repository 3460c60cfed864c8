"""`make oclgrind` fails on anything in its log. So it must be the simulator that runs kernels."""

import os
import subprocess
import sys

import pytest

BAD_KERNEL = """
import pyopencl as cl
from toolkit.backends.opencl import runtime

on = runtime.device(runtime.resolve("opencl"))
source = "kernel void bad(global int* a) { a[0] = get_global_id(0); a[2] = 1; }"
kernel = cl.Kernel(cl.Program(on.context, source).build(), "bad")
kernel(on.queue, (2,), None, buffer := cl.Buffer(on.context, cl.mem_flags.READ_WRITE, 8)).wait()
"""


@pytest.mark.oclgrind
@pytest.mark.skipif("OCLGRIND_DATA_RACES" not in os.environ, reason="runs under `make oclgrind`")
def test_the_simulator_reports_a_race_and_a_stray_write():
    log = subprocess.run([sys.executable, "-c", BAD_KERNEL], capture_output=True, text=True).stderr
    assert "Invalid write" in log and "data race" in log
