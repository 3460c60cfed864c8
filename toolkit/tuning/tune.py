"""Search for the fastest right config, and store it for plain calls."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from ..backends import HOST
from ..errors import BadValue, FileError
from ..options import as_count, as_seconds, check_choice
from . import tuned
from .cases import Cases
from .checks import HEADROOM
from .runner import DEFAULT_TIMEOUT, Runner
from .runs import check_names, groups, winner
from .search import METHODS, search
from .space import Point, Space
from .store import Store
from .subject import CHECKED_GRID, Subject
from .sweep import finalists
from .trials import Row
from .tuning import Tuning
from .work_groups import MODES, around

_FINALISTS, _FINAL_SHARE, _LONGEST_FINAL = 4, 0.15, 2.0
_FINAL_CALLS = 16  # what a final makes at the least
_WORK_GROUP_SHARE = 0.3
_HOPELESS = 1.5  # times the best so far
_MOST_SKIPPED = 10**5  # restricted points, in the look for one to start from


def _names(row: Row) -> Point:
    """The parameters whose values are names: each chooses a kernel with a space of its own."""
    return {name: value for name, value in row["config"].items() if isinstance(value, str)}


class _Tuner:
    def __init__(self, runner: Runner, result: Tuning, method: str, seed: int) -> None:
        self.seconds, self.reserve = result.budget or math.inf, 0.0
        self.final = min(_FINAL_SHARE * self.seconds, _LONGEST_FINAL)
        self.runner, self.result, self.method, self.seed = runner, result, method, seed
        runner.names = result.parameters
        self.subject, self.rows = runner.cases.subject, result.rows
        self.drops_slow = False

    def measure(
        self, points: Iterable[Point], deadline: float = math.inf, exempt: bool = True
    ) -> Iterator[Row]:
        for row in self.runner.run(points, deadline, exempt):
            if self.runner.cases.tolerance is None and self._is_past_bound(row):
                row |= {"status": "wrong", "reason": "its error is past the precision's bound"}
            if self.drops_slow:
                self._lower_cutoff(row)
            yield row

    def _is_past_bound(self, row: Row) -> bool:
        """Real data can take the default past the stated bound; nothing else may go further."""
        if not self.subject.is_operation or row["status"] not in ("ok", "slow"):
            return False
        default = self.rows[0] if self.rows else row
        usual = default["kernel_error"] if default["status"] == "ok" else 0
        return row["kernel_error"] > max(row["tolerance"] / HEADROOM, 1.1 * usual)

    def _may_win(self, row: Row) -> bool:
        """Starting points are measured whatever the restrictions say; only the default may win."""
        known = (row.get("config") or {}) | row["point"]
        return row["status"] == "ok" and (row is self.rows[0] or self.runner.allows(known))

    def _lower_cutoff(self, row: Row) -> None:
        if self._may_win(row):
            cutoffs, hardware = self.runner.cutoffs, row["hardware"]
            cutoffs[hardware] = min(cutoffs.get(hardware, math.inf), _HOPELESS * row["seconds"])

    def explore(self, space: Space, deadline: float) -> Iterator[Row]:
        self.result.parameters += [n for n in space.names if n not in self.result.parameters]
        points = search(space, self.rows, self.runner.allows, self.method, self.seed)
        return self.measure(points, deadline, exempt=False)

    def start(self, space: Space | None) -> Point:
        """The default: the kernel's own, or else the first point that is allowed."""
        if space is None or self.subject.is_operation:
            return {}
        own = self.subject.kernel.config if self.subject.kernel else {}
        if space.names and all(name in own for name in space.names):
            return {name: own[name] for name in space.names}
        if (first := next(self._allowed(space, in_order=1000), None)) is None:
            raise BadValue(f"the restrictions allow none of {_MOST_SKIPPED:,} points of this space")
        return first

    def _allowed(self, space: Space, in_order: int = 0) -> Iterator[Point]:
        numbers = itertools.chain(range(min(in_order, space.size)), space.shuffled(self.seed))
        points = map(space.__getitem__, itertools.islice(numbers, _MOST_SKIPPED))
        return filter(self.runner.allows, points)

    def branches(self) -> list[Point]:
        default = self.rows[0]
        listed = ((name, default["space"].get(name, ())) for name in _names(default))
        return [
            {name: v} for name, values in listed for v in values if v != default["config"][name]
        ]

    def own_space(self) -> Space:
        grids = {
            repr(_names(row)): row["space"]
            | {n: [v] for n, v in _names(row).items() if n in row["space"]}
            for row in reversed(self.rows)
            if row.get("space")
        }
        if not grids:
            raise BadValue(f"this call of {self.subject.name} has no parameters to tune")
        return Space(list(grids.values())[::-1])

    def earlier(self) -> list[Point]:
        """What plain calls use now. It is replaced only if it loses."""
        problem = self.rows[0].get("problem")
        found = tuned.configs(problem) if problem and self.runner.cases.local else iter(())
        configs = [{k: v for k, v in each.items() if k != CHECKED_GRID} for each in found][:1]
        tried = [row.get("config") for row in self.rows]
        return [config for config in configs if config and config not in tried]

    def _configs(self, space: Space | None, deadline: float) -> Iterator[Row]:
        first = self.start(space)
        # Lanes that would wait for the default can try something meanwhile.
        spare = (self.runner.start() - 1) * bool(space and not self.subject.is_operation)
        in_order = (spare + 1) * (self.method == "exhaustive")
        others = self._allowed(space, in_order) if space else ()
        company = (point for point in others if repr(point) != repr(first))
        yield from self.measure([first, *itertools.islice(company, spare)])
        if self.runner.stopped:
            return
        self.rows.sort(key=lambda row: row["number"])
        default = self.rows[0]
        if self.subject.is_operation and "config" not in default:
            raise BadValue(
                f"{self.subject.name} cannot be tuned: {default['reason'] or 'it is empty'}"
            )
        if default["status"] == "ok" and self.runner.timeout == DEFAULT_TIMEOUT:
            usual = default["compile_seconds"] + default["seconds"]
            patience = max(5 + 20 * usual, self.seconds / 5)
            self.runner.timeout = math.ceil(min(patience, DEFAULT_TIMEOUT))
        yield from self.measure(self.earlier())
        self.drops_slow = True
        for row in self.rows:
            self._lower_cutoff(row)
        longer = _FINAL_CALLS * default.get("seconds", 0) - self.final  # slow calls need more
        self.reserve = min(max(longer, 0), self.seconds / 3)
        deadline -= self.reserve
        yield from self.measure([] if space else self.branches(), deadline)
        if not self.runner.stopped and (space is None or space.names):
            yield from self.explore(space or self.own_space(), deadline)

    def _contenders(self) -> list[list[Row]]:
        return groups(filter(self._may_win, self.rows))

    def run(self, space: Space | None, mode: str | None) -> Generator[Row]:
        seconds, final = self.seconds, self.final
        with self.runner.session():
            end = time.perf_counter() + (seconds - final)
            share = min(_WORK_GROUP_SHARE * seconds, 1e6) if mode else 0
            yield from self._configs(space, end - share)
            for group in self._contenders()[:1]:
                if mode:
                    sizes = around(winner(group), self.runner.cases, mode)
                    yield from self.explore(sizes, end - self.reserve)
            for group in [] if self.runner.stopped else self._contenders():
                cheap = _FINAL_CALLS * group[0]["seconds"] < final
                close = finalists(group, _FINALISTS, always=group[0] if cheap else None)
                self.runner.settle(close, min(final, 0.25 * len(close)))
                # A default that ran elsewhere says nothing of this hardware.
                fair = group[0] is self.rows[0] or self.rows[0]["status"] != "ok"
                if fair and (best := winner(group)).get("won") and self._suits_plain_calls(best):
                    self._remember(best)

    def _suits_plain_calls(self, best: Row) -> bool:
        """They get no arithmetic that the operation would not offer, however well it did here."""
        if not self.subject.is_operation:
            return self.subject.is_known
        default, offered = self.rows[0]["config"], self.rows[0]["space"]
        usual = (v == default.get(n) or v in offered.get(n, ()) for n, v in _names(best).items())
        raced_the_default = not self.subject.keywords.get("config")
        return all(usual) and raced_the_default and not self._is_past_bound(best)

    def _remember(self, best: Row) -> None:
        config, default = dict(best["config"]), self.rows[0]
        changes: Any = None
        if kernel := self.subject.kernel:
            config[CHECKED_GRID] = repr(kernel.sizes(self.runner.cases.case({}).views, config))
        elif best is default:
            config, changes = {}, {}
        else:
            usual = next(r for r in self.rows if "config" in r and _names(r) == _names(best))
            usual = usual["config"] if usual["point"].keys() <= _names(best).keys() else {}
            changes = {name: value for name, value in config.items() if usual.get(name) != value}
            # What is outside the backend's own space was checked here only.
            outside = config.keys() - best["space"].keys()
            safe = all(config[name] == default["config"].get(name) for name in outside)
            changes.pop("threads", None)  # the best count follows the size
            changes = changes | _names(best) if safe else None
        tuned.remember(self.runner.store, best["problem"], best["environment"], config, changes)
        self.result.stored = True


def tune(
    function: Callable[..., Any],
    /,
    *args: Any,
    seconds: float = 30,
    space: Any = None,
    restrictions: Any = None,
    search: str = "model",
    work_groups: str | None = None,
    seed: int = 0,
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
) -> Tuning:
    """Find the fastest right config of `function(*args, **keywords)` in about `seconds`.

    `search` is "model", "random" or "exhaustive". `space` is a toolkit operation's own unless it
    is given. `work_groups` ("rapid", "normal" or "exhaustive") then searches the winner's local
    size. The finalists take turns with the default, which stays unless it is clearly beaten. Plain
    calls of a toolkit operation or an `OpenCLKernel` then use the winner. The other options are
    those of `sweep`.
    """
    seconds, seed = as_seconds("seconds", seconds), as_count("seed", seed, 0)
    check_choice("search", search, METHODS)
    if work_groups is not None:
        check_choice("work_groups", work_groups, MODES)
    subject = Subject(function, args, keywords)
    cases = Cases(subject, reference, tolerance, None, outputs, updates, flops)
    if work_groups and not (subject.is_known and cases.device((), {}) not in (None, *HOST)):
        raise BadValue("work_groups is for kernels on an OpenCL device")
    if subject.is_operation and "config" not in subject.named:
        raise BadValue(f"{subject.name} has no parameters to tune; tk.sweep compares its options")
    if not subject.is_operation:
        if reference is None:
            raise BadValue("tune keeps only configs that it has checked: pass reference=")
        if space is None and not work_groups:
            raise BadValue("say what to try, as in space={'TILE': [4, 8, 16]}")
        space = {} if space is None else space
    cases.untuned, grids = True, None if space is None else Space(space)
    names = grids.names if grids else []
    cases.check(names)
    check_names(names)
    for name in names:
        if cases.shapes_case(name) or (subject.is_operation and name == "precision"):
            raise BadValue(f"{name} changes the problem: fix it, or compare values with tk.sweep")
    runner = Runner(cases, restrictions, timeout, isolate, workers, executor, resume)
    result = Tuning(names)
    result.budget = seconds
    rows = _Tuner(runner, result, search, seed).run(grids, work_groups)
    result.expect(rows, runner.stop, None)
    if not lazy:
        result.wait(progress)
    return result


def forget_tuning() -> None:
    """Let plain calls use the defaults again. The measurements stay."""
    with contextlib.closing(Store(tuned.database())) as store:
        tuned.forget(store)
    if any(tuned.tables()):
        raise FileError(f"cannot change {store.path}; move it away, or set TOOLKIT_HOME")
