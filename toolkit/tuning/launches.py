"""What a call launches: its kernels' source, and their parameters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import plans
from ..errors import BadValue
from .display import Shown
from .timing import Timer, main_plan


def _launched(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> list[plans.Plan]:
    launched = Timer.of(function, args, keywords).launched
    if not launched:
        raise BadValue("this call launches no toolkit kernel: its result is empty, or a plain view")
    return launched


class Text(str):
    """Source code, which a notebook shows with its line breaks."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def source(function: Any, /, *args: Any, **keywords: Any) -> str:
    """The assembly or OpenCL C of the kernels that the call launches. The call runs once."""
    launched = _launched(function, args, keywords)
    return Text("\n".join(dict.fromkeys(plan.source() for plan in launched)))


@dataclass(frozen=True, repr=False)
class Parameters(Shown):
    """Every parameter's value in a call, and the values worth trying beside those."""

    problem: plans.Problem
    config: plans.Config
    space: dict[str, list[Any]]

    def _facts(self) -> dict[str, str]:
        tried = {name: f"  of {', '.join(map(str, each))}" for name, each in self.space.items()}
        facts = {name: f"{value}{tried.get(name, '')}" for name, value in self.config.items()}
        return facts or {"parameters": "none"}


def describe(launched: Sequence[plans.Plan]) -> Parameters | None:
    if (plan := main_plan(launched)) is None:
        return None
    space = {name: list(values) for name, values in plan.space.items()}
    for name, values in space.items():
        if name in plan.config and plan.config[name] not in values:
            space[name] = sorted([*values, plan.config[name]])
    return Parameters(plan.problem, dict(plan.config), space)


def parameters(function: Any, /, *args: Any, **keywords: Any) -> Parameters:
    """The config that the call uses, and its search space. The call runs once."""
    described = describe(_launched(function, args, keywords))
    assert described
    return described
