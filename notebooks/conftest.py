"""What nbval compares: all plain text that stays in a cell, after `sanitize.cfg`."""

import functools
import os
import tempfile

import huggingface_hub
import pytest
from refresh import lasting

import toolkit as tk


def pytest_configure(config):
    """The notebooks must neither meet nor change the user's own tuning."""
    home = tempfile.TemporaryDirectory()
    config.add_cleanup(home.cleanup)
    config.home_for_notebooks = home.name


@functools.cache
def unavailable(model):
    """Why a model cannot be had: the other tests must pass without a network."""
    try:
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(model, file)
    except Exception as error:  # the errors of the hub's HTTP library have no stable base
        return f"cannot download {model}: {error}"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    notebook, compare = item.parent, item.compare_outputs
    if "opencl" in notebook.nb.metadata.get("needs", ()) and len(tk.devices()) == 2:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no OpenCL device")
    for name in notebook.nb.metadata.get("needs", ()):
        if "/" in name and (reason := unavailable(name)):
            pytest.skip(reason)
    if notebook.kernel is None:  # it starts next
        os.environ["TOOLKIT_HOME"] = tempfile.mkdtemp(dir=item.config.home_for_notebooks)
        notebook.skip_compare += ("text/html",)  # it repeats the text, in markup that varies

    def compare_lasting(new, stored):
        if item.cell.source.endswith(";"):  # under nbval, IPython shows the value all the same
            new = [output for output in new if output["output_type"] != "execute_result"]
        return compare(lasting(new), lasting(stored))

    item.compare_outputs = compare_lasting
