"""Check and time a call at every point of a space."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from ..errors import BadValue
from ..options import as_count, as_seconds
from .cases import Cases
from .runner import Runner
from .runs import Runs, check_names, groups
from .space import Point, Space
from .subject import Subject
from .trials import Row

_MOST_FINALISTS, _FINAL_SECONDS = 8, 0.08  # for each finalist
_MOST_ROWS, _MOST_RESTRICTED = 10**6, 10**8  # points of a sweep that nothing else would end


def finalists(group: Sequence[Row], most: int, always: Row | None = None) -> list[Row]:
    """Those that noise may have ranked wrongly, with the first of the space in front."""
    ranked = sorted(group, key=lambda row: row["seconds"])
    least = ranked[0]["seconds"]
    close = [row for row in ranked[:most] if row["seconds"] <= 1.25 * least]
    close += [row for row in (*ranked[1:2], group[0]) if row["seconds"] <= 3 * least]
    close += [always] if always else []
    return sorted({row["number"]: row for row in close}.values(), key=lambda row: row["number"])


def _rows(runner: Runner, points: Iterable[Point], seconds: float) -> Generator[Row]:
    rows = []
    with runner.session():
        for row in runner.run(points, runner.started + seconds):
            row.pop("space", None)
            rows.append(row)
            yield row
        end = time.perf_counter() + max(seconds / 4, 1)
        for group in groups(rows):
            if runner.stopped or time.perf_counter() > end:
                break
            close = finalists(group, _MOST_FINALISTS)
            runner.settle(close, _FINAL_SECONDS * len(close))


def _sampled(space: Space, runner: Runner, count: int, seed: int, tidy: bool) -> Iterable[Point]:
    """In the space's order, each case is built once; but stopping early would bias the sample."""
    drawn = []
    for number in space.shuffled(seed):
        if is_allowed := runner.allows(point := space[number]):
            drawn.append(number)
        if not (tidy and is_allowed):  # the runner skips a restricted one, and looks at its clock
            yield point
        if len(drawn) == count:
            break
    yield from map(space.__getitem__, sorted(drawn) if tidy else ())


def sweep(
    function: Callable[..., Any],
    /,
    *args: Any,
    space: Any = None,
    restrictions: Any = None,
    samples: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    inputs: Callable[..., Any] | None = None,
    reference: Any = None,
    tolerance: float | None = None,
    outputs: Sequence[int] = (),
    updates: Sequence[int] = (),
    flops: Any = None,
    timeout: float | None = None,
    isolate: bool | None = None,
    workers: int | None = None,
    executor: Any = None,
    resume: bool | None = None,
    progress: bool = True,
    lazy: bool = False,
    **keywords: Any,
) -> Runs:
    """Check and time `function(*args, **keywords)` at each point of `space`.

    `space` maps names to values, or is a list of such mappings. A name is a keyword of the
    function; or `shape`, `format`, `input_dtype`, `effort`, `device` or `threads`; or a parameter
    of `inputs`, a function that makes the arguments; or else a config parameter. `restrictions`
    are functions of a point. `samples` draws so many points at random, and `seconds` ends it.

    `reference` is the right result, or a function of the arguments that gives it; toolkit
    operations have their own. `tolerance` is a relative error. `outputs` and `updates` number the
    arguments that the function writes, and those that it reads and writes.

    Whatever can crash or hang runs in a worker, for at most `timeout` seconds a call, unless
    `isolate=False`. `executor` spreads the work. `resume` says whether stored rows count. With
    `lazy`, nothing runs until the result is iterated.
    """
    subject = Subject(function, args, keywords)
    cases = Cases(subject, reference, tolerance, inputs, outputs, updates, flops)
    grids = Space({} if space is None else space, cases.shapes_case)
    cases.check(grids.names)
    check_names(grids.names)
    runner = Runner(cases, restrictions, timeout, isolate, workers, executor, resume)
    runner.names = grids.names
    seconds = math.inf if seconds is None else as_seconds("seconds", seconds)
    points: Iterable[Point] = map(grids.__getitem__, range(grids.size))
    most = _MOST_RESTRICTED if runner.restrictions else _MOST_ROWS
    if samples is not None:
        samples, seed = as_count("samples", samples, most=_MOST_ROWS), as_count("seed", seed, 0)
        points = _sampled(grids, runner, samples, seed, tidy=seconds == math.inf)
    elif grids.size > most and seconds == math.inf and not lazy:
        raise BadValue(
            f"this space has {grids.size:,} points, and a whole sweep may have {most:,}: "
            "pass samples= or seconds=, or search it with tk.tune"
        )
    runs = Runs(grids.names)
    total = min(grids.size, samples or grids.size)
    runs.expect(_rows(runner, points, seconds), runner.stop, total)
    return runs if lazy else runs.wait(progress)
