"""OpenCL C in Clang's dialect, for PoCL on a CPU.

PoCL's library loads, converts and stores vectors in small pieces, which LLVM seldom joins again.
Its header takes longer to parse than most kernels take to compile. So these kernels use Clang's
own vector operations, and declare the few functions that they call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from . import permutes
from .opencl import OpenCLBuilder, address, spell
from .value import BOOL, F32, U8, U16, Pointer, Type, Value

_IF_HALVES = """#if (defined(__F16C__) || defined(__aarch64__)) && __clang_major__ >= 15
typedef _Float16 halves __attribute__((ext_vector_type(8)));"""
# Each has an instruction's spelling, and a portable one. PoCL may not know the processor.
_HELPERS = {
    "from_half": f"""{_IF_HALVES}
#define from_half(h) __builtin_convertvector(__builtin_astype(h, halves), float8)
#else
float8 __attribute__((overloadable)) vload_half8(size_t, const __private half*);
#define from_half(h) ({{ ushort8 held = h; vload_half8(0, (__private half*)&held); }})
#endif""",
    "to_half": f"""{_IF_HALVES}
#define to_half(x) __builtin_astype(__builtin_convertvector(x, halves), ushort8)
#else
void __attribute__((overloadable)) vstore_half8_rte(float8, size_t, __private half*);
#define to_half(x) ({{ ushort8 held; vstore_half8_rte(x, 0, (__private half*)&held); held; }})
#endif""",
    "permd": """#if defined(__AVX2__) && __has_builtin(__builtin_ia32_permvarsi256)
#define permd(t, i) __builtin_ia32_permvarsi256(t, i)
#else
#define permd(t, i) ({ int8 r; for (int n = 0; n < 8; n++) r[n] = t[i[n] & 7]; r; })
#endif""",
    "pshuf_b": """#if defined(__AVX2__) && __has_builtin(__builtin_ia32_pshufb256)
typedef char char32 __attribute__((ext_vector_type(32)));
#define pshuf_b(t, i) __builtin_astype( \\
    __builtin_ia32_pshufb256(__builtin_astype(t, char32), __builtin_astype(i, char32)), uchar32)
#else
#define pshuf_b(t, i) ({ uchar32 r = t[0]; for (int n = 0; n < 32; n += 4) r[n] = t[i[n]]; r; })
#endif""",
}
_ELEMENTWISE = {
    "fabs": "abs",
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
    "rint": "roundeven",
}
_REGISTER, _WIDEST_IN_LIBRARY = 8, 16


class PoclBuilder(OpenCLBuilder):
    most_lanes = 64
    options = ("-D_OPENCL_H_",)  # the header's guard

    def _spell(self, type: Type, lanes: int = 1) -> str:
        name = super()._spell(type, lanes)
        if lanes > _WIDEST_IN_LIBRARY:
            self.declare(f"typedef {spell(type)} {name} __attribute__((ext_vector_type({lanes})));")
        return name

    def prototype(self, result: str, name: str, *parameters: str) -> None:
        kind = "convergent" if name == "barrier" else "pure" if "image" in name else "const"
        attributes = f"__attribute__((overloadable, {kind}))"
        self.declare(f"{result} {attributes} {name}({', '.join(parameters)});")

    def _in_pieces(self, lanes: int, apply: Callable[..., Value], args: Sequence[Value]) -> Value:
        starts = range(0, args[0].lanes, lanes)
        return self.join([apply(*(arg[at : at + lanes] for arg in args)) for at in starts])

    def call(self, name: str, *args: Value) -> Value:
        if name in _ELEMENTWISE:
            text = f"__builtin_elementwise_{_ELEMENTWISE[name]}({args[0].ref})"
            return self.emit(text, args[0].type, args[0].lanes)
        if args[0].lanes <= _WIDEST_IN_LIBRARY or name in ("neg", "mad"):
            return super().call(name, *args)
        return self._in_pieces(_WIDEST_IN_LIBRARY, lambda *parts: self.call(name, *parts), args)

    def converted(self, text: str, type: Type, lanes: int) -> str:
        name = self._spell(type, lanes)
        return f"({name})({text})" if lanes == 1 else f"__builtin_convertvector({text}, {name})"

    def reinterpret(self, value: Value, type: Type, lanes: int) -> Value:
        return self.emit(f"__builtin_astype({value.ref}, {spell(type, lanes)})", type, lanes)

    def shuffle(self, a: Value, b: Value, picks: list[int]) -> Value:
        if a.lanes == 1:
            return super().shuffle(a, b, picks)
        if len(picks) == 1:
            lane = f"{(a, b)[picks[0] // a.lanes].ref}[{picks[0] % a.lanes}]"
            return self.emit("-" * (a.type == BOOL) + lane, a.type)
        text = f"__builtin_shufflevector({a.ref}, {b.ref}, {', '.join(map(str, picks))})"
        return self.emit(text, a.type, len(picks))

    def any(self, condition: Value) -> Value:
        if condition.lanes == 1:
            return condition
        return self.emit(f"__builtin_reduce_or({condition.ref}) < 0", BOOL)

    def _helper(self, name: str, type: Type, *args: Value) -> Value:
        self.declare(_HELPERS[name])
        return self.emit(f"{name}({', '.join(arg.ref for arg in args)})", type, args[0].lanes)

    def intrinsic(self, name: str, like: Value, *args: Value) -> Value:
        return self._helper(name.removeprefix("x86.avx2.").replace(".", "_"), like.type, *args)

    def lookup(self, values: np.ndarray, index: Value) -> Value:
        if permutes.fits(values, index, _REGISTER):
            return permutes.lookup(values, index, _REGISTER)
        return self.table(values)[index]

    def _by_registers(self, name: str, type: Type, value: Value) -> Value:
        whole = value.shuffle(np.arange(max(value.lanes, _REGISTER)) % value.lanes)
        done = self._in_pieces(_REGISTER, lambda part: self._helper(name, type, part), [whole])
        return done[: value.lanes]

    def from_half(self, bits: Value) -> Value:
        return self._by_registers("from_half", F32, bits)

    def to_half(self, value: Value) -> Value:
        return self._by_registers("to_half", U16, value)

    def _unaligned(self, pointer: Pointer, lanes: int) -> str:
        name = self._spell(pointer.type, lanes)
        self.declare(f"typedef {name} unaligned_{name} __attribute__((aligned(1), may_alias));")
        return f"*(__{pointer.space} unaligned_{name}*){address(pointer)}"

    def load_vector(self, pointer: Pointer, lanes: int) -> Value:
        return self.emit(self._unaligned(pointer, lanes), pointer.type, lanes)

    def store_vector(self, pointer: Pointer, value: Value) -> None:
        self.statement(f"{self._unaligned(pointer, value.lanes)} = {value.ref};")

    def _copy(self, target: Pointer, source: Pointer, count: Value) -> None:
        """For part of a vector, a loop compiles much faster than a branch for each lane."""
        self.statement("#pragma clang loop unroll(disable) vectorize(disable)")
        for lane in self.range(count):
            target[lane] = source[lane]

    def load(self, pointer: Pointer, lanes: int, count: Value | None) -> Value:
        if count is None or not _REGISTER <= lanes <= _WIDEST_IN_LIBRARY:
            return super().load(pointer, lanes, count)
        result = self.variable(self.constant(0, pointer.type, lanes))
        room = self._scratch.view(pointer.type)
        with self.when(count >= lanes):
            result.value = pointer.load(0, lanes)
        with self.when(count < lanes):
            room[0] = result.value
            self._copy(room, pointer, count)
            result.value = room.load(0, lanes)
        return result.value

    def store(self, pointer: Pointer, value: Value, count: Value | None) -> None:
        if count is None or not _REGISTER <= value.lanes <= _WIDEST_IN_LIBRARY:
            return super().store(pointer, value, count)
        room = self._scratch.view(value.type)
        room[0] = value
        self._copy(pointer, room, self.min(count, value.lanes))

    @functools.cached_property
    def _scratch(self) -> Pointer:
        return self.array(U8, 8 * _WIDEST_IN_LIBRARY)
