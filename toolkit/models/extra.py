"""The libraries that only the model study needs, and its checks of arguments."""

from __future__ import annotations

import contextlib
import fnmatch
import importlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from numbers import Integral
from typing import Any, TypeVar

from ..errors import BadValue, MissingPackage
from ..files.mapping import unknown

Item = TypeVar("Item")
_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackage(
            f"the model study needs {module} ({error}); in the toolkit's folder, run "
            "`pip install '.[models]'`"
        ) from None


@contextlib.contextmanager
def reporting_to(listener: Callable[[str], None]) -> Iterator[None]:
    """For a widget's thread, whose bars would land under whichever cell ran last."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def progress(items: Collection[Item], label: str) -> Iterator[Item]:
    """A bar in notebooks and terminals, and nothing in logs."""
    if listener := _listener.get():
        for done, item in enumerate(items):
            listener(f"{label}: {done} of {len(items)}")
            yield item
    else:
        from tqdm.auto import tqdm

        yield from tqdm(items, label, leave=False, disable=None)


def count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise BadValue(f"{name} is a whole number, {least} or more; got {value!r}")
    return int(value)


def matching(pattern: Any, names: Sequence[str]) -> list[str]:
    """The names that a pattern matches as a whole, with `*`, `?` and `[0-3]` as in a shell."""
    if not (found := [name for name in names if fnmatch.fnmatchcase(name, str(pattern))]):
        raise unknown(pattern, dict.fromkeys(names))
    return found
