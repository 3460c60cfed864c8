"""How results show in a terminal and in a notebook."""

from __future__ import annotations

import math
from html import escape
from typing import Any

# Without these classes, notebooks would typeset the text between two dollar signs.
NO_MATH = ("tex2jax_ignore", "mathjax_ignore")


def untypeset(markup: str) -> str:
    return f'<div class="{" ".join(NO_MATH)}">{markup}</div>'


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{seconds / size:,.3g} {unit}" if seconds < 999 else f"{seconds:,.0f} s"
    return f"{seconds * 1e9:.3g} ns" if math.isfinite(seconds) else "no time"


def settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items()) or "the defaults"


class Shown:
    """A result that shows as labelled facts, and then perhaps a table."""

    def _facts(self) -> dict[str, str]:
        raise NotImplementedError

    def _frame(self) -> Any:
        return None

    def __repr__(self) -> str:
        facts, frame = self._facts(), self._frame()
        width = max(map(len, facts), default=0)
        lines = [f"{label:<{width}}  {text}" for label, text in facts.items()]
        return "\n".join(lines if frame is None else [*lines, frame.to_string(**_TABLE)])

    def _repr_html_(self) -> str:
        frame, cell = self._frame(), 'style="text-align: left"'
        rows = "".join(
            f"<tr><th {cell}>{escape(label)}</th><td {cell}>{escape(text)}</td></tr>"
            for label, text in self._facts().items()
        )
        table = "" if frame is None else frame.to_html(border=0, **_TABLE)
        return untypeset(f"<table>{rows}</table>{table}")


_TABLE = {"max_rows": 20, "na_rep": "", "float_format": "{:.4g}".format}
