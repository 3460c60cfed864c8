"""A transformer's arithmetic on float32 arrays, and the derivative of each piece."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import elementwise, exp, matmul, sigmoid
from ..dtypes import Scalar
from ..tensor import Tensor

_QUERIES = 128  # at a time: their scores stay in cache, and later keys are skipped


def product(a: Any, b: Any, precision: str = "highest", **options: Any) -> np.ndarray:
    return np.asarray(matmul(a, b, precision=precision, dtype="float32", **options))


def floats(tensor: Tensor) -> np.ndarray:
    return (tensor.astype("float32") if isinstance(tensor.dtype, Scalar) else tensor).numpy()


def dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", a, b)[..., None]


@elementwise
def _scaled(x: Any, by_row: Any, by_column: Any) -> Any:
    return x * by_row * by_column


def _inverse_rms(x: np.ndarray, epsilon: float) -> np.ndarray:
    return (dots(x, x) / x.shape[-1] + epsilon) ** -0.5


def norm(x: np.ndarray, gain: np.ndarray, epsilon: float) -> np.ndarray:
    return _scaled(x, _inverse_rms(x, epsilon), gain).numpy()


def norm_gradient(x: np.ndarray, gain: np.ndarray, epsilon: float, dy: np.ndarray) -> np.ndarray:
    scale = _inverse_rms(x, epsilon)
    dx = _scaled(dy, scale, gain).numpy()
    return dx - x * (dots(dx, x) * scale**2 / x.shape[-1])


@elementwise
def swiglu(gate: Any, up: Any) -> Any:
    return gate * sigmoid(gate) * up


@elementwise
def swiglu_gate_gradient(gate: Any, up: Any, dy: Any) -> Any:
    opening = sigmoid(gate)
    return dy * up * opening * (1 + gate * (1 - opening))


@elementwise
def exp_below(x: Any, top: Any) -> Any:
    return exp(x - top)


def softmax(x: np.ndarray) -> np.ndarray:
    result = np.empty_like(x)
    exp_below(x, x.max(-1, keepdims=True), out=result)
    result *= 1 / result.sum(-1, keepdims=True)
    return result


@elementwise
def _softmax_gradient(p: Any, dp: Any, mean: Any) -> Any:
    return p * (dp - mean)


class Attention:
    """Causal attention with rotary positions, over arrays of shape `[..., tokens, features]`.

    Inside, one sequence is `[shared heads, tokens * heads that share, head size]`.
    """

    def __init__(self, tokens: int, frequencies: np.ndarray, heads: int, shared: int) -> None:
        self.tokens, self.shared, self.size = tokens, shared, 2 * len(frequencies)
        self.sharing = heads // shared
        turns = np.exp(1j * np.arange(tokens)[:, None, None] * frequencies)
        self.turns = (turns * self.size**-0.25).astype(np.complex64)  # with the scores' scale
        future = np.triu(np.full((_QUERIES, _QUERIES), -1e30, np.float32), 1)
        self.mask = np.repeat(future, self.sharing, axis=0)

    def _turned(self, x: np.ndarray, turns: np.ndarray) -> np.ndarray:
        pairs = x.view(np.complex64).reshape(self.tokens, -1, self.size // 2)
        return (pairs * turns).view(np.float32).reshape(x.shape)

    def _split(self, x: np.ndarray) -> np.ndarray:
        by_head = x.reshape(self.tokens, self.shared, -1).swapaxes(0, 1)
        return by_head.reshape(self.shared, -1, self.size)

    def _joined(self, x: np.ndarray) -> np.ndarray:
        by_token = x.reshape(self.shared, self.tokens, -1).swapaxes(0, 1)
        return np.ascontiguousarray(by_token).reshape(self.tokens, -1)

    def _heads(self, q: np.ndarray, k: np.ndarray, *rest: np.ndarray) -> list[np.ndarray]:
        turned = self._turned(q, self.turns), self._turned(k, self.turns)
        return [self._split(x) for x in (*turned, *rest)]

    def _weights(self, q: np.ndarray, k: np.ndarray) -> Iterator[tuple[slice, int, np.ndarray]]:
        """Runs of queries, the number of keys that they see, and their weights on those."""
        for start in range(0, self.tokens, _QUERIES):
            stop = min(start + _QUERIES, self.tokens)
            rows = slice(start * self.sharing, stop * self.sharing)
            scores = np.empty((self.shared, rows.stop - rows.start, stop), np.float32)
            matmul(q[:, rows], k[:, :stop].mT, out=scores)
            scores[..., start:] += self.mask[: scores.shape[1], : stop - start]
            yield rows, stop, softmax(scores)

    def __call__(self, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        result = np.empty_like(q)
        for i in np.ndindex(q.shape[:-2]):
            queries, keys, values = self._heads(q[i], k[i], v[i])
            mixed = [product(p, values[:, :seen]) for _, seen, p in self._weights(queries, keys)]
            result[i] = self._joined(np.concatenate(mixed, axis=1))
        return result

    def gradients(
        self, q: np.ndarray, k: np.ndarray, v: np.ndarray, dy: np.ndarray
    ) -> list[np.ndarray]:
        results, back = [np.empty_like(x) for x in (q, k, v)], self.turns.conj()
        for i in np.ndindex(q.shape[:-2]):
            queries, keys, values, d_mixed = self._heads(q[i], k[i], v[i], dy[i])
            dq, dk, dv = (np.zeros(x.shape, np.float32) for x in (queries, keys, values))
            for rows, seen, p in self._weights(queries, keys):
                dp = product(d_mixed[:, rows], values[:, :seen].mT)
                d_scores = _softmax_gradient(p, dp, dots(p, dp)).numpy()
                dq[:, rows] = product(d_scores, keys[:, :seen])
                dk[:, :seen] += product(d_scores.mT, queries[:, rows])
                dv[:, :seen] += product(p.mT, d_mixed[:, rows])
            results[0][i], results[1][i] = (self._turned(self._joined(d), back) for d in (dq, dk))
            results[2][i] = self._joined(dv)
        return results
