"""What is measured: a toolkit operation, a user's OpenCL kernel or any callable, with arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import BadType
from ..ops.elementwise import Fused
from ..ops.matmul import matmul
from ..tensor import Tensor

LOCAL_SIZES = ("lws_x", "lws_y", "lws_z")
CHECKED_GRID = "checked grid"  # a tuned config holds only for the launch that was checked


class UserKernel:
    """A callable that takes `config`, and writes into some of its arguments."""

    __name__: str
    outputs: tuple[int, ...]
    updates: tuple[int, ...]
    restrictions: tuple[Callable[..., Any], ...]
    config: dict[str, Any]
    device: str

    def build(self, args: Sequence[Any], config: Mapping[str, Any]) -> None:
        """Compile, and launch nothing."""
        raise NotImplementedError

    def defines(self, config: Mapping[str, Any]) -> dict[str, str]:
        """What the source may read of a config. Configs that agree on it share a build."""
        raise NotImplementedError

    def identity(self) -> str:
        """All that the kernel's code follows from, apart from its config."""
        raise NotImplementedError

    def sizes(self, args: Sequence[Any], config: Mapping[str, Any]) -> tuple[Any, Any]:
        """The global and the local size."""
        raise NotImplementedError


def names(function: Any) -> tuple[set[str], bool]:
    """The keywords that a function lists, and whether it takes any other."""
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # some built-in functions do not say
        return set(), True
    named = {p.name for p in listed if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind is p.VAR_KEYWORD for p in listed)


def called(
    function: Any, args: Sequence[Any], offered: Mapping[str, Any], spare: Sequence[int] = ()
) -> Any:
    """Call a user's helper with the keywords that it names. It need not take `spare` arguments."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return function(*args)
    keywords = {name: value for name, value in offered.items() if name in names(function)[0]}
    needed = [x for i, x in enumerate(args) if i not in spare]
    for given, named in ((args, keywords), (needed, keywords), (args, {})):
        try:
            bound = signature.bind(*given, **named)
        except TypeError:
            continue
        return function(*bound.args, **bound.kwargs)
    raise BadType(
        f"a function of {signature} does not fit: it gets the call's {len(args)} arguments, "
        f"and those it names of: {', '.join(offered) or 'no parameters'}"
    )


class Subject:
    def __init__(self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        if not callable(function):
            raise BadType(
                "pass the function and then its arguments, as in (tk.matmul, a, b); "
                f"got a {type(function).__name__} first"
            )
        while isinstance(function, functools.partial):
            args, keywords = (*function.args, *args), {**function.keywords, **keywords}
            function = function.func
        if inspect.ismethod(function) and isinstance(function.__self__, Tensor):
            function, args = function.__func__, (function.__self__, *args)
        self.function, self.args, self.keywords = function, tuple(args), dict(keywords)
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.kernel = function if isinstance(function, UserKernel) else None
        home = getattr(function, "__globals__", {}).get("__name__", "")
        self.is_operation = isinstance(function, Fused) or home.startswith("toolkit.ops.")
        self.is_known = self.is_operation or self.kernel is not None  # its plans do all its work
        self.named, self.is_open = names(function)
        if isinstance(function, Fused):
            self.named = {"dtype", "out", "config", *self.named}
        elif self.is_operation and self.is_open:
            self.named |= names(matmul)[0] - {"a", "b"}
        self.is_open &= not self.is_operation
