"""Which formats a tensor can take, and which of them llama.cpp can run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ..dtypes import Block, DType, dtype
from ..dtypes.formats import FORMATS
from ..errors import BadType, BadValue
from ..layout import Shape
from ..options import several

USUAL = "q2_k q3_k iq4_xs iq4_nl q4_0 q4_k q4_1 q5_0 q5_k q5_1 q6_k q8_0".split()  # noqa: SIM905
# llama.cpp's `general.file_type` for a file that is mostly of each format.
FILE_TYPES = {
    "float32": 0, "float16": 1, "q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q2_k": 10,
    "q3_k": 12, "q4_k": 15, "q5_k": 17, "q6_k": 18, "iq4_nl": 25, "iq4_xs": 30, "bfloat16": 32,
    "tq1_0": 36, "tq2_0": 37, "mxfp4": 38, "nvfp4": 39, "q1_0": 40,
}  # fmt: skip


def fits(format: DType, shape: Shape) -> bool:
    return not isinstance(format, Block) or shape[-1] % format.block_size == 0


def fitting(shape: Shape) -> list[str]:
    """The block formats that can be encoded and that divide the rows, smallest first."""
    return [each.name for each in sorted(FORMATS, key=lambda f: f.bits) if fits(each, shape)]


def parsed(formats: Any) -> list[DType]:
    """One format or several, each once."""
    if not (found := list(dict.fromkeys(map(dtype, several(formats))))):
        raise BadValue("the list of formats is empty")
    return found


def runnable(formats: Any) -> list[DType]:
    found = parsed(formats)
    for format in found:
        if format.name not in FILE_TYPES:
            raise BadType(
                f"the study cannot write {format} weights for llama.cpp; it can write "
                f"{', '.join(FILE_TYPES)}. .weight_errors() takes any format"
            )
    return found


@contextlib.contextmanager
def naming(tensor: str) -> Iterator[None]:
    """Adds the tensor's name to a quantizer's error."""
    try:
        yield
    except BadValue as error:
        raise BadValue(f"{tensor}: {error}") from None
