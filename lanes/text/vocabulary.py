"""What a checkpoint says about text, in one form for Hugging Face folders and GGUF files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lanec.ir.errors import Error, Notice

if TYPE_CHECKING:
    import tokenizers


@dataclass
class Vocabulary:
    backend: tokenizers.Tokenizer
    start_token: int | None
    add_start: bool  # whether a prompt must begin with the start token
    end_tokens: frozenset[int]
    template: str | None
    names: dict[str, str]  # the template's variables: `bos_token`, `eos_token` and so on


def end_ids(config: Mapping[str, Any]) -> frozenset[int]:
    """A config's `eos_token_id`, which may be absent, one id or a list."""
    value = config.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(token, int) for token in ids):
        raise Error(f"`eos_token_id` is {value!r}", "it must be a token id or a list of them")
    return frozenset(ids)


@contextmanager
def refusing(what: str, hint: str) -> Iterator[None]:
    """For work with the tokenizers package. It raises a bare `Exception`, or a Rust panic, which is not even that."""
    try:
        yield
    except (Error, Notice):
        raise
    except BaseException as fault:
        if not isinstance(fault, Exception) and type(fault).__name__ != "PanicException":
            raise
        raise Error(f"{what}: {f'it has no {fault}' if isinstance(fault, KeyError) else fault}", hint) from None
