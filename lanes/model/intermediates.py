"""The intermediates that `capture` and `edit` name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING

from lanec.base.errors import Error, suggest
from lanec.ir.graph import StepGraph

if TYPE_CHECKING:
    from lanec.lang.lifter import Lifted, NewRunner


def matching(graphs: Mapping[str, StepGraph], patterns: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """For each step, the names of the intermediates that fit a pattern."""
    known = {step: [name for name, x in g.bindings.items() if x.role == "activation"] for step, g in graphs.items()}
    everything = [name for some in known.values() for name in some]
    for pattern in patterns:
        if pattern != "*" and not any(fnmatchcase(name, pattern) for name in everything):
            hint = suggest(pattern, everything, "a name is the layers' path, then a variable; `*` matches anything")
            raise Error(f"no intermediate is named `{pattern}`", hint)
    return {step: tuple(n for n in some if any(fnmatchcase(n, p) for p in patterns)) for step, some in known.items()}


def editable(
    graphs: Mapping[str, StepGraph],
    patterns: tuple[str, ...],
    positions: int,
    lift_again: Callable[[NewRunner], Lifted],
) -> dict[str, StepGraph]:
    """The steps with an edit at each value that fits a pattern and can take one, and the step that loads edits."""
    from lanec.ir.passes.edits import with_edits
    from lanec.lang.separating import Separating, is_separate

    found = matching(graphs, patterns)
    names = {name for some in found.values() for name in some}
    apart = lift_again(partial(Separating, frozenset(names))).graphs
    names -= {name for graph in apart.values() for name, x in graph.bindings.items() if not is_separate(x)}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise Error(f"`{pattern}` cannot be edited", "name `f32` values whose shape does not follow from `pos`")
    return with_edits(apart, names, positions)
