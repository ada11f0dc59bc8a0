"""Drafts by the program's own `draft` step."""

from __future__ import annotations

from ..state.sequence import Sequence
from .drafters import LearnedDrafter


class ProgramDrafter(LearnedDrafter):
    """All that the step needs is in the sequence's state, so there is never anything to catch up on."""

    def predict(self, sequence: Sequence, tokens: list[int], count: int) -> list[int]:
        return sequence.draft(tokens[-1], count)
