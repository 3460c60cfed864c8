"""Record armnn.npz: `/usr/bin/python3 -m golden.make_armnn`, from tests/.

Needs Debian's python3-pyarmnn, libarmnn-cpuref-backend22, libarmnn-dev and g++.
Every expected value comes from Arm NN's CpuRef backend.
"""

import ctypes
import subprocess
import tempfile

import numpy as np
import pyarmnn as ann
from pyarmnn._generated.pyarmnn import Tensor as BufferTensor  # ann.Tensor cannot hold Boolean

from golden import FOLDER, SEED, Case, write

PRODUCER = f"Arm NN {ann.GetVersion()} (release 20.08) CpuRef"
NUMPY = {
    "QAsymmU8": "u1",
    "QAsymmS8": "i1",
    "QSymmS8": "i1",
    "QSymmS16": "i2",
    "Float32": "f4",
    "Boolean": "u1",
}
ARITHMETIC = ["Addition", "Subtraction", "Multiplication", "Division", "Maximum", "Minimum"]
COMPARISONS = ["Equal", "NotEqual", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"]
RUNTIME = ann.IRuntime(ann.CreationOptions())


def spec(kind, scale=None, offset=0):
    if kind in ("Float32", "Boolean"):
        return {"type": kind}
    return {"type": kind, "scale": float(np.float32(scale)), "offset": int(offset)}


def info(s, shape):
    return ann.TensorInfo(
        ann.TensorShape(tuple(int(n) for n in shape)),
        getattr(ann, "DataType_" + s["type"]),
        s.get("scale", 1.0),
        s.get("offset", 0),
    )


def run(op, inputs, out_spec):
    """Run one layer; `inputs` is a list of (spec, array)."""
    net, shape = ann.INetwork(), np.broadcast_shapes(*(x.shape for _, x in inputs))
    if op in COMPARISONS:
        descriptor = ann.ComparisonDescriptor()
        descriptor.m_Operation = getattr(ann, "ComparisonOperation_" + op)
        layer = net.AddComparisonLayer(descriptor)
    else:
        layer = getattr(net, f"Add{op}Layer")()
    for i, (s, x) in enumerate(inputs):
        slot = net.AddInputLayer(i).GetOutputSlot(0)
        slot.Connect(layer.GetInputSlot(i))
        slot.SetTensorInfo(info(s, x.shape))
    layer.GetOutputSlot(0).Connect(net.AddOutputLayer(0).GetInputSlot(0))
    layer.GetOutputSlot(0).SetTensorInfo(info(out_spec, shape))
    optimized, _ = ann.Optimize(
        net, [ann.BackendId("CpuRef")], RUNTIME.GetDeviceSpec(), ann.OptimizerOptions()
    )
    net_id, _ = RUNTIME.LoadNetwork(optimized)
    result = np.zeros(shape, NUMPY[out_spec["type"]])
    RUNTIME.EnqueueWorkload(
        net_id,
        [(i, ann.ConstTensor(info(s, x.shape), x.copy())) for i, (s, x) in enumerate(inputs)],
        [(0, BufferTensor(info(out_spec, shape), result.data))],
    )
    RUNTIME.UnloadNetwork(net_id)
    return result


class Maker:
    def __init__(self):
        self.rng, self.cases = np.random.default_rng(SEED), {}

    def between(self, lo, hi):
        return int(self.rng.integers(lo, hi + 1))

    def offset(self, kind):
        return {"QAsymmU8": 128 + self.between(-40, 40), "QAsymmS8": self.between(-40, 40)}.get(
            kind, 0
        )

    def values(self, kind, shape):
        if kind == "Float32":
            return self.rng.standard_normal(shape).astype("f4")
        limits = np.iinfo(NUMPY[kind])
        return self.rng.integers(limits.min, limits.max + 1, shape).astype(NUMPY[kind])

    def shapes(self, variant):
        full = [self.between(2, 3), self.between(2, 4), self.between(3, 6), self.between(5, 9)]
        if variant == "ties":  # both operands are broadcast
            return [full[0], 1, *full[2:]], [*full[:2], 1, full[3]]
        if variant == "general":
            other = [
                n if keep else 1
                for n, keep in zip(full, self.rng.permutation([1, 1, 1, 0]), strict=True)
            ]
            return (full, other) if self.between(0, 1) else (other, full)
        return ([full[2] * 3, full[3] * 2],) * 2

    def save(self, name, meta, **arrays):
        self.cases[name.lower()] = Case({**meta, "producer": PRODUCER}, **arrays)

    def binary(self, op, kind, variant):
        a, b = (self.values(kind, shape) for shape in self.shapes(variant))
        za, zb, zy = (self.offset(kind) for _ in range(3))
        half = 32768 if kind == "QSymmS16" else 128
        sa, sb = self.rng.uniform(0.01, 0.05, 2)
        if variant == "decimal":  # scales that float32 cannot hold, so results fall next to ties
            sa, sb = self.rng.choice([0.1, 0.3, 0.05], 2, replace=False)
        sy = {"Multiplication": sa * sb * half * 0.6, "Division": sa / sb * 8 / half}.get(
            op, max(sa, sb) * 1.2
        )
        if variant == "decimal":
            sy = {"Multiplication": sa * sb * 6, "Division": sa / sb * 2}.get(op, 2 * max(sa, sb))
        if variant == "ties":
            sa = 2.0 ** self.between(-6, -2)
            sb = sa * 2
            sy = {"Multiplication": sa * sb * 4, "Division": sa / sb}.get(op, sa * 2)
        if kind != "Float32" and variant != "general":
            if op in ("Multiplication", "Division"):
                b = (zb + self.rng.integers(-6, 7, b.shape)).astype(b.dtype)
            if op in COMPARISONS:  # a narrow range makes equal pairs common
                a, b = (
                    (z + self.rng.integers(-6, 7, x.shape)).astype(x.dtype)
                    for z, x in [(za, a), (zb, b)]
                )
        if op in COMPARISONS and variant == "general":  # real zeros, so that some pairs are equal
            a[self.rng.random(a.shape) < 0.3], b[self.rng.random(b.shape) < 0.3] = za, zb
        if op == "Division" and kind != "Float32" and variant != "byzero":
            b[b == zb] = zb + 2
        if variant == "byzero":  # no 0 / 0: quantizing its NaN trips an assertion in Arm NN
            b.flat[::2], a[a == za] = zb, za + 1
        if variant == "special":
            pool = np.array(
                [
                    0.0,
                    -0.0,
                    1,
                    -1,
                    np.inf,
                    -np.inf,
                    np.nan,
                    1e-45,
                    3e38,
                    self.rng.standard_normal(),
                ],
                "f4",
            )
            a, b = self.rng.permutation(pool)[:, None], self.rng.permutation(pool)[None, :]
        specs = {
            "a": spec(kind, sa, za),
            "b": spec(kind, sb, zb),
            "output": spec("Boolean" if op in COMPARISONS else kind, sy, zy),
        }
        output = run(op, [(specs["a"], a), (specs["b"], b)], specs["output"])
        self.save(
            f"{op}_{kind}_{variant}",
            {"op": op, "variant": variant, **specs},
            a=a,
            b=b,
            output=output,
        )

    def elementwise(self):
        for op in ARITHMETIC + COMPARISONS:
            for kind in ["QAsymmU8", "QAsymmS8", "QSymmS16"]:
                for variant in ["general", "ties", "decimal"] + ["byzero"] * (op == "Division"):
                    self.binary(op, kind, variant)
            self.binary(op, "Float32", "general")
            self.binary(op, "Float32", "special")

    def quantize(self):
        def case(op, variant, source, x, target):
            self.save(
                f"{op}_{source['type']}_{target['type']}_{variant}",
                {"op": op, "variant": variant, "a": source, "output": target},
                a=x,
                output=run(op, [(source, x)], target),
            )

        for kind in ["QAsymmU8", "QAsymmS8", "QSymmS8", "QSymmS16"]:
            half = 32768 if kind == "QSymmS16" else 128
            for variant, scale in [
                ("general", self.rng.uniform(0.01, 0.1)),
                ("ties", 2.0 ** self.between(-6, -1)),
                ("decimal", 0.1),
            ]:
                target = spec(kind, scale, self.offset(kind))
                steps = self.rng.uniform(-1.3 * half, 1.3 * half, self.between(120, 180))
                x = (
                    steps * scale
                    if variant == "general"
                    else (np.r_[np.floor(steps), -3:3] + 0.5) * scale
                ).astype("f4")
                if variant != "general":
                    x = np.r_[
                        x, np.nextafter(x, np.float32(np.inf)), np.nextafter(x, np.float32(-np.inf))
                    ]
                case(
                    "Quantize",
                    variant,
                    spec("Float32"),
                    np.r_[x, np.array([0, -0.0, 1e30, -1e30, np.inf, -np.inf], "f4")],
                    target,
                )
            source = spec(kind, self.rng.uniform(0.01, 0.1), self.offset(kind))
            case(
                "Dequantize",
                "general",
                source,
                self.values(kind, [self.between(9, 15), 17]),
                spec("Float32"),
            )
        for src, dst in [("QAsymmU8", "QAsymmS8"), ("QAsymmS8", "QAsymmU8")]:
            case(
                "Quantize",
                "ties",
                spec(src, 0.25, self.offset(src)),
                self.values(src, [self.between(9, 15), 17]),
                spec(dst, 0.5, self.offset(dst)),
            )

    def depthwise(self):
        with tempfile.TemporaryDirectory() as tmp:
            source = FOLDER / "armnn_depthwise.cpp"
            subprocess.run(
                ["g++", source, "-shared", "-fPIC", "-o", f"{tmp}/dw.so", "-larmnn"], check=True
            )
            call = ctypes.CDLL(f"{tmp}/dw.so").depthwise
        call.argtypes = (
            [ctypes.c_void_p] * 2
            + [ctypes.c_float] * 2
            + [ctypes.c_void_p, ctypes.c_int]
            + [ctypes.c_void_p] * 4
        )
        for per_channel in [True, False]:
            for m in [1, 2]:
                for variant in ["general", "strided", "ties"]:
                    n, h, w, c = (
                        self.between(1, 2),
                        self.between(7, 10),
                        self.between(7, 10),
                        int(self.rng.choice([3, 5, 7])),
                    )
                    k = [3, self.between(2, 3)]
                    pad, stride, dilation = (
                        ([0, 2, 1, 0], [2, 1], [1, 2])
                        if variant == "strided"
                        else ([1, 1, 1, 1], [1, 1], [1, 1])
                    )
                    size = [
                        (s + pad[2 * i] + pad[2 * i + 1] - (k[i] - 1) * dilation[i] - 1)
                        // stride[i]
                        + 1
                        for i, s in enumerate([h, w])
                    ]
                    x, weight = (
                        self.values("QAsymmS8", [n, h, w, c]),
                        self.rng.integers(-127, 128, [m, c, *k]).astype("i1"),
                    )
                    bias, count = (
                        self.rng.integers(-3000, 3000, c * m).astype("i4"),
                        c * m if per_channel else 1,
                    )
                    sx, sy, scales = (
                        self.rng.uniform(0.02, 0.04),
                        self.rng.uniform(0.08, 0.12),
                        self.rng.uniform(0.004, 0.02, count),
                    )
                    if variant == "ties":
                        sx, sy, scales = 0.5, 0.5, 2.0 ** -(1 + self.rng.permutation(count) % 3)
                        x, weight, bias = x // 16, weight // 32, bias // 100
                    xs, ys = (
                        spec("QAsymmS8", sx, self.between(-9, 9)),
                        spec("QAsymmS8", sy, self.offset("QAsymmS8")),
                    )
                    scales, y = scales.astype("f4"), np.zeros([n, *size, c * m], "i1")
                    dims = np.array(x.shape + weight.shape + y.shape, "u4")
                    p = np.array(pad + stride + dilation + [xs["offset"], ys["offset"]], "i4")
                    status = call(
                        dims.ctypes.data,
                        p.ctypes.data,
                        xs["scale"],
                        ys["scale"],
                        scales.ctypes.data,
                        count,
                        x.ctypes.data,
                        weight.ctypes.data,
                        bias.ctypes.data,
                        y.ctypes.data,
                    )
                    assert status == 0, status
                    meta = {
                        "op": "DepthwiseConvolution2d",
                        "variant": variant,
                        "a": xs,
                        "output": ys,
                        "per_channel": per_channel,
                        "pad": pad,
                        "stride": stride,
                        "dilation": dilation,
                    }
                    self.save(
                        f"depthwise_{'perchannel' if per_channel else 'pertensor'}_m{m}_{variant}",
                        meta,
                        a=x,
                        weight=weight,
                        weight_scales=scales,
                        bias=bias,
                        output=y,
                    )


if __name__ == "__main__":
    maker = Maker()
    maker.elementwise()
    maker.quantize()
    maker.depthwise()
    write(FOLDER / "armnn.npz", maker.cases)
