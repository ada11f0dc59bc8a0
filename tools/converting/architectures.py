"""A bundled model in one of llama.cpp's architectures: the rules of programs/gguf.json, run backwards."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lanec.base.errors import Error
from lanec.lanes.model.model import Model
from lanec.lang.sources import bundled_program, source_of
from lanec.weights.gguf_mapping import rules_of
from lanec.weights.text_files import bundled

from .contents import Contents, Inexpressible
from .equivalence import difference
from .keys import Keys
from .tensors import file_tensors

NOT_COPIED = ("split.", "lanec.", "general.alignment", "general.sampling.", "tokenizer.")


def for_llama_cpp(model: Model, text: Mapping[str, Any]) -> Contents:
    """What is written is read back, and must give the model's own graph. So no setting is lost on the way."""
    if model.bundled is None:
        raise Inexpressible("it has a program of its own")
    model.declared_sources  # noqa: B018  # a fault in the checkpoint is the user's to see
    reason = f"none of its architectures fits this `{model.program.name}`"
    try:
        for contents in _candidates(model, text):
            if not (found := _fault(contents, model)):
                return contents
            reason = f"its `{contents.metadata['general.architecture']}` {found}"
    except Error as error:
        reason = f"its architecture cannot express this model: {error.diagnostic.message}"
    raise Inexpressible(reason)


def _candidates(model: Model, text: Mapping[str, Any]) -> Iterator[Contents]:
    architectures = bundled("gguf.json")["architectures"]
    if (file := model.checkpoint.gguf) and file.metadata.get("general.architecture") in architectures:
        keys = {key: value for key, value in file.metadata.data.items() if not key.startswith(NOT_COPIED)}
        yield Contents.of({**keys, **text}, file.tensors, is_copy=True)
        return
    for name, own in architectures.items():
        kinds = [*_values_in(rules_of(name, "config")["model_type"]), *own.get("also", ())]
        if source_of(model.program).path in _programs_for(kinds):
            keys_of = Keys(model, name, text)
            keys_of.solve_config()
            keys_of.add_written()  # the tensors' order goes by some keys, and some keys by the tensors
            keys_of.tensors |= file_tensors(keys_of)
            keys_of.add_written()
            if keys_of.evaluate(own.get("if", True)):
                yield Contents.of(keys_of.typed(), keys_of.tensors)


def _values_in(rule: Any) -> list[str]:
    return [each["value"] for each in (rule if isinstance(rule, list) else [rule])]


def _programs_for(kinds: list[str]) -> Iterator[object]:
    for kind in kinds:
        with suppress(Error):  # a few types can be read, and have no bundled program
            yield bundled_program(kind)


def _fault(contents: Contents, model: Model) -> str | None:
    """A `layout` changes the graph and not the model, so the graphs are compared in the original's."""
    try:
        read = contents.read_back(model)
        read.declared_sources  # noqa: B018
        config = read.config
        if not contents.is_copy:
            own = bundled("gguf.json")["architectures"][contents.metadata["general.architecture"]]
            laid_out = own.get("laid_out", ())
            part = model.config.get("text_config") or model.config
            kept = {key: part[key] for key in laid_out if key in part}
            config = {key: x for key, x in config.items() if key != "layout" and key not in laid_out} | kept
        found = difference(model.lifted.graphs, replace(read, config=config).lifted.graphs)
    except Error as error:
        return f"cannot express this model: {error.diagnostic.message}"
    if found and (key := _lost_key(model, replace(read, config=config))):
        return f"cannot follow the config's `{key}`"
    return found and f"would compute something else, {found}"


def _lost_key(model: Model, read: Model) -> str | None:
    """The one config key, if there is one, that makes the difference by being there."""
    text, nested = "".join(model.lifted.files.texts.values()), model.config.get("text_config")
    for key, value in (part := nested or model.config).items():
        if re.search(rf"config\.{re.escape(key)}\b", text) and value is not None and read.config.get(key) != value:
            for changed in ({**part, key: None}, {other: part[other] for other in part if other != key}):
                with suppress(Error):
                    without = replace(model, config={**model.config, "text_config": changed} if nested else changed)
                    if not difference(without.lifted.graphs, read.lifted.graphs):
                        return str(key)
    return None
