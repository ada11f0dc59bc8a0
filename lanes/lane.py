"""A lane: a compiled program, bound to its weights."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Listed
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from lanec.base.errors import Error, suggest
from lanec.ir.graph import StepGraph

from .engine.generation import Generation
from .engine.options import Options, new_task, with_parameters_of
from .engine.text_lane import Calls, ChatEncoder, Pictures, Prompt, TextLane
from .loading import load_model
from .state.sequence import Sequence, decode_batch
from .tasks import embedding

if TYPE_CHECKING:
    from .tasks.audio import Audio, Recording
    from .tasks.transcription import Transcription


class Lane(TextLane):
    """A lane may be shared between threads, whose calls run one at a time."""

    @property
    def graphs(self) -> Mapping[str, StepGraph]:
        """The steps as they were lifted."""
        return self.model.lifted.graphs

    def restore(self, path: str | os.PathLike[str], *, same_program: bool = False) -> Sequence:
        """The sequence that `Sequence.save` wrote. With `same_program`, the caller vouches for the program."""
        return Sequence.restore(self, path, same_program)

    def decode(self, sequences: Listed[Sequence], tokens: Any) -> Any:
        """One token for each sequence, in one forward pass. If any fails, none has changed."""
        return decode_batch(self, sequences, tokens)

    def embed(
        self,
        texts: str | Iterable[embedding.Text],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> np.ndarray:
        """A vector for one string, or a row for each of several. `truncate` cuts a text that is too long."""
        one = isinstance(texts, str)
        embedding.vector_width(self, dimensions)
        calls = embedding.embed_calls(self, [str(texts)] if one else texts, truncate, prompt_name, prompt)
        vectors = embedding.as_vectors(self, embedding.run_task(self, "embed", calls), dimensions)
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
        return embedding.ranked(embedding.run_task(self, "score", pairs))

    def encode_with_images(
        self, prompt: Prompt, raw: bool, images: Pictures, after: Listed[int], chat: ChatEncoder | None = None
    ) -> tuple[list[int], Calls]:
        from .tasks.images import with_images

        return with_images(self, prompt, raw, images, after, chat)

    @with_parameters_of(Options)
    def generate(self, prompt: Prompt, max_tokens: int | None = None, **options: Any) -> Generation:
        """An iterator of text pieces. `docs/text.md` describes the options."""
        return Generation(self, new_task(self, "generate", prompt, max_tokens, options))

    def transcribe(self, audio: Audio | Recording, **options: Any) -> Transcription:
        """An iterator of timed segments. `docs/speech.md` describes the options."""
        from .tasks.transcription import OPTIONS, Transcription

        for name in options.keys() - OPTIONS:
            raise Error(f"`transcribe` has no option `{name}`", suggest(name, OPTIONS, f"it has {', '.join(OPTIONS)}"))
        return Transcription(self, audio, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Lane {self.model.program.name} on {self.target}, {self.model.checkpoint.label}>"


def draft_lane(lane: Lane, weights: str) -> Lane:
    """A draft model that runs where `lane` does."""
    model = load_model(None, weights=weights, target=lane.target, context=lane.context, threads=lane.threads)
    return Lane(replace(model, target=lane.model.target))  # a target that `auto` chose can still fall back
