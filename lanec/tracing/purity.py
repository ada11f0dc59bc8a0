"""What is known of the libraries' code, which is not read."""

from __future__ import annotations

import sys
from collections import OrderedDict, defaultdict, deque
from types import (
    EllipsisType,
    FunctionType,
    MethodDescriptorType,
    NoneType,
    NotImplementedType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

# Their functions and classes give results that depend on their arguments alone, but for those that are named.
PURE_MODULES = {
    "builtins": "__import__ delattr dir eval exec getattr globals hasattr input locals open setattr vars",
    "numpy": "datetime64 fromfile fromregex genfromtxt get_printoptions geterr load loadtxt memmap",
    "operator": "attrgetter methodcaller",
    "functools": "",
    **dict.fromkeys(("math", "cmath", "itertools", "collections", "collections.abc", "abc", "enum", "typing"), ""),
    **dict.fromkeys(
        ("_operator", "_functools", "_warnings", "numpy.linalg", "numpy.fft", "ml_dtypes", "lanec.ops"), ""
    ),
}
CONSTANTS = (bool, int, float, complex, str, bytes, range, NoneType, EllipsisType, NotImplementedType)
CONTAINERS = (OrderedDict, dict, list, tuple, set, frozenset, deque)  # a subclass before its base
PLAIN_CLASSES = frozenset({object, defaultdict, SimpleNamespace, FunctionType, *CONSTANTS, *CONTAINERS})
HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_constant(value: Any) -> bool:
    """Whether nothing about it can change."""
    if isinstance(value, np.ufunc):
        return "(vectorized)" not in value.__name__  # `np.frompyfunc` hides a function
    if type(value) in CONSTANTS or isinstance(value, np.number | np.bool_ | np.dtype):
        return True
    if isinstance(value, np.generic):
        return not isinstance(value, np.void)  # a record is a view
    if not callable(value) or (module := getattr(value, "__module__", "")) not in PURE_MODULES:
        return False
    name = getattr(value, "__name__", "")
    return vars(sys.modules[module]).get(name) is value and name not in PURE_MODULES[module].split()


def is_plain_class(cls: type) -> bool:
    """Whether its instances hold nothing but their attributes and items, and its methods read nothing else."""
    return cls in PLAIN_CLASSES or cls.__module__ in ("abc", "collections.abc", "enum", "typing")


def is_written_in_python(cls: type) -> bool:
    natives = (x for x in vars(cls).values() if isinstance(x, MethodDescriptorType | WrapperDescriptorType))
    return cls.__flags__ & (HEAP_TYPE | IMMUTABLE_TYPE) == HEAP_TYPE and all(x.__objclass__ is not cls for x in natives)
