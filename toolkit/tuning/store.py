"""The results database: every measurement as it is made, and the configs that plain calls use."""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import BadFile, FileError

VERSION = 1
_APPLICATION = int.from_bytes(b"tktn")
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS results (
    key TEXT, environment TEXT, kind TEXT, created REAL, record TEXT,
    PRIMARY KEY (key, environment));
CREATE TABLE IF NOT EXISTS tuned (
    operation TEXT, signature TEXT, sizes TEXT, environment TEXT, config TEXT, changes TEXT,
    PRIMARY KEY (operation, signature, sizes, environment));
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {VERSION};
COMMIT;
"""


class StoreWarning(UserWarning):
    """The database cannot be used, so results last only as long as this process."""


def _check(connection: sqlite3.Connection, path: Path) -> bool:
    """Whether the database has our tables. One that is someone else's is refused."""
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if version > VERSION:
        raise BadFile(f"{path} has version {version}, from a newer toolkit; this reads {VERSION}")
    if (tables or version) and application != _APPLICATION:
        raise BadFile(f"{path} is not a toolkit database")
    return bool(tables)


@contextlib.contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except (sqlite3.Error, OSError) as error:
        raise FileError(f"cannot use {path}: {error}") from error


def read(path: Path, query: str, wait: float = 30) -> list[Any]:
    """A query's rows, from a database that stays as it is."""
    with _reporting(path):
        if not path.exists():
            return []
        # Readers of a write-ahead log need a file beside it, unless nobody can be writing.
        mode = "mode=ro" if os.access(path.parent, os.W_OK) else "immutable=1"
        uri = f"{path.absolute().as_uri()}?{mode}"
        with contextlib.closing(sqlite3.connect(uri, timeout=wait, uri=True)) as connection:
            return connection.execute(query).fetchall() if _check(connection, path) else []


class Store:
    """Each write is a transaction. After a failure it warns once, and writes nothing more."""

    def __init__(self, path: Path) -> None:
        self.path, self._connection = path, None
        with self._warning():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = connection = sqlite3.connect(
                path, timeout=30, isolation_level=None, check_same_thread=False
            )
            if not _check(connection, path):
                connection.executescript(_SCHEMA)
            with contextlib.suppress(sqlite3.OperationalError):  # a rival opener is doing the same
                connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = NORMAL")

    @contextlib.contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            with _reporting(self.path):
                yield
        except FileError as error:
            self.close()
            advice = "Results are not stored; move the file away, or set TOOLKIT_HOME"
            warnings.warn(f"{error}. {advice}", StoreWarning, stacklevel=4)

    def execute(self, statement: str, *values: Any) -> list[Any]:
        with self._warning():
            if self._connection:
                return self._connection.execute(statement, values).fetchall()
        return []

    def get(self, key: str, environment: str) -> Any:
        query = "SELECT record FROM results WHERE key = ? AND environment = ?"
        with contextlib.suppress(IndexError, TypeError, ValueError):  # absent, or damaged
            return json.loads(self.execute(query, key, environment)[0][0])

    def put(self, key: str, environment: str, kind: str, record: Any) -> None:
        text = json.dumps(record, default=str, skipkeys=True)
        statement = "INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?)"
        self.execute(statement, key, environment, kind, time.time(), text)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
