"""Opening a model, and what can be said of its tensors without running it."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .. import load, quantize
from ..dtypes import Scalar
from ..errors import BadFile, BadValue, ToolkitError
from ..files.disk import as_path
from ..files.mapping import Entry, TensorFile, matching
from ..options import as_count
from ..tuning.accuracy import compare
from . import checkpoint
from . import formats as known
from .evaluation import Evaluation, evaluate
from .layers import floats
from .llama import EMBEDDING, Llama
from .progress import progress
from .survey import Survey, survey

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.gguf)(?<!\.safetensors)(?<!\.json)", re.I)
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")  # GPT-2 stores these as [in, out]
_MASK = re.compile(r"(bias|mask)$")


def open(source: Any) -> Model:
    """A model from a Hugging Face name, a folder, or a safetensors or GGUF file."""
    path = as_path(source)
    if isinstance(source, str) and _HUB_NAME.fullmatch(source) and not path.exists():
        path, name = checkpoint.download(source), source.rpartition("/")[2]
    else:
        name = path.resolve().name if path.is_dir() else path.stem
    if not isinstance(file := load(path), TensorFile):
        raise BadFile(f"{path} holds one array; a model is a safetensors or GGUF file, or a folder")
    return Model(file, path.absolute(), name)


def _skipped(name: str, entry: Entry) -> str:
    """Why a tensor is no weight matrix, if it is none."""
    if entry.dtype is None:
        return "its type cannot be read"
    if isinstance(entry.dtype, Scalar) and entry.dtype.kind != "f":
        return f"it holds {entry.dtype}, not floats"
    if not math.prod(entry.shape):
        return "it is empty"
    if len(entry.shape) < 2:
        return f"it is a {'vector' if entry.shape else 'scalar'}, too small to matter"
    return "it is a mask or a bias, not a weight" if _MASK.search(name) else ""


class Model:
    """Any model has `tensors` and `weight_errors`. The rest needs the Llama architecture."""

    def __init__(self, file: TensorFile, path: Path, name: str) -> None:
        self.file, self.path, self.name = file, path, name
        self._folder = path if path.is_dir() else path.parent

    def __repr__(self) -> str:
        values = sum(math.prod(entry.shape) for entry in self.file.entries.values())
        return f"<model {self.name}: {len(self.file)} tensors, {values:,} values>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.file, self.path, self.name)

    @functools.cached_property
    def _llama(self) -> Llama:
        try:
            if self.file.kind == "gguf":
                return Llama(self.file, self)
            return Llama(checkpoint.as_gguf(self.file, self._folder, self.name), self)
        except ToolkitError:
            raise
        except KeyError as error:
            raise BadFile(f"the settings or tokenizer of {self.name} lack {error}") from None
        except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise BadFile(f"the settings or tokenizer of {self.name} are wrong: {error}") from error

    @property
    def tensors(self) -> pd.DataFrame:
        """Each tensor, the matrix that it stands for, and the block formats that fit its rows."""
        is_gguf, rows = self.file.kind == "gguf", {}
        config = {} if is_gguf else checkpoint.read_json(self._folder / "config.json")
        for name, entry in self.file.entries.items():
            size, skipped = math.prod(entry.shape), _skipped(name, entry)
            transposed = config.get("model_type") == "gpt2" and bool(_CONV1D.search(name))
            # A convolution's filter is one row; a stack of matrices is more rows.
            inner = entry.shape[1:] if len(entry.shape) > 3 else entry.shape[-1:]
            row = 0 if skipped else entry.shape[0] if transposed else math.prod(inner)
            stored = (str(entry.dtype), entry.dtype.row_size(size)) if entry.dtype else ("", 0)
            fitting = known.fitting((row,)) if row else []
            rows[name] = entry.shape, *stored, row, transposed, fitting, skipped
        columns = ["shape", "dtype", "bytes", "row_length", "transposed", "formats", "skipped"]
        return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("tensor")

    def weight_errors(
        self, formats: Any = None, *, effort: int = 1, rows: int | None = None
    ) -> pd.DataFrame:
        """The relative RMSE of each matrix in each format; NaN where the format does not fit.

        `rows` measures at most that many rows of each matrix, evenly spread.
        """
        wanted, errors = known.parsed(known.USUAL if formats is None else formats), {}
        most = math.inf if rows is None else as_count("rows", rows)
        matrices = self.tensors.query("skipped == ''")
        for name, matrix in progress(list(matrices.iterrows()), "Weight errors"):
            if not isinstance((weight := self.file[name]).dtype, Scalar):
                weight = weight.astype("float32")  # its scales would not follow a new shape
            weight = (weight.T if matrix.transposed else weight).reshape(-1, matrix.row_length)
            values = np.ascontiguousarray(floats(weight[:: max(math.ceil(len(weight) / most), 1)]))
            with known.naming(name):
                errors[name] = [
                    compare(quantize(values, each, effort=effort), values).relative_rmse
                    if known.fits(each, values.shape)
                    else np.nan
                    for each in wanted
                ]
        table = pd.DataFrame.from_dict(errors, "index", columns=list(map(str, wanted)))
        return table.rename_axis(index="tensor", columns="format")

    def tokens(self, text: Any) -> np.ndarray:
        """The token ids of a string, or of the text in a file given as a Path."""
        return self._llama.tokens(text)

    def logits(self, text: Any) -> np.ndarray:
        """`[tokens, vocabulary]`, for a text or a list of token ids."""
        llama = self._llama
        return llama.project([llama.head], llama.final_states(llama.sequence(text)), None)[0]

    def inputs(self, text: Any, tensors: str = "*") -> dict[str, np.ndarray]:
        """`[tokens, columns]` that go into each matrix whose GGUF name matches `tensors`."""
        llama, found = self._llama, {}
        multiplied = [name for name in llama.matrices if name != EMBEDDING or name == llama.head]
        wanted = matching(tensors, multiplied)

        def gather(names: Sequence[str], x: np.ndarray, residual: Any) -> Sequence[np.ndarray]:
            found.update({name: x for name in names if name in wanted})
            return llama.project(names, x, residual)

        states = llama.final_states(llama.sequence(text), gather)
        return found | ({llama.head: states} if llama.head in wanted else {})

    def evaluate(
        self, text: Any, *, original: Model | None = None, context: int = 512
    ) -> Evaluation:
        """Perplexity, and the distance from another model, as llama-perplexity measures them."""
        if not isinstance(original, Model | None):
            raise BadValue(f"original is a model from tk.models.open; got {original!r:.80}")
        return evaluate(self._llama, (original or self)._llama, text, context)

    def survey(
        self,
        text: Any = None,
        *,
        formats: Any = None,
        tokens: int = 16384,
        context: int = 512,
        timed: bool = True,
    ) -> Survey:
        """Measure each matrix in each format: bytes, damage to the output, and time.

        `text` is a string or a Path, and defaults to varied text that ships with the toolkit. At
        most `tokens` of it are used, here and when a plan is saved, in runs of `context`.
        """
        return survey(self._llama, text, formats, tokens, context, timed)
