"""Finding a program's tensors among a checkpoint's, under the spellings that programs/names.json allows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import count, takewhile
from typing import Any

from lanec.ir.errors import Error, suggest
from lanec.ir.graph import Tensor, shape_text

from .source import Source, same_bytes
from .text_files import bundled
from .views import Stacked, as_floats

CONFIG_HINT = "check that the program and the config are this checkpoint's"


def spellings(name: str) -> Iterator[str]:
    """The name itself, then with one prefix less or more, then each of those with another ending."""
    rules = bundled("names.json")
    shorter = [name.removeprefix(prefix) for prefix in rules["prefixes"] if name.startswith(prefix)]
    names = [name, *shorter, *(prefix + name for prefix in rules["prefixes"])]
    yield from names
    for pair in rules["endings"]:
        for old, new in (pair, pair[::-1]):
            yield from (each.removesuffix(old) + new for each in names if each.endswith(old))


class Catalogue:
    """A checkpoint's tensors, by name."""

    def __init__(self, tensors: Mapping[str, Source], label: str) -> None:
        self.tensors = tensors
        self.label = label

    def resolve(self, tensor: Tensor, config: Mapping[str, Any]) -> Source:
        name, source = self._first_present(tensor.sources, config)
        if source.shape != tensor.shape:
            found, declared = shape_text(source.shape), shape_text(tensor.shape)
            hint = CONFIG_HINT
            if source.shape == tensor.shape[::-1]:
                hint = f"it is stored transposed: declare it as {found}, and use `transpose` or `vecmat`"
            message = f"`{name}` is {found} in {self.label}, but is declared as {declared}"
            raise Error(message, _packed_hint(config) or hint)
        if tensor.dtype == "i32" and source.format != "i32":
            message = f"`{name}` is {source.format} in {self.label}, but is declared as i32"
            raise Error(message, "drop the `: i32`, and convert it with `i32(...)`")
        if tensor.dtype == "f32" and source.format == "i32":
            if hint := _packed_hint(config):
                raise Error(f"`{name}` holds integers in {self.label}, but is declared as f32", hint)
            return as_floats(source)
        return source

    def check_scales(self, source: Source, read: set[str]) -> None:
        """Refuses a tensor whose values mean nothing without a scale that the program leaves unread."""
        for scale in (name + ending for name in source.stored for ending in bundled("names.json")["scales"]):
            if scale in self.tensors and scale not in read:
                message = f"the program does not read `{scale}`, which scales a weight in {self.label}"
                raise Error(message, "use the unquantised checkpoint or a GGUF file, or multiply by it in the program")

    def unused(self, sources: Iterable[Source]) -> list[str]:
        read = {name for source in sources for name in source.stored}
        buffers = bundled("names.json")["buffers"]
        return [
            name
            for name, source in self.tensors.items()
            if not self._shared(source).stored <= read and not any(fnmatchcase(name, buffer) for buffer in buffers)
        ]

    def _first_present(self, names: tuple[str, ...], config: Mapping[str, Any]) -> tuple[str, Source]:
        for name in names:
            if source := self._stack(name) if "{*}" in name else self._find(name):
                return name, self._shared(source)
        if config.get("tie_word_embeddings") is not False:
            for name in names:
                if source := self._tied_to(name):
                    return name, source
        wanted = " or ".join(f"`{name}`" for name in names)
        hint = _packed_hint(config) or suggest(names[0].replace("{*}", "0"), self.tensors, CONFIG_HINT)
        raise Error(f"there is no tensor {wanted} in {self.label}", hint)

    def _find(self, *names: str) -> Source | None:
        return next((self.tensors[each] for name in names for each in spellings(name) if each in self.tensors), None)

    def _stack(self, pattern: str) -> Source | None:
        numbered = (self._find(pattern.replace("{*}", str(number))) for number in count())
        parts = [part for part in takewhile(bool, numbered) if part is not None]
        for part in parts:
            if part.shape != parts[0].shape:
                shapes = f"`{parts[0].key}` is {shape_text(parts[0].shape)} and `{part.key}` {shape_text(part.shape)}"
                raise Error(f"cannot stack `{pattern}`: {shapes}", "declare tensors of different shapes separately")
        return Stacked(parts) if parts else None

    def _tied_to(self, name: str) -> Source | None:
        """The embedding, for the name of a head; the head, for the name of an embedding."""
        rules = bundled("names.json")
        for own, other in (("heads", "embeddings"), ("embeddings", "heads")):
            if not set(spellings(name)).isdisjoint(rules[own]):
                return self._find(*rules[other])
        return None

    def _shared(self, source: Source) -> Source:
        """The embedding in place of a head that is a copy of it."""
        head, embedding = self._ends
        return embedding if source is head and embedding and self._head_is_copy else source

    @cached_property
    def _ends(self) -> tuple[Source | None, Source | None]:
        rules = bundled("names.json")
        return self._find(*rules["heads"]), self._find(*rules["embeddings"])

    @cached_property
    def _head_is_copy(self) -> bool:
        head, embedding = self._ends
        return head is not None and embedding is not None and same_bytes(head, embedding)


def _packed_hint(config: Mapping[str, Any]) -> str:
    if not config.get("quantization_config"):
        return ""
    return "this checkpoint has a `quantization_config`: use the unquantised one with `--quant`, or a GGUF file"
