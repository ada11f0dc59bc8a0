"""`lanec.jit`: a function that is traced for each signature of its arguments, and again when what it reads changes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, NamedTuple, overload

import numpy as np

from lanec.base.errors import Error, Notice
from lanec.lang.trace.casts import traced
from lanec.lang.trace.recording import Recording, current
from lanec.lang.trace.traced import Traced

from .compiled import keep
from .handle import Handle, is_array, is_float, readable, settings, traced_input, type_of
from .literals import Literals
from .structure import A_FLOAT, Rebuild, flatten, frozen, is_same
from .survey import Transparent
from .watch import Watch

SLOW_STREAK = 3  # calls in a row that had to trace again
WATCHED_BYTES = 1 << 20  # of arrays, beyond twice those that the trace used. Tracing costs less than comparing more.
UNTRACED = frozenset({int, bool, str, type(None)})


class Call(NamedTuple):
    """A call's arguments, apart from its arrays and floats."""

    key: object
    with_leaves: Rebuild
    objects: list[Any]  # what the key does not show whole


class Version(NamedTuple):
    """One trace, and what it was made from."""

    handle: Handle
    rebuild: Rebuild | None  # none if the function returns one array
    watch: Watch
    call: Call
    literals: Literals


@dataclass
class Entry:
    """The latest trace for a signature."""

    version: Version
    streak: int = 0  # of the calls up to now that had to trace again


class Jitted(Transparent):
    """Arrays and floats are traced. Any other argument is part of the signature."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        if not callable(function):
            raise Error(f"`jit` takes a function, not {type(function).__name__}", "pass options by name")
        update_wrapper(self, function, updated=() if isinstance(function, Jitted) else ("__dict__",))
        self._function, self._where = function, settings(**options)
        self._entries: dict[object, Entry] = {}
        # For calls without containers, by a key that is quick to make: the entry, and where the traced arguments are.
        self._plain: dict[object, tuple[Entry, list[int] | None]] = {}
        self._literals: dict[object, Literals] = {}  # the last of each structure, under any signature
        self.handle: Handle | None = None  # of the last call

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if current.slot:
            return self._function(*args, **keywords)
        values = (*args, *keywords.values()) if keywords else args
        key = (*[(x.shape, x.dtype) if type(x) is np.ndarray else _kind(x) for x in values], *keywords)
        if plain := self._plain.get(key):
            entry, places = plain
            arrays: Sequence[Any] = values if places is None else [values[place] for place in places]
            version = self._current(entry, entry.version.call, arrays)
            self.handle = version.handle
            results = version.handle.execute_alike(arrays)
        else:
            arrays, entry, version = self._find(args, keywords)
            if all(map(_is_plain, values)):
                places = [place for place, x in enumerate(values) if is_array(x)]
                keep(self._plain, key, (entry, None if len(places) == len(values) else places))
            self.handle = version.handle
            results = version.handle.execute(arrays)
        return version.rebuild(results) if version.rebuild else results[0]

    def compile(self, /, *args: Any, **keywords: Any) -> Handle:
        """The handle for such arguments, without running it."""
        return self._find(args, keywords)[2].handle

    def _find(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Sequence[Any], Entry, Version]:
        (arrays, with_leaves), objects = flatten((args, keywords), is_array), list[Any]()
        key = frozen(with_leaves([A_FLOAT if is_float(x) else type_of(readable(x)) for x in arrays]), objects)
        call = Call(key, with_leaves, objects)
        if entry := self._entries.get(key):
            return arrays, entry, self._current(entry, call, arrays)
        entry = keep(self._entries, key, Entry(self._trace(call, arrays, self._watch(call, 0), None)))
        self._offer(entry, entry.version)
        return arrays, entry, entry.version

    def _current(self, entry: Entry, call: Call, arrays: Sequence[Any]) -> Version:
        last = entry.version
        if all(map(is_same, call.objects, last.call.objects)) and last.watch.holds():
            entry.streak = 0
            return last
        entry.streak += 1
        if entry.streak == SLOW_STREAK:
            name, reason = getattr(self, "__name__", "a function"), last.watch.reason() or "an argument is a new object"
            hint = "pass what changes as an array or a float"
            warnings.warn(f"`{name}` is traced on each call, which is slow: {reason}; {hint}", Notice, stacklevel=1)
        # Finding out what to watch takes time too, so a long streak tries only now and then.
        tries = entry.streak <= SLOW_STREAK or entry.streak % 16 == 0
        watch = self._watch(call, last.literals.size) if tries else Watch.broken("what it reads keeps changing")
        entry.version = version = self._trace(call, arrays, watch, last.literals)
        self._offer(entry, version)
        return version

    def _watch(self, call: Call, used_bytes: int) -> Watch:
        return Watch([self._function, *call.objects], WATCHED_BYTES + 2 * used_bytes)

    def _offer(self, entry: Entry, version: Version) -> None:
        """Makes a handle that the caller keeps see later changes, as the function does."""
        handle, holds, call = version.handle, version.watch.holds, version.call
        handle.renewed = lambda arrays: handle if holds() else self._current(entry, call, arrays).handle

    def _trace(self, call: Call, arrays: Sequence[Any], watch: Watch, earlier: Literals | None) -> Version:
        recording = Recording()
        try:
            inputs = [traced_input(recording, x, self._where[0]) for x in arrays]
            args, keywords = call.with_leaves(inputs)
            returned = self._function(*args, **keywords)
            leaves, rebuild = flatten(returned, lambda x: isinstance(x, np.ndarray | Traced))
            outputs = recording.record("", lambda: [traced(x) for x in leaves])  # an array becomes a constant
            literals = Literals(recording, outputs)
            literals.feed_changed(recording, earlier, self._literals.get(literals.structure))
            keep(self._literals, literals.structure, literals)
            handle = Handle(recording, inputs, outputs, self._where)
        finally:
            recording.close()
        if reason := watch.reason():  # if the function changes what it reads, each call must do that
            watch = Watch.broken(reason)
        watch.warn_if_slow()
        return Version(handle, None if is_array(returned) and leaves else rebuild, watch, call, literals)

    def __get__(self, instance: object, _: type) -> Any:
        return self if instance is None else MethodType(self, instance)


def _is_plain(x: object) -> bool:
    """Whether `_kind` identifies an argument fully. An entry keeps its objects alive, so their ids stay their own."""
    if type(x) is np.ndarray:
        return x.dtype.isnative
    return type(x) is float or type(x) in UNTRACED or (type(x).__eq__ is object.__eq__ and not is_array(x))


def _kind(x: object) -> object:
    return (type(x), x) if type(x) in UNTRACED else float if type(x) is float else id(x)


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
    device: int | None = None,
) -> Any:
    """Compiles a function over arrays. `docs/jit.md` describes it."""
    make = partial(Jitted, target=target, threads=threads, stream=stream, device_results=device_results, device=device)
    return make if function is None else make(function)
