"""Other functions, timed on the operands of a sweep as they are before any format applies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import BadType
from ..ops.storage import borrow
from ..tuning.operands import is_data
from ..tuning.runs import Runs
from ..tuning.subject import names
from ..tuning.sweep import sweep
from .background import Job


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    def widened(value: Any) -> Any:
        is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        return value.astype(np.float64) if is_float else value

    return lambda *args: function(*map(widened, args))


def then(inputs: Callable[..., Any], change: Callable[[Any], Any]) -> Callable[..., Any]:
    """`inputs`, with the same parameters, and a change to the arguments that it makes."""

    @functools.wraps(inputs)
    def changed(*args: Any, **point: Any) -> Any:
        made = inputs(*args, **point)
        return change(made if isinstance(made, list | tuple) else [made])

    return changed


def _arrays(args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(borrow(each).numpy() if is_data(each) else each for each in args)


class Baselines:
    def __init__(self, given: Any) -> None:
        named = {} if given is None else {getattr(given, "__name__", "baseline"): given}
        self._functions = dict(given) if isinstance(given, Mapping) else named
        if not all(map(callable, self._functions.values())):
            raise BadType("baseline is a function, such as np.matmul, or maps names to functions")
        self.timed: dict[Any, Runs] = {}

    def measure(
        self, job: Job, space: Mapping[str, Any], args: Sequence[Any], inputs: Any, data: Any
    ) -> dict[str, Runs]:
        """Results by name. They are kept for as long as the operands and `data` are the same."""
        shaping = {"shape", *(names(inputs)[0] if inputs else ())}
        space, found = {name: space[name] for name in space if name in shaping}, {}
        for name, function in self._functions.items():
            if (runs := self.timed.get(key := (name, repr(space), data))) is None:
                runs = sweep(
                    function, *_arrays(args), space=space, inputs=inputs and then(inputs, _arrays),
                    reference=_in_float64(function), tolerance=np.inf, lazy=True,
                )  # fmt: skip
                job.on_cancel(runs.stop)
                if not runs.wait(progress=False).stopped:
                    self.timed[key] = runs
            found[name] = runs
        return found
