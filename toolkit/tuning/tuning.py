"""The result of a search."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from ..errors import BadValue
from .display import duration, settings
from .runs import Runs, groups
from .trials import Row


class Tuning(Runs):
    """The configs that were tried. The first row is the default.

    `verdict` is "faster", "tie" (the default stays), "unfinished" (it stays, as there was no
    final), "default failed" or "all failed".
    """

    stored = False  # whether plain calls now use `config`

    def _default(self) -> Row:
        if default := next((row for row in self.rows if row["number"] == 1), None):
            return default
        raise BadValue("the search stopped before it had measured the default")

    def _best(self) -> Row:
        """Only a final replaces a default that works."""
        best, default = super()._best(), self._default()
        return best if best.get("won") or default["status"] != "ok" else default

    @property
    def default(self) -> Any:
        return self._series(self._default())

    @property
    def config(self) -> dict[str, Any]:
        best = self._best()
        return dict(best.get("config") or best["point"])

    @property
    def speedup(self) -> float:
        return self._default().get("seconds", math.nan) / self._best()["seconds"]

    @property
    def verdict(self) -> str:
        is_settled = any(row.get("won") for row in self.rows)
        if not (is_settled or self.stopped or groups(self.rows)):
            return "all failed"
        if not is_settled:
            return "unfinished"
        if self._default()["status"] != "ok":
            return "default failed"
        return "tie" if self._best() is self._default() else "faster"

    def _facts(self) -> dict[str, str]:
        facts = super()._facts()
        with contextlib.suppress(BadValue):
            facts["best"] = f"{settings(self.config)}: {duration(self._best()['seconds'])}"
            facts["verdict"] = {
                "faster": f"{self.speedup:.2f} times as fast as the default",
                "tie": "a tie: nothing clearly beat the default, which stays",
                "unfinished": "the final did not finish, so plain calls stay as they were",
                "default failed": f"the default failed: {self._default()['reason']}",
            }[self.verdict] + "; plain calls use it" * (self.stored and self.verdict != "tie")
        return facts

    def _frame(self) -> Any:
        frame = super()._frame()
        is_timed = frame is not None and "seconds" in frame
        return frame.sort_values("seconds").head(8) if is_timed else frame
