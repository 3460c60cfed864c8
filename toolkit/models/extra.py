"""The libraries that only the model study needs, and its checks of arguments."""

from __future__ import annotations

import fnmatch
import importlib
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, TypeVar

from ..errors import BadValue, MissingPackage
from ..files.mapping import unknown

Item = TypeVar("Item")


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackage(
            f"the model study needs {module} ({error}); in the toolkit's folder, run "
            "`pip install '.[models]'`"
        ) from None


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    """A bar in notebooks and terminals, and nothing in logs."""
    from tqdm.auto import tqdm

    return tqdm(items, label, total, leave=False, disable=None)


def count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise BadValue(f"{name} is a whole number, {least} or more; got {value!r}")
    return int(value)


def matching(pattern: Any, names: Sequence[str]) -> list[str]:
    """The names that a pattern matches as a whole, with `*`, `?` and `[0-3]` as in a shell."""
    if not (found := [name for name in names if fnmatch.fnmatchcase(name, str(pattern))]):
        raise unknown(pattern, dict.fromkeys(names))
    return found
