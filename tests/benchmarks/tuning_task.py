"""The kernel and the space that both tuners search."""

import itertools

import numpy as np

from benchmarks.board import normal

SIZE = 384
SOURCE = """
#define JOIN(a, b) a##b
#define WIDE(name, width) JOIN(name, width)
kernel void gemm(global const float *a, global const float *b, global float *c, int n) {
    int column = get_global_id(0) * VECTORS * WIDTH, row = get_global_id(1) * ROWS;
    WIDE(float, WIDTH) sums[ROWS][VECTORS] = {0};
    for (int first = 0; first < n; first += UNROLL)
        #pragma unroll
        for (int step = 0; step < UNROLL; step++)
            #pragma unroll
            for (int i = 0; i < ROWS; i++)
                #pragma unroll
                for (int j = 0; j < VECTORS; j++)
                    sums[i][j] += a[(row + i) * n + first + step]
                        * WIDE(vload, WIDTH)(j, b + (first + step) * n + column);
    #pragma unroll
    for (int i = 0; i < ROWS; i++)
        #pragma unroll
        for (int j = 0; j < VECTORS; j++)
            WIDE(vstore, WIDTH)(sums[i][j], j, c + (row + i) * n + column);
}
"""
SPACE = {
    "ROWS": [1, 2, 4, 6, 8],
    "VECTORS": [1, 2, 3],
    "WIDTH": [4, 8, 16],
    "UNROLL": [1, 4],
    "block_size_x": [1, 4],
    "block_size_y": [1, 4, 16],
}
CONFIGS = [dict(zip(SPACE, values, strict=True)) for values in itertools.product(*SPACE.values())]


def arguments():
    a, b = normal(SIZE, SIZE, seed=1), normal(SIZE, SIZE, seed=2)
    return [a, b, np.zeros_like(a), np.int32(SIZE)]


def grid(p):
    whole = SIZE // (p["VECTORS"] * p["WIDTH"]), SIZE // p["ROWS"]
    return whole, (p["block_size_x"], p["block_size_y"])


def product(a, b, c, n):
    return np.einsum("mk,kn", a.astype(np.float64), b)  # without BLAS, whose threads would spin
