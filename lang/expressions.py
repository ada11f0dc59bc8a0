"""Evaluates expressions: compile-time parts to values, and the rest to ops."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from lanec.base.errors import Error, Origin, Span, suggest
from lanec.ir.affine import Affine
from lanec.ir.graph import Tensor

from . import indexing
from . import syntax as s
from .branching import Undecided, Unmergeable, arms_of, condition_of, merged
from .emitter import Emitter, Taken
from .library import Builtin
from .limits import MAX_DEPTH
from .operators import binary, decides, unary
from .replacements import Diverted, Replacements
from .scope import UNBOUND, Declared, Frame, Function, recursion
from .storage import Storage
from .usage import Usage
from .values import NUMBERS, RUN_TIME, Config, Routine, Value, check_string, describe, text_of, truth

CALL_WORK = 8


class MissingKey(Error):
    """A config key that is absent or null. A `??` catches it, but only in the frame that read the key."""

    def __init__(self, config: Config, key: str, frame: Frame) -> None:
        super().__init__(key)
        self.config, self.key, self.frame = config, key, frame


class Evaluator(ABC):
    """An error raised without a place takes the emitter's origin, so `place` comes before whatever can fail."""

    def __init__(self) -> None:
        self.emitter = Emitter()
        self.storage = Storage()
        self.defaults: dict[tuple[Span, str, Value], None] = {}  # a set that keeps its order
        self.definitions: dict[str, Span] = {}  # the files' top-level names, wherever they stand
        self.replacements = Replacements()
        self.usage = Usage()
        self.in_step = False
        self.depth = 0
        self._rules: dict[type, Callable[[Any, Frame], Value]] = {
            s.Constant: lambda node, frame: node.value,
            s.Name: self._name,
            s.Text: self._text,
            s.Items: self._items,
            s.Unary: self._unary,
            s.Chain: self._chain,
            s.Fallback: self._fallback,
            s.Conditional: self._conditional,
            s.Slice: self._slice,
            s.Postfix: self._postfix,
        }

    @abstractmethod
    def inline(self, function: Function, arguments: dict[str, Value], site: Span, caller: Frame) -> Value:
        """Runs a function's body."""

    def place(self, span: Span, frame: Frame) -> None:
        if not frame.in_prelude:
            self.emitter.origin = Origin(span, frame.calls, frame.path, frame.statement, 0, frame.weight_path)

    def evaluate(self, node: s.Node, frame: Frame) -> Value:
        self.emitter.work += 1
        self.depth += 1
        if self.depth > MAX_DEPTH:
            self.place(node.span, frame)
            hint = f"the limit is {MAX_DEPTH} levels in all; give the inner parts names"
            raise Error("calls, blocks and expressions nest too deeply here", hint)
        value = self._rules[type(node)](node, frame)
        self.depth -= 1
        return value

    def placed(self, node: s.Node, frame: Frame) -> Value:
        """An expression's value, with the origin left on it for a check that follows."""
        value = self.evaluate(node, frame)
        self.place(node.span, frame)
        return value

    def lookup(self, node: s.Name, frame: Frame) -> Value:
        value = frame.scope.get(node.name)
        if value is UNBOUND:
            self.place(node.span, frame)
            raise self._unbound(node, frame)
        if type(value) is Undecided:
            self.place(node.span, frame)
            hint = "give it a value of one shape in every case, or above the `if`"
            raise Error(f"after the run-time `if` on line {value.span.line}, `{node.name}` is {value.reason}", hint)
        self.usage.use(node.name, value)
        return value

    def _unbound(self, node: s.Name, frame: Frame) -> Error:
        name = node.name
        if frame.function and frame.function.name == name:
            return recursion(name)
        defined = self.definitions.get(name)
        if defined and defined.file == node.span.file and defined.line > node.span.line:
            hint = f"code sees only the names bound above it; move line {defined.line} up"
            return Error(f"`{name}` is used before it is defined", hint)
        known = [*frame.scope.visible(), "true", "false", "none"]
        return Error(f"`{name}` is not defined", suggest(name, known, "bind it above, or `use` the file that has it"))

    def _name(self, node: s.Name, frame: Frame) -> Value:
        value = self.lookup(node, frame)
        return self.storage.latest(value.tensor) if type(value) is Declared else value

    def _text(self, node: s.Text, frame: Frame) -> str:
        text = ""
        for part in node.parts:
            text += part if isinstance(part, str) else text_of(self.placed(part, frame))
            self.place(node.span, frame)
            check_string(len(text))
        return text

    def _items(self, node: s.Items, frame: Frame) -> Value:
        items = [self.evaluate(item, frame) for item in node.items]
        self.place(node.span, frame)
        return self.emitter.checked_list(items)

    def _unary(self, node: s.Unary, frame: Frame) -> Value:
        operand = self.evaluate(node.operand, frame)
        self.place(node.span, frame)
        return unary(self.emitter, node.operator, operand)

    def _chain(self, node: s.Chain, frame: Frame) -> Value:
        value = self.evaluate(node.first, frame)
        for span, operator, operand in node.links:
            if operator in ("and", "or") and decides(operator, value):
                break
            right = self.evaluate(operand, frame)
            self.place(span, frame)
            value = binary(self.emitter, operator, value, right)
        return value

    def _fallback(self, node: s.Fallback, frame: Frame) -> Value:
        skipped, depth = [], self.depth
        for option in node.options[:-1]:
            try:
                value, key = self.evaluate(option, frame), s.source_text(option.span)
            except MissingKey as missing:
                if missing.frame is not frame:
                    raise
                value, key, self.depth = None, f"{missing.config.path}.{missing.key}", depth
            if value is not None:
                break
            skipped.append((option.span, key))
        else:
            value = self.evaluate(node.options[-1], frame)
        self.emitter.work += CALL_WORK * len(skipped)
        for span, key in skipped:
            self.defaults.setdefault((span, key, self._plain(value)))
        return value

    def _plain(self, value: Value) -> Value:
        """A value as JSON could hold it: what JSON lacks is put in words."""
        if isinstance(value, tuple):
            self.emitter.spend(len(value))
            return tuple([self._plain(item) for item in value])
        if isinstance(value, Tensor):
            return describe(value)
        return text_of(value) if isinstance(value, Config | Routine | Affine) else value

    def _conditional(self, node: s.Conditional, frame: Frame) -> Value:
        holds = self.condition(node.condition, frame)
        if isinstance(holds, bool):
            return self.evaluate(node.chosen if holds else node.otherwise, frame)
        b, outer, arms = self.emitter, self.emitter.taken, []
        for taken, side in zip(arms_of(b, holds), (node.chosen, node.otherwise), strict=True):
            b.taken = taken
            try:
                arms.append((taken, self.evaluate(side, frame)))
            finally:  # a `??` may catch a missing key
                b.taken = outer
        return self.one_of(arms, "this value", node.span, frame)

    def condition(self, node: s.Node, frame: Frame) -> bool | Tensor:
        value = self.placed(node, frame)
        if isinstance(value, RUN_TIME) and self.in_step and not frame.in_prelude:
            return condition_of(self.emitter, value)
        return truth(value, "the condition of `if`" if frame.in_prelude else "a condition outside a step")

    def one_of(
        self, arms: list[tuple[Taken, Value]], what: str, span: Span, frame: Frame, before: Value = UNBOUND
    ) -> Value:
        self.place(span, frame)
        try:
            return merged(self.emitter, arms, before)
        except Unmergeable as reason:
            hint = "where a run-time condition chooses, every case must give numbers or tensors of one shape"
            raise Error(f"{what} is {reason}", hint) from None

    def _slice(self, node: s.Slice, frame: Frame) -> slice:
        return slice(*[bound and self.evaluate(bound, frame) for bound in node.bounds])

    def _postfix(self, node: s.Postfix, frame: Frame) -> Value:
        value, span = self.evaluate(node.base, frame), node.base.span
        for trailer in node.trailers:
            if isinstance(trailer, s.Arguments):
                positional = [self.evaluate(argument, frame) for argument in trailer.positional]
                keywords = {keyword.name: self.evaluate(keyword.value, frame) for keyword in trailer.keywords}
                value = self.call(value, positional, keywords, trailer.span, frame)
            elif isinstance(trailer, s.Subscript):
                items = [self.evaluate(item, frame) for item in trailer.items]
                self.place(trailer.span, frame)
                value = self._subscript(value, items, s.source_text(span), frame)
            else:
                self.place(trailer.span, frame)
                value = self._attribute(value, trailer.name, frame)
            span = trailer.span
        return value

    def call(
        self, callee: Value, positional: list[Value], keywords: dict[str, Value], site: Span, frame: Frame
    ) -> Value:
        self.place(site, frame)
        self.emitter.spend(CALL_WORK)
        if not isinstance(callee, Routine):
            hint = "a later binding hides a function of the same name; tensors are indexed with `[ ]`"
            raise Error(f"cannot call {describe(callee)}", hint)
        if callee in self.replacements and not frame.in_prelude:
            return self._call_replaced(callee, callee.by_name(positional, keywords), site, frame)
        arguments = callee.match(positional, keywords)
        if not (self.in_step or frame.in_prelude):
            self.replacements.note_call(callee, arguments, site, frame)
        return self._run(callee, arguments, site, frame)

    def _call_replaced(self, original: Routine, given: dict[str, Value], site: Span, frame: Frame) -> Value:
        replacements = self.replacements
        if resumed := replacements.resumed(original, given, frame):
            given, frame = resumed.arguments | given, resumed.frame_for_original(frame)
        arguments = original.complete(given)
        replacements.note_call(original, arguments, site, frame)
        self.emitter.spend(replacements.patterns_of(original))
        if (chosen := replacements.choose(original, arguments, frame)) is None:
            return self._run(original, arguments, site, frame)
        function = chosen.function
        taken = {name: arguments[name] for name in function.params if name in arguments}
        if left_out := [name for name in function.params if name not in taken and name not in function.optional]:
            defaults = self._defaults(original, arguments, left_out, site, frame)
            taken |= {name: defaults[name] for name in left_out}
        replacements.running.append(Diverted(chosen, arguments, frame))
        result = self.inline(function, taken, site, frame)
        replacements.running.pop()
        return result

    def _defaults(
        self, callee: Routine, arguments: dict[str, Value], wanted: list[str], site: Span, frame: Frame
    ) -> dict[str, Value]:
        """What a call's parameters would be, for those that it leaves out."""
        if isinstance(callee, Function):
            return self.started(callee, arguments, site, frame).scope.names
        assert isinstance(callee, Builtin)
        return {name: callee.default(name) for name in wanted}

    def started(self, function: Function, arguments: dict[str, Value], site: Span, caller: Frame) -> Frame:
        """The frame for a call, with its parameters bound."""
        frame = caller.enter(function, site)
        self.emitter.work += len(frame.calls) // 4 + len(function.params)
        for param in function.node.params:
            if param.name in arguments:
                value = arguments[param.name]
            else:
                assert param.default
                value = self.evaluate(param.default, frame)
            frame.scope.bind(param.name, value)
            if count := frame.row_count_name(param):  # a step, called as a function
                shape = self.emitter.tensor(value).shape
                frame.scope.bind(count, shape[0] if shape else 1)
        return frame

    def _run(self, callee: Routine, arguments: dict[str, Value], site: Span, frame: Frame) -> Value:
        if isinstance(callee, Function):
            return self.inline(callee, arguments, site, frame)
        assert isinstance(callee, Builtin)
        if isinstance(score := arguments.get("score"), Routine):
            arguments["score"] = lambda *pair: self._score(score, list(pair), site, frame)
        return callee.run(self.emitter, **arguments)

    def _score(self, score: Routine, pair: list[Value], site: Span, frame: Frame) -> Value:
        if not len(score.params) - len(score.optional) <= len(pair) <= len(score.params):
            hint = f"write `fn {score.name}(s, head, query_pos, key_pos)`"
            raise Error(f"`score` must take four arguments, but is `{score.signature}`", hint)
        self.depth += 2  # for the frames of `attention` itself
        outer, self.emitter.in_score = self.emitter.in_score, True
        result = self.call(score, pair, {}, site, frame)
        self.depth, self.emitter.in_score = self.depth - 2, outer
        self.place(site, frame)
        return result

    def _attribute(self, value: Value, name: str, frame: Frame) -> Value:
        if isinstance(value, Config):
            entry = value.read(name)
            if entry is None:
                raise MissingKey(value, name, frame)
            if value.takes_default(name):
                self.defaults.setdefault((self.emitter.origin.span, f"{value.path}.{name}", self._plain(entry)))
            return entry
        if name == "shape" and isinstance(value, (*NUMBERS, Affine)):
            return ()
        if name == "shape" and isinstance(value, Tensor | tuple):
            return self.emitter.lengths.shape(self.emitter.tensor(value))
        hint = "only `config` and its parts have keys"
        if isinstance(value, Tensor):
            hint = "a tensor has only `.shape`; write `sum(x)` or `transpose(x)`, not `x.sum()` or `x.T`"
        raise Error(f"{describe(value)} has no `.{name}`", hint)

    def _subscript(self, value: Value, items: list[Value], name: str, frame: Frame) -> Value:
        b = self.emitter
        if isinstance(value, Config) and len(items) == 1 and isinstance(items[0], str):
            return self._attribute(value, items[0], frame)
        as_tensor = any(item is None or item is ... or isinstance(item, RUN_TIME) for item in items)
        if isinstance(value, str) or (isinstance(value, tuple) and not as_tensor):
            return indexing.pick(b, value, items, name)
        if not isinstance(value, (*NUMBERS, *RUN_TIME, tuple)):
            raise Error(f"cannot index {describe(value)}", 'tensors and lists take indices, and `config` a "key"')
        x = b.tensor(value)
        return indexing.read(b, x, items, x.storage.name if x.storage.op is None else name)
