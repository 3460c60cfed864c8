"""numpy's .npy and .npz, with the TOSA reference model's spellings of the types that numpy lacks.

numpy's own header functions cannot be used: they refuse ml_dtypes' `<f1`, and cannot write `<V2`.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import io
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from ..backends.access import storage
from ..backends.host import allocate, needs_room
from ..dtypes import Block, DType, Scalar
from ..dtypes.scalar import BFLOAT16, FLOAT32, SCALARS
from ..errors import BadFile, BadType, BadValue, ToolkitError
from ..layout import Shape
from ..ops.storage import borrow, frombuffer
from ..sizes import round_up
from ..tensor import Tensor
from .disk import Source, reserve
from .mapping import Entry, TensorFile, adopt, checked_shape, unknown, unreadable, write_data

MAGIC = b"\x93NUMPY"
_HEADER_BYTES = 128  # the only length that the reference model reads
_LONGEST_HEADER = 10_000  # numpy's limit
_DEFLATE_RATIO = 1032  # the most that deflate can reach
_CHUNK = 1 << 19  # stays in cache for the checksum and the copy
_GARBLED = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    OverflowError,
)
# Other readers skip this comment. It names a type that the header's own spelling does not.
_NOTE = re.compile(r"# toolkit(\d+):(\w+)\s")


class Header(NamedTuple):
    type: np.dtype
    shape: Shape
    fortran: bool
    dtype: DType | None  # None for raw bits, text, records and objects
    length: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.type.itemsize


@functools.lru_cache(maxsize=256)
def _scalar(type: np.dtype) -> Scalar | None:
    return SCALARS.get(type.name)  # numpy takes microseconds over a name


@functools.lru_cache(maxsize=256)
def _fields(text: str) -> tuple[np.dtype, Any, bool]:
    fields = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text.strip()))  # Python 2 wrote 3L
    spelling, shape, fortran = fields["descr"], fields["shape"], fields["fortran_order"]
    if not isinstance(spelling, str | list) or not isinstance(fortran, bool):
        raise TypeError
    return (
        np.dtype(ml_dtypes.float8_e5m2 if spelling in ("<f1", "|f1") else spelling),
        shape,
        fortran,
    )


def _header(source: Source, name: str, file: IO[bytes]) -> Header:
    start = file.read(8)
    if start[:6] != MAGIC or start[6:7] not in (b"\1", b"\2", b"\3"):
        raise source.damaged(f"{name!r} does not start with a .npy header of version 1 to 3")
    width = 2 if start[6] == 1 else 4
    length = int.from_bytes(file.read(width), "little")
    text = file.read(min(length, _LONGEST_HEADER)).decode("latin-1")
    try:
        type, shape, fortran = _fields(text)
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError, Warning):
        raise source.damaged(f"the header of {name!r} is truncated or garbled") from None
    dtype = BFLOAT16 if type == np.dtype("V2") else _scalar(type)
    if note := _NOTE.search(text):
        if note[1] != "1" or note[2] not in SCALARS:
            raise BadFile(f"{source.path} is damaged, or needs a newer release: it says {note[0]}")
        dtype = SCALARS[note[2]]
    shape = checked_shape(source, name, shape)
    return Header(type, shape, fortran, dtype, 8 + width + length)


def _as_dtype(array: np.ndarray, dtype: DType) -> Tensor:
    """The tensor that an array of codes or raw bits stands for."""
    kind, width = array.dtype.kind, array.itemsize
    if isinstance(dtype, Block):
        if width == 1 and array.ndim and array.shape[-1] % dtype.block_bytes == 0:
            length = array.shape[-1] // dtype.block_bytes * dtype.block_size
            return frombuffer(array.view("u1"), dtype, (*array.shape[:-1], length))
        raise BadValue(f"{dtype} needs rows of bytes, {dtype.block_bytes} to a block")
    scalar = storage(dtype)
    if array.dtype == scalar.numpy and not scalar.is_packed:
        return adopt(array.reshape(-1).view("u1"), dtype, array.shape)
    if scalar.is_integer and kind in "iu":
        return frombuffer(array, dtype, array.shape)
    if dtype.name == "int4" and kind == "V" and width == 1:
        return borrow(array.view(ml_dtypes.int4))
    foreign = scalar.numpy.isbuiltin != 1  # numpy lacks it, so people keep its bits in any integer
    if width == scalar.code.itemsize and kind in ("Vui" if foreign else "Vu"):
        if scalar.is_packed:
            return frombuffer(array.view(scalar.code), dtype, array.shape)
        return adopt(array.reshape(-1).view("u1"), dtype, array.shape)
    is_widened = (array.dtype, dtype) == (FLOAT32.numpy, BFLOAT16)  # as TOSA 0.80 stores it
    if is_widened and not array.view("u4").astype("u2").any():
        return frombuffer(np.asarray(array.view("u4") >> 16, "u2"), dtype, array.shape)
    raise BadValue(
        f"it holds {array.dtype.name} values, not the bits of {dtype}; load it without dtype=, "
        "then convert it with .astype()"
    )


def _entry(
    source: Source, name: str, header: Header, dtype: DType | None, data: Callable[[], np.ndarray]
) -> Entry:
    type, shape, dtype = header.type, header.shape, dtype or header.dtype
    raw_bits = type.kind == "V" and not type.fields and not type.shape and type.itemsize
    if type.hasobject:
        return unreadable(source, name, shape, "it is a pickle, which could run code when loaded")
    if not raw_bits and not _scalar(type):
        return unreadable(source, name, shape, f"the toolkit has no dtype for numpy's {type}")
    if dtype is None:
        cause = "it holds raw bits; say what they mean, as in dtype='float8_e4m3fn'"
        return unreadable(source, name, shape, cause)

    @needs_room
    def read() -> Tensor:
        array = data().view(type).reshape(shape, order="F" if header.fortran else "C")
        flipped = header.fortran and isinstance(dtype, Scalar)  # then its bytes can stay in place
        array = np.asarray(array.T if flipped else array, type.newbyteorder("="), order="C")
        try:
            return _as_dtype(array, dtype).T if flipped else _as_dtype(array, dtype)
        except BadValue as error:
            raise BadValue(f"cannot read {name!r} from {source.path}: {error}") from None

    return Entry(dtype, read().shape if isinstance(dtype, Block) else shape, read)


def load(source: Source, dtype: DType | None) -> Tensor:
    name, first = source.path.name, min(source.size, 12 + _LONGEST_HEADER)
    header = _header(source, name, io.BytesIO(source.copy(0, first).data))
    if not header.type.hasobject:
        source.require(header.length + header.nbytes, f"shape {header.shape}")
    entry = _entry(source, name, header, dtype, lambda: source.data(header.length, header.nbytes))
    return entry.read()


@contextlib.contextmanager
def _zip_errors(source: Source) -> Iterator[None]:
    try:
        try:
            yield
        finally:
            source.check_unchanged()
    except ToolkitError:
        raise
    except _GARBLED as error:
        raise source.damaged(f"its archive is truncated or garbled ({error})") from None


def _member(
    source: Source,
    archive: Callable[[int], zipfile.ZipFile],
    info: zipfile.ZipInfo,
    dtype: DType | None,
) -> Entry:
    name = info.filename.removesuffix(".npy")
    source.require(info.compress_size, repr(name))
    ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _DEFLATE_RATIO}.get(info.compress_type)
    if ratio is None or name == info.filename:
        return unreadable(source, name, (), "it is not an array as numpy stores them")
    with archive(os.getpid()).open(info) as file:
        header = _header(source, name, file)
    needed = header.length + header.nbytes
    if not header.type.hasobject and not needed == info.file_size <= ratio * info.compress_size:
        raise source.damaged(f"{name!r} does not have the {needed:,} bytes that its shape needs")

    def data() -> np.ndarray:
        raw = allocate("cpu", header.nbytes)
        with _zip_errors(source), archive(os.getpid()).open(info) as file:
            file.read(header.length)
            for start in range(0, raw.size, _CHUNK):
                chunk = raw[start : start + _CHUNK]
                chunk.data[:] = file.read(chunk.size)  # a short read raises
        return raw

    return _entry(source, name, header, dtype, data)


def load_archive(source: Source, dtypes: Mapping[str, DType]) -> TensorFile:
    # Each process has its own, because another thread may hold an archive's lock during a fork.
    archive = functools.cache(lambda process: zipfile.ZipFile(source))
    with _zip_errors(source):
        infos = {i.filename.removesuffix(".npy"): i for i in archive(os.getpid()).infolist()}
        if any(info.filename.endswith("data.pkl") for info in infos.values()):
            raise BadFile(
                f"{source.path} is a PyTorch pickle, which could run code when loaded; use the "
                "model's .safetensors file"
            )
        if infos and not any(info.filename.endswith(".npy") for info in infos.values()):
            raise BadFile(f"{source.path} is a zip archive without .npy files; unpack it first")
        for name in dtypes.keys() - infos.keys():
            raise unknown(name, infos)
        entries = {n: _member(source, archive, info, dtypes.get(n)) for n, info in infos.items()}
    return TensorFile("npz", entries, {})


def _header_for(name: str, dtype: DType | None, shape: Shape) -> bytes:
    if not isinstance(dtype, Scalar):
        raise BadType(
            f"numpy's files have no place for the scales of {name!r} ({dtype}); save to "
            ".safetensors, or save its .numpy() or .codes()"
        )
    raw_bits = dtype.numpy.isbuiltin != 1
    spelling = f"<V{dtype.numpy.itemsize}" if raw_bits else dtype.numpy.str
    spelling = "|u1" if dtype.name == "float8_e5m2" else spelling
    text = f"{{'descr': '{spelling}', 'fortran_order': False, 'shape': {shape}, }}"
    if raw_bits or _scalar(dtype.numpy) is not dtype:
        text += f" # toolkit1:{dtype.name}"
    length = max(_HEADER_BYTES, round_up(len(text) + 11, 64)) - 10
    return MAGIC + b"\1\0" + length.to_bytes(2, "little") + f"{text:{length - 1}}\n".encode()


def _codes(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.codes()).reshape(-1).view("u1")


def write(file: BinaryIO, name: str, entry: Entry) -> None:
    start, tensor = file.write(_header_for(name, entry.dtype, entry.shape)), entry.read()
    reserve(file, start + tensor.size * tensor.dtype.numpy.itemsize)
    write_data(file, tensor, _codes)


def write_archive(file: BinaryIO, entries: dict[str, Entry], metadata: dict[str, Any]) -> None:
    if metadata:
        raise BadValue("numpy's files have no place for metadata; save to .safetensors or .gguf")
    with zipfile.ZipFile(file, "w") as archive:
        for name, entry in entries.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                member.write(_header_for(name, entry.dtype, entry.shape))
                write_data(member, entry.read(), _codes)
