"""Lists of GEMM shapes, and the config lists of Arm Compute Library's GEMM tuner."""

from __future__ import annotations

import csv
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ..errors import BadFile
from .disk import as_path, read_text

_TILE, _RHS = ("m0", "n0", "k0"), ("interleave_rhs", "transpose_rhs", "export_to_cl_image_rhs")
ACL_FIELDS = {
    "native": _TILE,
    "reshaped_rhs_only": (*_TILE, "h0", *_RHS),
    "reshaped": (*_TILE, "v0", "h0", "interleave_lhs", *_RHS),
}
ACL_FLAGS = ("interleave_lhs", *_RHS)
# A config's length tells its strategy. The 8-bit kernels have no field for images.
_LAYOUTS = {len(f): f for each in ACL_FIELDS.values() for f in (each, each[:-1]) if len(f) > 2}
_SYNONYMS = {"batch": "b", "batches": "b", "batch_size": "b"}
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'’_\s])\d{3}(\1\d{3})*")
# A spreadsheet's errors begin like a comment, and must not hide their line.
_COMMENT = r"(//|#(?!([A-Z/0]+[!?]|N/A|#+)\s*[,;\t]\s*[\d#]|[A-Z/0]+!|N/A))"
_MOST_BYTES, _LONGEST_LINE = 1 << 20, 4096


def _cells(line: str) -> list[str]:
    """People separate cells in many ways, and a spreadsheet in one of three."""
    line = re.sub(rf'(^|\s){_COMMENT}[^"]*$|^\s*"?{_COMMENT}.*|^```.*', "", line)
    bare = re.sub(r'"[^"]*"', "", line)
    delimiter = next((d for d in ";\t|," if d in bare.rstrip("; \t")), ";" * (";" in bare))
    if "," in bare and re.search(r",\t|\t,", bare):
        delimiter, line = ",", line.replace("\t", " ")
    if delimiter:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = re.split(r"\s*[×*]\s*|(?<=\d)\s*[xX]\s*(?=\d)|\s+[xX]\s+|\s+", line.strip())
    cells = [cell.strip().strip(";()[]\"'\ufeff\u200b").strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _whole(cell: str) -> int:
    """The one whole number that a cell can mean."""
    readings = set()
    match = re.fullmatch(r"\+?(\d{1,18})([.,]0+)?", cell)
    if match and not re.fullmatch(r"0\d\d", cell):  # that is the tail of an unquoted 4,096
        readings.add(int(match[1]))
    match = re.fullmatch(r"(\d)(?:[.,]|(?=[eE]))(\d*)[eE]\+?(\d\d?)", cell)
    if match and len(match[2].rstrip("0")) <= int(match[3]) <= len(match[2]):  # no digit is lost
        readings.add(int(match[1] + match[2][: int(match[3])]))
    if _GROUPED.fullmatch(cell):
        readings.add(int(re.sub(r"\D", "", cell)))
    if len(readings) == 1:
        return readings.pop()
    if readings:
        raise ValueError(f"{cell!r} may mean {min(readings)} or {max(readings)}; write only digits")
    raise ValueError(
        f"{cell!r} is not a whole number in plain digits" if cell else "a cell is empty"
    )


def _header(cells: list[str], needed: Collection[str]) -> list[str] | None:
    names = [re.sub(r"\s*\(.*|[:*]$", "", cell.lower()).replace(" ", "_") for cell in cells]
    names = [_SYNONYMS.get(name, name) for name in names]
    return names if set(needed) <= set(names) else None


def _records(
    path: Path, layouts: dict[int, tuple[str, ...]]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each data line's number and cells. A header names the columns, or else their count does."""
    known, needed = layouts[max(layouts)], layouts[min(layouts)]
    text = read_text(path, _MOST_BYTES).rstrip("\x1a")
    numbered = list(enumerate(re.split(r"\r\n|\r|\n", text), 1))
    for number in (number for number, line in numbered if len(line) > _LONGEST_LINE):
        raise _fault(path, number, f"it is over {_LONGEST_LINE:,} characters long")
    lines = [(number, cells) for number, line in numbered if (cells := _cells(line))]
    has_header = any(_header(cells, needed) for _, cells in lines)
    margin = min((next(i for i, c in enumerate(cells) if c) for _, cells in lines), default=0)
    names, started = None, False
    for number, cells in lines:
        if header := _header(cells, needed):
            names = header
            if twice := [name for name in known if names.count(name) > 1]:
                raise _fault(path, number, f"two columns are called {twice[0]!r}")
        elif names:
            if len(cells) > len(names):
                raise _fault(
                    path, number, f"it has {len(cells)} cells, and the header {len(names)}"
                )
            padded = dict(zip(names, [*cells, *[""] * len(names)], strict=False))
            yield number, {name: padded[name] for name in known if name in padded}
        elif not started and (_is_title(cells) or (has_header and not cells[-1].isdigit())):
            if not has_header and len(cells) in layouts and len(cells) == len(lines[-1][1]):
                raise _fault(path, number, f"a header must name {', '.join(needed)}")
        elif len(cells) - margin in layouts:
            started = True
            yield number, dict(zip(layouts[len(cells) - margin], cells[margin:], strict=True))
        elif started or not has_header:
            counts = " or ".join(map(str, sorted(layouts)))
            raise _fault(path, number, f"it has {len(cells) - margin} cells, and needs {counts}")


def _is_title(cells: list[str]) -> bool:
    """Words, rather than numbers with a slip in them."""
    numbers = re.findall(r"\d+", " ".join(cells))
    return len(numbers) < 3 and sum(cell.isdigit() for cell in cells) < min(len(cells), 2)


def _fault(path: Path, number: int, cause: object) -> BadFile:
    return BadFile(f"{path}, line {number}: {cause}")


def _table(path: Any, layouts: dict[int, tuple[str, ...]], what: str) -> list[dict[str, int]]:
    path, rows = as_path(path), []
    for number, cells in _records(path, layouts):
        row = {}
        for name, cell in cells.items():
            if not cell and name not in layouts[min(layouts)]:
                continue
            flag = {"false": 0, "true": 1}.get(cell.lower()) if name in ACL_FLAGS else None
            try:
                row[name] = value = _whole(cell) if flag is None else flag
            except ValueError as error:
                raise _fault(
                    path, number, f"{name.upper() if what == 'shapes' else name}: {error}"
                ) from None
            if value > 1 if name in ACL_FLAGS else value == 0 and name != "h0":
                raise _fault(path, number, f"{name} cannot be {value}")
        rows.append(row)
    if not rows:
        raise BadFile(f"{path} lists no {what}")
    return rows


def read_shapes(path: Any) -> list[tuple[int, int, int, int]]:
    """`(M, N, K, B)` for each line of a CSV file. B may be left out, and a header may reorder."""
    rows = _table(path, {3: ("m", "n", "k"), 4: ("m", "n", "k", "b")}, "shapes")
    return [(row["m"], row["n"], row["k"], row.get("b", 1)) for row in rows]


def read_configs(path: Any) -> list[dict[str, Any]]:
    """The toolkit's config for each line of an Arm Compute Library config file."""
    return [
        {"strategy": next(s for s, fields in ACL_FIELDS.items() if row.keys() <= set(fields))} | row
        for row in _table(path, _LAYOUTS, "configs")
    ]
