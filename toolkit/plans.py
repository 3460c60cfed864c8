"""A plan is a validated problem, bound to its compiled kernels. Operations cache and run them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from .errors import BadConfig, DeviceError

Config: TypeAlias = dict[str, Any]
Space: TypeAlias = dict[str, Sequence[Any]]
Choices: TypeAlias = tuple[tuple[str, Any], ...]  # a user's config, in a form that hashes
Item = TypeVar("Item")
Function = TypeVar("Function", bound=Callable[..., Any])


class Problem(NamedTuple):
    """What a plan solves. Problems that differ only in `sizes` can try each other's configs."""

    operation: str
    signature: str  # dtypes, memory orders, precision and options
    sizes: tuple[int, ...]
    device: str
    flops: int
    bytes: int  # of the operands and the result


class Plan:
    """Backends fill in `config` (every parameter's value) and `space` (the values worth trying)."""

    problem: Problem
    config: Config
    space: Space
    untuned: Callable[[], Plan] | None = None  # builds the default, in a plan with a tuned config

    def run(self, buffers: tuple[Any, ...]) -> None:
        raise NotImplementedError

    def source(self) -> str:
        """The assembly or OpenCL C that `run` launches."""
        raise NotImplementedError


_DEFAULTS: Choices = (("", ""),)  # `config={}`, which also passes over what was tuned
_PLAIN = frozenset((int, str))
sources: list[Callable[[Problem], Iterable[Config]]] = []  # of tuned configs, the best first
_caches: list[Any] = []
_recordings: ContextVar[tuple[list[Plan], ...]] = ContextVar("recordings", default=())


def cached(function: Function) -> Function:
    """Keep recent plans, until something that they depend on changes."""
    cache = functools.lru_cache(maxsize=2048)(function)
    _caches.append(cache)
    return cast(Function, cache)


def forget() -> None:
    """Drop all plans. Compiled kernels stay."""
    for cache in _caches:
        cache.cache_clear()


def choices(config: Mapping[str, Any] | None) -> Choices:
    if config is None:
        return ()
    if type(config) is dict and _PLAIN.issuperset(map(type, config.values())):
        return tuple(config.items()) or _DEFAULTS  # quickly, as a tuner times this with the kernel
    if not isinstance(config, Mapping):
        raise BadConfig(f"config maps parameter names to values; got a {type(config).__name__}")
    plain = {name: v.item() if getattr(v, "shape", None) == () else v for name, v in config.items()}
    for name, value in plain.items():
        if not isinstance(value, int | str):
            raise BadConfig(f"config[{name!r}] must be an integer or a name; got {value!r}")
    return tuple(plain.items()) or _DEFAULTS


def check(config: Config, allowed: Mapping[str, Sequence[Any]]) -> None:
    """Refuse names and values that `allowed` does not list."""
    for name, value in config.items():
        if name not in allowed:
            known = ", ".join(allowed) or "none"
            raise BadConfig(f"unknown config parameter {name!r}; this kernel has: {known}")
        values = allowed[name]
        if value not in values:
            listed = ", ".join(
                map(str, values if len(values) < 20 else [*values[:2], "...", values[-1]])
            )
            raise BadConfig(f"config {name}={value!r} is invalid here; it takes {listed}")


def make(problem: Problem, build: Callable[[Config], Plan], chosen: Choices) -> Plan:
    """Build the plan with the user's choices, or else tuned ones; defaults fill in the rest."""
    for config in () if chosen else (each for source in sources for each in source(problem)):
        with suppress(BadConfig, DeviceError):
            plan = build(dict(config))
            plan.problem, plan.untuned = problem, lambda: make(problem, build, _DEFAULTS)
            return plan
    plan = build({} if chosen == _DEFAULTS else dict(chosen))
    plan.problem = problem
    return plan


def launch(plan: Plan, buffers: tuple[Any, ...]) -> None:
    for launched in _recordings.get():
        launched.append(plan)
    try:
        plan.run(buffers)
    except BadConfig:  # some limits show only with the operands in hand
        if plan.untuned is None:
            raise
        default = plan.untuned()
        default.run(buffers)
        vars(plan).update(
            run=default.run, source=default.source, config=default.config, space=default.space
        )


@contextmanager
def collecting(lists: ContextVar[tuple[list[Item], ...]]) -> Iterator[list[Item]]:
    """A new list among those that this thread appends to. Such blocks may nest."""
    collected: list[Item] = []
    before = lists.set((*lists.get(), collected))
    try:
        yield collected
    finally:
        lists.reset(before)


def recording() -> AbstractContextManager[list[Plan]]:
    """Collect the plans that this thread launches: how tools learn what a call does."""
    return collecting(_recordings)
