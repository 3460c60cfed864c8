"""How the study's long loops report: to a bar, or to a widget."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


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
