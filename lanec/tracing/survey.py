"""Finds every value that a function could read, without running it. Where that cannot be known, it says so.

Paths from globals and cells are followed exactly. An object at the end of one, or one that is passed in, has escaped:
any code may get hold of it. So each path that starts from an unknown value is tried on each object that has escaped.
"""

from __future__ import annotations

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cached_property, partial
from operator import contains, getitem
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from lanec.lang.trace.traced import Traced

from .bytecode import FORMATTING, Item, Path, from_first_attribute, reads_of
from .probes import MISSING, Probe, cell_contents, has_elements, has_items, items_of, slot_value
from .purity import CONTAINERS, is_constant, is_plain_class, is_written_in_python

MOST_PROBES, MOST_STEPS = 10_000, 200_000
REFLECTIVE = frozenset({"__getattribute__", "__globals__", "__closure__", "__subclasses__"})
LABELS = frozenset({"__name__", "__qualname__", "__module__", "__doc__"})
# These look at a class only to compare it.
COMPARISONS = frozenset({"__eq__", "__lt__", "__le__", "__gt__", "__ge__"})
# Any other special method may be called by an operator. Constructors count only once their class has escaped.
CONSTRUCTORS = ("__new__", "__init__")
UNCALLED = frozenset(
    f"__{name}__"
    for name in (
        *("new", "init", "post_init", "init_subclass", "class_getitem", "set_name", "del", "setattr", "delattr", "dir"),
        *("annotate", "annotate_func"),
        *("getstate", "setstate", "reduce", "reduce_ex", "copy", "deepcopy", "replace", "repr", "str", "format"),
    )
)
# What some of Python's own functions read of the objects that they are given.
IMPLIED: dict[object, tuple[Path, ...]] = {
    type: (("__class__",),),
    dict: (("keys",),),
    **dict.fromkeys((str, repr, format), FORMATTING),
}


class Unwatchable(Exception):
    """A function may read something that no probe can check. The message says what."""


class Transparent:
    """A callable of ours that, inside a trace, only calls the function that it wraps."""

    __wrapped__: Callable[..., Any]


class Survey:
    def __init__(self, roots: Sequence[Any], most_bytes: float) -> None:
        self.probes: dict[object, Probe] = {}
        self.bytes, self._most_bytes = 0, most_bytes
        self._pending: deque[tuple[Any, Path, str]] = deque()
        self._seen: dict[tuple[int, Path], Any] = {}  # it keeps them alive, so their ids stay their own
        self._escaped: list[tuple[Any, str]] = []
        self._loose: dict[Path, None] = {}
        self._absent: list[tuple[Any, str, str]] = []  # attributes that are missing matter only if an error is caught
        self._catches = False
        for root in roots:
            self._add(root, (), getattr(root, "__name__", "") if type(root) is FunctionType else type(root).__name__)
        while self._pending:
            value, path, name = self._pending.popleft()
            self._follow(value, path, name) if path else self._escape(value, name)
        for namespace, key, name in self._absent if self._catches else ():
            self._probe(contains, namespace, key, name)

    def _add(self, value: Any, path: Path, name: str) -> None:
        if (id(value), path) not in self._seen:
            self._seen[id(value), path] = value
            self._pending.append((value, path, name))
            if len(self._seen) > MOST_STEPS or len(self.probes) > MOST_PROBES:
                raise Unwatchable(f"`{name}` leads to too many values to watch")

    def _probe(self, getter: Callable[[Any, Any], Any], owner: Any, key: Any, name: str) -> Any:
        value = getter(owner, key)
        self.probes.setdefault((getter, id(owner), key), Probe(getter, owner, key, value, name))
        return value

    def _look_up(self, namespace: Any, key: str, name: str) -> Any:
        """A name's value, or `MISSING`. Either answer is watched."""
        if key in namespace:
            return self._probe(getitem, namespace, key, name)
        self._probe(contains, namespace, key, name)
        return MISSING

    def _loosen(self, path: Path) -> None:
        if (path := from_first_attribute(path)) and path not in self._loose:
            self._loose[path] = None
            for value, name in self._escaped:
                self._add(value, path, name)
            for implied in (path[1:], *(FORMATTING if path[0] == "format" else ())):
                self._loosen(implied)

    def _give_up_path(self, value: Any, rest: Path, name: str) -> None:
        """Code that is given `value` makes what the rest of the path starts from."""
        self._add(value, (), name)
        self._loosen(rest)

    def _follow(self, value: Any, path: Path, name: str) -> None:
        step, rest = path[0], path[1:]
        if step in REFLECTIVE:
            raise Unwatchable(f"`{step}` can read anything")
        if isinstance(step, Item):
            if _has_item(value, step.key):
                item = f"{name}[{step.key!r}]"
                return self._add(self._probe(getitem, value, step.key, item), rest, item)
        elif step in LABELS or (type(value) is list and path == ("append",)):
            return None
        elif isinstance(value, ModuleType):
            return self._module_attribute(value, step, rest, f"{name}.{step}")
        elif not (type(value) in CONTAINERS or isinstance(value, np.ndarray | Traced) or is_constant(value)):
            return self._attribute(value, step, rest, name)
        return self._give_up_path(value, path, name)

    def _module_attribute(self, module: ModuleType, key: str, rest: Path, name: str) -> None:
        namespace = vars(module)
        if key in namespace:
            self._add(self._probe(getitem, namespace, key, name), rest, name)
        elif key == "__dict__":
            self._add(namespace, rest, name)
        elif "__getattr__" in namespace and (module is not np or key in dir(np)):
            raise Unwatchable(f"`{name}` is made by its module")
        else:
            self._absent.append((namespace, key, name))

    def _attribute(self, value: Any, key: str, rest: Path, owner: str) -> None:
        """Every class's definition counts, since `super` may reach it."""
        name, is_class = f"{owner}.{key}", isinstance(value, type)
        if key == "__class__":
            return self._add(self._probe(getattr, value, key, name), rest, name)
        classes = [*(value.__mro__ if is_class else ()), *type(value).__mro__]
        if any("__getattribute__" in vars(cls) and is_written_in_python(cls) for cls in classes):
            raise Unwatchable(f"`{owner}` has its own `__getattribute__`")
        own = None if is_class or not type(value).__dictoffset__ else vars(value)
        if key == "__dict__" and own is not None:
            return self._add(self._probe(getattr, value, key, name), rest, name)
        namespaces = [self._class_namespace(cls) for cls in classes if is_written_in_python(cls)]
        definitions = [(cls, vars(cls)[key]) for cls in classes if key in vars(cls)]
        if not definitions and key not in (own or ()) and not any("__getattr__" in vars(cls) for cls in classes):
            self._absent += [(namespace, key, name) for namespace in (own, *namespaces) if namespace is not None]
            self._loosen(rest)
            return None if _is_understood(value) else self._add(value, (), owner)
        for holder in ("__class__", "__dict__")[: 1 if own is None else 2]:
            self._probe(getattr, value, holder, owner)
        for namespace in namespaces:
            self._look_up(namespace, key, name)
        if own is not None and (found := self._look_up(own, key, name)) is not MISSING:
            self._add(found, rest, name)
        elif not definitions:
            self._give_up_path(value, rest, owner)
        for cls, found in definitions:
            self._definition(value, cls, found, rest, owner, name)
        return None

    def _class_namespace(self, cls: type) -> Any:
        """One view for each class, so that equal probes are seen to be equal."""
        return self._seen.setdefault((id(cls), ("",)), vars(cls))

    def _definition(self, value: Any, cls: type, found: Any, rest: Path, owner: str, name: str) -> None:
        if isinstance(found, MemberDescriptorType) and not isinstance(value, type):
            self._add(self._probe(slot_value, value, found, name), rest, name)
        elif not is_written_in_python(cls) or is_plain_class(cls):
            self._give_up_path(value, rest, owner)
        elif isinstance(found, staticmethod):
            self._add(found.__func__, rest, name)
        elif hasattr(type(found), "__get__"):
            self._give_up_path(found, rest, name)
            self._add(
                type(value) if isinstance(found, classmethod) and not isinstance(value, type) else value, (), owner
            )
        else:
            self._add(found, rest, name)

    def _escape(self, value: Any, name: str) -> None:
        if value is MISSING or is_constant(value):
            for path in IMPLIED.get(value, ()) if callable(value) else ():
                self._loosen(path)
        elif (parts := _parts(value)) is not None:
            for part in parts:
                self._add(part, (), name)
        elif isinstance(value, np.ndarray):
            self._array(value, name)
        elif type(value) in CONTAINERS:
            self._items(value, name)
        else:
            self._object(value, name)

    def _object(self, value: Any, name: str) -> None:
        if not _is_understood(value):
            raise Unwatchable(f"`{name}` may give another value each time")
        if isinstance(value, FunctionType):
            self._function(value, name)
        elif isinstance(value, CONTAINERS):
            self._items(value, name)
        elif isinstance(value, type) and issubclass(value, Enum):
            for member in value.__members__.values():
                self._add(member, (), name)
        for key in ("_value_",) * isinstance(value, Enum) + ("default_factory",) * isinstance(value, defaultdict):
            self._add(value, (key,), name)
        self._escaped.append((value, name))
        for path in self._loose:
            self._add(value, path, name)
        self._special_methods(value, name)

    def _special_methods(self, value: Any, name: str) -> None:
        is_class = isinstance(value, type)
        for cls in (*(value.__mro__ if is_class else ()), *type(value).__mro__):
            for key, found in vars(cls).items() if is_written_in_python(cls) and not is_plain_class(cls) else ():
                special = key.startswith("__") and key.endswith("__") and key not in UNCALLED
                if (special and (callable(found) or isinstance(found, property))) or (is_class and key in CONSTRUCTORS):
                    self._add(value, (key,), name)

    def _function(self, function: FunctionType, name: str) -> None:
        for key in ("__defaults__", "__kwdefaults__"):
            if getattr(function, key):
                self._add(self._probe(getattr, function, key, f"{name}.{key}"), (), f"a default of {name}")
        code = self._probe(getattr, function, "__code__", name)
        builtins = getattr(function, "__builtins__")  # noqa: B009  mypy's cache loses this attribute
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for root, key, path in reads_of(code):
            if root == "global":
                found = self._look_up(function.__globals__, key, key)
                self._add(builtins.get(key) if found is MISSING else found, path, key)
            elif root == "cell" and key != "__class__":
                self._add(self._probe(cell_contents, cells[key], "", key), path, key)
            elif root == "any" and not (path == ("__class__",) and code.co_name in COMPARISONS):
                self._loosen(path)
            elif root == "module" and key in sys.modules:
                for module in (key, key.partition(".")[0]):
                    self._add(self._probe(getitem, sys.modules, module, module), (), module)
            elif root in ("module", "opaque"):
                raise Unwatchable(f"`{name}` {key if root == 'opaque' else f'imports `{key}`'}")
            self._catches |= root == "catches"

    def _items(self, container: Any, name: str) -> None:
        base = next(base for base in CONTAINERS if isinstance(container, base))
        if len(container) > MOST_PROBES:
            raise Unwatchable(f"`{name}` has too many items to watch")
        items = list(items_of(container, base))
        if base not in (tuple, frozenset):
            self.probes[has_items, id(container)] = Probe(has_items, container, (base, items), True, name)
        for item in items:
            self._add(item, (), name)

    def _array(self, array: np.ndarray, name: str) -> None:
        if array.dtype.hasobject or type(array) not in (np.ndarray, np.memmap):
            raise Unwatchable(f"`{name}` holds more than its elements")
        memory: Any = array
        while isinstance(memory, np.ndarray):
            memory = memory.base
        self.bytes += 0 if (immutable := type(memory) is bytes) else array.nbytes
        if self.bytes > self._most_bytes:
            raise Unwatchable(f"`{name}` is much larger than what is used of it")
        copy = (array.shape, array.dtype, None if immutable else array.tobytes("A"))
        self.probes[has_elements, id(array)] = Probe(has_elements, array, copy, True, name)


def _parts(value: Any) -> Sequence[Any] | None:
    """What a wrapper that never changes is made of; none for anything else."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, BuiltinFunctionType | MethodWrapperType):
        return None if isinstance(value.__self__, ModuleType | None) else (value.__self__,)
    if isinstance(value, MethodDescriptorType | WrapperDescriptorType):
        return (value.__objclass__,)
    if isinstance(value, Transparent | classmethod | staticmethod):
        return (value.__wrapped__,)
    if type(value) is FunctionType and value.__name__ == "__repr__" and hasattr(value, "__wrapped__"):
        return (value.__wrapped__,)  # a dataclass's guard against recursion
    if isinstance(value, Traced):
        return (value.value,)
    if type(value) is partial:
        return value.func, value.args, value.keywords
    if type(value) is slice:
        return value.start, value.stop, value.step
    if type(value) in (property, cached_property):
        return (value.fget if type(value) is property else value.func,)
    return () if isinstance(value, MemberDescriptorType) or type(value).__name__ == "_tuplegetter" else None


def _is_understood(value: Any) -> bool:
    """Whether all of its state lies where Python code can see it."""
    if isinstance(value, type):
        return all(is_constant(cls) or is_plain_class(cls) or is_written_in_python(cls) for cls in value.__mro__)
    return type(value) is ModuleType or all(is_plain_class(x) or is_written_in_python(x) for x in type(value).__mro__)


def _has_item(container: Any, key: int | str) -> bool:
    if type(container) in (list, tuple):
        return isinstance(key, int) and -len(container) <= key < len(container)
    return type(container) is dict and key in container
