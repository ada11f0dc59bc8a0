"""The part of a lane that the engine and the tasks build on: an executor, with its tokenizer and sequences."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from collections.abc import Sequence as Listed
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lanec.base.errors import Error

from ..state.batched import call_batch
from ..state.executor import Executor
from ..state.sequence import Sequence
from ..text.continuation import more_text, next_turn

if TYPE_CHECKING:
    from PIL.Image import Image

    from ..text.tokenizer import Tokenizer

Prompt = str | Listed[Mapping[str, Any]] | Iterable[int]
Picture: TypeAlias = "str | os.PathLike[str] | bytes | np.ndarray | Image"
Pictures: TypeAlias = "Picture | Iterable[Picture]"
ChatEncoder = Callable[[list[Any]], list[int]]
Calls = tuple[tuple[str, tuple[Any, ...]], ...]  # steps, each with its arguments


class TextLane(Executor, ABC):
    @cached_property
    def optional_tokenizer(self) -> Tokenizer | None:
        """None also if it is of a kind that is not known, so that token ids work."""
        from ..text.vocabulary import NoTokenizer

        try:
            return self._read_tokenizer()
        except NoTokenizer:
            return None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.optional_tokenizer or self._read_tokenizer()

    def _read_tokenizer(self) -> Tokenizer:
        from ..text.tokenizer import find_tokenizer, required

        checkpoint, template = self.model.checkpoint, self.model.options.chat_template
        return required(find_tokenizer(checkpoint.folder, checkpoint.metadata, self.config, template))

    @property
    def recommended_sampling(self) -> dict[str, Any]:
        """The checkpoint's own sampling settings, as options of `generate`."""
        from ..text.recommended import recommended_sampling

        return recommended_sampling(self.model.checkpoint.folder, self.model.checkpoint.metadata)

    def sequence(self) -> Sequence:
        return Sequence(self)

    def call(self, step: str, calls: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Runs a step for each tuple of arguments, as if on a new sequence, packed into batches of `chunk` rows."""
        return call_batch(self, step, calls)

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
        if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | Mapping) or not getattr(prompt, "ndim", 1):
            raise Error(f"a prompt cannot be {type(prompt).__name__}", "give text, a list of messages, or token ids")
        items: list[Any] = list(prompt)
        if not items or not isinstance(items[0], Mapping):
            return items
        return next_turn(self.tokenizer, after, items, limit) if after else self.tokenizer.chat(items, limit=limit)

    @abstractmethod
    def encode_with_images(
        self, prompt: Prompt, raw: bool, images: Pictures, after: Listed[int], chat: ChatEncoder | None = None
    ) -> tuple[list[int], Calls]:
        """`encode`, with a place for each image, and the calls that show the model the images.
        `chat` gives the ids of messages, in place of `encode`."""
