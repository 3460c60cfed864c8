"""The memory bandwidth, measured in the same rounds as a case that memory binds."""

import numpy as np

from benchmarks.board import Variant, side

BYTES = 1 << 29


@side("torch")
def torch_probe(d):
    import torch

    x = torch.ones(BYTES // 4)
    yield Variant("sum", x.sum)
    if getattr(d, "writes", False):
        yield Variant("update", x[: len(x) // 2].neg_)


@side("numpy")
def numpy_probe(d):
    # Reading several rows at once can be faster than reading one stream.
    matrix = np.ones((BYTES // 4 // 4096, 4096), np.float32)
    yield Variant("gemv", lambda: matrix @ matrix[0])


PROBES = [torch_probe, numpy_probe]
