"""Hugging Face checkpoints: fetching one, and seeing a Llama checkpoint as the GGUF it would be."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import BadFile, FileError, MissingFile, Unsupported
from ..files.mapping import Entry, TensorFile
from ..ops.cast import asarray
from ..tensor import Tensor
from . import tokenizer
from .extra import require

_COMPANIONS = "config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_NAMES = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
}  # fmt: skip
_CLASSES = ["LlamaForCausalLM", "LLaMAForCausalLM"]  # others bring code of their own
_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*)\.(\w+)")


def download(name: str) -> Path:
    """Fetch a model's safetensors files and settings, and return its file or index of shards."""
    hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")

    def fetch(file: str) -> Path | None:
        with contextlib.suppress(errors.EntryNotFoundError):
            return Path(hub.hf_hub_download(name, file))
        return None

    try:
        path = fetch("model.safetensors") or fetch("model.safetensors.index.json")
        if path:
            shards = read_json(path)["weight_map"].values() if path.suffix == ".json" else ()
            for file in (*_COMPANIONS, *set(shards)):
                fetch(file)
            return path
    except Exception as error:  # the errors of the hub's HTTP library have no stable base
        raise FileError(
            f"{name!r} is no file or folder here, and Hugging Face says: {error}"
        ) from None
    raise MissingFile(
        f"{name!r} is no file or folder here, and Hugging Face is out of reach or has no "
        "model.safetensors for it. For a GGUF, download the file and give its path."
    )


def read_json(path: Path) -> dict[str, Any]:
    """A file's settings, or none if there is no such file."""
    try:
        settings = json.loads(path.read_bytes()) if path.is_file() else {}
        if not isinstance(settings, dict):
            raise ValueError("it is not an object")
    except (OSError, ValueError) as error:
        raise BadFile(f"cannot read {path} as JSON: {error}") from None
    return settings


def _paired(entry: Entry, heads: int) -> Tensor:
    """Rotary embedding turns the halves of a head into each other; in GGUF, neighbours."""
    return entry.read()[np.arange(entry.shape[0]).reshape(heads, 2, -1).swapaxes(1, 2).ravel()]


def _llama3_divisors(rope: dict[str, Any], base: float, head_size: int) -> Tensor:
    """Slow rotations are slowed by `factor`, fast ones stay, and those between are blended."""
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return asarray(1 / (kept + (1 - kept) / rope["factor"]), "float32")


def _check_variant(config: dict[str, Any], rope: dict[str, Any]) -> None:
    variants: dict[str, tuple[Any, list[Any]]] = {
        "architecture": (config.get("model_type"), ["llama"]),
        "model class": ((config.get("architectures") or _CLASSES)[0], _CLASSES),
        "is_causal": (config.get("is_causal", True), [True]),
        "activation": (config.get("hidden_act", "silu"), ["silu"]),
        "rope scaling": (rope.get("rope_type", rope.get("type", "default")), ["default", "llama3"]),
        "partial_rotary_factor": ((config | rope).get("partial_rotary_factor", 1), [1]),
        "rope_interleaved": (config.get("rope_interleaved", False), [False]),
        "quantization_config": (config.get("quantization_config"), [None]),
    }
    for what, (value, known) in variants.items():
        if value not in known:
            raise Unsupported(
                f"the {what} {value!r} is not implemented (only {' and '.join(map(repr, known))}); "
                ".tensors and .weight_errors() work for any model"
            )


def as_gguf(file: TensorFile, folder: Path, name: str) -> TensorFile:
    """The checkpoint under GGUF's tensor names, row order and metadata."""
    config, saved = read_json(folder / "config.json"), read_json(folder / "tokenizer.json")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if config:
        _check_variant(config, rope)
    if not (config and saved):
        raise MissingFile(f"running the model needs config.json and tokenizer.json in {folder}")
    heads, base = config["num_attention_heads"], (config | rope).get("rope_theta", 10000)
    shared_heads = config.get("num_key_value_heads") or heads
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    sizes = {
        "block_count": config["num_hidden_layers"],
        "context_length": config.get("max_position_embeddings", 2048),
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": shared_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        "rope.dimension_count": head_size,
        "rope.freq_base": float(base),
    }
    settings = read_json(folder / "tokenizer_config.json")
    if (template := folder / "chat_template.jinja").is_file():
        settings["chat_template"] = template.read_text("utf-8-sig")
    metadata = {"general.architecture": "llama", "general.name": name}
    metadata |= {f"llama.{key}": value for key, value in sizes.items()}
    metadata |= tokenizer.describe(saved, settings, config)

    entries, is_tied = {}, config.get("tie_word_embeddings")
    for old, entry in file.entries.items():
        layer, part, kind = match.groups() if (match := _NAME.fullmatch(old)) else (None, old, "")
        if kind == "inv_freq":
            continue
        if count := {"self_attn.q_proj": heads, "self_attn.k_proj": shared_heads}.get(part):
            entry = entry._replace(read=functools.partial(_paired, entry, count))
        prefix = "" if layer is None else f"blk.{layer}."
        entries[f"{prefix}{_NAMES[part]}.{kind}" if part in _NAMES else old] = entry
    if is_tied and (head := entries.pop("output.weight", None)):
        entries.setdefault("token_embd.weight", head)  # writers keep either name, or both
    if "output.weight" not in entries and not is_tied:
        raise BadFile(f"{folder} has no lm_head.weight, and its config does not tie the embedding")
    if "llama3" in (rope.get("rope_type"), rope.get("type")):
        divisors = _llama3_divisors(rope, base, head_size)
        entries["rope_freqs.weight"] = Entry(divisors.dtype, divisors.shape, lambda: divisors)
    return TensorFile("gguf", entries, metadata)
