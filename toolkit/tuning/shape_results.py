"""What is best for each of a list of shapes and for all, also in Arm Compute Library's layout."""

from __future__ import annotations

import collections
import json
import math
import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..dtypes import DType
from ..errors import BadValue, FileError
from ..files.disk import as_path, replacing
from ..files.shapes import ACL_FIELDS, ACL_FLAGS
from .display import Shown, settings
from .runs import groups
from .space import Point
from .trials import Row
from .tuning import Tuning

_ACL_NAMES = {"native": "Native", "reshaped_rhs_only": "ReshapedOnlyRHS", "reshaped": "Reshaped"}
_ACL_TYPES = {"float32": "f32", "float16": "f16", "affine_uint8": "qasymm8"}


class Gemm(NamedTuple):
    M: int
    N: int
    K: int
    B: int
    format: DType


def _strategy(config: Point) -> str:
    return next((value for value in config.values() if isinstance(value, str)), "")


class Shapes(Shown):
    """What `tune_shapes` found. `tunings` has each shape's own search."""

    def __init__(self, listed: list[Point] | None, within: float) -> None:
        self.tunings: dict[Gemm, Tuning] = {}
        self.skipped: dict[Gemm, str] = {}
        self.within, self._listed = within, listed or []
        self.stopped = False

    def _choice(self, row: Row) -> Point:
        """What a row stands for on other shapes: a listed config leaves the rest to defaults."""
        return row["point"] if row["point"] in self._listed else row["config"]

    def _is_candidate(self, row: Row) -> bool:
        return not self._listed or row["point"] in self._listed

    def _timed(self, gemm: Gemm) -> list[Row]:
        rows = self.tunings[gemm].rows
        if len(groups(rows)) > 1:
            raise BadValue("these rows ran on different hardware; see .tunings[shape].winners")
        timed = [row for row in rows if row["status"] in ("ok", "slow")]
        return sorted(timed, key=lambda row: row["seconds"])

    def _frame_of(self, pick: Any) -> Any:
        import pandas as pd

        records = [
            gemm._asdict() | {"format": gemm.format.name, "strategy": _strategy(row["config"])}
            | {name: row[name] for name in ("config", "seconds", "gflops")}
            | {"speedup": tuning.rows[0].get("seconds", math.nan) / row["seconds"]}
            for gemm, tuning in self.tunings.items()
            if (timed := self._timed(gemm))
            for row in pick(tuning, timed)
        ]  # fmt: skip
        columns = [*Gemm._fields, "strategy", "config", "seconds", "gflops", "speedup"]
        return pd.DataFrame(records, columns=columns)

    @property
    def table(self) -> Any:
        """Every config that was right, the fastest first. `speedup` is over the default."""
        return self._frame_of(lambda _, timed: timed)

    @property
    def best(self) -> Any:
        """For each shape, what plain calls use."""
        return self._frame_of(lambda tuning, _: [tuning._best()])

    @property
    def near(self) -> Any:
        """For each shape, the configs `within` a share of the fastest."""
        most = 1 + self.within
        return self._frame_of(
            lambda _, timed: [row for row in timed if row["seconds"] <= most * timed[0]["seconds"]]
        )

    @property
    def strategies(self) -> Any:
        """For each shape, the fastest config of each strategy."""
        return self.table.drop_duplicates([*Gemm._fields, "strategy"], ignore_index=True)

    @property
    def ranking(self) -> Any:
        """Single configs: the shapes where each is right, and its slowdown against their best."""
        import pandas as pd

        slowdowns: dict[str, dict[Gemm, float]] = collections.defaultdict(dict)
        for gemm in self.tunings:
            timed = self._timed(gemm)
            for row in filter(self._is_candidate, timed):
                name = json.dumps(self._choice(row), sort_keys=True)
                slowdowns[name].setdefault(gemm, row["seconds"] / timed[0]["seconds"])
        records = [
            (json.loads(name), len(x), statistics.geometric_mean(x.values()), max(x.values()))
            for name, x in slowdowns.items()
        ]
        records.sort(key=lambda record: (-record[1], record[2]))
        return pd.DataFrame(records, columns=["config", "shapes", "slowdown", "worst"])

    @property
    def overall(self) -> dict[str, Any]:
        """The best single config: right on the most shapes, and least slow in the mean."""
        if not len(ranking := self.ranking):
            raise BadValue("no config was right on any shape")
        return ranking.config[0]

    def save_acl(self, folder: Any, *, tolerance_ms: float = 0.01) -> None:
        """Write the four JSON files of Arm Compute Library's GemmTuner.py."""
        selection: dict[str, str] = {}
        kept: dict[str, dict[str, list[Row]]] = {name: {} for name in _ACL_NAMES}
        for gemm in self.tunings:
            key = ",".join(
                map(str, (*gemm[:4], _ACL_TYPES.get(gemm.format.name, gemm.format.name)))
            )
            for row in self._timed(gemm):
                strategy = row["config"].get("strategy")
                if strategy in kept and self._is_candidate(row):
                    selection.setdefault(key, _ACL_NAMES[strategy])
                    rows = kept[strategy].setdefault(key, [])
                    if not rows or 1e3 * (row["seconds"] - rows[0]["seconds"]) < tolerance_ms:
                        rows.append(row)
        if not selection:
            raise BadValue("no config of Arm Compute Library's strategies ran; use device='opencl'")
        files: dict[str, Any] = {"type_selection": selection}
        for strategy, shapes in kept.items():
            entries = {key: _acl_entries(rows, bool(self._listed)) for key, rows in shapes.items()}
            files[f"config_{_ACL_NAMES[strategy].lower()}"] = entries
        try:
            as_path(folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(f"cannot make the folder {folder}: {error.strerror}") from error
        for name, content in files.items():
            with replacing(as_path(folder) / f"gemm_{name}.json") as file:
                file.write(json.dumps(content, indent=2).encode())

    def _facts(self) -> dict[str, str]:
        facts = {"shapes": f"{len(self.tunings)} tuned" + "; stopped early" * self.stopped}
        facts |= {f"skipped {gemm[:4]}": reason for gemm, reason in self.skipped.items()}
        for top in self.ranking.head(1).itertuples():
            cost = f"{top.slowdown:.2f} times the best in the mean, on {top.shapes} shapes"
            facts["overall"] = f"{settings(top.config)}: {cost}"
        return facts

    def _frame(self) -> Any:
        return self.best.drop(columns="config")


def _acl_entries(rows: Iterable[Row], listed: bool) -> list[dict[str, str]]:
    entries: dict[str, dict[str, str]] = {}
    for row in rows:
        config, total = row["config"] | row["point"], 1e3 * row["seconds"]
        fields = [n for n in ACL_FIELDS[config["strategy"]] if n in row["point"] or not listed]
        text = ",".join(str(bool(config[n]) if n in ACL_FLAGS else config[n]) for n in fields)
        reshape = total * row["pack_share"]
        entries.setdefault(text, {
            "GEMMConfig": text,
            "OpenCL_Timer_ms_reshape": f"{reshape:.6g}",
            "OpenCL_Timer_ms_kernel": f"{total - reshape:.6g}",
        })  # fmt: skip
    return list(entries.values())
