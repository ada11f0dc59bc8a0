"""A lift that notes the values of names, reads the editor's buffers, and can be cancelled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from pathlib import Path
from threading import Event
from typing import Any

from lanec.base.errors import Span
from lanec.ir.graph import Tensor
from lanec.lang import syntax as s
from lanec.lang.arms import Returned
from lanec.lang.branching import Undecided
from lanec.lang.lifter import Lifted
from lanec.lang.scope import UNBOUND, Declared, Frame
from lanec.lang.statements import Runner
from lanec.lang.values import Routine, Value, text_of

from .project import Buffers
from .text import Place, start_of

MOST_VALUES = 5  # of one name, which a loop or several calls bind again and again
SHOWN_ITEMS = 8


class Cancelled(Exception):
    pass


class Observer(Runner):
    def __init__(self, texts: Mapping[Path, str], watched: str, cancelled: Event, *arguments: Any) -> None:
        """`watched` is a file, as spans name it."""
        self._watched, self._cancelled = watched, cancelled
        self._loops: dict[int, list[s.Name]] = {}  # the variables, by the identity of the body
        self._seen = defaultdict[Place, dict[Hashable, Value]](dict)
        self._by_position: set[Tensor] = set()
        super().__init__(*arguments)
        self.files = Buffers(texts)

    def run(self, body: list[s.Node], frame: Frame) -> Returned | None:
        if self._cancelled.is_set():
            raise Cancelled
        if frame.function and body is frame.function.node.body:
            self._note_names(frame.function.node.params, frame)
        self._note_names(self._loops.get(id(body), ()), frame)
        for node in body:
            if isinstance(node, s.Loop):
                self._loops[id(node.body)] = node.targets
            if returned := super().run([node], frame):
                return returned
            if isinstance(node, s.Bind | s.Declare):
                self._note_names(node.targets if isinstance(node, s.Bind) else [node], frame)
        return None

    def lookup(self, node: s.Name, frame: Frame) -> Value:
        self._note_value(node.span, value := super().lookup(node, frame))
        return value

    def _note_names(self, nodes: Any, frame: Frame) -> None:
        for node in nodes:
            self._note_value(node.span, frame.scope.get(node.name))

    def _note_value(self, span: Span, value: Value) -> None:
        if span.file != self._watched or value is UNBOUND or isinstance(value, Routine | Undecided):
            return
        if len(seen := self._seen[start_of(span)]) <= MOST_VALUES:
            if isinstance(value, Tensor) and value in self.emitter.lengths.of:
                self._by_position.add(value)
            tensor = value.tensor if isinstance(value, Declared) else value
            seen.setdefault((tensor.type, tensor.role) if isinstance(tensor, Tensor) else _text(value), value)

    def values(self, lifted: Lifted | None) -> dict[Place, list[str]]:
        """What the name at each place stood for, in words. `lifted` is none if the lift failed."""
        caches = {name for graph in lifted.graphs.values() for name in graph.caches()} if lifted else set()

        def described(value: Value) -> str:
            x = value.tensor if isinstance(value, Declared) else value
            if not isinstance(x, Tensor):
                return _text(value)
            x = x.storage
            # Until every step has been lifted, what looks constant may yet turn out to be written.
            words: list[str] = [x.role] if x.role != "constant" or (lifted and lifted.graphs) else []
            words += ["KV cache"] * (x.name in caches) + ["at its longest"] * (x in self._by_position)
            words += [x.name] * isinstance(value, Declared)
            return f"{x.type}  # {', '.join(words)}" if words else x.type

        return {
            place: [*dict.fromkeys(map(described, [*seen.values()][:MOST_VALUES])), *["…"] * (len(seen) > MOST_VALUES)]
            for place, seen in self._seen.items()
        }


def _text(value: Value, depth: int = 2) -> str:
    if isinstance(value, tuple):
        items = [_text(item, depth - 1) for item in value[:SHOWN_ITEMS]] if depth else []
        return f"[{', '.join([*items, *[f'… {len(value):,} in all'] * (len(items) < len(value))])}]"
    if isinstance(value, Tensor):
        return value.type
    return f'"{value}"' if isinstance(value, str) else text_of(value)
