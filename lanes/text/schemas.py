"""Rewrites the parts of ordinary JSON schemas, such as pydantic's and zod's, that llguidance would refuse."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from lanec.base.json_values import Json

# The keywords whose values are a schema or a list of them, and those whose values are schemas by name.
NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")
NAMED = ("properties", "patternProperties", "$defs", "definitions")
KNOWN_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
NEAREST_FORMATS = {"ipvanyaddress": "ipv4", "multi-host-uri": "uri", "url": "uri"}  # each is a subset of its key
UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
PATTERNS = {
    **{f"uuid{version}": UUID.replace("VERSION", version) for version in "12345678"},
    "uuid": UUID.replace("VERSION", "[1-8]"),
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    "base64url": "^([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?$",
    "fraction": "^-?[0-9]+(/[1-9][0-9]*)?$",
}
LOOKAROUND = re.compile(r"\(\?<?[=!]")
REFERENCE = re.compile(r"#/(\$defs|definitions)/([^/]+)")
MOST_LISTED = 1 << 16  # characters of keys that one schema's patterns may spell out, since references multiply them


def enforceable(schema: Mapping[str, Any]) -> Json:
    """What fits the result fits `schema`, but for `uniqueItems` and unknown formats, such as `path`."""
    return _Rewriter(schema).rewritten(schema)


class _Rewriter:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root, self._room = root, MOST_LISTED

    def rewritten(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return list(map(self.rewritten, given))
        if not isinstance(given, Mapping):
            return given
        schema = {key: self.rewritten(value) if key in NESTED else value for key, value in given.items()}
        for key in NAMED:
            if isinstance(schema.get(key), Mapping):
                schema[key] = {name: self.rewritten(value) for name, value in schema[key].items()}
        if isinstance(name := schema.get("format"), str) and name not in KNOWN_FORMATS:
            del schema["format"]
            if name in NEAREST_FORMATS:
                schema["format"] = NEAREST_FORMATS[name]
            elif name in PATTERNS:
                schema.setdefault("pattern", PATTERNS[name])
        if schema.pop("uniqueItems", False) and (values := self._values(schema.get("items"))):
            schema.setdefault("maxItems", len(values))
        if isinstance(choices := schema.get("anyOf"), list):  # pydantic's Decimal is a number, or such a string
            schema["anyOf"] = [choice for choice in choices if not _looks_around(choice)] or choices
        if "propertyNames" in schema:
            self._replace_property_names(schema)
        return schema

    def _replace_property_names(self, schema: Json) -> None:
        """A rule for keys that cannot be written as a pattern stays, and is then refused by name."""
        names = self._resolved(schema["propertyNames"])
        rules = {key: value for key, value in names.items() if key not in ("type", "title", "description")}
        pattern = None
        match rules:
            case {"enum": [*keys], **rest} if not rest and self._room > 0 and all(isinstance(x, str) for x in keys):
                pattern = "^({})$".format("|".join(re.sub(r"([\\.^$*+?()\[\]{}|])", r"\\\1", key) for key in keys))
            case {"pattern": str(text), **rest} if not rest and self._room > 0:
                pattern = text
            case {"format": str(name), **rest} if not rest and name in PATTERNS:
                pattern = PATTERNS[name]
            case {"format": str(name), **rest} if not rest and name not in KNOWN_FORMATS:
                rules = {}
        if pattern is not None and not schema.keys() & {"properties", "patternProperties"}:
            self._room -= len(pattern)
            schema["patternProperties"] = {pattern: schema.get("additionalProperties", {})}
            schema["additionalProperties"] = False
            if "enum" in rules:
                schema.setdefault("maxProperties", len(rules["enum"]))
        elif rules or not names:
            return
        del schema["propertyNames"]

    def _values(self, schema: Any) -> list[Any]:
        values = self._resolved(schema).get("enum")
        return values if isinstance(values, list) else []

    def _resolved(self, schema: Any) -> Mapping[str, Any]:
        match schema:
            case {"$ref": str(path)} if len(schema) == 1 and (found := REFERENCE.fullmatch(path)):
                definitions = self._root.get(found[1])
                schema = definitions.get(found[2]) if isinstance(definitions, Mapping) else None
        return schema if isinstance(schema, Mapping) and len(schema) < 100 else {}


def _looks_around(schema: Any) -> bool:
    return isinstance(schema, Mapping) and bool(LOOKAROUND.search(str(schema.get("pattern", ""))))
