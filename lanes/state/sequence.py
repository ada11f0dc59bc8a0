"""A sequence: state, a position, and the calls that change them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from collections.abc import Sequence as Listed
from functools import partial
from typing import Any, Self

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error, suggest
from lanec.ir.drafts import DRAFT_STEP
from lanec.ir.lora import LOAD_STEP
from lanec.weights.adapters import Adapter

from ..backends.base import Segment, State
from .arguments import INT_RANGE, as_arguments, as_array, as_tokens
from .calls import Call
from .draft_step import drafts_after
from .edits import Edits, edit_call
from .executor import Executor
from .history import checked_call
from .timeline import Result, Timeline, advance
from .unsplit import run_start


class UnknownStateError(Error, KeyError):
    pass


class Sequence:
    """A call that fails or is interrupted leaves the sequence as it was."""

    def __init__(self, lane: Executor) -> None:
        self.lane = lane
        self.captured: dict[str, np.ndarray] = {}  # the intermediates that `capture` asked for, from the last call
        self._timeline = Timeline(lane)

    @property
    def pos(self) -> int:
        """The tokens consumed."""
        return self._timeline.pos

    @property
    def tokens(self) -> list[int]:
        """The ids that the sequence has consumed."""
        with self.lane.lock:
            return self._timeline.history.tokens()

    @property
    def begun(self) -> bool:
        """Whether the sequence has consumed a token, or run `encode`."""
        return self.pos > 0 or self._timeline.history.has_run("encode")

    @property
    def state(self) -> Mapping[str, np.ndarray]:
        """A copy of each state tensor, by its path."""
        return _StateView(self._timeline)

    def prefill(self, tokens: Any, all_logits: bool = False) -> Any:
        """Consumes tokens. Gives the last one's logits, or with `all_logits` a row for each."""
        tokens = as_tokens(tokens)
        step = "prefill" if "prefill" in self.lane.steps and not all_logits else "decode"
        with self.lane.lock:
            results = advance([self._timeline], [self._next(step, tokens)], self.lane.execute, all_logits)
            return self._returned(step, results if all_logits else [result[-1, ...] for result in results])

    def decode(self, token: Any) -> Any:
        """Consumes one token, and gives the next one's logits."""
        tokens = np.array([token], np.int32) if type(token) is int and token in INT_RANGE else _one_token(token)
        lane, timeline = self.lane, self._timeline
        with lane.lock:
            call = checked_call(lane, "decode", (tokens,), timeline.pos, timeline.pos)
            results = advance([timeline], [call], lane.execute)
            if len(results) == 1 and not lane.signatures["decode"].captured:
                return results[0][0, ...]
            return self._returned("decode", [result[0, ...] for result in results])

    def call(self, step: str, *values: Any) -> Any:
        """Runs any step. `decode` and `prefill` advance the position if they are given the sequence's own."""
        signature = self.lane.signature(step)
        args: tuple[np.ndarray, ...]
        with self.lane.lock:
            if step in ("decode", "prefill"):
                tokens, pos = as_arguments(step, signature.params, values)
                args, at = (tokens.reshape(-1),), int(pos)
            else:
                args, at = as_arguments(step, signature.params, values, self.lane.adopt), None
            call = checked_call(self.lane, step, args, at, self.pos)
            if at not in (None, self.pos):
                self._timeline.keep_all_rows()
            results = advance([self._timeline], [call], self.lane.execute)
            fixed = (all(isinstance(size, int) for size in port.shape) for port in signature.results)
            return self._returned(step, [x[-1, ...] if one else x for x, one in zip(results, fixed, strict=True)])

    def draft(self, token: Any, count: int) -> list[int]:
        """The tokens that the program's `draft` foresees after `token`, were that consumed next. Nothing changes."""
        first, count = int(_one_token(token)[0]), whole("count", count, 1, self.lane.context)
        with self.lane.lock:
            calls = list(drafts_after(self._timeline, first, count))
        columns = [np.concatenate(column) for column in zip(*calls, strict=True)]
        return self._returned(DRAFT_STEP, columns).tolist() if columns else []

    def fork(self) -> Sequence:
        """A copy that shares memory with this one until either writes it."""
        other = Sequence(self.lane)
        with self.lane.lock:
            other._timeline.copy(self._timeline)
        return other

    def swap(self, other: Sequence) -> None:
        """Exchanges all that two sequences of one lane hold. With an earlier fork, it is a rollback at no cost."""
        with self.lane.lock:
            self._timeline, other._timeline = other._timeline, self._timeline

    def rollback(self, pos: int) -> None:
        """Returns to an earlier position, as if no later token had been consumed."""
        with self.lane.lock:
            pos = whole("pos", pos, 0, self.pos)
            if (start := self._outside_run(pos)) != pos:
                raise Error(
                    f"position {pos} lies among tokens that see each other", f"roll back to {start}, before them"
                )
            self._timeline.rollback(pos)

    def _outside_run(self, pos: int) -> int:
        """`pos`, or the start of the run of the lane's `unsplit_token` that one `prefill` took across it."""
        token = self.lane.unsplit_token
        call = None if token is None else self._timeline.history.call_across(pos)
        return call.pos + run_start(call.args[0], pos - call.pos, token) if call and call.step == "prefill" else pos

    def adapt(self, adapter: Adapter | str | os.PathLike[str]) -> None:
        """Later calls run with this LoRA adapter. State that is already there stays as it is."""
        with self.lane.lock:
            call = checked_call(self.lane, LOAD_STEP, self.lane.adapter(adapter).factors, None, self.pos)
            advance([self._timeline], [call], self.lane.execute)

    def edit(self, edits: Edits) -> None:
        """Later calls run with these edits, in place of any earlier ones. State that is there stays as it is."""
        with self.lane.lock:
            call = checked_call(self.lane, *edit_call(self.lane, edits, self.pos), None, self.pos)
            advance([self._timeline], [call], self.lane.execute)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state, and the calls that made it, for `Lane.restore`."""
        from .saving import save_timeline

        with self.lane.lock:
            save_timeline(path, self._timeline)

    @classmethod
    def restore(cls, lane: Executor, path: str | os.PathLike[str], same_program: bool = False) -> Self:
        from .saving import load_timeline

        sequence = cls(lane)
        with lane.lock:
            sequence._timeline = lane.widening(partial(load_timeline, path, lane, same_program))
            sequence.checkpoint()
        return sequence

    def expect(self, length: int) -> None:
        """Says how long the sequence is about to grow, so that `longer_than` answers for that length at once."""
        self._timeline.expected = whole("length", length, 0, self.lane.context)

    def checkpoint(self, lasting: bool = False) -> None:
        """Makes a later rollback to the present position cost no replay. The latest `lasting` one is dropped last."""
        with self.lane.lock:
            if self.lane.needs_snapshots:
                self._timeline.history.snapshot(self._timeline.present(), self.pos, asked=True)
                if lasting:
                    self._timeline.history.prefer_last()

    def cheap_rollback(self, pos: int, length: int = 0) -> int:
        """The last position up to `pos` to which a rollback replays no token, if only `decode` has run since.

        `length` is what the sequence would then grow to.
        """
        with self.lane.lock:
            if self.lane.variant(max(pos, length)) != self._timeline.variant:
                return 0
            self._timeline.settle()
            state, pos = self._timeline.state, self._outside_run(pos)
            if state and (pos == self.pos or (self.lane.truncates and pos >= state.floor)):
                return pos
            return self._timeline.history.last_snapshot(pos)

    def reserve(self, count: int) -> None:
        """Takes the memory for `count` more tokens now. If it raises `OutOfMemory`, nothing has been lost."""
        lane, timeline = self.lane, self._timeline
        with lane.lock:
            count = whole("count", count, 1, lane.context - timeline.pos)
            lane.widening(lambda: lane.backend.reserve(timeline.ready(), timeline.pos, count))

    def shed(self) -> bool:
        """Frees the snapshots that only make rollback faster. Tells whether there were any."""
        with self.lane.lock:
            return self._timeline.history.shed()

    @property
    def size(self) -> int:
        """About how many bytes of state and history the sequence holds, shared or not."""
        state, history = self._timeline.held, self._timeline.history
        return (state.size if state else 0) + history.snapshots * self.lane.snapshot_bytes + history.size

    def close(self) -> None:
        with self.lane.lock:
            self._timeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _next(self, step: str, tokens: np.ndarray) -> Call:
        return checked_call(self.lane, step, (tokens,), self._timeline.pos, self._timeline.pos)

    def _returned(self, step: str, results: Listed[np.ndarray]) -> Any:
        names = self.lane.signature(step).captured
        count = len(results) - len(names)
        self.captured = dict(zip(names, results[count:], strict=True))
        return _unwrapped(results[:count])


def decode_batch(lane: Executor, sequences: Listed[Sequence], tokens: Any) -> Any:
    sequences = list(sequences) if isinstance(sequences, Iterable) else [sequences]
    if not all(isinstance(sequence, Sequence) and sequence.lane is lane for sequence in sequences):
        raise Error("`decode` takes a list of this lane's sequences", "make them with `lane.sequence()`")
    tokens = as_tokens(tokens)
    if len(tokens) != len(sequences):
        raise Error(f"{len(sequences)} sequence(s) cannot take {len(tokens)} token(s)", "give one token for each")
    if len(set(sequences)) < len(sequences):
        raise Error("a sequence stands twice in one batch", "list each once; `fork` makes a copy")
    with lane.lock:
        calls = [seq._next("decode", tokens[i : i + 1]) for i, seq in enumerate(sequences)]
        results = advance([sequence._timeline for sequence in sequences], calls, lane.execute)
        names = lane.signature("decode").captured
        count = len(results) - len(names)
        for index, sequence in enumerate(sequences):
            sequence.captured = {name: x[index, ...] for name, x in zip(names, results[count:], strict=True)}
        return _unwrapped(results[:count])


def feed(sequences: Listed[Sequence], tokens: Listed[Listed[int]], logits_rows: Listed[int]) -> np.ndarray:
    """One forward pass in which each sequence consumes its tokens. Gives each one's last `logits_rows`, in order."""
    lane = sequences[0].lane

    def run(states: Listed[State], calls: Listed[Call]) -> np.ndarray:
        return lane.backend.run("decode", segments_of(states, calls, logits_rows))[0]

    return consume(sequences, "decode", tokens, run)


def consume(
    sequences: Listed[Sequence],
    step: str,
    tokens: Listed[Listed[int] | np.ndarray],
    run: Callable[[Listed[State], Listed[Call]], Result],
) -> Result:
    """Each sequence consumes its tokens, by `run`: all of them, or none."""
    with sequences[0].lane.lock:
        calls = [seq._next(step, np.asarray(some, np.int32)) for seq, some in zip(sequences, tokens, strict=True)]
        return advance([sequence._timeline for sequence in sequences], calls, run)


def segments_of(states: Listed[State], calls: Listed[Call], logits_rows: Listed[int]) -> list[Segment]:
    return [Segment(state, call.args, call.at, n) for state, call, n in zip(states, calls, logits_rows, strict=True)]


def _unwrapped(results: Listed[np.ndarray]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None


def _one_token(value: object) -> np.ndarray:
    token = as_array("token", value, "i32")
    if token.ndim:
        raise Error(f"`decode` takes one token, not {token.size}", "use `prefill` for several")
    return token.reshape(1)


class _StateView(Mapping[str, np.ndarray]):
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._names = timeline.lane.state_names

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise UnknownStateError(f"there is no state `{name}`", suggest(str(name), self._names, "list `seq.state`"))
        with self._timeline.lane.lock:
            return self._timeline.present().read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
