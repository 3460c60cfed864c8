"""The devices. Each backend is a package with the same functions; none imports another."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from ..errors import BadValue, DeviceError

HOST = ("reference", "cpu")


@functools.cache
def module(device: str, name: str) -> Any:
    """One module of a device's backend, such as its `memory` or its `matmul`."""
    return importlib.import_module(f"{__name__}.{device.partition(':')[0]}.{name}")


class Devices(list[str]):
    """Names, which a notebook shows beside their hardware."""


def devices() -> list[str]:
    """The devices here: "reference" (plain numpy), "cpu", and "opencl:0" and on if any."""
    try:
        return Devices([*HOST, *module("opencl", "runtime").names()])
    except DeviceError:
        return Devices(HOST)


def resolve(device: Any) -> str:
    """A device's full name. "opencl" is the best OpenCL device."""
    name = device.lower() if isinstance(device, str) else None
    if name in HOST:
        return name
    if name is not None and name.partition(":")[0] == "opencl":
        return module("opencl", "runtime").resolve(name)
    raise BadValue(f"unknown device {device!r}; the devices here are {', '.join(devices())}")
