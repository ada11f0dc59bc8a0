"""A lane: a compiled program, bound to its weights."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Listed
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lanec.base.errors import Error, suggest
from lanec.ir.graph import StepGraph

from .backends.optional import DeviceSampling
from .state.batched import call_batch
from .state.executor import Executor
from .state.sequence import Sequence, decode_batch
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

Prompt = str | Listed[Mapping[str, Any]] | Iterable[int]


class Lane(Executor):
    """It may be shared between threads; their calls take turns."""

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

    def sequence(self) -> Sequence:
        return Sequence(self)

    def restore(self, path: str | os.PathLike[str], *, same_program: bool = False) -> Sequence:
        """The sequence that `Sequence.save` wrote. With `same_program`, the caller vouches for the program."""
        return Sequence.restore(self, path, same_program)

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
            run_ahead=(lambda token, most, x: running.run_ahead(token, most, DeviceSampling(**x.hand_over())))
            if self.burst
            else None,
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

    def __repr__(self) -> str:
        return f"<Lane {self.model.program.name} on {self.target}, {self.model.checkpoint.label}>"


def sampling_for(function: str, options: Mapping[str, Any]) -> Sampling:
    for name in options.keys() - Sampling.__dataclass_fields__.keys():
        hint = suggest(name, [*Sampling.__dataclass_fields__, "max_tokens"])
        raise Error(f"`{function}` has no option `{name}`", hint)
    return Sampling(**options)
