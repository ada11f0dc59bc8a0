"""What a checkpoint says about text, in one form for Hugging Face folders and GGUF files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

from lanec.base.errors import Error, Notice

if TYPE_CHECKING:
    import tokenizers


class NoTokenizer(Error):
    """The checkpoint has no tokenizer, or one of a kind that is not known. Token ids still work."""


@dataclass
class Vocabulary:
    backend: tokenizers.Tokenizer  # its post-processor puts the model's frame around a text
    start_token: int | None
    end_tokens: frozenset[int]
    templates: dict[str, str]  # by name: `default`, and `tool_use` for a chat that has tools
    names: dict[str, str]  # the template's variables: `bos_token`, `eos_token` and so on
    stripping: Stripping
    backend_strips: bool  # whether the backend does that by itself
    chat_adds_start: bool  # whether a chat begins as a plain text does, even if its template does not say so


class Stripping:
    """Some added tokens swallow the whitespace on their left or their right. `space` is a class of characters."""

    def __init__(self, left: Iterable[str], right: Iterable[str], space: str) -> None:
        left, right = list(left), list(right)
        self._left = re.compile(f"(?<!{space}){space}++(?={any_of(left)})") if left else None
        self._right = re.compile(f"({any_of(right)}){space}+") if right else None

    def __call__(self, text: str) -> str:
        text = self._left.sub("", text) if self._left else text
        return self._right.sub(r"\1", text) if self._right else text


def frame_ids(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before a text, and those after it."""
    if not backend.num_special_tokens_to_add(False):
        return [], []
    probe = backend.encode("a " + (backend.id_to_token(0) or ""))  # any text that has a token
    own = [place for place, added in enumerate(probe.special_tokens_mask) if not added]
    return (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else (probe.ids, [])


def templates_among(given: Mapping[str, object]) -> dict[str, str]:
    """The chat templates that are used. An empty one counts as none."""
    return {name: text for name in ("default", "tool_use") if isinstance(text := given.get(name), str) and text}


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of the texts. It is a trie, so thousands of them are as quick to find as one."""
    ordered = sorted(set(texts))
    if not ordered:
        return "(?!)"
    branches = []
    for first, group in groupby(ordered, key=lambda text: text[:1]):
        if first:
            stem = os.path.commonprefix(same := list(group))  # noqa: RUF071 - these are not paths
            branches.append(re.escape(stem) + (any_of(text[len(stem) :] for text in same) if same[1:] else ""))
    return f"(?:{'|'.join(branches)}){'' if ordered[0] else '?'}"


def end_ids(config: Mapping[str, Any]) -> frozenset[int]:
    """A config's `eos_token_id`, which may be absent, one id or a list."""
    value = config.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(token, int) for token in ids):
        raise Error(f"`eos_token_id` is {value!r}", "it must be a token id or a list of them")
    return frozenset(ids)


@contextmanager
def refusing(what: str, hint: str) -> Iterator[None]:
    """Makes an `Error` of the tokenizers package's faults: a bare `Exception`, or a Rust panic, which is none."""
    try:
        yield
    except (Error, Notice):
        raise
    except BaseException as fault:
        if not isinstance(fault, Exception) and type(fault).__name__ != "PanicException":
            raise
        raise Error(f"{what}: {f'it has no {fault}' if isinstance(fault, KeyError) else fault}", hint) from None
