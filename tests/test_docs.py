"""The Python examples of each page run, in order, in one namespace and an empty folder."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def script(page):
    """The page with its prose blanked, so that a traceback gives the page's line numbers."""
    text, code = page.read_text(encoding="utf-8"), ""
    for example in EXAMPLE.finditer(text):
        code += "\n" * (text.count("\n", 0, example.start(1)) - code.count("\n"))
        code += textwrap.dedent(example[1])
    return code


def run(page, folder):
    # Its own process, because an example may change settings such as the thread count.
    (folder / "empty").mkdir()
    return subprocess.run(
        [sys.executable, "-c", script(page)],
        cwd=folder / "empty",
        env=os.environ | {"TOOLKIT_HOME": str(folder / "home"), "MPLBACKEND": "Agg"},
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.mark.parametrize("page", [p for p in PAGES if script(p)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    result = run(page, tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_broken_example_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n\n- Then:\n  ```python\n  1 / x\n  ```\n")
    result = run(page, tmp_path)
    assert result.returncode == 1
    assert "line 7" in result.stderr and "ZeroDivisionError" in result.stderr
