"""The layout of a reshaped operand."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..kernel import Index
from ..sizes import ceil_div, round_up


class Blocking(NamedTuple):
    """Arm Compute Library's reshaped layout: lines of `rows` x `depth` blocks, `together` high."""

    rows: int
    depth: int
    together: int
    interleave: bool
    along_k: bool  # whether K runs fastest inside a block

    def shape(self, rows: int, depth: int) -> tuple[int, int]:
        height = self.rows * self.together
        return ceil_div(rows, height), round_up(depth, self.depth) * height

    def position(self, row: Any, column: Any, line_length: Index) -> Any:
        block, i, j = row // self.rows, row % self.rows, column % self.depth
        slow, fast, run = (i, j, self.depth) if self.along_k else (j, i, self.rows)
        line, among, size = block // self.together, block % self.together, self.rows * self.depth
        if self.interleave:
            within = (slow * self.together + among) * run + fast
        else:
            within = among * size + slow * run + fast
        return line * line_length + column // self.depth * (size * self.together) + within
