"""Record transformers' tokens and logits for the tiny Llama checkpoints. Needs torch."""

import tempfile
from pathlib import Path

import tiny_llama
import torch
import transformers

from golden import FOLDER, Case, write

KEPT = [0, 1, 2, 60, 127, 128, 129, -1]  # positions, on both sides of a run of queries


def record(changes):
    with tempfile.TemporaryDirectory() as folder:
        tiny_llama.write(Path(folder), **changes)
        model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
        tokens, seen = tokenizer(tiny_llama.TEXT * 3, return_tensors="pt").input_ids, []
        down = model.model.layers[1].mlp.down_proj
        down.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
        with torch.no_grad():
            logits = model(tokens).logits
    arrays = {"tokens": tokens[0], "logits": logits[0, KEPT], "down_input": seen[0][0, KEPT]}
    return Case({"positions": KEPT}, **{key: array.numpy() for key, array in arrays.items()})


if __name__ == "__main__":
    recorded = {name: record(changes) for name, changes in tiny_llama.VARIANTS.items()}
    write(FOLDER / "transformers.npz", recorded)
    print("transformers", transformers.__version__, "torch", torch.__version__)
