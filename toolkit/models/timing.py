"""The time that a matrix takes here, in each format."""

from __future__ import annotations

import math
import time

import numpy as np

from .. import frombuffer, matmul, quantize
from ..dtypes import DType
from ..layout import Shape
from ..tensor import Tensor

PROMPT_TOKENS = 256
_BEYOND_CACHE = 64e6  # bytes


def _seconds(tokens: int, weights: list[Tensor]) -> float:
    """The time of one product, in the quickest of a few passes over all the weights."""
    x = np.random.default_rng(0).standard_normal((tokens, weights[0].shape[0]), np.float32)
    passes = []
    for _ in range(4):  # the first also compiles and packs
        start = time.perf_counter()
        for weight in weights:
            matmul(x, weight, precision="fast")
        passes.append(time.perf_counter() - start)
    return min(passes) / len(weights)


def seconds(shape: Shape, format: DType, model_size: int, is_head: bool) -> tuple[float, float]:
    """For one token, and for a prompt. `model_size` counts the weights of the whole model."""
    row = quantize(np.random.default_rng(0).standard_normal(shape[1], np.float32), format)
    data = row.tobytes() * shape[0]
    # Between two uses of a matrix, the rest of the model pushes it out of the cache.
    copies = math.ceil(min(_BEYOND_CACHE / len(data), model_size / math.prod(shape)))
    weights = [frombuffer(data, format, shape).T for _ in range(copies)]
    token = _seconds(1, weights)
    # Of a prompt, only the last token goes through the head.
    return token, token if is_head else _seconds(PROMPT_TOKENS, weights[:1])
