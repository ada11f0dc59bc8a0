"""What only some targets offer. A back end inherits those that it has, and callers ask with `isinstance`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..model.options import Prefetch
from .base import Segment


@dataclass(frozen=True, eq=False)
class Penalties:
    """A request's penalties and bias at some point of its output. A device keeps a copy while this object lives."""

    repetition: float
    presence: float
    frequency: float
    seen: np.ndarray  # the ids that `repetition` applies to
    written: np.ndarray  # those that `presence` has been charged for
    shifted: np.ndarray  # those whose logits then get `shifts` added
    shifts: np.ndarray


class RowSampling(NamedTuple):
    """What a device does with a row of logits. The defaults take the likeliest token."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # below 2**64
    position: int = 0  # with the seed, it decides all random numbers
    size: int | None = None  # ids from here on pad the vocabulary, and are never chosen
    top: int | None = None  # asks for log-probabilities, with this many of the likeliest tokens
    penalties: Penalties | None = None
    recent: Sequence[int] = ()  # what was written since `penalties`: some hundreds of tokens at most
    mask: np.ndarray | None = None  # a bit for each allowed token, the lowest first
    token: int | None = None  # scores this one, and chooses none
    ranks_padding: bool = True  # whether ids from `size` on may be among the likeliest


class Sampled(NamedTuple):
    """What comes back in place of a row of logits."""

    token: int
    peak: float  # the largest logit after the mask and the penalties. If it is not finite, `token` is where it lies.
    # With `top`, of the model's own logits:
    logit: float  # the token's
    likeliest: int  # a NaN counts as the largest
    largest: float
    sum: float  # of exp(logit - largest)
    top: list[tuple[int, float]]  # tokens and logits: the largest first, and among equals the least id


class Samples(ABC):
    """Samples on the device, as part of the forward pass, so that the logits stay there."""

    burst: int  # the most `steps` at a time; 0 if this program's results are not logits

    @abstractmethod
    def sample(
        self, step: str, segments: Sequence[Segment], rows: Sequence[RowSampling | None], steps: int = 1
    ) -> list[Sampled | np.ndarray]:
        """`run`, for `decode` or `prefill`. `rows` are for the result's last rows, and None asks for one's logits.

        With more `steps`, one sequence's `decode` runs again on each chosen token, and there is a result for each.
        Their memory has been reserved.
        """


class DrawsTokens(ABC):
    """Samples on the host as `lanes/text/sampling.py` does, only faster."""

    @abstractmethod
    def drawer(
        self, random: np.random.Generator, temperature: float, top_k: int, top_p: float, min_p: float
    ) -> Callable[[np.ndarray], int]:
        """A function of contiguous f32 logits. It gives a token, or -1 if the largest logit is not finite."""


class ScanRecord:
    """One sequence's recurrent state from before a forward pass, and what the scans read in each of its rows."""


class Rescans(ABC):
    """Returns recurrent state to any row of a forward pass of `decode`, by running only the scans again."""

    rescans: bool  # whether that can be done for this program

    @abstractmethod
    def new_record(self, rows: int) -> ScanRecord:
        """It may raise `OutOfMemory`."""

    @abstractmethod
    def run_recorded(self, segments: Sequence[Segment], records: Sequence[ScanRecord | None]) -> list[np.ndarray]:
        """`run`, which fills the records of the segments that have one."""

    @abstractmethod
    def rescan(self, segment: Segment, record: ScanRecord) -> None:
        """`segment` has the first of the recorded rows, or none if the pass failed. The record is used up."""


class DeviceArrays(ABC):
    """Takes arguments, and gives results, that stay on the device. `np.asarray` copies one to the host."""

    @abstractmethod
    def adopt(self, value: Any) -> Any:
        """A copy of an array that already lies on the device; anything else as it is."""

    @abstractmethod
    def concatenate(self, parts: Sequence[Any]) -> Any:
        """One result of several forward passes."""


class NotContiguous(Exception):
    """A direct call was given a strided array, and ran nothing."""


class DirectCalls(ABC):
    """Runs a step that has no state or row count on the caller's own arrays."""

    @abstractmethod
    def on_buffers(self, step: str) -> Callable[[tuple[np.ndarray, ...]], None]:
        """A function of the step's arguments, followed by its results."""


class PrefetchesExperts(ABC):
    @abstractmethod
    def prefetch(self, threads: Prefetch) -> None:
        """Sets how many threads read routed experts from the weights' file."""


class TakesTurns:
    """Runs on the host's cores, and only while it holds `turn`, which it lets go of whenever a long batch pauses."""

    turn: AbstractContextManager[None] = nullcontext()


class TimesLaunches(ABC):
    running_seconds = 0.0  # grows by the time that a timed step spends outside Python: its launches, and between them
    rated_bandwidth: float | None = None  # bytes a second, by a device's data sheet

    @abstractmethod
    def time_launches(self, step: str) -> np.ndarray:
        """From now on, each launch of a step adds its seconds to its entry of this array."""
