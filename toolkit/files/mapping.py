"""Tensors by name, each read when it is asked for."""

from __future__ import annotations

import difflib
import fnmatch
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np

from ..dtypes import Block, DType, Scalar
from ..errors import BadFile, BadKey
from ..kernel import I64, U8
from ..layout import MAX_AXES, MAX_SIZE, Layout, Shape, contiguous
from ..ops.cast import asarray
from ..ops.storage import check_nbytes, frombuffer, stored, to, with_storage
from ..sizes import slices
from ..tensor import Tensor
from .disk import PIECE, Source


class Entry(NamedTuple):
    """What is known of a tensor before it is read. `dtype` is None if the toolkit lacks it."""

    dtype: DType | None
    shape: Shape
    read: Callable[[], Tensor]


class TensorFile(Mapping[str, Tensor]):
    """A file's tensors. Each look-up reads one; `entries` has the dtypes and shapes for free."""

    reopening: tuple[Any, ...] | None = None  # how another process gets the same file

    def __init__(self, kind: str, entries: dict[str, Entry], metadata: dict[str, Any]) -> None:
        self.kind, self.entries, self.metadata = kind, entries, metadata

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.entries:
            raise unknown(name, self.entries)
        return self.entries[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.reopening is None:
            return super().__reduce_ex__(protocol)
        return *self.reopening, {"metadata": self.metadata}

    def __repr__(self) -> str:
        shown = list(itertools.islice(self.entries.items(), 20))
        rows = [f"\n  {name}: {entry.dtype or 'unreadable'} {entry.shape}" for name, entry in shown]
        more = "\n  ..." * (len(self) > len(shown))
        return f"<{self.kind} file of {len(self)} tensors{''.join(rows)}{more}>"


def unknown(name: object, names: Iterable[str]) -> BadKey:
    close = difflib.get_close_matches(str(name), names, 3, cutoff=0)
    return BadKey(f"there is no tensor {name!r}; the closest names are {close}")


def matching(pattern: Any, names: Sequence[str]) -> list[str]:
    """The names that a pattern matches as a whole, with `*`, `?` and `[0-3]` as in a shell."""
    if not (found := [name for name in names if fnmatch.fnmatchcase(name, str(pattern))]):
        raise unknown(pattern, names)
    return found


def unreadable(source: Source, name: str, shape: Shape, cause: str) -> Entry:
    """One tensor that cannot be read does not keep the others from it."""

    def refuse() -> NoReturn:
        raise BadFile(f"cannot read {name!r} from {source.path}: {cause}")

    return Entry(None, shape, refuse)


def checked_shape(source: Source, name: str, shape: Any) -> Shape:
    if (
        not isinstance(shape, list | tuple)
        or len(shape) > MAX_AXES
        or set(map(type, shape)) - {int}
        or min(shape, default=0) < 0
        or math.prod(filter(None, shape)) >= MAX_SIZE
    ):
        raise source.damaged(f"{name!r} has the shape {shape!r:.80}")
    return tuple(shape)


def size_of(source: Source, name: str, dtype: DType, shape: Shape) -> int:
    if isinstance(dtype, Block) and (shape[-1] if shape else 1) % dtype.block_size:
        raise source.damaged(f"{name!r} has the shape {shape}, which blocks of {dtype} do not fit")
    return dtype.row_size(math.prod(shape))


@functools.lru_cache(maxsize=1024)
def _layout(form: DType, shape: Shape) -> Layout:
    return contiguous(form, shape, "cpu")


def adopt(raw: np.ndarray, dtype: DType, shape: Shape) -> Tensor:
    """A tensor over bytes that were just read, which it owns, or over read-only mapped ones."""
    if dtype.name == "bool":
        raw = (raw != 0).view(U8)
    elif dtype.name == "int48":
        return frombuffer(raw.view(I64), dtype, shape)  # checks the range
    elif not raw.flags.writeable and raw.ctypes.data % math.gcd(dtype.block_bytes, 8):
        raw = raw.copy()
    place = _layout(dtype, shape) if dtype.form is dtype else contiguous(dtype, shape, "cpu")
    check_nbytes(raw, dtype, place)
    return with_storage(dtype, place, raw, raw.flags.writeable)


def _read(source: Source, start: int, nbytes: int, dtype: DType, shape: Shape) -> Tensor:
    return adopt(source.data(start, nbytes), dtype, shape)


def stored_at(source: Source, dtype: DType, shape: Shape, start: int, nbytes: int) -> Entry:
    return Entry(dtype, shape, functools.partial(_read, source, start, nbytes, dtype, shape))


def write_data(
    file: IO[bytes], tensor: Tensor, spelled: Callable[[Tensor], np.ndarray] = stored
) -> None:
    """Write a tensor's bytes. One whose rows must be gathered is copied a few at a time."""
    parts: Iterable[Tensor] = [tensor]
    if isinstance(tensor.dtype, Scalar) and tensor.ndim and tensor.nbytes > PIECE // 16:
        whole, rows = to(tensor, "cpu"), len(tensor)
        step = 4 * max(PIECE * rows // tensor.nbytes // 4, 1)  # four codes end on a byte
        views = map(whole.__getitem__, slices(rows, step))
        parts = (each if each.layout.is_contiguous else asarray(each) for each in views)
    for part in parts:
        data = spelled(part).data
        for start in range(0, len(data), PIECE):
            file.write(data[start : start + PIECE])
