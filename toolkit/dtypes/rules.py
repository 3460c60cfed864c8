"""The closed forms by which ggml, OCP Microscaling and NormalFloat choose scales and codes.

Each repeats its owner's float32 arithmetic, so that the bytes are the same. In particular, ggml
takes codes from the reciprocal of the scale before that is rounded for storage.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ..kernel import F32, I32, Value
from ..kernel.math import nearest
from .batch import Batch, inverse, runs
from .levels import Uniform


def _extreme(batch: Batch) -> None:
    """The value of the largest magnitude takes the lowest level."""
    k, ladder = batch.k, batch.format.code.ladder
    scale = batch.values.extreme() / ladder[0]
    factor = inverse(scale)
    batch.store("scale", scale)
    batch.assign(0, lambda x: k.min(x * factor + (0.5 - ladder[0]), len(ladder) - 1).cast(I32))


def _range(batch: Batch) -> None:
    """The least and greatest values take the first and last levels."""
    k, top = batch.k, batch.format.code.ladder[-1]
    low, high = batch.values.bounds()
    scale = (high - low) / top
    factor = inverse(scale)
    batch.store("scale", scale)
    batch.store("offset", low)
    batch.assign(0, lambda x: k.min((x - low) * factor + 0.5, top).cast(I32))


def _magnitude(batch: Batch) -> None:
    """The largest magnitude takes the highest level that has a negative. Ties go outwards."""
    k, code = batch.k, batch.format.code
    scale = batch.values.magnitude() / min(-code.ladder[0], code.ladder[-1])
    factor, levels = inverse(scale), code.levels
    batch.store("scale", scale)
    if isinstance(levels, Uniform):
        batch.assign(0, lambda x: nearest(x * factor, "away") + int(levels.bias) & 255)
    else:
        batch.assign(0, lambda x: code.encode(k.clip(x * factor, -1, 1)))
    batch.add_up(scale)


def _reciprocal(batch: Batch) -> None:
    """As `_extreme`, but the scale follows from its reciprocal, and ties go to even."""
    k, code = batch.k, batch.format.code
    factor = code.ladder[0] / batch.values.extreme()
    factor = k.where(abs(factor) < math.inf, factor, 0)
    batch.store("scale", inverse(factor))
    batch.assign(0, lambda x: code.encode(x * factor))
    batch.add_up(factor)


def _mean(batch: Batch) -> None:
    """Signs, and the mean magnitude."""
    total = batch.k.variable(batch.k.constant(0, F32, batch.lanes))
    for (run,) in runs(batch.values):
        for i in range(run.size):
            total.value += abs(run[i])
    batch.store("scale", total.value / batch.values.size)
    batch.assign(0, lambda x: (x >= 0).cast(I32))


def _power_of_two(batch: Batch, exponent: Value) -> None:
    """Give the binade of that biased exponent to the highest levels."""
    k, format = batch.k, batch.format
    assert format.scale is not None
    headroom = math.floor(math.log2(format.code.ladder[-1] * float(format.scale.ladder[127])))
    batch.parts["scale"][0] = k.clip(exponent - headroom, 0, 254)
    scale, _ = batch.scales(0)
    batch.assign(0, lambda x: format.code.encode(x / scale))


def _exponent(batch: Batch) -> None:
    _power_of_two(batch, batch.values.magnitude().view(I32) >> 23)


def _logarithm(batch: Batch) -> None:
    """As `_exponent`, by a float32 logarithm, which rounds up just below a power of two."""
    bits = batch.values.magnitude().view(I32)
    fraction = (bits & 0x7FFFFF | 0x3F000000).view(F32)
    logarithm = ((bits >> 23) - 126).cast(F32) + (fraction - 1) * math.log2(math.e)
    _power_of_two(batch, batch.k.min(batch.k.call("floor", logarithm).cast(I32) + 127, 254))


def _e4m3(batch: Batch) -> None:
    """ggml's unsigned E4M3: ties go up, subnormals stay so, and 248 or more becomes 448."""
    k, format = batch.k, batch.format
    assert format.group_scale is not None
    for group in k.range(batch.groups):
        ideal = batch.values.part(group, format.group).magnitude() / 6
        batch.require_room(format.group_scale, ideal / 2)
        normal = (ideal.view(I32) + 2**19 >> 20) - (120 << 3)
        subnormal = k.min(ideal * 512 + 0.5, 7).cast(I32)
        code = k.where(ideal < 2**-6, subnormal, k.where(ideal < 248, normal, 0x7E))
        batch.parts["group_scale"][group] = code
        _divide(batch, group)


def _divide(batch: Batch, group: Value) -> None:
    scale, _ = batch.scales(group)
    divisor = batch.k.where(scale > 0, scale, math.inf)
    batch.assign(group, lambda x: batch.format.code.encode(x / divisor))


RULES: dict[str, Callable[[Batch], None]] = {
    rule.__name__.lstrip("_"): rule
    for rule in (_extreme, _range, _magnitude, _reciprocal, _mean, _exponent, _logarithm, _e4m3)
}
