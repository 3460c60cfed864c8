"""What a widget says when something gave no result."""

from __future__ import annotations

import re
from html import escape

from ..tuning.display import settings
from ..tuning.runs import Runs

_MOST_REASONS = 4


def alert(markup: str, is_grave: bool = True) -> str:
    colour = "#D55E00" if is_grave else "#999999"
    style = f"border-left: 4px solid {colour}; padding: 2px 8px; margin: 3px 0; line-height: 1.4"
    return f'<div style="{style}; max-width: 730px">{markup}</div>'


def failures(runs: Runs, whose: str = "") -> list[str]:
    """Why points gave no timing: a note for each kind of reason, the gravest first."""
    table, notes = runs.table, []
    failed = table[table["status"] != "ok"]
    failed = failed.sort_values("status", key=lambda status: status == "invalid", kind="stable")
    varied = [name for name in runs.parameters if table[name].astype(str).nunique() > 1]
    kinds = [re.sub(r"\d+", "", reason) for reason in failed["reason"]]
    for _, rows in failed.assign(kind=kinds).groupby(["status", "kind"], sort=False):
        status, reason = rows["status"].iloc[0], rows["reason"].iloc[0]
        first = settings({name: rows[name].iloc[0] for name in varied or runs.parameters})
        words = f"<b>{escape(status)}</b> at {escape(whose or first)}: {escape(reason[:600])}"
        words += f" (and {len(rows) - 1:,} more like it)" * (len(rows) > 1)
        notes.append(alert(words, is_grave=status != "invalid"))
    rest = len(notes) - _MOST_REASONS
    more = [alert(f"The table has {rest} more reasons.", is_grave=False)] * (rest > 0)
    return notes[:_MOST_REASONS] + more
