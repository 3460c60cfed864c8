"""safetensors, whole or in shards. A metadata key describes the dtypes that the format lacks.

The library checks what is read. Its writer wants every tensor in memory at once, so it is not used.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ..dtypes import Affine, Block, DType, Scalar, affine, block_format
from ..dtypes import dtype as as_dtype
from ..dtypes.scalar import FLOAT32, SCALARS
from ..errors import BadFile, BadType, BadValue, MissingFile
from ..layout import Shape
from ..ops.storage import stored
from ..tensor import Tensor
from .disk import Source
from .mapping import Entry, TensorFile, adopt, checked_shape, size_of, stored_at, unreadable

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


def _header(source: Source) -> tuple[dict[str, Any], int]:
    """The header's fields, and where the data starts."""
    from safetensors import SafetensorError, safe_open

    length = int.from_bytes(source.read(0, 8).tobytes(), "little")
    source.require(8 + length, "its header")
    try:
        if length > _LONGEST_HEADER:
            raise ValueError("it is too long")
        fields = json.loads(source.read(8, length).tobytes())
        stop = max(
            (f["data_offsets"][1] for n, f in fields.items() if n != "__metadata__"), default=0
        )
        source.require(8 + length + stop, "its last tensor")
        with safe_open(source.path, "numpy"):
            return fields, 8 + length
    except BadFile:
        raise
    except (
        SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as e:
        raise source.damaged(f"its header is not valid ({e})") from None


def load(source: Source) -> TensorFile:
    fields, start = _header(source)
    metadata, entries = fields.pop("__metadata__", None) or {}, {}
    for name, field in fields.items():
        shape, tag = checked_shape(source, name, field["shape"]), field["dtype"]
        if tag in _TYPES:
            at = start + field["data_offsets"][0]
            entries[name] = stored_at(source, name, _TYPES[tag], shape, at)
        else:
            entries[name] = unreadable(source, name, shape, f"the toolkit has no dtype for {tag}")
    try:
        notes = json.loads(metadata.pop(KEY, '{"version": 1, "tensors": {}}'))
        if notes["version"] > VERSION:
            raise BadFile(f"{source.path} was written by a newer release; upgrade the toolkit")
        for name, note in notes["tensors"].items():
            entries[name] = _restored(source, name, note, entries)
    except BadFile:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise source.damaged(f"its {KEY!r} metadata is not valid ({error})") from None
    return TensorFile("safetensors", entries, metadata)


def load_shards(source: Source) -> TensorFile:
    """The tensors that an index such as model.safetensors.index.json lists."""
    try:
        homes = json.loads(source.read(0, min(source.size, _LONGEST_HEADER)).tobytes())[
            "weight_map"
        ]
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
        yield _Part(name, SCALARS[codes.numpy.name], shape)
    if isinstance(dtype, Affine):
        yield _Part(f"{name}:scale", FLOAT32, dtype.scale_shape(shape))
        yield _Part(f"{name}:zero_point", SCALARS["int32"], dtype.scale_shape(shape))


def write(file: IO[bytes], entries: dict[str, Entry], metadata: dict[str, Any]) -> None:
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
        if dtype != parts[name][0].dtype:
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
    base = file.write(len(header).to_bytes(8, "little") + header)
    for name, entry in entries.items():
        tensor = entry.read()
        arrays = [stored(tensor)]
        if isinstance(tensor.dtype, Affine):
            arrays += [tensor.dtype.scale, tensor.dtype.zero_point]
        for part, array in zip(parts[name], arrays, strict=True):
            file.seek(base + fields[part.name]["data_offsets"][0])
            file.write(array.reshape(-1).data)
