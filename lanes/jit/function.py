"""`lanec.jit`: a function that is traced once for each signature of its arguments."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np

from lanec.ir.errors import Error
from lanec.lang.recording import Recording, current
from lanec.lang.traced import Traced, apply, numpy_type

from .handle import Handle, is_array, readable, settings, traced_input, type_of
from .structure import Rebuild, flatten, frozen

MOST_SIGNATURES = 256  # for each function; the oldest is then forgotten
UNTRACED = frozenset({int, bool, str, type(None)})
ndarray = np.ndarray  # saves a look-up for each argument of each call
T = TypeVar("T")


class Entry(NamedTuple):
    handle: Handle
    rebuild: Rebuild | None  # none if the function returns one array


class Jitted:
    """Arrays and floats are traced. Any other argument is part of the signature."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        if not callable(function):
            raise Error(f"`jit` takes a function, not {type(function).__name__}", "pass options by name")
        update_wrapper(self, function)
        self._function, self._where = function, settings(**options)
        self._entries: dict[object, Entry] = {}
        # For calls with only arrays and scalars, by a key that is quick to make: the entry, and whether all are arrays.
        self._plain: dict[object, tuple[Entry, bool]] = {}
        self.handle: Handle | None = None  # of the last call

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if current.slot:
            return self._function(*args, **keywords)
        values = (*args, *keywords.values()) if keywords else args
        key = (*[(x.shape, x.dtype) if type(x) is ndarray else _kind(x) for x in values], *keywords)
        if plain := self._plain.get(key):
            (handle, rebuild), only_arrays = plain
            self.handle = handle
            results = handle.execute_alike(values if only_arrays else _arrays_among(values))
        else:
            arrays, entry = self._entry(args, keywords)
            if all(map(_is_plain, values)):
                _keep(self._plain, key, (entry, all(type(x) is ndarray for x in values)))
            self.handle, rebuild = entry
            results = entry.handle.execute(arrays)
        return rebuild(results) if rebuild else results[0]

    def compile(self, /, *args: Any, **keywords: Any) -> Handle:
        """The handle for such arguments, without running it."""
        return self._entry(args, keywords)[1].handle

    def _entry(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[list[Any], Entry]:
        arrays, rebuild = flatten((args, keywords), is_array)
        key = frozen(rebuild([float if isinstance(x, float) else type_of(readable(x)) for x in arrays]))
        return arrays, self._entries.get(key) or _keep(self._entries, key, self._trace(arrays, rebuild))

    def _trace(self, arrays: list[Any], with_leaves: Rebuild) -> Entry:
        recording = Recording()
        try:
            inputs = [traced_input(recording, x) for x in arrays]
            args, keywords = with_leaves(inputs)
            returned = self._function(*args, **keywords)
            leaves, rebuild = flatten(returned, lambda x: isinstance(x, ndarray | Traced))
            outputs = [apply("", lambda _, value: value, x) for x in leaves]  # an array becomes a constant
            handle = Handle(recording, inputs, outputs, self._where)
            return Entry(handle, None if is_array(returned) and leaves else rebuild)
        finally:
            recording.close()

    def __get__(self, instance: object, _: type) -> Any:
        return self if instance is None else MethodType(self, instance)


def _is_plain(x: object) -> bool:
    return x.dtype == numpy_type(type_of(x).name) if type(x) is ndarray else type(x) is float or type(x) in UNTRACED


def _kind(x: object) -> object:
    return (type(x), x) if type(x) in UNTRACED else type(x)


def _arrays_among(values: tuple[Any, ...]) -> list[np.ndarray]:
    return [x if type(x) is ndarray else np.array(x, np.float32) for x in values if type(x) not in UNTRACED]


def _keep(entries: dict[object, T], key: object, entry: T) -> T:
    entries[key] = entry
    for oldest in list(entries)[:-MOST_SIGNATURES]:
        entries.pop(oldest, None)
    return entry


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> Jitted: ...


@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...


def jit(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    target: str = "cpu",
    threads: int | None = None,
    stream: Any = None,
    device_results: bool = False,
) -> Any:
    """Compiles a function over arrays. `docs/jit.md` describes it."""
    make = partial(Jitted, target=target, threads=threads, stream=stream, device_results=device_results)
    return make if function is None else make(function)
