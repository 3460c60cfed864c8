"""Install the peers into .peers/, apart from the project. What is already there is kept."""

import ctypes.util
import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

PEERS = Path(__file__).parents[2] / ".peers"
PEER_PYTHON = PEERS / "venv/bin/python"
KERNEL_TUNER = PEERS / "kernel-tuner"
WHEELS = PEERS / "wheels"
SHARED = ".dylib" if sys.platform == "darwin" else ".so"
PACKAGES = ["torch==2.13.0", "numpy", "ml_dtypes", "onnx", "onnxruntime"]
LLAMA_VERSION = "0.3.38"
# Published builds of ggml leave out most of the processor's instructions. With dead-store
# elimination, gcc 12 miscompiles its AMX kernels.
LLAMA_BUILD = {"CMAKE_ARGS": "-DGGML_NATIVE=ON"}
if sys.platform == "linux":
    LLAMA_BUILD["CXXFLAGS"] = "-fno-dse -fno-tree-dse"


def site_packages():
    return next(PEERS.glob("venv/lib/python*/site-packages"))


def clblast_library():
    ours = PEERS / f"clblast/lib/libclblast{SHARED}"
    return str(ours) if ours.exists() else ctypes.util.find_library("clblast")


def versions():
    installed = {d.name.replace("_", "-"): d.version for d in distributions(path=[site_packages()])}
    names = ["llama-cpp-python", "numpy", "onnxruntime", "torch"]
    return ", ".join(f"{name} {installed.get(name, 'missing')}" for name in names)


def pip(*args, env=None):
    subprocess.run([PEER_PYTHON, "-m", "pip", *args], check=True, env=env)


def install_packages():
    if not PEER_PYTHON.exists():
        python = os.environ.get("PEERS_PYTHON", sys.executable)
        subprocess.run([python, "-m", "venv", PEERS / "venv"], check=True)
    pattern = f"llama_cpp_python-{LLAMA_VERSION}-*.whl"
    if not any(WHEELS.glob(pattern)):
        print("Building ggml for this processor. This takes some minutes, once.", flush=True)
        options = ["--no-deps", "--no-cache-dir", "--no-binary=llama-cpp-python", "-w", WHEELS]
        pip("wheel", *options, f"llama-cpp-python=={LLAMA_VERSION}", env=os.environ | LLAMA_BUILD)
    pip("install", "--quiet", *PACKAGES, next(WHEELS.glob(pattern)))


def install_kernel_tuner():
    """It runs on the project's Python, so that it gets the same OpenCL driver as we do."""
    if not KERNEL_TUNER.exists():
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", KERNEL_TUNER]
        subprocess.run([*command, "kernel_tuner==1.5.0"], check=True)


def llama_program(name):
    return shutil.which(name, path=PEERS / "llama/bin") or shutil.which(name)


def from_conda_forge(folder, package, need):
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if not conda:
        print(f"{need}. Install it with your system's package manager.")
        return
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run([conda, "create", "-qy", "-p", PEERS / folder, *channel, package], check=True)


if __name__ == "__main__":
    install_packages()
    install_kernel_tuner()
    if not clblast_library():
        from_conda_forge("clblast", "clblast", "The OpenCL row needs CLBlast")
    if not llama_program("llama-perplexity"):
        from_conda_forge("llama", "llama.cpp=*=cpu*", "The model study's rows need llama.cpp")
