"""From a point of a space to a trial: the operands, their right result, and the call's options."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import plans
from ..backends.cpu import runtime
from ..dtypes import Scalar
from ..errors import BadConfig, BadType, BadValue, DeviceError
from ..ops.quantize import quantize
from ..ops.storage import borrow
from ..options import as_amount
from ..tensor import Tensor
from . import tuned
from .arguments import converted, reshaped
from .checks import Expected, rms
from .host import await_rest, host_lock
from .operands import Operand, is_data
from .payload import Case, Trial, digest, pickled
from .space import Point
from .subject import Subject, called, names
from .timing import main_plan

_PREPARING = {"shape", "format", "input_dtype", "device"}  # these change the operands
REFUSALS = BadValue, BadType, DeviceError, MemoryError  # of one case, which leave the others be


def _fingerprint(value: Any) -> str:
    """A value, in a form that changes when it does."""
    if isinstance(value, Operand):
        return value.digest()
    if value is None or isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, Mapping):
        return repr(sorted((str(name), _fingerprint(each)) for name, each in value.items()))
    try:
        return hashlib.sha256(pickled(value)).hexdigest()
    except BadType:
        return f"{value!r} {id(value)}"


def _brief(value: Any) -> str:
    if is_data(value):
        return f"{value.dtype.name}{list(value.shape)}"
    return getattr(value, "__name__", None) or str(value)[:60]


class Cases:
    """Decides what each parameter means, and builds the cases. The latest few are kept."""

    def __init__(
        self, subject: Subject, reference: Any = None, tolerance: float | None = None,
        inputs: Any = None, outputs: Sequence[int] = (), updates: Sequence[int] = (),
        flops: Any = None,
    ) -> None:  # fmt: skip
        tolerance = None if tolerance is None else as_amount("tolerance", tolerance)
        if inputs is not None and (subject.args or not callable(inputs)):
            raise BadType("inputs is a function that returns the arguments, in place of giving any")
        self.subject, self.reference, self.tolerance = subject, reference, tolerance
        self.inputs, self.flops, kernel = inputs, flops, subject.kernel
        self.outputs = tuple(outputs or (kernel.outputs if kernel else ()))
        self.updates = tuple(updates or (kernel.updates if kernel else ()))
        self._for_inputs = names(inputs)[0] if inputs else set()
        self._read = {n for f in (reference, flops) if callable(f) for n in names(f)[0]}
        self._recent: dict[str, Case | Exception] = {}
        self.local = True  # whether workers take on this process's threads and instruction set
        self.untuned = False  # whether a point without a config stands for the defaults

    def _is_keyword(self, name: str) -> bool:
        subject = self.subject
        special = name in _PREPARING | self._for_inputs | {"threads"}
        return name in subject.named or (subject.is_open and not special)

    def shapes_case(self, name: str) -> bool:
        """Whether a parameter changes the operands, or the right result."""
        if name in self._for_inputs or name in self._read:
            return True
        if self._is_keyword(name):
            return self.subject.is_operation and name not in ("config", "precision")
        return name in _PREPARING or (name == "effort" and self.subject.kernel is None)

    def check(self, parameters: Sequence[str]) -> None:
        subject = self.subject
        for name in parameters:
            known = self._is_keyword(name) or self.shapes_case(name) or name == "threads"
            if not known and "config" not in subject.named:
                listed = ", ".join(sorted(subject.named)) or "none"
                raise BadValue(f"{subject.name} has no parameter {name!r}; it has: {listed}")
        if "effort" in parameters and not (subject.kernel or self._is_keyword("effort")):
            if "effort" in self._for_inputs or {"format", "input_dtype"} & set(parameters):
                return
            raise BadValue("effort applies to quantizing: give a 'format' to vary with it")

    def split(self, point: Point) -> tuple[Point, Trial]:
        """The parameters that decide the case, and the trial on it."""
        subject, keywords = self.subject, {}
        shaping = {name: value for name, value in point.items() if self.shapes_case(name)}
        config = point.get("config", subject.keywords.get("config"))
        threads = runtime.threads() if self.local else None
        for name, value in point.items():
            preparing = name in _PREPARING | self._for_inputs or name == "effort"
            if self._is_keyword(name):
                keywords[name] = value
            elif name == "threads" and not (subject.is_known and "config" in subject.named):
                threads = value
            elif not preparing and "config" in subject.named:
                config = {**(config or {}), name: value}
        if config is not None or (self.untuned and subject.is_known):
            keywords["config"] = config or {}
        return shaping, Trial(keywords, threads, runtime.isa().name if self.local else None)

    def case(self, shaping: Point) -> Case:
        key = _fingerprint(shaping)
        if key not in self._recent:
            for old in list(self._recent)[:-1]:
                del self._recent[old]
            try:
                with host_lock(alone=False):
                    self._recent[key] = self._build(shaping)
                    await_rest()
            except REFUSALS as refusal:
                self._recent[key] = refusal
        if isinstance(found := self._recent[key], Exception):
            raise found.with_traceback(None)
        return found

    def release(self) -> None:
        self._recent.clear()

    def key(self, case: Case, trial: Trial) -> str:
        kernel, sizes = self.subject.kernel, None
        if kernel:
            args = case.views
            with contextlib.suppress(BadConfig):  # the trial will say so
                sizes = kernel.sizes(args, trial.keywords.get("config") or {})
        plain = "config" not in trial.keywords and self._tuned
        return digest(
            case.key, _fingerprint(trial.keywords), trial.threads, trial.isa, sizes, plain
        )

    def _arguments(self, own: Point, shaping: Point) -> list[Any]:
        subject = self.subject
        args = list(subject.args)
        if self.inputs:
            made = called(self.inputs, (), shaping)
            args = list(made) if isinstance(made, tuple | list) else [made]
        if subject.is_operation:
            args = [np.asarray(x) if isinstance(x, list) else x for x in args]
        return reshaped(subject.name, args, own["shape"]) if "shape" in own else args

    def _operands(self, args: list[Any], keywords: Point, device: Any) -> dict[int | str, Any]:
        given: dict[int | str, Any] = {**dict(enumerate(args)), **keywords}  # type: ignore[dict-item]
        if self.subject.kernel:  # it reads arrays row by row
            given = {
                k: np.array(v, order="C") if type(v) is np.ndarray else v for k, v in given.items()
            }
        return {k: Operand(v, device) if is_data(v) else v for k, v in given.items()}

    def _expect(self, arguments: dict[int | str, Any], point: Point) -> tuple[Any, list[Any]]:
        """The reference's result, and the plans that it launched."""
        subject, reference = self.subject, self.reference
        if not callable(reference) and (reference is not None or not subject.is_operation):
            return reference, []
        device = "cpu" if reference else "reference"
        host = {k: v.host(device) if isinstance(v, Operand) else v for k, v in arguments.items()}
        args = [host.pop(i) for i in range(len(host)) if i in host]
        keywords = {str(k): v for k, v in host.items() if k not in ("config", "out")}
        if reference:
            plain = [np.array(x) if isinstance(x, Tensor) and subject.kernel else x for x in args]
            result = called(reference, plain, keywords | point, self.outputs)
            written = [plain[i] for i in sorted((*self.outputs, *self.updates))]
            if result is None and not written:
                raise BadValue("the reference returned None; it must return the right result")
            return tuple(written) if result is None else result, []
        if subject.function is quantize:
            return args[0], []
        if isinstance(out := arguments.get("out"), Operand):
            keywords.setdefault("dtype", out.dtype)
        with plans.recording() as launched:
            return subject.function(*args, **keywords), launched

    def device(self, args: Sequence[Any], keywords: Point) -> str | None:
        """Where a call runs, if not on the "cpu"."""
        subject = self.subject
        given = (*subject.args, *args, *(subject.keywords | keywords).values())
        away = (x.device for x in given if isinstance(x, Tensor) and x.device != "cpu")
        return next(away, subject.kernel.device if subject.kernel else None)

    def _build(self, shaping: Point) -> Case:
        subject, kernel = self.subject, self.subject.kernel
        ours = (n for n in shaping if not self._is_keyword(n) and n not in self._for_inputs)
        own = {name: shaping[name] for name in ours}
        keywords = subject.keywords | {k: v for k, v in shaping.items() if self._is_keyword(k)}
        original = self._arguments(own, shaping)
        for i in (*self.outputs, *self.updates):
            if not (isinstance(i, int) and 0 <= i < len(original) and is_data(original[i])):
                raise BadValue(f"outputs and updates number arrays from 0; argument {i} is none")
        args = converted(original, own, self.outputs)
        away = self.device(args, keywords)
        device = own.get("device", away if kernel or "shape" in own else None)
        arguments = self._operands(args, keywords, device)
        result, launched = self._expect(arguments, shaping)
        outputs: tuple[int | str, ...] = self.outputs
        if isinstance(arguments.get("out"), Operand):
            outputs += ("out",)
        elif launched and "out" in subject.named and result.dtype.block_size == 1:
            arguments["out"] = Operand(result, device or away or "cpu")
            outputs += ("out",)

        main, least = main_plan(launched), 0.0
        depth = None if main is None else 0
        if main and "precision" in subject.named:
            depth = main.problem.sizes[2]
            if keywords.get("activation") is None:  # what cancels in a sum still left its error
                sides = [rms(borrow(x).numpy()) for x in args[:2]]
                least = math.prod(sides) * depth**0.5 * abs(keywords.get("alpha", 1))
                least *= not (isinstance(result.dtype, Scalar) and result.dtype.is_integer)

        def expected(result: Any) -> list[Expected] | None:
            results = result if isinstance(result, tuple) else (result,)
            return None if result is None else [Expected.of(each, least) for each in results]

        unconverted = None
        if {"format", "input_dtype"} & own.keys():
            unconverted = expected(
                self._expect(self._operands(original, keywords, None), shaping)[0]
            )
        lossy = subject.function is quantize and self.tolerance is None
        flops = called(self.flops, args, shaping) if callable(self.flops) else self.flops
        flops = None if flops is None else as_amount("flops", flops)
        case = Case(
            subject.function, arguments, outputs, self.updates, expected(result), unconverted,
            math.inf if lossy else self.tolerance, depth, device or away or "cpu", flops,
            self._label(args, shaping),
        )  # fmt: skip
        results = [*(case.expected or ()), *(unconverted or ())]
        case.key = digest(
            self._identity, [plan.problem.signature for plan in launched], _fingerprint(arguments),
            [Operand(each.values).digest() for each in results],
            outputs, self.updates, self.tolerance, case.device, flops,
        )  # fmt: skip
        return case

    def _label(self, args: Sequence[Any], shaping: Point) -> str:
        kernel, fixed = self.subject.kernel, self.subject.keywords | shaping
        parts = list(map(_brief, args))
        for name, value in fixed.items():  # rows of one label are raced on the same operands
            is_whole = name not in shaping or repr(value) in (brief := _brief(value), repr(brief))
            parts.append(
                f"{name}={_brief(value)}" + f"#{digest(_fingerprint(value))[:6]}" * (not is_whole)
            )
        version = f"#{digest(kernel.identity())[:6]}" if kernel else ""
        return f"{self.subject.name}{version}({', '.join(parts)})"

    @functools.cached_property
    def _tuned(self) -> str:
        """A call without a config runs whatever was tuned."""
        return digest([entry for table in tuned.tables() for entry in table.items() if entry[1]])

    @functools.cached_property
    def _identity(self) -> str:
        subject = self.subject
        if subject.is_known:
            return subject.kernel.identity() if subject.kernel else subject.name
        try:
            code = inspect.getsource(inspect.getmodule(subject.function) or subject.function)
        except (OSError, TypeError):
            code = ""
        return _fingerprint(subject.function) + code
