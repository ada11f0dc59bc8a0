"""The tools of a request to /v1/responses, as the plain functions that a chat template knows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from lanec.base.errors import FieldError
from lanec.base.json_values import Json

from ..content import listed, unreadable

CUSTOM_KEY = "input"  # a custom tool takes free text, which the model gives as this one argument
CUSTOM = {"type": "object", "properties": {CUSTOM_KEY: {"type": "string"}}, "required": [CUSTOM_KEY]}


class Named(NamedTuple):
    """A tool, as the client knows it."""

    name: str
    namespace: str | None
    custom: bool


class Toolbox:
    """Hosted tools are left out. A tool's namespace joins its name only where that name alone is not unique."""

    def __init__(self, tools: list[tuple[Any, str]]) -> None:
        found = [pair for tool, place in tools for pair in _flattened(tool, place, None)]
        self._counts = Counter(named.name for named, _ in found)
        self.names = {self.name_of(named.name, named.namespace): named for named, _ in found}
        self.functions = [
            {"type": "function", "function": function | {"name": self.name_of(named.name, named.namespace)}}
            for named, function in found
        ]

    def name_of(self, name: str, namespace: Any) -> str:
        """What the model calls it."""
        return f"{namespace}__{name}" if namespace and self._counts[name] > 1 else name

    def choice(self, given: Any) -> Any:
        match given:
            case "none" | "auto" | "required":
                return given
            case {"type": "function" | "custom", "name": str(name)}:
                return {"type": "function", "function": {"name": self.name_of(name, given.get("namespace"))}}
            case {"type": "allowed_tools", "tools": [*tools]}:
                ours = [tool for tool in tools if isinstance(tool, dict) and tool.get("type") in ("function", "custom")]
                allowed = {"mode": given.get("mode", "auto"), "tools": list(map(self.choice, ours))}
                return {"type": "allowed_tools", "allowed_tools": allowed}
        cause = "it must be `none`, `auto`, `required`, `allowed_tools`, or name a function or a custom tool"
        raise FieldError.unusable("tool_choice", cause, "this server has no hosted tools")


def _flattened(tool: Any, place: str, namespace: str | None) -> Iterator[tuple[Named, Json]]:
    match tool:
        case {"type": "function", "name": str(name)}:
            yield Named(name, namespace, False), {key: tool.get(key) for key in ("description", "parameters", "strict")}
        case {"type": "custom", "name": str(name)}:
            description = tool.get("description") or ""
            match tool.get("format"):
                case {"type": "grammar", "syntax": str(syntax), "definition": str(rules)}:
                    description = f"{description}\n`{CUSTOM_KEY}` must follow this {syntax} grammar:\n{rules}".lstrip()
            yield Named(name, namespace, True), {"description": description, "parameters": CUSTOM}
        case {"type": "namespace", "name": str(name), "tools": [*tools]} if namespace is None:
            for inner, at in listed(tools, f"{place}.tools"):
                yield from _flattened(inner, at, name)
        case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
            pass
        case _:
            raise unreadable(tool, place)
