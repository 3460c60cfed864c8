"""The configs that `tune` found, as plain calls look them up when they make a plan."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from .. import plans
from ..errors import FileError

# By operation and signature, then by environment and sizes: a config, and its changes or None.
Table: TypeAlias = dict[tuple[str, str], dict[tuple[str, tuple[int, ...]], tuple[Any, Any]]]
_FARTHEST, _MOST_WORK = 2.001, 3.001  # doublings of each of a neighbour's sizes, and of all
_unsaved: dict[Path, Table] = {}


def database() -> Path:
    return _path(os.environ.get("TOOLKIT_HOME"))


@functools.cache
def _path(home: str | None) -> Path:
    if not home:
        import platformdirs

        try:
            home = platformdirs.user_data_dir("tensor-kernel-toolkit")
        except RuntimeError:  # a user without a home is treated as one whose home is read-only
            home = os.path.join(os.devnull, "no-home")
    return Path(os.path.expanduser(home)).absolute() / "results.sqlite"


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_mtime_ns, status.st_size) if status.st_size else None


@functools.lru_cache(maxsize=1)
def _read(path: Path, *stamps: Any) -> Table:
    from . import store

    table: Table = {}
    with contextlib.suppress(FileError, ValueError, TypeError):  # then plain calls go untuned
        for operation, signature, *rest in store.read(path, "SELECT * FROM tuned", 0.1):
            sizes, config, changes = map(json.loads, (rest[0], *rest[2:]))
            entry = dict(config), changes and dict(changes)
            table.setdefault((operation, signature), {})[rest[1], tuple(map(int, sizes))] = entry
    return table


def tables() -> list[Table]:
    """What the database holds, then what this process could not write to it."""
    path = database()
    stamp = _stamp(str(path))
    return [_read(path, stamp, _stamp(f"{path}-wal")) if stamp else {}, _unsaved.get(path, {})]


def _distance(a: tuple[int, ...], b: tuple[int, ...]) -> float:
    if len(a) != len(b):
        return math.inf
    logs = [math.log2(max(x, 1) / max(y, 1)) for x, y in zip(a, b, strict=True)]
    is_far = abs(sum(logs)) > _MOST_WORK or any(abs(x) > _FARTHEST for x in logs)
    return math.inf if is_far else math.hypot(*logs)


def configs(problem: plans.Problem) -> Iterator[plans.Config]:
    """This problem's own config, or else the changes that paid on its nearest neighbours."""
    found = {k: v for table in tables() for k, v in table.get(problem[:2], {}).items()}
    if not found:
        return
    from . import machine

    here = machine.environment(problem.device)
    if (here, problem.sizes) in found:
        yield found[here, problem.sizes][0]
        return
    near = sorted((_distance(sizes, problem.sizes), sizes) for at, sizes in found if at == here)
    for distance, sizes in near[:3]:
        if distance < math.inf and (changes := found[here, sizes][1]) is not None:
            yield changes


def remember(
    store: Any, problem: plans.Problem, environment: str, config: plans.Config, changes: Any
) -> None:
    """`changes` is what other shapes may try, or None if the config is for this one alone."""
    texts = map(json.dumps, (config, changes))
    statement = "INSERT OR REPLACE INTO tuned VALUES (?, ?, ?, ?, ?, ?) RETURNING 1"
    unsaved = _unsaved.setdefault(store.path, {}).setdefault(problem[:2], {})
    unsaved[environment, problem.sizes] = config, changes
    if store.execute(statement, *problem[:2], json.dumps(problem.sizes), environment, *texts):
        del unsaved[environment, problem.sizes]
    _read.cache_clear()
    plans.forget()


def forget(store: Any) -> None:
    store.execute("DELETE FROM tuned")
    _unsaved.pop(store.path, None)
    _read.cache_clear()
    plans.forget()
