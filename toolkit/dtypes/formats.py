"""The table of block formats: ggml's, OCP Microscaling's and NormalFloat."""

from __future__ import annotations

from typing import Any

from .block import Block, Number
from .fields import Bits, Field, Halves, Joined, Trits, Word
from .levels import Codebook, Floats, Levels, Uniform
from .scalar import FLOAT16, FLOAT32, SCALARS, Scalar


def floating(scalar: Scalar, offset: int) -> Number:
    """One float of 8, 16 or 32 bits."""
    fields = {8: Bits(offset, 8), 16: Word(offset), 32: Joined(Word(offset), Word(offset + 2))}
    return Number(fields[scalar.bits], Floats(scalar))


def half(offset: int) -> Number:
    return floating(FLOAT16, offset)


def _integers(field: Field, bias: float = 0, step: float = 1) -> Number:
    return Number(field, Uniform(bias, step))


def _signed_bytes(offset: int, step: float = 1, reach: int = 127) -> Number:
    return Number(Bits(offset, 8), Uniform(step=step, signed=True, reach=reach))


def _unsigned_e4m3(code: int) -> float:
    exponent, mantissa = code >> 3 & 15, code & 7
    if code == 0x7F:
        return 0.0
    return mantissa * 2.0**-9 if exponent == 0 else (8 + mantissa) * 2.0 ** (exponent - 10)


_NONLINEAR = Codebook((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
# Twice the FP4 values, so that they are integers; the scales are halved to match.
_FP4 = Codebook((0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))
_HALVED_E8M0 = Codebook(tuple(2.0 ** (e - 128) for e in range(256)))
_HALVED_E4M3 = Codebook(tuple(_unsigned_e4m3(code) / 2 for code in range(256)))
E8M0 = Codebook((*(2.0 ** (e - 127) for e in range(255)), float("nan")))
_TERNARY = Uniform(1, reach=1)
_NORMAL_QUANTILES = Codebook((
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
))  # fmt: skip

_SIX_BIT_GROUPS: dict[str, Any] = {
    "scale": half(0),
    "offset": half(2),
    "group_scale": _integers(Halves(4, Bits(4, 6, 4), Joined(Bits(12, 4, 4), Bits(4, 2, 4, 6)))),
    "group_offset": _integers(
        Halves(4, Bits(8, 6, 4), Joined(Bits(12, 4, 4, 4), Bits(8, 2, 4, 6))), step=-1
    ),
    "group": 32,
}


def _microscaling(name: str, field: Field, levels: Levels) -> Block:
    code, scale = Number(field, levels), Number(Bits(0, 8), E8M0)
    return Block(name, 32, 1 + 4 * field.bits, code, scale, rule="exponent")


_SIX_BITS = Joined(Bits(1, 4, 16), Bits(17, 2, 8))
FORMATS = (
    Block("q1_0", 128, 18, _integers(Bits(2, 1), 0.5, 2), half(0), ggml_type=41, rule="mean"),
    Block("q2_0", 64, 18, _integers(Bits(2, 2), 1), half(0), ggml_type=42, rule="magnitude"),
    Block("q4_0", 32, 18, _integers(Bits(2, 4, 16), 8), half(0), ggml_type=2, rule="extreme"),
    Block("q4_1", 32, 20, _integers(Bits(4, 4, 16)), half(0), half(2), ggml_type=3, rule="range"),
    Block(
        "q5_0", 32, 22, _integers(Joined(Bits(6, 4, 16), Bits(2, 1)), 16), half(0),
        ggml_type=6, rule="extreme",
    ),
    Block(
        "q5_1", 32, 24, _integers(Joined(Bits(8, 4, 16), Bits(4, 1))), half(0), half(2),
        ggml_type=7, rule="range",
    ),
    Block("q8_0", 32, 34, _signed_bytes(2), half(0), ggml_type=8, rule="magnitude"),
    Block("q8_1", 32, 36, _signed_bytes(4), half(0), ggml_type=9, rule="magnitude", sums=half(2)),
    Block(
        "q2_k", 256, 84, _integers(Bits(16, 2, 32)), half(80), half(82),
        group_scale=_integers(Bits(0, 4, 16)), group_offset=_integers(Bits(0, 4, 16, 4), step=-1),
        group=16, ggml_type=10,
    ),
    Block(
        "q3_k", 256, 110, _integers(Joined(Bits(32, 2, 32), Bits(0, 1, 32)), 4), half(108),
        group_scale=_integers(Joined(Bits(96, 4, 8), Bits(104, 2, 4)), 32), group=16, ggml_type=11,
    ),
    Block("q4_k", 256, 144, _integers(Bits(16, 4, 32)), **_SIX_BIT_GROUPS, ggml_type=12),
    Block(
        "q5_k", 256, 176, _integers(Joined(Bits(48, 4, 32), Bits(16, 1, 32))),
        **_SIX_BIT_GROUPS, ggml_type=13,
    ),
    Block(
        "q6_k", 256, 210, _integers(Joined(Bits(0, 4, 64), Bits(128, 2, 32)), 32), half(208),
        group_scale=_signed_bytes(192, reach=128), group=16, ggml_type=14,
    ),
    Block(
        "q8_k", 256, 292, _signed_bytes(4), floating(FLOAT32, 0),
        ggml_type=15, rule="reciprocal", sums=_integers(Word(260)),
    ),
    Block("iq4_nl", 32, 18, Number(Bits(2, 4, 16), _NONLINEAR), half(0), ggml_type=20),
    Block(
        "iq4_xs", 256, 136, Number(Bits(8, 4, 16), _NONLINEAR), half(0),
        group_scale=_integers(Joined(Bits(4, 4), Bits(2, 2)), 32), group=32, ggml_type=23,
    ),
    Block("tq1_0", 256, 54, Number(Trits(), _TERNARY), half(52), ggml_type=34, rule="magnitude"),
    Block(
        "tq2_0", 256, 66, Number(Bits(0, 2, 32), _TERNARY), half(64),
        ggml_type=35, rule="magnitude",
    ),
    Block(
        "mxfp4", 32, 17, Number(Bits(1, 4, 16), _FP4), Number(Bits(0, 8), _HALVED_E8M0),
        ggml_type=39, rule="logarithm",
    ),
    Block(
        "nvfp4", 64, 36, Number(Bits(4, 4, 8), _FP4),
        group_scale=Number(Bits(0, 8), _HALVED_E4M3), group=16, ggml_type=40, rule="e4m3",
    ),
    _microscaling("mxfp8", Bits(1, 8), Floats(SCALARS["float8_e4m3fn"])),
    _microscaling("mxfp8_e5m2", Bits(1, 8), Floats(SCALARS["float8_e5m2"])),
    _microscaling("mxfp6", _SIX_BITS, Floats(SCALARS["float6_e2m3fn"])),
    _microscaling("mxfp6_e3m2", _SIX_BITS, Floats(SCALARS["float6_e3m2fn"])),
    _microscaling("mxint8", *_signed_bytes(1, step=2**-6)),
    Block(
        "nf4", 64, 36, Number(Bits(4, 4, 32), _NORMAL_QUANTILES), floating(FLOAT32, 0),
        rule="magnitude",
    ),
)  # fmt: skip
