"""What llama.cpp knows about a GGUF file's special tokens that the file does not say. The facts are in programs/."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from lanec.weights.text_files import bundled

from .vocabulary import Stripping

ASCII_SPACE = r"[ \t-\r]"


class Known(NamedTuple):
    """Sets of special tokens, by their texts."""

    ends: set[str]
    whole: set[str]  # are found in a text before it is split, whatever their type
    plain: set[str]  # are not, whatever their type


def known_tokens(texts: Collection[str], roles: Mapping[str, str], more_ends: Iterable[str]) -> Known:
    """`roles` has the texts of the tokens that the file names, by their keys without `_token_id`."""
    table = bundled("special_tokens.json")
    ends = {text for text in (*table["end_tokens"], *more_ends) if text in texts}
    whole = ends | {text for text in table["whole_tokens"] if text in texts}
    for role, row in table["roles"].items():
        text = roles.get(role) or roles.get(row.get("older_name"))
        if text is None and (text := next((text for text in row.get("spellings", ()) if text in texts), None)):
            whole.add(text)
        if text is not None and row.get("ends"):
            ends.add(text)
    plain = set()
    for row in table["not_ends"]:
        if any(all(text in texts for text in group) for group in row["beside"]):
            ends.discard(row["token"])
            plain |= {row["token"]} if row.get("plain") else set()
    return Known(ends, whole, plain)


def stripping(metadata: Mapping[str, Any], added: Collection[str]) -> Stripping:
    """Which tokens swallow spaces, by the first rule for which some key matches."""
    rule: Mapping[str, Any] = next(
        (
            row
            for row in bundled("special_tokens.json")["stripping"]
            if any(re.search(pattern, str(metadata.get(key, "")).lower()) for key, pattern in row["if"].items())
        ),
        {},
    )
    left = [text for text in rule.get("left", ()) if text in added]
    right = [text for text in added if text not in rule["right_of_all_but"]] if "right_of_all_but" in rule else []
    return Stripping(left, right, ASCII_SPACE)
