"""A matrix product or a convolution, as the backends receive it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..kernel import Type
from ..layout import Layout, Shape
from . import access
from .access import Form


class Window(NamedTuple):
    """How a convolution reads its input, with an entry for each spatial axis.

    Output `o` and tap `t` read input `o * stride + t * dilation - before`; if `transposed`, they
    read input `(o - before - t) / stride`, where that divides.
    """

    taps: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    outputs: Shape
    transposed: bool = False
    depthwise: bool = False


class Epilogue(NamedTuple):
    """What happens to the sums.

    Integer sums are those of `(a - zero_point) * (b - zero_point)` over the stored codes; float
    sums are those of the decoded values.
    """

    sums: Type
    scaled: bool  # whether alpha or beta is other than 1
    activation: Any  # a `Formula`, or None
    requantize: str
    checked: bool  # whether a result might not fit its integer type, or be NaN in an affine one


class Shapeless(NamedTuple):
    """All that a kernel knows of a product when it is compiled."""

    a: Form
    b: Form
    out: Form
    bias: Form | None
    epilogue: Epilogue
    spatial: int  # a window's axes, or 0
    transposed: bool


@dataclass(frozen=True)
class Product:
    """`out[..., m, n] = epilogue(sum over k of a[..., m, k] * b[..., n, k])`.

    All layouts have the same batch axes, and `bias` has the shape of `out`. With a `window` there
    are no batch axes: `a` is `[images, *spatial, channels]`, `m` counts output pixels, and `k`
    counts channels within taps. If it is depthwise, `k` counts taps, and column `n` reads channel
    `n // (columns / channels)`.

    A plan runs on the buffers that `buffers` names, followed by `b`'s `packed` dictionary.
    """

    a: Layout
    b: Layout
    out: Layout
    bias: Layout | None
    epilogue: Epilogue
    precision: str
    alpha: float = 1
    beta: float = 1
    window: Window | None = None
    bound: float = math.inf  # no integer sum, or part of one, is larger
    keeps: bool = True  # whether `b` has a `packed` dictionary; if not, it may change between calls
    seven_bits: bool = False  # whether `b` is known to be int8 codes from -64 to 64

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """M, N, K and the number of batches."""
        *batch, m, n = self.out.shape
        return m, n, self.b.shape[-1], math.prod(batch)

    @property
    def layouts(self) -> dict[str, Layout]:
        bias = {} if self.bias is None else {"bias": self.bias}
        return {"a": self.a, "b": self.b, **bias, "out": self.out}

    @functools.cached_property
    def shapeless(self) -> Shapeless:
        a, b, out = map(access.form, (self.a, self.b, self.out))
        bias = None if self.bias is None else access.form(self.bias)
        spatial, transposed = (len(w.taps), w.transposed) if (w := self.window) else (0, False)
        return Shapeless(a, b, out, bias, self.epilogue, spatial, transposed)

    @property
    def buffers(self) -> list[str]:
        """`overflow` is one int32, which a checked epilogue sets if a result does not fit."""
        names = [n for name, at in self.layouts.items() for n in access.buffers(name, at.dtype)]
        return names + ["overflow"] * self.epilogue.checked

    @property
    def scalars(self) -> dict[str, Any]:
        m, n, k, _ = self.sizes
        values: dict[str, Any] = {"M": m, "N": n, "K": k, "alpha": self.alpha, "beta": self.beta}
        values |= {f"batch{i}": size for i, size in enumerate(self.out.shape[:-2])}
        for name, layout in self.layouts.items():
            values |= access.scalars(name, layout)
        if self.window:
            values["channels"] = self.a.shape[-1]
            for name, sizes in (self.window._asdict() | {"inputs": self.a.shape[1:-1]}).items():
                if isinstance(sizes, tuple):
                    values |= {f"{name}{i}": size for i, size in enumerate(sizes)}
        return values


def shares_batches(side: Layout) -> bool:
    """Whether all batches of an operand are the same matrix."""
    return all(axis.size == 1 or axis.stride == axis.scale_stride == 0 for axis in side.axes[:-2])


def keep(packed: dict[Any, Any], key: Any, copy: Any, own: int, times: int = 3) -> None:
    """Add a copy to those that a tensor keeps. The oldest go, past `times` its `own` bytes."""
    room = max(times * own, 1 << 20) - copy.nbytes
    for other, older in reversed(list(packed.items())):
        if (room := room - older.nbytes) < 0:
            packed.pop(other, None)
    packed[key] = copy
