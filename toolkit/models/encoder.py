"""Quantizing a model block by block, so that each matrix makes up for the error before it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import Hessian, quantize
from ..dtypes import DType
from ..tensor import Tensor
from . import formats as known
from .extra import progress
from .layers import product
from .llama import EMBEDDING, Llama

RIDGE = float(os.environ.get("RIDGE", 3))
ALPHA = float(os.environ.get("ALPHA", 1))
RESID = float(os.environ.get("RESID", 1))
DAMP = float(os.environ.get("DAMP", 0)) or None


class Calibration(NamedTuple):
    """What a survey leaves for the encoder."""

    tokens: np.ndarray
    first_token: dict[str, float]  # its weight beside the others, at each input
    embedding: Hessian


def token_weights(length: int, first: float) -> np.ndarray:
    """Factors for a run's inputs. Attention rests on the first token, so it can count for many."""
    return np.sqrt([[first]] + [[1]] * (length - 1), dtype=np.float32)


def gram(x: np.ndarray, y: np.ndarray | None = None) -> np.ndarray:
    """The sum over tokens of the outer products of `x` with `y`, or with itself."""
    rows = [each.reshape(-1, each.shape[-1]) for each in (x, x if y is None else y)]
    return product(rows[0].T, rows[1], "high")


class Encoder:
    """Runs the original and the quantized model side by side, as `x[0]` and `x[1]`."""

    def __init__(
        self, llama: Llama, calibration: Calibration, formats: Mapping[str, DType], effort: int
    ) -> None:
        self.llama, self.calibration, self.formats, self.effort = (
            llama,
            calibration,
            formats,
            effort,
        )
        self.done: dict[str, Tensor] = {}

    def _quantized(self, name: str, values: np.ndarray, hessian: Hessian) -> Tensor:
        if self.formats[name] == self.llama.file.entries[name].dtype:
            return self.llama.file[name]
        with known.naming(name):
            return quantize(values, self.formats[name], effort=self.effort, calibration=hessian)

    def _encode(self, names: Sequence[str], x: np.ndarray, residual: np.ndarray | None) -> None:
        tokens = self.calibration.tokens
        weights = token_weights(tokens.shape[1], self.calibration.first_token.get(names[0], 1))
        ours = x[1] * weights
        square = gram(ours)
        hessian = Hessian(square, samples=tokens.size, damping=DAMP)
        drift = (x[0] - x[1]) * weights
        diagonal = square.diagonal()
        ridge = RIDGE * hessian.damping * (diagonal + 0.15 * (diagonal.mean() or 1))
        if residual is None:
            shared = gram(drift, ours)
        for name in names:
            values = self.llama.values(name)
            if residual is None:
                pull = product(values, shared)
            else:
                lost = (residual[0] - residual[1]) * weights * RESID
                pull = gram(product(drift, values.T, "high", bias=lost), ours)
            change = np.linalg.solve(square + np.diag(ridge), pull.T).T
            self.done[name] = self._quantized(name, values + ALPHA * change, hessian)

    def _project(
        self, names: Sequence[str], x: np.ndarray, residual: np.ndarray | None
    ) -> list[np.ndarray]:
        self._encode(names, x, residual)
        results = []
        for name in names:
            pair = self.llama.weight(name), self.done[name]
            results.append(np.empty((*x.shape[:-1], pair[0].shape[0]), np.float32))
            for i, weight in enumerate(pair):
                bias = None if residual is None else residual[i]
                product(x[i], weight.T, "high", bias=bias, out=results[-1][i])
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
