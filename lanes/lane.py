"""A lane: a compiled program, bound to its weights."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Listed
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lanec.base.errors import Error, suggest
from lanec.ir.graph import StepGraph

from .backends.optional import DeviceSampling
from .engine.prompts import prepare_prompt
from .engine.text_lane import Calls, Picture, Prompt, TextLane
from .state.sequence import Sequence, decode_batch
from .tasks import embedding
from .tasks.beams import Search, SearchedGeneration
from .text.generation import Generation
from .text.sampling import Sampling

if TYPE_CHECKING:
    from .tasks.audio import Audio, Recording
    from .tasks.transcription import Transcription


class Lane(TextLane):
    """It may be shared between threads; their calls take turns."""

    @property
    def graphs(self) -> Mapping[str, StepGraph]:
        """The steps as they were lifted."""
        return self.model.lifted.graphs

    def restore(self, path: str | os.PathLike[str], *, same_program: bool = False) -> Sequence:
        """The sequence that `Sequence.save` wrote. With `same_program`, the caller vouches for the program."""
        return Sequence.restore(self, path, same_program)

    def decode(self, sequences: Listed[Sequence], tokens: Any) -> Any:
        """One token for each sequence, in one pass. If any fails, none has changed."""
        return decode_batch(self, sequences, tokens)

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

    def encode_with_images(
        self, prompt: Prompt, raw: bool, images: Picture | Iterable[Picture], after: Listed[int]
    ) -> tuple[list[int], Calls]:
        from .tasks.images import with_images

        return with_images(self, prompt, raw, images, after)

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
        opening = prepare_prompt(self, prompt, raw, images, sequence is not None and sequence.begun, earlier or ())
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
