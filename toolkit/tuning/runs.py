"""The results of a sweep."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from ..errors import BadValue
from .display import Shown, duration, settings
from .trials import Row

COLUMNS: dict[str, Any] = {
    "status": "",
    "seconds": math.nan,
    "spread": math.nan,
    "gflops": math.nan,
    "gbps": math.nan,
    "error": math.nan,
    "kernel_error": math.nan,
    "compile_seconds": math.nan,
    "tie": False,
    "reason": "",
    "config": None,
    "case": "",
    "host": "",
    "hardware": "",
    "elapsed": math.nan,
    "resumed": False,
}
SAVED = ("won", "format_version")  # the further columns of a file


def check_names(parameters: Iterable[str]) -> None:
    for name in parameters:
        if name in (*COLUMNS, *SAVED) and name != "config":
            raise BadValue(f"a parameter cannot be called {name!r}: a result column has that name")


def groups(rows: Iterable[Row]) -> list[list[Row]]:
    """The rows that can be ranked together: those that are right, by case and hardware."""
    found = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: row["number"]):
        if row["status"] == "ok":
            found[row.get("case"), row.get("hardware")].append(row)
    return list(found.values())


def winner(group: Sequence[Row]) -> Row:
    return min(group, key=lambda row: (not row.get("won"), row["seconds"]))


class Runs(Shown):
    """One row for each point. Iterating gives the rows as dicts, and measures those still due."""

    def __init__(self, parameters: Iterable[str], rows: Iterable[Row] = ()) -> None:
        self.parameters = [name for name in parameters if name != "config"]
        self.rows = list(rows)
        self.total: int | None = len(self.rows)  # at most; restrictions leave points out
        self.budget: float | None = None  # seconds
        self.grid: dict[str, list[Any]] = {}  # values that plots leave room for, if known
        self.stopped = False
        self._due: Generator[Row] | None = None
        self._halt: Callable[[], None] | None = None

    def expect(self, rows: Generator[Row], halt: Callable[[], None], total: int | None) -> None:
        self._due, self._halt, self.total = rows, halt, total

    def flat(self, row: Row) -> Row:
        given = row["point"]
        known = row.get("config") or given.get("config") or {}
        values = {name: given.get(name, known.get(name)) for name in self.parameters}
        values |= {name: row.get(name, missing) for name, missing in COLUMNS.items()}
        return values | {"config": known}

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Generator[Row]:
        yield from map(self.flat, list(self.rows))
        due, self._due = self._due, None
        if due is not None:
            try:
                with contextlib.closing(due):
                    for row in due:
                        self.rows.append(row)
                        yield self.flat(row)
            except (GeneratorExit, KeyboardInterrupt):
                self.stopped = True
                raise
            finally:
                self._halt = None

    def stop(self) -> None:
        """End the sweep from any thread, within one config. The rows so far stay."""
        if halt := self._halt:
            self.stopped = True
            halt()

    def wait(self, progress: bool = True) -> Runs:
        """Measure what is due, with a progress bar. An interrupt keeps what was measured."""
        from tqdm.auto import tqdm

        timed = self.total is None and self.budget is not None
        total = self.budget if timed else self.total
        bar = tqdm(
            total=total if total and total < 2**62 else None,
            unit="config",
            bar_format="{l_bar}{bar}| {elapsed}{postfix}" if timed else None,
            delay=0.5,
            leave=False,
            disable=None if progress else True,  # None shows it in terminals and notebooks only
        )
        with (
            bar,
            contextlib.suppress(KeyboardInterrupt),
            contextlib.closing(self.__iter__()) as rows,
        ):
            for row in rows:
                bar.set_postfix_str(f"{len(self):,} configs" * timed, refresh=False)
                bar.update(min(row["elapsed"], total or 0) - bar.n if timed else 1)
        return self

    def _table(self, rows: Iterable[Row]) -> Any:
        import pandas as pd

        rows = sorted(rows, key=lambda row: row["number"])
        flat = [self.flat(row) for row in rows]
        frame = pd.DataFrame(flat, columns=[*self.parameters, *COLUMNS])
        for name in self.parameters:  # a gap must not turn whole numbers into floats
            if any(row[name] is None for row in flat):
                frame[name] = pd.Series([row[name] for row in flat], dtype=object)
        return frame

    @property
    def table(self) -> Any:
        """A DataFrame, in the order of the space."""
        return self._table(list(self.rows))

    @property
    def winners(self) -> Any:
        """The best row for each case on each kind of hardware."""
        return self._table(map(winner, groups(self.rows)))

    def _best(self) -> Row:
        winners = [winner(group) for group in groups(self.rows)]
        if not winners:
            first = next((f"; the first is {r['status']}: {r['reason']}" for r in self.rows), "")
            raise BadValue(f"no row of this sweep is ok{first}")
        places = {(row["point"].get("device"), row.get("hardware")) for row in winners}
        if len(places) > len({device for device, _ in places}):
            raise BadValue("these rows ran on different hardware; .winners has the best on each")
        if all(row.get("gflops", math.nan) > 0 for row in winners):
            return max(winners, key=lambda row: row["gflops"])
        return min(winners, key=lambda row: row["seconds"])

    @property
    def best(self) -> Any:
        """The fastest right row, as a Series. The first in the space wins a tie."""
        return self._series(self._best())

    def _series(self, row: Row) -> Any:
        import pandas as pd

        return pd.Series(self.flat(row), dtype=object)

    def _ties(self) -> list[Row]:
        best = self._best()
        rivals = next(group for group in groups(self.rows) if any(row is best for row in group))
        return [row for row in rivals if row is best or row.get("tie")]

    @property
    def ties(self) -> Any:
        """The best row, and those that it could not clearly beat."""
        return self._table(self._ties())

    def plot(self, *args: Any, **options: Any) -> Any:
        import importlib

        return importlib.import_module("toolkit.ui.plots").sweep(self, *args, **options)

    def save(self, path: Any) -> None:
        """Write the table as .csv or .json, which `tk.results` reads on any machine."""
        from .exports import save

        save(self, path)

    def _facts(self) -> dict[str, str]:
        counts = collections.Counter(row["status"] for row in self.rows)
        listed = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
        state = "; stopped early" if self.stopped else "; more are due" if self._halt else ""
        facts = {"rows": (listed or "none") + state}
        try:
            best, others = self._best(), len(self._ties()) - 1
        except BadValue as refusal:
            return facts | {"best": str(refusal)} if self.rows else facts
        chosen = settings(best["point"])
        tie = f", in a tie with {others} more" * bool(others)
        return facts | {"best": f"{chosen}: {duration(best['seconds'])}{tie}"}

    def _frame(self) -> Any:
        table = self.table
        shown = ["status", "seconds", "spread", "gflops", "error", "tie", "reason"]
        shown += [name for name in ("host", "hardware") if len(set(table[name]) - {""}) > 1]
        empty = [name for name in ("tie", "reason") if not table[name].astype(bool).any()]
        shown = [name for name in shown if name not in empty and table[name].notna().any()]
        table["reason"] = [" ".join(text.split())[:90] for text in table["reason"]]
        return table[[*self.parameters, *shown]] if self.rows else None
