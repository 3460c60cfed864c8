"""Record tosa.npz: `python -m golden.make_tosa`, from tests/, after `pip install tosa-tools`.

Each case is a one-operator TOSA 1.0 graph, and its expected value is the reference model's.
"""

import ml_dtypes
import numpy as np
import tosa_tools.tosa_serializer as ts

from golden import FOLDER, NPY_FILES, NPY_VALUES, SEED, Case, write
from golden.tosa_model import PRODUCER, TYPES, dtype, run, run_to_npy

BITS = {"int4": 4, "int8": 8, "int16": 16, "int32": 32, "int48": 48}
NARROW_FLOATS = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4m3": ml_dtypes.float8_e4m3fn,
    "fp8e5m2": ml_dtypes.float8_e5m2,
}
# The types of the input, the weight, the accumulator and the output.
CONVOLUTIONS = [
    "int8 int8 int32 int32",
    "int16 int8 int48 int48",
    "int8 int4 int32 int32",
    "fp32 fp32 fp32 fp32",
]
NARROW_CONVOLUTIONS = [
    "fp16 fp16 fp32 fp16",
    "bf16 bf16 fp32 bf16",
    "fp8e4m3 fp8e4m3 fp16 fp16",
    "fp8e5m2 fp8e5m2 fp16 fp16",
]


class Maker:
    def __init__(self):
        self.rng, self.cases, self.count = np.random.default_rng(SEED), {}, {}

    def between(self, lo, hi):
        return int(self.rng.integers(lo, hi + 1))

    def shape(self, *ranges):
        return [self.between(*r) for r in ranges]

    def values(self, kind, shape, bits=None):
        """Random values; about one integer in eight is an end of the range."""
        if kind == "fp32":
            return kind, self.rng.standard_normal(shape).astype("f4")
        if kind in NARROW_FLOATS:
            values = self.rng.standard_normal(shape).astype(NARROW_FLOATS[kind])
            return kind, values.view(TYPES[kind][0])
        half = 1 << ((bits or BITS[kind]) - 1)
        x = self.rng.integers(-half, half, shape)
        x = np.where(self.rng.random(shape) < 0.125, self.rng.choice([-half, half - 1], shape), x)
        return kind, x.astype(TYPES[kind][0])

    def zero_point(self, kind):
        """TOSA allows a non-zero zero point for int8 only."""
        value = (self.between(-128, 127) or 5) if kind == "int8" else 0
        return kind, np.array([value], TYPES[kind][0])

    def case(self, label, op, attribute, attrs, inputs, out_type, out_shape):
        output = run(op, attribute, inputs, out_type, out_shape)
        stem = f"{op.lower()}_{label}"
        index = self.count[stem] = self.count.get(stem, -1) + 1
        meta = {
            "op": op,
            "attrs": attrs,
            "types": {**{k: v[0] for k, v in inputs.items()}, "output": out_type},
            "producer": f"{PRODUCER}, graph version 1.0",
        }
        arrays = {name: array for name, (_, array) in inputs.items()}
        self.cases[f"{stem}_{index}"] = Case(meta, output=output, **arrays)

    def window(self, rank, variant):
        """Variant 0 has unit strides; later ones have strides, dilation and uneven padding."""
        axes = []
        while len(axes) < rank:
            k, o = self.between(1 if variant > 2 else 2, 3), self.between(2, 5 if rank == 2 else 3)
            s, d, lo, hi = (
                (1, 1, 0, 0)
                if variant == 0
                else self.shape((1, 3), (1, 3 if rank == 2 else 2), (0, 2), (0, 2))
            )
            # TOSA wants the stride to divide exactly.
            size = (o - 1) * s + (k - 1) * d + 1 - lo - hi
            first = variant > 0 and not axes
            if 2 <= size <= (11 if rank == 2 else 6) and not (
                first and (lo == hi or (s, d)[variant % 2] == 1)
            ):
                axes.append((size, k, o, s, d, lo, hi))
        size, k, o, s, d, lo, hi = map(list, zip(*axes, strict=True))
        return (
            size,
            k,
            o,
            {
                "pad": [p for pair in zip(lo, hi, strict=True) for p in pair],
                "stride": s,
                "dilation": d,
            },
        )

    def convolutions(self, types):
        for x, w, acc, out in map(str.split, types):
            for form in ["conv2d", "conv3d", "m1", "m2", "transpose"]:
                for variant in range(4 if x == w == "int8" else 3):
                    n, c, oc = (
                        self.between(1, 2),
                        int(self.rng.choice([3, 5, 7])),
                        int(self.rng.choice([3, 5, 9])),
                    )
                    if variant == 3 and form != "conv3d":
                        c = int(self.rng.choice([17, 19, 33]))
                    size, k, o, attrs = self.window(3 if form == "conv3d" else 2, variant)
                    label, w_shape = f"{x}_{w}", [oc, *k, c]
                    op, name = ("CONV3D", "Conv3d") if form == "conv3d" else ("CONV2D", "Conv2d")
                    if form in ("m1", "m2"):
                        op, name, label = "DEPTHWISE_CONV2D", "DepthwiseConv2d", f"{label}_{form}"
                        w_shape, oc = [*k, c, int(form[1])], c * int(form[1])
                    if form == "transpose":
                        op, name, size = (
                            "TRANSPOSE_CONV2D",
                            "TransposeConv2d",
                            self.shape((3, 5), (3, 5)),
                        )
                        pad = [
                            self.between(max(1 - k[i // 2], -1), 2) if variant else 0
                            for i in range(4)
                        ]
                        if variant == 2:
                            pad[0], pad[3] = -1, -1
                        attrs = {"out_pad": pad, "stride": attrs["stride"]}
                        o = [
                            (size[i] - 1) * attrs["stride"][i] + pad[2 * i] + pad[2 * i + 1] + k[i]
                            for i in range(2)
                        ]
                    inputs = {
                        "input": self.values(x, [n, *size, c]),
                        "weight": self.values(w, w_shape),
                        "bias": self.values(
                            out, [1 if variant == 3 else oc], 40 if acc == "int48" else 18
                        ),
                        "input_zp": self.zero_point(x),
                        "weight_zp": self.zero_point(w),
                    }
                    self.case(
                        label,
                        op,
                        (name, *attrs.values(), False, dtype(acc)),
                        {**attrs, "acc_type": acc},
                        inputs,
                        out,
                        [n, *o, oc],
                    )

    def matmuls(self):
        for kind, acc in [("int8", "int32"), ("int16", "int48"), ("fp32", "fp32")]:
            for depth in [(1, 3), (15, 35), (65, 130)]:
                n, h, c, w = self.shape((1, 2), (1, 9), depth, (3, 11))
                inputs = {
                    "a": self.values(kind, [n, h, c]),
                    "b": self.values(kind, [n, c, w]),
                    "a_zp": self.zero_point(kind),
                    "b_zp": self.zero_point(kind),
                }
                self.case(f"{kind}_{kind}", "MATMUL", ("MatMul",), {}, inputs, acc, [n, h, w])

    def rescale(self, src, dst, scale32, mode, per_channel, ties):
        shape = self.shape((2, 3), (9, 15), (5, 9))
        channels = shape[-1] if per_channel else 1
        top = 30 if scale32 else 14
        bits = {"int8": 8, "int16": 16, "int32": 20 if dst != "int32" else 30, "int48": 36}[src]
        drop = max(bits - BITS[dst], 0) + self.rng.integers(0, 3, channels) + (2 if ties else 0)
        shift = (top + drop).astype("i1")
        multiplier = (
            np.full(channels, 1 << top) if ties else self.rng.integers(1 << top, 2 << top, channels)
        )
        x, zp = self.values(src, shape, bits)[1].astype("i8"), self.zero_point(src)
        if ties:  # exact halves of an output step and their two neighbours
            x = ((x >> drop) << drop) + (1 << (drop - 1)) + self.rng.integers(-1, 2, shape)
        attrs = {
            "scale32": scale32,
            "rounding_mode": mode,
            "per_channel": per_channel,
            "input_unsigned": False,
            "output_unsigned": False,
        }
        m_type = "int32" if scale32 else "int16"
        inputs = {
            "input": (src, x.astype(TYPES[src][0])),
            "multiplier": (m_type, multiplier.astype(TYPES[m_type][0])),
            "shift": ("int8", shift),
            "input_zp": zp,
            "output_zp": self.zero_point(dst),
        }
        label = f"{src}_{dst}_{'s32' if scale32 else 's16'}_{mode[:6].lower()}" + "_ties" * ties
        self.case(
            label,
            "RESCALE",
            ("Rescale", scale32, getattr(ts.RoundingMode, mode), per_channel, False, False),
            attrs,
            inputs,
            dst,
            shape,
        )

    def rescales(self):
        for mode in ["SINGLE_ROUND", "DOUBLE_ROUND"]:
            for per_channel in [False, True]:
                for src, dst in [
                    ("int32", "int8"),
                    ("int32", "int16"),
                    ("int32", "int32"),
                    ("int8", "int8"),
                    ("int16", "int8"),
                ]:
                    self.rescale(src, dst, True, mode, per_channel, False)
                self.rescale("int32", "int8", True, mode, per_channel, True)
                self.rescale("int32", "int32", True, mode, per_channel, True)
        for src, dst in [("int48", "int16"), ("int32", "int8")]:
            self.rescale(src, dst, False, "SINGLE_ROUND", False, True)
            self.rescale(src, dst, False, "SINGLE_ROUND", True, False)

    def elementwise(self):
        def shapes():
            full = self.shape((2, 4), (5, 9), (7, 13))
            other = list(full)
            other[self.between(0, 2)] = 1
            return full, other

        for kind, shift, bits in [
            ("int8", 0, 8),
            ("int16", 0, 16),
            ("int32", 0, 16),
            ("int32", 0, 32),
            ("int32", 1, 8),
            ("int32", 2, 12),
            ("int32", self.between(9, 20), 20),
            ("int32", 32, 32),
        ]:
            full, other = shapes()
            inputs = {
                "input1": self.values(kind, full, bits),
                "input2": self.values(kind, other, bits),
                "shift": ("int8", np.array([shift], "i1")),
            }
            self.case(kind, "MUL", ("Mul",), {}, inputs, "int32", full)
        for kind in ["int8", "int16", "int32"]:
            for rounding in [False, True]:
                full, other = shapes()
                amounts = self.rng.permutation(np.arange(np.prod(other)) % BITS[kind]).reshape(
                    other
                )
                inputs = {
                    "input1": self.values(kind, full),
                    "input2": (kind, amounts.astype(TYPES[kind][0])),
                }
                self.case(
                    kind,
                    "ARITHMETIC_RIGHT_SHIFT",
                    ("ArithmeticRightShift", rounding),
                    {"round": rounding},
                    inputs,
                    kind,
                    full,
                )
        for a_bits, b_bits in [(8, 4), (32, 10), (32, 32)]:
            full, other = shapes()
            a, b = self.values("int32", full, a_bits), self.values("int32", other, b_bits)
            # x / 0 and INT_MIN / -1 are undefined.
            b[1][(b[1] == 0) | ((b[1] == -1) & (a_bits == 32))] = 3
            self.case("int32", "INTDIV", ("IntDiv",), {}, {"input1": a, "input2": b}, "int32", full)
        every = (
            self.rng.permutation(np.arange(-128, 128))
            .astype("i1")
            .reshape(1 << self.between(1, 5), -1)
        )
        self.case(
            "int8",
            "TABLE",
            ("Table",),
            {},
            {"input1": ("int8", every), "table": self.values("int8", [256])},
            "int8",
            every.shape,
        )
        curve = np.round(np.tanh(np.linspace(-1, 1, 513) * self.rng.uniform(2, 5)) * 32767).astype(
            "i2"
        )
        for table in [("int16", curve), self.values("int16", [513], 15)]:
            shape = self.shape((17, 25), (17, 25))
            self.case(
                "int16",
                "TABLE",
                ("Table",),
                {},
                {"input1": self.values("int16", shape), "table": table},
                "int32",
                shape,
            )

    def casts(self):

        for kind in [*NARROW_FLOATS, "int8", "int16", "int32"]:
            if kind in NARROW_FLOATS:
                largest = int(
                    np.array(ml_dtypes.finfo(NARROW_FLOATS[kind]).max).view(TYPES[kind][0])
                )
                codes = (
                    np.arange(largest)
                    if largest < 256
                    else np.r_[0:4, self.rng.integers(0, largest, 100), largest - 1]
                )
                lo, hi = (
                    c.astype(TYPES[kind][0]).view(NARROW_FLOATS[kind]).astype("f8")
                    for c in (codes, codes + 1)
                )
                overflow_tie = hi[-1] + (hi[-1] - lo[-1]) / 2
                points = np.r_[hi, (lo + hi) / 2, overflow_tie]
            else:
                half = 2.0 ** (BITS[kind] - 1)
                points = np.r_[
                    np.arange(0, 130) + 0.5,
                    self.rng.integers(0, min(half, 2**22), 40) + 0.5,
                    half + np.arange(-3, 3) / 2,
                ]
            points = points.astype("f4")
            noise = self.rng.standard_normal(self.between(60, 120))
            x = np.r_[
                points,
                np.nextafter(points, np.float32(0)),
                np.nextafter(points, np.float32(np.inf)),
                noise * 10 ** self.rng.uniform(-6, 6, noise.size),
                0,
                1e-45,
                1e-39,
                1e10,
                3.4028234e38,
                np.inf,
            ].astype("f4")
            x = np.r_[
                x, -x, np.full(int(kind in NARROW_FLOATS), np.nan, "f4")
            ]  # NaN to integer is undefined
            self.case(f"fp32_{kind}", "CAST", ("Cast",), {}, {"input": ("fp32", x)}, kind, x.shape)
        for kind in ["fp8e4m3", "fp8e5m2"]:
            x = self.rng.permutation(256).astype("u1").reshape(1 << self.between(1, 5), -1)
            self.case(f"{kind}_fp32", "CAST", ("Cast",), {}, {"input": (kind, x)}, "fp32", x.shape)

    def npy_samples(self):
        """Files exactly as the model writes them, and the values they hold."""
        shape, files, held = self.shape((2, 3), (3, 7)), {}, {}
        for kind in ["fp16", "bf16", "fp8e4m3", "fp8e5m2"]:
            x = self.values("fp32", shape)
            files[kind] = run_to_npy("CAST", ("Cast",), {"input": x}, kind, shape)
            bits = run("CAST", ("Cast",), {"input": x}, kind, shape)
            held[kind] = run("CAST", ("Cast",), {"input": (kind, bits)}, "fp32", shape)
        for kind in ["int4", "int48", "bool"]:
            x = (kind, self.rng.random(shape) < 0.5) if kind == "bool" else self.values(kind, shape)
            files[kind] = run_to_npy("IDENTITY", ("Identity",), {"input1": x}, kind, shape)
            held[kind] = x[1]
        meta = {"descr": {k: TYPES[k][1] for k in held}, "producer": PRODUCER}
        self.cases[NPY_VALUES] = Case(meta, **held)
        self.cases[NPY_FILES] = Case({}, **{k: np.frombuffer(v, "u1") for k, v in files.items()})


if __name__ == "__main__":
    maker = Maker()
    maker.convolutions(CONVOLUTIONS)
    maker.matmuls()
    maker.rescales()
    maker.elementwise()
    maker.casts()
    maker.npy_samples()
    maker.convolutions(NARROW_CONVOLUTIONS)
    write(FOLDER / "tosa.npz", maker.cases)
