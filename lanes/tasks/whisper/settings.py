"""Whisper's generation and preprocessor configs: each key that changes a transcript is honoured, or refused."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lanec.base.checks import whole
from lanec.base.errors import Error
from lanec.weights.checkpoint import Checkpoint
from lanec.weights.text_files import bundled, optional_json

from ...text.sampling import Sampling
from ..framing import Framing

FRAMING_KEYS = ("sampling_rate", "hop_length", "n_fft", "chunk_length")
MOST_SAMPLES = 1 << 26  # in a window
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
THRESHOLDS = {"no_speech_threshold": 0.6, "logprob_threshold": -1.0, "compression_ratio_threshold": 1.35}
SAMPLING = {"top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}  # transformers' defaults
# What config.json can still give where a generation config lies beside it.
FROM_CONFIG = ("forced_decoder_ids", "max_source_positions", *THRESHOLDS)


def framing_of(config: Mapping[str, Any]) -> Framing:
    given = config.get("preprocessor")
    if not isinstance(given, Mapping) or not all(key in given for key in FRAMING_KEYS):
        hint = f"put a preprocessor_config.json with {', '.join(FRAMING_KEYS)} beside the weights"
        raise Error("this checkpoint does not say how its audio is framed", hint)
    rate, hop, size, seconds = (whole(f"preprocessor.{key}", given[key], 1, 1 << 20) for key in FRAMING_KEYS)
    if seconds * rate > MOST_SAMPLES:
        message = f"a window of {seconds:,} s at {rate:,} Hz has more than the limit of {MOST_SAMPLES:,} samples"
        raise Error(message, "correct `chunk_length` or `sampling_rate` in preprocessor_config.json")
    return Framing(rate, hop, size, seconds * rate // hop)


def generation_settings(checkpoint: Checkpoint, config: Mapping[str, Any]) -> dict[str, Any]:
    """The user's overrides outrank the generation config, which outranks config.json. Null keys are dropped."""
    generation = optional_json(files / "generation_config.json") if (files := checkpoint.side_files) else {}
    stored = checkpoint.config
    settings = {key: value for key, value in stored.items() if key in FROM_CONFIG or not generation}
    settings |= {key: value for key, value in generation.items() if value is not None}
    settings |= {key: value for key, value in config.items() if key not in stored or value != stored[key]}
    for key, only in bundled("whisper.json")["only_values"].items():
        if (value := settings.get(key)) not in (None, only, []):
            message = f"transcription does not implement the generation config's `{key}`, which is {value!r:.100}"
            raise Error(message, f"to go without it, give `--set {key}=null`")
    return {key: value for key, value in settings.items() if value is not None}


class Decoding:
    """How a window's tokens are chosen, and when they are chosen again."""

    def __init__(self, settings: Mapping[str, Any], temperature: float | Sequence[float], vocab_size: int) -> None:
        self._most_no_speech, self._least_logprob, self._most_ratio = (_threshold(settings, key) for key in THRESHOLDS)
        sampling = Sampling(**{key: settings.get(key, default) for key, default in SAMPLING.items()})
        given: list[Any] = list(temperature) if isinstance(temperature, list | tuple) and temperature else [temperature]
        self.penalty, self._token_bytes = sampling.repetition_penalty, int(math.log2(vocab_size) / 8) + 1
        self.attempts = [replace(sampling, temperature=one, repetition_penalty=1.0) for one in given]
        self.conditions_on_previous = bool(settings.get("condition_on_prev_tokens"))
        self.ngram = whole("no_repeat_ngram_size", settings.get("no_repeat_ngram_size", 0), 0, 1 << 30)
        # Whisper's `max_length` does not count a window's prompt.
        key = "max_new_tokens" if "max_new_tokens" in settings else "max_length"
        self.most_tokens = whole(key, settings.get(key, 1 << 30), 1, 1 << 30)

    def loops(self, tokens: list[int]) -> bool:
        """Whether the tokens repeat themselves. As in transformers, the ids are compressed, not their text."""
        data = b"".join(token.to_bytes(self._token_bytes, "little") for token in tokens)
        return len(data) / len(zlib.compress(data)) > self._most_ratio

    def doubts(self, avg_logprob: float) -> bool:
        return avg_logprob < self._least_logprob

    def is_silence(self, no_speech_prob: float, avg_logprob: float) -> bool:
        """The model expects no speech, and also doubts its own words."""
        return no_speech_prob > self._most_no_speech and self.doubts(avg_logprob)


def _threshold(settings: Mapping[str, Any], key: str) -> float:
    value = settings.get(key, THRESHOLDS[key])
    if not isinstance(value, int | float):
        raise Error(f"`{key}` cannot be {value!r}", "give a number")
    return value
