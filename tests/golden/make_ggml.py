"""Record ggml.npz: `python -m golden.make_ggml LIB_DIR`, from tests/.

LIB_DIR holds libggml-base.so and libggml-cpu.so. Every expected value comes from them.
"""

import ctypes
import sys
from pathlib import Path

import numpy as np

from golden import FOLDER, SEED, Case, write

ROW_FN = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
TYPE_COUNT = 42
# Byte offsets of the fp16 fields of a block; everything else in it may be any byte.
FP16_FIELDS = {"q2_K": [80, 82], "q3_K": [108], "q6_K": [208], "tq1_0": [52], "tq2_0": [64]}
FP16_FIELDS |= {name: [0, 2] for name in ["q4_1", "q5_1", "q4_K", "q5_K"]}
FP16_FIELDS |= {name: [] for name in ["iq1_m", "mxfp4", "nvfp4", "q8_K"]}


class Traits(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("block", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("size", ctypes.c_size_t),
        ("quantized", ctypes.c_bool),
        ("to_float", ctypes.c_void_p),
        ("from_float_ref", ctypes.c_void_p),
    ]


def load(folder):
    base, cpu = (
        ctypes.CDLL(folder / f"libggml-{n}.so", ctypes.RTLD_GLOBAL) for n in ("base", "cpu")
    )
    base.ggml_get_type_traits.restype = ctypes.POINTER(Traits)
    base.ggml_version.restype = base.ggml_commit.restype = ctypes.c_char_p
    base.ggml_quantize_requires_imatrix.restype = base.ggml_validate_row_data.restype = (
        ctypes.c_bool
    )
    base.ggml_validate_row_data.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t]
    base.ggml_quantize_chunk.restype = ctypes.c_size_t
    base.ggml_quantize_chunk.argtypes = [
        ctypes.c_int,
        ctypes.c_void_p,
        ctypes.c_void_p,
        ctypes.c_int64,
        ctypes.c_int64,
        ctypes.c_int64,
        ctypes.c_void_p,
    ]
    cpu.ggml_cpu_init()
    return base


def tie_row(rng, name, n, block):
    """Values on half steps; each block's pinned extremes make its step a power of two."""
    if name in ("mxfp4", "nvfp4"):
        block = 32 if name == "mxfp4" else 16
        levels = np.array([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])
    else:
        lo, hi = {
            "q4_1": (-3, 12),
            "q5_0": (-16, 15),
            "q5_1": (-7, 24),
            "q8_0": (-127, 127),
            "q8_1": (-127, 127),
            "q8_K": (-127, 126),
            "q6_K": (-32, 31),
            "q5_K": (-16, 15),
            "q3_K": (-4, 3),
            "q2_K": (-1, 2),
            "tq1_0": (-1, 1),
            "tq2_0": (-1, 1),
            "q1_0": (-1, 1),
        }.get(name, (-8, 7))
        levels, block = np.arange(lo, hi + 1.0), min(block, 32)
    x = rng.choice(np.r_[(levels[1:] + levels[:-1]) / 2, 0.0], (n // block, block))
    x[:, 0], x[:, 1] = levels[0], levels[-1]
    return rng.permuted(x, axis=1).ravel() * 2.0 ** int(rng.integers(-4, 2))


def input_rows(rng, name, n, block):
    rows = {
        "normal": rng.standard_normal(n),
        "heavy_tailed": rng.standard_t(2, n),
        "zero": np.zeros(n),
        "constant": np.full(n, rng.uniform(0.2, 2) * rng.choice([-1, 1])),
        "tiny": rng.standard_normal(n) * 1e-8,
        "large": rng.standard_normal(n) * 1e4,
        "ties": tie_row(rng, name, n, block),
        "positive": rng.uniform(0.5, 1.5, n),
    }
    return list(rows), np.array(list(rows.values()), "f4")


def random_blocks(rng, name, count, size):
    """Random bytes, with finite scales of either sign (the first block's are fp16 subnormals)."""
    data = rng.integers(0, 256, (count, size), dtype="u1")

    def scales():
        x = rng.standard_normal(count) * 2.0 ** rng.integers(-10, 3, count)
        x[0] = rng.integers(1, 1024) * 2.0**-24
        return x.astype("<f2")

    for at in FP16_FIELDS.get(name, [0]):
        data[:, at : at + 2] = scales().view("u1").reshape(-1, 2)
    if name == "iq1_m":  # its scale is spread over the top nibbles of the last four words
        bits = scales().view("<u2")
        for i in range(4):
            data[:, 49 + 2 * i] = (data[:, 49 + 2 * i] & 15) | (((bits >> 4 * i) & 15) << 4).astype(
                "u1"
            )
    elif name == "mxfp4":
        data[:, 0] = np.r_[0, 1, 2, 252, rng.integers(0, 253, count - 4)]
    elif name == "nvfp4":
        data[:, :4] = rng.integers(0, 127, (count, 4))
    elif name == "tq1_0":  # only 243 (last four bytes: 81) of the byte values encode trits
        data[:, :48] = (rng.integers(0, 243, (count, 48)) * 256 + 242) // 243
        data[:, 48:52] = (rng.integers(0, 81, (count, 4)) * 3 * 256 + 242) // 243
    elif name == "q8_K":
        data[:, :4] = scales().astype("<f4").view("u1").reshape(-1, 4)
        data[:, 260:] = (
            data[:, 4:260].view("i1").reshape(count, 16, 16).sum(2).astype("<i2").view("u1")
        )
    return data


def main(folder):
    base, cases, n = load(folder), {}, 512
    for type_id in range(TYPE_COUNT):
        t = base.ggml_get_type_traits(type_id).contents
        if not t.quantized or not t.block:
            continue
        name, rng = t.name.decode(), np.random.default_rng([SEED, type_id])
        labels, x = input_rows(rng, name, n, t.block)
        encoded = np.zeros((len(x), n // t.block * t.size), "u1")
        imatrix = np.ones(n, "f4") if base.ggml_quantize_requires_imatrix(type_id) else None
        if name in (
            "q8_1",
            "q8_K",
        ):  # dot-product operands, which ggml_quantize_chunk does not take
            encoder = f"quantize_row_{name}_ref"
            ROW_FN((encoder, base))(x.ctypes.data, encoded.ctypes.data, x.size)
        else:
            encoder = "ggml_quantize_chunk"
            written = base.ggml_quantize_chunk(
                type_id,
                x.ctypes.data,
                encoded.ctypes.data,
                0,
                len(x),
                n,
                None if imatrix is None else imatrix.ctypes.data,
            )
            assert written == encoded.size
        arrays = {"input": x, "encoded": encoded}
        to_float = (
            ROW_FN(("dequantize_row_q8_K", base))
            if name == "q8_K"
            else t.to_float and ROW_FN(t.to_float)
        )
        if to_float:
            blocks = random_blocks(
                rng, name, (4096 if t.block == 256 else 1024) // t.block + n // 256, t.size
            )
            assert base.ggml_validate_row_data(type_id, blocks.ctypes.data, blocks.size), name
            arrays["random_blocks"] = blocks
            for key, data in [("decoded", encoded), ("random_decoded", blocks)]:
                y = arrays[key] = np.zeros((len(data), data.shape[1] // t.size * t.block), "f4")
                to_float(data.ctypes.data, y.ctypes.data, y.size)
        version, commit = base.ggml_version().decode(), base.ggml_commit().decode()
        meta = {
            "type": name,
            "type_id": type_id,
            "block_size": t.block,
            "block_bytes": t.size,
            "rows": labels,
            "encoder": encoder,
            "imatrix": None if imatrix is None else "ones",
            "producer": f"ggml {version} (commit {commit})",
        }
        cases[name.lower()] = Case(meta, **arrays)
    write(FOLDER / "ggml.npz", cases)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
