"""The local sizes that a work-group search tries: the three modes of Arm Compute Library."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..sizes import ceil_div
from .cases import Cases
from .space import Point, Space
from .subject import LOCAL_SIZES
from .trials import Row

MODES = ("rapid", "normal", "exhaustive")


def sizes(mode: str, whole: Sequence[int]) -> list[list[int]]:
    """For each axis of a global size, the local sizes."""
    found = []
    for axis, size in enumerate(whole):
        every = range(1, min(size, 32 if axis else 64) + 1)
        rapid = (1, 2) if axis else (1, 2, 8)
        rules = {
            "rapid": [n for n in every if n in rapid],
            "normal": [n for n in every if n.bit_count() == 1 or size % n == 0],
            "exhaustive": list(every),
        }
        found.append(rules[mode])
    return found


def around(row: Row, cases: Cases, mode: str) -> Space:
    """A row's config, with each local size."""
    config: Point = row.get("config") or {}
    if kernel := cases.subject.kernel:  # only the toolkit's own kernels check their bounds
        whole = kernel.sizes(cases.case({}).views, config)[0]
        pairs = zip(whole, sizes(mode, whole), strict=True)
        lists = [[n for n in each if size % n == 0] for size, each in pairs]
        names: Sequence[str] = LOCAL_SIZES
    elif names := [name for name in LOCAL_SIZES if name in config]:
        m, n = row["problem"].sizes[:2]
        lists = sizes(mode, (ceil_div(n, config.get("n0", 1)), ceil_div(m, config.get("m0", 1))))
    elif "group" in config:
        names, lists = ["group"], sizes(mode, [math.prod(row["problem"].sizes)])
    else:
        names, lists = [], []
    return Space(
        {name: [value] for name, value in config.items()} | dict(zip(names, lists, strict=False))
    )
