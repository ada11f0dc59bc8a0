"""The packages that only some users install."""

from __future__ import annotations

import importlib
from typing import Any

from .errors import Error


def install_hint(extra: str) -> str:
    return f"install the extra: `pip install 'lanec[{extra}]'`, or in a checkout `uv sync --inexact --extra {extra}`"


def imported(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as fault:  # the second, for a shared library that it lacks
        raise Error(f"{purpose} needs {module}: {fault}", install_hint(extra)) from None
