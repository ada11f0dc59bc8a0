"""What a lane needs of a target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from lanec.ir.plan import Signature

from ..model import Model


class State(ABC):
    """One sequence's state tensors."""

    @abstractmethod
    def fork(self) -> Self:
        """A copy that shares memory until one side writes."""

    @abstractmethod
    def read(self, name: str) -> np.ndarray:
        """A copy of one tensor."""

    @abstractmethod
    def truncate(self, pos: int) -> None:
        """Gives the rows of paged state from `pos` on their starting values."""


class Segment(NamedTuple):
    """One sequence's share of a pass: one call of a step, or several of `decode` at consecutive positions."""

    state: State
    args: tuple[np.ndarray, ...]  # of `decode`: just the tokens, one for each call
    pos: int | None = None  # of `decode` and `prefill`
    wanted: int = 1  # how many of the last calls' results are wanted


class Backend(ABC):
    signatures: Mapping[str, Signature]
    state_names: Sequence[str]
    notices: Sequence[str]
    written: Mapping[str, str]  # for each step, the state that it writes: "none", "paged" or "any"
    snapshot_bytes: int  # what a sequence must copy to keep a fork of its state that is not paged
    row_bytes: int = 0  # the activations of one row of `decode`

    @abstractmethod
    def __init__(self, model: Model) -> None: ...

    @abstractmethod
    def new_state(self) -> State: ...

    @abstractmethod
    def run(self, step: str, segments: Sequence[Segment]) -> list[np.ndarray]:
        """Each result, for all wanted calls along its first axis, or for all rows if a row count leads it.

        If it raises, the segments' state may be half written: the caller undoes it.
        """
