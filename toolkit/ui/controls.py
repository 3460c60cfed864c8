"""A control for each parameter of a space. Its `chosen` values are the ones to sweep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from ..tuning.display import NO_MATH
from ..tuning.operands import is_data
from .plots.results import is_numeric
from .plots.style import name_of


class _Auto:
    def __str__(self) -> str:
        return "auto"


AUTO = _Auto()  # leaves a config parameter to the backend
_LOOKS = {
    True: {"button_style": "primary", "icon": "check"},
    False: {"button_style": "", "icon": ""},
}


def among(value: Any, values: Sequence[Any]) -> bool:
    """As `in`, which cannot compare arrays."""
    plain = [] if is_data(value) else [each for each in values if not is_data(each)]
    return any(each is value for each in values) or value in plain


def caption(name: str) -> Any:
    layout = {"width": "125px", "flex": "none"}
    return widgets.Label(name, layout=layout, _dom_classes=list(NO_MATH))


def typed_path(box: Any) -> str:
    return box.value.strip().strip("\"'")  # file managers copy paths in quotes


class Control:
    values: list[Any]
    widget: Any

    @property
    def chosen(self) -> list[Any]:
        raise NotImplementedError


class Buttons(Control):
    """Any number of values, each a button that stays pressed."""

    def __init__(
        self, name: str, values: Sequence[Any], chosen: Sequence[Any], changed: Callable[[], None]
    ) -> None:
        self.values, self._changed = list(values), changed
        self.buttons: dict[str, Any] = {}
        layout = widgets.Layout(width="auto")
        for value in self.values:
            label = name_of(value)
            while label in self.buttons:
                label += "′"
            on = among(value, chosen)
            self.buttons[label] = button = widgets.ToggleButton(
                on, description=label, layout=layout, **_LOOKS[on]
            )
            button.observe(self._pressed, "value")
        row = widgets.Box(list(self.buttons.values()), layout={"flex_flow": "row wrap"})
        self.widget = widgets.HBox([caption(name), row])

    def _pressed(self, change: Any) -> None:
        for trait, value in _LOOKS[change.new].items():
            setattr(change.owner, trait, value)
        self._changed()

    @property
    def chosen(self) -> list[Any]:
        pairs = zip(self.values, self.buttons.values(), strict=True)
        return [value for value, button in pairs if button.value]


class Slider(Control):
    """One value, or all of them."""

    def __init__(
        self, name: str, values: Sequence[Any], chosen: Sequence[Any], changed: Callable[[], None]
    ) -> None:
        self.values, self._changed = list(values), changed
        self.all = widgets.Checkbox(len(chosen) > 1, description="sweep all", indent=False)
        self.all.layout.width = "auto"
        self.slider = widgets.SelectionSlider(
            options=[(name_of(value), value) for value in self.values],
            index=0 if self.all.value else self.values.index(chosen[0]),
            disabled=self.all.value,
            readout=not self.all.value,
        )
        for each in (self.slider, self.all):
            each.observe(self._moved, "value")
        self.widget = widgets.HBox([caption(name), self.slider, self.all])

    def _moved(self, _: Any) -> None:
        self.slider.disabled, self.slider.readout = self.all.value, not self.all.value
        self._changed()

    @property
    def chosen(self) -> list[Any]:
        return [v for v in self.values if v is not AUTO] if self.all.value else [self.slider.value]


def control(
    name: str, values: Sequence[Any], chosen: Sequence[Any], changed: Callable[[], None],
    optional: bool = False,
) -> Control:  # fmt: skip
    """An `optional` parameter may be left to the backend: nothing chosen stands for that."""
    slides = is_numeric(values) and len(values) > 2 and len(chosen) in (0, 1, len(values))
    if not slides:
        buttons = Buttons(name, values, chosen, changed)
        buttons.widget.children += (widgets.Label("(auto if none)"),) * optional
        return buttons
    return Slider(name, [AUTO] * optional + list(values), chosen or [AUTO], changed)
