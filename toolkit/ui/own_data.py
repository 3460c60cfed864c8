"""A user's file in place of a call's data."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets
import numpy as np

from ..dtypes import Affine
from ..errors import BadValue
from ..files.tensors import load
from ..ops.views import swap_last
from ..tensor import Tensor
from ..tuning.arguments import random_like, stored_as
from ..tuning.operands import is_data
from .controls import caption, typed_path

_CHANNELS_AT = {"conv2d": -1, "conv3d": -1, "transpose_conv2d": -1, "fully_connected": -1}
_CHANNELS_AT |= {"matmul": -1, "depthwise_conv2d": 2}  # of the weight, as files store it


def _like(old: Any, new: Tensor) -> Any:
    """A file's tensor, with the kind, dtype and device of the operand that it replaces."""
    if isinstance(old, Tensor):
        dtype = old.dtype.unfitted if isinstance(old.dtype, Affine) else old.dtype
        return (new if new.dtype == dtype else stored_as(new, dtype)).to(old.device)
    return np.asarray(new, old.dtype if old.dtype.kind == "f" else None)


def _random(like: Any, shape: tuple[int, ...], seed: int) -> Any:
    made = random_like(like, shape, seed)
    return made.to(like.device) if isinstance(like, Tensor) else made


def substituted(name: str, args: Sequence[Any], tensor: Tensor) -> tuple[list[Any], str]:
    """The arguments with `tensor` as the weight or else the first array, and what else changed."""
    args, places = list(args), [i for i, each in enumerate(args) if is_data(each)]
    if not places:
        raise BadValue("this call takes no array or tensor that the file could replace")
    if name not in _CHANNELS_AT or places[:2] != [0, 1]:
        shape, args[places[0]] = args[places[0]].shape, _like(args[places[0]], tensor)
        others = [i for i in places[1:] if args[i].shape == shape != tensor.shape]
        for i in others:
            args[i] = _random(args[i], tensor.shape, i)
        return args, "The other operands are random values of its shape." * bool(others)
    x, w = args[:2]
    if tensor.ndim != w.ndim:
        raise BadValue(f"the weight needs {w.ndim} axes, and this tensor has shape {tensor.shape}")
    weight, channels = _like(w, tensor), tensor.shape[_CHANNELS_AT[name]]
    if name == "matmul" and w.ndim > 1:  # files hold [out, in]
        weight = swap_last(weight) if isinstance(weight, Tensor) else weight.mT
    if x.shape[-1] == channels:
        return [x, weight, *args[2:]], ""
    x = _random(x, (*x.shape[:-1], channels), 0)
    return [x, weight, *args[2:]], f"The inputs are random, since this weight takes {channels:,}."


class FilePicker:
    """A path, and a choice among its tensors. An empty path stands for the call's own data."""

    def __init__(self, path: Any, changed: Callable[[], None]) -> None:
        hint = "a .npy, .npz, .safetensors or .gguf path, then Enter"
        self.path = widgets.Text(
            os.fspath(path or ""), placeholder=hint, continuous_update=False,
            layout={"width": "400px"},
        )  # fmt: skip
        self.tensor = widgets.Dropdown(layout={"display": "none", "width": "auto"})
        self.widget = widgets.HBox([caption("your own data"), self.path, self.tensor])
        self._listed, self._is_listing = "", False
        self.path.observe(lambda _: changed(), "value")
        self.tensor.observe(lambda _: None if self._is_listing else changed(), "value")

    @property
    def choice(self) -> tuple[str, str | None]:
        return self.path.value, self.tensor.value

    def _list(self, path: str, options: list[tuple[str, str]], first: str | None) -> None:
        self._is_listing = True
        self.tensor.options, self._listed = options, path
        self.tensor.value, self._is_listing = first, False
        self.tensor.layout.display = None if options else "none"

    def read(self, axes: int) -> Tensor | None:
        """The chosen tensor. In a new file that is the first weight with so many axes."""
        path = typed_path(self.path)
        if path != self._listed:
            self._list("", [], None)
        opened: Any = load(path) if path else None
        if opened is None or isinstance(opened, Tensor):
            return opened
        shapes = {name: entry.shape for name, entry in opened.entries.items() if entry.dtype}
        if not shapes:
            raise BadValue(f"{path} holds no tensor that the toolkit can read")
        if self.tensor.value not in shapes:
            first = min(shapes, key=lambda name: (len(shapes[name]) != axes, "weight" not in name))
            self._list(path, [(f"{n} {list(shape)}", n) for n, shape in shapes.items()], first)
        return opened[self.tensor.value]
