"""Checks of the plain values that callers give: numbers, sizes and names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from numbers import Integral

from .errors import Error, suggest


def whole(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, float) and value.is_integer():  # as some tools write a config's sizes
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise Error(f"`{name}` cannot be {value!r}", f"give a whole number from {least:,} to {most:,}")
    return int(value)


def byte_size(name: str, value: object) -> int:
    """A number of bytes, or a text such as "512MiB" or "2 GB". K, M, G and T alone are powers of 1,024."""
    if isinstance(value, str) and (
        match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])(IB|B)?|B?)", value.upper())
    ):
        number, prefix, suffix = match.groups()
        value = int(float(number) * (1000 if suffix == "B" else 1024) ** " KMGT".index(prefix or " "))
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise Error(f"`{name}` cannot be {value!r}", 'give a number of bytes, or a size such as "512MiB" or "2GB"')
    return int(value)


def one_of(name: str, value: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    if not isinstance(value, str) or value.lower() not in choices:
        listed = f"choose from {', '.join(choices)}"
        raise Error(f"`{name}` cannot be {value!r}", f"{suggest(str(value).lower(), choices)} {listed}".strip())
    return value.lower()


def names(name: str, value: object) -> tuple[str, ...]:
    """One string or several."""
    values = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(text, str) for text in values):
        raise Error(f"`{name}` cannot be {value!r}", "give a name, or a list of names")
    return values
