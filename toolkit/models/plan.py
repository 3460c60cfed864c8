"""A format for each matrix, and the GGUF file that it stands for."""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from .. import load, save
from ..dtypes import DType, dtype
from ..dtypes.scalar import FLOAT32
from ..errors import BadValue
from ..files import gguf
from ..files.disk import as_path
from ..files.mapping import Entry, TensorFile
from ..sizes import round_up
from ..tensor import Tensor
from ..tuning.display import Shown, duration
from .encoder import Calibration, encoded
from .evaluation import Evaluation, evaluate
from .formats import FILE_TYPES
from .llama import Llama
from .timing import PROMPT_TOKENS

COSTS = "bytes", "token_seconds", "prompt_seconds"


def stored_bytes(llama: Llama, name: str, format: DType) -> int:
    size = format.row_size(math.prod(llama.file.entries[name].shape))
    return round_up(size, gguf.alignment(llama.file.metadata))


def _vector(llama: Llama, name: str) -> Tensor:
    return llama.file[name].astype(FLOAT32)


def _file(
    llama: Llama, formats: Mapping[str, DType], next_matrix: Callable[[], Tensor], mostly: str
) -> TensorFile:
    """The vectors, and then the matrices, which are read once each and in order."""
    source = llama.file.entries
    entries = {
        name: Entry(FLOAT32, entry.shape, functools.partial(_vector, llama, name))
        for name, entry in source.items()
        if name not in formats
    }
    entries |= {name: Entry(formats[name], source[name].shape, next_matrix) for name in formats}
    metadata = {k: v for k, v in llama.file.metadata.items() if not k.startswith("quantize.")}
    metadata |= {"general.file_type": FILE_TYPES[mostly], "general.quantization_version": 2}
    return TensorFile("gguf", entries, metadata)


def other_bytes(llama: Llama) -> int:
    """The size of a saved file without its matrices."""
    formats = dict.fromkeys(llama.matrices, FLOAT32)
    file = _file(llama, formats, iter(()).__next__, "float32")
    _, size = gguf.header(file.entries, file.metadata)
    return size - sum(stored_bytes(llama, name, FLOAT32) for name in formats)


class Plan(Shown):
    """`table` has the survey's row for each matrix; the other attributes are its totals."""

    def __init__(
        self, llama: Llama, calibration: Calibration, table: pd.DataFrame, other_bytes: int
    ) -> None:
        self._llama, self._calibration, self._table = llama, calibration, table
        self._other_bytes = other_bytes
        self._saved: TensorFile | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_saved": None}  # that file may have lost its name

    @property
    def table(self) -> pd.DataFrame:
        return self._table.copy()  # a plan never changes, so its saved weights stay its own

    @property
    def formats(self) -> dict[str, str]:
        return self._table["format"].to_dict()

    @property
    def bytes(self) -> int:
        """The exact size of the file."""
        return int(self._table["bytes"].sum()) + self._other_bytes

    @property
    def damage(self) -> float:
        return float(self._table["damage"].sum())

    @property
    def token_seconds(self) -> float:
        return float(self._table["token_seconds"].sum(skipna=False))

    @property
    def prompt_seconds(self) -> float:
        return float(self._table["prompt_seconds"].sum(skipna=False))

    def _facts(self) -> dict[str, str]:
        counts = self._table["format"].value_counts()
        facts = {
            "file size": f"{self.bytes:,} bytes",
            "formats": ", ".join(f"{count} {format}" for format, count in counts.items()),
            "estimated KL divergence": f"{self.damage:.3g}",
        }
        times = {"a token": self.token_seconds, f"{PROMPT_TOKENS} tokens": self.prompt_seconds}
        return facts | {f"products for {k}": duration(v) for k, v in times.items() if v == v}

    def save(self, path: Any) -> None:
        """Quantize the model and write it as a GGUF, one block at a time."""
        if (path := as_path(path)).suffix.lower() != ".gguf":
            raise BadValue(f"the name {path} must end in .gguf")
        if path.resolve() in map(Path.resolve, gguf.parts(self._llama.model.path)):
            raise BadValue(
                f"{path} is the original model, which would be lost; choose another name"
            )
        if self._saved:
            return save(path, self._saved)
        formats = {name: dtype(format) for name, format in self.formats.items()}
        mostly = self._table["format"].value_counts().idxmax()
        matrices = encoded(self._llama, self._calibration, formats)
        save(path, _file(self._llama, formats, matrices.__next__, mostly))
        self._saved = load(path)  # the open file outlives its name

    def evaluate(self, text: Any, *, context: int = 512) -> Evaluation:
        """The quantized model beside the original. Use text that the survey did not see."""
        self._llama.chunks(text, context)  # refuses bad arguments before the long wait
        if not self._saved:
            with tempfile.TemporaryDirectory() as folder:
                self.save(Path(folder, "plan.gguf"))
        assert self._saved
        return evaluate(Llama(self._saved), self._llama, text, context)
