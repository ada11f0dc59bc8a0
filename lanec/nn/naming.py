"""Which parameters a module has, under which names, and how the program's weights are made of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, cast

from lanec.ir.graph import Tensor
from lanec.lanes.model.model import Model
from lanec.weights.names import aliases
from lanec.weights.source import Source
from lanec.weights.views import Concatenated, Joined, Rows, Stacked, Transposed

from . import functions as f
from .code import Path, Value

MOST_STACKED = 4096  # a table with more rows is one numbered tensor, not one for each row


class Made(NamedTuple):
    """`function(*args, *parts)`"""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    parts: tuple[Recipe, ...]


Recipe: TypeAlias = str | Made  # a string names a parameter


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    source: Source | None  # none without weights


class Naming:
    def __init__(self, model: Model) -> None:
        self.stored: dict[str, Stored] = {}
        self.ties: dict[str, str] = {}  # for a second name of a parameter, the first
        self.recipes: dict[Tensor, Recipe] = {}
        self._layers: dict[Path, Path] = {}  # where the checkpoint has a layer
        sources, catalogue = model.declared_sources, model.checkpoint.catalogue
        tensors = catalogue.dequantised(sources, model.config).tensors if catalogue else {}
        self._present = set(tensors)
        self._keys = {tensors[name].key: name for name in reversed(list(tensors))}
        owners = {source.key for x, source in sources.items() if not catalogue or self._own_name(x)}
        first: dict[str, str] = {}  # by the key of the data
        for x, source in sorted(sources.items(), key=lambda item: not self._own_name(item[0])):
            own = self._own_name(x)
            if not catalogue and "{*}" in x.sources[0]:
                self.recipes[x] = self._numbered(x)
            elif source.shape == x.shape and not isinstance(source, Transposed) and (own or source.key in owners):
                name = self.recipes[x] = own or x.sources[0]
                self.stored.setdefault(name, Stored(source.shape, x.dtype, source if catalogue else None))
                untied = own and model.config.get("tie_word_embeddings") is False
                if first.setdefault(source.key, name) != name and not untied:
                    self.ties[name] = first[source.key]
            else:
                self.recipes[x] = self._recipe(source, x.dtype)
            self._place_layers(x)
        self.unstored = {name for name in self.ties if name not in self._present}

    def _own_name(self, x: Tensor) -> str | None:
        return next((name for name in aliases(x.sources[0]) if name in self._present), None)

    def _numbered(self, x: Tensor) -> Recipe:
        shape = cast(tuple[int, ...], x.shape)
        whole = len(shape) > 1 and shape[0] > MOST_STACKED
        names = [x.sources[0].replace("{*}", str(n)) for n in range(1 if whole else shape[0])]
        self.stored |= dict.fromkeys(names, Stored(shape if whole else shape[1:], x.dtype, None))
        return names[0] if whole else Made(f.stack, (0,), tuple(names))

    def _recipe(self, source: Source, dtype: str) -> Recipe:
        """Undoes the views by which the weight was made of the checkpoint's tensors."""
        if name := self._keys.get(source.key.removeprefix("i64(").removesuffix(")") if dtype == "i64" else source.key):
            self.stored.setdefault(name, Stored(source.shape, dtype, source))
            return name
        inner = getattr(source, "parts", None) or [source.base]  # type: ignore[attr-defined]
        parts, rank = tuple(self._recipe(part, dtype) for part in inner), len(source.shape)
        match source:
            case Stacked():
                return Made(f.stack, (0,), parts)
            case Joined() | Concatenated():
                return Made(f.concat, (int(isinstance(source, Joined)), rank), parts)
            case Rows():
                return Made(rows, (source.first, source.last), parts)
            case Transposed():
                return Made(transposed, (), parts)
        return parts[0]  # a change of format

    def _place_layers(self, x: Tensor) -> None:
        """A checkpoint may have a prefix more or less than the program, or other words."""
        if isinstance(name := self.recipes[x], str) and name in aliases(x.sources[0]):
            declared, found = tuple(x.sources[0].split(".")), tuple(name.split("."))
            for depth in range(1, len(declared)) if declared[-1] == found[-1] else ():
                same = declared[:depth] == found[:depth]
                end = depth if same else max(0, depth + len(found) - len(declared))
                self._layers.setdefault(declared[:depth], found[:end])

    def module_of(self, layer: str) -> Path:
        """The submodule that runs a layer's ops."""
        path = tuple(layer.split(".")) if layer else ()
        depth = next((depth for depth in range(len(path), 0, -1) if path[:depth] in self._layers), 0)
        return self._layers.get(path[:depth], ()) + path[depth:]


def names_in(recipe: Recipe) -> list[str]:
    return [recipe] if isinstance(recipe, str) else [name for part in recipe.parts for name in names_in(part)]


def rows(first: int, last: int, x: Value) -> Value:
    return x[..., first:last, :]


def transposed(x: Value) -> Value:
    return x.mT
