"""The built-in `defaults`, by which a model's file says what the keys that a config leaves out stand for."""

from __future__ import annotations

from lanec.base.errors import Error

from .emitter import Emitter
from .library import Builtin
from .values import RUN_TIME, Config, Value, describe


class _TakesAnyKeyword(Builtin):
    def match(self, positional: list[Value], keywords: dict[str, Value]) -> dict[str, Value]:
        return super().match(positional, {}) | {"values": keywords}

    @property
    def signature(self) -> str:
        return f"{self.name}({', '.join(self.params)}, key = value, …)"


def _defaults(b: Emitter, config: Value, values: dict[str, Value]) -> None:
    """A key's first default stands, so a file's own come before those of the files that it goes on to use."""
    if not isinstance(config, Config):
        raise Error(f"`defaults` takes `config` or a part of it, but got {describe(config)}", DEFAULTS.usage)
    for key, value in values.items():
        if isinstance(value, RUN_TIME):
            raise Error(f"the default of `{key}` is {describe(value)}", "a config holds only compile-time values")
        config.defaults.setdefault(key, value)


DEFAULTS: Builtin = _TakesAnyKeyword("defaults", ("config",), frozenset(), _defaults)
