"""Prints a kernel as OpenCL C 1.2."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from .builder import COMPARISONS, Builder, Variable
from .value import BOOL, F32, F64, I32, U8, U16, U32, Pointer, Type, Value

LOCAL_TABLE_BYTES = 10 << 10  # of all a kernel's tables
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_FLOATS = {2: "half", 4: "float", 8: "double"}


def _width(lanes: int) -> str:
    return "" if lanes == 1 else str(lanes)


def spell(type: Type, lanes: int = 1) -> str:
    """A condition is an int: 1 when it is a true scalar, -1 in a vector's true lanes."""
    if type == BOOL:
        return "int" + _width(lanes)
    names = _FLOATS if type.kind == "f" else _INTEGERS
    return "u" * (type.kind == "u") + names[type.itemsize] + _width(lanes)


def _number(value: np.generic) -> str:
    type = value.dtype
    if type.kind != "f":
        number = int(value.item())
        suffix = "U" * (type.kind == "u") + "L" * (type.itemsize == 8)
        return f"({number + 1}{suffix} - 1)" if number < 0 else f"{number}{suffix}"
    if np.isnan(value):
        return "NAN"
    if np.isinf(value):
        return str(value).replace("inf", "INFINITY")
    return repr(value.item()) + "f" * (type != F64)


def address(pointer: Pointer) -> str:
    return f"((__{pointer.space} {spell(pointer.type)}*){pointer.ref})"


@dataclass(frozen=True)
class Image:
    """A line of pixels that a kernel reads through the texture cache."""

    k: OpenCLBuilder
    ref: str

    def load(self, index: Value, lanes: int = 4) -> Value:
        """The pixel whose first value has that number."""
        self.k.prototype("float4", "read_imagef", "__read_only image1d_buffer_t", "int")
        return self.k.emit(f"read_imagef({self.ref}, (int){(index // 4).ref})", F32, lanes)


def _declaration(parameter: Value | Pointer | Image, unchanging: bool) -> str:
    if isinstance(parameter, Value):
        return f"{spell(parameter.type)} {parameter.ref}"
    if isinstance(parameter, Image):
        return f"__read_only image1d_buffer_t {parameter.ref}"
    return f"__global uchar* {'restrict ' * unchanging}{parameter.ref}"


class OpenCLBuilder(Builder):
    """Builds one `__kernel`. Vectors have 1, 2, 4, 8 or 16 lanes.

    Unless the device `divides_exactly`, its float32 quotients and roots may be a few ulp off.
    """

    converts_half, most_lanes = True, 16
    options: tuple[str, ...] = ()  # for the driver's compiler

    def __init__(
        self, name: str, index: Type = I32, local_tables: bool = False, divides_exactly: bool = True
    ) -> None:
        self.name, self.index, self.divides_exactly = name, index, divides_exactly
        self._table_room = LOCAL_TABLE_BYTES * local_tables
        self.unchanging: set[str] = set()
        self._declarations: dict[str, None] = {}
        self._elements: dict[str, Type] = {}  # the declared type of each pointer's array
        self._copies: dict[str, tuple[Pointer, int]] = {}
        self.parameters: dict[str, Value | Pointer | Image] = {}
        self.extensions: set[str] = set()
        self.group: tuple[int, int] | None = None  # the work-group's size, if it must have one
        self._tables: dict[str, str] = {}
        self._arrays: list[str] = []
        self._lines: list[str] = []
        self._names, self._depth = 0, 1

    def text(self) -> str:
        declared = (_declaration(p, name in self.unchanging) for name, p in self.parameters.items())
        parameters = ",\n    ".join(declared)
        required = "__attribute__((reqd_work_group_size({}, {}, 1))) "
        attributes = required.format(*self.group) if self.group else ""
        return "\n".join([
            "#pragma OPENCL FP_CONTRACT OFF",
            *(f"#pragma OPENCL EXTENSION {name} : enable" for name in sorted(self.extensions)),
            *self._declarations,
            *(line.replace("@", name) for line, name in self._tables.items()),
            f"__kernel {attributes}void {self.name}(\n    {parameters}) {{",
            *self._arrays, *self._copy_tables(), *self._lines, "}\n",
        ])  # fmt: skip

    def _copy_tables(self) -> Iterator[str]:
        x, y, z = (f"get_local_size({axis})" for axis in range(3))
        me = f"get_local_id(0) + {x} * (get_local_id(1) + {y} * get_local_id(2))"
        for table, (copy, size) in self._copies.items():
            yield f"  for (int i = {me}; i < {size}; i += {x}*{y}*{z}) {copy.ref}[i] = {table}[i];"
        if self._copies:
            yield "  barrier(CLK_LOCAL_MEM_FENCE);"

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def _spell(self, type: Type, lanes: int = 1) -> str:
        if type.kind == "f" and type != F32:
            self.extensions.add(f"cl_khr_fp{8 * type.itemsize}")
        return spell(type, lanes)

    def declare(self, text: str) -> None:
        self._declarations[text] = None

    def prototype(self, result: str, name: str, *parameters: str) -> None:
        """Notes a call into the driver's library, which standard OpenCL C declares by itself."""

    def statement(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def emit(self, expression: str, type: Type, lanes: int = 1) -> Value:
        name = self._name()
        self.statement(f"{self._spell(type, lanes)} {name} = {expression};")
        return Value(self, name, type, lanes)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.statement(header + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.statement("}")

    def work_item(self, query: str = "global_id", axis: int = 0) -> Value:
        """The result of `get_global_id`, `get_local_id`, `get_group_id` and the like."""
        self.prototype("size_t", f"get_{query}", "uint")
        return self.emit(f"get_{query}({axis})", self.index)

    def barrier(self) -> None:
        self.prototype("void", "barrier", "cl_mem_fence_flags")
        self.statement("barrier(CLK_LOCAL_MEM_FENCE);")

    def parameter(self, name: str, type: Type | None = None) -> Value:
        value = Value(self, f"{name}_", self.index if type is None else type)
        self._spell(value.type)
        self.parameters[name] = value
        return value

    def buffer(self, name: str, type: Type) -> Pointer:
        pointer = self.parameters[name] = Pointer(self, f"{name}_", type)
        return pointer

    def image(self, name: str) -> Image:
        image = self.parameters[name] = Image(self, f"{name}_")
        return image

    def array(self, type: Type, size: int, space: str = "private") -> Pointer:
        name, element = self._name(), self._spell(type)
        self._arrays.append(f"  __{space} {element} {name}[{size}] __attribute__((aligned(64)));")
        self._elements[name] = type
        return Pointer(self, name, type, space)

    def table(self, values: np.ndarray) -> Pointer:
        if np.isnan(values).any():  # not every driver's NAN is a constant expression
            return self.table(values.view(f"u{values.itemsize}")).view(values.dtype)
        line = (
            f"__constant {self._spell(values.dtype)} @[] = {{{', '.join(map(_number, values))}}};"
        )
        return Pointer(self, self._tables.setdefault(line, self._name()), values.dtype, "constant")

    def lookup(self, values: np.ndarray, index: Value) -> Value:
        """A GPU's constant memory serves one address at a time, so work-groups copy the table."""
        table = self.table(values)
        source = address(table)
        if source not in self._copies:
            if values.nbytes > self._table_room:
                return table[index]
            self._table_room -= values.nbytes
            self._copies[source] = self.array(values.dtype, len(values), "local"), len(values)
        return self._copies[source][0][index]

    def variable(self, first: Value) -> Variable:
        name = self.emit(first.ref, first.type, first.lanes).ref
        return Variable(
            lambda: self.emit(name, first.type, first.lanes),
            lambda new: self.statement(f"{name} = {new.ref};"),
            first,
        )

    def literal(self, values: np.ndarray) -> Value:
        type, lanes = values.dtype, len(values)
        if type == BOOL:
            values = values.astype(I32) * (1 if lanes == 1 else -1)
        numbers = [_number(value) for value in values]
        items = numbers[0] if len(set(numbers)) == 1 else ", ".join(numbers)
        return Value(self, f"(({self._spell(type, lanes)})({items}))", type, lanes)

    def binary(self, symbol: str, a: Value, b: Value) -> Value:
        text = f"{a.ref} {symbol} {b.ref}"
        if symbol in COMPARISONS:
            return self.emit(self.converted(text, BOOL, a.lanes), BOOL, a.lanes)
        if symbol == "*" and a.type == U16 and a.lanes == 1:  # C would overflow a signed int
            return (a.cast(U32) * b.cast(U32)).cast(U16)
        if symbol == "/" and a.type == F32 and not self.divides_exactly:
            return self._refined(self.emit(text, F32, a.lanes), a, b, b)
        return self.emit(text, a.type, a.lanes)

    def _refined(self, rough: Value, product: Value, factor: Value, slope: Value) -> Value:
        """A step of Newton's method towards `rough * factor = product`."""
        rest = self.fma(-rough, factor, product)
        step = self.emit(f"{rest.ref} / {slope.ref}", F32, rough.lanes)
        return self.where((abs(step) < np.inf) & step.ne(0), rough + step, rough)

    def call(self, name: str, *args: Value) -> Value:
        text = f"{name.replace('neg', '-')}({', '.join(arg.ref for arg in args)})"
        if name == "mad":  # drivers fuse a contraction more reliably than their own `mad`
            result = self.emit(args[2].ref, args[0].type, args[0].lanes)
            product = f"{result.ref} += {args[0].ref} * {args[1].ref};"
            self.statement(f'{{ _Pragma("OPENCL FP_CONTRACT ON") {product} }}')
            return result
        type, lanes = args[0].type, args[0].lanes
        if name != "neg":
            self.prototype(spell(type, lanes), name, *[spell(type, lanes)] * len(args))
        result = self.emit(text, type, lanes)
        if name == "sqrt" and type == F32 and not self.divides_exactly:
            return self._refined(result, args[0], result, result + result)
        return result

    def choose(self, condition: Value, a: Value, b: Value) -> Value:
        test = condition.ref
        if a.lanes > 1 and a.type != BOOL and a.type.itemsize != 4:
            test = self.converted(test, np.dtype(f"i{a.type.itemsize}"), a.lanes)
        return self.emit(f"{test} ? {a.ref} : {b.ref}", a.type, a.lanes)

    def converted(self, text: str, type: Type, lanes: int) -> str:
        return f"convert_{spell(type, lanes)}({text})"

    def convert(self, value: Value, type: Type) -> Value:
        source = f"{value.ref} & 1" if value.type == BOOL else value.ref
        return self.emit(self.converted(source, type, value.lanes), type, value.lanes)

    def reinterpret(self, value: Value, type: Type, lanes: int) -> Value:
        return self.emit(f"as_{spell(type, lanes)}({value.ref})", type, lanes)

    def _vector(self, items: Sequence[str], type: Type, lanes: int) -> Value:
        return self.emit(f"({spell(type, lanes)})({', '.join(items)})", type, lanes)

    def shuffle(self, a: Value, b: Value, picks: list[int]) -> Value:
        items = [(a, b)[pick // a.lanes].ref for pick in picks]
        if a.lanes > 1:
            items = [f"{item}.s{pick % a.lanes:x}" for item, pick in zip(items, picks, strict=True)]
        if a.type == BOOL and (a.lanes == 1) != (len(picks) == 1):
            items = [f"-{item}" for item in items]
        return self._vector(items[:1] if len(set(items)) == 1 else items, a.type, len(picks))

    def join(self, parts: Sequence[Value]) -> Value:
        if parts[0].type == BOOL:
            return super().join(parts)
        return self._vector([p.ref for p in parts], parts[0].type, sum(p.lanes for p in parts))

    def any(self, condition: Value) -> Value:
        return condition if condition.lanes == 1 else self.emit(f"any({condition.ref})", BOOL)

    def from_half(self, bits: Value) -> Value:
        """Compilers let bytes and vectors alias `half`, but not a lone `ushort`."""
        held = bits.view(U8) if bits.lanes == 1 else self.emit(bits.ref, U16, bits.lanes)
        text = f"vload_half{_width(bits.lanes)}(0, (__private half*)&{held.ref})"
        return self.emit(text, F32, bits.lanes)

    def to_half(self, value: Value) -> Value:
        bits = self.emit("0", U8, 2) if value.lanes == 1 else self.emit("0", U16, value.lanes)
        store = f"vstore_half{_width(value.lanes)}_rte"
        self.statement(f"{store}({value.ref}, 0, (__private half*)&{bits.ref});")
        return bits.view(U16)

    def advance(self, pointer: Pointer, index: Value) -> Pointer:
        name, kind = self._name(), f"__{pointer.space} {self._spell(pointer.type)}*"
        self.statement(f"{kind} {name} = {address(pointer)} + {index.ref};")
        if pointer.ref in self._elements:
            self._elements[name] = self._elements[pointer.ref]
        return replace(pointer, ref=name)

    def load_vector(self, pointer: Pointer, lanes: int) -> Value:
        at, type = address(pointer), pointer.type
        punned = type not in (U8, self._elements.get(pointer.ref, type))
        if punned and lanes * type.itemsize <= 16:  # C lets only bytes alias another type
            return self.load_vector(pointer.view(U8), lanes * type.itemsize).view(type)
        return self.emit(f"*{at}" if lanes == 1 else f"vload{lanes}(0, {at})", type, lanes)

    def store_vector(self, pointer: Pointer, value: Value) -> None:
        if value.lanes == 1:
            self.statement(f"*{address(pointer)} = {value.ref};")
        else:
            self.statement(f"vstore{value.lanes}({value.ref}, 0, {address(pointer)});")

    def load(self, pointer: Pointer, lanes: int, count: Value | None) -> Value:
        if count is None:
            return self.load_vector(pointer, lanes)
        at, zero = address(pointer), self.constant(0, pointer.type).ref
        items = [f"({count.ref} > {lane} ? {at}[{lane}] : {zero})" for lane in range(lanes)]
        return self._vector(items, pointer.type, lanes)

    def store(self, pointer: Pointer, value: Value, count: Value | None) -> None:
        if count is None:
            return self.store_vector(pointer, value)
        at = address(pointer)
        for lane in range(value.lanes):
            self.statement(f"if ({count.ref} > {lane}) {at}[{lane}] = {value[lane].ref};")

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.block(f"if ({condition.ref})")

    def loop(self, start: Value, stop: Value, step: Value) -> Iterator[Value]:
        i, kind = self._name(), spell(self.index)
        with self.block(f"for ({kind} {i} = {start.ref}; {i} < {stop.ref}; {i} += {step.ref})"):
            yield Value(self, i, self.index)
