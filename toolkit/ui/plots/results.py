"""What plots need to know about a table of results."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import pandas as pd

from ...errors import BadType, BadValue
from ...tuning.runs import COLUMNS, Runs
from .style import text

_TITLES = {
    "gflops": "throughput (GFLOP/s)",
    "gbps": "bandwidth (GB/s)",
    "seconds": "time (s)",
    "compile_seconds": "compile time (s)",
    "elapsed": "time spent searching (s)",
    "error": "error (relative RMSE)",
    "kernel_error": "the kernel's own error (relative RMSE)",
    "bits": "size (bits per value)",
    "damage": "damage (estimated KL divergence, nats)",
}
_RATES = ("gflops", "gbps")
_COUNTS_FLOPS = re.compile(r"matmul|fully_connected|conv[23]d|#")  # "#" marks a user's kernel


def title(column: str) -> str:
    return _TITLES.get(column, text(column))


def is_rate(column: str) -> bool:
    """Whether more is better."""
    return column in _RATES or "/s" in column


def is_numeric(values: Any) -> bool:
    return all(isinstance(each, Real) and not isinstance(each, bool) for each in values)


def _hashable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if value is None or (isinstance(value, float) and value != value):
        return "default"
    return value if isinstance(value, str | Real) else getattr(value, "__name__", str(value))


class Results:
    """`table` has every row, and `ok` those that were right and timed."""

    def __init__(self, source: Any) -> None:
        if isinstance(source, Runs):
            table, names = source.table, list(source.parameters)
            if not names and len(table) > 1:  # whole configs were swept
                table = table.join(configs := pd.DataFrame(list(table["config"]), dtype=object))
                names = list(configs)
        elif isinstance(source, pd.DataFrame):
            table = source.reset_index(drop=not any(source.index.names))
            names = [n for n in table if n not in COLUMNS and table[n].dtype.kind != "f"]
        else:
            raise BadType(
                f"this plots a sweep's result or a DataFrame; got {type(source).__name__}"
            )
        for name in names:
            table[name] = pd.Series(list(map(_hashable, table[name])), table.index, object)
        self.table, self._grid = table, source.grid if isinstance(source, Runs) else {}
        self.ok = table[table["status"].isin(["ok", "slow"])] if "status" in table else table
        self.varied = [name for name in names if len(self.values(name)) > 1]
        if "hardware" in table and self.ok["hardware"].nunique() > 1 and "device" not in names:
            self.varied.append("hardware")
        self.parameters = names

    def column(self, name: str) -> str:
        if name not in self.table:
            listed = ", ".join(map(str, self.table))
            raise BadValue(f"there is no column {name!r} to plot; the columns are {listed}")
        return name

    def columns(self, names: Any) -> list[str]:
        return [self.column(name) for name in ([names] if isinstance(names, str) else names)]

    def values(self, name: str) -> list[Any]:
        """A parameter's values: numbers rising, and anything else in the order of the space."""
        found = list(dict.fromkeys([*map(_hashable, self._grid.get(name, ())), *self.table[name]]))
        return sorted(found) if is_numeric(found) else found

    def speed(self, chosen: str | None) -> str:
        """The column asked for, or else the measure that suits the operation."""
        if chosen is not None:
            return self.column(chosen)
        known = [name for name in _RATES if name in self.ok and (self.ok[name] > 0).any()]
        if len(known) == 2 and "case" in self.ok:
            return "gflops" if _COUNTS_FLOPS.search(self.ok["case"].iloc[0]) else "gbps"
        return known[0] if known else self.column("seconds")

    def best(self, rows: Any, names: Sequence[str], measure: str) -> Any:
        """The best of the rows that share each combination of these parameters."""
        ranked = rows.dropna(subset=measure).sort_values(measure, ascending=not is_rate(measure))
        return ranked.drop_duplicates(list(names)) if names else ranked[:1]

    def series(self, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        """The right rows for each combination. A series keeps its place though it has none."""
        everything = self.table.groupby(list(names), sort=False) if names else [((), self.table)]
        for key, rows in everything:
            yield ", ".join(map(text, key)), rows[rows.index.isin(self.ok.index)]

    def baselines(self, given: Any) -> Iterator[tuple[str, Any]]:
        """Other results by name. They do the same work, so their rates follow from their times."""
        named = (
            given if isinstance(given, Mapping) else {} if given is None else {"baseline": given}
        )
        for name, source in named.items():
            other = Results(source)
            rows, shared = other.ok.copy(), [n for n in other.parameters if n in self.table]
            for rate in (rate for rate in _RATES if rate in rows and rate in self.ok):
                for i in rows.index[rows[rate].isna()]:
                    alike = self.ok
                    for parameter in shared:
                        alike = alike[alike[parameter].isin([rows.at[i, parameter]])]
                    work = alike[rate] * alike["seconds"]
                    if work.max() <= 1.001 * work.min():
                        rows.at[i, rate] = work.max() / rows.at[i, "seconds"]
            yield text(name), rows


def spread(rows: Any, measure: str) -> Any:
    """Half the interquartile range of the timings, in the measure's unit."""
    if measure not in (*_RATES, "seconds") or not {"spread", "seconds"} <= set(rows):
        return None
    return (rows[measure] * (rows["spread"] / rows["seconds"]).clip(upper=0.9)).fillna(0)
