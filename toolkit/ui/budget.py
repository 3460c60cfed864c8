"""A slider along a model survey's Pareto front."""

from __future__ import annotations

from html import escape
from typing import Any

import ipywidgets as widgets
import numpy as np

from ..errors import BadValue
from ..files.disk import as_path
from ..models.progress import reporting_to
from ..tuning.display import duration
from . import plots
from .background import Job
from .controls import caption, typed_path
from .panel import TABLES, Panel, html

_COSTS = {"file size": "bytes", "time per token": "token_seconds", "prompt time": "prompt_seconds"}
_STOPS = 101


def _size(nbytes: float) -> str:
    return f"{nbytes / 1e6:.4g} MB" if nbytes < 1e9 else f"{nbytes / 1e9:.4g} GB"


class Budget(Panel):
    """`plan` is the best plan within the budget that the slider shows."""

    def __init__(self, survey: Any, rules: Any = None) -> None:
        super().__init__()
        self._survey, self._rules = survey, rules
        self.plan: Any = None
        measured = {name: c for name, c in _COSTS.items() if survey.table[c].notna().all()}
        self.cost, self._is_listing = widgets.ToggleButtons(options=measured), False
        self.budget = widgets.SelectionSlider(options=[0], layout={"width": "450px"})
        self.path, self._facts = widgets.Text("model.gguf"), html(TABLES)
        self._facts.layout.max_width = "650px"
        self.save_button = widgets.Button(description="Save", icon="download")
        self.cost.observe(lambda _: self._list_budgets(), "value")
        self.budget.observe(lambda _: None if self._is_listing else self._replan(), "value")
        self.save_button.on_click(lambda _: self._begin_saving())
        rows = (
            [caption("limit the"), self.cost],
            [caption("to at most"), self.budget],
            [caption("export as"), self.path, self.save_button, self.status],
        )
        self._arrange(*map(widgets.HBox, rows), self.message, self.picture, self._facts)
        self._list_budgets()

    def _list_budgets(self) -> None:
        cost = self.cost.value
        self._front = self._survey.front(cost, rules=self._rules)
        least, most = self._front[cost].iloc[[0, -1]]
        limits = np.unique(np.linspace(least, most, _STOPS)).tolist()
        named = _size if cost == "bytes" else duration
        self._is_listing = True
        self.budget.options = [(named(limit), limit) for limit in limits]
        self.budget.index, self._is_listing = len(limits) // 3, False
        self._replan()

    def _replan(self) -> None:
        cost, limit, front = self.cost.value, self.budget.value, self._front

        def work(job: Job) -> None:
            self._clear()
            self.plan, self._facts.value = None, ""
            plan = self._survey.plan(rules=self._rules, **{f"max_{cost}": limit})
            if not job.cancelled:
                self._draw(lambda ax: plots.budget(front, {"your plan": plan}, cost=cost, ax=ax))
                self.plan, self._facts.value, self.status.value = plan, plan._repr_html_(), ""

        self.status.value, self.save_button.disabled = "Planning…", True
        self._start(work)

    def _lock(self, locked: bool) -> None:
        for each in (self.cost, self.budget, self.path, self.save_button):
            each.disabled = locked

    def _begin_saving(self) -> None:
        plan, typed = self.plan, typed_path(self.path)

        def work(job: Job) -> None:
            self.message.value = ""
            if (path := as_path(typed)).is_file():
                raise BadValue(f"{path} exists, and is left as it is; choose another name")
            with reporting_to(lambda words: setattr(self.status, "value", f"{words}…")):
                plan.save(path)
            self.status.value = f"Saved {escape(str(path))}."

        if plan is not None:
            self._lock(True)
            self.status.value = "Quantizing and saving…"
            self._start(work)

    def _ended(self, error: BaseException | None) -> None:
        self._lock(False)
        self.save_button.disabled = self.plan is None
        super()._ended(error)
