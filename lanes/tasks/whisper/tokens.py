"""Whisper's special tokens: a window's prompt, and how timestamps bound segments.

The ids come from a checkpoint's generation config, and the rules are those that transformers gives its keys.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lanec.base.checks import one_of, whole
from lanec.base.errors import Error
from lanec.weights.text_files import bundled

MONOLINGUAL = "en"  # what `is_multilingual: false` means


class Span(NamedTuple):
    """A segment's tokens. Times count timestamps from the start of the window, and no `end` means the window's."""

    start: int
    end: int | None
    tokens: list[int]


class Prefix(NamedTuple):
    """The language and task tokens, which follow the start token."""

    language: str | None  # none until it is detected; its token then goes first
    task: str
    tokens: list[int]


class WhisperTokens:
    """In the vocabulary, text comes before the end token, then other special tokens, then the timestamps."""

    def __init__(self, settings: Mapping[str, Any], vocab_size: int) -> None:
        self._settings, self._most = settings, vocab_size - 1
        self.start = self._id("decoder_start_token_id")
        self.end = self._id("eos_token_id")
        self.no_timestamps = self._id("no_timestamps_token_id")
        self.no_speech, self.first_timestamp = self.no_timestamps - 1, self.no_timestamps + 1
        self.languages = {name.strip("<|>"): token for name, token in self._named("lang_to_id").items()}
        self.tasks = self._named("task_to_id")
        self.suppressed, self.suppressed_first = self._ids("suppress_tokens"), self._ids("begin_suppress_tokens")
        key = "max_initial_timestamp_index"
        self.max_initial_timestamp = self._most if settings.get(key) is None else whole(key, settings[key], 0, 1 << 30)

    def _id(self, key: str) -> int:
        if self._settings.get(key) is None:
            raise Error(f"the generation config has no `{key}`", "put the model's generation_config.json beside it")
        return whole(key, self._settings[key], 0, self._most)

    def _ids(self, key: str) -> np.ndarray:
        given = self._settings.get(key) or []
        tokens = [whole(key, token, 0, 1 << 30) for token in (given if isinstance(given, list) else [given])]
        return np.array([token for token in tokens if token <= self._most], np.intp)

    def _named(self, key: str) -> dict[str, int]:
        settings = self._settings
        used = settings.get("is_multilingual", True) or settings.get("language") or settings.get("task")
        given = settings.get(key) if used else None
        if not isinstance(given or {}, dict):
            raise Error(f"the generation config's `{key}` is not an object", "it maps names to token ids")
        return {name: whole(key, token, 0, self._most) for name, token in (given or {}).items()}

    def prefix(self, language: str | None, task: str | None) -> Prefix:
        """The caller's choices outrank the config's. `forced_decoder_ids` counts only if neither names any."""
        language = self._settings.get("language") if language is None else language
        task = self._settings.get("task") if task is None else task
        forced = self._forced() if (language is None and task is None) or not self.languages else []
        task = one_of("task", "transcribe" if task is None else task, self.tasks or ["transcribe"])
        language = None if language is None else self._code(language)
        if not forced:
            forced = [self.languages.get(language or ""), self.tasks.get(task)]
        known = None if self.languages and forced[0] is None else MONOLINGUAL
        return Prefix(
            next((code for code, token in self.languages.items() if token == forced[0]), known),
            next((name for name, token in self.tasks.items() if token in forced), task),
            [token for token in forced[: len(forced) - (forced[-1] == self.no_timestamps)] if token is not None],
        )

    def _code(self, language: object) -> str:
        """The code `de`, from `de`, `<|de|>` or `German`."""
        if isinstance(language, list) and len(language) == 1:
            language = language[0]
        if isinstance(language, str):
            name = language.strip("<|>").lower()
            language = name if name in self.languages else bundled("whisper.json")["language_codes"].get(name, name)
        return one_of("language", language, self.languages or [MONOLINGUAL])

    def _forced(self) -> list[int | None]:
        """A null stands for the language that is detected."""
        key = "forced_decoder_ids"
        pairs = self._settings.get(key) or []
        if not isinstance(pairs, list) or any(
            not isinstance(pair, list) or len(pair) != 2 or pair[0] != place for place, pair in enumerate(pairs, 1)
        ):
            hint = "it lists [place, token] for the places from 1 on; `language` and `task` can stand in for it"
            raise Error(f"`{key}` cannot be {pairs!r:.100}", hint)
        return [None if token is None else whole(key, token, 0, self._most) for _, token in pairs]

    def with_language(self, prefix: Prefix, logits: np.ndarray) -> Prefix:
        """Detects the language, if none is set, from the logits that follow the start token."""
        if prefix.language is not None:
            return prefix
        language = max(self.languages, key=lambda language: logits[self.languages[language]])
        return Prefix(language, prefix.task, [self.languages[language], *prefix.tokens])

    def prompt(self, previous: Sequence[int], prefix: Prefix, timestamps: bool) -> list[int]:
        """The decoder's prompt for a window. `previous` is the text that it is conditioned on."""
        before = [self._id("prev_sot_token_id"), *previous] if previous else []
        return [*before, self.start, *prefix.tokens, *[self.no_timestamps] * (not timestamps)]

    def split(self, tokens: list[int]) -> tuple[list[Span], int | None]:
        """A window's segments, and the time at which to go on, if the window's end broke one off."""
        times = [token - self.first_timestamp for token in tokens]
        seams = [at for at in range(1, len(tokens)) if min(times[at - 1 : at + 1]) >= 0]
        if not seams:
            return [Span(0, next((time for time in reversed(times) if time >= 0), 0) or None, tokens)], None
        finished = times[-2] < 0 <= times[-1]
        ends = [*seams, len(tokens)] if finished else seams
        spans = [Span(max(0, times[a]), times[b - 1], tokens[a:b]) for a, b in zip([0, *ends], ends, strict=False)]
        return spans, None if finished else spans[-1].end
