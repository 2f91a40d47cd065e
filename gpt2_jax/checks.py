"""Checks of the arguments that many functions take. Each raises a ValueError that names the argument."""

import numbers
from collections.abc import Iterable, Mapping, Set
from typing import Any


def check_integer(name: str, value: object, least: int, most: int | None = None) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or (number := int(value)) < least or (most is not None and number > most):  # type: ignore[call-overload]
        limits = f"from {least} up" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be an integer {limits}, got {value!r}")
    return number


def check_ordered(name: str, values: object) -> Iterable[Any]:
    """Many texts, in order. Python would also iterate a dict's keys, a set in any order, and the numbers in bytes."""
    if not isinstance(values, Iterable) or isinstance(values, Mapping | Set | bytes | bytearray):
        raise ValueError(f"{name} must be a string or a list of strings, got {type(values).__name__}")
    return values
