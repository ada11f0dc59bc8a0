"""The declared tensors: one for each path, over all of a program's steps."""

from __future__ import annotations

from lanec.base.errors import Error, Origin
from lanec.ir.constants import ingredients
from lanec.ir.graph import Tensor, reachable

from .limits import MAX_SOURCES
from .values import Value, describe


class Storage:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.seen: dict[Tensor, Origin] = {}  # declared at the top level or in the running step, and where
        # Which tensors are state is known only after a lift, so a program that writes in an instance is lifted again.
        self.written_in_instances: set[str] = set()  # by their paths without the instances' names
        self.separate: frozenset[str] = frozenset()  # the same, from the lift before: each instance has its own
        self._places: dict[str, Origin] = {}  # as `seen`, by the whole path of the declaration
        self._top_level_places: dict[str, Origin] | None = None
        self._versions: dict[Tensor, Tensor] = {}
        self._repeats: dict[Tensor, tuple[Origin, Origin]] = {}  # two declarations that one step sees
        self._alike: set[tuple[Tensor, Tensor]] = set()  # values that were compared before

    def declare(self, tensor: Tensor, path: str, origin: Origin) -> Tensor:
        """The one tensor that has this name. A second declaration must say the same as the first."""
        known = self.tensors.setdefault(tensor.name, tensor)
        if known is not tensor and (difference := _difference(known, tensor, self._alike)):
            raise Error(
                f"`{tensor.name}` is declared again with {difference}",
                "one path is one tensor; rename it, or call its layer with another name",
                origin,
                f"first declared at {known.origin}",
            )
        if path in self._places:
            self._repeats.setdefault(known, (self._places[path], origin))
        self._places.setdefault(path, origin)
        self.seen.setdefault(known, origin)
        return known

    def start_step(self, top_level: dict[Tensor, Origin]) -> None:
        if self._top_level_places is None:
            self._top_level_places = self._places
        self.seen, self._places, self._versions = dict(top_level), dict(self._top_level_places), {}

    def mark(self) -> int:
        return len(self._places)

    def set_aside(self, mark: int) -> dict[str, Origin]:
        """The declarations since `mark`. The next arm of a run-time `if` may make them again."""
        return dict(self._places.popitem() for _ in range(len(self._places) - mark))

    def restore(self, places: dict[str, Origin]) -> None:
        self._places.update(places)

    def latest(self, tensor: Tensor) -> Tensor:
        return self._versions.get(tensor, tensor)

    def written(self, version: Tensor) -> None:
        version.storage.role = "state"
        self._versions[version.storage] = version

    def refuse_shared_state(self) -> None:
        """Call once every step is lifted: only then is it known what is written."""
        for tensor, (first, second) in self._repeats.items():
            if tensor.role == "state":
                raise Error(
                    f"`{tensor.name}` is written, and is declared twice in one step",
                    'give each call its own name, or its own `instance "name" { … }` to share the weights; '
                    "to share state, declare it once, above the code that shares it",
                    second,
                    f"first declared at {first}",
                )


def source_names(source: Value, path: str, rank: int) -> tuple[str, ...]:
    """The whole checkpoint names that `from source` means inside the layers of `path`."""
    names = source if isinstance(source, tuple) else (source,)
    if len(names) > MAX_SOURCES:
        raise Error("this tensor has too many sources", f"the limit is {MAX_SOURCES}; `{{*}}` stacks numbered tensors")
    for name in names or (source,):
        if not isinstance(name, str) or not name.removeprefix("/"):
            hint = 'write `from "a.b"`, or `from ["a", "b"]` for the first one present'
            raise Error(f"a source must be a name, but is {describe(name)}", hint)
        if name.count("{*}") > min(rank, 1):
            hint = "one `{*}` stacks numbered tensors along the first axis"
            raise Error(f"cannot stack `{name}` into this tensor", hint)
    prefix = f"{path}." if path else ""
    return tuple(name[1:] if name.startswith("/") else prefix + name for name in names)


def _difference(known: Tensor, again: Tensor, alike: set[tuple[Tensor, Tensor]]) -> str:
    if known.type != again.type:
        return f"type {again.type}, not {known.type}"
    if (known.sources or (known.name,)) != (again.sources or (again.name,)):
        return "another source"
    if known.init is not again.init and not (known.init and again.init and _same_recipe(known.init, again.init, alike)):
        return "another `init`"
    if known.initial is None or again.initial is None:
        return "" if known.initial is again.initial else "another value"
    return "" if _same_recipe(known.initial, again.initial, alike) else "another value"


def _same_recipe(first: Tensor, second: Tensor, seen: set[tuple[Tensor, Tensor]]) -> bool:
    """Whether the same ops compute both from the same declared tensors. A "no" ends the lift, so `seen` can be kept."""
    pending = [(first, second)]
    while pending:
        x, y = pair = pending.pop()
        if x is y or pair in seen:
            continue
        seen.add(pair)
        if (
            not x.op
            or not y.op
            or (x.op.kind, x.op.attrs, len(x.op.inputs)) != (y.op.kind, y.op.attrs, len(y.op.inputs))
        ):
            return False
        pending += zip(x.op.inputs, y.op.inputs, strict=True)
    return True


def check_initial(tensor: Tensor) -> None:
    if tensor.initial and tensor.initial.role != "constant":
        message = f"the starting value of `{tensor.name}` depends on state or on a step's parameter"
        raise Error(message, "`= …` takes a constant; write anything else with `:=`", tensor.origin)
    if tensor.init:
        _check_init(tensor, tensor.init)


def _check_init(tensor: Tensor, init: Tensor) -> None:
    if tensor.role == "state" and not tensor.sources:
        hint = "write `= …` for a fixed start; to train the start, give it a name in the checkpoint with `from`"
        raise Error(f"`{tensor.name}` is state, and `init` is for weights", hint, tensor.origin)
    for x in reachable([init], ingredients):
        if x.role != "constant" or not (x.op or x.initial):
            hint = "compute it from numbers, the config, `normal` and `uniform`"
            raise Error(f"the `init` of `{tensor.name}` depends on a weight, state or a parameter", hint, tensor.origin)
