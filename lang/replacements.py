"""`replace`: sends the calls of a function to another, wherever they are written."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from lanec.base.errors import Error, Origin, Span, suggest

from .scope import Frame, Function
from .values import Routine, Value, describe

SHOWN_PATHS = 3


@dataclass(eq=False)
class Replacement:
    original: Routine
    function: Function
    patterns: tuple[str, ...]  # of the layers in which it applies
    matched: set[str] = field(default_factory=set)  # the patterns that some call has matched

    @property
    def named(self) -> bool:
        """Whether a call's first argument is a layer's name."""
        return is_layer(self.original) or is_layer(self.function)

    def matches(self, *paths: str) -> list[str]:
        return [p for p in self.patterns if any(fnmatchcase(x, p) or fnmatchcase(x, f"{p}.*") for x in paths)]


@dataclass(eq=False)
class Diverted:
    """A call that a replacement is running in place of."""

    replacement: Replacement
    arguments: dict[str, Value]  # by the original's parameters
    caller: Frame

    @property
    def layer(self) -> str:
        """What the replacement adds to the path."""
        function = self.replacement.function
        return _as_name(self.arguments.get(function.params[0])) if is_layer(function) else ""

    def frame_for_original(self, frame: Frame) -> Frame:
        """The replaced call's path, with the instances that the replacement has entered since."""
        if not self.replacement.named:
            return frame
        instances = frame.path.removeprefix(self.caller.path_to(self.layer)).removeprefix(".")
        return replace(frame, path=self.caller.path_to(instances), weight_path=self.caller.weight_path)


class Replacements:
    def __init__(self) -> None:
        self._of: dict[Routine, list[Replacement]] = {}  # oldest first
        self._paths: dict[Routine, dict[str, Span]] = {}  # where each function has been called, by its caller's path
        self.running: list[Diverted] = []

    def __contains__(self, function: Routine) -> bool:
        return function in self._of

    def patterns_of(self, original: Routine) -> int:
        return sum(len(replacement.patterns) for replacement in self._of[original])

    def note_call(self, function: Routine, arguments: dict[str, Value], site: Span, frame: Frame) -> None:
        name = arguments.get(function.params[0]) if is_layer(function) else ""
        self._paths.setdefault(function, {}).setdefault(frame.path_to(_as_name(name)), site)

    def add(self, original: Value, function: Function, patterns: Value) -> None:
        if not isinstance(original, Routine) or (isinstance(original, Function) and original.node.kind == "step"):
            hint = "`replace` takes a function or a layer; a step is replaced by a later one of its name"
            what = "a step" if isinstance(original, Routine) else describe(original)
            raise Error(f"cannot replace `{function.name}`, which is {what}", hint)
        _check_params(original, function)
        patterns = patterns if isinstance(patterns, tuple) and patterns else (patterns,)
        for pattern in patterns:
            if not isinstance(pattern, str):
                hint = 'write `in "model.layers.3"`, or a list of such paths; `*` matches anything'
                raise Error(f"`in` takes the paths of layers, but got {describe(pattern)}", hint)
        replacement = Replacement(original, function, patterns)
        for path, site in self._paths.get(original, {}).items():
            if replacement.matches(path):
                hint = "`use` the file that defines it, then replace it, and then `use` the file that calls it"
                raise Error(f"`{function.name}` is replaced too late: it has been called at {site}", hint)
        self._of.setdefault(original, []).append(replacement)

    def choose(self, original: Routine, arguments: dict[str, Value], frame: Frame) -> Replacement | None:
        """The latest replacement that applies to a call. One that is running sees only those before it."""
        candidates = self._of[original]
        if running := self.innermost(original):
            candidates = candidates[: candidates.index(running.replacement)]
        chosen = None
        for replacement in candidates:
            name = _as_name(arguments.get(original.params[0])) if replacement.named else ""
            if matched := replacement.matches(frame.path_to(name), frame.weight_path_to(name)):
                replacement.matched.update(matched)
                chosen = replacement
        return chosen

    def innermost(self, original: Routine) -> Diverted | None:
        return next((call for call in reversed(self.running) if call.replacement.original is original), None)

    def resumed(self, original: Routine, given: dict[str, Value], frame: Frame) -> Diverted | None:
        """The replaced call that a call of the original stands for: it is in the same layer, and has the same name."""
        if (call := self.innermost(original)) is None:
            return None
        if not call.replacement.named:
            return call
        name = call.arguments.get(original.params[0])
        same_layer = frame.weight_path == call.caller.weight_path_to(call.layer)
        return call if same_layer and given.get(original.params[0], name) == name else None

    def refuse_idle(self) -> None:
        """Call once every step is lifted."""
        for replacement in (x for some in self._of.values() for x in some):
            if not (idle := [pattern for pattern in replacement.patterns if pattern not in replacement.matched]):
                continue
            name, origin = replacement.function.name, Origin(replacement.function.node.span)
            if not (
                paths := [f"`{path}`" if path else "no layer" for path in self._paths.get(replacement.original, {})]
            ):
                hint = "`lanec graph` shows the lines that do run"
                raise Error(f"`{name}` is replaced, but with this config nothing calls it", hint, origin)
            shown = paths if len(paths) <= SHOWN_PATHS else [*paths[: SHOWN_PATHS - 1], "…", paths[-1]]
            raise Error(f"no call of `{name}` lies in `{idle[0]}`", f"it is called in {', '.join(shown)}", origin)


def is_layer(function: Routine) -> bool:
    return isinstance(function, Function) and function.node.kind == "layer"


def _as_name(name: Value) -> str:
    """A layer's first argument. What is no name is refused when the layer starts."""
    return str(name) if isinstance(name, str | int) else ""


def _check_params(original: Routine, function: Function) -> None:
    for param in function.node.params:
        if param.name not in original.params:
            hint = suggest(param.name, original.params, f"take any of those of `{original.signature}`, by their names")
            raise Error(f"`{function.name}` has no parameter `{param.name}`", hint, Origin(param.span))
    if is_layer(function) and function.params[0] != original.params[0]:
        hint = f"put `{original.params[0]}` first, or write `replace fn`"
        raise Error(f"the name of this layer must be the first parameter of `{original.signature}`", hint)
