"""Record quantizers.npz: `python -m golden.make_quantizers LIB_DIR`, from tests/.

LIB_DIR holds a ggml that has q2_0. torch, torchao and bitsandbytes must be importable.
"""

import ctypes
import sys
from pathlib import Path

import numpy as np

from golden import FOLDER, SEED, Case, write
from golden.make_ggml import ROW_FN, input_rows, load, random_blocks

DATA = FOLDER.parents[1] / "data"
NAMES = [
    "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K",
    "iq4_nl", "iq4_xs",
]  # fmt: skip
Q2_0 = 42


def samples():
    """Weights to encode, each with the importance of its columns."""
    found = {}
    for file, layer in [("smollm2", "down_proj"), ("distilgpt2", "c_fc"), ("distilgpt2", "c_proj")]:
        with np.load(DATA / f"{file}.npz") as layers:
            w, x = (layers[f"{layer}.{part}"].astype("f4") for part in ("weight", "input"))
        found[layer] = w[:128], (x**2).mean(axis=0)
    rng = np.random.default_rng(SEED)
    uneven = rng.lognormal(size=1024).astype("f4")
    shifted = rng.standard_normal((64, 1024)) + 3 * rng.standard_normal((64, 32)).repeat(32, 1)
    for name, w in [("heavy_tailed", rng.standard_t(3, (64, 1024))), ("shifted", shifted)]:
        found[name] = w.astype("f4"), uneven
    return found


def rmse(got, want, importance=None):
    squares = (np.asarray(got, "f8") - want) ** 2
    return float(np.sqrt((squares if importance is None else squares * importance).mean()))


def _decoded(traits, blocks):
    values = np.zeros((len(blocks), blocks.shape[1] // traits.size * traits.block), "f4")
    ROW_FN(traits.to_float)(blocks.ctypes.data, values.ctypes.data, values.size)
    return values


def _encoded(base, type_id, x, importance=None):
    traits = base.ggml_get_type_traits(type_id).contents
    blocks = np.zeros((len(x), x.shape[1] // traits.block * traits.size), "u1")
    weights = None if importance is None else importance.ctypes.data
    base.ggml_quantize_chunk(type_id, x.ctypes.data, blocks.ctypes.data, 0, *x.shape, weights)
    return blocks, _decoded(traits, blocks)


def _ggml(folder):
    base, rng = load(folder), np.random.default_rng([SEED, Q2_0])
    producer = f"ggml {ctypes.string_at(base.ggml_version()).decode()}"
    traits = [base.ggml_get_type_traits(i).contents for i in range(Q2_0 + 1)]
    errors = {}
    for name in NAMES:
        type_id = [t.name for t in traits].index(name.encode())
        errors[name.lower()] = {
            sample: [rmse(_encoded(base, type_id, w, i)[1], w, i) for i in (None, importance)]
            for sample, (w, importance) in samples().items()
        }
    labels, x = input_rows(rng, "tq2_0", 512, traits[Q2_0].block)
    encoded, decoded = _encoded(base, Q2_0, x)
    blocks = random_blocks(rng, "q2_0", 18, traits[Q2_0].size)
    meta = dict(rows=labels, type_id=Q2_0, producer=producer)
    meta |= dict(block_size=traits[Q2_0].block, block_bytes=traits[Q2_0].size)
    arrays = dict(random_blocks=blocks, random_decoded=_decoded(traits[Q2_0], blocks))
    yield "q2_0", Case(meta, input=x, encoded=encoded, decoded=decoded, **arrays)
    yield "errors", Case(dict(rmse=errors, producer=producer))


def _torch():
    import bitsandbytes
    import torch
    import torchao
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    labels, x = input_rows(np.random.default_rng(SEED), "mxfp4", 512, 32)
    elements = {
        "mxfp8": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2,
        "mxfp6": "fp6_e2m3", "mxfp6_e3m2": "fp6_e3m2",
    }  # fmt: skip
    for name, element in elements.items():
        decoded = MXTensor.to_mx(torch.tensor(x), element, 32).dequantize(torch.float32)
        meta = dict(rows=labels, producer=f"torchao {torchao.__version__}")
        yield name, Case(meta, input=x, decoded=decoded.numpy())
    functional = bitsandbytes.functional
    stored = functional.quantize_4bit(torch.tensor(x), blocksize=64, quant_type="nf4")
    meta = dict(rows=labels, producer=f"bitsandbytes {bitsandbytes.__version__}")
    yield "nf4", Case(meta, input=x, decoded=functional.dequantize_4bit(*stored).numpy())


if __name__ == "__main__":
    write(FOLDER / "quantizers.npz", dict([*_ggml(Path(sys.argv[1])), *_torch()]))
