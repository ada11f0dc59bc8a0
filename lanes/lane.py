"""A lane: a compiled program, bound to its weights."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from collections.abc import Sequence as Listed
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from lanec.ir.errors import CacheOverflow, Error, Notice, suggest
from lanec.ir.graph import StepGraph
from lanec.ir.lengths import flag_name, thresholds_of
from lanec.ir.lora import LOAD_STEP
from lanec.ir.plan import Signature

from .adapters import Adapter, adapter_files, read_adapter
from .backends.base import Backend, Segment, State, backend_class
from .backends.budget import Budget
from .batched import call_batch
from .history import Call
from .identity import Identity
from .loading import open_backend
from .machine import default_budget
from .model import Model
from .options import readers
from .sequence import Sequence, decode_batch
from .tasks import embedding
from .tasks.beams import Search, SearchedGeneration
from .tasks.opening import open_prompt
from .text.continuation import more_text, next_turn
from .text.generation import Generation
from .text.sampling import Sampling

if TYPE_CHECKING:
    from .tasks.audio import Audio, Recording
    from .tasks.images import Picture
    from .tasks.transcription import Transcription
    from .text.tokenizer import Tokenizer

MOST_ACTIVATION_BYTES = 1 << 30  # a pass takes fewer rows than `chunk` if they would need more
MOST_ADAPTERS = 8
Prompt = str | Listed[Mapping[str, Any]] | Iterable[int]
Result = TypeVar("Result")

_lanes: weakref.WeakSet[Lane] = weakref.WeakSet()


class Variant(NamedTuple):
    """What state depends on, besides the calls that made it."""

    widened: bool
    passed: int  # how many of the thresholds the sequence is longer than


class Lane:
    """It may be shared between threads; their calls take turns."""

    def __init__(self, model: Model) -> None:
        self.widened = False  # whether its KV cache has moved to f32
        try:
            model, backend = open_backend(model)
        except CacheOverflow as overflow:  # in the values that a cache starts with
            model, backend = open_backend(_with_f32_cache(model, overflow))
        self.budget = Budget(model.options.memory or default_budget(backend.weight_bytes))
        self._bind(model, backend)
        self.identity = Identity(model, backend.files)
        self.thresholds = thresholds_of(backend.state_names)  # of `longer_than`
        self.state_names = [name for name in backend.state_names if name not in map(flag_name, self.thresholds)]
        self.lock = threading.RLock()
        self._running, self._prefetch = False, model.options.prefetch
        self._adapters: dict[tuple[str, ...], Adapter] = {}
        self._switch = threading.Lock()  # guards `_running`, so that an abort never reaches a later call
        self.target, self.config = model.target.name, model.config
        self.context, self.threads = model.options.context, model.options.threads
        self.chunk = max(1, min(model.options.chunk, MOST_ACTIVATION_BYTES // max(1, self.backend.row_bytes)))
        self.steps = tuple(self.backend.signatures)
        _lanes.add(self)
        for notice in self.backend.notices:
            warnings.warn(notice, Notice, stacklevel=3)

    def _bind(self, model: Model, backend: Backend) -> None:
        """A device refuses state that it has no room for, so there the default budget holds only the histories."""
        asked = model.options.memory is not None
        if (asked or not model.target.on_device) and not backend.charge_to(self.budget) and asked:
            raise Error("this target does not keep state in pages, so it has no budget", "leave `memory` out")
        self.model, self.backend = model, backend

    def widen(self, overflow: CacheOverflow) -> None:
        """Compiles again with an f32 KV cache. Each sequence follows at its next call."""
        model = _with_f32_cache(self.model, overflow)
        self.backend.synchronize()
        backend = backend_class(model.target)(model)
        if backend.files != self.backend.files:
            raise Error(f"{overflow.MESSAGE}, and `{model.program}` has changed", "compile it again") from None
        backend.prefetch(self._prefetch)
        self._bind(model, backend)
        self.widened = True

    def widening(self, work: Callable[[], Result]) -> Result:
        """Does the work again if it overflows the KV cache."""
        try:
            return work()
        except CacheOverflow as overflow:
            self.widen(overflow)
        return work()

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
    def graphs(self) -> Mapping[str, StepGraph]:
        """The steps as they were lifted."""
        return self.model.lifted.graphs

    @cached_property
    def optional_tokenizer(self) -> Tokenizer | None:
        """None also if it is of a kind that is not known, so that token ids work."""
        from .text.vocabulary import NoTokenizer

        try:
            return self._read_tokenizer()
        except NoTokenizer:
            return None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.optional_tokenizer or self._read_tokenizer()

    def _read_tokenizer(self) -> Tokenizer:
        from .text.tokenizer import find_tokenizer, required

        return required(find_tokenizer(self.model.checkpoint.folder, self.model.checkpoint.metadata, self.config))

    @property
    def vocab_size(self) -> int:
        """The number of logits."""
        signature = self.signature("decode")
        shapes = [port.shape for port in signature.results]
        if len(shapes) - len(signature.captured) != 1 or len(shapes[0]) != 1 or not isinstance(shapes[0][0], int):
            raise Error("`decode` must return one vector of logits to generate text", "run other programs with `call`")
        return shapes[0][0]

    def sequence(self) -> Sequence:
        return Sequence(self)

    def restore(self, path: str | os.PathLike[str], *, same_program: bool = False) -> Sequence:
        """The sequence that `Sequence.save` wrote. With `same_program`, the caller vouches for the program."""
        return Sequence.restore(self, path, same_program)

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

    def decode(self, sequences: Listed[Sequence], tokens: Any) -> Any:
        """One token for each sequence, in one pass. If any fails, none has changed."""
        return decode_batch(self, sequences, tokens)

    def call(self, step: str, calls: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Runs a step for each tuple of arguments, as if on a new sequence, packed into passes of `chunk` rows."""
        return call_batch(self, step, calls)

    def embed(
        self,
        texts: str | Iterable[embedding.Text],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> np.ndarray:
        """A vector for one string, or a row for each of several. `truncate` cuts a text that is too long."""
        one = isinstance(texts, str)
        vectors = embedding.embed(self, [str(texts)] if one else texts, truncate, prompt_name, prompt)
        return vectors[0] if one else vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> list[embedding.Ranked]:
        """Each document's place in the list and its score, the best first."""
        pairs = embedding.pair_ids(self, query, documents, truncate, prompt_name, prompt)
        return embedding.ranked(self.call("score", pairs))

    def encode(
        self, prompt: Prompt, raw: bool = False, *, limit: int | None = None, after: Listed[int] = ()
    ) -> list[int]:
        """Text goes through the chat template, if there is one and unless `raw`; so do messages. Ids pass through.

        Text of more than `limit` tokens is refused early. `after` are the ids that the result will follow.
        """
        if isinstance(prompt, str):
            if raw or not self.tokenizer.has_template:
                tokenizer = self.tokenizer
                return more_text(tokenizer, prompt, limit) if after else tokenizer.encode(prompt, end=True, limit=limit)
            prompt = [{"role": "user", "content": prompt}]
        if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | Mapping):
            raise Error(f"a prompt cannot be {type(prompt).__name__}", "give text, a list of messages, or token ids")
        items: list[Any] = list(prompt)
        if not items or not isinstance(items[0], Mapping):
            return items
        return next_turn(self.tokenizer, after, items, limit) if after else self.tokenizer.chat(items, limit=limit)

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        *,
        raw: bool = False,
        stop: str | Iterable[str] | None = None,
        ignore_end: bool = False,
        sequence: Sequence | None = None,
        images: Picture | Iterable[Picture] | None = None,
        beams: int = 1,
        length_penalty: float = 1.0,
        **sampling: Any,
    ) -> Generation:
        """An iterator of text pieces. `sampling` has the fields of `Sampling`; `sequence` is one to continue."""
        from .text.vocabulary import end_ids

        self.vocab_size  # noqa: B018  it refuses a program that gives no logits
        settings = sampling_for("generate", sampling)
        search = Search.checked(beams, length_penalty, settings, stop)
        if sequence is not None and getattr(sequence, "lane", None) is not self:
            raise Error("`sequence` must be one of this lane's", "make it with `lane.sequence()`")
        earlier = sequence.tokens if sequence else None
        opening = open_prompt(self, prompt, raw, images, sequence is not None and sequence.begun, earlier or ())
        running = sequence or self.sequence()
        kind = partial(SearchedGeneration, search) if search else Generation
        return kind(
            running,
            opening.tokens,
            self.context,
            self.optional_tokenizer,
            settings,
            max_tokens=max_tokens,
            stop=stop,
            end_tokens=end_ids(self.config),
            ignore_end=ignore_end,
            on_close=None if sequence else running.close,
            run_ahead=running if self.backend.burst else None,
            on_start=partial(opening.run_calls, running),
            source_tokens=opening.source_tokens,
            earlier=earlier,
        )

    def transcribe(self, audio: Audio | Recording, **options: Any) -> Transcription:
        """An iterator of timed segments. `docs/speech.md` describes the options."""
        from .tasks.transcription import OPTIONS, Transcription

        for name in options.keys() - OPTIONS:
            raise Error(f"`transcribe` has no option `{name}`", suggest(name, OPTIONS, f"it has {', '.join(OPTIONS)}"))
        return Transcription(self, audio, **options)

    def prefetch(self, threads: int | None) -> None:
        """Resizes the pool that reads experts ahead. With 0 the system reads them; with none, nothing does."""
        with self.lock:
            self._prefetch = readers(threads)
            self.backend.prefetch(self._prefetch)

    def abort(self) -> None:
        """From another thread, makes the call that is running fail. If none is, nothing happens."""
        with self._switch:
            if self._running:
                self.backend.abort()

    def synchronize(self) -> None:
        """Waits until the device has done all that this lane has queued."""
        self.backend.synchronize()

    def abortable(self, work: Callable[[], Result]) -> Result:
        self._running = True
        try:
            return work()
        finally:
            with self._switch:
                self._running = False
                if self.backend.aborting:
                    self.backend.recover()

    def signature(self, step: str) -> Signature:
        if not isinstance(step, str) or step not in self.backend.signatures:
            hint = suggest(str(step), self.steps, f"its steps are {', '.join(self.steps)}")
            raise Error(f"the program has no step `{step}`", hint)
        return self.backend.signatures[step]

    def execute(self, states: Listed[State], calls: Listed[Call], all_results: bool = False) -> list[np.ndarray]:
        """Runs one call of any length, or several of one token each, in passes of at most `chunk` rows."""
        step, args, at = calls[0][:3]
        if at is None:
            return self.backend.run(step, [Segment(states[0], args)])
        if len(calls) == 1 and step == "decode" and len(args[0]) == 1:
            return self.backend.run(step, [Segment(states[0], args, at)])
        if len(calls) > 1:
            segments = [Segment(state, call.args, call.at) for state, call in zip(states, calls, strict=True)]
            passes = [segments[start : start + self.chunk] for start in range(0, len(segments), self.chunk)]
        else:
            passes = []
            for start in range(0, len(args[0]), self.chunk):
                tokens = args[0][start : start + self.chunk]
                if step == "prefill":
                    passes.append([Segment(states[0], (tokens, np.array(at + start, np.int32)), at + start)])
                else:
                    wanted = len(tokens) if all_results else int(start + self.chunk >= len(args[0]))
                    passes.append([Segment(states[0], (tokens,), at + start, wanted)])
        results = [self.backend.run(step, segments) for segments in passes]
        return results[0] if len(results) == 1 else [self.backend.join(parts) for parts in zip(*results, strict=True)]

    def __repr__(self) -> str:
        return f"<Lane {self.model.program.name} on {self.target}, {self.model.checkpoint.label}>"


def _with_f32_cache(model: Model, overflow: CacheOverflow) -> Model:
    if model.options.cache is not None:
        raise overflow
    message = "this model's keys or values pass the range of f16, so its KV cache is f32, which is slower and larger"
    warnings.warn(message, Notice, stacklevel=1)
    return replace(model, options=replace(model.options, cache="f32"))


def sampling_for(function: str, options: Mapping[str, Any]) -> Sampling:
    for name in options.keys() - Sampling.__dataclass_fields__.keys():
        hint = suggest(name, [*Sampling.__dataclass_fields__, "max_tokens"])
        raise Error(f"`{function}` has no option `{name}`", hint)
    return Sampling(**options)


def _after_fork() -> None:
    for lane in _lanes:  # the thread that held a lock does not exist in the child
        lane.lock, lane._switch = threading.RLock(), threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
