"""Run one operator on the TOSA reference model."""

import io
import json
import os
import subprocess
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import tosa_tools.tosa_serializer as ts

DIST = distribution("tosa-tools")
MODEL = str(DIST.locate_file("tosa_tools/bin/tosa_reference_model"))
PRODUCER = f"tosa-tools {DIST.version} tosa_reference_model"
# TOSA type -> (dtype kept in the golden file, descr of the .npy given to the model)
TYPES = {
    "bool": ("?", "|b1"),
    "int4": ("i1", "|i1"),
    "int8": ("i1", "|i1"),
    "int16": ("<i2", "<i2"),
    "int32": ("<i4", "<i4"),
    "int48": ("<i8", "<i8"),
    "fp32": ("<f4", "<f4"),
    "fp16": ("<u2", "<f2"),
    "bf16": ("<u2", "<V2"),
    "fp8e4m3": ("u1", "<V1"),
    "fp8e5m2": ("u1", "|u1"),
}
CONSTANT = {"input_zp", "weight_zp", "output_zp", "a_zp", "b_zp", "multiplier", "shift", "table"}


def dtype(name):
    return getattr(ts.DType, name.upper())


def write_npy(path, array, descr):
    header = repr({"descr": descr, "fortran_order": False, "shape": array.shape})
    header += " " * (-(len(header) + 11) % 64) + "\n"
    path.write_bytes(
        b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + array.tobytes()
    )


def run(op, attribute, inputs, out_type, out_shape):
    """The output. `inputs` maps operand name to (TOSA type, array), in operand order."""
    file = io.BytesIO(run_to_npy(op, attribute, inputs, out_type, out_shape))
    return np.load(file).view(TYPES[out_type][0])


def run_to_npy(op, attribute, inputs, out_type, out_shape):
    """The output file as the model wrote it."""
    with tempfile.TemporaryDirectory() as tmp:
        tmp = Path(tmp)
        graph = ts.TosaSerializer(str(tmp), ts.ConstMode.EMBED, 1, 0, 0, False)
        fed = []
        for name, (kind, array) in inputs.items():
            if name in CONSTANT:
                graph.addConst(list(array.shape), dtype(kind), array, name)
            else:
                graph.addInputTensor(ts.TosaSerializerTensor(name, list(array.shape), dtype(kind)))
                write_npy(tmp / f"{name}.npy", array, TYPES[kind][1])
                fed.append(name)
        graph.addOutput([int(n) for n in out_shape], dtype(out_type), "output")
        attr = ts.TosaSerializerAttribute()
        getattr(attr, attribute[0] + "Attribute")(*attribute[1:])
        graph.addOperator(getattr(ts.Op, op), list(inputs), ["output"], attr)
        (tmp / "graph.tosa").write_bytes(graph.serialize())
        (tmp / "desc.json").write_text(
            json.dumps(
                {
                    "tosa_file": "graph.tosa",
                    "ifm_name": fed,
                    "ifm_file": [f"{n}.npy" for n in fed],
                    "ofm_name": ["output"],
                    "ofm_file": ["output.npy"],
                }
            )
        )
        # An empty PATH keeps the model from starting gdb for a backtrace when it rejects a graph.
        done = subprocess.run(
            [MODEL, "--test_desc", str(tmp / "desc.json")],
            capture_output=True,
            text=True,
            env={**os.environ, "OMP_NUM_THREADS": "1", "PATH": ""},
            timeout=30,
        )
        if done.returncode:
            raise RuntimeError(f"exit {done.returncode}: {done.stderr.strip()[:400]}")
        return (tmp / "output.npy").read_bytes()
