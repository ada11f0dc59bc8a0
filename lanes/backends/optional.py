"""What only some targets offer. A back end inherits those that it has, and callers ask with `isinstance`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..model.options import Prefetch
from .base import Segment


class DeviceSampling(NamedTuple):
    """The settings of a device's sampler. The defaults take the likeliest token."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    penalised: Sequence[int] | np.ndarray = ()  # the ids seen so far; the device adds those that it chooses
    size: int | None = None  # ids from here on pad the vocabulary, and are never chosen
    seed: int = 0  # of this burst's draws, below 2**64


class RunAheadError(Exception):
    """A step of a burst failed a check, or gave logits that are not finite."""


class RunsAhead(ABC):
    """Samples on the device, so that several decode steps run before the host sees a token."""

    burst: int  # the most steps at a time; 0 if this program cannot run ahead

    @abstractmethod
    def run_ahead(self, segment: Segment, sampling: DeviceSampling) -> list[int]:
        """Runs `decode` once for each of the segment's tokens, choosing all but the first itself. Gives its choices."""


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


class TimesLaunches(ABC):
    @abstractmethod
    def time_launches(self, step: str) -> np.ndarray:
        """From now on, each launch of a step adds its seconds to its entry of this array."""
