"""What a pass is given beside the graph: the target, the options, and a place to say what it did."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from lanec.base.errors import Origin

from .target import FUSIONS, Target


class Note(NamedTuple):
    stage: str  # the pass
    outcome: str  # "matched", "missed" (it nearly matched) or "slow" (users are warned)
    origin: Origin
    text: str


@dataclass
class Job:
    target: Target
    without: frozenset[str] = frozenset()  # the passes that are switched off
    precision: str = "auto"  # one of `PRECISIONS`, for the back end
    notes: list[Note] = field(default_factory=list)
    running: str = ""

    def is_on(self, name: str) -> bool:
        """Whether neither the user nor the target has switched a pass off."""
        return name not in self.without and (name in self.target.fusions or name not in FUSIONS)

    def matched(self, origin: Origin, text: str) -> None:
        self.notes.append(Note(self.running, "matched", origin, text))

    def missed(self, origin: Origin, text: str) -> None:
        self.notes.append(Note(self.running, "missed", origin, text))

    def slow(self, origin: Origin, text: str) -> None:
        self.notes.append(Note(self.running, "slow", origin, text))
