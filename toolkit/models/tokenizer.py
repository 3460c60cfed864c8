"""Byte-level BPE tokenizers, described as GGUF describes them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import BadValue, Unsupported
from .extra import require

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BPE_OPTIONS = "byte_level", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_SPLIT = {"type": "Split", "behavior": "Isolated", "invert": False}
# How text is cut into words, by llama.cpp's name for each way.
_SPLITTERS: dict[str, Any] = {
    "gpt-2": _BYTES,
    "smollm": {
        "type": "Sequence",
        "pretokenizers": [{"type": "Digits", "individual_digits": True}, _BYTES],
    },
    "llama-bpe": {
        "type": "Sequence",
        "pretokenizers": [
            _SPLIT | {"pattern": {"Regex": _LLAMA3_WORDS}},
            _BYTES | {"use_regex": False},
        ],
    },
}


def _parsed(description: Mapping[str, Any]) -> Any:
    tokenizers = require("tokenizers")
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # the library raises nothing narrower
        raise BadValue(f"the model's tokenizer is not valid: {error}") from None


def _compiled(tokenizer: Any) -> Any:
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since 1.0


def _built(splitter: str, tokens: list[str], types: Any, merges: list[str]) -> Any:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": i, "content": tokens[i], "special": bool(types[i] == _CONTROL), **flags}
        for i in np.flatnonzero(np.isin(types, (_CONTROL, _USER_DEFINED))).tolist()
    ]
    model = {
        "type": "BPE",
        "vocab": {token: i for i, token in enumerate(tokens)},
        "merges": merges,
        "ignore_merges": splitter == "llama-bpe",
    }
    parts = {"added_tokens": added, "pre_tokenizer": _SPLITTERS[splitter], "model": model}
    return _parsed({"version": "1.0", "decoder": _BYTES, **parts})


def encoder(metadata: Mapping[str, Any]) -> Callable[[str], list[int]]:
    """A function from text to token ids. It adds no token of its own."""
    kind, splitter = (metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    if kind != "gpt2":
        name = "SentencePiece" if kind == "llama" else repr(kind)
        raise Unsupported(f"the tokenizer kind {name} is not implemented; only byte-level BPE is")
    splitter = "llama-bpe" if splitter in ("llama3", "llama-v3") else splitter
    if splitter not in _SPLITTERS:
        raise Unsupported(
            f"the pre-tokenizer {splitter!r} is not implemented; {', '.join(_SPLITTERS)} are"
        )
    parts = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type", "merges"))
    tokenizer = _compiled(_built(splitter, *parts))
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)


def _splitting(description: Mapping[str, Any]) -> Any:
    """All that decides how text is cut, from the library's own spelling of a tokenizer."""

    def relevant(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: relevant(value) for key, value in part.items() if key != "trim_offsets"}
        return [relevant(each) for each in part] if isinstance(part, list) else part

    steps = [description.get(key) for key in ("normalizer", "piece_normalizer", "pre_tokenizer")]
    return relevant([*steps, *(bool(description["model"].get(key)) for key in _BPE_OPTIONS)])


def _prefix(tokenizer: Any) -> list[int]:
    """The tokens that it puts before every text."""
    bare, whole = (list(tokenizer.encode("a", add_special_tokens=add).ids) for add in (False, True))
    return whole[: whole.index(bare[0])] if bare else whole


def describe(
    saved: Mapping[str, Any], settings: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, Any]:
    """GGUF's keys for a tokenizer.json, a tokenizer_config.json and the model's config.json."""
    model, size = saved["model"], config["vocab_size"]
    if model.get("type", "BPE") != "BPE" or model.get("byte_fallback"):
        name = "SentencePiece" if model.get("byte_fallback") else model["type"]
        raise Unsupported(f"the tokenizer kind {name} is not implemented; only byte-level BPE is")
    names = {i: (token, _NORMAL) for token, i in model["vocab"].items()}
    for token in saved.get("added_tokens", []):
        names[token["id"]] = token["content"], _CONTROL if token["special"] else _USER_DEFINED
    if max(names) >= size:
        raise BadValue(f"the tokenizer has {max(names) + 1} tokens, and the embedding only {size}")
    tokens, types = map(
        list, zip(*(names.get(i, (f"[PAD{i}]", _UNUSED)) for i in range(size)), strict=True)
    )
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]

    original = _parsed({**saved, "padding": None, "truncation": None})
    wanted = _splitting(json.loads(original.to_str()))
    samples = {name: json.loads(_built(name, ["a"], [_NORMAL], []).to_str()) for name in _SPLITTERS}
    known = (name for name, sample in samples.items() if _splitting(sample) == wanted)
    if (splitter := next(known, None)) is None:
        steps = {key: saved.get(key) for key in ("normalizer", "pre_tokenizer")}
        steps |= {key: model[key] for key in _BPE_OPTIONS if model.get(key)}
        raise Unsupported(
            f"the tokenizer's {steps} is not implemented; {', '.join(_SPLITTERS)} are"
        )

    keys: dict[str, Any] = {"model": "gpt2", "pre": splitter, "tokens": tokens, "merges": merges}
    keys["token_type"] = np.array(types, np.int32)
    for ours, theirs in {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}.items():
        token = settings.get(f"{theirs}_token")
        if (token := token["content"] if isinstance(token, dict) else token) in tokens:
            keys[f"{ours}_token_id"] = tokens.index(token)
        elif isinstance(number := config.get(f"{theirs}_token_id"), int) and 0 <= number < size:
            keys[f"{ours}_token_id"] = number
    if len(prefix := _prefix(_compiled(original))) > 1:
        raise Unsupported(
            f"a tokenizer that starts texts with {len(prefix)} tokens is not implemented"
        )
    keys |= {"bos_token_id": prefix[0]} if prefix else {}
    keys["add_bos_token"] = bool(prefix)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    return metadata | ({"tokenizer.chat_template": template} if template else {})
