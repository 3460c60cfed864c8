"""float32 activations times weights in a block format. Shapes are M x N x K."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.board import Case, Row, Variant, normal, side, with_matrix_units
from benchmarks.formats import ALL, COMMON, encoded_rows
from benchmarks.products import (
    BOUNDS,
    label,
    openblas,
    product_error,
    repeat_rows,
    torch_float32,
)


@side("toolkit")
def ours(d):
    import toolkit as tk

    x = tk.asarray(d.x)
    w = tk.frombuffer(repeat_rows(d.blocks, d.n), d.format, (d.n, d.x.shape[1])).T
    yield Variant("ours", lambda: tk.matmul(x, w, precision=d.precision))


@side("ggml")
def ggml(d):
    from benchmarks.peers.ggml import Format

    for layout, run in Format(d.format).products(d.x, repeat_rows(d.blocks, d.n), d.threads):
        yield Variant(f"ggml {layout}", run)


@side("numpy")
def decode_then_numpy(d):
    from benchmarks.peers.ggml import Format

    form, blocks, w = Format(d.format), repeat_rows(d.blocks, d.n), repeat_rows(d.w, d.n)
    whole = form.decoder(blocks, w)
    parts = list(map(form.decoder, *(np.array_split(a, d.threads) for a in (blocks, w))))
    pool = ThreadPoolExecutor(d.threads)

    def threaded():
        list(pool.map(lambda decode: decode(), parts))
        return d.x @ w.T

    yield Variant("decode, numpy", lambda: d.x @ whole().T)
    yield Variant("threaded decode, numpy", threaded)


def case(name, shape, target, precision="fast", peers=(ggml,), quick=True, **options):
    m, n, k = shape

    def prepare():
        x, (blocks, w) = normal(m, k), encoded_rows(name, k)
        inputs = dict(x=x, blocks=blocks, w=w, n=n, format=name, precision=precision)
        return inputs, product_error(x, w, n)

    return Case(
        f"{name} {label(shape)}",
        prepare,
        ours,
        peers,
        target,
        tolerance=BOUNDS[precision],
        peer_tolerance=2 * BOUNDS[precision],
        work=2 * m * n * k,
        group=name,
        quick=quick and name in COMMON,
        **options,
    )


def grid(for_all, for_common):
    """Every format meets a few shapes. The common ones meet more, where their blocks fit K."""
    for name in ALL:
        for shape in for_all + (for_common if name in COMMON else []):
            if shape[2] % 256 == 0 or not name.endswith("_k"):
                yield name, shape


def batches():
    for name, shape in grid(
        [(64, 2048, 2048), (300, 1536, 768)], [(128, 1536, 576), (512, 4096, 4096)]
    ):
        yield case(name, shape, with_matrix_units(1.8), quick=shape[1] < 4096)


def small_batches():
    for name, shape in grid(
        [(8, 2048, 2048)], [(2, 4096, 4096), (4, 1536, 576), (16, 3072, 768), (47, 2048, 2048)]
    ):
        yield case(name, shape, with_matrix_units(1.3) if shape[0] >= 16 else 1.3)


def single_rows():
    for name, shape in grid([(1, 4096, 4096)], [(1, 576, 576), (1, 1536, 576), (1, 576, 1536)]):
        yield case(name, shape, 1.15)
    for name, n, row_bytes in [
        ("q4_0", 131072, 2304),
        ("q8_0", 69632, 4352),
        ("q4_k", 131072, 2304),
    ]:
        yield case(name, (1, n, 4096), None, traffic=n * row_bytes, quick=name == "q4_0")


def exact():
    for name, shape in grid([], [(1, 576, 1536), (1, 4096, 4096)]):
        yield case(name, shape, 3, "highest", [decode_then_numpy])
    for name, shape in grid([], [(64, 2048, 2048), (300, 1536, 768)]):
        yield case(name, shape, 0.9, "highest", [openblas, torch_float32], quick=shape[0] == 64)


ROWS = [
    Row(
        "block-batch",
        'Block weights, "fast", M of 64 or more',
        "GFLOP/s",
        list(batches()),
        with_matrix_units(2.5),
    ),
    Row(
        "block-small-batch",
        'Block weights, "fast", M from 2 to 63',
        "GFLOP/s",
        list(small_batches()),
    ),
    Row("block-vector", 'Block weights, "fast", M = 1', "GFLOP/s", list(single_rows())),
    Row("block-highest", 'Block weights, "highest"', "GFLOP/s", list(exact())),
]
