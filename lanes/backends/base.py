"""What a lane needs of a target."""

from __future__ import annotations

import importlib
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from lanec.base.errors import Error
from lanec.ir.plan import Signature
from lanec.ir.target import Target

from ..model.model import Model
from ..text.sampling import Sampler
from .budget import Budget

if TYPE_CHECKING:
    from lanec.ir.pipeline import Compiled


class Usage(NamedTuple):
    """Of all of a lane's state."""

    pages: int = 0
    bytes: int = 0


class NotContiguous(Exception):
    """From what `Backend.on_buffers` gives, before anything has run."""


class State(ABC):
    """One sequence's state tensors."""

    frees = True  # whether rows behind a window may be freed
    floor = 0  # rows behind a window have been freed, so truncation cannot go below this position

    @property
    @abstractmethod
    def size(self) -> int:
        """The bytes that it holds, shared or not."""

    @abstractmethod
    def fork(self) -> Self:
        """A copy that shares memory until one side writes."""

    @abstractmethod
    def read(self, name: str) -> np.ndarray:
        """A copy of one tensor."""

    def rows(self, name: str) -> int | None:
        """How many of a tensor's leading rows may have been written, if that is known."""
        return None

    @abstractmethod
    def write(self, name: str, values: np.ndarray) -> None:
        """Fills the leading rows of one tensor of a new state, with what `read` gave on any target."""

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
    files: Mapping[str, str | None] = {}  # the digest of each file that the program was read from
    written: Mapping[str, str]  # for each step, the state that it writes: "none", "paged" or "any"
    snapshot_bytes: int  # what a sequence must copy to keep a fork of its state that is not paged
    windowed = False  # whether it frees rows behind a window
    row_bytes: int = 0  # the activations of one row of `decode`
    weight_bytes: int = 0

    burst: int = 0  # the most steps that `run_ahead` takes; 0 if the host must choose each token
    aborting = False

    @abstractmethod
    def __init__(self, model: Model) -> None: ...

    @property
    def truncates(self) -> bool:
        """Whether truncation undoes `decode`."""
        return self.written.get("decode") != "any"

    @classmethod
    def describe(cls) -> str:
        """What it would run on. Raises `Error`, with the cure, if it cannot run on this machine."""
        return cls.__doc__ or cls.__name__

    @classmethod
    def emit(cls, compiled: Compiled, formats: Sequence[str], folder: Path | None, arch: str | None) -> dict[str, Any]:
        """Facts about the generated code, for matrices in `formats`. Source and binaries go to `folder`, if given."""
        raise Error("this target generates no code", "choose another with `--target`")

    @abstractmethod
    def new_state(self) -> State: ...

    @abstractmethod
    def run(self, step: str, segments: Sequence[Segment]) -> list[np.ndarray]:
        """Each result, for all wanted calls along its first axis, or for all rows if a row count leads it.

        If it raises, the segments' state may be half written: the caller undoes it.
        """

    def reserve(self, state: State, pos: int, count: int) -> None:
        """Takes the memory that `count` calls of `decode` will write. If it raises `OutOfMemory`, nothing is lost."""
        return

    def charge_to(self, budget: Budget) -> bool:
        """From now on, its states take their bytes from this budget. Tells whether it can count them."""
        return False

    def usage(self) -> Usage:
        return Usage()

    def run_ahead(self, segment: Segment, sampler: Sampler) -> list[int]:
        """Runs `decode` once for each of the segment's tokens, choosing all but the first itself. Gives its choices."""
        raise NotImplementedError

    def adopt(self, value: Any) -> Any:
        """A copy of an array that already lies on this target's device; anything else as it is."""
        return value

    def to_host(self, value: Any) -> np.ndarray:
        """An array that `adopt` gave, as NumPy's."""
        return np.asarray(value)

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """One result of several passes."""
        return np.concatenate(parts)

    def on_buffers(self, step: str) -> Callable[[tuple[np.ndarray, ...]], None] | None:
        """If the target can, a quick way to run a step that has no state or row count on its arguments and results."""
        return None

    def prefetch(self, threads: int | None) -> None:
        """Sets how many threads read routed experts from their file, if the weights stay in one."""
        return

    def abort(self) -> None:
        """From another thread, makes the running pass raise soon."""
        self.aborting = True

    def recover(self) -> None:
        """Called once after `abort`, when no pass is running."""
        self.aborting = False

    def synchronize(self) -> None:
        """Waits for the work that has been queued."""
        return

    def check_abort(self) -> None:
        if self.aborting:
            raise Error("the call was aborted", "its sequences are as they were before it")


def backend_class(target: Target) -> type[Backend]:
    module, _, name = target.backend.partition(":")
    subject, hint = f"the `{target.name}` target's back end `{target.backend}`", "correct its `lanec.Target`"
    if not module or not name:
        raise Error(f"{subject} is not of the form `module:class`", hint)
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise Error(f"{subject} does not load: {error}", f"install what is missing, or {hint}") from error
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        raise Error(f"{subject} lacks {', '.join(f'`{method}`' for method in missing)}", "define them in that class")
    return found


def write_emitted(folder: Path | None, name: str, source: str, files: Mapping[str, Path]) -> dict[str, Any]:
    """Writes generated source, and copies of `files`, into a folder."""
    if folder is None:
        return {"source_bytes": len(source), "files": []}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
        for copy, path in files.items():
            shutil.copyfile(path, folder / copy)
    except OSError as error:
        raise Error(f"cannot write to `{folder}`: {error.strerror}", "name a folder that can be written") from None
    return {"source_bytes": len(source), "files": sorted([name, *files])}
