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
    return relevant(
        [*steps, *(bool(description["model"].get(k)) for k in ("byte_level", "ignore_merges"))]
    )


def describe(saved: Mapping[str, Any], settings: Mapping[str, Any], size: int) -> dict[str, Any]:
    """GGUF's keys for a tokenizer.json and its settings, with `size` tokens."""
    model = saved["model"]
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

    original = _parsed(saved)
    wanted = _splitting(json.loads(original.to_str()))
    known = (
        s
        for s in _SPLITTERS
        if _splitting(json.loads(_built(s, tokens, types, merges).to_str())) == wanted
    )
    if (splitter := next(known, None)) is None:
        steps = {key: saved.get(key) for key in ("normalizer", "pre_tokenizer")}
        raise Unsupported(
            f"the tokenizer's {steps} is not implemented; {', '.join(_SPLITTERS)} are"
        )

    keys: dict[str, Any] = {"model": "gpt2", "pre": splitter, "tokens": tokens, "merges": merges}
    keys["token_type"] = np.array(types, np.int32)
    for ours, theirs in {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}.items():
        token = settings.get(f"{theirs}_token")
        if (token := token["content"] if isinstance(token, dict) else token) in tokens:
            keys[f"{ours}_token_id"] = tokens.index(token)
    prefix = list(_compiled(original).encode("").ids)[:1]
    keys["add_bos_token"] = "bos_token_id" in keys and prefix == [keys["bos_token_id"]]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    return metadata | ({"tokenizer.chat_template": template} if template else {})
