"""Each way to install gives a toolkit that works away from the checkout. These test git's HEAD."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.outside
ROOT = Path(__file__).parents[1]
INHERITED = ("PYTHON", "CONDA_PREFIX", "OCL_ICD", "MAKE", "MFLAGS", "VIRTUAL_ENV")
SCRIPT = """
import importlib.resources
import numpy as np
import toolkit as tk

rng = np.random.default_rng(0)
x, w = rng.standard_normal((8, 256), "f4"), tk.quantize(rng.standard_normal((64, 256)), "q4_k")
for device in ("cpu", "opencl"):
    got = tk.asarray(x, device=device) @ w.to(device).T
    np.testing.assert_allclose(got, x.astype(float) @ w.numpy().T, atol=1e-4)
runs = tk.sweep(tk.matmul, x, w.T, space={"device": ["cpu", "opencl"]})
assert list(runs.table["status"]) == ["ok", "ok"], runs
runs.plot().figure.savefig("plot.png")
assert tk.explore(tk.matmul, x, w.T, space={"precision": ["highest", "fast"]}).wait().picture.value
assert importlib.resources.files("toolkit").joinpath("models/calibration.txt").is_file()
print(tk.__file__)
"""


@pytest.fixture
def run(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(INHERITED)}
    env |= {"TOOLKIT_HOME": str(tmp_path / "home"), "MPLBACKEND": "Agg"}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def check(run, folder, venv, home):
    (folder / "script.py").write_text(SCRIPT)
    assert Path(run(venv / "bin/python", "script.py").strip()).is_relative_to(home)
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installs_it_in_a_clean_venv(source, run, tmp_path):
    run(sys.executable, "-m", "venv", venv := tmp_path / "venv")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(venv / "bin/pip", "wheel", "--no-deps", "--wheel-dir", "dist", requirement)
        (requirement,) = tmp_path.glob("dist/*.whl")
    driver = [] if any(Path("/etc/OpenCL/vendors").glob("*.icd")) else ["pyopencl[pocl]"]
    run(venv / "bin/pip", "install", "--no-compile", requirement, *driver)
    check(run, tmp_path, venv, venv)


@pytest.mark.parametrize("route", ["conda", "venv"])
def test_make_sets_up_a_new_clone(route, run, tmp_path):
    if route == "conda" and not any(map(shutil.which, ("micromamba", "mamba", "conda"))):
        pytest.skip("no conda")
    run("git", "clone", "--quiet", ROOT, clone := tmp_path / "clone")
    run("make", "-C", clone, "setup", *["CONDA="] * (route == "venv"))
    assert (clone / ".venv/conda-meta").exists() == (route == "conda")
    assert run(clone / ".venv/bin/jupyter", "lab", "--version").strip()[0].isdigit()
    check(run, tmp_path, clone / ".venv", clone)
