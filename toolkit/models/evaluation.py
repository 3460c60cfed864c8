"""A model's output beside the original's, scored as llama-perplexity scores it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .. import elementwise, exp
from ..errors import BadValue
from .layers import exp_below
from .llama import HEAD_TOKENS, Llama, batches
from .progress import progress


class Evaluation(NamedTuple):
    perplexity: float
    original_perplexity: float
    kl_divergence: float  # in nats a token
    top_token_agreement: float  # the share of tokens where both favour the same next one
    tokens: int  # that were scored


@elementwise
def _divergence(original: Any, original_total: Any, ours: Any, our_total: Any) -> Any:
    return exp(original - original_total) * ((original - original_total) - (ours - our_total))


def _logits(llama: Llama, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The logits, and the logarithm of the sum of their exponentials."""
    [logits] = llama.project([llama.head], states, None)
    top = logits.max(-1, keepdims=True)
    return logits, top + np.log(exp_below(logits, top).numpy().sum(-1, keepdims=True))


def evaluate(llama: Llama, original: Llama, text: Any, context: int) -> Evaluation:
    """Only the second half of each run of `context` tokens is scored."""
    vocabularies = (each.file.metadata["tokenizer.ggml.tokens"] for each in (llama, original))
    if next(vocabularies) != next(vocabularies):
        raise BadValue(
            "the two models have different vocabularies, so their outputs do not compare"
        )
    tokens, scores = original.chunks(text, context), []
    first = tokens.shape[1] // 2
    for batch in progress(batches(tokens.shape, 2048), "Evaluating"):
        states = llama.final_states(tokens[batch])
        before = states if llama is original else original.final_states(tokens[batch])
        states, before = (x[:, first:-1].reshape(-1, x.shape[-1]) for x in (states, before))
        targets = tokens[batch, first + 1 :].ravel()
        for part in batches(targets.shape, HEAD_TOKENS):
            ours = _logits(llama, states[part])
            theirs = ours if llama is original else _logits(original, before[part])
            following = np.arange(len(targets[part])), targets[part]
            surprises = [total[:, 0] - logits[following] for logits, total in (ours, theirs)]
            divergence = _divergence(*theirs, *ours).numpy().sum(-1)
            scores.append([*surprises, divergence, ours[0].argmax(-1) == theirs[0].argmax(-1)])
    table = np.concatenate(scores, axis=1, dtype=float)
    means = table.mean(1).tolist()
    if not np.isfinite(means).all():
        raise BadValue("the model's output holds NaN or infinity, so one of its weights does")
    perplexity, original_perplexity = np.exp(means[:2]).tolist()
    return Evaluation(perplexity, original_perplexity, max(means[2], 0), means[3], table.shape[1])
