"""Tensors by name, each read when it is asked for."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..backends.access import storage
from ..dtypes import Block, DType
from ..errors import BadFile, BadKey, BadValue
from ..kernel import BOOL, I64, U8
from ..layout import Shape, contiguous
from ..ops.storage import frombuffer, scale_buffers
from ..tensor import Tensor
from .disk import Source


class Entry(NamedTuple):
    """What is known of a tensor before it is read. `dtype` is None if the toolkit lacks it."""

    dtype: DType | None
    shape: Shape
    read: Callable[[], Tensor]


class TensorFile(Mapping[str, Tensor]):
    """A file's tensors. Each look-up reads one; `entries` has the dtypes and shapes for free."""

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

    def __repr__(self) -> str:
        shown = list(self.entries.items())[:20]
        rows = [f"\n  {name}: {entry.dtype or 'unreadable'} {entry.shape}" for name, entry in shown]
        more = "\n  ..." * (len(self) > len(shown))
        return f"<{self.kind} file of {len(self)} tensors{''.join(rows)}{more}>"


def unknown(name: object, names: Mapping[str, Any]) -> BadKey:
    close = difflib.get_close_matches(str(name), names, 3, cutoff=0)
    return BadKey(f"there is no tensor {name!r}; the closest names are {close}")


def unreadable(source: Source, name: str, shape: Shape, cause: str) -> Entry:
    """One tensor that cannot be read does not keep the others from it."""

    def refuse() -> NoReturn:
        raise BadFile(f"cannot read {name!r} from {source.path}: {cause}")

    return Entry(None, shape, refuse)


def checked_shape(source: Source, name: str, shape: Any) -> Shape:
    if (
        not isinstance(shape, list | tuple)
        or len(shape) > 32
        or not all(type(size) is int and size >= 0 for size in shape)
        or math.prod(filter(None, shape)) >= 2**56
    ):
        raise source.damaged(f"{name!r} has the shape {shape!r:.80}")
    return tuple(shape)


def size_of(source: Source, name: str, dtype: DType, shape: Shape) -> int:
    if isinstance(dtype, Block) and (shape[-1] if shape else 1) % dtype.block_size:
        raise source.damaged(f"{name!r} has the shape {shape}, which blocks of {dtype} do not fit")
    return dtype.row_size(math.prod(shape))


def adopt(raw: np.ndarray, dtype: DType, shape: Shape) -> Tensor:
    """A tensor over bytes that were just read, which it owns, or over read-only mapped ones."""
    if not isinstance(dtype, Block) and storage(dtype).numpy == BOOL:
        raw = (raw != 0).view(U8)
    if dtype.name == "int48":
        return frombuffer(raw.view(I64), dtype, shape)  # checks the range
    if raw.ctypes.data % math.gcd(dtype.block_bytes, 8):
        raw = raw.copy()
    place = contiguous(dtype, shape, "cpu")
    if raw.size != place.nbytes:
        raise BadValue(f"shape {shape} in {dtype} takes {place.nbytes:,} bytes; got {raw.size:,}")
    buffers = (raw, *scale_buffers(dtype, "cpu"))
    return Tensor(dtype, place, buffers, {} if raw.flags.writeable else None)


def stored_at(source: Source, name: str, dtype: DType, shape: Shape, start: int) -> Entry:
    nbytes = size_of(source, name, dtype, shape)
    source.require(start + nbytes, f"tensor {name!r}")
    return Entry(dtype, shape, lambda: adopt(source.data(start, nbytes), dtype, shape))
