"""A bundled program runs only a checkpoint that it computes whole, by the facts in programs/checkpoints.json.

A user's own program is the definition of its model, so none of this applies to it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from lanec.base.errors import Error
from lanec.lang.sources import BUNDLED, MODEL_TYPE, ProgramSource, source_of
from lanec.weights.quantisation_config import quantisation_of
from lanec.weights.text_files import bundled

USE = re.compile(r'^use "(.+)"$', re.MULTILINE)
NUMBER = re.compile(r"(?<=\.)\d{1,9}(?=\.)")
SHOWN_NAMES = 8


@dataclass(frozen=True)
class BundledModel:
    program: str  # the file's name
    model_types: Sequence[str]  # that it is for
    config: Mapping[str, Any]

    def check_config(self, context: int) -> None:
        self._check_model_type(context)
        quantisation_of(self.config)
        facts, named = self._facts(), self.config.get("architectures") or []
        for name in named if isinstance(named, list) else [named]:
            if not any(fnmatchcase(str(name).lower(), known.lower()) for known in facts["classes"]):
                message = f"the config's `architectures` has `{name}`, and `{self.program}` computes"
                raise Error(f"{message} `{facts['classes'][0]}`", self._way_out("set `architectures=null`"))
        for part in (self.config, self.config.get("text_config")):
            for key, value in part.items() if isinstance(part, Mapping) else ():
                if value in facts["refused"].get(key, ()):
                    message = f"the config's `{key}` is {json.dumps(value)}, which `{self.program}` cannot follow"
                    raise Error(message, self._own_program())
                if key == "per_layer_config" and _varies_only(value, facts.get("per_layer", ())):
                    continue
                if key in facts["unsupported"] and value:
                    message = f"the config has a `{key}`, which `{self.program}` cannot follow"
                    raise Error(message, f"{facts['unsupported'][key]}; if the key is stale, set `{key}=null`")

    def check_unread(self, names: Iterable[str], label: str, stored_config: Mapping[str, Any]) -> None:
        """`stored_config` is the checkpoint's own, without the user's changes."""
        facts = self._facts()
        unknown = [name for name in names if not any(fnmatchcase(name, pattern) for pattern in facts["harmless"])]
        if unread := [name for name in unknown if not self._is_in_spare_layer(name, facts, stored_config)]:
            message = f"{label} has tensors that `{self.program}` does not read: {some_of(unread)}"
            raise Error(message, "check that the config is this checkpoint's; or " + self._own_program())

    def has_draft(self, names: Iterable[str]) -> bool:
        """Whether a checkpoint with these tensors seems to have the weights of the program's `draft`."""
        endings = tuple(self._facts().get("draft", ()))
        return any(name.endswith(endings) for name in names)

    def refuse(self, reason: str) -> Error:
        return Error(f"{reason}, which `{self.program}` cannot follow", self._own_program())

    def _facts(self) -> dict[str, Any]:
        """A type's own replace the usual ones, but `harmless` tensors add up, as do the lists `with` a config key."""
        data, kind = bundled("checkpoints.json"), self.config.get("model_type")
        own = data["model_types"][kind if kind in self.model_types else self.model_types[0]]
        facts = data["usual"] | own | {"harmless": data["usual"]["harmless"] + own.get("harmless", [])}
        for key, more in (data["usual"]["with"] | own.get("with", {})).items():
            if config_entry(self.config, key.split(".")):
                facts |= {name: facts[name] + items for name, items in more.items()}
        return facts

    def _check_model_type(self, context: int) -> None:
        kind = self.config.get("model_type")
        if kind is None or kind in self.model_types:
            return
        message = f"the config's `model_type` is `{kind}`, and `{self.program}` is for `{self.model_types[0]}`"
        windows = bundled("checkpoints.json")["model_types"].get(str(kind), {}).get("same_as", {})
        if self.model_types[0] not in windows:
            raise Error(message, "name no program, or " + self._way_out(f"set `model_type={self.model_types[0]}`"))
        for key, default in windows[self.model_types[0]].items():
            window = self.config.get(key, default)
            if window is not None and not (isinstance(window, int | float) and window >= context):
                raise Error(f"{message}; they differ over a `{key}` of {window}", "name no program")

    def _is_in_spare_layer(self, name: str, facts: Mapping[str, Any], stored_config: Mapping[str, Any]) -> bool:
        """One that the user has cut off, or one for multi-token prediction, which comes after the model's last."""
        predicting = self.config.get("num_nextn_predict_layers") or facts.get("prediction_layers", 0)
        for number in NUMBER.findall(name)[:1]:
            for key, pattern in facts["layers"].items():
                depth = config_entry(self.config, key.split("."))
                if not isinstance(depth, int | float) or int(number) < depth:
                    continue
                is_cut = depth != config_entry(stored_config, key.split(".")) and fnmatchcase(
                    name, pattern.replace("{n}", number)
                )
                if is_cut or (isinstance(predicting, int | float) and int(number) < depth + predicting):
                    return True
        return False

    def _way_out(self, setting: str) -> str:
        return f"{self._own_program()}; if the model computes the same, {setting}"

    def _own_program(self) -> str:
        return f'write a program of your own, which can start with `use "{self.program}"`'


def bundled_model(program: ProgramSource, config: Mapping[str, Any]) -> BundledModel | None:
    """None for a user's program. A file that names no model type is for those of the last model that it uses."""
    path = source_of(program).path
    pending = [path] if path.parent == BUNDLED else []
    while pending:
        text = pending.pop().read_text(encoding="utf-8")
        if model_types := MODEL_TYPE.findall(text):
            return BundledModel(path.name, model_types, config)
        pending += [BUNDLED / used for used in USE.findall(text)]
    return None


def _varies_only(layers: Any, keys: Sequence[str]) -> bool:
    """Whether a `per_layer_config` gives its layers no other keys than these."""
    return isinstance(layers, Mapping) and all(isinstance(x, Mapping) and {*x} <= {*keys} for x in layers.values())


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:SHOWN_NAMES]) + f", and {len(names) - SHOWN_NAMES} more" * (len(names) > SHOWN_NAMES)


def config_entry(config: Any, keys: Iterable[str]) -> Any:
    for key in keys:
        config = config.get(key) if isinstance(config, Mapping) else None
    return config
