"""ggml, from a native build of llama-cpp-python."""

import ctypes
import itertools
import weakref
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np

from benchmarks.install import SHARED, site_packages

_FOLDER = site_packages() / "llama_cpp/lib"
ctypes.CDLL(_FOLDER / f"libggml-base{SHARED}", ctypes.RTLD_GLOBAL)
_LIBRARY = ctypes.CDLL(_FOLDER / f"libggml-cpu{SHARED}", ctypes.RTLD_GLOBAL)
_ROW_FUNCTION = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)
_TYPE_COUNT = 43
_NAME_BYTES = 64


class _InitParams(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


class _Traits(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("block", c_int64),
        ("block_interleave", c_int64),
        ("size", c_size_t),
        ("quantized", c_bool),
        ("to_float", _ROW_FUNCTION),
    ]


class _Pointer(c_void_p):
    """Unlike c_void_p, it stays a pointer when a function returns it."""


def _call(name, *args, returns=_Pointer):
    function = getattr(_LIBRARY, f"ggml_{name}")
    function.restype = returns
    return function(*args)


_SILENCE = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)
_call("log_set", _SILENCE, None)
_call("cpu_init")
if not (_call("cpu_has_avx2", returns=c_int) or _call("cpu_has_neon", returns=c_int)):
    raise ImportError("this ggml was built without SIMD, so it is no fair peer")


class Format:
    """A block format. Its methods run on one thread, without the GIL."""

    def __init__(self, name):
        names = [_call("type_name", i, returns=c_char_p) or b"" for i in range(_TYPE_COUNT)]
        self.id = [n.decode().lower() for n in names].index(name)
        self.traits = _call("get_type_traits", self.id, returns=ctypes.POINTER(_Traits)).contents

    def row_bytes(self, length):
        return length // self.traits.block * self.traits.size

    def empty(self, x):
        return np.empty((len(x), self.row_bytes(x.shape[1])), np.uint8)

    def encoder(self, x):
        """A call that encodes float32 rows as llama-quantize does."""
        needs_importance = _call("quantize_requires_imatrix", self.id, returns=c_bool)
        importance = np.ones(x.shape[1], np.float32).ctypes if needs_importance else None
        out = self.empty(x)
        args = self.id, x.ctypes, out.ctypes, *map(c_int64, (0, *x.shape)), importance

        def run():
            _call("quantize_chunk", *args)
            return out

        return run

    def from_float(self, x):
        """The same by the CPU backend's own routine, which is vectorised for q8_0."""
        traits = _call("get_type_traits_cpu", self.id, returns=ctypes.POINTER(_ROW_FUNCTION))
        return _row_call(traits[0], x, self.empty(x), x.size)

    def decoder(self, blocks, out=None):
        if out is None:
            length = blocks.shape[1] // self.traits.size * self.traits.block
            out = np.empty((len(blocks), length), np.float32)
        return _row_call(self.traits.to_float, blocks, out, out.size)

    def products(self, x, blocks, threads):
        """Calls for x @ w.T, by the name of each weight layout that this build has for w."""
        for buffer_type in _weight_buffer_types():
            product = _Product(self.id, buffer_type, x, blocks, threads)
            if product.usable:
                yield product.layout, product.run


def _row_call(function, source, out, count):
    args = source.ctypes.data_as(c_void_p), out.ctypes.data_as(c_void_p), count

    def run():
        function(*args)
        return out

    return run


def _weight_buffer_types():
    registry = _call("backend_cpu_reg")
    device = _call("backend_reg_dev_get", registry, c_size_t(0))
    yield _call("backend_dev_buffer_type", device)
    lookup = _call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(_Pointer), c_void_p)(lookup.value)(device)
    yield from itertools.takewhile(bool, extras)


class _Product:
    def __init__(self, type_id, buffer_type, x, blocks, threads):
        (m, k), n = x.shape, len(blocks)
        self.backend = self._own("backend_free", _call("backend_cpu_init"))
        _call("backend_cpu_set_n_threads", self.backend, threads)
        weights, scratch = (
            self._own("free", _call("init", _InitParams(1 << 20, None, True))) for _ in range(2)
        )
        w = _call("new_tensor_2d", weights, type_id, c_int64(k), c_int64(n))
        a = _call("new_tensor_2d", scratch, 0, c_int64(k), c_int64(m))
        y = _call("mul_mat", scratch, w, a)
        free = "backend_buffer_free"
        self._own(free, _call("backend_alloc_ctx_tensors_from_buft", weights, buffer_type))
        self._own(free, _call("backend_alloc_ctx_tensors", scratch, self.backend))
        self.layout = _call("backend_buft_name", buffer_type, returns=c_char_p).decode()
        self.usable = _call("backend_supports_op", self.backend, y, returns=c_bool)
        if self.layout == "CPU_REPACK":
            # The tensor's `extra` field follows its name, and points at the repacked kernel.
            self.usable &= bool(c_void_p.from_address(_call("get_name", w).value + _NAME_BYTES))
        if self.usable:
            for tensor, data in [(w, blocks), (a, x)]:
                _call("backend_tensor_set", tensor, data.ctypes, c_size_t(0), c_size_t(data.nbytes))
            self.graph = _call("new_graph", scratch)
            _call("build_forward_expand", self.graph, y)
            result = _call("get_data", y, returns=ctypes.POINTER(ctypes.c_float))
            self.result = np.ctypeslib.as_array(result, (m, n))

    def run(self):
        _LIBRARY.ggml_backend_graph_compute(self.backend, self.graph)
        return self.result

    def _own(self, free, pointer):
        weakref.finalize(self, _call, free, pointer)
        return pointer
