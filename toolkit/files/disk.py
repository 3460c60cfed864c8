"""Reading ranges of a file, and replacing a file in one step."""

from __future__ import annotations

import atexit
import contextlib
import errno
import functools
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from ..backends.cpu.runtime import threads
from ..backends.host import allocate
from ..errors import BadFile, BadType, BadValue, FileError, MissingFile, ToolkitError
from ..kernel import U8

PIECE = 1 << 24  # bytes moved at a time, so that Ctrl-C acts soon


def as_path(path: Any) -> Path:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise BadType(f"a path is a string or a Path; got {type(path).__name__}") from None
    if "\0" in text:
        raise BadValue(f"a path cannot hold a null character; got {text!r}")
    return Path(os.path.expanduser(text))


def _failure(verb: str, path: Path, error: OSError) -> FileError:
    kind = MissingFile if isinstance(error, FileNotFoundError) else FileError
    return kind(f"cannot {verb} {path}: {error.strerror or error}")


class Source(io.RawIOBase):
    """An open file. It keeps its contents when another file takes its name.

    Every read gives its own position, because forked processes share the system's.
    """

    _descriptor, _position = -1, 0

    def __init__(self, path: Path, mapped: bool = False) -> None:
        self.path, self.mapped = path, mapped
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait
        except OSError as error:
            raise _failure("read", path, error) from error
        if not stat.S_ISREG((status := os.fstat(self._descriptor)).st_mode):
            raise FileError(f"cannot read {path}: it is not a regular file")
        self.size, self.modified = status.st_size, status.st_mtime_ns

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def fileno(self) -> int:
        return self._descriptor

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self.size)[whence]) < 0:
            raise OSError(errno.EINVAL, "a position lies before the file's start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        self._position += (moved := self._fill(buffer, self._position))
        return moved

    def _fill(self, buffer: Any, start: int) -> int:
        try:
            return os.preadv(self._descriptor, [buffer], start)
        except OSError as error:
            raise _failure("read", self.path, error) from error

    def damaged(self, cause: object) -> BadFile:
        return BadFile(f"{self.path} is damaged: {cause}. Download or write it again.")

    def require(self, stop: int, what: str) -> None:
        if stop > self.size:
            raise BadFile(
                f"{self.path} is truncated or damaged: {what} needs {stop:,} bytes, and the file "
                f"has {self.size:,}. Download or write it again."
            )

    def check_unchanged(self) -> None:
        status = os.fstat(self._descriptor)
        if status.st_size != self.size or status.st_mtime_ns != self.modified:
            raise changed(self.path)

    @functools.cached_property
    def _map(self) -> np.ndarray:
        try:
            return np.asarray(np.memmap(self, U8, "r"))
        except OSError as error:
            raise _failure("map", self.path, error) from error

    def _complete(self, part: np.ndarray, start: int) -> bool:
        moved = self._fill(part, start)
        return moved == part.size or moved > 0 and self._complete(part[moved:], start + moved)

    def _complete_in_pieces(self, data: np.ndarray, start: int) -> bool:
        starts = range(start, start + data.size, PIECE)
        pieces = np.split(data, range(PIECE, data.size, PIECE))
        try:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(threads()) as pool:
                return all(pool.map(self._complete, pieces, starts))
        except RuntimeError:  # pools refuse work once the main thread has ended
            return all(map(self._complete, pieces, starts))

    def copy(self, start: int, count: int) -> np.ndarray:
        """Bytes in memory of their own."""
        data = allocate("cpu", count)
        whole = (self._complete if count <= PIECE else self._complete_in_pieces)(data, start)
        self.check_unchanged()  # last, so that a change during the read counts too
        if not whole:
            raise self.damaged("it ends early")
        return data

    def data(self, start: int, count: int) -> np.ndarray:
        """A tensor's bytes: read-only and in place if the file is mapped."""
        if not self.mapped:
            return self.copy(start, count)
        self.check_unchanged()
        return self._map[start : start + count]


def changed(path: Path) -> FileError:
    return FileError(f"{path} was changed after it was opened; load it again")


def read_text(path: Path, most: int = 1 << 28) -> str:
    source = Source(path)
    if source.size > most:
        raise BadFile(f"{path} has {source.size:,} bytes, and such a table may have {most:,}")
    text = source.copy(0, source.size).tobytes().decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise BadFile(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'")
    return text


def reserve(file: IO[bytes], size: int) -> None:
    """Claim a long file's room: a full disk then shows at once, and writing is a third faster."""
    if size > PIECE and hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # not every file system can
                raise


_unfinished: set[str] = set()
os.register_at_fork(after_in_child=_unfinished.clear)  # they stay the parent's


def _discard(partial: str) -> None:
    if partial in _unfinished:
        _unfinished.discard(partial)
        with contextlib.suppress(OSError):
            os.unlink(partial)


atexit.register(lambda: [*map(_discard, _unfinished.copy())])  # a daemon thread never unwinds


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the path's place once it is whole, and vanishes otherwise."""
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    partial = os.path.join(folder, f"{name[:50]}.{os.urandom(4).hex()}.partial")
    try:
        exists = os.path.exists(target)
        if exists and not (os.path.isfile(target) and os.access(target, os.W_OK)):
            raise FileError(f"cannot write {path}: it is read-only, or not a regular file")
        _unfinished.add(partial)
        with open(partial, "xb") as file:
            if exists:
                os.chmod(partial, stat.S_IMODE(os.stat(target).st_mode))
            yield file
            if exists:  # or a power cut could leave neither the old contents nor the new
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, target)
        _unfinished.discard(partial)
    except ToolkitError:
        raise
    except OSError as error:
        raise _failure("write", path, error) from error
    finally:
        _discard(partial)
