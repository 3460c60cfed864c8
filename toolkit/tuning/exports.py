"""Results as CSV and JSON files, and back."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import BadFile, BadValue
from ..files.disk import Source, as_path, replacing
from ..files.shapes import read_text
from . import store, tuned
from .runs import COLUMNS, Runs
from .trials import Row

VERSION = 1
_EXTRA = ("won", "format_version")
_NUMBERS = [name for name, missing in COLUMNS.items() if isinstance(missing, float)]


def _plain(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def _value(cell: str) -> Any:
    if cell.startswith("'"):
        return cell[1:]
    try:
        return json.loads(cell.lower() if cell in ("TRUE", "FALSE") else cell) if cell else None
    except ValueError:
        return cell


def _cell(value: Any) -> str:
    """An apostrophe marks text that would read as a number, or run as a spreadsheet's formula."""
    if isinstance(value, int | float | list | tuple | dict):
        return json.dumps(value, default=str)
    text = "" if value is None else str(value)
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or (text and _value(text) != text)
    return "'" * bool(risky) + text


def save(runs: Runs, path: Any) -> None:
    path, rows = as_path(path), sorted(runs.rows, key=lambda row: row["number"])
    records = [
        {name: _plain(value) for name, value in runs.flat(row).items()}
        | {"won": bool(row.get("won"))}
        for row in rows
    ]
    text = io.StringIO()
    if path.suffix.lower() == ".json":
        json.dump({"format_version": VERSION, "rows": records}, text, indent=1, default=str)
    elif path.suffix.lower() == ".csv":
        writer = csv.writer(text)
        writer.writerow(map(_cell, [*runs.parameters, *COLUMNS, *_EXTRA]))
        writer.writerows([*map(_cell, record.values()), VERSION] for record in records)
    else:
        raise BadValue(f"the name {path} must end in .csv or .json")
    with replacing(path) as file:
        file.write(text.getvalue().encode())


def _records(path: Path) -> Iterator[Row]:
    text = read_text(path)
    if text.lstrip().startswith("{"):
        whole = json.loads(text)
        yield from (row | {"format_version": whole["format_version"]} for row in whole["rows"])
        return
    lines = [line for line in csv.reader(io.StringIO(text, newline="")) if any(line)]
    if not lines or "format_version" not in lines[0]:
        raise ValueError("its first line is not the comma-separated header that `save` writes")
    for line in lines[1:]:
        yield dict(zip(map(_value, lines[0]), map(_value, line), strict=True))


def _row(record: Row) -> Row:
    if record["format_version"] > VERSION:
        raise ValueError(f"it has version {record['format_version']}, from a newer toolkit")
    given = {name: value for name, value in record.items() if value is not None}
    row = {name: value for name, value in given.items() if name in (*COLUMNS, "won")}
    row |= {name: float(row[name]) for name in _NUMBERS if name in row}
    if row["status"] == "ok" and "seconds" not in row:
        raise ValueError("a row is ok and has no time")
    return row | {"point": {k: v for k, v in given.items() if k not in (*COLUMNS, *_EXTRA)}}


def _read(path: Path) -> list[Row]:
    try:
        if path.suffix != ".sqlite":
            return list(map(_row, _records(path)))
        query = "SELECT record FROM results WHERE kind = 'trial' ORDER BY created"
        return [json.loads(text) for (text,) in store.read(path, query)]
    except BadFile:
        raise
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise BadFile(f"{path} does not hold toolkit results: {cause}") from None


def results(*paths: Any) -> Runs:
    """The rows of saved .csv or .json files or of databases, together. With no path: this
    machine's database. `.winners` then has the best of each case on each kind of hardware."""
    files = [Source(as_path(path)).path for path in paths] or [tuned.database()]
    rows = [row for path in files for row in _read(path)]
    for number, row in enumerate(rows):
        tupled = {k: tuple(v) if isinstance(v, list) else v for k, v in row["point"].items()}
        row |= {"number": number, "point": tupled, "reason": row.get("reason", "")}
    return Runs(dict.fromkeys(name for row in rows for name in row["point"]), rows)
