"""float32 products on PoCL, with the operands already on the device. Shapes are M x N x K."""

from functools import partial

import numpy as np

from benchmarks.board import Case, Row, Variant, normal, side
from benchmarks.products import BOUNDS, DISTINCT_ROWS, label, openblas, product_error, repeat_rows

# Squares; layers of SmolLM2, GPT-2 and ResNet-50; primes; a few rows; tall and thin.
SHAPES = [
    (1024, 1024, 1024), (256, 1536, 576), (2048, 2048, 2048), (128, 768, 3072), (3136, 256, 64),
    (331, 1009, 773), (16, 3072, 768), (12544, 24, 96),
]  # fmt: skip


def pocl():
    """PoCL's device, and its place among all. Started by us, it pins the peer's threads too."""
    from toolkit.backends.opencl import drivers

    for index, device in enumerate(drivers.hardware()):
        if device.platform.name == "Portable Computing Language":
            return device, index
    raise RuntimeError("PoCL is not installed")


@side("toolkit")
def ours(d):
    import toolkit as tk
    from toolkit.backends.opencl import memory

    x, w = (tk.asarray(a, device=f"opencl:{pocl()[1]}") for a in (d.x, repeat_rows(d.w, d.n)))
    columns = w.T

    def run():
        product = tk.matmul(x, columns)
        memory.synchronize(product.device)
        return product

    yield Variant("ours", run)


@side("clblast")
def clblast(d):
    from benchmarks.peers.clblast import Gemm

    gemm = Gemm(pocl()[0], d.x, np.ascontiguousarray(repeat_rows(d.w, d.n).T))
    for number, config in enumerate(gemm.configs):
        yield Variant(f"CLBlast config {number}", partial(gemm.run, config), gemm.take_product)


def case(shape, peer, target):
    m, n, k = shape

    def prepare():
        x, w = normal(m, k), normal(DISTINCT_ROWS, k)
        return dict(x=x, w=w, n=n), product_error(x, w, n)

    name, work = f"float32 {label(shape)}", 2 * m * n * k
    return Case(
        name, prepare, ours, [peer], target, BOUNDS["highest"], work=work, quick=shape in SHAPES[:2]
    )


ROWS = [
    Row(
        "opencl-clblast",
        "OpenCL on PoCL, against CLBlast",
        "GFLOP/s",
        [case(shape, clblast, 2) for shape in SHAPES],
    ),
    Row(
        "opencl-openblas",
        "OpenCL on PoCL, against OpenBLAS",
        "GFLOP/s",
        [case(shape, openblas, 0.9) for shape in SHAPES],
    ),
]
