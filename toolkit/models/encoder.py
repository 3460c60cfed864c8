"""Quantizing a model block by block, each matrix on the inputs that the quantized ones give it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import Hessian, quantize
from ..dtypes import DType
from ..tensor import Tensor
from . import formats as known
from .layers import product
from .llama import EMBEDDING, Llama, batches
from .progress import progress


class Calibration(NamedTuple):
    """What a survey leaves for the encoder."""

    tokens: np.ndarray
    first_token: dict[str, float]  # its weight beside the others, at each input
    embedding: Hessian


def gram(x: np.ndarray, first: float = 1) -> np.ndarray:
    """The sum of `outer(x, x)` over `[runs, tokens]`.

    A run's first token counts `first` times: attention rests on it, so it can matter most.
    """
    total = np.zeros((x.shape[-1],) * 2, np.float32)
    for batch in batches(x.shape[:2], 4096):
        part = x[batch].copy()
        part[:, 0] *= first**0.5
        part = part.reshape(-1, len(total))
        total += part.T @ part  # numpy sees the symmetry, which halves the work
    return total


def encoded(
    llama: Llama, calibration: Calibration, formats: Mapping[str, DType]
) -> Iterator[Tensor]:
    """The quantized matrices, in the order of `Llama.matrices`."""
    tokens, first_token, embedding = calibration
    done: list[Tensor] = []

    def encode(name: str, hessian: Hessian) -> Tensor:
        if (weight := llama.weight(name)).dtype != formats[name]:
            with known.naming(name):
                weight = quantize(weight, formats[name], calibration=hessian)
        done.append(weight)
        return weight

    def project(
        names: Sequence[str], x: np.ndarray, residual: np.ndarray | None
    ) -> list[np.ndarray]:
        hessian = Hessian(gram(x, first_token[names[0]]), samples=tokens.size)
        return [product(x, encode(name, hessian).T, "fast", bias=residual) for name in names]

    x = llama.embed(tokens, encode(EMBEDDING, embedding))
    yield done.pop()
    for layer in progress(range(llama.depth), "Quantizing"):
        x = llama.block(layer, x, project)
        yield from done
        done.clear()
    if llama.head != EMBEDDING:
        yield encode(llama.head, Hessian(gram(llama.norm(x)), samples=tokens.size))
