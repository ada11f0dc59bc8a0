"""A sequence: state, a position, and the calls that change them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from collections.abc import Sequence as Listed
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from lanec.ir.errors import Error, suggest
from lanec.ir.lora import LOAD_STEP

from .arguments import as_arguments, as_array, as_tokens
from .backends.base import OutOfMemory, Segment, State
from .history import Call, History, Stretch, checked_call
from .options import whole
from .text.sampling import Sampler

if TYPE_CHECKING:
    from .adapters import Adapter
    from .lane import Lane

Result = TypeVar("Result")


class UnknownStateError(Error, KeyError):
    pass


class Sequence:
    """A call that fails or is interrupted leaves the sequence as it was."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.captured: dict[str, np.ndarray] = {}  # the intermediates that `capture` asked for, from the last call
        self._pos = 0
        self._history: History | None = History(lane.backend.snapshot_bytes)
        self._state: State | None = None  # none: it must be rebuilt from the history

    @property
    def pos(self) -> int:
        """The tokens consumed."""
        return self._pos

    @property
    def begun(self) -> bool:
        """Whether it has consumed a token, or run `encode`."""
        return self._pos > 0 or self._open().has_run("encode")

    @property
    def state(self) -> Mapping[str, np.ndarray]:
        """A copy of each state tensor, by its path."""
        return _StateView(self)

    def prefill(self, tokens: Any, all_logits: bool = False) -> Any:
        """Consumes tokens. Gives the last one's logits, or with `all_logits` a row for each."""
        tokens = as_tokens(tokens)
        step = "prefill" if "prefill" in self.lane.steps and not all_logits else "decode"
        with self.lane.lock:
            call = self._call(step, (tokens,), self._pos)
            results = _advance([self], [call], all_logits)
            return self._returned(step, results if all_logits else [result[-1, ...] for result in results])

    def decode(self, token: Any) -> Any:
        """Consumes one token, and gives the next one's logits."""
        token = as_array("token", token, "i32")
        if token.ndim:
            raise Error(f"`decode` takes one token, not {token.size}", "use `prefill` for several")
        with self.lane.lock:
            results = _advance([self], [self._call("decode", (token.reshape(1),), self._pos)])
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
                args, at = as_arguments(step, signature.params, values, self.lane.backend.adopt), None
            call = self._call(step, args, at)
            if at not in (None, self._pos) and (self.lane.backend.windowed or self._current().floor):
                self._keep_all_rows()
            results = _advance([self], [call])
            fixed = (all(isinstance(size, int) for size in port.shape) for port in signature.results)
            return self._returned(step, [x[-1, ...] if one else x for x, one in zip(results, fixed, strict=True)])

    def run_ahead(self, token: int, most: int, sampler: Sampler) -> list[int]:
        """Consumes a token, and then each that the device chooses but the last. Gives up to `most` choices."""
        with self.lane.lock:
            fed = np.full(min(most, self.lane.backend.burst), token, np.int32)

            def run(states: Listed[State]) -> list[int]:
                chosen = self.lane.backend.run_ahead(Segment(states[0], (fed,), self._pos), sampler)
                fed[1:] = chosen[:-1]
                return chosen

            return _atomically([self], [self._call("decode", (fed,), self._pos)], run)

    def fork(self) -> Sequence:
        """A copy that shares memory with this one until either writes it."""
        other = Sequence(self.lane)
        with self.lane.lock:
            other._state, other._history, other._pos = self._current().fork(), self._open().fork(), self._pos
        return other

    def rollback(self, pos: int) -> None:
        """Returns to an earlier position, as if no later token had been consumed."""
        with self.lane.lock:
            history = self._open()
            self._pos = whole("pos", pos, 0, self._pos)
            self._undo(history.cut(self._pos))

    def adapt(self, adapter: Adapter | str | os.PathLike[str]) -> None:
        """Later calls run with this LoRA adapter. State that is already there stays as it is."""
        with self.lane.lock:
            _advance([self], [self._call(LOAD_STEP, self.lane.adapter(adapter).factors, None)])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes its state, and the calls that made it, for `Lane.restore`."""
        from .saving import save_stretches

        with self.lane.lock:
            save_stretches(path, self.lane, [*self._open().essentials(), Stretch(self._current(), self._pos)])

    @classmethod
    def restore(cls, lane: Lane, path: str | os.PathLike[str]) -> Self:
        from .saving import load_stretches

        sequence = cls(lane)
        with lane.lock:
            *past, present = load_stretches(path, lane)
            sequence._open().load(past)
            sequence._state, sequence._pos = present.state, present.pos
            sequence._current().frees = not sequence._open().out_of_place
            sequence.checkpoint()
        return sequence

    def checkpoint(self) -> None:
        """Makes a later rollback to the present position cost no replay."""
        with self.lane.lock:
            if self.lane.backend.windowed or not self.lane.backend.truncates:
                self._open().snapshot(self._current(), self._pos, asked=True)

    def cheap_rollback(self, pos: int) -> int:
        """The last position up to `pos` to which a rollback replays no token, if only `decode` has run since."""
        with self.lane.lock:
            state = self._state
            if state and (pos == self._pos or (self.lane.backend.truncates and pos >= state.floor)):
                return pos
            return self._open().last_snapshot(pos)

    def reserve(self, count: int) -> None:
        """Takes the memory for `count` more tokens now. If it raises `OutOfMemory`, nothing has been lost."""
        with self.lane.lock:
            state = self._current()
            self._open().snapshot_if_due(state, self._pos)
            self.lane.backend.reserve(state, self._pos, whole("count", count, 1, self.lane.context - self._pos))

    def shed(self) -> bool:
        """Frees the snapshots that only make rollback faster. Tells whether there were any."""
        with self.lane.lock:
            return self._open().shed()

    @property
    def size(self) -> int:
        """About how many bytes of state it holds, shared or not."""
        return (self._state.size if self._state else 0) + self._open().snapshots * self.lane.backend.snapshot_bytes

    def close(self) -> None:
        with self.lane.lock:
            self._state = self._history = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> History:
        if self._history is None:
            raise Error("this sequence is closed", "start another with `lane.sequence()`")
        return self._history

    def _call(self, step: str, args: tuple[np.ndarray, ...], at: int | None) -> Call:
        return checked_call(self.lane, step, args, at, self._pos)

    def _current(self) -> State:
        history = self._open()
        if self._state is None:
            snapshot, calls = history.replay()
            state = snapshot.fork() if snapshot else self.lane.backend.new_state()
            state.frees = not history.out_of_place
            for call in calls:
                self.lane.execute([state], [call])
            self._state = state
        return self._state

    def _keep_all_rows(self) -> None:
        """A call at another position may read any row, so those behind a window are brought back, and kept."""
        if not self._open().out_of_place:
            self._open().out_of_place, self._state = True, None
            self._open().shed()

    def _undo(self, by_truncation: bool) -> None:
        """Other state is rebuilt when it is next needed, so that an interrupt takes effect at once."""
        state, self._state = self._state, None
        if state and by_truncation and self._pos >= state.floor and not self._open().out_of_place:
            state.truncate(self._pos)
            self._state = state

    def _returned(self, step: str, results: Listed[np.ndarray]) -> Any:
        names = self.lane.signature(step).captured
        count = len(results) - len(names)
        self.captured = dict(zip(names, results[count:], strict=True))
        return _unwrapped(results[:count])


def decode_batch(lane: Lane, sequences: Listed[Sequence], tokens: Any) -> Any:
    sequences = list(sequences) if isinstance(sequences, Iterable) else [sequences]
    if not all(isinstance(sequence, Sequence) and sequence.lane is lane for sequence in sequences):
        raise Error("`decode` takes a list of this lane's sequences", "make them with `lane.sequence()`")
    tokens = as_tokens(tokens)
    if len(tokens) != len(sequences):
        raise Error(f"{len(sequences)} sequence(s) cannot take {len(tokens)} token(s)", "give one token for each")
    if len(set(sequences)) < len(sequences):
        raise Error("a sequence stands twice in one batch", "list each once; `fork` makes a copy")
    with lane.lock:
        calls = [seq._call("decode", (tokens[i : i + 1],), seq._pos) for i, seq in enumerate(sequences)]
        results = _advance(sequences, calls)
        names = lane.signature("decode").captured
        count = len(results) - len(names)
        for index, sequence in enumerate(sequences):
            sequence.captured = {name: x[index, ...] for name, x in zip(names, results[count:], strict=True)}
        return _unwrapped(results[:count])


def feed(sequences: Listed[Sequence], tokens: Listed[Listed[int]], wanted: Listed[int]) -> np.ndarray:
    """One pass in which each sequence consumes its tokens. Gives the logits of each one's last `wanted`, in turn."""
    lane = sequences[0].lane
    with lane.lock:
        pairs = zip(sequences, tokens, strict=True)
        calls = [seq._call("decode", (np.array(some, np.int32),), seq._pos) for seq, some in pairs]

        def run(states: Listed[State]) -> np.ndarray:
            parts = zip(states, calls, wanted, strict=True)
            return lane.backend.run("decode", [Segment(state, call.args, call.at, n) for state, call, n in parts])[0]

        return _atomically(sequences, calls, run)


def _unwrapped(results: Listed[np.ndarray]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None


def _advance(sequences: Listed[Sequence], calls: Listed[Call], all_results: bool = False) -> list[np.ndarray]:
    while True:
        try:
            return _atomically(sequences, calls, lambda states: sequences[0].lane.execute(states, calls, all_results))
        except OutOfMemory:
            if not sum(sequence.shed() for sequence in sequences):
                raise


def _atomically(sequences: Listed[Sequence], calls: Listed[Call], run: Callable[[Listed[State]], Result]) -> Result:
    """Makes one call on each sequence: all of them, or none."""
    lane, states = sequences[0].lane, [sequence._current() for sequence in sequences]
    for sequence, state in zip(sequences, states, strict=True):
        sequence._open().snapshot_if_due(state, sequence._pos)
    try:
        results = lane.abortable(lambda: run(states))
        for sequence, call in zip(sequences, calls, strict=True):
            if call.tokens or not call.appends:
                sequence._open().record(call)
            sequence._pos += call.tokens
    except BaseException:
        for sequence, call in zip(sequences, calls, strict=True):
            sequence._pos = call.pos
            sequence._open().cut(call.pos)
            if lane.backend.written[call.step] != "none":
                sequence._undo(call.appends)
        raise
    return results


class _StateView(Mapping[str, np.ndarray]):
    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._names = sequence.lane.backend.state_names

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise UnknownStateError(f"there is no state `{name}`", suggest(str(name), self._names, "list `seq.state`"))
        with self._sequence.lane.lock:
            return self._sequence._current().read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
