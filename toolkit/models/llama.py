"""The Llama architecture, one block at a time, over a GGUF's tensors and metadata."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..errors import BadFile, BadType, BadValue, FileError, Unsupported
from ..files.disk import as_path
from ..files.mapping import TensorFile
from ..layout import Shape
from ..options import as_count
from ..sizes import slices
from ..tensor import Tensor
from . import layers, tokenizer
from .layers import floats, product

EMBEDDING, OUTPUT_NORM, ROPE_DIVISORS = (
    "token_embd.weight",
    "output_norm.weight",
    "rope_freqs.weight",
)
FEWEST_TOKENS, _CHECKED_AT_A_TIME = 16, 1 << 20
HEAD_TOKENS = 256  # at a time, since each has a logit for every word

# Multiplies one input by each of the named weights, and adds a residual if there is one.
Project: TypeAlias = Callable[[Sequence[str], np.ndarray, np.ndarray | None], Sequence[np.ndarray]]
# Weights that share an input, that input, and the loss's gradient at the output of each.
Site: TypeAlias = tuple[Sequence[str], np.ndarray, Sequence[np.ndarray]]


def _names(layer: int, *parts: str) -> list[str]:
    return [f"blk.{layer}.{part}.weight" for part in parts]


def sites(layer: int) -> list[list[str]]:
    """A block's matrices in the order of their use, grouped by input."""
    groups = "attn_q attn_k attn_v", "attn_output", "ffn_gate ffn_up", "ffn_down"
    return [_names(layer, *group.split()) for group in groups]


def as_text(text: Any) -> str:
    """A string, or the text in a file given as a Path."""
    if isinstance(text, os.PathLike):
        try:
            text = as_path(text).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise FileError(f"cannot read {text} as UTF-8 text: {error}") from None
    if not isinstance(text, str):
        raise BadType(f"text is a string or a Path; got {type(text).__name__}")
    if bad := re.search("[\ud800-\udfff]", text):
        raise BadValue(f"the text is not valid Unicode at character {bad.start()}")
    return text


class Llama:
    def __init__(self, file: TensorFile, model: Any = None) -> None:
        self.file, self.model, metadata = file, model, file.metadata
        self.weight = functools.lru_cache(9)(self._checked)  # one block's, which stay packed
        if (kind := metadata.get("general.architecture")) != "llama":
            raise Unsupported(
                f"the architecture {kind!r} is not implemented (only 'llama'); .tensors and "
                ".weight_errors() work for any model"
            )
        settings = {key.removeprefix("llama."): value for key, value in metadata.items()}
        self.depth, self.width = int(settings["block_count"]), int(settings["embedding_length"])
        self.heads = int(settings["attention.head_count"])
        self.shared_heads = int(settings.get("attention.head_count_kv", self.heads))
        self.head_size = int(settings.get("attention.key_length", self.width // self.heads))
        self.epsilon = float(settings["attention.layer_norm_rms_epsilon"])
        self.context = int(settings["context_length"])
        self.vocabulary = len(metadata["tokenizer.ggml.tokens"])
        self.head = "output.weight" if "output.weight" in file else EMBEDDING
        self._check_variant(settings)
        self._check_tensors(int(settings["feed_forward_length"]))
        exponents = np.arange(0, self.head_size, 2) / self.head_size
        self.frequencies = float(settings.get("rope.freq_base", 10000)) ** -exponents
        if ROPE_DIVISORS in file:
            self.frequencies /= self.values(ROPE_DIVISORS)
        self.encode = tokenizer.encoder(metadata)
        usual = metadata["tokenizer.ggml.pre"].startswith("llama")
        starts = metadata.get("tokenizer.ggml.add_bos_token", usual)
        self.start = [int(metadata["tokenizer.ggml.bos_token_id"])] if starts else []

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.model, "_llama")

    def _check_variant(self, settings: dict[str, Any]) -> None:
        implemented = {
            "rope.scaling.type": "none",
            "rope.scaling.factor": 1,
            "rope.scale_linear": 1,
            "rope.dimension_count": self.head_size,
            "rope.scaling.attn_factor": 1,
            "attention.scale": 0,
            "attention.causal": True,
            "attention.value_length": self.head_size,
            "expert_count": 0,
        }
        if self.heads % self.shared_heads or self.head_size % 2:
            raise BadFile(
                f"the model's settings call for {self.heads} heads of size {self.head_size} that "
                f"share {self.shared_heads}; a Llama's are of even size, and in equal groups"
            )
        for key, usual in implemented.items():
            if settings.get(key, usual) != usual:
                raise Unsupported(f"a Llama with {key} = {settings[key]} is not implemented")

    def _check_tensors(self, inner: int) -> None:
        width, entries = self.width, self.file.entries
        queries, keys = self.heads * self.head_size, self.shared_heads * self.head_size
        block: dict[str, Shape] = {
            "attn_norm": (width,), "attn_q": (queries, width), "attn_k": (keys, width),
            "attn_v": (keys, width), "attn_output": (width, queries), "ffn_norm": (width,),
            "ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner),
        }  # fmt: skip
        shapes: dict[str, Shape] = dict.fromkeys((EMBEDDING, self.head), (self.vocabulary, width))
        shapes[OUTPUT_NORM] = (width,)
        if ROPE_DIVISORS in entries:
            shapes[ROPE_DIVISORS] = (self.head_size // 2,)
        for layer in range(min(self.depth, len(entries))):
            shapes.update(zip(_names(layer, *block), block.values(), strict=True))
        for name, shape in shapes.items():
            if name not in entries or entries[name].shape != shape:
                found = f"has shape {entries[name].shape}" if name in entries else "is missing"
                raise BadFile(f"the model's settings call for {name} of shape {shape}; it {found}")
            if entries[name].dtype is None:
                entries[name].read()  # raises, with the cause
        if extra := sorted(entries.keys() - shapes.keys()):
            raise Unsupported(f"a Llama with tensors such as {extra[0]} is not implemented")

    @property
    def matrices(self) -> list[str]:
        """In the order of their first use."""
        inner = [name for layer in range(self.depth) for site in sites(layer) for name in site]
        return list(dict.fromkeys([EMBEDDING, *inner, self.head]))

    def tokens(self, text: Any) -> np.ndarray:
        return np.array(self.start + self.encode(as_text(text)), np.int64)

    def sequence(self, text: Any) -> np.ndarray:
        """Checked ids for one pass, from a text or from ids."""
        ids = self.tokens(text) if isinstance(text, str | os.PathLike) else np.asarray(text)
        if ids.ndim == 1 and not 0 < len(ids) <= self.context:
            raise BadValue(f"the model takes 1 to {self.context} tokens at once; got {len(ids)}")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise BadType(f"give a string, a Path or a list of token ids; got {text!r:.80}")
        if len(bad := ids[(ids < 0) | (ids >= self.vocabulary)]):
            raise BadValue(f"token ids run from 0 to {self.vocabulary - 1}; got {bad[0]}")
        return ids

    def chunks(self, text: Any, context: int) -> np.ndarray:
        """Rows of tokens, cut as llama-perplexity cuts them. A short text is one short row."""
        context = as_count("context", context, FEWEST_TOKENS)
        tokens = self.tokens(text)
        if len(tokens) < FEWEST_TOKENS:
            raise BadValue(
                f"the text has {len(tokens)} tokens, and {FEWEST_TOKENS} is the least; to read a "
                "file, pass a Path"
            )
        length = min(context, self.context, len(tokens))
        rows = tokens[: len(tokens) // length * length].reshape(-1, length)
        rows[:, : len(self.start)] = self.start
        return rows

    def _checked(self, name: str) -> Tensor:
        weight = self.file[name]
        for rows in batches(weight.shape, _CHECKED_AT_A_TIME):
            if not np.isfinite(floats(weight[rows])).all():
                raise BadValue(f"the model's {name} holds NaN or infinity")
        return weight

    def values(self, name: str) -> np.ndarray:
        return floats(self.weight(name))

    def project(
        self,
        names: Sequence[str],
        x: np.ndarray,
        residual: np.ndarray | None,
        precision: str = "highest",
    ) -> list[np.ndarray]:
        return [product(x, self.weight(name).T, precision, bias=residual) for name in names]

    def embed(self, tokens: np.ndarray, table: Any = None) -> np.ndarray:
        rows = (self.weight(EMBEDDING) if table is None else table)[tokens.ravel()]
        return floats(rows).reshape(*tokens.shape, self.width)

    def norm(self, x: np.ndarray, name: str = OUTPUT_NORM) -> np.ndarray:
        return layers.norm(x, self.values(name), self.epsilon)

    def norm_gradient(self, x: np.ndarray, dy: np.ndarray, name: str = OUTPUT_NORM) -> np.ndarray:
        return layers.norm_gradient(x, self.values(name), self.epsilon, dy)

    def _attention(self, x: np.ndarray) -> layers.Attention:
        return layers.Attention(x.shape[-2], self.frequencies, self.heads, self.shared_heads)

    def block(self, layer: int, x: np.ndarray, project: Project) -> np.ndarray:
        qkv, output, gate_up, down = sites(layer)
        first, second = _names(layer, "attn_norm", "ffn_norm")
        attend = self._attention(x)
        [x] = project(output, attend(*project(qkv, self.norm(x, first), None)), x)
        [x] = project(down, layers.swiglu(*project(gate_up, self.norm(x, second), None)).numpy(), x)
        return x

    def final_states(self, tokens: np.ndarray, project: Project | None = None) -> np.ndarray:
        """What the head multiplies."""
        x = self.embed(tokens)
        for layer in range(self.depth):
            x = self.block(layer, x, project or self.project)
        return self.norm(x)

    def backward(
        self,
        layer: int,
        x: np.ndarray,
        dy: np.ndarray,
        visit: Callable[[Site], None],
        precision: str,
    ) -> np.ndarray:
        """The gradient at a block's input `x` from that at its output, visiting each site."""
        qkv, output, gate_up, down = sites(layer)
        first, second = _names(layer, "attn_norm", "ffn_norm")
        tape = []

        def record(names: Sequence[str], x: np.ndarray, residual: Any) -> Sequence[np.ndarray]:
            tape.append((x, [x] if names == down else self.project(names, x, residual, precision)))
            return tape[-1][1]

        def through(names: Sequence[str], *gradients: np.ndarray) -> np.ndarray:
            visit((names, tape.pop()[0], gradients))
            total = None
            for name, gradient in zip(names, gradients, strict=True):
                total = product(gradient, self.weight(name), precision, bias=total)
            assert total is not None
            return total

        self.block(layer, x, record)
        (q, k, v), [middle], (gate, up), _ = (outputs for _, outputs in tape)
        d_inner = through(down, dy)
        d_gate = layers.swiglu_gate_gradient(gate, up, d_inner).numpy()
        d_up = layers.swiglu(gate, d_inner).numpy()
        dy = dy + self.norm_gradient(middle, through(gate_up, d_gate, d_up), second)
        d_projected = self._attention(x).gradients(q, k, v, through(output, dy))
        return dy + self.norm_gradient(x, through(qkv, *d_projected), first)


def batches(shape: Shape, size: int = 1024) -> list[slice]:
    """Runs of whole rows of an array of that shape, with about `size` elements in each."""
    return slices(shape[0], max(size // math.prod(shape[1:]), 1))
