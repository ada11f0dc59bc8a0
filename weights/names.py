"""Finding a program's tensors among a checkpoint's, under the aliases that programs/names.json allows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property, partial
from itertools import count, product, takewhile
from typing import Any

from lanec.base.errors import Error, suggest
from lanec.ir.graph import Tensor, shape_text

from .quantisation_config import WAY_OUT, quantisation_of, settings_in
from .quantised_modules import Dequantised, find_modules
from .source import INTEGERS, Source, same_bytes
from .text_files import bundled
from .views import Concatenated, Joined, Rows, Stacked, Transposed, as_floats

CONFIG_HINT = "check that the program and the config are this checkpoint's"


def aliases(name: str) -> Iterator[str]:
    """The name itself, then with one prefix less or more, or another beginning or middle; then with another ending."""
    rules = bundled("names.json")
    shorter = [name.removeprefix(prefix) for prefix in rules["prefixes"] if name.startswith(prefix)]
    names = [name, *shorter, *(prefix + name for prefix in rules["prefixes"])]
    for pair in rules["beginnings"]:
        names += [new + name.removeprefix(old) for old, new in (pair, pair[::-1]) if name.startswith(old)]
    for pair in rules["middles"]:
        names += [each.replace(old, new, 1) for old, new in (pair, pair[::-1]) for each in names if old in each]
    yield from names
    for pair in rules["endings"]:
        for old, new in (pair, pair[::-1]):
            yield from (each.removesuffix(old) + new for each in names if each.endswith(old))


class Catalogue:
    """A checkpoint's tensors, by name."""

    def __init__(self, tensors: Mapping[str, Source], label: str) -> None:
        self.tensors = tensors
        self.label = label

    def dequantised(self, needed: Iterable[Tensor], config: Mapping[str, Any]) -> Catalogue:
        """With each quantised module as its weight, unless the program reads their parts to decode them itself."""
        if not settings_in(config) or not (modules := find_modules(self.tensors)):
            return self
        parts = {part.key for name, module in modules.items() for part in module.values() if part.key != name}
        names = (name.replace("{*}", "0") for tensor in needed for name in tensor.sources)
        if any(alias in parts for name in names for alias in aliases(name)):
            return self
        settings = quantisation_of(config)
        assert settings is not None
        return Catalogue(Dequantised(self.tensors, modules, settings), self.label)

    def resolve(self, tensor: Tensor, config: Mapping[str, Any], ties: bool) -> Source:
        name, source = self._first_present(tensor, config, ties)
        if source.shape != tensor.shape and _may_be_transposed(name, source, tensor):
            source = Transposed(source)
        if source.shape != tensor.shape:
            found, declared = shape_text(source.shape), shape_text(tensor.shape)
            hint = CONFIG_HINT
            if source.shape == tensor.shape[::-1]:
                hint = f"it is stored transposed: declare it as {found}, and use `transpose` or `vecmat`"
            message = f"`{name}` is {found} in {self.label}, but is declared as {declared}"
            raise Error(message, _packed_hint(config) or hint)
        if tensor.dtype != "f32" and source.format not in INTEGERS:
            message = f"`{name}` is {source.format} in {self.label}, but is declared as {tensor.dtype}"
            raise Error(message, f"drop the `: {tensor.dtype}`, and convert it with `{tensor.dtype}(...)`")
        if tensor.dtype == "i64":
            return source.widened()
        if tensor.dtype == "f32" and source.format == "i32":
            if hint := _packed_hint(config):
                raise Error(f"`{name}` holds integers in {self.label}, but is declared as f32", hint)
            return as_floats(source)
        return source

    def find(self, name: str) -> Source | None:
        return self._find(name) or self._fused_or_split(name) or self._concatenated(name)

    def check_scales(self, source: Source, read: set[str]) -> None:
        """Refuses a tensor whose values mean nothing without a scale that the program leaves unread."""
        for name, pattern in product(source.stored, bundled("names.json")["scales"]):
            scale = pattern.format(name=name, module=name.removesuffix(".weight"))
            if scale in self._stored and scale not in read:
                message = f"the program does not read `{scale}`, which scales a weight in {self.label}"
                hint = "use the unquantised checkpoint or a GGUF file such as Q8_0, or multiply by it in the program"
                raise Error(message, hint)

    def unused(self, sources: Iterable[Source]) -> list[str]:
        read = {name for source in sources for name in source.stored}
        buffers = bundled("names.json")["buffers"]
        return [
            name
            for name, source in self.tensors.items()
            if not self._shared(source).stored <= read and not any(fnmatchcase(name, buffer) for buffer in buffers)
        ]

    @cached_property
    def _stored(self) -> set[str]:
        """The names in the file, which for a GGUF are not the presented ones."""
        return {name for source in self.tensors.values() for name in source.stored}

    def _first_present(self, tensor: Tensor, config: Mapping[str, Any], ties: bool) -> tuple[str, Source]:
        names = tensor.sources
        as_stored: Callable[[str], Source | None] = partial(self._as_stored, axes=len(tensor.shape))
        for find, name in product((as_stored, self._fused_or_split, self._concatenated), names):
            if source := find(name):
                return name, self._shared(source)
        hint = _packed_hint(config)
        for name in names:
            if source := self._tied_to(name):
                if ties and config.get("tie_word_embeddings") is not False:
                    return name, source
                hint = "if the head and the embedding are one matrix, set `tie_word_embeddings=true`"
        listed = " or ".join(f"`{name}`" for name in names)
        hint = hint or suggest(names[0].replace("{*}", "0"), self.tensors, CONFIG_HINT)
        raise Error(f"there is no tensor {listed} in {self.label}", hint)

    def _as_stored(self, name: str, axes: int = 0) -> Source | None:
        return self._stack(name, axes) if "{*}" in name and name not in self.tensors else self._find(name)

    def _fused_or_split(self, name: str) -> Source | None:
        """Experts' fused matrices from their two halves, or a half from the fused ones."""
        for fused, layouts in bundled("names.json")["fused"].items():
            for halves in layouts:
                if name.endswith(fused):
                    first, second = (self._as_stored(name.removesuffix(fused) + half) for half in halves)
                    if first and second and len(first.shape) == 3 and first.shape == second.shape:
                        return Joined(first, second)
                for index, half in enumerate(halves):
                    whole = self._find(name.removesuffix(half) + fused) if name.endswith(half) else None
                    if whole and len(whole.shape) == 3 and whole.shape[1] % 2 == 0:
                        rows = whole.shape[1] // 2
                        return Rows(whole, index * rows, (index + 1) * rows)
        return None

    def _concatenated(self, name: str) -> Source | None:
        for whole, endings in bundled("names.json")["concatenated"].items():
            if name.endswith(whole):
                parts = [part for ending in endings if (part := self._find(name.removesuffix(whole) + ending))]
                if len(parts) == len(endings):
                    return Concatenated(parts)
        return None

    def _find(self, *names: str) -> Source | None:
        return self._first(each for name in names for each in aliases(name))

    def _first(self, names: Iterable[str]) -> Source | None:
        return next((self.tensors[name] for name in names if name in self.tensors), None)

    def _stack(self, pattern: str, axes: int) -> Source | None:
        """Numbered tensors, along a new axis; or along their first, if they already have the `axes` of the whole."""
        spellings = list(aliases(pattern))
        numbered = (self._first(each.replace("{*}", str(number)) for each in spellings) for number in count())
        parts = [part for part in takewhile(bool, numbered) if part is not None]
        if parts and len(parts[0].shape) == axes > 1:
            return Concatenated(parts)
        for part in parts:
            if part.shape != parts[0].shape:
                shapes = f"`{parts[0].key}` is {shape_text(parts[0].shape)} and `{part.key}` {shape_text(part.shape)}"
                raise Error(f"cannot stack `{pattern}`: {shapes}", "declare tensors of different shapes separately")
        return Stacked(parts) if parts else None

    def _tied_to(self, name: str) -> Source | None:
        """The embedding, for the name of a head; the head, for the name of an embedding."""
        rules = bundled("names.json")
        for own, other in (("heads", "embeddings"), ("embeddings", "heads")):
            if not set(aliases(name)).isdisjoint(rules[own]):
                return self._find(*rules[other])
        return None

    def _shared(self, source: Source) -> Source:
        """The embedding in place of a copy of it, such as a tied head."""
        return self._copies.get(source, source)

    @cached_property
    def _copies(self) -> dict[Source, Source]:
        rules = bundled("names.json")
        embedding = self._find(*rules["embeddings"])
        others = (self._find(*rules["heads"]), *map(self._find, rules["copies"]))
        return {other: embedding for other in others if embedding and other and same_bytes(other, embedding)}


def _may_be_transposed(name: str, source: Source, tensor: Tensor) -> bool:
    """Some stacks of matrices are published either way round, and only their shape tells which."""
    fits = len(source.shape) == 3 and (source.shape[0], *source.shape[:0:-1]) == tensor.shape
    return fits and any(fnmatchcase(name, pattern) for pattern in bundled("names.json")["transposed"])


def _packed_hint(config: Mapping[str, Any]) -> str:
    if not config.get("quantization_config"):
        return ""
    return f"this checkpoint has a `quantization_config`; if that is the cause, {WAY_OUT}"
