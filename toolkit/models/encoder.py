"""Quantizing a model block by block, so that each matrix makes up for the error before it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import Hessian, quantize
from ..dtypes import DType
from ..tensor import Tensor
from . import formats as known
from .extra import progress
from .layers import product
from .llama import EMBEDDING, Llama, batches

# A full least-squares refit learns the chance patterns of the text, and does worse than none.
_STEP, _RIDGE = 0.5, 4


class Calibration(NamedTuple):
    """What a survey leaves for the encoder."""

    tokens: np.ndarray
    first_token: dict[str, float]  # its weight beside the others, at each input
    embedding: Hessian


def gram(x: np.ndarray, y: np.ndarray | None = None, first: float = 1) -> np.ndarray:
    """The sum of `outer(x, y)` over `[runs, tokens]`; without `y`, of `outer(x, x)`.

    A run's first token counts `first` times: attention rests on it, so it can matter most.
    """
    total = np.zeros((x.shape[-1], (x if y is None else y).shape[-1]), np.float32)
    for batch in batches(x[..., 0], 4096):
        left = x[batch].copy()
        left[:, 0] *= first**0.5 if y is None else first
        left = left.reshape(-1, len(total))
        # numpy knows that the first product is symmetric, which halves the work.
        total += left.T @ (left if y is None else y[batch].reshape(len(left), -1))
    return total


def _refit(square: np.ndarray, damping: float, pull: np.ndarray) -> np.ndarray:
    """The change to weights whose output misses by `d`, given `gram(x)` and `gram(d, x)`."""
    ridge = _RIDGE * damping * (square.diagonal() + 0.15 * (square.diagonal().mean() or 1))
    return (_STEP * np.linalg.solve(square + np.diag(ridge), pull.T).T).astype(np.float32)


class Encoder:
    """Runs the original and the quantized model side by side, as `x[0]` and `x[1]`."""

    def __init__(self, llama: Llama, calibration: Calibration, formats: Mapping[str, DType]):
        self.llama, self.calibration, self.formats = llama, calibration, formats
        self.done: dict[str, Tensor] = {}

    def _quantized(self, name: str, values: np.ndarray, hessian: Hessian) -> Tensor:
        if self.formats[name] == self.llama.file.entries[name].dtype:
            return self.llama.file[name]
        with known.naming(name):
            return quantize(values, self.formats[name], calibration=hessian)

    def _encode(self, names: Sequence[str], x: np.ndarray, wanted: np.ndarray | None) -> None:
        """`wanted` is the output to aim for, if it is not the original's own."""
        first = self.calibration.first_token.get(names[0], 1)
        square = gram(x[1], first=first)
        hessian = Hessian(square, samples=self.calibration.tokens.size)
        if wanted is None:  # the original's input is estimated once, for all the matrices
            mixing = _refit(square, hessian.damping, gram(x[0], x[1], first) - square)
        for name in names:
            values = self.llama.values(name)
            if wanted is None:
                refitted = product(values, mixing, bias=values)
            else:
                pull = gram(wanted, x[1], first) - product(values, square)
                refitted = values + _refit(square, hessian.damping, pull)
            self.done[name] = self._quantized(name, refitted, hessian)

    def _project(
        self, names: Sequence[str], x: np.ndarray, residual: np.ndarray | None
    ) -> list[np.ndarray]:
        sizes = (self.llama.file.entries[name].shape[0] for name in names)
        results = [np.empty((*x.shape[:-1], size), np.float32) for size in sizes]

        def run(side: int, weights: Iterator[Tensor], precision: str) -> None:
            bias = None if residual is None else residual[side]
            for weight, result in zip(weights, results, strict=True):
                product(x[side], weight.T, precision, bias=bias, out=result[side])

        run(0, map(self.llama.weight, names), "high")
        self._encode(names, x, None if residual is None else results[0][0] - residual[1])
        run(1, map(self.done.__getitem__, names), "fast")  # rounds its inputs, as ggml will
        return results

    def __iter__(self) -> Iterator[Tensor]:
        """The matrices, in the order of `Llama.matrices`."""
        llama, tokens = self.llama, self.calibration.tokens
        table = self._quantized(EMBEDDING, llama.values(EMBEDDING), self.calibration.embedding)
        x = np.stack([llama.embed(tokens), llama.embed(tokens, table)])
        yield table
        del table
        for layer in progress(range(llama.depth), "Quantizing"):
            x = llama.block(layer, x, self._project)
            yield from self.done.values()
            self.done.clear()
        if llama.head != EMBEDDING:
            self._encode([llama.head], llama.norm(x), None)
            yield self.done.pop(llama.head)
