"""The libraries that only the model study needs: the `models` extra."""

from __future__ import annotations

import importlib
from typing import Any

from ..errors import MissingPackage


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackage(
            f"the model study needs {module} ({error}); in the toolkit's folder, run "
            "`pip install '.[models]'`"
        ) from None
