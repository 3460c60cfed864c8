"""Prints a kernel as LLVM IR."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from . import permutes
from .builder import COMPARISONS, Builder, Variable
from .isa import Isa
from .value import BOOL, F32, I8, I16, I32, I64, U8, U16, U32, Pointer, Type, Value

_SPELLINGS = {  # for floats, signed and unsigned integers
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}
_LIBRARY = ("pow", "sin", "cos", "erf", "erfc", "fmod")
_HALF = np.dtype("f2")
_DATA_FIELD = object.__basicsize__  # where a numpy array object keeps the address of its data


def spell(type: Type, lanes: int = 1) -> str:
    if type.kind == "f":
        element = {2: "half", 4: "float", 8: "double"}[type.itemsize]
    else:
        element = "i1" if type == BOOL else f"i{8 * type.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def operand(value: Value | Pointer | str) -> str:
    if isinstance(value, str):
        return value
    kind = "ptr" if isinstance(value, Pointer) else spell(value.type, value.lanes)
    return f"{kind} {value.ref}"


def _suffix(value: Value) -> str:
    element = f"{'f' if value.type.kind == 'f' else 'i'}{8 * value.type.itemsize}"
    return element if value.lanes == 1 else f"v{value.lanes}{element}"


def _numbers(values: np.ndarray) -> list[str]:
    if values.dtype.kind == "f":
        return [f"0x{bits:016X}" for bits in values.astype("f8").view("u8").tolist()]
    return [str(number).lower() for number in values.tolist()]


class LLVMBuilder(Builder):
    """Builds `void kernel(i64, i64, i64, i64, i64)`.

    The arguments are the address of the launch's scalars, the address of its numpy array objects,
    the task's number, the task that this thread ran just before (or -1), and the thread's number.
    """

    index = I64

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.converts_half = isa.has("f16c") or isa.has("neon")
        self.arguments = [Value(self, f"%argument{i}", I64) for i in range(5)]
        self.task, self.previous_task, self.worker = self.arguments[2:]
        self.parameters: dict[str, Value] = {}
        self.buffers: list[str] = []
        self.unchanging: set[str] = set()  # buffers whose loads may move out of loops
        self._globals: dict[str, str] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._names = 0

    def text(self) -> str:
        arguments = ", ".join(map(operand, self.arguments))
        header = f'define void @kernel({arguments}) nounwind "prefer-vector-width"="512" {{'
        declared = [line.replace("@@", name) for line, name in self._globals.items()]
        return "\n".join([*declared, header, *self._entry, *self._lines, "ret void", "}"])

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def emit(self, instruction: str, type: Type = I64, lanes: int = 1) -> Value:
        name = self._name()
        self._lines.append(f"%{name} = {instruction}")
        return Value(self, f"%{name}", type, lanes)

    def statement(self, instruction: str) -> None:
        self._lines.append(instruction)

    def declare(self, signature: str) -> None:
        self._globals[f"declare {signature}"] = ""

    def intrinsic(self, name: str, like: Value | None, *args: Value | Pointer | str) -> Value:
        """Call `llvm.<name>`, whose result has the type of `like`."""
        result = "void" if like is None else spell(like.type, like.lanes)
        texts = [operand(arg) for arg in args]
        kinds = [t[: t.index(">") + 1] if t[0] == "<" else t.split()[0] for t in texts]
        self.declare(f"{result} @llvm.{name}({', '.join(kinds)})")
        call = f"call {result} @llvm.{name}({', '.join(texts)})"
        if like is None:
            self.statement(call)
            return self.task
        return self.emit(call, like.type, like.lanes)

    def pointer(self, address: Value, type: Type) -> Pointer:
        return Pointer(self, self.emit(f"inttoptr {operand(address)} to ptr").ref, type)

    @contextmanager
    def _on_entry(self) -> Iterator[None]:
        body, self._lines = self._lines, self._entry
        yield
        self._lines = body

    def parameter(self, name: str, type: Type | None = None) -> Value:
        type = I64 if type is None else type
        if name not in self.parameters:
            with self._on_entry():
                slot = self.pointer(self.arguments[0], I64) + len(self.parameters)
                self.parameters[name] = slot.view(type)[0]
        return self.parameters[name]

    def buffer(self, name: str, type: Type) -> Pointer:
        if name not in self.buffers:
            self.buffers.append(name)
        position = self.parameter(name)
        with self._on_entry():
            array = self.pointer(self.arguments[1], I64)[position]
            data = self.pointer(self.pointer(array + _DATA_FIELD, I64)[0], type)
        return replace(data, space="constant") if name in self.unchanging else data

    def _allocate(self, what: str) -> str:
        with self._on_entry():
            return self.emit(f"alloca {what}, align 64").ref

    def array(self, type: Type, size: int) -> Pointer:
        return Pointer(self, self._allocate(f"[{size} x {spell(type)}]"), type)

    def table(self, values: np.ndarray) -> Pointer:
        element = spell(values.dtype)
        items = ", ".join(f"{element} {number}" for number in _numbers(values))
        line = f"@@ = private constant [{len(values)} x {element}] [{items}], align 64"
        return Pointer(self, self._globals.setdefault(line, f"@{self._name()}"), values.dtype)

    def variable(self, first: Value) -> Variable:
        kind = spell(first.type, first.lanes)
        slot = self._allocate(kind)
        variable = Variable(
            lambda: self.emit(f"load {kind}, ptr {slot}", first.type, first.lanes),
            lambda new: self.statement(f"store {operand(new)}, ptr {slot}"),
            first,
        )
        variable.value = first
        return variable

    def literal(self, values: np.ndarray) -> Value:
        numbers, element = _numbers(values), spell(values.dtype)
        if len(numbers) == 1:
            text = numbers[0]
        elif len(set(numbers)) == 1:
            text = f"splat ({element} {numbers[0]})"
        else:
            text = f"<{', '.join(f'{element} {number}' for number in numbers)}>"
        return Value(self, text, values.dtype, len(values))

    def binary(self, symbol: str, a: Value, b: Value) -> Value:
        name = _SPELLINGS[symbol]["fiu".index(a.type.kind.replace("b", "u"))]
        type = BOOL if symbol in COMPARISONS else a.type
        return self.emit(f"{name} {operand(a)}, {b.ref}", type, a.lanes)

    def call(self, name: str, *args: Value) -> Value:
        first = args[0]
        if name == "neg":
            return self.emit(f"fneg {operand(first)}", first.type, first.lanes)
        if name in _LIBRARY:
            lanes = range(first.lanes)
            return self.join([self._library(name, [arg[i] for arg in args]) for i in lanes])
        if name == "clz":
            return self.intrinsic(f"ctlz.{_suffix(first)}", first, first, "i1 false")
        return self.intrinsic(f"{name.replace('mad', 'fmuladd')}.{_suffix(first)}", first, *args)

    def _library(self, name: str, args: list[Value]) -> Value:
        type = args[0].type
        function = f"{spell(type)} @{name}{'f' * (type == F32)}"
        self.declare(f"{function}({', '.join([spell(type)] * len(args))})")
        return self.emit(f"call {function}({', '.join(map(operand, args))})", type)

    def choose(self, condition: Value, a: Value, b: Value) -> Value:
        text = f"select {operand(condition)}, {operand(a)}, {operand(b)}"
        return self.emit(text, a.type, a.lanes)

    def _change(self, how: str, value: Value, type: Type, lanes: int) -> Value:
        return self.emit(f"{how} {operand(value)} to {spell(type, lanes)}", type, lanes)

    def _packs(self, value: Value, type: Type) -> bool:
        """Whether `saturate` beats LLVM, which reorders the lanes after each of AVX2's packs."""
        four_registers = value.type in (I32, U32) and value.lanes % 32 == 0
        return four_registers and type in (I8, U8) and self.isa.has("avx2") and self.isa.lanes == 8

    def saturate(self, value: Value, type: Type) -> Value:
        if value.type != I32 or not self._packs(value, type):
            return super().saturate(value, type)

        def packed(name: str, type: Type, parts: list[Value]) -> list[Value]:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            return [self.intrinsic(f"x86.avx2.{name}", a.view(type), a, b) for a, b in pairs]

        words = packed("packssdw", I16, [value[at : at + 8] for at in range(0, value.lanes, 8)])
        parts = packed("packsswb" if type == I8 else "packuswb", type, words)
        return self.join([p.view(I32).shuffle([0, 4, 1, 5, 2, 6, 3, 7]).view(type) for p in parts])

    def convert(self, value: Value, type: Type) -> Value:
        if self._packs(value, type):
            return self.saturate(value.view(I32) & 255, U8).view(type)
        old, wider = value.type, type.itemsize > value.type.itemsize or value.type == BOOL
        if old.kind == "f":
            resize = "fpext" if wider else "fptrunc"
            how = {"f": resize, "i": "fptosi", "u": "fptoui"}[type.kind]
        elif type.kind == "f":
            how = "sitofp" if old.kind == "i" else "uitofp"
        elif wider:
            how = "sext" if old.kind == "i" else "zext"
        else:
            how = "trunc" if type.itemsize < old.itemsize else "bitcast"
        return self._change(how, value, type, value.lanes)

    def reinterpret(self, value: Value, type: Type, lanes: int) -> Value:
        return self._change("bitcast", value, type, lanes)

    def shuffle(self, a: Value, b: Value, picks: list[int]) -> Value:
        if a.lanes == 1:
            pair = spell(a.type, 2)
            a = self.emit(f"insertelement {pair} poison, {operand(a)}, i32 0", a.type, 2)
            a = b = self.emit(f"insertelement {operand(a)}, {operand(b)}, i32 1", a.type, 2)
        if len(picks) == 1:
            source, lane = divmod(picks[0], a.lanes)
            return self.emit(f"extractelement {operand((a, b)[source])}, i32 {lane}", a.type)
        mask = operand(self.constant(picks, I32))
        return self.emit(f"shufflevector {operand(a)}, {operand(b)}, {mask}", a.type, len(picks))

    def any(self, condition: Value) -> Value:
        if condition.lanes == 1:
            return condition
        return self.intrinsic(f"vector.reduce.or.v{condition.lanes}i1", condition[0], condition)

    def from_half(self, bits: Value) -> Value:
        if bits.lanes == 1 and self.isa.has("f16c"):
            # LLVM would merge the bits into a used register, which chains a loop's rounds together.
            pin = f'call <8 x i16> asm "", "=x,0"({operand(bits.spread(8))}) memory(none)'
            return self.from_half(self.emit(pin, U16, 8))[0]
        return bits.view(_HALF).cast(F32)

    def to_half(self, value: Value) -> Value:
        return value.cast(_HALF).view(U16)

    def advance(self, pointer: Pointer, index: Value) -> Pointer:
        text = f"getelementptr {spell(pointer.type)}, {operand(pointer)}, {operand(index)}"
        return replace(pointer, ref=self.emit(text).ref)

    def prefetch(self, pointer: Pointer) -> None:
        self.intrinsic("prefetch.p0", None, pointer, "i32 0", "i32 3", "i32 1")

    def pin(self, value: Value) -> Value:
        width = 4 * self.isa.lanes // value.type.itemsize
        if value.lanes < width or not self.isa.has("ssse3"):
            return value
        call = f'call {spell(value.type, width)} asm sideeffect "", "=v,0"'
        parts = (value[at : at + width] for at in range(0, value.lanes, width))
        return self.join([self.emit(f"{call}({operand(p)})", p.type, width) for p in parts])

    def _mask(self, lanes: int, count: Value) -> Value:
        return self.iota(lanes) < self.clip(count, 0, lanes).cast(I32)

    def load(self, pointer: Pointer, lanes: int, count: Value | None) -> Value:
        if count is None:
            text = f"load {spell(pointer.type, lanes)}, {operand(pointer)}, align 1"
            note = ", !invariant.load !{}" * (pointer.space == "constant")
            return self.emit(text + note, pointer.type, lanes)
        if lanes == 1:
            return self.load(pointer, 2, self.min(count, 1))[0]
        zero, mask = self.constant(0, pointer.type, lanes), self._mask(lanes, count)
        return self.intrinsic(f"masked.load.{_suffix(zero)}.p0", zero, pointer, "i32 1", mask, zero)

    def store(self, pointer: Pointer, value: Value, count: Value | None) -> None:
        if count is None:
            self.statement(f"store {operand(value)}, {operand(pointer)}, align 1")
        elif value.lanes == 1:
            with self.when(count > 0):
                self.store(pointer, value, None)
        elif value.type.itemsize < 4 and value.lanes > 4 and not self.isa.has("avx512bw"):
            self._store_in_pieces(pointer, value, self.clip(count, 0, value.lanes))
        else:
            mask = self._mask(value.lanes, count)
            self.intrinsic(f"masked.store.{_suffix(value)}.p0", None, value, pointer, "i32 1", mask)

    def _store_in_pieces(self, pointer: Pointer, value: Value, count: Value) -> None:
        """With no mask for such lanes, LLVM would branch for each. This does for each bit."""
        held = self.array(value.type, value.lanes)
        held.store(0, value)
        for size in (1 << bit for bit in range(value.lanes.bit_length())):
            with self.when((count & size).ne(0)):
                pointer.store(count & -2 * size, held.load(count & -2 * size, size))

    def lookup(self, values: np.ndarray, index: Value) -> Value:
        if self.isa.has("avx2") and permutes.fits(values, index, self.isa.lanes):
            return permutes.lookup(values, index, self.isa.lanes)
        return super().lookup(values, index)

    def _branch(self, condition: Value) -> str:
        """Go on where the condition holds, and return the label of where it does not."""
        yes, no = self._name(), self._name()
        self._lines += [f"br {operand(condition)}, label %{yes}, label %{no}", f"{yes}:"]
        return no

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        after = self._branch(condition)
        yield
        self._lines += [f"br label %{after}", f"{after}:"]

    @contextmanager
    def repeat(self) -> Iterator[Variable]:
        """Run the body of the `with` until it sets the variable to false."""
        again, top = self.variable(self.constant(True, BOOL)), self._name()
        self._lines += [f"br label %{top}", f"{top}:"]
        yield again
        after = self._branch(again.value)
        self._lines += [f"br label %{top}", f"{after}:"]

    def loop(self, start: Value, stop: Value, step: Value) -> Iterator[Value]:
        counter = self.variable(start)
        with self.when(start < stop), self.repeat() as again:
            current = counter.value
            yield current
            counter.value = current + step
            again.value = counter.value < stop
