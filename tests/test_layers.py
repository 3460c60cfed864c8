"""Imports point one way, and backends never import each other."""

import ast
import importlib.util
from pathlib import Path

import toolkit

ROOT = Path(toolkit.__file__).parent
LAYERS = [
    "errors", "sizes", "options", "plans", "kernel", "dtypes", "layout", "tensor", "backends",
    "ops", "files", "tuning", "models", "ui",
]  # fmt: skip
BACKENDS = {"reference", "cpu", "opencl"}


def imports(source, package):
    """What a module imports from the toolkit, inside functions too, as lists of names."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = "." * getattr(node, "level", 0) + (getattr(node, "module", None) or "")
            base = importlib.util.resolve_name(origin, package).split(".") if origin else []
            names = ([*base, *alias.name.split(".")] for alias in node.names)
            yield from (name[1:] for name in names if name[0] == "toolkit" and name[1:])


def violations(path, source):
    here = path.with_suffix("").parts
    for there in imports(source, ".".join(["toolkit", *here[:-1]])):
        layer = (
            there[0] if there[0] in LAYERS else getattr(toolkit, there[0]).__module__.split(".")[1]
        )
        rank = LAYERS.index(layer)
        foreign = here[0] == there[0] == "backends" and BACKENDS & set(there[1:2]) - {here[1]}
        if rank > LAYERS.index(here[0]) or foreign:
            yield f"{path} imports {'.'.join(there)}"


def test_imports_point_down():
    paths = [path for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py"]
    sources = {path.relative_to(ROOT): path.read_text(encoding="utf-8") for path in paths}
    assert [found for item in sources.items() for found in violations(*item)] == []


def test_wrong_imports_are_found():
    source = (
        "from ..opencl import memory\nimport toolkit.ops\nfrom . import jit\nfrom ... import add"
    )
    found = violations(Path("backends/cpu/new.py"), source)
    assert [line.split()[-1] for line in found] == ["backends.opencl.memory", "ops", "add"]
