"""safetensors, whole or in shards. A metadata key describes the dtypes that the format lacks.

The library is not used. Its reader maps the whole file, which a memory cap forbids, and tells no
offsets. Its writer wants every tensor in memory at once.
"""

from __future__ import annotations

import contextlib
import json
import math
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..backends.access import storage
from ..dtypes import Affine, Block, DType, Scalar, affine, block_format
from ..dtypes import dtype as as_dtype
from ..dtypes.scalar import FLOAT32, SCALARS
from ..errors import BadFile, BadType, BadValue, FileError, MissingFile
from ..layout import Shape
from ..ops.storage import borrow, scale_buffers
from ..tensor import Tensor
from .disk import Source, reserve
from .mapping import (
    Entry,
    TensorFile,
    adopt,
    checked_shape,
    size_of,
    stored_at,
    unreadable,
    write_data,
)

KEY, VERSION = "toolkit", 1
_TAGS = {
    "bool": "BOOL", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{n}": f"{kind[0].upper()}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
}  # fmt: skip
_TYPES = {tag: SCALARS[name] for name, tag in _TAGS.items()} | {"F4": SCALARS["float4_e2m1fn"]}
_LONGEST_HEADER = 100_000_000  # the library's limit


def _describe(dtype: DType) -> Any:
    if isinstance(dtype, Affine):
        options = {n: getattr(dtype, n) for n in ("axis", "group", "symmetric", "rounding")}
        return {"affine": dtype.storage.name, **options}
    if isinstance(dtype, Block) and dtype.recipe:
        return {"block_format": dtype.name, **dict(dtype.recipe)}
    return dtype.name


def _described(description: Any) -> DType:
    if isinstance(description, dict):
        options = dict(description)
        if "block_format" in options:
            return block_format(options.pop("block_format"), **options)
        return affine(options.pop("affine"), **options)
    return as_dtype(description)


def _restored(source: Source, name: str, note: Any, entries: dict[str, Entry]) -> Entry:
    """The tensor that a note describes. Its scales leave `entries`."""
    dtype, shape = _described(note["dtype"]), checked_shape(source, name, note["shape"])
    size_of(source, name, dtype, shape)
    parts = []
    for part in _parts(name, dtype, shape):
        parts.append(entries[name] if part.name == name else entries.pop(part.name))
        if (parts[-1].dtype, parts[-1].shape) != (part.dtype, part.shape):
            raise BadValue(f"{part.name!r} is not {part.dtype} {part.shape}")

    def read() -> Tensor:
        full = dtype
        try:
            if isinstance(dtype, Affine):
                scale, zero_point = (part.read().numpy() for part in parts[1:])
                if not np.isfinite(scale).all():
                    raise BadValue("a scale is not finite")
                full = dtype.with_scales(scale, zero_point)
            return adopt(parts[0].read().buffers[0], full, shape)
        except BadValue as error:
            raise source.damaged(f"{name!r}: {error}") from None

    return Entry(dtype, shape, read)


def _json(source: Source, start: int, length: int) -> Any:
    if length > _LONGEST_HEADER:
        raise ValueError(f"it is over {_LONGEST_HEADER:,} bytes long")
    return json.loads(source.copy(start, length).tobytes())


def _entries(source: Source, fields: dict[str, Any], start: int) -> dict[str, Entry]:
    """The format demands that the tensors fill the rest of the file, without gaps or overlaps."""
    entries, spans, end = {}, [], 0
    for name, field in fields.items():
        shape, tag = checked_shape(source, name, field["shape"]), field["dtype"]
        first, stop = map(operator.index, field["data_offsets"])
        spans.append((first, stop, name))
        if tag not in _TYPES:
            entries[name] = unreadable(source, name, shape, f"the toolkit has no dtype for {tag}")
        elif stop - first == (dtype := _TYPES[tag]).row_size(math.prod(shape)):
            entries[name] = stored_at(source, dtype, shape, start + first, stop - first)
        else:
            raise ValueError(f"{name!r} has {stop - first:,} bytes for {tag} {shape}")
    for first, stop, name in sorted(spans):
        if not end == first <= stop:
            raise ValueError(f"{name!r} does not start where the tensor before it ends")
        end = stop
    source.require(start + end, "its last tensor")
    if start + end < source.size:
        raise ValueError(f"it leaves {source.size - start - end:,} bytes to no tensor")
    return entries


@contextlib.contextmanager
def _parsing(source: Source, what: str) -> Iterator[None]:
    """JSON from a file can have any structure."""
    try:
        yield
    except FileError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise source.damaged(f"{what} is not valid ({error})") from None


def load(source: Source) -> TensorFile:
    source.require(8, "its header")
    length = int.from_bytes(source.copy(0, 8).tobytes(), "little")
    source.require(8 + length, "its header")
    with _parsing(source, "its header"):
        fields = _json(source, 8, length)
        metadata = fields.pop("__metadata__", None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise TypeError("its metadata must be strings")
        entries = _entries(source, fields, 8 + length)
    if KEY in metadata:
        with _parsing(source, f"its {KEY!r} metadata"):
            notes = json.loads(metadata.pop(KEY))
            if notes["version"] > VERSION:
                raise BadFile(f"{source.path} was written by a newer release; upgrade the toolkit")
            for name, note in notes["tensors"].items():
                entries[name] = _restored(source, name, note, entries)
    return TensorFile("safetensors", entries, metadata)


def load_shards(source: Source) -> TensorFile:
    """The tensors that an index such as model.safetensors.index.json lists."""
    try:
        homes = _json(source, 0, source.size)["weight_map"]
        paths = {home: Path(home) for home in homes.values()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise BadFile(
            f"{source.path} is not an index of safetensors shards: it has no valid 'weight_map'"
        ) from None
    if any(p.is_absolute() or ".." in p.parts or "\0" in str(p) for p in paths.values()):
        raise source.damaged("it names a shard outside its folder")
    shards = {h: load(Source(source.path.parent / p, source.mapped)) for h, p in paths.items()}
    for name, home in homes.items():
        if name not in shards[home]:
            raise source.damaged(f"it puts {name!r} in {home}, which has no such tensor")
    entries = {name: shards[home].entries[name] for name, home in homes.items()}
    metadata = {key: value for shard in shards.values() for key, value in shard.metadata.items()}
    return TensorFile("safetensors", entries, metadata)


def find_in(folder: Path) -> Path:
    """The index or the single file of a checkpoint."""
    found = sorted(folder.glob("*.safetensors.index.json")) or sorted(folder.glob("*.safetensors"))
    if len(found) != 1:
        names = ", ".join(path.name for path in found) or "no safetensors file"
        raise MissingFile(f"the folder {folder} holds {names}; give the path of one file")
    return found[0]


class _Part(NamedTuple):
    """An array as the format sees it."""

    name: str
    dtype: Scalar
    shape: Shape


def _parts(name: str, dtype: DType, shape: Shape) -> Iterator[_Part]:
    codes = dtype.storage if isinstance(dtype, Affine) else dtype
    if isinstance(codes, Block):
        yield _Part(name, SCALARS["uint8"], (*shape[:-1], codes.row_size(shape[-1])))
    elif codes.block_size > 1:
        yield _Part(name, SCALARS["uint8"], (codes.row_size(math.prod(shape)),))
    else:
        yield _Part(name, SCALARS["int64"] if codes.name == "int48" else storage(codes), shape)
    if isinstance(dtype, Affine):
        yield _Part(f"{name}:scale", FLOAT32, dtype.scale_shape(shape))
        yield _Part(f"{name}:zero_point", SCALARS["int32"], dtype.scale_shape(shape))


def write(file: BinaryIO, entries: dict[str, Entry], metadata: dict[str, Any]) -> None:
    for key, value in metadata.items():
        if not isinstance(value, str):
            raise BadType(f"safetensors metadata holds only strings; {key!r} is {value!r:.80}")
        if any("\ud800" <= character <= "\udfff" for character in value):
            raise BadValue(f"the metadata {key!r} has a lone surrogate, which UTF-8 cannot hold")
    if KEY in metadata:
        raise BadValue(f"the metadata key {KEY!r} is reserved; choose another")
    parts, notes = {}, {}
    for name, (dtype, shape, _) in entries.items():
        assert dtype
        parts[name] = list(_parts(name, dtype, shape))
        if dtype is not parts[name][0].dtype:
            notes[name] = {"dtype": _describe(dtype), "shape": shape}
    if notes:
        metadata = metadata | {KEY: json.dumps({"version": VERSION, "tensors": notes})}
    fields: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    flat, end = [part for each in parts.values() for part in each], 0
    for part in flat:
        if part.name in fields or part.name == "__metadata__":
            raise BadValue(f"the file needs the name {part.name!r} for itself; rename that tensor")
        fields[part.name] = {"dtype": _TAGS[part.dtype.name], "shape": part.shape}
    for part in sorted(flat, key=lambda part: -part.dtype.bits):  # so that each is aligned
        start, end = end, end + part.dtype.row_size(math.prod(part.shape))
        fields[part.name]["data_offsets"] = start, end
    header = json.dumps(fields, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _LONGEST_HEADER:
        raise BadValue(
            f"a header may take {_LONGEST_HEADER:,} bytes; save long metadata as tensors"
        )
    base = file.write(len(header).to_bytes(8, "little") + header)
    reserve(file, base + end)
    written = 0
    for name, entry in entries.items():
        tensor = entry.read()
        scales = map(borrow, scale_buffers(tensor.dtype, "cpu"))
        for part, each in zip(parts[name], (tensor, *scales), strict=True):
            start, stop = fields[part.name]["data_offsets"]
            if start != written:  # a seek empties the file's buffer
                file.seek(base + start)
            write_data(file, each)
            written = stop
