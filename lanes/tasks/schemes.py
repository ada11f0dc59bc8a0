"""A scheme is the host code around a program's steps that only one family of models needs. The program names it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from lanec.base.errors import Error, suggest

from ..engine.text_lane import TextLane

Scheme = TypeVar("Scheme")


def chosen_scheme(lane: TextLane, variable: str, schemes: Mapping[str, Scheme]) -> Scheme:
    """The scheme whose name the program binds to `variable` at its top level. The first is the default."""
    name = lane.backend.variables.get(variable, next(iter(schemes)))
    if not isinstance(name, str) or name not in schemes:
        hint = f"{suggest(str(name), schemes)} choose from {', '.join(schemes)}".strip()
        raise Error(f"`{lane.model.program.name}` sets `{variable}` to {name!r:.100}, which is unknown", hint)
    return schemes[name]
