"""What a lane needs of a target."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from lanec.base.cache import in_use
from lanec.base.errors import Error
from lanec.ir.drafts import DRAFT_FORM, DRAFT_STEP, is_draft
from lanec.ir.plan import Signature
from lanec.ir.target import Target

from ..model.model import Model
from .budget import Budget

if TYPE_CHECKING:
    from lanec.ir.pipeline import Compiled


class Usage(NamedTuple):
    """The memory of all of a lane's state."""

    pages: int = 0
    bytes: int = 0


class Aborted(Error):
    """Another thread stopped the call."""


class State(ABC):
    """One sequence's state tensors."""

    in_order = True  # whether each call came at the next position; else no row is known to be blank, or dispensable
    floor = 0  # rows behind a window have been freed, so truncation cannot go below this position

    @property
    @abstractmethod
    def size(self) -> int:
        """The bytes that this state holds, shared or not."""

    @abstractmethod
    def fork(self) -> Self:
        """A copy that shares memory until one side writes."""

    @abstractmethod
    def read(self, name: str) -> np.ndarray:
        """A copy of one tensor."""

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        """A tensor that is not quantised, in blocks of rows that are not to be kept, the latest first."""
        yield self.read(name)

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
    """One sequence's part of a batch: one call of a step, or several of `decode` at consecutive positions."""

    state: State
    args: tuple[np.ndarray, ...]  # of `decode`: just the tokens, one for each call
    pos: int | None = None  # of `decode`, `prefill` and `draft`
    logits_rows: int = 1  # how many of the last calls give results


class Builds(ABC):
    """Turns a model into something that can run, and describes the result."""

    signatures: Mapping[str, Signature]
    notices: Sequence[str]
    files: Mapping[str, str | None] = {}  # the digest of each file that the program was read from
    variables: Mapping[str, str | float] = {}  # the strings and numbers that the program's top level binds
    row_bytes: int = 0  # the activations of one row of `decode`
    weight_bytes: int = 0

    @abstractmethod
    def __init__(self, model: Model) -> None: ...

    @property
    def drafts(self) -> bool:
        """Whether the program has a `draft` step."""
        return DRAFT_STEP in self.signatures and is_draft(DRAFT_STEP, self.signatures[DRAFT_STEP].params)

    def require_draft(self) -> None:
        if not self.drafts:
            raise Error(f"this lane has no step `{DRAFT_FORM}`", "compile it with `draft=`, or `--draft`")

    def refuse_draft(self, step: str) -> None:
        """For calls by name, which neither check its position nor give it its page."""
        if step == DRAFT_STEP and self.drafts:
            raise Error("`draft` runs only ahead of a sequence", "use `sequence.draft(token, count)`")

    @classmethod
    def describe(cls) -> str:
        """What the target would run on. Raises `Error`, with the cure, if it cannot run on this machine."""
        return cls.__doc__ or cls.__name__

    @classmethod
    def emit(cls, compiled: Compiled, formats: Sequence[str], folder: Path | None, arch: str | None) -> dict[str, Any]:
        """Facts about the generated code, for matrices in `formats`. Source and binaries go to `folder`, if given."""
        raise Error("this target generates no code", "choose another with `--target`")


class Executes(ABC):
    """Runs forward passes, one at a time."""

    aborting = False

    @abstractmethod
    def run(self, step: str, segments: Sequence[Segment]) -> list[np.ndarray]:
        """Each result, with the logits rows along its first axis, or all rows if a row count leads it.

        If it raises, the segments' state may be half written: the caller undoes that.
        """

    def synchronize(self) -> None:
        """Waits for the work that has been queued."""
        return

    def abort(self) -> None:
        """From another thread, makes the running forward pass raise soon."""
        self.aborting = True

    def recover(self) -> None:
        """Called once after `abort`, when nothing is running."""
        self.aborting = False

    def check_abort(self) -> None:
        if self.aborting:
            raise Aborted("the call was aborted", "its sequences are as they were before it")

    def close(self) -> None:
        """Called once, when nothing is running. Threads, mappings and device memory end with the objects that own them.

        Those are dropped here, since a traceback may keep the back end itself alive.
        """
        vars(self).clear()


class HoldsState(ABC):
    """Makes sequences' state, and accounts for its memory."""

    state_names: Sequence[str]
    draft_state: Sequence[str] = ()  # those of the names that change no result but those of `draft`
    half_caches: Sequence[str] = ()  # those that are KV caches in f16
    written: Mapping[str, str]  # for each step, the state that it writes: "none", "paged" or "any"
    snapshot_bytes: int  # what a fork must copy, once written, of the state that is not paged
    windowed = False  # whether rows behind a window are freed
    guarded = False  # whether several calls of `decode` in one segment need a state that is `in_order`

    @property
    def truncates(self) -> bool:
        """Whether truncation undoes `decode`."""
        return self.written.get("decode") != "any"

    @abstractmethod
    def new_state(self) -> State: ...

    def reserve(self, state: State, pos: int, count: int) -> None:
        """Takes the memory that `count` calls of `decode` will write. If it raises `OutOfMemory`, nothing is lost."""
        return

    def charge_to(self, budget: Budget) -> bool:
        """From now on, states take their bytes from this budget. Tells whether the back end can count them."""
        return False

    def usage(self) -> Usage:
        return Usage()


class Backend(Builds, Executes, HoldsState):
    """All that a lane needs of a target. `optional.py` has what a target may offer besides."""


def new_backend(model: Model) -> Backend:
    with in_use():  # so that `lanec cache` removes nothing that it has yet to open
        return backend_class(model.target)(model)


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


def write_emitted(folder: Path | None, name: str, source: str, files: Mapping[str, bytes]) -> dict[str, Any]:
    """Writes generated source, and other files, into a folder."""
    if folder is None:
        return {"source_bytes": len(source), "files": []}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, data in {name: source.encode(), **files}.items():
            (folder / file).write_bytes(data)
    except OSError as error:
        raise Error(f"cannot write to `{folder}`: {error.strerror}", "name a folder that can be written") from None
    return {"source_bytes": len(source), "files": sorted([name, *files])}
