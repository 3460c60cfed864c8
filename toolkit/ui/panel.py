"""What interactive views share: a picture, a status line, and work in the background."""

from __future__ import annotations

import io
import traceback
from collections.abc import Callable
from html import escape
from typing import Any, Self

import ipywidgets as widgets
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..errors import ToolkitError
from ..tuning.display import NO_MATH
from ..tuning.host import host_lock
from .background import Job, Latest
from .notes import alert
from .plots.style import SIZE

TABLES = "jp-RenderedHTMLCommon"  # the class that gives tables JupyterLab's own look
_DPI = 130


def html(*classes: str) -> Any:
    return widgets.HTML(_dom_classes=[*NO_MATH, *classes])


def dispose(widget: Any) -> None:
    """The library keeps every widget, and all that its callbacks hold, until it is closed."""
    for child in getattr(widget, "children", ()):
        dispose(child)
    for part in (widget, widget.layout, getattr(widget, "style", widget)):
        part.close()


class Panel:
    """Subclasses call `_arrange` with their widgets, and `_start` when a control moves."""

    widget: Any

    def __init__(self) -> None:
        self.status, self.message = html(), html()
        shape = {"width": f"{SIZE[0] * 100:.0f}px", "max_width": "100%", "display": "none"}
        self.picture = widgets.Image(format="png", layout=shape)
        self.figure: Figure | None = None
        self.error: BaseException | None = None
        self._latest = Latest(self._ended)

    def _arrange(self, *rows: Any) -> None:
        """Work stops when its last view goes, as when the cell is run again."""
        self.widget = widgets.VBox(rows, _view_count=0)
        self.widget.observe(lambda change: None if change.new else self.stop(), "_view_count")

    def stop(self) -> None:
        """End a sweep within one config. Its rows stay."""
        self._latest.cancel()

    def close(self) -> None:
        """Stop, remove the controls, and let go of the operands."""
        self.stop()
        dispose(self.widget)

    def _start(self, work: Callable[[Job], None]) -> None:
        self._latest.submit(work)

    def _draw(self, plot: Callable[[Axes], Any]) -> None:
        """Pyplot belongs to the notebook's thread, so the figure is made without it."""
        figure, png = Figure(SIZE, _DPI, layout="constrained"), io.BytesIO()
        with host_lock(alone=False):  # never beside a timing
            plot(figure.add_subplot())
            figure.savefig(png, format="png", dpi=_DPI)
        self.figure, self.picture.value = figure, png.getvalue()
        self.picture.layout.display = None

    def _clear(self) -> None:
        self.figure, self.error, self.message.value = None, None, ""

    def _ended(self, error: BaseException | None) -> None:
        self.error = error
        if self.figure is None:  # what shows belongs to other settings
            self.picture.layout.display = "none"
        if error is not None:
            words = f"<b>{escape(type(error).__name__)}:</b> {escape(str(error))}"
            if not isinstance(error, ToolkitError):
                trace = escape("".join(traceback.format_exception(error)))
                words += f"<details><summary>Traceback</summary><pre>{trace}</pre></details>"
            self.status.value, self.message.value = "Failed.", alert(words)

    def wait(self, timeout: float | None = None) -> Self:
        """Return when the work is done, and raise the error that the widget shows, if any."""
        if not self._latest.wait(timeout):
            raise TimeoutError(f"the widget is still working after {timeout} s")
        if self.error is not None:
            raise self.error
        return self

    def __repr__(self) -> str:
        return "Run this cell in JupyterLab to get its controls."

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return self.widget._repr_mimebundle_(**options) | {"text/plain": repr(self)}
