"""A device's measured limits: bandwidth by level of memory, and rate by family of arithmetic."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from dataclasses import dataclass
from typing import Any

from .. import backends
from ..errors import BadValue
from . import machine, tuned
from .display import Shown
from .host import host_lock
from .store import Store
from .timing import Timer, Timing

_SECONDS, _ROUNDS = 0.025, 4  # a probe takes several turns, as a core can be away for one


@dataclass(frozen=True, repr=False)
class Roofline(Shown):
    """`bandwidth` is GB/s of reading, for data of up to `sizes` bytes. `peaks` is GFLOP/s."""

    device: str
    hardware: str
    bandwidth: dict[str, float]
    sizes: dict[str, float]
    peaks: dict[str, float]

    def _family(self, timing: Timing) -> str:
        assert timing.problem
        wide = "float64" if "float64" in timing.problem.signature else "float32"
        named = timing.config.get("family", timing.config.get("accumulator"))
        if named == "scaled_int16":
            named = "int16"
        return next(name for name in (named, wide, "float32") if name in self.peaks)

    def limit(self, timing: Timing) -> tuple[float, str]:
        """The least time that a call's work can take, and what sets it."""
        level = next(name for name, size in self.sizes.items() if timing.bytes <= size)
        family, flops = self._family(timing), 0 if math.isnan(timing.flops) else timing.flops
        if timing.config.get("family") == "winograd":  # it makes 16 products do for 36
            family, flops = max("int16", "float32", key=self.peaks.__getitem__), flops * 16 / 36
        return max(
            (timing.bytes / self.bandwidth[level] / 1e9, f"{level} bandwidth"),
            (flops / self.peaks[family] / 1e9, family),
        )

    def plot(self, *timings: Any, **options: Any) -> Any:
        return importlib.import_module("toolkit.ui.plots").roofline(self, *timings, **options)

    def _facts(self) -> dict[str, str]:
        facts = {"device": f"{self.device}: {self.hardware}"}
        for level, rate in self.bandwidth.items():
            size = f" up to {self.sizes[level] / 1024:,.0f} KiB" * (level != "memory")
            facts[level] = f"{rate:,.1f} GB/s{size}"
        return facts | {family: f"{rate:,.1f} GFLOP/s" for family, rate in self.peaks.items()}


def _rate(work: float, run: Any) -> float:
    """Billions a second, at best: whatever disturbs a probe only slows it."""
    return work / min(each.seconds for each in Timer(run, True).samples(_SECONDS)) / 1e9


def _measure(device: str) -> dict[str, Any]:
    name = "cpu_probes" if device == "cpu" else "opencl_probes"
    probes = importlib.import_module(f"{__package__}.{name}")
    sizes = probes.levels(device)
    beyond = min(max(8 * max(sizes.values(), default=0), 1 << 28), 1 << 30)
    spans = {level: size // 2 for level, size in sizes.items()} | {"memory": beyond}
    bandwidth, peaks = dict.fromkeys(spans, 0.0), dict[str, float]()
    work = [(bandwidth, level, probes.reading(device, span)) for level, span in spans.items()]
    work += [(peaks, family, probe) for family, probe in probes.arithmetic(device)]
    with host_lock(alone=True):
        for found, name, probe in work * _ROUNDS:
            found[name] = max(found.get(name, 0), _rate(*probe))
    rates = list(bandwidth.values())  # data that fits one level also fits the next
    bandwidth = {level: max(rates[i:]) for i, level in enumerate(bandwidth)}
    return {"bandwidth": bandwidth, "sizes": sizes | {"memory": math.inf}, "peaks": peaks}


@functools.cache
def _known(path: Any, environment: str) -> dict[str, Any]:
    return {}


def roofline(device: str = "cpu", *, resume: bool = True) -> Roofline:
    """Measured once for the thread count in force, and stored.

    `resume=False` measures again, and keeps the higher of each figure.
    """
    if (device := backends.resolve(device)) == "reference":
        raise BadValue("the 'reference' device has no roofline; ask for that of 'cpu'")
    path, environment = tuned.database(), machine.environment(device)
    known = _known(path, environment)
    if not (known and resume):
        with contextlib.closing(Store(path)) as store:
            found = store.get("roofline", environment) or known
            if not (found and resume):
                before, found = found, _measure(device)
                for part in ("bandwidth", "peaks") if before else ():
                    found[part] = {
                        k: max(x, before[part].get(k, 0)) for k, x in found[part].items()
                    }
                store.put("roofline", environment, "roofline", found)
        known.update(found)
    return Roofline(device, machine.hardware(device), **known)


_doubted: set[str] = set()


def limit(timing: Timing) -> tuple[float, str]:
    """A call that beats the roofline shows that it was measured on a busy machine."""
    assert timing.problem
    device = timing.problem.device
    found = roofline(device).limit(timing)
    if found[0] > 1.2 * timing.median and device not in _doubted:
        _doubted.add(device)
        return roofline(device, resume=False).limit(timing)
    return found
