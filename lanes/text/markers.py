"""Markers are the tokens that give a chat its structure. Only the template may write one, never a message's text."""

from __future__ import annotations

import re
import secrets
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

import tokenizers
from tokenizers import AddedToken

from lanec.weights.text_files import bundled

from .vocabulary import Vocabulary, any_of

BRACKETED = re.compile(r"<.+>|\[.+\]")  # other added tokens are plain text, such as runs of spaces
CUTS = range(1, 65)  # characters of a marker that one text may hold, if a letter is its delimiter


class Markers:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._backend = vocabulary.backend
        self._added = self._backend.get_added_tokens_decoder()
        html = {f"<{slash}{tag}>" for tag in bundled("special_tokens.json")["html_tags"] for slash in ("", "/")}
        html = {tag for tag in html if not any(tag in template for template in vocabulary.templates.values())}
        self.ids = {
            added.content: token
            for token, added in self._added.items()
            if added.content.strip()
            and (
                added.special
                or token in vocabulary.end_tokens
                or (BRACKETED.fullmatch(added.content) and added.content not in html)
            )
        }
        self._tokens = set(self.ids.values())
        self.pattern = re.compile(f"({any_of(self.ids)})")
        self._signs = {sign for text in self.ids for sign in (text[0], text[-1]) if not _wordlike(sign)}
        self._joined = "\0".join(self.ids)
        self._heads = tuple({text[:cut] for text in self.ids if _wordlike(text[0]) for cut in CUTS})
        self._tails = tuple({text[-cut:] for text in self.ids if _wordlike(text[-1]) for cut in CUTS})
        self._normalizer = self._backend.normalizer if any(self._added[t].normalized for t in self._tokens) else None
        self._separator = f"\x01{secrets.token_hex(16)}\x01"  # no text holds it

    def only_from(self, text: str, ids: Iterable[int]) -> bool:
        """Whether every marker among the ids is written in `text`."""
        written = Counter(self.ids[found[0]] for found in self.pattern.finditer(text))
        return Counter(filter(self._tokens.__contains__, ids)) <= written

    def delimiters(self, characters: Iterable[str]) -> set[str]:
        """The characters that a marker begins or ends with, as they are or once they are normalised."""
        normal = self._normalizer.normalize_str if self._normalizer else str
        return {sign for sign in characters if sign in self._signs or not self._signs.isdisjoint(normal(sign))}

    def may_precede(self, text: str) -> bool:
        """Whether what comes before the text could make a marker of its start, with no delimiter of the text's."""
        return text.startswith(self._tails) or text in self._joined

    def may_follow(self, text: str) -> bool:
        return text.endswith(self._heads)

    @cached_property
    def plain(self) -> tokenizers.Tokenizer:
        """The tokenizer without its markers. It uses the same model, so it is cheap to make."""
        plain = tokenizers.Tokenizer(self._backend.model)
        plain.normalizer, plain.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        others = [added for token, added in self._added.items() if token not in self._tokens]
        # New ids follow the model's count of tokens. Where its ids have gaps, fillers take those that are in use.
        count, fillers = self._backend.get_vocab_size(with_added_tokens=False), 0
        ids = range(count, count + len(others) + 1)
        while any(self._backend.model.id_to_token(token + fillers) is not None for token in ids):
            fillers += len(ids)
        unwritten = [*(f"\x01{number}{self._separator[1:]}" for number in range(fillers)), self._separator]
        plain.add_tokens([AddedToken(text, normalized=False) for text in unwritten] + others)
        return plain

    def separated(self, texts: Iterable[str]) -> str:
        """The texts joined for `plain`. A stand-in for each marker gives the next text its usual leading space."""
        return self._separator.join(texts)

    def rejoined(self, ids: Iterable[int], markers: Iterable[str]) -> list[int]:
        """From the ids that `plain` gave a separated text, the real ones with these markers in their places."""
        real = {self.plain.token_to_id(added.content): token for token, added in self._added.items()}
        separator, waiting, joined = self.plain.token_to_id(self._separator), iter(markers), list[int]()
        for token in ids:
            if token == separator:
                joined.append(self.ids[next(waiting)])
            else:
                joined += self._as_text(real.get(token, token))
        return joined

    def _as_text(self, token: int) -> list[int]:
        """A model may merge plain text into a piece that is also a marker. That piece is split into characters."""
        if token not in self._tokens or token == self._unknown:
            return [token]
        return [piece.id for sign in self._added[token].content for piece in self._backend.model.tokenize(sign)]

    @cached_property
    def _unknown(self) -> int | None:
        """The model's id for a character that it lacks."""
        return next((piece.id for piece in self._backend.model.tokenize("\U0010ffff")), None)


def _wordlike(sign: str) -> bool:
    """Too common to hide from a template wherever it stands."""
    return sign.isalnum() or sign.isspace()
