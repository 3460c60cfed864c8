"""GGUF, the file format of ggml and llama.cpp.

The `gguf` package's reader takes seconds over a vocabulary, and never returns from a false array
length, so the container is read and written here.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..dtypes import Block, DType, dtypes
from ..dtypes.scalar import SCALARS
from ..errors import BadFile, BadType, BadValue, MissingFile
from ..sizes import round_up
from .disk import Source, reserve
from .mapping import Entry, TensorFile, checked_shape, size_of, stored_at, unreadable, write_data

MAGIC = b"GGUF"
_PLAIN = {
    0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64",
    30: "bfloat16",
}  # fmt: skip
TYPES: dict[int, DType] = {number: SCALARS[name] for number, name in _PLAIN.items()} | {
    d.ggml_type: d for d in dtypes() if isinstance(d, Block) and d.ggml_type is not None
}
TYPE_NUMBERS = {dtype: number for number, dtype in TYPES.items()}
_NUMBERS = {n: np.dtype(code) for n, code in enumerate("BbHhIif?..Qqd") if code != "."}
_NUMBER_TAGS = {type: tag for tag, type in _NUMBERS.items()}
_STRING, _ARRAY = 8, 9
_DEEPEST_ARRAY, _HIGHEST_RANK, _LONGEST_NAME = 8, 4, 63
_LONGEST_HEADER, _AHEAD = 1 << 30, 1 << 16  # bytes
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class _Cursor:
    """Reads a header from front to back, and never past the file's end."""

    def __init__(self, source: Source) -> None:
        self.source, self.at, self._data = source, 0, bytearray()

    def _require(self, stop: int) -> None:
        self.source.require(stop, "its header")
        if stop > _LONGEST_HEADER:
            raise self.source.damaged(f"its header is over {_LONGEST_HEADER:,} bytes long")

    def take(self, count: int) -> bytearray:
        start, self.at, held = self.at, self.at + count, len(self._data)
        if self.at > held:
            self._require(self.at)
            self._data += self.source.copy(
                held, min(self.at + _AHEAD, self.source.size) - held
            ).data
        return self._data[start : self.at]

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def count(self) -> int:
        """The length of a list whose items take 8 bytes or more."""
        count = self.integer(8)
        self._require(self.at + 8 * count)
        return count

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="surrogateescape")

    def value(self, tag: int, depth: int = 0) -> Any:
        if tag in _NUMBERS:
            return np.frombuffer(self.take(_NUMBERS[tag].itemsize), _NUMBERS[tag])[0]
        if tag == _STRING:
            return self.string()
        if tag != _ARRAY or depth == _DEEPEST_ARRAY:
            raise self.source.damaged(f"its metadata has a value of unknown type at byte {self.at}")
        if (tag := self.integer(4)) in _NUMBERS:
            return np.frombuffer(self.take(self.integer(8) * _NUMBERS[tag].itemsize), _NUMBERS[tag])
        if tag == _STRING:
            return [self.string() for _ in range(self.count())]
        return [self.value(tag, depth + 1) for _ in range(self.count())]

    def new_name(self, taken: Mapping[str, Any]) -> str:
        if (name := self.string()) in taken:
            raise self.source.damaged(f"it has the name {name!r:.80} twice")
        return name


def alignment(metadata: Mapping[str, Any]) -> int:
    value = metadata.get("general.alignment", 32)
    if not isinstance(value, int | np.uint32) or not 0 < value < 2**32 or value & (value - 1):
        raise BadValue(f"general.alignment must be a power of two, as uint32; got {value!r:.80}")
    return int(value)


def _load_part(source: Source) -> TensorFile:
    cursor, metadata, infos = _Cursor(source), dict[str, Any](), dict[str, Any]()
    if cursor.take(4) != MAGIC:
        raise source.damaged("it does not start as a GGUF file does")
    if (version := cursor.integer(4)) not in (2, 3):
        kind = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
        raise BadFile(f"{source.path} is a {kind} GGUF; convert it to little-endian version 2 or 3")
    tensor_count, key_count = cursor.count(), cursor.count()
    for _ in range(key_count):
        key = cursor.new_name(metadata)
        metadata[key] = cursor.value(cursor.integer(4))
    for _ in range(tensor_count):
        name, rank = cursor.new_name(infos), cursor.integer(4)
        if rank > _HIGHEST_RANK:
            raise source.damaged(f"{name!r:.80} has {rank} axes")
        *sizes, number, offset = struct.unpack(f"<{rank}QIQ", cursor.take(8 * rank + 12))
        infos[name] = offset, checked_shape(source, name, sizes[::-1]), number
    try:
        start = round_up(cursor.at, step := alignment(metadata))
    except BadValue as error:
        raise source.damaged(error) from None
    entries, spans = {}, []
    for name, (offset, shape, number) in infos.items():
        if number in TYPES:
            nbytes = size_of(source, name, TYPES[number], shape)
            entries[name] = stored_at(source, TYPES[number], shape, start + offset, nbytes)
            spans.append((offset, offset + nbytes, name))
        else:
            cause = f"ggml type {number} is retired, or unknown here"
            entries[name] = unreadable(source, name, shape, cause)
    end = 0
    for offset, stop, name in sorted(spans):
        if offset % step or offset < end and offset < stop:
            raise source.damaged(f"{name!r:.80} is misaligned, or overlaps another tensor")
        source.require(start + stop, f"tensor {name!r:.80}")
        end = max(end, stop)
    return TensorFile("gguf", entries, metadata)


def parts(path: Path) -> list[Path]:
    """All the files of a split GGUF, as the name of any one tells them."""
    if not (match := _PART.fullmatch(path.name)):
        return [path]
    stem, count = match.groups()
    return [path.with_name(f"{stem}-{i + 1:05}-of-{count}.gguf") for i in range(int(count))]


def load(source: Source) -> TensorFile:
    """A file; or, given any part of a split file, the whole."""
    given = _load_part(source)
    count = given.metadata.get("split.count", 0)
    if not isinstance(count, np.integer) or count < 2:
        return given
    if len(paths := parts(source.path)) != count:
        raise MissingFile(
            f"{source.path} is one of {count} parts; name them NAME-00001-of-{count:05}.gguf and on"
        )
    files = [given if p == source.path else _load_part(Source(p, source.mapped)) for p in paths]
    entries = {name: entry for file in files for name, entry in file.entries.items()}
    promised = files[0].metadata.get("split.tensors.count", 0)
    if not np.array_equal(promised, len(entries)) or len(entries) != sum(map(len, files)):
        raise source.damaged(f"its parts hold {len(entries)} different tensors, not {promised}")
    metadata = {k: v for k, v in files[0].metadata.items() if not k.startswith("split.")}
    return TensorFile("gguf", entries, metadata)


def _string(text: str) -> bytes:
    try:
        data = text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise BadValue(f"{text!r:.80} has a lone surrogate, which UTF-8 cannot hold") from None
    return struct.pack("<Q", len(data)) + data


def _typed(value: Any) -> np.ndarray:
    """Python's numbers take the types that llama.cpp expects of most keys, where they fit."""
    array = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic) or array.dtype.kind not in "if":
        return array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind == "f":
        sizes, limits = abs(array[np.isfinite(array) & (array != 0)]), np.finfo("f4")
        return array if ((sizes < limits.tiny) | (sizes > limits.max)).any() else array.astype("f4")
    narrow = ("i4", "u4") if array.ndim else ("u4", "i4")
    return next((array.astype(t) for t in narrow if (array.astype(t) == array).all()), array)


def _value(key: str, value: Any) -> tuple[int, bytes]:
    """A metadata value's type tag and bytes."""
    if isinstance(value, str):
        return _STRING, _string(value)
    if isinstance(value, list | tuple) and set(map(type, value)) <= {str}:
        return _ARRAY, struct.pack("<IQ", _STRING, len(value)) + b"".join(map(_string, value))
    if isinstance(value, list | tuple) and not any(isinstance(v, int | float) for v in value):
        items = [_value(key, item) for item in value]
        tags = {tag for tag, _ in items}
        if len(tags) == 1:
            body = b"".join(data for _, data in items)
            return _ARRAY, struct.pack("<IQ", tags.pop(), len(items)) + body
    elif not isinstance(value, list | tuple) or all(map(np.isscalar, value)):
        array = _typed(value)
        if (tag := _NUMBER_TAGS.get(array.dtype)) is not None:
            if array.ndim > 1:
                return _value(key, list(array))
            if array.ndim:
                return _ARRAY, struct.pack("<IQ", tag, len(array)) + array.tobytes()
            return tag, array.tobytes()
    raise BadType(
        f"GGUF metadata holds numbers, strings and lists of one type; {key!r} is {value!r:.80}"
    )


def _info(name: str, entry: Entry, offset: int) -> bytes:
    if entry.dtype not in TYPE_NUMBERS:
        raise BadType(
            f"GGUF has no type for {name!r} ({entry.dtype}); save to .safetensors, or convert it "
            f"to one of {', '.join(map(str, TYPE_NUMBERS))}"
        )
    if len(entry.shape) > _HIGHEST_RANK or len(spelled := _string(name)) - 8 > _LONGEST_NAME:
        raise BadValue(
            f"ggml takes at most {_HIGHEST_RANK} axes and names of {_LONGEST_NAME} bytes; rename "
            f"or reshape {name!r} {entry.shape}, or save to .safetensors"
        )
    rank, number = len(entry.shape), TYPE_NUMBERS[entry.dtype]
    return spelled + struct.pack(f"<I{rank}QIQ", rank, *entry.shape[::-1], number, offset)


def header(entries: Mapping[str, Entry], metadata: Mapping[str, Any]) -> tuple[bytes, int]:
    """All that comes before the tensors, without its padding; and the size of the whole file."""
    step, offset = alignment(metadata), 0
    pieces = [MAGIC, struct.pack("<IQQ", 3, len(entries), len(metadata))]
    for key, value in metadata.items():
        tag, data = _value(key, value)
        pieces += [_string(key), struct.pack("<I", tag), data]
    for name, entry in entries.items():
        pieces.append(_info(name, entry, offset))
        assert entry.dtype
        offset += round_up(entry.dtype.row_size(math.prod(entry.shape)), step)
    if len(whole := b"".join(pieces)) > _LONGEST_HEADER:
        raise BadValue(f"a GGUF's metadata may take {_LONGEST_HEADER:,} bytes; save it as tensors")
    return whole, round_up(len(whole), step) + offset


def write(file: BinaryIO, entries: dict[str, Entry], metadata: dict[str, Any]) -> None:
    step, (start, size) = alignment(metadata), header(entries, metadata)
    reserve(file, size)
    file.write(start + bytes(-len(start) % step))
    for entry in entries.values():
        write_data(file, tensor := entry.read())
        file.write(bytes(-tensor.nbytes % step))
