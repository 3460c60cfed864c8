"""`load` and `save`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..backends.host import needs_room
from ..dtypes import dtype as as_dtype
from ..errors import BadFile, BadType, BadValue, ToolkitError
from ..ops.storage import borrow, check_blocks
from .disk import Source, as_path, changed, replacing
from .mapping import Entry, TensorFile

_PICKLE = "is a pickle, which could run code when loaded; use a .safetensors file"
_PAGE = "is a web page; download the file itself, not the page that shows it"
_FOREIGN = {
    b"version https://git-lfs": "is a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"<!doctype": _PAGE,
    b"<html": _PAGE,
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    **{b"\x80" + bytes([protocol]): _PICKLE for protocol in (2, 3, 4, 5)},
}
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")


def load(path: Any, *, dtype: Any = None, copy: bool = True) -> Any:
    """A tensor from .npy; a lazy mapping of names to tensors from .npz, .safetensors or .gguf.

    A folder, an index of shards or one part of a split GGUF opens the whole checkpoint. `dtype`
    says what the raw bits in a .npy file mean; for .npz it is a dict by name. With `copy=False`,
    tensors read the mapped file in place where they can.
    """
    if os.path.isdir(path := as_path(path)):
        from .safetensors import find_in

        path = find_in(path)
    loaded = _load(source := Source(path, mapped=not copy), dtype)
    if isinstance(loaded, TensorFile):
        loaded.reopening = _reopen, (path.absolute(), dtype, copy, source.size, source.modified)
    return loaded


def _reopen(path: Path, dtype: Any, copy: bool, *status: int) -> TensorFile:
    file = load(path, dtype=dtype, copy=copy)
    if not isinstance(file, TensorFile) or not file.reopening or file.reopening[1][3:] != status:
        raise changed(path)
    return file


@needs_room
def _load(source: Source, dtype: Any) -> Any:
    from . import gguf, npy, safetensors

    path, start = source.path, source.copy(0, min(source.size, 64)).tobytes()
    if start.startswith(npy.MAGIC):
        return npy.load(source, None if dtype is None else as_dtype(dtype))
    is_safetensors = start[4:9] == b"\0\0\0\0{"  # its first bytes are a length, and spell anything
    if start.startswith((b"PK\3\4", b"PK\5\6")) and not is_safetensors:
        if not isinstance(dtype, Mapping | None):
            raise BadType(f"{path} holds several arrays, so dtype= is a dict by name")
        return npy.load_archive(source, {n: as_dtype(d) for n, d in (dtype or {}).items()})
    if dtype is not None:
        raise BadValue(f"dtype= is for .npy and .npz files, and {path} is neither; use .astype()")
    if start.startswith(gguf.MAGIC):
        return gguf.load(source)
    if is_safetensors:
        return safetensors.load(source)
    if path.suffix == ".json":
        return safetensors.load_shards(source)
    causes = (cause for sign, cause in _FOREIGN.items() if start.lstrip().lower().startswith(sign))
    other = "is truncated, or not a .npy, .npz, .safetensors or .gguf file" if start else "is empty"
    raise BadFile(f"{path} {next(causes, other)}")


def _entry(name: str, value: Any) -> Entry:
    try:
        check_blocks(tensor := borrow(value))
    except ToolkitError as error:
        raise type(error)(f"cannot save {name!r}: {error}") from None
    return Entry(tensor.dtype, tensor.shape, lambda: tensor)


def _check_names(names: Any) -> None:
    for name in names:
        if not isinstance(name, str):
            raise BadType(f"names in a file are strings; got {name!r}")
        if _UNWRITABLE.search(name):
            raise BadValue(f"the name {name!r} has a character that files cannot hold")


def save(path: Any, tensors: Any, *, metadata: Mapping[str, Any] | None = None) -> None:
    """Write one tensor to .npy, or a mapping of names to tensors to .npz, .safetensors or .gguf.

    The old file stays whole until the new one is. What `load` returned keeps its metadata when it
    is saved to a file of the same kind.
    """
    from . import gguf, npy, safetensors

    path = as_path(path)
    kind = path.suffix.lower().removeprefix(".")
    writers = {"npz": npy.write_archive, "safetensors": safetensors.write, "gguf": gguf.write}
    if kind == "npy":
        if isinstance(tensors, Mapping) or metadata:
            raise BadType(f"{path} can hold one tensor and nothing else; save to .safetensors")
        with replacing(path) as file:
            return npy.write(file, path.name, _entry(path.name, tensors))
    if kind not in writers:
        raise BadValue(f"the name {path} must end in .npy, .npz, .safetensors or .gguf")
    if not isinstance(tensors, Mapping) or not isinstance(metadata, Mapping | None):
        raise BadType(f"a .{kind} file takes its tensors and metadata by name: {{'w': tensor}}")
    if isinstance(tensors, TensorFile):
        entries = {n: e if e.dtype else _entry(n, e.read()) for n, e in tensors.entries.items()}
        metadata = tensors.metadata if metadata is None and tensors.kind == kind else metadata
    else:
        entries = {name: _entry(name, value) for name, value in tensors.items()}
    _check_names([*entries, *(metadata or {})])
    with replacing(path) as file:
        writers[kind](file, entries, dict(metadata or {}))
