"""The libraries that only the model study needs."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any, TypeVar

from ..errors import MissingPackage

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
