"""Encoding and decoding block formats, one thread against one thread."""

from pathlib import Path

import numpy as np

from benchmarks.board import Case, Row, Variant, normal, relative_error, side
from benchmarks.formats import ALL, CLOSED_FORM, SEARCHED, encoded_rows
from benchmarks.products import label, repeat_rows

SMOLLM2 = Path(__file__).parents[3] / "data/smollm2.npz"
WEIGHTS = {"smollm2": (512, 1536), "normal": (64, 4096)}
IN_CACHE = (128, 1024)


@side("toolkit")
def our_encoder(d):
    import toolkit as tk

    def stored(tensor):
        return np.frombuffer(tensor.tobytes(), np.uint8).reshape(len(d.x), -1)

    yield Variant("ours", lambda: tk.quantize(d.x, d.format, effort=1), stored)


@side("ggml")
def ggml_encoder(d):
    from benchmarks.peers.ggml import Format

    yield Variant("ggml quantize_chunk", Format(d.format).encoder(d.x))


@side("ggml")
def ggml_from_float(d):
    from benchmarks.peers.ggml import Format

    yield Variant("ggml from_float", Format(d.format).from_float(d.x))


@side("toolkit")
def our_decoder(d):
    import toolkit as tk

    yield Variant("ours", tk.frombuffer(d.blocks, d.format, IN_CACHE).numpy)


@side("ggml")
def ggml_decoder(d):
    from benchmarks.peers.ggml import Format

    yield Variant("ggml to_float", Format(d.format).decoder(d.blocks))


def encoding(name, weights, target, peer=ggml_encoder, tolerance=1.0):
    """The error is the RMSE over that of ggml's own encoding, both as ggml decodes them."""
    shape = WEIGHTS[weights]

    def prepare():
        from benchmarks.peers.ggml import Format

        x = normal(*shape) if weights == "normal" else np.load(SMOLLM2)["down_proj.weight"]
        x, form = x.astype(np.float32), Format(name)
        theirs = relative_error(x, form.decoder(form.encoder(x)())())
        return dict(x=x, format=name), lambda got: relative_error(x, form.decoder(got)()) / theirs

    return Case(
        f"{name} {weights} {label(shape)}",
        prepare,
        our_encoder,
        [peer],
        target,
        tolerance,
        peer_tolerance=1.01,
        work=np.prod(shape),
        group=name,
        quick=weights == "smollm2",
    )


def decoding(name):
    def prepare():
        blocks, want = (repeat_rows(a, IN_CACHE[0]) for a in encoded_rows(name, IN_CACHE[1]))
        return dict(blocks=blocks, format=name), lambda got: relative_error(want, got)

    name_and_shape = f"{name} {label(IN_CACHE)}"
    return Case(
        name_and_shape,
        prepare,
        our_decoder,
        [ggml_decoder],
        1.0,
        work=np.prod(IN_CACHE),
        quick=True,
    )


# A native build of ggml fuses multiplies and adds, which moves a few codes that lie on ties.
SAME_RULE = 1 + 1e-5
ROWS = [
    Row(
        "encode-searched",
        "Encoding K and IQ4 formats at effort 1",
        "G weights/s",
        [encoding(name, weights, 4) for name in SEARCHED for weights in WEIGHTS],
        mean_target=10,
        threads=1,
    ),
    Row(
        "encode-closed-form",
        "Encoding formats that need no search",
        "G weights/s",
        [
            encoding(name, weights, 1, tolerance=SAME_RULE)
            for name in CLOSED_FORM
            for weights in WEIGHTS
        ],
        mean_target=4,
        threads=1,
    ),
    Row(
        "encode-activations",
        "Encoding q8_0, against ggml's vectorised routine",
        "G weights/s",
        [encoding("q8_0", weights, 1.2, ggml_from_float, SAME_RULE) for weights in WEIGHTS],
        threads=1,
    ),
    Row(
        "decode",
        "Decoding, in cache",
        "G weights/s",
        [decoding(name) for name in ALL],
        mean_target=3,
        threads=1,
    ),
]
