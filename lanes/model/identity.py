"""Tells whether saved state belongs to a lane. Paths, file times, the target and lanec's code play no part."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from lanec.base.errors import Error
from lanec.lang.sources import BUNDLED, PRELUDE, Files, ProgramSource, Source, source_of
from lanec.weights.digests import checkpoint_digests, tensor_digests, widened_digests

from .accounting import config_entry
from .model import Model

# Strings, comments, and the rest without its spaces. The first misses what follows a `#` between single quotes.
WORDS = re.compile(r"\"[^\"\n]*\"|#[^\n]*|\w+|\S")
STATEMENTS = re.compile(rf"'[^'\n]*'|{WORDS.pattern}")
SAME = "restore it with the program, weights and config that saved it"
Notes = dict[tuple[str, ...], Any]  # by the keys that lead to an entry


class Identity:
    """The program and the weights are identified at once, since their files may change while the lane runs."""

    def __init__(self, model: Model, files: Mapping[str, str | None]) -> None:
        self._model = model
        self._files = {path: digest for path, digest in files.items() if digest}
        self._program = _program_record(model.program, [*map(Path, self._files)])
        stored = checkpoint_digests(model.checkpoint)
        self._stored = {name: digest for name, digest in stored.items() if not model.is_draft_weight(name)}

    def record(self) -> dict[str, Any]:
        return {
            "program": self._program,
            "weights": {"quant": self._model.options.quant, "tensors": self._weights},
            **self._config,
        }

    def has_program(self, saved: Mapping[str, Any]) -> bool:
        theirs = saved["program"]
        return all(theirs[key] == self._program[key] for key in ("digest", "statements") if key in theirs)

    def may_have_program(self, saved: Mapping[str, Any]) -> bool:
        """In a file without `statements`, the digest may also cover the bundled files of some install of lanec."""
        theirs = saved["program"]
        return "statements" not in theirs and theirs["name"] == self._program["name"]

    def other_program(self, saved: Mapping[str, Any], path: Path) -> Error:
        theirs, name = saved["program"]["name"], self._program["name"]
        which = f"a version of `{name}` with other statements" if theirs == name else f"`{theirs}`, not `{name}`"
        hint = f"{SAME}; if this program keeps the same state, pass `same_program=True`"
        return Error(f"{path} was saved from another program: {which}", hint)

    def check_weights_and_config(self, saved: Mapping[str, Any], path: Path) -> None:
        model = self._model
        theirs = saved["weights"]["tensors"]
        digits = max(map(len, theirs.values()), default=0)
        ours = {name: digest[:digits] for name, digest in self._weights.items()}
        if not set(theirs.values()).issuperset(ours.values()):
            widened = widened_digests(model.checkpoint.tensors)
            ours |= {name: digest for name, digest in widened.items() if digest in theirs.values()}
        # A later lanec may present a file's tensors under other names.
        if sorted(theirs.values()) != sorted(ours.values()) or any(ours.get(n, d) != d for n, d in theirs.items()):
            name = next(name for name in (*ours, *theirs) if ours.get(name) != theirs.get(name))
            raise Error(f"{path} was saved with other weights than {model.checkpoint.label}: `{name}` differs", SAME)
        if (quant := saved["weights"]["quant"]) != model.options.quant:
            raise Error(f"{path} was saved with other weights: `quant` was {quant}, and is {model.options.quant}", SAME)
        for keys, value, now in self._changes(saved):
            if not self._is_read_anew(saved, keys):
                name = ".".join(map(str, keys))
                raise Error(f"{path} was saved with another config: `{name}` was {value}, and is {now}", SAME)
        for keys, was_absent in saved.get("absent", ()):
            part = config_entry(model.config, keys[:-1])
            if keys and isinstance(part, Mapping) and (keys[-1] not in part) != was_absent:
                change = "was left out, and is null" if was_absent else "was null, and is left out"
                raise Error(f"{path} was saved with another config: `{'.'.join(keys)}` {change}", SAME)

    def outdates(self, saved: Mapping[str, Any]) -> bool:
        """Whether a file without `statements` may come from another reading of the checkpoint than this one."""
        if "statements" in saved["program"]:
            return False
        model, theirs = self._model, {tuple(keys): value for keys, value in saved["config"]}
        defaulted = (tuple(keys) for keys, absent in self._config.get("absent", ()) if absent)
        numbers = (tuple(keys) for keys, value in self._config["config"] if isinstance(value, float))
        return (
            any(self._changes(saved))
            or any(keys in theirs for keys in defaulted)
            or any(keys not in theirs for keys in numbers)
            or bool(model.options.lora_rank and model.checkpoint.regroupings)
        )

    def _changes(self, saved: Mapping[str, Any]) -> Iterator[tuple[list[str], Any, Any]]:
        for keys, value in saved["config"]:
            entry = config_entry(self._model.config, keys)
            now = {} if value == {} and isinstance(entry, Mapping) else _plain(entry)
            if now != value and repr(now) != repr(value):  # NaN is not equal to itself
                yield keys, value, now

    def _is_read_anew(self, saved: Mapping[str, Any], keys: list[str]) -> bool:
        """A GGUF's config is lanec's reading of its keys, and a file without `statements` has an earlier reading."""
        checkpoint = self._model.checkpoint
        as_stored = config_entry(checkpoint.config, keys) == config_entry(self._model.config, keys)
        return "statements" not in saved["program"] and checkpoint.metadata is not None and as_stored

    @cached_property
    def _weights(self) -> dict[str, str]:
        """Random weights are made again from their names."""
        return self._stored or tensor_digests({source.key: source for source in self._model.main_sources})

    @cached_property
    def _config(self) -> dict[str, list[list[Any]]]:
        """The entries that the program reads, absent ones too; all of them, if its files have changed since.

        `absent` says which of those that have a default were left out, since a null one does not take it.
        """
        from lanec.lang.lifter import lift

        model, read, absent = self._model, Notes(), Notes()
        with suppress(Error):
            lifted = lift(model.program, _Watched(model.config, (), read, absent), model.options.context)
            if self._files.items() <= lifted.sources.items():
                noted = {"config": read, "absent": absent}
                return {part: [[list(keys), value] for keys, value in noted[part].items()] for part in noted}
        return {"config": [[[key], _plain(value)] for key, value in model.config.items()]}


def _program_record(program: ProgramSource, files: list[Path]) -> dict[str, str]:
    """A bundled program is known by its name, since its text may improve; any other by its words."""
    if (main := source_of(program).path).parent == BUNDLED:
        return {"name": program.name, **dict.fromkeys(("digest", "statements"), f"bundled {main.name}")}
    reader = Files()
    reader.hold(program)
    own = (path for path in files if path.parent != BUNDLED and path != PRELUDE)
    real = (path for path in own if not path.is_absolute() or (path.is_file() and source_of(path).path == path))
    texts = [reader.read(Source(path, str(path))) for path in real]  # a link is listed beside the file that it leads to

    def digest(pattern: re.Pattern[str]) -> str:
        words = [[word for word in pattern.findall(text) if word[0] != "#"] for text in texts]
        return hashlib.sha256(json.dumps(words).encode()).hexdigest()

    return {"name": program.name, "digest": digest(WORDS), "statements": digest(STATEMENTS)}


class _Watched(dict[str, Any]):
    """Notes what is read. A part that has keys is noted as `{}`."""

    def __init__(self, entries: Mapping[str, Any], keys: tuple[str, ...], read: Notes, absent: Notes) -> None:
        super().__init__(entries)
        self._keys, self._read, self._absent = keys, read, absent

    def __contains__(self, key: Any) -> bool:
        present = super().__contains__(key)
        self._absent[*self._keys, key] = not present
        return present

    def get(self, key: str, default: Any = None) -> Any:
        value, keys = super().get(key, default), (*self._keys, key)
        self._read[keys] = {} if isinstance(value, Mapping) else _plain(value)
        return _Watched(value, keys, self._read, self._absent) if isinstance(value, Mapping) else value


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else repr(x)))
