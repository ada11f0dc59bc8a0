"""Finds and builds the torch module that a user names, as in `model.py:Net` or `package.module:factory`."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

from lanec.base.errors import Error, suggest

FORMS = "write `model.py:Net`, or `package.module:factory`"


class Config(dict[str, Any]):
    """Reads as `config.key` and as `config["key"]`, since modules are written both ways."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"the config has no key `{key}`")
        return Config(self[key]) if isinstance(self[key], Mapping) else self[key]


@contextmanager
def users_code(doing: str, hint: str) -> Iterator[None]:
    """What it raises becomes an `Error`, with the last line outside the installed packages."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]  # after this function and its caller
        own = [x for x in frames if "-packages" not in x.filename and not x.filename.startswith(("<", sys.base_prefix))]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise Error(f"{doing} failed{place}: {type(error).__name__}: {error}", hint) from error


def find(reference: str) -> Any:
    """As for a script, imports look in a file's folder first, or else in the working one."""
    where, _, name = reference.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise Error(f"`{reference}` names no class or function", FORMS)
    path = Path(where).expanduser() if where.endswith(".py") else None
    if path and not path.is_file():
        raise Error(f"there is no file {where}", FORMS)
    sys.path.insert(0, str(path.resolve().parent if path else Path.cwd()))
    with users_code(f"importing `{where}`", "check that Python can import it from here"):
        if path:
            spec = importlib.util.spec_from_file_location(f"lanec_against_{path.stem}", path)
            assert spec and spec.loader
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # dataclasses look it up there
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(where)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise Error(f"`{where}` has no `{name}`", suggest(name, dir(module), FORMS)) from None


def build(factory: Callable[..., Any], name: str, config: Mapping[str, Any]) -> Any:
    """A parameter that is named as a key gets its value. One named `config`, or a lone required one, gets them all."""
    hint = "name a function that takes the config, or nothing, and returns the module"
    with users_code(f"building `{name}`", hint):
        listed = inspect.signature(factory).parameters.values()
    params = [x for x in listed if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
    given = {
        x.name: Config(config) if x.name == "config" else config[x.name]
        for x in params
        if x.name in {*config, "config"}
    }
    missing = [x.name for x in params if x.name not in given and x.default is x.empty]
    if missing and (given or len(missing) > 1):
        raise Error(f"`{name}` takes `{missing[0]}`, which is no key of the config", f"set that key, or {hint}")
    with users_code(f"building `{name}`", hint):
        return factory(**given, **dict.fromkeys(missing, Config(config)))
