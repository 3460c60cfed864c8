"""Reading ranges of a file, and replacing a file in one step."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..backends.host import allocate
from ..errors import BadFile, BadType, BadValue, FileError, MissingFile, ToolkitError
from ..kernel import U8


def as_path(path: Any) -> Path:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise BadType(f"a path is a string or a Path; got {type(path).__name__}") from None
    if "\0" in text:
        raise BadValue(f"a path cannot hold a null character; got {text!r}")
    return Path(os.path.expanduser(text))


@contextlib.contextmanager
def _system_errors(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except ToolkitError:
        raise
    except OSError as error:
        kind = MissingFile if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"cannot {verb} {path}: {error.strerror or error}") from error


class Source:
    """An open file. It keeps its contents when another file takes its name."""

    def __init__(self, path: Path, mapped: bool = False) -> None:
        self.path, self.mapped = path, mapped
        with _system_errors("read", path):
            if path.exists() and not path.is_file():
                raise FileError(f"cannot read {path}: it is not a regular file")
            self.file = path.open("rb")
        weakref.finalize(self, self.file.close)
        self.size, self._modified = self._status()

    def _status(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns

    def damaged(self, cause: object) -> BadFile:
        return BadFile(f"{self.path} is damaged: {cause}. Download or write it again.")

    def require(self, stop: int, what: str) -> None:
        if stop > self.size:
            raise BadFile(
                f"{self.path} is truncated or damaged: {what} needs {stop:,} bytes, and the file "
                f"has {self.size:,}. Download or write it again."
            )

    def check_unchanged(self) -> None:
        if self._status() != (self.size, self._modified):
            raise FileError(f"{self.path} was changed after it was opened; load it again")

    @functools.cached_property
    def map(self) -> np.ndarray:
        with _system_errors("map", self.path):
            return np.asarray(np.memmap(self.file, U8, "r"))

    def read(self, start: int, count: int) -> np.ndarray:
        """Bytes in memory of their own."""
        self.check_unchanged()
        self.require(start + count, "its header")
        data, done = allocate("cpu", count), 0
        with _system_errors("read", self.path):
            while done < count:  # one call moves at most 2 GB
                moved = os.preadv(self.file.fileno(), [data[done:].data], start + done)
                if not moved:
                    raise self.damaged("it ends early")
                done += moved
        return data

    def data(self, start: int, count: int) -> np.ndarray:
        """A tensor's bytes: read-only and in place if the file is mapped."""
        if not self.mapped:
            return self.read(start, count)
        self.check_unchanged()
        return self.map[start : start + count]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the path's place once it is whole, and vanishes otherwise."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{os.urandom(6).hex()}.partial")
    with _system_errors("write", path):
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise FileError(f"cannot write {path}: it is read-only, or not a regular file")
        try:
            with partial.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
