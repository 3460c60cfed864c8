import os
import signal

import pytest
from hypothesis import settings

import toolkit as tk
from toolkit.backends.cpu import runtime
from toolkit.kernel import isa

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    os.environ["TOOLKIT_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_works():
    """A shell's background job would ignore it, and so would the processes that tests start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def opencl():
    if len(tk.devices()) == 2:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no OpenCL device")
    return "opencl"


@pytest.fixture(params=["reference", "cpu", "opencl"])
def device(request):
    return request.getfixturevalue("opencl") if request.param == "opencl" else request.param


@pytest.fixture
def restore_isa():
    before = runtime.isa()
    yield
    tk.set_isa(before)


@pytest.fixture(params=list(isa.available()))
def each_isa(request, restore_isa):
    tk.set_isa(request.param)
    return request.param
