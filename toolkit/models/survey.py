"""Each matrix in each format, and the choices that follow from that table."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..dtypes import DType
from ..errors import BadType, BadValue
from ..files.mapping import matching
from ..options import as_count, check_choice
from ..tuning.display import Shown, duration
from . import formats as known
from . import solver, timing
from .encoder import Calibration
from .llama import EMBEDDING, FEWEST_TOKENS, Llama, as_text
from .plan import COSTS, Plan, other_bytes, stored_bytes
from .progress import progress
from .sensitivity import Study

DEFAULT_TEXT = Path(__file__).with_name("calibration.txt")
_GRADIENT_TOKENS = 6144  # estimates settle long before the quantizer stops gaining from more text
_EXCERPTS = 64


def _spread(rows: np.ndarray, tokens: int) -> np.ndarray:
    """At most that many tokens, from all over the text."""
    wanted = min(max(tokens // rows.shape[1], 1), len(rows))
    return rows[np.arange(wanted) * len(rows) // wanted]


def _excerpts(text: str, tokens: int) -> str:
    """Ample text for that many tokens. Tokenizing takes about 100 bytes for each character."""
    most, step = max(32 * tokens, 1 << 20), len(text) // _EXCERPTS
    if len(text) <= most:
        return text
    return "\n\n".join(text[i * step : i * step + most // _EXCERPTS] for i in range(_EXCERPTS))


def _options(llama: Llama, formats: Any) -> dict[str, list[DType]]:
    wanted, options = known.runnable(known.USUAL if formats is None else formats), {}
    for name in llama.matrices:
        own, shape, _ = llama.file.entries[name]
        kept = [own] if formats is None and own and own.name in known.FILE_TYPES else []
        options[name] = [each for each in dict.fromkeys(wanted + kept) if known.fits(each, shape)]
        if name == EMBEDDING == llama.head:  # llama.cpp aborts on a tied head in this one format
            options[name] = [each for each in options[name] if each.name != "nvfp4"]
        if not options[name]:
            usable = [*(each for each in known.fitting(shape) if each in known.USUAL), "float16"]
            raise BadValue(
                f"{name} has rows of {shape[-1]}, which none of the formats suits; add one of "
                f"{', '.join(usable)}"
            )
    return options


def survey(llama: Llama, text: Any, formats: Any, tokens: int, context: int, timed: bool) -> Survey:
    options = _options(llama, formats)
    context = min(
        as_count("context", context, FEWEST_TOKENS), as_count("tokens", tokens, FEWEST_TOKENS)
    )
    text = _excerpts(as_text(DEFAULT_TEXT if text is None else text), tokens)
    rows = _spread(llama.chunks(text, context), tokens)
    study = Study(llama, _spread(rows, _GRADIENT_TOKENS), options)
    calibration, records = study.run(rows), []
    shapes = {name: llama.file.entries[name].shape for name in options}
    seconds, size = functools.cache(timing.seconds), sum(map(math.prod, shapes.values()))
    for name, shape in progress(shapes.items(), "Survey: timing"):
        for format in options[name]:
            if not timed:
                times = math.nan, math.nan
            elif name == EMBEDDING != llama.head:
                times = 0.0, 0.0  # a look-up
            else:
                times = seconds(shape, format, size, name == llama.head)
            nbytes, found = stored_bytes(llama, name, format), study.found[name][format]
            records.append((name, format.name, format.bits, *found, nbytes, *times))
    columns = ["tensor", "format", "bits", "damage", "weight_error", *COSTS]
    return Survey(llama, calibration, pd.DataFrame(records, columns=columns))


def _amount(cost: str, value: float) -> str:
    return f"{value:,.0f} bytes" if cost == "bytes" else duration(value)


class Survey(Shown):
    """`table` has a row for each matrix and format. Plans are made from what it holds."""

    def __init__(self, llama: Llama, calibration: Calibration, table: pd.DataFrame) -> None:
        self._llama, self._calibration, self.table = llama, calibration, table
        self.other_bytes = other_bytes(llama)  # the header, the tokenizer and the norms

    def _facts(self) -> dict[str, str]:
        sizes = self.table.groupby("tensor")["bytes"]
        low, high = (each.sum() + self.other_bytes for each in (sizes.min(), sizes.max()))
        return {
            "matrices": str(len(sizes)),
            "formats": ", ".join(self.table.sort_values("bits", kind="stable")["format"].unique()),
            "file size": f"{low:,} to {high:,} bytes",
            "calibration": f"{self._calibration.tokens.size:,} tokens",
        }

    def _frame(self) -> pd.DataFrame:
        return self.table

    def _allowed(self, rules: Any, costs: Any) -> tuple[pd.DataFrame, np.ndarray]:
        """The rows that the rules leave, and the number of each one's tensor."""
        if not isinstance(rules, Mapping | None):
            raise BadType(f"rules map patterns to formats: {{'*attn_v*': 'q8_0'}}; got {rules!r}")
        if self.table[list(costs)].isna().any(axis=None):
            raise BadValue("this survey has no times; make it again with timed=True")
        names, surveyed = self._llama.matrices, self.table.groupby("tensor")["format"].agg(list)
        allowed = {name: surveyed.get(name, []) for name in names}
        for pattern, formats in (rules or {}).items():
            wanted = [format.name for format in known.parsed(formats)]
            allowed |= dict.fromkeys(matching(pattern, names), wanted)
        for name, wanted in allowed.items():
            if not set(wanted) & set(has := surveyed.get(name, [])):
                raise BadValue(
                    f"{name} cannot be {' or '.join(wanted) or 'planned'}: with its rows of "
                    f"{self._llama.file.entries[name].shape[-1]}, the survey has {', '.join(has)}"
                )
        pairs = zip(self.table["tensor"], self.table["format"], strict=True)
        table = self.table[[format in allowed[name] for name, format in pairs]]
        groups = pd.Index(names).get_indexer(table["tensor"])
        return table.iloc[np.argsort(groups, kind="stable")], np.sort(groups)

    def plan(
        self,
        *,
        max_bytes: float | None = None,
        max_token_seconds: float | None = None,
        max_prompt_seconds: float | None = None,
        rules: Mapping[str, Any] | None = None,
    ) -> Plan:
        """The formats with the least total damage within every budget given.

        `max_bytes` is the size of the whole file. `rules` maps names or shell patterns to a format
        or a list of formats; the last rule that matches a tensor holds.
        """
        given = zip(COSTS, (max_bytes, max_token_seconds, max_prompt_seconds), strict=True)
        budgets = {cost: limit for cost, limit in given if limit is not None}
        table, groups = self._allowed(rules, budgets)
        costs, limits = table[list(budgets)].to_numpy(float).T, list[float]()
        for (cost, limit), values in zip(budgets.items(), costs, strict=True):
            if not isinstance(limit, Real) or math.isnan(limit):
                raise BadValue(f"max_{cost} is a number, such as 90e6 or 0.01; got {limit!r}")
            fixed = self.other_bytes * (cost == "bytes")
            least = values[solver.cheapest(groups, values)].sum() + fixed
            # Sums of seconds differ in their last bits with the order of adding.
            limits.append(min(float(limit) * (1 + 1e-13), values.sum() + fixed) - fixed)
            if limits[-1] + fixed < least:
                raise BadValue(
                    f"max_{cost}={limit:,} cannot be met: the smallest possible with these formats "
                    f"and rules is {_amount(cost, least)}"
                )
        rows = solver.best(groups, table["damage"].to_numpy(), costs, np.array(limits))
        if rows is None:
            *others, last = budgets
            rows = solver.best(groups, costs[-1], costs[:-1], np.array(limits[:-1]))
            if rows is None:
                return self.plan(rules=rules, **{f"max_{cost}": budgets[cost] for cost in others})
            raise BadValue(
                f"the budgets cannot be met together: within max_{' and max_'.join(others)}, the "
                f"smallest possible max_{last} is {_amount(last, costs[-1][rows].sum())}"
            )
        chosen = table.iloc[rows].set_index("tensor")
        return Plan(self._llama, self._calibration, chosen, self.other_bytes)

    def front(self, cost: str = "bytes", *, rules: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """The totals of every plan that no other beats in both damage and `cost`, cheapest first.

        `plan` with a row's cost as its budget gives that row's plan, or one as good.
        """
        check_choice("cost", cost, COSTS)
        table, groups = self._allowed(rules, [cost])
        rows = solver.front(groups, table["damage"].to_numpy(), table[cost].to_numpy())
        totals = {each: table[each].to_numpy()[rows].sum(1) for each in ("damage", *COSTS)}
        return pd.DataFrame(totals | {"bytes": totals["bytes"] + self.other_bytes})
