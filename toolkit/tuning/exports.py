"""Results as CSV and JSON files, and back."""

from __future__ import annotations

import csv
import io
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import BadFile, BadValue
from ..files.disk import Source, as_path, read_text, replacing
from . import store, tuned
from .runs import COLUMNS, SAVED, Runs
from .trials import STATUSES, Row

VERSION = 1
_DECIMAL_COMMA = re.compile(r"^(-?(?:0|\d+(?!,\d{3}$))),(\d+(?:[eE][-+]?\d+)?)$")  # not 1,024
_MISREADINGS = ValueError, KeyError, TypeError, OverflowError, RecursionError, csv.Error


def _plain(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def _value(cell: str) -> Any:
    if cell.startswith("'"):
        return cell[1:]
    try:
        return json.loads(cell.lower() if cell.strip() in ("TRUE", "FALSE") else cell)
    except (ValueError, RecursionError):
        return cell or None


def _cell(value: Any) -> str:
    """An apostrophe marks text that could read as a number or a date, or run as a formula."""
    if isinstance(value, int | float | list | tuple | dict):
        return json.dumps(value, default=str)
    text = "" if value is None else str(value)
    is_word = text[:1].isalpha() and _value(text) == text and _value(text.lower()) == text.lower()
    return text if is_word or value is None else f"'{text}"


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
        writer.writerow(map(_cell, [*runs.parameters, *COLUMNS, *SAVED]))
        for record in records:
            record |= {name: None for name in COLUMNS if record[name] == ""}
            writer.writerow([*map(_cell, record.values()), VERSION])
    else:
        raise BadValue(f"the name {path} must end in .csv or .json")
    with replacing(path) as file:
        file.write(text.getvalue().encode(errors="backslashreplace"))


def _lines(text: str) -> Iterator[tuple[str, Row]]:
    """The records of a CSV file, also after a spreadsheet has saved it."""
    if not (mark := re.search(r'([,;\t]) *"?format_version', text)):
        raise ValueError("it lacks the header or the layout that `save` writes")
    file = io.StringIO(text, newline="")
    reader = csv.reader(file, delimiter=mark[1], skipinitialspace=True, strict=True)
    lines = (line for line in reader if any(map(str.strip, line)))
    header = next((line for line in lines if "format_version" in map(str.strip, line)), [])
    names = [str(_value(cell.strip())) if cell.strip() else "" for cell in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are called {twice[0]!r}")
    for line in (line for line in lines if line != header):
        if any(names[len(line) :]) or any(line[len(names) :]):
            raise ValueError(f"line {reader.line_num} has {len(line)} cells, not {len(names)}")
        cells = zip(names, (_DECIMAL_COMMA.sub(r"\1.\2", cell) for cell in line), strict=False)
        yield f"line {reader.line_num}", {name: _value(cell) for name, cell in cells if name}


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record, and where it stands."""
    if path.suffix.lower() == ".sqlite":
        query = "SELECT record FROM results WHERE kind = 'trial' ORDER BY created"
        for i, (text,) in enumerate(store.read(path, query), 1):
            row = dict(json.loads(text))
            columns = {name: row.get(name) for name in COLUMNS}
            yield f"row {i}", row["point"] | columns | {"format_version": VERSION}
    elif (text := read_text(path)).lstrip().startswith("{"):
        whole = json.loads(text)
        for i, row in enumerate(whole["rows"], 1):
            yield f"row {i}", row | {"format_version": whole["format_version"]}
    else:
        yield from _lines(text)


def _column(name: str, value: Any) -> Any:
    kind = {"config": dict, "won": bool}.get(name) or type(COLUMNS[name])
    if kind is str or (kind is float and value in ("inf", "-inf")):
        return kind(value)
    if kind is float and type(value) in (int, float) and not value < 0:
        return float(value)
    if kind is float or not isinstance(value, kind):
        raise ValueError(f"{name} cannot be {value!r}")
    return value


def _row(record: Row) -> Row:
    if not isinstance(version := record["format_version"], int | float):
        raise ValueError(f"format_version cannot be {version!r}")
    if version > VERSION:
        raise ValueError(f"it has version {version}, from a newer toolkit")
    given = {name: value for name, value in record.items() if value is not None}
    row = {name: _column(name, v) for name, v in given.items() if name in (*COLUMNS, "won")}
    if row["status"] not in STATUSES:
        raise ValueError(f"{row['status']!r} is no status")
    if row["status"] == "ok" and not row.get("seconds", math.nan) >= 0:
        raise ValueError("it is ok and has no time")
    point = {k: tuple(v) if isinstance(v, list) else v for k, v in given.items() if k not in row}
    del point["format_version"]
    return {"reason": "", "point": point} | row


def _read(path: Path) -> list[Row]:
    rows, place = [], ""
    try:
        for where, record in _records(path):
            place = f"{where}: "
            rows.append(_row(record))
            place = ""
    except BadFile:
        raise
    except _MISREADINGS as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise BadFile(f"{path} does not hold toolkit results: {place}{cause}") from None
    return rows


def results(*paths: Any) -> Runs:
    """The rows of saved .csv or .json files or of databases, together. With no path: this
    machine's database. `.winners` then has the best of each case on each kind of hardware."""
    files = [Source(as_path(path)).path for path in paths] or [tuned.database()]
    rows = [row for path in files for row in _read(path)]
    for number, row in enumerate(rows):
        row["number"] = number
    return Runs(dict.fromkeys(name for row in rows for name in row["point"]), rows)
