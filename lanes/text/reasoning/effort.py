"""Turns OpenAI's `reasoning_effort` into the variables that a chat template reads."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from lanec.base.errors import FieldError
from lanec.base.json_values import Json
from lanec.weights.text_files import bundled

from ..probes import QUESTION, attempt, once_for_each

if TYPE_CHECKING:
    from ..tokenizer import Tokenizer

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
USUAL = ("low", "medium", "high")  # a template that only prints the effort need not name these


class Switches(NamedTuple):
    off: Json
    on: Json
    levels: dict[str, dict[int, str]]  # for each variable that takes an effort, its values by their place in EFFORTS

    @property
    def can_stop(self) -> bool:
        """Whether the template itself can ask for no reasoning."""
        return bool(self.off) or any(0 in values for values in self.levels.values())

    def variables(self, effort: str | None) -> Json:
        """An effort that the template lacks becomes the nearest that it has, or the higher of two."""
        if effort is None:
            return {}
        wanted, chosen = EFFORTS.index(effort), dict(self.off if effort == "none" else self.on)
        for name, values in self.levels.items():
            if ranks := [rank for rank in values if rank or not wanted]:
                chosen[name] = values[min(ranks, key=lambda rank: (abs(rank - wanted), -rank))]
        return chosen


def check_effort(effort: object) -> None:
    if effort is not None and effort not in EFFORTS:
        raise FieldError.unusable("reasoning_effort", f"it must be one of {', '.join(EFFORTS)}")


@once_for_each
def switches_of(tokenizer: Tokenizer) -> Switches:
    known, source = bundled("reasoning.json"), tokenizer.template_source

    def prompt(name: str, value: object) -> str:
        return attempt(tokenizer, [QUESTION], None, True, **{name: value})

    def named(word: str) -> bool:
        return bool(re.search(f"[\"']{word}[\"']", source))

    off, on, levels = {}, {}, {}
    for name, values in known["switches"].items():
        if name in source and "" != prompt(name, values["off"]) != prompt(name, values["on"]) != "":
            off[name], on[name] = values["off"], values["on"]
    ranked = [*((0, word) for word in known["no_effort"]), *list(enumerate(EFFORTS))[1:]]
    for name in known["efforts"]:
        if name in source:
            levels[name] = {
                rank: word for rank, word in ranked if (word in USUAL or named(word)) and prompt(name, word)
            }
    return Switches(off, on, levels)
