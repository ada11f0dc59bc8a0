"""A checkpoint's JSON files, and changes laid over its config."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lanec.ir.errors import Error

from .files import File
from .pooling import read_pooling

MAX_JSON_BYTES = 256 << 20
MAX_NESTING = 64


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The object in a JSON file, in UTF-8, -16 or -32. `Infinity` and `NaN` are numbers."""
    content = _json_value(path)
    if not isinstance(content, dict):
        raise Error(f"{path} does not hold a JSON object", 'it should look like {"key": value, ...}')
    return content


def _json_value(path: str | os.PathLike[str]) -> Any:
    file = File(Path(path))
    if file.size > MAX_JSON_BYTES:
        raise Error(f"{path} has {file.size:,} bytes, too many for JSON", f"the limit is {MAX_JSON_BYTES:,}")
    try:
        return json.loads(file.read(0, file.size), object_hook=_tagged_float)
    except json.JSONDecodeError as error:
        place = f"{path}:{error.lineno}:{error.colno}"
        hint = "correct it there; JSON has double quotes, and no comments or trailing commas"
        raise Error(f"{place}: not valid JSON: {error.msg}", hint) from None
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 text, at byte {error.start}", "save it as UTF-8") from None
    except RecursionError:
        raise _too_deep(str(path)) from None
    except ValueError as error:
        raise file.damaged(str(error)) from None


def folder_config(folder: Path) -> dict[str, Any]:
    """config.json, with preprocessor_config.json as its `preprocessor`, and its `pooling`. Any may be absent."""
    main, preprocessor = folder / "config.json", folder / "preprocessor_config.json"
    config = read_json(main) if os.path.lexists(main) else {}
    if os.path.lexists(preprocessor):
        config["preprocessor"] = read_json(preprocessor)
    if pooling := read_pooling(folder, _json_value):
        config["pooling"] = pooling
    return _copied(config, str(main))


def overlay(config: Mapping[str, Any], changes: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of `config` with `changes` merged in, part by part. The key `a.b` reaches `b` inside `a`."""
    if changes is not None and not isinstance(changes, Mapping):
        raise Error(f"`config` must be a mapping, not {type(changes).__name__}", 'for example {"hidden_size": 64}')
    merged = _copied(config, "the config")
    _merge(merged, _copied(changes or {}, "the config"))
    return merged


def _merge(target: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if not isinstance(key, str) or key in target or "." not in key:
            part, last = target, key
        else:
            part, last = _reach(target, key)
        if isinstance(value, dict):
            if not isinstance(part.get(last), dict):
                part[last] = {}
            _merge(part[last], value)
        else:
            part[last] = value


def _reach(config: dict[str, Any], dotted: str) -> tuple[dict[str, Any], str]:
    """The part that holds a dotted key's last name, made where it is absent or null, and that name."""
    *path, last = dotted.split(".")
    if len(path) > MAX_NESTING:
        raise _too_deep("a config key")
    for name in path:
        if config.get(name) is None:
            config[name] = {}
        if not isinstance(config[name], dict):
            raise Error(f"cannot set `{dotted}`: `{name}` has no keys of its own", f"set `{name}` as a whole")
        config = config[name]
    return config, last


def _copied(value: Any, what: str, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise _too_deep(what)
    if isinstance(value, Mapping):
        return {key: _copied(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(item, what, depth + 1) for item in value]
    return value


def _too_deep(what: str) -> Error:
    return Error(f"{what} is nested too deeply", f"the limit is {MAX_NESTING} levels")


def _tagged_float(part: dict[str, Any]) -> Any:
    """transformers writes what JSON has no number for as {"__float__": "Infinity"}."""
    if len(part) == 1 and part.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(part["__float__"])
    return part
