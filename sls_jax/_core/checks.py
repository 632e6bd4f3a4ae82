"""Checks of options, with errors that name the option and its range."""

import math
import numbers
from collections.abc import Callable

import jax

from sls_jax._core.types import PyTree, Scalar


def require_between(
    name: str, value: Scalar, low: float, high: float = math.inf, *, closed: bool = False
) -> None:
    """Require low < value < high, or value ≤ high if `closed`. Traced values cannot be checked."""
    if isinstance(value, jax.core.Tracer):
        return
    number = float(value)
    if not (low < number < high or (closed and number == high)):
        interval = f"({low:g}, {high:g}{']' if closed else ')'}"
        raise ValueError(f"{name} must lie in {interval}, but it is {number:g}.")


def require_positive(options: object, *names: str) -> None:
    """Of the attributes with these names, unless they are None."""
    for name in names:
        if (value := getattr(options, name)) is not None:
            require_between(name, value, 0)


def require_count(name: str, value: int, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, but it is {value!r}.")


def refusing_derivative(message: str) -> Callable[[PyTree], PyTree]:
    """The identity, which raises a TypeError if it is differentiated."""

    def refuse(*_: PyTree) -> PyTree:
        raise TypeError(message)

    identity = jax.custom_jvp(lambda tree: tree)
    identity.defjvp(refuse)
    return identity
