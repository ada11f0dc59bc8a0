"""Checks `tools` and `tool_choice`, which have the form of OpenAI's chat API."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lanec.base.errors import FieldError, UnknownField, suggest
from lanec.base.json_values import Json, check_nesting

MAX_TOOLS = 128
NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
KINDS = {str: "a string", bool: "true or false", Mapping: "an object"}
TOOL_FORM = 'a tool is {"type": "function", "function": {"name": ..., "description": ..., "parameters": SCHEMA}}'


class Function(NamedTuple):
    name: str
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}, "additionalProperties": False}  # noqa: RUF012
    strict: bool = False


def read_tools(tools: object) -> list[Function]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise FieldError.unusable("tools", f"it must be a list of at most {MAX_TOOLS} tools", TOOL_FORM)
    check_nesting(tools, "`tools`")
    functions = [_function(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
    if len({function.name for function in functions}) < len(functions):
        raise FieldError("tools", "two of `tools` have the same name")
    return functions


def read_tool_choice(choice: object) -> tuple[str, set[str] | None]:
    """Its mode, and the only functions that it allows, if it names any."""
    match choice:
        case str("none" | "auto" | "required" as mode):
            return mode, None
        case {"type": "function", "function": {"name": str(name)}}:
            return "named", {name}
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}}:
            return mode, {name for tool in tools for name in _names_in(tool)}
    cause = 'it must be "none", "auto", "required" or {"type": "function", "function": {"name": "..."}}'
    raise FieldError.unusable("tool_choice", cause)


def _names_in(tool: object) -> list[str]:
    match tool:
        case {"function": {"name": str(name)}}:
            return [name]
        case {"type": str(kind)} if kind != "function":
            return []
    raise FieldError.unusable("tool_choice", 'an allowed tool is {"type": "function", "function": {"name": "..."}}')


def _function(tool: object, place: str) -> Function:
    if isinstance(tool, Mapping) and tool.get("type") != "function":
        raise FieldError.unusable(f"{place}.type", 'it must be "function"', TOOL_FORM)
    function = _fields(tool, place, type=str, function=Mapping).get("function")
    fields = _fields(function, place := f"{place}.function", name=str, description=str, parameters=Mapping, strict=bool)
    if not NAME.fullmatch(fields.get("name", "")):
        raise FieldError.unusable(f"{place}.name", "it must be 1 to 128 letters, digits, `_`, `.` or `-`")
    try:
        json.dumps(fields, ensure_ascii=False).encode()
    except (TypeError, ValueError) as fault:
        raise FieldError.unusable(place, f"it cannot be written as JSON: {fault}") from None
    return Function(**fields)


def _fields(given: object, place: str, **kinds: type) -> dict[str, Any]:
    """An object's fields, each of its kind. None counts as absent."""
    if not isinstance(given, Mapping):
        raise FieldError.unusable(place, "it must be an object", TOOL_FORM)
    fields = {key: value for key, value in given.items() if value is not None}
    for key, value in fields.items():
        if key not in kinds:
            raise UnknownField(f"{place}.{key!s:.100}", suggest(str(key), kinds, "leave it out"))
        if not isinstance(value, kinds[key]):
            raise FieldError.unusable(f"{place}.{key}", f"it must be {KINDS[kinds[key]]}")
    return fields
