"""Block formats that users define. They are rows like the built-in ones, so all kernels apply."""

from __future__ import annotations

import functools
import re
import zlib
from typing import Any

import numpy as np

from ..errors import BadType, BadValue
from ..kernel import F32
from .block import Block, Number
from .fields import Bits, Field, Joined
from .formats import E8M0, floating
from .levels import Codebook, Levels, Uniform
from .names import dtype, is_taken
from .scalar import SCALARS

_GROUPS = (16, 32, 64, 128, 256)
_SCALES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "e8m0")


def block_format(
    name: str | None = None,
    *,
    bits: int | None = None,
    group: int = 32,
    scale: Any = "float16",
    codebook: Any = None,
    offset: bool = False,
) -> Block:
    """A new block format: each `group` values are `scale * level`, plus an offset if asked for.

    The levels are the entries of `codebook`, or else the integers of `bits` bits: signed, or from
    0 with an offset (one signed bit is -1 or 1). `scale` is the float type of the scale and the
    offset, or "e8m0" for powers of two. Pass the result wherever a dtype goes.
    """
    entries = None if codebook is None else _entries(codebook)
    if bits is None and entries:
        bits = (len(entries) - 1).bit_length()
    if not isinstance(bits, int | np.integer) or not 1 <= bits <= 8:
        raise BadValue(f"bits is an integer from 1 to 8, or follows from a codebook; got {bits!r}")
    if not isinstance(group, int | np.integer) or group not in _GROUPS:
        raise BadValue(f"group is one of {', '.join(map(str, _GROUPS))}; got {group!r}")
    if not isinstance(offset, bool | np.bool_):
        raise BadType(f"offset is True or False, and has the scale's type; got {offset!r}")
    bits, group, offset = int(bits), int(group), bool(offset)
    if entries and len(entries) > 2**bits:
        raise BadValue(f"{bits} bits address {2**bits} levels; the codebook has {len(entries)}")
    scale = "e8m0" if str(scale).lower() == "e8m0" else dtype(scale).name
    if scale not in _SCALES:
        raise BadValue(f"scale is one of {', '.join(_SCALES)}; got {scale}")
    if offset and scale == "e8m0":
        raise BadValue("an offset needs a sign, which e8m0 lacks; choose a float type as the scale")
    if name is None:
        kind = f"book{zlib.crc32(np.array(entries, '<f4')):08x}_" if entries else "int"
        name = f"{kind}{bits}_g{group}_{scale}" + "_offset" * offset
    if not isinstance(name, str) or not re.fullmatch(r"\w{1,64}", name, re.ASCII):
        raise BadValue(f"a format's name is up to 64 letters, digits and underscores; got {name!r}")
    if is_taken(name):
        raise BadValue(f"{name!r} already names a dtype; choose another name")

    width = 1 if scale == "e8m0" else SCALARS[scale].block_bytes
    header = width * (1 + offset)
    recipe = dict(bits=bits, group=group, scale=scale, codebook=entries, offset=offset)
    return Block(
        name,
        group,
        header + group * bits // 8,
        Number(_planes(header, bits, group), _levels(bits, entries, offset)),
        _float(scale, 0),
        _float(scale, width) if offset else None,
        rule="mean" if (bits, entries, offset) == (1, None, False) else None,
        recipe=tuple(recipe.items()),
    )


def _entries(codebook: Any) -> tuple[float, ...]:
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(codebook, F32)
    except (TypeError, ValueError):
        raise BadType(f"a codebook is a list of numbers; got {codebook!r:.80}") from None
    if array.ndim != 1 or not 2 <= len(array) <= 256 or len(np.unique(array)) < 2:
        raise BadValue(f"a codebook lists 2 to 256 numbers, not all equal; got {codebook!r:.80}")
    if not 1e-6 <= (largest := abs(array).max()) <= 1e6:
        raise BadValue(f"a codebook's largest magnitude lies from 1e-6 to 1e6; got {largest}")
    return tuple(array.tolist())


def _levels(bits: int, entries: tuple[float, ...] | None, offset: bool) -> Levels:
    if entries:
        return Codebook(entries + entries[-1:] * (2**bits - len(entries)))
    if offset:
        return Uniform()
    return Uniform(0.5, 2) if bits == 1 else Uniform(2 ** (bits - 1))


def _planes(start: int, bits: int, group: int) -> Field:
    """Codes split into planes of 8, 4, 2 and 1 bits, lowest bits first, so none straddles bytes."""
    planes: list[Field] = []
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        planes.append(Bits(start, width, min(16, group * width // 8)))
        start += group * width // 8
    return functools.reduce(Joined, planes)


def _float(type: str, at: int) -> Number:
    return Number(Bits(at, 8), E8M0) if type == "e8m0" else floating(SCALARS[type], at)
