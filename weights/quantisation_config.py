"""A checkpoint's `quantization_config`, held against what programs/quantisation.json says is honoured.

There, a key has `one_of` some values, or `any`: the tensors say the same, or it concerns only calibration, another
engine's kernels, or the rounding of activations and of the KV cache. Any other key must be empty.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lanec.base.errors import Error

from .text_files import bundled, optional_json

KEY, OLDER_KEY = "quantization_config", "compression_config"
WAY_OUT = "use the unquantised checkpoint with `--quant`, or a GGUF file"


class Quantisation(NamedTuple):
    method: str
    zeros_less_one: bool  # as GPTQ's first format stores them
    needs_zeros: bool  # whether it says of all integer weights that they are not symmetric
    row_groups: frozenset[int]  # how many rows may share a scale
    column_groups: frozenset[int]


def config_beside(folder: Path) -> dict[str, Any]:
    """The same from a file of its own, where older tools put it."""
    for name, method in bundled("quantisation.json")["files"].items():
        if settings := optional_json(folder / name):
            return {"quant_method": method} | settings
    return {}


def settings_in(config: Mapping[str, Any]) -> Any:
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, Mapping))
    return next((part[key] for part in parts for key in (KEY, OLDER_KEY) if part.get(key)), None)


def quantisation_of(config: Mapping[str, Any]) -> Quantisation | None:
    """Refuses by name whatever is not honoured."""
    if (settings := settings_in(config)) is None:
        return None
    methods = bundled("quantisation.json")["methods"]
    method = settings.get("quant_method", settings.get("quant_library")) if isinstance(settings, Mapping) else None
    if (method := str(method).lower()) not in methods:
        what = "names no `quant_method`" if method == "none" else f"has the `quant_method` {method[:40]}"
        hint = f"{WAY_OUT}; if the key is stale, set `{KEY}=null`"
        raise Error(f"the config's `{KEY}` {what}, and lanec reads {', '.join(methods)}", hint)
    entries = dict(_entries({key: x for key, x in settings.items() if key != "quant_method"}, method, KEY))
    layouts = {str(settings[key]).lower() for key in ("format", "checkpoint_format") if settings.get(key)}
    if method == "gptq" and len(layouts) > 1:
        raise Error(f"the config's `{KEY}` gives two values for `format` and `checkpoint_format`", "set both alike")
    rows, columns = {128} if method == "modelopt" else set(), {128} if method == "modelopt" else set()
    for path, value in entries.items():
        if path.endswith((".weight_block_size", ".block_structure")):
            sizes = _sizes(path, value.split("x") if isinstance(value, str) else value, 2)
            rows.add(sizes[0])
            columns.add(sizes[1])
        elif path.endswith("group_size") and value != -1:
            columns.update(_sizes(path, [value], 1))
    integers = [
        path.removesuffix("type") for path, value in entries.items() if path.endswith(".type") and value == "int"
    ]
    needs_zeros = bool(integers) and all(entries.get(f"{path}symmetric") is False for path in integers)
    less_one = method == "gptq" and "gptq_v2" not in layouts
    return Quantisation(
        method, less_one, needs_zeros or bool(settings.get("zero_point")), frozenset(rows), frozenset(columns)
    )


def _entries(settings: Any, kind: str, path: str) -> Iterator[tuple[str, Any]]:
    """The values that say something, by their dotted keys."""
    if not isinstance(settings, Mapping):
        raise _refusal(path, settings)
    data = bundled("quantisation.json")
    own = (data["methods"] | data["parts"])[kind]
    rules = [own, *(data["parts"][name] for name in own.get("use", ()))]
    for key, value in settings.items():
        name = f"{path}.{key}"
        allowed = next((rule["one_of"][key] for rule in rules if key in rule.get("one_of", ())), None)
        if key == "symmetric" and kind == "weights":
            yield name, value
        elif not value:
            continue
        elif key in own.get("parts", ()):
            yield from _entries(value, own["parts"][key], name)
        elif key in own.get("each", ()) and isinstance(value, Mapping):
            for label, part in value.items():
                yield from _entries(part or {}, own["each"][key], f"{name}.{label}")
        elif allowed is not None and (value.lower() if isinstance(value, str) else value) not in allowed:
            raise _refusal(name, value, f"; it reads {', '.join(map(str, allowed))}")
        elif allowed is None and not any(key in rule.get("any", ()) for rule in rules):
            raise _refusal(name, value)
        else:
            yield name, value


def _sizes(path: str, value: Any, count: int) -> list[int]:
    with suppress(TypeError, ValueError, OverflowError):
        if len(sizes := [int(size) for size in value]) == count and min(sizes) > 0:
            return sizes
    raise _refusal(path, value)


def _refusal(path: str, value: Any, more: str = "") -> Error:
    shown = json.dumps(value, default=str)
    return Error(
        f"the config's `{path}` is {shown[:60]}{'…' * (len(shown) > 60)}, which lanec cannot follow{more}", WAY_OUT
    )
