"""Groups what repeats in every layer, so that it is shown once."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from lanec.base.errors import Origin

T = TypeVar("T")
NUMBER = re.compile("([0-9]+)")


def pattern(path: str) -> str:
    """A key that is equal for paths that differ only in their numbers."""
    return NUMBER.sub("0", path)


def site(origin: Origin) -> Hashable:
    """A key that is equal for one statement in each of the repeated layers."""
    return place(origin), pattern(origin.path)


def place(origin: Origin) -> str:
    """The line, and inside a layer the line that called it, since many may."""
    if not origin.calls or not origin.path:
        return str(origin)
    caller = origin.calls[-1].site
    return f"{origin} from {caller.file}:{caller.line}"


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items grouped by key, in the order of their first members."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def merged_path(paths: Iterable[str]) -> str:
    """One name for paths of one pattern, such as `layers.{0..29}.mlp`."""
    columns = (set(column) for column in zip(*map(NUMBER.split, paths), strict=True))
    return "".join(parts.pop() if len(parts) == 1 else _ranges(sorted(map(int, parts))) for parts in columns)


def _ranges(numbers: list[int]) -> str:
    runs = grouped(enumerate(numbers), lambda pair: pair[1] - pair[0])
    texts = [f"{run[0][1]}..{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs]
    return "{" + ",".join(texts if len(texts) <= 4 else [*texts[:2], "…", texts[-1]]) + "}"


def located(origins: list[Origin]) -> dict[str, Any]:
    """Where some origins of one site are."""
    return {"place": place(origins[0]), "path": merged_path(x.path for x in origins), "count": len(origins)}
