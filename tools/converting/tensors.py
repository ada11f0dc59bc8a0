"""An architecture's tensors, from a model's weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from lanec.weights.gguf_mapping import rules_of
from lanec.weights.names import Catalogue
from lanec.weights.rearranged import Picked, Shaped, transposed
from lanec.weights.source import Source
from lanec.weights.views import Mapped, Rows

from .keys import Keys


def file_tensors(keys: Keys) -> dict[str, Source]:
    declared = keys.model.declared_sources
    named = {name: source for x, source in declared.items() for name in x.sources[1:]}
    named |= {x.sources[0]: source for x, source in declared.items()}
    catalogue = Catalogue(named | _pieces(named, keys), "")
    tensors: dict[str, Source] = {}
    for pattern, rule in _rules(keys):
        for n, suffix in product(keys.layers if "{n}" in pattern + rule["to"] else [0], ("", ".weight", ".bias")):
            name, target = (text.replace("{n}", str(n)) + suffix for text in (pattern, rule["to"]))
            if name in tensors or (source := catalogue.find(target)) is None:
                continue
            if "join" in rule:
                rows = source.shape[-2]
                tensors[rule["join"].format(n=n) + suffix] = Rows(source, rows // 2, rows)
                source = Rows(source, 0, rows // 2)
            tensors[name] = _regrouped(_undone(source, rule, keys), rule["to"], keys)
    head, embedding = (tensors.get(f"{name}.weight") for name in ("output", "token_embd"))
    if head and embedding and head.key == embedding.key:
        del tensors["output.weight"]
    return dict(sorted(tensors.items(), key=lambda item: [part.zfill(8) for part in item[0].split(".")]))


def _rules(keys: Keys) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each reading rule with its `written_tensors` entry laid over it. A file can do without the `cut` ones."""
    written = rules_of(keys.architecture, "written_tensors")
    for pattern, given in (dict.fromkeys(written, "") | rules_of(keys.architecture, "tensors")).items():
        own = written.get(pattern, {})
        if keys.evaluate(own.get("if", True)):
            for each in given if isinstance(given, list) else [given]:
                if "cut" not in (rule := ({"to": each} if isinstance(each, str) else each) | own):
                    yield pattern, rule


def _undone(source: Source, rule: Mapping[str, Any], keys: Keys) -> Source:
    if rule.get("log_of_negative"):
        source = Mapped(source, "negative exponential", lambda values: -np.exp(values))
    if "add" in rule:
        source = Mapped(source, "subtract", lambda values: values - rule["add"])
    if rule.get("transpose") and len(source.shape) > 1:
        source = transposed(source)
    if "unpair_rows" in rule:
        heads = keys.settings[rule["unpair_rows"]]
        source = Picked(source, np.arange(source.shape[0]).reshape(heads, 2, -1).swapaxes(1, 2).ravel())
    if "new_axis" in rule and len(source.shape) > 2:
        source = Shaped(source, [size for axis, size in enumerate(source.shape) if axis != rule["new_axis"]])
    if "part" in rule:
        columns = "columns" in rule
        groups, *sizes = map(keys.evaluate, (rule.get("groups", 1), *rule["parts"]))
        source = Picked(source, _parts(source.shape[-1 if columns else -2], groups, sizes)[rule["part"]], columns)
    if "from_row" in rule and (first := keys.evaluate(rule["from_row"])):
        source = Rows(source, first, source.shape[0])
    if "shape" in rule:
        source = Shaped(source, [keys.evaluate(size) for size in rule["shape"]])
    return transposed(source) if rule.get("then_transpose") else source


def _parts(size: int, groups: int, shares: Sequence[int]) -> list[np.ndarray]:
    """The indices of each part, where every one of the groups has all the parts."""
    indices = np.arange(size).reshape(groups, -1)
    ends = np.cumsum(shares)[:-1] * indices.shape[1] // sum(shares)
    return [part.ravel() for part in np.split(indices, ends, axis=1)]


def _regrouped(source: Source, path: str, keys: Keys) -> Source:
    found = (how for module, how in keys.regroupings(always=True).items() if path.endswith(f".{module}"))
    if (how := next(found, None)) is None or how.pieces:
        return source
    size = source.shape[-1 if how.columns else 0]
    moved = (how.start + part for part in _parts(size - how.start, how.groups, how.parts))
    return Picked(source, np.concatenate([np.arange(how.start), *moved]), how.columns)


def _pieces(named: Mapping[str, Source], keys: Keys) -> dict[str, Source]:
    """A matrix that is cut in two gives its last part to the second piece."""
    pieces: dict[str, Source] = {}
    for module, how in keys.regroupings(always=True).items():
        for name, source in named.items() if how.pieces else ():
            if name.endswith(f".{module}.weight"):
                *others, last = _parts(source.shape[0], how.groups, how.parts)
                for piece, order in zip(how.pieces, (np.concatenate(others), last), strict=True):
                    pieces[name.replace(module, piece)] = Picked(source, order)
    return pieces
