"""Cut the weight slices and sample inputs in this folder from the published models.

pip install torch transformers scikit-image && python data/cut.py
"""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import skimage
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

FOLDER = Path(__file__).parent
TOKENS = 128


def language_model(repository, layers):
    """`layers` maps our name to the module's name and the number of rows to keep."""
    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(repository)(" ".join(topics["objects"].split())).input_ids
    arrays = {}
    for name, (path, rows) in layers.items():
        module = model.get_submodule(path)
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        arrays[f"{name}.weight"] = weight[:rows]

        def capture(_, inputs, name=name):
            # The first position collects attention, and its activations are not typical.
            arrays[f"{name}.input"] = inputs[0][0, 1:]

        module.register_forward_pre_hook(capture)
    model(torch.tensor([ids[: TOKENS + 1]]))
    return arrays


def resnet18():
    """The network's first layers, with each batch normalisation folded into its convolution."""
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    arrays = {}

    def conv(name, x, stride=1, keep=True):
        norm = name.replace("conv", "bn")
        scale = stored[f"{norm}.weight"] / (stored[f"{norm}.running_var"] + 1e-5).sqrt()
        weight = stored[f"{name}.weight"] * scale[:, None, None, None]
        bias = stored[f"{norm}.bias"] - stored[f"{norm}.running_mean"] * scale
        if keep:
            arrays[f"{name}.weight"] = weight.permute(0, 2, 3, 1)
            arrays[f"{name}.bias"] = bias
            arrays[f"{name}.input"] = x.permute(0, 2, 3, 1)
        return F.conv2d(x, weight, bias, stride, padding=weight.shape[-1] // 2)

    photo = skimage.transform.resize(skimage.data.astronaut(), (112, 112))
    photo = (photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = torch.tensor(photo, dtype=torch.float32).permute(2, 0, 1)[None]
    x = F.max_pool2d(conv("conv1", x, stride=2).relu(), 3, stride=2, padding=1)
    for block in ["layer1.0", "layer1.1"]:
        inner = conv(f"{block}.conv1", x, keep=block == "layer1.0").relu()
        x = (x + conv(f"{block}.conv2", inner, keep=False)).relu()
    conv("layer2.0.conv1", x, stride=2)
    return arrays


def save(name, arrays):
    halves = {key: value.half().contiguous().numpy() for key, value in sorted(arrays.items())}
    np.savez_compressed(FOLDER / f"{name}.npz", **halves)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    smollm2 = {
        "down_proj": ("model.layers.15.mlp.down_proj", 512),
        "gate_proj": ("model.layers.15.mlp.gate_proj", 256),
        "v_proj": ("model.layers.15.self_attn.v_proj", 192),
    }
    distilgpt2 = {
        "c_fc": ("transformer.h.3.mlp.c_fc", 512),
        "c_proj": ("transformer.h.3.attn.c_proj", 256),
    }
    save("smollm2", language_model("HuggingFaceTB/SmolLM2-135M-Instruct", smollm2))
    save("distilgpt2", language_model("distilbert/distilgpt2", distilgpt2))
    save("resnet18", resnet18())
