"""Runs statements: unrolls loops, inlines calls, declares and writes tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from lanec.base.errors import Error, Span
from lanec.base.units import counted
from lanec.ir.builder import check_shape
from lanec.ir.graph import DType, Tensor

from . import indexing
from . import syntax as s
from .arms import Brancher, Returned
from .initial import distributions
from .library import BUILT_IN, DEFAULTS
from .limits import MAX_USE_DEPTH
from .pace import Pace
from .parser import parse
from .scope import UNBOUND, Declared, Frame, Function, Scope, capture_of
from .sources import BUNDLED, PRELUDE, Files, Source, source_of
from .storage import check_initial, source_names
from .usage import Definition
from .values import RUN_TIME, Routine, Value, check_string, describe, integer, text_of, truth

PARSE_WORK = 2  # for each character of a file
DECLARE_WORK = 16
ITERATION_WORK = 3
USE_WORK = 200  # looking for a file is slow


parsed = lru_cache(maxsize=16)(parse)


class Module(NamedTuple):
    source: Source
    scope: Scope
    steps: dict[str, Function]
    own: set[str]  # the names that its own statements bound last


class Runner(Brancher):
    def __init__(self, given: dict[str, Value], separate: frozenset[str] = frozenset()) -> None:
        """`given` has the built-in names that differ from one lift to the next. `Storage` describes `separate`."""
        super().__init__()
        self.storage.separate = separate
        self.files = Files()
        self._loaded: dict[Path, Module] = {}
        self._running: list[Module] = []  # each uses the next
        self._users_files: set[str] = set()  # those that are not bundled, as spans name them
        self._actions: dict[type, Callable[[Any, Frame], Returned | None]] = {
            s.Use: self._use,
            s.Bind: self._bind,
            s.Write: self._write,
            s.Declare: self._declare,
            s.Loop: self._loop,
            s.Branch: self._branch,
            s.Assert: self._assert,
            s.Return: self._return,
            s.Postfix: self._perform,
            s.Define: self._define,
            s.Replace: self._replace,
            s.Instance: self._instance,
        }
        self._built_in = capture_of(BUILT_IN)
        names = BUILT_IN | self.load(source_of(PRELUDE)).scope.names | {"defaults": DEFAULTS} | given
        self._built_in = capture_of({name: value for name, value in names.items() if not name.startswith("_")})

    def built_in(self, name: str) -> Value:
        return self._built_in.scope.get(name)

    def load(self, source: Source) -> Module:
        """Runs a file's top level, once. It sees the built-ins, and nothing of the file that uses it."""
        if source.path not in self._loaded:
            text = self.files.read(source)
            self.emitter.spend(PARSE_WORK * len(text))
            body = parsed(text, source.shown)
            if source.path.parent != BUNDLED and source.path != PRELUDE:
                self._users_files.add(source.shown)
            self.definitions |= {x.name: x.span for node in body if isinstance(node, s.Bind) for x in node.targets}
            self.definitions |= {node.name: node.span for node in body if isinstance(node, s.Define | s.Declare)}
            self._running.append(module := Module(source, Scope(self._built_in), {}, set()))
            self.run(body, Frame(module.scope, in_prelude=source.path == PRELUDE))
            self._loaded[source.path] = self._running.pop()
        return self._loaded[source.path]

    def run(self, body: list[s.Node], frame: Frame) -> Returned | None:
        self.depth += 1
        returned = None
        for statement in body:
            self.emitter.work += 1
            frame.statement = frame.caller.statement if frame.caller else ""
            if returned := self._actions[type(statement)](statement, frame):
                break
        self.depth -= 1
        return returned

    def inline(self, function: Function, arguments: dict[str, Value], site: Span, caller: Frame) -> Value:
        frame = self.started(function, arguments, site, caller)
        if function.node.kind == "layer":
            self.place(site, caller)
            name = _layer_name(function, frame.scope.get(function.params[0]))
            frame.path, frame.weight_path = frame.path_to(name), frame.weight_path_to(name)
            check_string(len(frame.path))
        returned = self.run_body(function, frame)
        if returned and function.node.kind == "layer" and type(returned.value) is Tensor:
            return self.named("return", returned.value, frame)  # a keyword, so no variable has this name
        return returned.value if returned else None

    def _use(self, node: s.Use, frame: Frame) -> None:
        name = self.placed(node.file, frame)
        if frame.function:
            raise Error("`use` cannot stand inside a function or a step", "move it to the top of the file")
        user = self._running[-1]
        source = self.files.find_used(name, user.source)
        if any(module.source.path == source.path for module in self._running):
            circle = " uses ".join(f"`{module.source.shown}`" for module in self._running)
            raise Error(f"{circle} uses `{source.shown}`, in a circle", "move what they share into another file")
        if len(self._running) > MAX_USE_DEPTH:
            raise Error("`use` nests too deeply here", f"the limit is {MAX_USE_DEPTH} files")
        self.depth += 1
        used = self.load(source)
        self.depth -= 1
        self.emitter.work += USE_WORK + len(used.scope.names) // 2
        for name, value in used.scope.names.items():
            user.scope.bind(name, value)
        user.steps.update(used.steps)
        user.own.difference_update(used.scope.names)

    def _note(self, name: str, value: Value, span: Span, frame: Frame, kind: str = "value") -> None:
        """Call before a definition binds its name."""
        if span.file not in self._users_files:
            return
        hides = False
        if frame.function is None and kind != "step":
            own, hidden = self._running[-1].own, frame.scope.get(name)
            hides = hidden is not UNBOUND and name not in own and isinstance(hidden, Routine) == (kind != "value")
            own.add(name)
        self.usage.define(Definition(name, span, kind if hides else ""), value)

    def _bind(self, node: s.Bind, frame: Frame) -> None:
        self._refuse_declared(node.targets, frame)
        frame.statement = ", ".join([target.name for target in node.targets])
        self._assign(node.targets, self.evaluate(node.value, frame), frame, names=not frame.in_prelude)

    def _assign(self, targets: list[s.Name], value: Value, frame: Frame, names: bool = False) -> None:
        """`names` is for a program's own `=`, and not for a loop's variables."""
        values = (value,) if len(targets) == 1 else value
        if not isinstance(values, tuple) or len(values) != len(targets):
            self.place(s.joined(targets[0].span, targets[-1].span), frame)
            hint = "take a tensor apart with `split` or indices" if type(value) is Tensor else "give one name to each"
            raise Error(f"cannot bind {counted(len(targets), 'name')} to {describe(value)}", hint)
        self.emitter.work += len(targets) - 1
        for target, item in zip(targets, values, strict=True):
            if names and type(item) is Tensor:
                item = self.named(target.name, item, frame)
            if names and frame.function is None:
                self._note(target.name, item, target.span, frame, "fn" if isinstance(item, Routine) else "value")
            frame.scope.bind(target.name, item)

    def _refuse_declared(self, targets: list[s.Name], frame: Frame) -> None:
        for target in targets:
            declared = frame.scope.get(target.name)
            if type(declared) is Declared:
                self.place(target.span, frame)
                paged = declared.tensor.shape[:1] == (self.built_in("context"),)
                index = "[pos]" if paged and frame.scope.get("pos") is not UNBOUND else ""
                file = "" if declared.span.file == target.span.file else f" of {declared.span.file}"
                raise Error(
                    f"`{target.name}` is bound again, but never written",
                    f"to write it in place, use `{target.name}{index} := …`",
                    label=f"declared as a tensor on line {declared.span.line}{file}",
                )

    def _write(self, node: s.Write, frame: Frame) -> None:
        name = frame.statement = node.target.name
        target = self.lookup(node.target, frame)
        self.place(node.span, frame)
        if type(target) is not Declared:
            raise _unwritable(name, target, frame)
        if not self.in_step:
            raise Error(f"`{name}` is written outside any step", f"give it a starting value: `tensor {name}[…] = …`")
        value = self.evaluate(node.value, frame)
        items = [self.evaluate(item, frame) for item in node.index]
        self.place(node.span, frame)
        if target.shared_path is not None:
            self.storage.written_in_instances.add(target.shared_path)
        self.storage.written(indexing.write(self.emitter, self.storage.latest(target.tensor), items, value))

    def _declare(self, node: s.Declare, frame: Frame) -> None:
        frame.statement = node.name
        shape = tuple([integer(self.placed(size, frame), "a declared tensor's size") for size in node.dims])
        path, shared_path = frame.path_to(node.name), frame.weight_path_to(node.name)
        name = path if shared_path in self.storage.separate else shared_path
        tensor = Tensor(name, shape, self.declared_type(node.dtype, "f32", frame), "constant")
        self.place(node.span, frame)
        self.emitter.spend(DECLARE_WORK)
        check_shape(shape)
        origin = tensor.origin = self.emitter.origin
        if node.source:
            tensor.sources = source_names(self.placed(node.source, frame), frame.weight_path, len(shape))
            self.emitter.spend(DECLARE_WORK * len(tensor.sources))
        if node.initial:
            tensor.initial = indexing.stored(self.emitter, self.placed(node.initial, frame), tensor, shape)
            check_initial(tensor)
        if node.init:
            tensor.init = self._init(node.init, tensor, frame)
        tensor = self.storage.declare(tensor, path, origin)
        declared = Declared(tensor, node.span, None if path == shared_path else shared_path)
        self._note(node.name, declared, node.span, frame)
        frame.scope.bind(node.name, declared)

    def _init(self, node: s.Node, tensor: Tensor, frame: Frame) -> Tensor:
        """Its ops stay out of the step."""
        inner, start = replace(frame, scope=Scope(frame.scope.capture())), len(self.emitter.ops)
        for function in distributions(tensor.shape):
            inner.scope.bind(function.name, function)
        value = indexing.stored(self.emitter, self.placed(node, inner), tensor, tensor.shape)
        if any(op.writes for op in self.emitter.ops[start:]):
            raise Error("`init` cannot write state", "compute it from numbers, the config, `normal` and `uniform`")
        del self.emitter.ops[start:]
        return value

    def declared_type(self, node: s.Name | None, default: DType, frame: Frame) -> DType:
        if node is None:
            return default
        for dtype in ("f32", "i32", "i64"):
            if node.name == dtype:
                return dtype
        self.place(node.span, frame)
        raise Error(f"cannot declare the type `{node.name}`", "write `f32`, `i32` or `i64`, whatever format stores it")

    def _loop(self, node: s.Loop, frame: Frame) -> Returned | None:
        self._refuse_declared(node.targets, frame)
        self.emitter.work += len(node.targets) - 1
        items = self.placed(node.over, frame)
        if not isinstance(items, tuple):
            hint = "loops run at compile time, over `range(n)` or a list"
            raise Error(f"cannot loop over {describe(items)}", hint)
        outer = frame.loop
        pace = frame.loop = Pace(self.emitter, node, len(items), outer)
        for item in items:
            self.place(node.span, frame)
            pace.check()
            self.emitter.spend(ITERATION_WORK)
            self._assign(node.targets, item, frame)
            if returned := self.run(node.body, frame):
                return returned
        frame.loop = outer
        return None

    def _assert(self, node: s.Assert, frame: Frame) -> None:
        condition = self.evaluate(node.condition, frame)
        if not isinstance(condition, RUN_TIME) and truth(condition, "the condition"):
            return
        stated = f"`{s.source_text(node.span)}`"
        message = text_of(self.placed(node.message, frame)) if node.message else "an assertion failed"
        self.place(node.span, frame)
        hint = frame.function.usage if frame.in_prelude and frame.function else f"the program requires {stated}"
        if not isinstance(condition, RUN_TIME):
            raise Error(message, hint)
        self.emitter.check(self.emitter.tensor(condition, "bool"), message, hint)

    def _return(self, node: s.Return, frame: Frame) -> Returned:
        if frame.function is None:
            self.place(node.span, frame)
            raise Error("`return` stands outside any function", "put it in a `fn`, a `layer` or a `step`")
        return Returned(self.evaluate(node.value, frame) if node.value else None, node.span)

    def _perform(self, node: s.Postfix, frame: Frame) -> None:
        """A call that stands alone, for its writes."""
        self.evaluate(node, frame)

    def _instance(self, node: s.Instance, frame: Frame) -> Returned | None:
        if not (name := self.placed(node.name, frame)):
            raise Error("an instance needs a name", 'write `instance "pass{i}" { … }`; its state is named after it')
        outer, frame.path = frame.path, frame.path_to(name)
        check_string(len(frame.path))
        returned = self.run(node.body, frame)
        frame.path = outer
        return returned

    def _replace(self, node: s.Replace, frame: Frame) -> None:
        self.place(node.span, frame)
        if frame.function:
            raise Error("`replace` cannot stand inside a function or a step", "move it to the top level")
        original = self.lookup(s.Name(node.span, node.function.name), frame)
        patterns = self.evaluate(node.within, frame) if node.within else "*"
        self.replacements.add(original, self._function(node.function, frame), patterns)

    def _function(self, node: s.Define, frame: Frame) -> Function:
        self.place(node.span, frame)
        self.emitter.spend(4 + len(node.params))
        params = tuple(param.name for param in node.params)
        optional = frozenset(param.name for param in node.params if param.default)
        return Function(node.name, params, optional, node, frame.scope.capture(), frame.in_prelude)

    def _define(self, node: s.Define, frame: Frame) -> None:
        function = self._function(node, frame)
        self._note(node.name, function, node.span, frame, node.kind)
        if node.kind == "step":
            if frame.function:
                raise Error("a step cannot stand inside a function or a step", "move it to the top level")
            self._running[-1].steps[node.name] = function
            hidden = frame.scope.get(node.name)
            if hidden is not UNBOUND and not (isinstance(hidden, Function) and hidden.node.kind == "step"):
                return  # `step embed` leaves the tensor `embed` to later steps
        frame.scope.bind(node.name, function)


def _layer_name(layer: Function, name: Value) -> str:
    if not isinstance(name, str) and type(name) is not int:
        hint = f'call it as `{layer.name}("name", …)`'
        raise Error(f"the first argument of the layer `{layer.name}` is its name, but is {describe(name)}", hint)
    return str(name)


def _unwritable(name: str, value: Value, frame: Frame) -> Error:
    if frame.function and name in frame.function.params:
        hint = "a parameter holds a value; write a declared tensor by its own name, or bind this one again with `=`"
        return Error(f"cannot write to `{name}`, which is a parameter of `{frame.function.name}`", hint)
    what = "an activation" if isinstance(value, Tensor) and value.role == "activation" else "a value"
    hint = f"values never change: bind the name again with `=`, or declare storage with `tensor {name}[…]`"
    return Error(f"cannot write to `{name}`, which is {what} and not a declared tensor", hint)
