"""What a tool's schema says of an argument that is not written as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from lanec.base.json_values import Json

KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$defs", "definitions"}
JOINS = ("anyOf", "oneOf", "allOf")


class Schema:
    """A part of the schema `root`. `options` are the schemas that it refers to and joins."""

    def __init__(self, given: object, root: Json) -> None:
        self.given: Json = dict(given) if isinstance(given, Mapping) else {}
        self.root, self._is_union = root, True
        self.options = list(self._options())

    @property
    def kinds(self) -> set[str]:
        return {kind for option in self.options for kind in _kinds(option)}

    @property
    def properties(self) -> Json:
        found = (option.get("properties") for option in self.options)
        return {key: schema for one in found if isinstance(one, Mapping) for key, schema in one.items()}

    @property
    def required(self) -> list[str]:
        found = (option.get("required") for option in self.options)
        return [key for one in found if isinstance(one, list) for key in one if isinstance(key, str)]

    @property
    def takes_any_text(self) -> bool:
        return self._is_union and any(x.keys() - NOTES == {"type"} and "string" in _kinds(x) for x in self.options)

    @property
    def texts(self) -> list[str]:
        """The values, if they are listed and are all strings."""
        lists = [_listed(option) for option in self.options if option.keys() - NOTES - {"$ref", *JOINS}]
        values = [value for one in lists for value in one]
        return values if self._is_union and all(lists) and all(isinstance(x, str) for x in values) else []

    @property
    def is_bare_text(self) -> bool:
        """Whether a grammar can hold the value to this schema while it is written without quotes and escapes."""
        return self.takes_any_text or bool(self.texts)

    def of_key(self, key: str) -> Schema:
        others = (x["additionalProperties"] for x in self.options if "additionalProperties" in x)
        return Schema(self.properties.get(key) or next(others, None), self.root)

    def of_items(self) -> Schema:
        return Schema(next((option["items"] for option in self.options if "items" in option), None), self.root)

    def alone(self) -> Json:
        """The same schema, with all that it refers to."""
        if '"$ref"' not in json.dumps(self.given):
            return self.given
        whole = json.dumps({**self.given, "$defs": {"root": self.root}})
        return json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))

    def _options(self) -> Iterator[Json]:
        waiting, seen = [self.given], set[int]()
        for option in waiting:
            if not isinstance(option, Mapping) or id(option) in seen:
                continue
            seen.add(id(option))
            yield option
            lists = {key: option[key] for key in JOINS if isinstance(option.get(key), list)}
            waiting += [one for listed in lists.values() for one in listed]
            if isinstance(pointer := option.get("$ref"), str):
                waiting.append(_resolved(pointer, self.root))
            joins = len(lists) + ("$ref" in option)
            if len(lists.get("allOf", ())) > 1 or (joins and len(option.keys() - NOTES) > 1):
                self._is_union = False


def kind_of(value: Any) -> str:
    return KINDS.get(type(value), "null")


def _listed(option: Json) -> list[Any]:
    values = [option["const"]] if "const" in option else option.get("enum")
    return values if isinstance(values, list) else []


def _kinds(option: Json) -> list[str]:
    match option:
        case {"type": str(kind)}:
            return [kind]
        case {"type": list(kinds)}:
            return [kind for kind in kinds if isinstance(kind, str)]
        case {"pattern": _} | {"minLength": _} | {"maxLength": _}:
            return ["string"]
    return list(map(kind_of, _listed(option)))


def _resolved(pointer: str, root: Any) -> Any:
    for step in pointer.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        root = dict(zip(map(str, range(len(root))), root, strict=True)) if isinstance(root, list) else root
        root = root.get(step) if isinstance(root, Mapping) else None
    return root
