"""How much quantizing each matrix damages the model's output, from one backward pass.

To second order, a change `D` to a matrix gives a KL divergence of `sum(g @ D @ x) ** 2 / 2`, summed
over a run of tokens. `x` is the matrix's input and `g` the gradient at its output, of a random loss
whose covariance at the logits is the softmax's own curvature.

A sample of rows is really quantized, with the Hessian of half the text, and judged on the rest.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from .. import Hessian, elementwise, quantize, sqrt, where
from ..dtypes import DType
from ..errors import FileError
from ..files.disk import reserve
from ..sizes import ceil_div
from ..tuning.accuracy import compare
from . import formats as known
from .encoder import Calibration, gram
from .layers import dots, floats, product, softmax
from .llama import EMBEDDING, HEAD_TOKENS, Llama, Site, batches
from .progress import progress

_ROWS, _WORDS = 32, 1024  # sampled from a block's matrix, and from one with a row for each word


class Sample(NamedTuple):
    rows: np.ndarray
    shares: np.ndarray  # how many of the matrix's rows each stands for


class Use(NamedTuple):
    """A matrix's input, and the gradient at its sampled rows, as `[runs, tokens, ...]`."""

    x: np.ndarray
    gradient: np.ndarray


def _sample(importance: np.ndarray, count: int) -> Sample:
    """Rows at even steps of cumulative importance, a fifth of which is spread over all."""
    chances = 0.8 * importance / (importance.sum() or 1) + 0.2 / len(importance)
    chances /= chances.sum()
    drawn = np.searchsorted(np.cumsum(chances), (np.arange(count) + 0.5) / count)
    rows, times = np.unique(drawn, return_counts=True)
    return Sample(rows, times / (count * chances[rows]))


@elementwise
def _noise(p: Any, bit: Any) -> Any:
    return where(bit, sqrt(p), -sqrt(p))


@elementwise
def _centred(noise: Any, p: Any, total: Any) -> Any:
    return noise - p * total


def _logit_gradient(logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random signs for all words are far less noisy than one sampled word."""
    p = softmax(logits)
    signs = np.unpackbits(np.frombuffer(rng.bytes(ceil_div(p.size, 8)), np.uint8))[: p.size]
    noise = _noise(p, signs.reshape(p.shape).view(bool)).numpy()
    return _centred(noise, p, noise.sum(-1, keepdims=True)).numpy()


@contextlib.contextmanager
def _spill(nbytes: int) -> Iterator[IO[bytes]]:
    """A temporary file, where each block's input waits for the backward pass."""
    try:
        with tempfile.TemporaryFile() as file:
            reserve(file, nbytes)
            yield file
    except FileError:
        raise
    except OSError as error:
        raise FileError(
            f"the survey cannot keep {nbytes:,} bytes in a temporary file: {error.strerror}. Set "
            "TMPDIR to a folder with room, or use fewer tokens"
        ) from error


class Study:
    """`found[name][format]` is the damage and the relative weight error, once `run` returns."""

    def __init__(self, llama: Llama, tokens: np.ndarray, options: Mapping[str, list[DType]]):
        self.llama, self.options = llama, options
        halves = tokens[:, : tokens.shape[1] // 2 * 2].reshape(2, -1)
        self.tokens = tokens if len(tokens) > 1 else halves
        self.found: dict[str, dict[DType, tuple[float, float]]] = {}
        self.first_token: dict[str, float] = {}

    def _judge(self, name: str, sample: Sample, hessian: Hessian, uses: Sequence[Use]) -> None:
        weight = self.llama.weight(name)
        weights, own = floats(weight[sample.rows]), weight.dtype
        with known.naming(name):
            results = {
                format: floats(quantize(weights, format, calibration=hessian))
                for format in self.options[name]
                if format != own
            }
        self.found[name] = {own: (0.0, 0.0)}
        if not results:
            return
        changes = np.stack(list(results.values())) - weights
        apart = together = np.zeros(len(changes))
        for x, gradient in uses:
            moved = product(x[1::2], changes.reshape(-1, weights.shape[1]).T, "fast")
            effects = moved.reshape(*moved.shape[:2], len(changes), -1) * gradient[1::2, :, None]
            apart = apart + np.einsum("rtfi,rtfi->fi", effects, effects) @ sample.shares
            together = together + (effects.sum(1) ** 2).sum(0) @ sample.shares
        # Effects on neighbouring tokens add up or cancel. That is noisy, so formats share a factor.
        coherence = np.mean(together[apart > 0] / apart[apart > 0]) if apart.any() else 1
        damages = apart * coherence / 2 / self.tokens[1::2].size
        scale = np.sqrt(sample.shares)[:, None]
        for (format, result), damage in zip(results.items(), damages, strict=True):
            self.found[name][format] = (
                damage,
                compare(result * scale, weights * scale).relative_rmse,
            )

    def _visit(self, site: Site) -> None:
        names, x, gradients = site
        energy = np.sum([dots(gradient, gradient) for gradient in gradients], axis=0)
        first, rest = energy[:, 0].mean(), energy[:, 1:].mean()
        self.first_token[names[0]] = weight = float(first / rest) if rest else 1.0
        hessian = Hessian(gram(x[::2], first=weight), samples=self.tokens[::2].size)
        for name, gradient in zip(names, gradients, strict=True):
            weights = self.llama.values(name)
            importance = np.einsum("rti,rti->i", gradient, gradient) * dots(weights, weights)[:, 0]
            sample = _sample(importance.astype(float), _ROWS)
            self._judge(name, sample, hessian, [Use(x, gradient[..., sample.rows])])

    def _head(self, states: np.ndarray, words: Sample) -> tuple[np.ndarray, Use, np.ndarray]:
        """The gradient at the head's input, the head's use, and that input as it counts."""
        llama, rng = self.llama, np.random.default_rng(0)
        flat, inputs, sampled, energy = states.reshape(-1, llama.width), [], [], 0.0
        for part in progress(batches(flat.shape[:1], HEAD_TOKENS), "Survey: head"):
            gradient = _logit_gradient(
                llama.project([llama.head], flat[part], None, "fast")[0], rng
            )
            inputs.append(product(gradient, llama.weight(llama.head), "fast"))
            sampled.append(gradient[:, words.rows])
            energy += dots(gradient, gradient).sum() / len(flat)
        dx, dy = (np.concatenate(each).reshape(*states.shape[:2], -1) for each in (inputs, sampled))
        return dx, Use(states, dy), states * np.float32(energy**0.5)

    def run(self, all_tokens: np.ndarray) -> Calibration:
        llama, tokens = self.llama, self.tokens
        words = _sample(np.bincount(tokens.ravel(), minlength=llama.vocabulary), _WORDS)
        x = llama.embed(tokens)
        with _spill(llama.depth * x.nbytes) as spill:
            for layer in progress(range(llama.depth), "Survey: forward"):
                spill.write(x.data)
                parts = (x[batch] for batch in batches(tokens.shape))
                x = np.concatenate([llama.block(layer, part, llama.project) for part in parts])
            dy, head, weighted = self._head(llama.norm(x), words)
            dy = llama.norm_gradient(x, dy)
            for layer in progress(range(llama.depth)[::-1], "Survey: backward"):
                spill.seek(layer * x.nbytes)
                x = np.fromfile(spill, x.dtype, x.size).reshape(x.shape)
                dy = llama.backward(layer, x, dy, self._visit, "fast")
        # A look-up is a product too: its input is the gradient, and it touches one row.
        lookup = Use(dy, (tokens[..., None] == words.rows).astype(np.float32))
        roles: dict[str, list[tuple[Use, np.ndarray]]] = {EMBEDDING: [(lookup, dy)]}
        roles.setdefault(llama.head, []).append((head, weighted))
        for name, role in roles.items():
            hessian = Hessian(sum(gram(x[::2]) for _, x in role), samples=tokens[::2].size)
            self._judge(name, words, hessian, [use for use, _ in role])
        hessian = Hessian(sum(gram(x) for _, x in roles[EMBEDDING]), samples=tokens.size)
        return Calibration(all_tokens, self.first_token, hessian)
