"""How tensors, dtypes, devices and files show in a notebook. All text is escaped."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np

from .. import backends
from ..backends.cpu import runtime
from ..dtypes import Affine, Block, DType, Scalar
from ..files.mapping import TensorFile
from ..sizes import round_up
from ..tensor import Tensor
from ..tuning.display import untypeset

_ROWS, _COLUMNS, _MOST_ENTRIES = 4, 8, 30
_LEFT = ' style="text-align: left"'


def _table(rows: Iterable[Sequence[Any]], header: Sequence[str] = (), style: str = _LEFT) -> str:
    def line(cells: Sequence[Any], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}{style}>{escape(str(x))}</{tag}>' for x in cells)}</tr>"

    head = f"<thead>{line(header, 'th')}</thead>" if header else ""
    return f"<table>{head}<tbody>{''.join(line(row, 'td') for row in rows)}</tbody></table>"


def _corner(tensor: Tensor) -> np.ndarray:
    """The first few values. Only the blocks that hold them are decoded, and by no new kernel."""
    sizes = [1] * (tensor.ndim - 2) + [_ROWS, _COLUMNS][2 - min(tensor.ndim, 2) :]
    block = tensor.dtype.block_size if isinstance(tensor.dtype, Block) else 1
    units = [max(axis.group, block if axis.stride == 1 else 1) for axis in tensor.layout.axes]
    whole = tuple(slice(round_up(size, unit)) for size, unit in zip(sizes, units, strict=True))
    values = tensor[whole].to("reference").numpy()[tuple(map(slice, sizes))]
    return values.reshape(-1, values.shape[-1] if sizes else 1)


def _tensor(tensor: Tensor) -> tuple[str, str]:
    shape = " × ".join(map(str, tensor.shape)) or "scalar"
    title = f"Tensor {shape}, {tensor.dtype}, {tensor.nbytes:,} bytes on {tensor.device}"
    if not tensor.size:
        return title, ""
    corner, sizes = _corner(tensor), (1, 1, *tensor.shape)
    exact = corner.dtype.kind in "iub"
    rows = [[x if exact else f"{float(x):.4g}" for x in row] for row in corner.tolist()]
    rows = [row + ["…"] * (sizes[-1] > _COLUMNS) for row in rows]
    rows += [["⋮"] * len(rows[0])] * (tensor.size > len(rows) * sizes[-1])
    return title, _table(rows, style="")


def _dtype(dtype: DType) -> tuple[str, str]:
    facts = {"bits per value": f"{dtype.bits:g}"}
    if isinstance(dtype, Scalar):
        ends = (f"{x:,}" if isinstance(x, int) else f"{x:.6g}" for x in (dtype.min, dtype.max))
        facts["range"] = " to ".join(ends)
    elif isinstance(dtype, Affine):
        facts["value"] = "scale × (code − zero point)"
        facts["codes"] = f"{dtype.storage.min:,} to {dtype.storage.max:,}"
    elif isinstance(dtype, Block):
        terms = [("scale", "group_scale", "code"), ("offset", "group_offset")]
        used = [[name.replace("_", " ") for name in each if getattr(dtype, name)] for each in terms]
        facts["block"] = f"{dtype.block_size} values in {dtype.block_bytes} bytes"
        facts["block"] += f", in groups of {dtype.group}" * (dtype.group < dtype.block_size)
        facts["value"] = " + ".join(" × ".join(each) for each in used if each)
    return str(dtype), _table(facts.items())


def _device(name: str) -> str:
    from ..tuning.machine import hardware

    if name == "reference":
        return "plain numpy, in wide types: slow, for checking the others"
    return hardware(name) + f", {runtime.threads()} threads" * (name == "cpu")


def _file(file: TensorFile) -> tuple[str, str]:
    shown = itertools.islice(file.entries.items(), _MOST_ENTRIES)
    rows = [(name, str(each.dtype or "unreadable"), str(each.shape)) for name, each in shown]
    rows += [(f"and {len(file) - len(rows):,} more", "", "")] * (len(file) > len(rows))
    return f"{file.kind} file of {len(file):,} tensors", _table(rows, ("name", "dtype", "shape"))


def html(value: Any) -> str:
    if isinstance(value, backends.Devices):
        title, body = "", _table(((n, _device(n)) for n in value), ("device", "what it is"))
    elif isinstance(value, TensorFile):
        title, body = _file(value)
    else:
        title, body = _tensor(value) if isinstance(value, Tensor) else _dtype(value)
    return untypeset(f"<b>{escape(title)}</b>{body}")
