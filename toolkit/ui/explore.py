"""Controls made from a search space, over a sweep that draws itself as it runs."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any

import ipywidgets as widgets
from matplotlib.axes import Axes

from ..errors import BadType, BadValue
from ..ops.product_types import PRECISIONS
from ..tuning.launches import parameters
from ..tuning.operands import is_data
from ..tuning.runs import Runs
from ..tuning.space import Space
from ..tuning.subject import Subject, names
from ..tuning.sweep import sweep
from . import plots
from .background import Job
from .baselines import Baselines, then
from .controls import AUTO, Buttons, Control, among, control
from .notes import alert, failures
from .own_data import FilePicker, substituted
from .panel import TABLES, Panel, dispose, html
from .plots.results import is_numeric

Grid = dict[str, list[Any]]
_SWEEP_OPTIONS = names(sweep)[0]
_MOST_VALUES = 1000
_COUNTS_A_SECOND = 50  # stored rows come far faster, and Jupyter drops messages past 1,000
_FORMATS = ["q8_0", "q6_k", "q5_0", "q4_k", "q4_0", "iq4_nl", "mxfp4", "nf4", "q3_k", "int8"]


def explore(
    function: Any,
    /,
    *args: Any,
    space: Any = None,
    start: Mapping[str, Any] | None = None,
    baseline: Any = None,
    plot: Callable[..., Any] | None = None,
    file: Any = None,
    **options: Any,
) -> Panel:
    """A control for each parameter of `space`, and a plot of the sweep over what they select.

    Without a space, a toolkit operation offers its own. `start` gives the values selected at
    first. `baseline` is a function of the same arguments, or `{name: function}`, to time beside
    it. `plot(runs, ax=...)` replaces the usual plot. `file` replaces the weight, or else the first
    array. Other options go to `tk.sweep`.

    Given a model's survey instead of a function, it shows a slider for the budget.
    """
    if hasattr(function, "front"):
        from .budget import Budget

        return Budget(function, **options)
    if not isinstance(start, Mapping | None):
        raise BadType(f"start maps parameters to values, as in {{'mr': 4}}; got {start!r}")
    if args and isinstance(args[0], str | os.PathLike) and Subject(function, (), {}).is_operation:
        raise BadType(f"pass an array, and name the file with file={os.fspath(args[0])!r}")
    options.pop("lazy", None)
    return Explorer(function, args, space, start, baseline, plot, file, options)


def _grid(space: Any) -> Grid:
    grids = Space(space).grids
    if len(grids) > 1:
        raise BadType("controls need one mapping of names to values; give a list to tk.sweep")
    for name, values in grids[0].items():
        if len(values) > _MOST_VALUES:
            raise BadValue(f"a control holds {_MOST_VALUES:,} values; {name} has {len(values):,}")
    return {name: list(values) for name, values in grids[0].items()}


class Explorer(Panel):
    """`runs` is the latest sweep, and `table` its rows so far. `controls` has them by name."""

    def __init__(
        self, function: Any, args: Sequence[Any], space: Any, start: Any, baseline: Any,
        plot: Any, file: Any, options: dict[str, Any],
    ) -> None:  # fmt: skip
        super().__init__()
        self._options = {name: x for name, x in options.items() if name in _SWEEP_OPTIONS}
        keywords = {name: x for name, x in options.items() if name not in _SWEEP_OPTIONS}
        self._subject, self._plot = Subject(function, args, keywords), plot
        self._baselines = Baselines(baseline)
        self._asked: Any = None  # the choices for which the backend listed its parameters
        self._fixed = self._usual_space() if space is None else _grid(space)
        self._is_open = space is None and "config" in self._subject.named
        sweep(function, *args, space=self._fixed, lazy=True, **options)  # refuses bad arguments
        self.runs = Runs([])
        self.controls: dict[str, Control] = {}
        self._rows = widgets.VBox()
        offered = self._offered(self._subject.args, {})
        self._show(offered, self._first_choice(self._fixed | offered, start or {}))

        self.file = FilePicker(file, self.run)
        self.run_button = widgets.Button(description="Measure again", icon="refresh")
        self.stop_button = widgets.Button(description="Stop", icon="stop", button_style="danger")
        self.run_button.on_click(lambda _: self.run(afresh=True))
        self.stop_button.on_click(lambda _: self.stop())
        self.progress, self._table = widgets.IntProgress(layout={"width": "160px"}), html(TABLES)
        bar = widgets.HBox([self.run_button, self.stop_button, self.progress, self.status])
        table = widgets.Accordion([self._table], titles=["Table"], layout={"max_width": "750px"})
        self._arrange(self._rows, self.file.widget, bar, self.picture, self.message, table)
        self.run()

    def _usual_space(self) -> Grid:
        subject = self._subject
        if not subject.is_operation or "inputs" in self._options:
            raise BadValue(f"say what to vary in {subject.name}, as in space={{'TILE': [4, 8]}}")
        usual: Grid = {"precision": list(PRECISIONS), "effort": [0, 1, 2]}
        if subject.name == "quantize" and len(subject.args) == 1:
            usual = {"dtype": _FORMATS, **usual}
        return {n: v for n, v in usual.items() if n in subject.named - subject.keywords.keys()}

    def _offered(self, args: Sequence[Any], chosen: Grid) -> Grid:
        """The backend's parameters. They depend on the choices that are names, such as strategy."""
        if not self._is_open:
            return {}
        subject, found = self._subject, dict[str, list[Any]]()
        points = Space({name: each for name, each in chosen.items() if isinstance(each[0], str)})
        for point in map(points.__getitem__, range(points.size)):
            keywords = subject.keywords | {n: v for n, v in point.items() if n in self._fixed}
            config = {n: v for n, v in point.items() if n not in self._fixed}
            keywords["config"] = {**(keywords.get("config") or {}), **config}
            try:
                space = parameters(subject.function, *args, **keywords).space
            except BadValue:
                if not config:
                    raise
                space = {name: self.controls[name].values for name in config}  # a row will say why
            for name, values in space.items():
                merged = list(dict.fromkeys([*found.get(name, []), *values]))
                found[name] = sorted(merged) if is_numeric(merged) else merged
        pinned = subject.keywords.get("config") or {}
        return {n: v for n, v in found.items() if n not in pinned and (v[1:] or n in chosen)}

    def _first_choice(self, space: Grid, start: Mapping[str, Any]) -> Grid:
        """Unless `start` says what to sweep, the first two parameters that it leaves are swept."""
        chosen = {name: each if isinstance(each, list) else [each] for name, each in start.items()}
        for name, values in chosen.items():
            if not values or not all(among(value, space.get(name, [])) for value in values):
                listed = space[name] if name in space else f"the parameters {list(space)}"
                raise BadValue(f"start has {name}={start[name]!r}, which is not among {listed}")
        free = [name for name, values in space.items() if name not in chosen and values[1:]]
        if self._is_open:
            free = [name for name in free if is_numeric(space[name]) and len(space[name]) > 2]
        swept = [] if any(values[1:] for values in chosen.values()) else free[:2]
        firsts = {name: values[:1] for name, values in self._fixed.items()}
        return firsts | {name: space[name] for name in swept} | chosen

    def _show(self, offered: Grid, chosen: Grid) -> None:
        """Make the controls that are new, or have new values. The others stay as they are."""
        controls = {}
        for name, values in (self._fixed | offered).items():
            old = self.controls.get(name)
            if old and [value for value in old.values if value is not AUTO] == values:
                controls[name] = old
                continue
            kept = [value for value in chosen.get(name, []) if among(value, values)]
            if old and not isinstance(old, Buttons) and len(old.chosen) > 1:
                kept = values
            controls[name] = control(name, values, kept, self.run, name in offered)
        gone = [old for name, old in self.controls.items() if controls.get(name) is not old]
        self.controls, self._rows.children = controls, [each.widget for each in controls.values()]
        for old in gone:
            dispose(old.widget)

    @property
    def space(self) -> Grid:
        """What the controls select. `tk.sweep` takes it as it is."""
        chosen = {name: each.chosen for name, each in self.controls.items()}
        return {n: v for n, v in chosen.items() if n in self._fixed or v not in ([], [AUTO])}

    @property
    def table(self) -> Any:
        return self.runs.table

    def run(self, afresh: bool = False) -> None:
        """Sweep what is selected, in place of any sweep under way. `afresh` reuses no timing."""
        self.status.value, self.stop_button.disabled = "Starting…", False
        self._start(functools.partial(self._measure, afresh))

    def _ended(self, error: BaseException | None) -> None:
        if self.status.value.endswith("…"):
            self.status.value = "Stopped."
        self.stop_button.disabled = True
        super()._ended(error)

    def _call(self) -> tuple[Sequence[Any], dict[str, Any], list[str]]:
        """The arguments and the sweep's options, with the user's file in them; and remarks."""
        subject, options, inputs = self._subject, dict(self._options), self._options.get("inputs")
        data = [each for each in subject.args if is_data(each)]
        tensor = self.file.read(data[:2][-1].ndim if data else 2 + 2 * ("conv" in subject.name))
        remarks: list[str] = []
        if tensor is None:
            return subject.args, options, remarks
        if not callable(options.get("reference") or bool):
            raise BadValue("the reference is a result for other data; give a function as reference")

        def replaced(args: Any) -> list[Any]:
            args, remark = substituted(subject.name, args, tensor)
            remarks[:] = [remark] * bool(remark)
            return args

        if inputs is None:
            return replaced(subject.args), options, remarks
        options["inputs"] = then(inputs, replaced)
        return (), options, remarks

    def _measure(self, afresh: bool, job: Job) -> None:
        self._clear()
        self.status.value, self.stop_button.disabled = "Starting…", False
        self.runs, self._table.value, self.progress.value = Runs([]), "", 0
        if empty := [name for name, values in self.space.items() if not values]:
            self.status.value = f"Choose at least one value of {escape(empty[0])}."
            return
        args, options, remarks = self._call()
        asked = self.file.choice, [v for v in self.space.values() if isinstance(v[0], str)]
        if self._is_open and self._asked != asked:
            offered, self._asked = self._offered(args, self.space), asked
            self._show(offered, self.space)
        if afresh:
            self._baselines.timed.clear()
            options["resume"] = False
        subject, space = self._subject, self.space
        beside = self._baselines.measure(job, space, args, options.get("inputs"), self.file.choice)
        options |= subject.keywords | {"space": space, "lazy": True}
        runs = self.runs = sweep(subject.function, *args, **options)
        runs.grid = space
        job.on_cancel(runs.stop)
        self.progress.max, due = runs.total or 0, 0.0
        started, counts = time.monotonic(), 0
        self.status.value = f"0 of {runs.total:,}…"
        for _ in runs:
            if counts < _COUNTS_A_SECOND * (1 + (began := time.monotonic()) - started):
                self.progress.value, counts = len(runs), counts + 1
                self.status.value = f"{len(runs):,} of {runs.total:,}…"
            if began > due and not job.cancelled:
                self._present(runs, beside, remarks)
                due = time.monotonic() + 3 * (time.monotonic() - began)  # mostly measure
        self.progress.value = len(runs)
        if len(runs) and not job.overtaken:
            self._present(runs, beside, remarks)
        if runs.stopped:
            self.status.value = f"Stopped after {len(runs):,} of {runs.total:,}."
        else:
            self.progress.value = self.progress.max
            timed = sum(row["status"] == "ok" for row in runs.rows)
            refused = f", {len(runs) - timed:,} not" * (timed < len(runs))
            self.status.value = f"Done: {timed:,} measured{refused}."

    def _present(self, runs: Runs, beside: dict[str, Runs], remarks: list[str]) -> None:
        def plot(ax: Axes) -> None:
            if self._plot:
                self._plot(runs, ax=ax, **{"baseline": beside} if beside else {})
            else:
                plots.sweep(runs, baseline=beside, ax=ax)

        notes = [alert(escape(remark), is_grave=False) for remark in remarks] + failures(runs)
        notes += [note for name, each in beside.items() for note in failures(each, name)]
        self.message.value, self._table.value = "".join(notes), runs._repr_html_()
        self._draw(plot)
