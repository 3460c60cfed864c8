"""int8 convolutions with a scale per output channel, requantized to int8. Errors are in steps."""

from functools import partial

import numpy as np

from benchmarks.board import Case, Row, Variant, side

INPUT_SCALE, INPUT_ZERO, OUTPUT_ZERO = 0.02, -5, 7
# Side of the image, input channels, output channels, side of the filter, stride.
MOBILENET_DEPTHWISE = [
    (112, 32, 32, 3, 1),
    (112, 96, 96, 3, 2),
    (56, 144, 144, 3, 1),
    (14, 576, 576, 3, 1),
    (28, 240, 240, 5, 1),
]
RESNET = [
    (56, 64, 64, 3, 1),
    (28, 128, 256, 3, 2),
    (14, 256, 256, 3, 1),
    (56, 64, 256, 1, 1),
    (7, 512, 512, 3, 1),
    (224, 3, 64, 7, 2),
]


@side("toolkit")
def ours(d):
    import toolkit as tk

    x = tk.frombuffer(d.x, tk.affine("int8", scale=INPUT_SCALE, zero_point=INPUT_ZERO), d.x.shape)
    conv, codes, axis = tk.conv2d, d.w, 0
    if d.groups > 1:
        conv, codes, axis = tk.depthwise_conv2d, d.w.transpose(1, 2, 0, 3).copy(), 2
    w = tk.frombuffer(
        codes, tk.affine("int8", scale=d.scales, zero_point=0, axis=axis), codes.shape
    )
    result = tk.affine("int8", scale=d.output_scale, zero_point=OUTPUT_ZERO)
    run = partial(conv, x, w, tk.asarray(d.bias), stride=d.stride, padding=d.pad, dtype=result)
    yield Variant("ours", run, lambda y: y.codes())


@side("onnxruntime")
def onnxruntime_side(d):
    import onnxruntime
    from onnx import helper, numpy_helper

    for dtype, shift in [("uint8", 128), ("int8", 0)]:
        constants = {
            "x_scale": np.float32(INPUT_SCALE),
            "x_zero": np.array(INPUT_ZERO + shift, dtype),
            "w": d.w.transpose(0, 3, 1, 2),
            "w_scale": d.scales,
            "w_zero": np.zeros(len(d.w), np.int8),
            "y_scale": np.float32(d.output_scale),
            "y_zero": np.array(OUTPUT_ZERO + shift, dtype),
            "bias": d.bias,
        }
        window = dict(strides=[d.stride] * 2, pads=[d.pad] * 4, group=d.groups, channels_last=1)
        node = helper.make_node(
            "QLinearConv", ["x", *constants], ["y"], domain="com.microsoft", **window
        )
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        graph = helper.make_graph(
            [node],
            "convolution",
            [helper.make_tensor_value_info("x", element, d.x.shape)],
            [helper.make_tensor_value_info("y", element, None)],
            [numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()],
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = d.threads
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        run = partial(session.run, None, {"x": (d.x.astype(int) + shift).astype(dtype)})
        yield Variant(f"onnxruntime {dtype}", run, lambda y, shift=shift: y[0].astype(int) - shift)


@side("torch")
def torch_side(d):
    import torch

    codes = torch.from_numpy((d.x.astype(int) + 128).astype(np.uint8)).permute(0, 3, 1, 2)
    x = torch._make_per_tensor_quantized_tensor(codes, INPUT_SCALE, INPUT_ZERO + 128)
    x = x.contiguous(memory_format=torch.channels_last)
    scales, zeros = torch.from_numpy(d.scales).double(), torch.zeros(len(d.w), dtype=torch.int64)
    filters = torch.from_numpy(d.w).permute(0, 3, 1, 2).contiguous()
    w = torch._make_per_channel_quantized_tensor(filters, scales, zeros, 0)
    bias = torch.from_numpy(d.bias * d.scales * INPUT_SCALE).float()

    def read(y):
        return y.int_repr().permute(0, 2, 3, 1).numpy().astype(int) - 128

    engines = torch.backends.quantized.supported_engines
    for engine in [e for e in ["fbgemm", "onednn"] if e in engines] or ["qnnpack"]:
        torch.backends.quantized.engine = engine
        ops = torch.ops.quantized
        packed = ops.conv2d_prepack(w, bias, [d.stride] * 2, [d.pad] * 2, [1, 1], d.groups)
        run = partial(ops.conv2d.new, x, packed, d.output_scale, OUTPUT_ZERO + 128)
        yield Variant(f"torch {engine}", run, read)


def sums(x, w, stride, pad):
    """The convolution in float64, which holds it exactly."""
    padded = np.pad(x.astype(float) - INPUT_ZERO, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[1:3], axis=(1, 2))
    windows = windows[:, ::stride, ::stride]
    if w.shape[3] == 1:
        return np.einsum("nyxcij,cij->nyxc", windows, w[..., 0].astype(float))
    return np.einsum("nyxcij,oijc->nyxo", windows, w.astype(float), optimize=True)


def case(kind, geometry, target):
    size, channels, filters, window, stride = geometry
    groups, pad = channels if kind == "depthwise" else 1, window // 2
    shape = filters, window, window, channels // groups

    def prepare():
        rng = np.random.default_rng(geometry)
        x = rng.integers(-128, 128, (1, size, size, channels), np.int8)
        # Seven bits, because the peers' AVX2 kernels saturate on wider weights.
        w, bias = (
            rng.integers(-63, 64, shape, np.int8),
            rng.integers(-9999, 9999, filters, np.int32),
        )
        scales = rng.uniform(0.004, 0.008, filters).astype(np.float32)
        real = (sums(x, w, stride, pad) + bias) * scales * INPUT_SCALE
        output_scale = float(np.float32(real.std() / 35))
        want = np.clip(real / output_scale + OUTPUT_ZERO, -128, 127)
        inputs = dict(x=x, w=w, bias=bias, scales=scales, output_scale=output_scale)
        inputs |= dict(stride=stride, pad=pad, groups=groups)
        return inputs, lambda got: float(np.abs(got - want).max())

    return Case(
        f"{kind} {size}x{size}x{channels} to {filters} {window}x{window}/{stride}",
        prepare,
        ours,
        [onnxruntime_side, torch_side],
        target,
        tolerance=0.501,
        peer_tolerance=1.5,
        work=2 * ((size - 1) // stride + 1) ** 2 * np.prod(shape),
        quick=True,
    )


ROWS = [
    Row(
        "conv-depthwise",
        "Depthwise int8 convolution",
        "GOP/s",
        [case("depthwise", g, 2) for g in MOBILENET_DEPTHWISE],
    ),
    Row("conv-dense", "Dense int8 convolution", "GOP/s", [case("dense", g, 1.5) for g in RESNET]),
]
