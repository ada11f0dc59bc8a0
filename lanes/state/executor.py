"""Runs calls on a back end: the part of a lane that sequences need."""

from __future__ import annotations

import os
import threading
import traceback
import warnings
import weakref
from bisect import bisect_left
from collections.abc import Callable
from collections.abc import Sequence as Listed
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from lanec.base.errors import CacheOverflow, Error, Notice, suggest
from lanec.base.machine import default_budget
from lanec.ir.lengths import flag_name, thresholds_of
from lanec.ir.lora import LOAD_STEP
from lanec.ir.plan import Signature
from lanec.weights.adapters import Adapter, adapter_files, read_adapter

from ..backends.base import Aborted, Backend, Segment, State, Usage, new_backend
from ..backends.budget import Budget, OutOfMemory
from ..backends.optional import DeviceArrays, PrefetchesExperts, Rescans, Samples, TakesTurns
from ..loading import open_backend
from ..model.identity import Identity
from ..model.model import Model
from ..model.options import Prefetch, prefetch_threads
from ..model.pooled_decoder import HEADLESS
from .calls import Call
from .underflow import UnderflowCheck
from .unsplit import run_end

MOST_ACTIVATION_BYTES = 1 << 30  # a batch takes fewer rows than `chunk` if they would need more
MOST_ADAPTERS = 8
Result = TypeVar("Result")

_lanes: weakref.WeakSet[Executor] = weakref.WeakSet()  # those that are open


class Variant(NamedTuple):
    """What state depends on, besides the calls that made it."""

    widened: bool
    passed: int  # how many of the thresholds the sequence is longer than


class Closable(Protocol):
    def close(self) -> None: ...


class RunsAhead(Protocol):
    def settle(self) -> bool: ...


class Executor:
    """Threads may share it: their calls run one at a time, and the back end is used only under `lock`."""

    def __init__(self, model: Model) -> None:
        try:
            model, backend = open_backend(model)
        except CacheOverflow as overflow:  # in the values that a cache starts with
            model, backend = open_backend(_with_f32_cache(model, overflow))
        self.budget = Budget(model.options.memory or default_budget(backend.weight_bytes))
        self._bind(model, backend)
        self.identity = Identity(model, backend.files)
        self.target, self.config = model.target.name, model.config
        self.context, self.threads = model.options.context, model.options.threads
        self.chunk = max(1, min(model.options.chunk, MOST_ACTIVATION_BYTES // max(1, backend.row_bytes)))
        self.steps = tuple(backend.signatures)
        unsplit = backend.variables.get("unsplit_token")
        self.unsplit_token = int(unsplit) if isinstance(unsplit, int | float) and "prefill" in self.steps else None
        self.thresholds = thresholds_of(backend.state_names)  # of `longer_than`
        self.state_names = [name for name in backend.state_names if name not in map(flag_name, self.thresholds)]

        self.widened = False  # whether the KV cache has moved to f32
        self.closed = self._running = False
        self._prefetch = model.options.prefetch
        self._turn: AbstractContextManager[None] = nullcontext()
        self._adapters: dict[tuple[str, ...], Adapter] = {}
        self._dependents: weakref.WeakSet[Closable] = weakref.WeakSet()
        self.ahead: weakref.WeakSet[RunsAhead] = weakref.WeakSet()  # the timelines that have checked a draft
        self._new_locks()
        _lanes.add(self)
        for notice in backend.notices:
            warnings.warn(notice, Notice, stacklevel=3)

    def _new_locks(self) -> None:
        self.lock = threading.RLock()
        self._status = threading.RLock()  # for what must not wait for a call: aborting, closing and counting

    def _bind(self, model: Model, backend: Backend) -> None:
        """A device refuses state that it has no room for, so there the default budget holds only the histories."""
        asked = model.options.memory is not None
        if (asked or not model.target.on_device) and not backend.charge_to(self.budget) and asked:
            raise Error("this target does not keep state in pages, so it has no budget", "leave `memory` out")
        self.model, self._backend = model, backend
        chosen = backend.half_caches if model.options.cache is None else ()
        self.underflow = UnderflowCheck(name for name in chosen if name not in backend.draft_state)
        self.signatures, self.written, self.snapshot_bytes = backend.signatures, backend.written, backend.snapshot_bytes
        self.burst = backend.burst if isinstance(backend, Samples) else 0  # 0 if the host samples
        self.windowed, self.truncates = backend.windowed, backend.truncates
        self.needs_snapshots = backend.windowed or not backend.truncates  # or a rollback may replay
        self.replays_drafts = not (backend.truncates or (isinstance(backend, Rescans) and backend.rescans))

    @property
    def backend(self) -> Backend:
        self.check_open()
        return self._backend

    def check_open(self) -> None:
        if self.closed:
            raise Error("this lane is closed", "make another with `lanec.compile`") from None

    def close(self) -> None:
        """Frees the lane's threads, weights, state and device memory. A call that is running fails first."""
        with self._status:
            self.closed = True
            self.abort()
        with self.lock:
            if not self._running:  # else a signal handler has interrupted this thread's call, whose end frees them
                self._release()

    def _release(self) -> None:
        if self in _lanes:
            _lanes.remove(self)
            for dependent in list(self._dependents):
                dependent.close()
            self._adapters = {}
            self._backend.close()

    def close_with(self, dependent: Closable) -> None:
        """Closing the lane will close `dependent`, if that is still alive."""
        with self._status:
            self.check_open()
            self._dependents.add(dependent)

    def usage(self) -> Usage:
        with self._status:
            return Usage() if self.closed else self._backend.usage()

    def adopt(self, value: Any) -> Any:
        """A copy of an array that lies on this lane's device; anything else as it is."""
        return self.backend.adopt(value) if isinstance(self.backend, DeviceArrays) else value

    def widen(self, overflow: CacheOverflow) -> None:
        """Compiles again with an f32 KV cache. Each sequence follows at its next call."""
        model = _with_f32_cache(self.model, overflow)
        self.backend.synchronize()
        backend = new_backend(model)
        if backend.files != self.backend.files:
            raise Error(f"{overflow.MESSAGE}, and `{model.program}` has changed", "compile it again") from None
        self._bind(model, backend)
        self.prefetch(self._prefetch)
        self.take_turns(self._turn)
        self.widened = True

    def widening(self, work: Callable[[], Result]) -> Result:
        """Does the work again if it overflows the KV cache, or lacks memory that drafts hold."""
        try:
            return work()
        except CacheOverflow as overflow:
            self.widen(overflow)
        except OutOfMemory:
            if not self.drop_drafts():
                raise
        return self.widening(work)

    def drop_drafts(self) -> bool:
        """A generation that waits for its caller may hold the rest of a draft. Tells whether any did."""
        return any([timeline.settle() for timeline in list(self.ahead)])  # noqa: C419  all of them must settle

    def variant(self, length: int) -> Variant:
        return Variant(self.widened, bisect_left(self.thresholds, length))

    def steady_tokens(self, length: int) -> int:
        """How many tokens a sequence of this length can take before its earlier ones must run again."""
        return min((threshold for threshold in self.thresholds if threshold >= length), default=self.context) - length

    def new_state(self, variant: Variant) -> State:
        state = self.backend.new_state()
        for threshold in self.thresholds[: variant.passed]:
            state.write(flag_name(threshold), np.array(1, np.int32))
        return state

    def converted(self, state: State, variant: Variant) -> State:
        """A copy of a state that any of this lane's back ends made."""
        copy = self.new_state(variant)
        for name in self.state_names:
            values, rows = state.read(name), state.rows(name)
            copy.write(name, values if rows is None else values[:rows])
        copy.floor = state.floor
        return copy

    @property
    def vocab_size(self) -> int:
        """The number of logits."""
        signature = self.signature("decode")
        if self.backend.variables.get(HEADLESS):
            hint = "use `embed` or `rerank`; to run it as a language model, set `pooling=null`"
            raise Error("this checkpoint is made to embed or rerank, so its `decode` gives no logits", hint)
        shapes = [port.shape for port in signature.results]
        if len(shapes) - len(signature.captured) != 1 or len(shapes[0]) != 1 or not isinstance(shapes[0][0], int):
            raise Error("`decode` must return one vector of logits to generate text", "run other programs with `call`")
        return shapes[0][0]

    def adapter(self, place: Adapter | str | os.PathLike[str]) -> Adapter:
        """Reads the LoRA adapter in a folder. The last few stay in memory while their files are unchanged."""
        if self.model.options.lora_rank is None:
            raise Error("this lane has no LoRA branches", "compile it with `lora_rank=`, at least the adapter's `r`")
        signature = self.signature(LOAD_STEP)
        if isinstance(place, Adapter):
            if place.signature is not signature and place.signature != signature:
                raise Error(f"{place!r} was read for a lane of other shapes", "read it with this lane's `adapter`")
            return place
        files = adapter_files(place)
        key = tuple(file.stamp for file in files)
        adapter = self._adapters.get(key) or read_adapter(*files, signature)
        self._adapters = dict([*(self._adapters | {key: adapter}).items()][-MOST_ADAPTERS:])
        return adapter

    def prefetch(self, threads: Prefetch) -> None:
        """Changes the `prefetch` option: how many threads read routed experts from storage."""
        with self.lock:
            self._prefetch = prefetch_threads(threads)
            if isinstance(self.backend, PrefetchesExperts):
                self.backend.prefetch(self._prefetch)

    def take_turns(self, turn: AbstractContextManager[None]) -> None:
        """From now on, kernels run on the host's cores only while they hold `turn`."""
        self._turn = turn
        if isinstance(backend := self.backend, TakesTurns):
            backend.turn = turn

    def synchronize(self) -> None:
        """Waits until the device has done all that this lane has queued."""
        with self.lock:
            self.backend.synchronize()

    def abort(self) -> None:
        """From another thread, makes the call that is running fail. If none is, nothing happens."""
        with self._status:
            if self._running:
                self._backend.abort()

    def abortable(self, work: Callable[[], Result]) -> Result:
        """All that runs kernels goes through this."""
        self._running = True
        try:
            self.check_open()
            result = work()
        except Aborted as error:
            traceback.clear_frames(error.__traceback__)  # they hold state, which `close` is to free
            self.check_open()
            raise
        finally:
            with self._status:
                self._running = False
                if self.closed:
                    self._release()
                elif self._backend.aborting:
                    self._backend.recover()
        self.check_open()
        return result

    def signature(self, step: str) -> Signature:
        if not isinstance(step, str) or step not in self.signatures:
            hint = suggest(str(step), self.steps, f"its steps are {', '.join(self.steps)}")
            raise Error(f"the program has no step `{step}`", hint)
        return self.signatures[step]

    def execute(self, states: Listed[State], calls: Listed[Call], all_results: bool = False) -> list[np.ndarray]:
        """Runs one call of any length, or several of one token each, in batches of at most `chunk` rows."""
        step, args, at = calls[0][:3]
        if at is None or (len(calls) == 1 and step == "decode" and len(args[0]) == 1):
            return self.backend.run(step, [Segment(states[0], args, at)])
        results = [self.backend.run(step, segments) for segments in self.batches(states, calls, all_results)]
        join = self.backend.concatenate if isinstance(self.backend, DeviceArrays) else np.concatenate
        return results[0] if len(results) == 1 else [join(parts) for parts in zip(*results, strict=True)]

    def batches(self, states: Listed[State], calls: Listed[Call], all_results: bool = False) -> list[list[Segment]]:
        """The forward passes that `execute` makes of calls of `decode` or `prefill`."""
        if len(calls) > 1:
            segments = [Segment(state, call.args, call.at) for state, call in zip(states, calls, strict=True)]
            return [segments[start : start + self.chunk] for start in range(0, len(segments), self.chunk)]
        (step, args, at), batches = calls[0][:3], []
        assert at is not None
        chunk = 1 if step == "decode" and self.backend.guarded and not states[0].in_order else self.chunk
        end = 0
        while (start := end) < len(args[0]):
            end = run_end(args[0], start + chunk, self.unsplit_token if step == "prefill" else None)
            tokens = args[0][start:end]
            if step == "prefill":
                batches.append([Segment(states[0], (tokens, np.array(at + start, np.int32)), at + start)])
            else:
                logits_rows = len(tokens) if all_results else int(end >= len(args[0]))
                batches.append([Segment(states[0], (tokens,), at + start, logits_rows)])
        return batches


def _with_f32_cache(model: Model, overflow: CacheOverflow) -> Model:
    if model.options.cache is not None:
        raise overflow
    message = "this model's keys or values lie outside the range of f16, so its KV cache is f32: slower and larger"
    warnings.warn(message, Notice, stacklevel=1)
    return replace(model, options=replace(model.options, cache="f32"))


def _after_fork() -> None:
    for lane in _lanes:  # the thread that held a lock does not exist in the child
        lane._new_locks()


os.register_at_fork(after_in_child=_after_fork)
