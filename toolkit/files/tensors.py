"""`load` and `save`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ..dtypes import dtype as as_dtype
from ..errors import BadFile, BadType, BadValue, ToolkitError
from ..ops.storage import borrow, check_blocks
from .disk import Source, as_path, replacing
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


def load(path: Any, *, dtype: Any = None, copy: bool = True) -> Any:
    """A tensor from .npy; a lazy mapping of names to tensors from .npz, .safetensors or .gguf.

    A folder, an index of shards or one part of a split GGUF opens the whole checkpoint. `dtype`
    says what the raw bits in a .npy file mean; for .npz it is a dict by name. With `copy=False`,
    tensors read the mapped file in place where they can.
    """
    from . import gguf, npy, safetensors

    path = as_path(path)
    source = Source(safetensors.find_in(path) if os.path.isdir(path) else path, mapped=not copy)
    start = source.read(0, min(source.size, 64)).tobytes()
    if start.startswith(npy.MAGIC):
        return npy.load(source, None if dtype is None else as_dtype(dtype))
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        if not isinstance(dtype, Mapping | None):
            raise BadType(f"{path} holds several arrays, so dtype= is a dict by name")
        return npy.load_archive(source, {n: as_dtype(d) for n, d in (dtype or {}).items()})
    if dtype is not None:
        raise BadValue(f"dtype= is for .npy and .npz files, and {path} is neither; use .astype()")
    if start.startswith(gguf.MAGIC):
        return gguf.load(source)
    if start[4:9] == b"\0\0\0\0{":
        return safetensors.load(source)
    if source.path.suffix == ".json":
        return safetensors.load_shards(source)
    causes = (cause for sign, cause in _FOREIGN.items() if start.lstrip().lower().startswith(sign))
    other = "is truncated, or not a .npy, .npz, .safetensors or .gguf file" if start else "is empty"
    raise BadFile(f"{source.path} {next(causes, other)}")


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
        if any(c == "\0" or "\ud800" <= c <= "\udfff" for c in name):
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
            return npy.write(file, path.name, _entry(path.name, tensors).read())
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
