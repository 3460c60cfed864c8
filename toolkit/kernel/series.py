"""The polynomials behind `math`. Each is what is left of a function without its first terms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .value import F32, Value

_LONG = 6  # terms, beyond which the processor no longer overlaps one vector's chain with the next


def _fitted(
    low: float, high: float, degree: int, taylor: Sequence[float] = ()
) -> Callable[..., Callable[[Value], Value]]:
    """Turn a function into its Chebyshev interpolant, fitted on first use; in float64, `taylor`."""

    def decorate(function: Callable[[float], float]) -> Callable[[Value], Value]:
        @functools.cache
        def fitted() -> list[float]:
            fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
            return fit.convert(kind=np.polynomial.Polynomial).coef.tolist()

        def horner(x: Value) -> Value:
            k, terms = x.k, fitted() if x.type == F32 else taylor
            total = k.constant(terms[-1], x.type)
            for term in terms[-2::-1]:
                total = k.mad(total, x, term)
                total = k.pin(total) if len(terms) > _LONG else total
            return total

        return horner

    return decorate


@_fitted(-0.347, 0.347, 5, [1 / math.factorial(i) for i in range(2, 14)])
def exp(r: float) -> float:
    return (math.expm1(r) - r) / r**2


@_fitted(0, 1 / 9, 4, [2 / i for i in range(3, 35, 2)])
def atanh(z: float) -> float:
    return 2 * (math.atanh(z**0.5) / z**0.5 - 1) / z


@_fitted(0, 0.03, 2)
def atanh_rest(z: float) -> float:
    return sum(2 * z**i / (2 * i + 5) for i in range(12))


@_fitted(0, 0.64, 3, [(-1) ** i / math.factorial(2 * i + 1) for i in range(1, 9)])
def sin(z: float) -> float:
    return (math.sin(z**0.5) / z**0.5 - 1) / z


@_fitted(0, 0.64, 3, [(-1) ** i / math.factorial(2 * i) for i in range(1, 9)])
def cos(z: float) -> float:
    return (math.cos(z**0.5) - 1) / z


@_fitted(0, 1, 6)
def erf(z: float) -> float:
    return math.erf(z**0.5) / z**0.5 - 1


@_fitted(0, 3, 7)
def log_erfc(beyond_one: float) -> float:
    return math.log(math.erfc(1 + beyond_one))


@_fitted(0, 0.5625, 4)
def normal_middle(z: float) -> float:
    return math.erf((z / 2) ** 0.5) / 2 / z**0.5


@_fitted(-0.6, 0.67, 11)
def normal_tail(u: float) -> float:
    """What is left of the normal distribution's tail at `t` without its steep factors."""
    t = 3 * (1 + u) / (1 - u)
    return math.erfc(t / 2**0.5) / 2 * math.exp(t * t / 2) * (t + 0.75) - 0.4375
