"""The block formats that ggml can multiply by, and weights that ggml encoded in them."""

import numpy as np

from benchmarks.board import normal
from benchmarks.install import PEERS
from benchmarks.products import DISTINCT_ROWS

CLOSED_FORM = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q1_0", "tq1_0", "tq2_0", "mxfp4", "nvfp4"]
SEARCHED = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]
CODEBOOK = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
ALL = CLOSED_FORM + SEARCHED + CODEBOOK
COMMON = ["q4_0", "q8_0", "q4_k", "q6_k"]


def encoded_rows(name, length):
    """Rows of normal weights as ggml's bytes, and their values."""
    from benchmarks.peers.ggml import Format

    form, path = Format(name), PEERS / "weights" / f"{name}.npy"
    if not path.exists():  # kept, because ggml needs seconds for a codebook format
        path.parent.mkdir(exist_ok=True)
        np.save(path, form.encoder(normal(64, 1024))())
    pool = np.load(path).reshape(-1, form.traits.size)
    chosen = np.random.default_rng(0).choice(pool, (DISTINCT_ROWS, length // form.traits.block))
    blocks = chosen.reshape(DISTINCT_ROWS, -1)
    return blocks, form.decoder(blocks)()
