"""CLBlast's float32 GEMM under chosen tuning parameters."""

import ctypes
from ctypes import c_char_p, c_float, c_size_t, c_void_p

import numpy as np
import pyopencl as cl

from benchmarks.install import clblast_library

if not clblast_library():
    raise ImportError("CLBlast is not installed")
_LIBRARY = ctypes.CDLL(clblast_library())
_SINGLE, _COLUMN_MAJOR, _ROW_MAJOR, _AS_IS = 32, 102, 101, 111

FIELDS = ["GEMMK", "MWG", "NWG", "KWG", "MDIMC", "NDIMC", "VWM", "VWN", "KWI", "KREG", "SA", "SB"]
FIELDS += ["MDIMA", "NDIMB", "STRM", "STRN"]  # a config may leave these out
# The best of a search on PoCL, with register tiles for AVX-512 and for narrower vectors.
CPU_CONFIGS = [
    (0, 64, 128, 128, 1, 32, 16, 4, 2, 1, 1, 0),
    (0, 64, 256, 128, 1, 64, 16, 4, 2, 1, 1, 0),
    (0, 32, 128, 32, 1, 16, 16, 8, 2, 1, 0, 0),
    (0, 32, 64, 128, 1, 8, 16, 8, 2, 1, 1, 0),
    (1, 32, 32, 1, 1, 4, 16, 4, 1, 4, 0, 0),
    (1, 64, 64, 1, 1, 16, 16, 4, 1, 4, 0, 0),
    (0, 16, 128, 128, 1, 32, 8, 4, 2, 1, 1, 0),
    (0, 64, 64, 32, 2, 8, 8, 8, 2, 1, 1, 1),
]
# Usual tiles for desktop GPUs, not the result of a search. None is its kernel for small products.
GPU_CONFIGS = [
    None,
    (0, 128, 128, 16, 16, 16, 4, 4, 2, 1, 1, 1, 32, 32, 1, 1),
    (0, 128, 64, 32, 16, 8, 4, 4, 2, 1, 1, 1, 32, 16, 1, 1),
    (0, 64, 64, 32, 8, 8, 4, 4, 2, 1, 1, 1, 16, 16, 1, 1),
    (1, 128, 128, 1, 16, 16, 4, 4, 1, 4, 0, 0),
]
_CPU_HELPERS = {
    "Copy": {"COPY_DIMX": 8, "COPY_DIMY": 8, "COPY_VW": 8, "COPY_WPT": 4},
    "Transpose": {"TRA_DIM": 4, "TRA_PAD": 0, "TRA_SHUFFLE": 0, "TRA_WPT": 16},
}


class Gemm:
    """a @ b for row-major matrices that stay on the device."""

    def __init__(self, device, a, b):
        context = cl.Context([device])
        self.device, self.queue, self.config = device, cl.CommandQueue(context), ()
        (self.m, self.k), self.n = a.shape, b.shape[1]
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        self.product = np.full((self.m, self.n), np.nan, np.float32)
        self.a, self.b, self.c = (
            cl.Buffer(context, flags, hostbuf=x) for x in (a, b, self.product)
        )
        m, n, k = (size + 512 for size in (self.m, self.n, self.k))
        self.scratch = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4 * (m * n + m * k + n * k))
        is_cpu = device.type == cl.device_type.CPU
        self.configs = CPU_CONFIGS if is_cpu else GPU_CONFIGS
        for kernel, parameters in _CPU_HELPERS.items() if is_cpu else ():
            self._override(kernel, parameters)

    def run(self, config):
        self.enqueue(config)
        self.queue.finish()

    def enqueue(self, config):
        if config != self.config:
            self._configure(config)
        m, n, k = map(c_size_t, (self.m, self.n, self.k))
        a, b, c = (
            (c_void_p(buffer.int_ptr), c_size_t(0), stride)
            for buffer, stride in [(self.a, k), (self.b, n), (self.c, n)]
        )
        # Each of its two kernels gets the form of the call that needs the fewest transposed copies.
        layout, sizes, operands = _ROW_MAJOR, (m, n, k), (*a, *b)
        if config is None or config[0] == 0:
            layout, sizes, operands = _COLUMN_MAJOR, (n, m, k), (*b, *a)
        queue, scratch = c_void_p(self.queue.int_ptr), c_void_p(self.scratch.int_ptr)
        args = layout, _AS_IS, _AS_IS, *sizes, c_float(1), *operands, c_float(0), *c
        _check(_LIBRARY.CLBlastSgemmWithTempBuffer(*args, ctypes.byref(queue), None, scratch))

    def take_product(self, _):
        """Leaves NaN behind, so that a config that writes nothing cannot pass the next check."""
        cl.enqueue_copy(self.queue, self.product, self.c)
        cl.enqueue_copy(self.queue, self.c, np.full_like(self.product, np.nan))
        return self.product

    def _configure(self, config):
        self._override("GemmRoutine", {"XGEMM_MIN_INDIRECT_SIZE": 1 if config else 1 << 20})
        if config:
            p = dict(zip(FIELDS, config, strict=False))
            rest = {"MDIMA": p["MDIMC"], "NDIMB": p["NDIMC"], "STRM": 0, "STRN": 0}
            self._override("Xgemm", rest | p)
        self.config = config

    def _override(self, kernel, parameters):
        count = len(parameters)
        names = (c_char_p * count)(*(name.encode() for name in parameters))
        values = (c_size_t * count)(*parameters.values())
        args = c_void_p(self.device.int_ptr), kernel.encode(), _SINGLE, c_size_t(count)
        _check(_LIBRARY.CLBlastOverrideParameters(*args, names, values))


def _check(status):
    if status:
        raise RuntimeError(f"CLBlast returned status {status}")
