"""A tiny Llama checkpoint with seeded weights, laid out as Hugging Face lays one out."""

import json

import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 64,
    "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": 272, "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5, "rope_theta": 1000.0, "tie_word_embeddings": True,
}  # fmt: skip
LLAMA3_ROPE = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
VARIANTS = {"tied": {}, "llama3": {"tie_word_embeddings": False, "rope_scaling": LLAMA3_ROPE}}
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "e r", "o n", "1 2"]
TEXT = "In 1912 the tide ran thin on the outer marsh, and the heron's café shut.\n\n  Then: ça va?"


def tokenizer():
    """Byte-level BPE. Printable bytes stand for themselves, and the others count up from 256."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    alphabet = [chr(byte if byte in printable else next(others)) for byte in range(256)]
    tokens = ["<|end|>", *alphabet, *(merge.replace(" ", "") for merge in MERGES)]
    bytes_ = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<|end|>", "special": True, **flags}],
        "pre_tokenizer": bytes_,
        "decoder": bytes_,
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": MERGES},
    }


def weights(config):
    rng = np.random.RandomState(0)  # its stream is frozen, and recorded logits depend on it
    width, inner = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    block = {
        "self_attn.q_proj": (queries, width), "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width), "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner), "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }  # fmt: skip
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{part}": shape for part, shape in block.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]

    def random(shape):
        if len(shape) == 1:
            return np.exp(0.4 * rng.standard_normal(shape))
        return rng.standard_normal(shape) * rng.uniform(0.5, 1.5) / shape[1] ** 0.5

    return {f"{name}.weight": random(shape).astype("f2") for name, shape in shapes.items()}


def write(folder, **changes):
    config = CONFIG | changes
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights(config), folder / "model.safetensors", metadata={"format": "pt"})
    settings = {"bos_token": "<|end|>", "eos_token": "<|end|>"}
    for name, value in {
        "config": config,
        "tokenizer": tokenizer(),
        "tokenizer_config": settings,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder
