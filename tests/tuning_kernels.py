"""Kernels for the tuner's tests, right and wrong."""

import numpy as np

import toolkit as tk
from toolkit.backends.cpu import elementwise

DOUBLE = """
kernel void twice(global float *a, global float *c) {
    int i = get_global_id(0);
    %s
    c[i] = 2 * a[i];
}
"""
FAULTS = {
    "good": "",
    "endless": "while (((volatile global float *)a)[0] != 1234.5f);",
    "typo": "nonsense;",
    "wild": "c[1L << 44] = 1;",
    "nothing": "return;",
    "zeros": "c[i] = 0; return;",
    "past": "if (i == 63) c[64] = 2 * a[64];",
    "before": "if (i == 0) c[-3] += 1;",
    "tail": "if (i == 63) return;",
    "input": "c[i] = 2 * a[i]; a[i] = 0; return;",
    "reads past": "c[i] = 2 * a[i] + 0 * a[i + 1]; return;",
    "also good": "",
}
NO_TAIL = """
kernel void gemm(global const float *a, global const float *b, global float *c, int n, int k) {
    int row = get_global_id(1), column = get_global_id(0);
    float sum = 0;
    for (int again = 0; again < (STEP == 1 ? 30 : 1); again++) {
        sum *= 0;
        for (int at = 0; at + STEP <= k; at += STEP)
            for (int i = at; i < at + STEP; i++) sum += a[row * k + i] * b[i * n + column];
    }
    c[row * n + column] = sum;
}
"""


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def doubling(body="FAULT", **options):
    return tk.OpenCLKernel(
        DOUBLE % body, "twice", grid=lambda p: (64, None), outputs=[1], **options
    )


def doubling_arguments(scale=1):
    return normal(64) * np.float32(scale), np.zeros(64, np.float32)


def doubled(a, c):
    return 2 * a


def faults(*names):
    """A space of faults. The comment keeps two empty ones apart."""
    return {"FAULT": [f"{FAULTS[name]} /* {name} */" for name in names]}


def write_nothing_at(monkeypatch, unroll):
    """Break the CPU's elementwise kernels for one config."""
    real = elementwise.plan

    def plan(work, config):
        made = real(work, config)
        if config.get("unroll") == unroll:
            made.run = lambda buffers: None
        return made

    monkeypatch.setattr(elementwise, "plan", plan)
