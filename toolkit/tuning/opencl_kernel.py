"""A user's own OpenCL kernel, as a callable that takes a `config` like the toolkit's operations."""

from __future__ import annotations

import functools
import inspect
import os
import re
import shlex
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from .. import backends, plans
from ..backends import HOST
from ..backends.opencl import memory, runtime
from ..errors import BadConfig, BadType, BadValue, BuildError
from ..tensor import Tensor
from .kernel_arguments import argument, form, is_dense
from .payload import digest
from .space import Unset, Values, as_restrictions, plain
from .subject import CHECKED_GRID, LOCAL_SIZES, UserKernel

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)', re.MULTILINE)
_KEPT = 64  # programs, and plans
_digest = functools.lru_cache(_KEPT)(digest)
_setting_arguments = threading.Lock()


@plans.cached
def _recent_plans() -> dict[Any, Any]:
    return {}


def _keep(cache: dict[Any, Any], key: Any, value: Any) -> None:
    cache[key] = value
    for old in list(cache)[:-_KEPT]:
        cache.pop(old, None)


def _headers(source: str, folders: Sequence[Path], found: dict[Path, str]) -> dict[Path, str]:
    """The text of every file that the source might include."""
    for name in _INCLUDE.findall(source):
        for path in (Path(os.path.abspath(folder / name)) for folder in folders):
            if path not in found and path.is_file():
                found[path] = path.read_text(errors="replace")
                _headers(found[path], [path.parent, *folders], found)
    return found


def _defines(config: Mapping[str, Any]) -> dict[str, str]:
    defines = {}
    for name, value in config.items():
        text = str(int(value) if isinstance(value, bool | np.bool_) else value)
        is_line = isinstance(value, int | float | str | np.generic) and text.isprintable()
        if not (isinstance(name, str) and name.isidentifier() and is_line) or text.endswith("\\"):
            raise BadConfig(
                f"a define is a name, and a number or a line of text; got {name!r}: {value!r}"
            )
        defines[name] = text
    return defines


def _may_read(code: str, name: str) -> bool:
    """Whether the preprocessor could meet a name: in the code, in a header, or by pasting."""
    code = re.sub(r"\\\s*\n", "", code)
    if name in code or "include" in code:
        return True
    pieces = {word for word in re.findall(r"\w+", code) if word in name}
    return "##" in code and bool(re.fullmatch(f"({'|'.join([*pieces, '[0-9]'])})+", name))


def _dimensions(size: Any) -> tuple[int, ...]:
    sizes = tuple(size) if np.ndim(size) else (size,)
    whole = all(isinstance(n, int | float | np.number) and n >= 1 and n == int(n) for n in sizes)
    if not (whole and 1 <= len(sizes) <= 3):
        raise BadConfig(f"a grid's size is one to three whole numbers from 1; got {size!r}")
    return tuple(map(int, sizes))


class _Plan(plans.Plan):
    def __init__(self, kernel: OpenCLKernel, args: Sequence[Any], config: plans.Config) -> None:
        self.config = {name: plain(value) for name, value in (kernel.config | config).items()}
        self.space = {}
        self.device = kernel.device_for(args)
        if not all(rule(Values(self.config)) for rule in kernel.restrictions):
            raise BadConfig(f"config {self.config} breaks a restriction of {kernel.__name__}")
        self.grid, self.group = kernel.sizes(args, self.config)
        if self.group and len(self.group) != len(self.grid):
            raise BadConfig(f"local size {self.group} and global size {self.grid} differ in length")
        self._text, self.handle, self.types = kernel.program(self.device, self.config)

    def run(self, buffers: tuple[Any, ...]) -> None:
        try:
            queue = runtime.device(self.device).queue
            with _setting_arguments:
                for i, value in enumerate(buffers):
                    self.handle.set_arg(i, value)
                event = cl.enqueue_nd_range_kernel(queue, self.handle, self.grid, self.group)
        except cl.Error as error:
            sizes = f"global size {self.grid} with local size {self.group}"
            if "INVALID_WORK" in str(error) or "OUT_OF_RESOURCES" in str(error):
                raise BadConfig(f"{self.device} cannot run {sizes}: {error}") from None
            raise runtime.failure(self.device, f"launch {sizes}", error) from error
        runtime.record("kernel", event)

    def source(self) -> str:
        return self._text


class OpenCLKernel(UserKernel):
    """Each config parameter becomes a `#define` before `source`.

    `grid(p)` gives `(global_size, local_size)` for a config; it may also take the call's arguments
    after `p`. `outputs` numbers the arguments that the kernel writes, and `updates` those that it
    reads and writes. `config` holds the defaults, `restrictions` are functions of a config, and
    `options` go to the compiler.
    """

    def __init__(
        self, source: str, name: str, *, grid: Callable[..., Any], outputs: Sequence[int] = (),
        updates: Sequence[int] = (), config: Mapping[str, Any] | None = None,
        restrictions: Any = None, options: str | Sequence[str] = (), device: str = "opencl",
    ) -> None:  # fmt: skip
        if not (isinstance(source, str) and isinstance(name, str)):
            raise BadType("OpenCLKernel takes the source text, and then the kernel's name")
        if not callable(grid):
            raise BadType("grid is a function: `lambda p: (global_size, local_size)`")
        self.source, self.__name__, self.grid, self.device = source, name, grid, device
        self.outputs, self.updates = (tuple(np.ravel(x).tolist()) for x in (outputs, updates))
        if not self.outputs + self.updates:
            raise BadValue("say which arguments the kernel writes, as in outputs=[2]")
        self.config, self.restrictions = dict(config or {}), as_restrictions(restrictions)
        self.options = shlex.split(options) if isinstance(options, str) else list(options)
        self._takes_args = any(
            p.default is p.empty for p in list(inspect.signature(grid).parameters.values())[1:]
        )
        self._programs: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_programs": {}}

    def __repr__(self) -> str:
        return f"OpenCLKernel({self.__name__!r}, config={self.config})"

    def identity(self) -> str:
        headers: dict[Path, str] = {}
        if "include" in self.source:
            folders = re.findall("\0-I[\0 ]*([^\0]+)", "\0" + "\0".join(self.options))
            _headers(self.source, [Path(), *map(Path, folders)], headers)
        return _digest(self.source, self.__name__, repr((self.options, self.config, headers)))

    def device_for(self, args: Sequence[Any]) -> str:
        away = sorted({x.device for x in args if isinstance(x, Tensor)} - set(HOST))
        if away[1:]:
            raise BadValue(f"the arguments are on {away[0]!r} and {away[1]!r}; move them with .to")
        if (device := away[0] if away else backends.resolve(self.device)) in HOST:
            raise BadValue(f"an OpenCL kernel needs an OpenCL device; got {device!r}")
        return device

    def sizes(self, args: Sequence[Any], config: Mapping[str, Any]) -> tuple[Any, Any]:
        values = Values(self.config | dict(config))
        found = self.grid(values, *args) if self._takes_args else self.grid(values)
        if not (isinstance(found, tuple | list) and len(found) == 2):
            raise BadType(f"grid must return (global_size, local_size); got {found!r}")
        whole, local = _dimensions(found[0]), None if found[1] is None else _dimensions(found[1])
        if values.keys() & LOCAL_SIZES:
            pairs = zip(LOCAL_SIZES, local or (1,) * len(whole), strict=False)
            local = _dimensions([values.get(name, size) for name, size in pairs])
        return whole, local

    def defines(self, config: Mapping[str, Any]) -> dict[str, str]:
        every = _defines(config)
        code = "\n".join([self.source, *self.options, *every.values()])
        return {name: text for name, text in every.items() if _may_read(code, name)}

    def program(self, device: str, config: Mapping[str, Any]) -> tuple[str, Any, list[str]]:
        """The full source, the kernel, and its parameters' types."""
        lines = [f"#define {name} {text}\n" for name, text in self.defines(config).items()]
        text, on = "".join([*lines, "#line 1\n", self.source]), runtime.device(device)
        if (key := (device, text, self.identity())) not in self._programs:
            quiet = warnings.catch_warnings(action="ignore")
            try:
                with quiet:
                    options = [*self.options, "-cl-kernel-arg-info"]
                    program = cl.Program(on.context, text).build(options)
                    handle = cl.Kernel(program, self.__name__)
            except cl.Error as error:
                lines = [x for x in str(error).splitlines() if re.search(r"\berror\b", x)]
                cause = "\n".join(lines[:5]) or str(error)
                raise BuildError(f"kernel {self.__name__!r} does not build: {cause}") from None
            kind = cl.kernel_arg_info.TYPE_NAME
            types = [str(handle.get_arg_info(i, kind)).strip("\0") for i in range(handle.num_args)]
            _keep(self._programs, key, (text, handle, types))
        return self._programs[key]

    def build(self, args: Sequence[Any], config: Mapping[str, Any]) -> None:
        _Plan(self, args, dict(config))

    def _plan(self, args: Sequence[Any], config: Any) -> Any:
        # Nothing tells where else a user's config is right, so it is tuned for these very sizes.
        signature = " ".join([self.identity(), *map(form, args)])
        key, recent = (self, signature, self.device_for(args), repr(config)), _recent_plans()
        plan = recent.get(key)
        if plan is None or (plan.grid, plan.group) != self.sizes(args, plan.config):
            moved = sum(x.nbytes for x in args if isinstance(x, Tensor | np.ndarray))
            problem = plans.Problem(self.__name__, signature, (), key[2], 0, moved)
            _keep(recent, key, plan := self._make(problem, args, config))
            plan.untuned = None  # it would keep the arguments alive
        return plan

    def _make(self, problem: plans.Problem, args: Sequence[Any], config: Any) -> plans.Plan:
        def build(chosen: plans.Config) -> plans.Plan:
            checked = chosen.pop(CHECKED_GRID, None)
            if checked and checked != repr(self.sizes(args, chosen)):
                raise BadConfig("the grid has changed since the kernel was tuned")
            return _Plan(self, args, chosen)

        if config is None:
            return plans.make(problem, build, ())
        if not isinstance(config, Mapping):
            raise BadConfig(f"config maps parameter names to values; got {config!r}")
        plan = _Plan(self, args, dict(config))
        plan.problem = problem
        return plan

    def __call__(self, *args: Any, config: Mapping[str, Any] | None = None) -> Any:
        """Launch the kernel, and return its outputs. Arrays go to the device, and come back."""
        try:
            plan = self._plan(args, config)
        except Unset as unset:
            raise BadConfig(f"{unset}. Pass config=, or tune the kernel for these sizes") from None
        if len(args) != len(plan.types):
            raise BadType(f"{self.__name__} takes {len(plan.types)} arguments; got {len(args)}")
        written = sorted((*self.outputs, *self.updates))
        for i in written:
            value = args[i] if i in range(len(args)) else None
            there = isinstance(value, Tensor) and value.device == plan.device and is_dense(value)
            if not there and not (isinstance(value, np.ndarray) and value.flags.writeable):
                raise BadType(
                    f"argument {i} is an output, so it must be a writable array, or a row-major "
                    f"tensor on {plan.device!r}"
                )
        buffers = [argument(i, x, plan.types[i], plan.device) for i, x in enumerate(args)]
        plans.launch(plan, tuple(buffers))
        for i in written:
            if isinstance(args[i], np.ndarray):
                raw = memory.download(plan.device, buffers[i], 0, args[i].nbytes)
                args[i][...] = raw.view(args[i].dtype.newbyteorder("=")).reshape(args[i].shape)
            elif args[i].packed:
                args[i].packed.clear()
        return args[written[0]] if len(written) == 1 else tuple(args[i] for i in written)
