"""Checks what a caller asks of the engine."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from lanec.base.errors import Error

from ..state.arguments import as_arguments
from ..text.constraints import constraint_for
from .masks import Constraint
from .task import Start

if TYPE_CHECKING:
    from ..lane import Lane

MOST_LOGPROBS = 1024


def checked_start(lane: Lane, calls: Iterable[Any], adapter: Any, salt: object) -> Start:
    """The arguments are copied, since they are used later, and digested, since they decide the state."""
    adapter = None if adapter is None else lane.adapter(adapter)
    if salt is not None and not (isinstance(salt, str) and salt):
        found = "empty" if isinstance(salt, str) else type(salt).__name__
        raise Error(f"`cache_salt` cannot be {found}", "give a string that others cannot guess, or leave it out")
    checked, digest = [], hashlib.sha256(json.dumps([salt, adapter and adapter.digest.hex()]).encode())
    for call in calls if isinstance(calls, Iterable) else [calls]:
        if not isinstance(call, tuple | list) or len(call) != 2 or not isinstance(call[1], tuple | list):
            raise Error("each of `calls` must be a step's name and its arguments", 'such as ("encode", (tokens,))')
        step, params = call[0], lane.signature(call[0]).params
        if step in ("decode", "prefill"):
            raise Error(f"`calls` cannot hold `{step}`", "put its tokens in the prompt")
        args = as_arguments(step, params, call[1])
        checked.append((step, args))
        digest.update(json.dumps([step, [(arg.dtype.name, arg.shape) for arg in args]]).encode())
        for arg in args:
            digest.update(arg.tobytes())
    return Start(adapter, tuple(checked), digest.digest())


def checked_constraint(lane: Lane, json_schema: Any, grammar: str | None, constraint: Any) -> Constraint | None:
    if sum(x is not None for x in (json_schema, grammar, constraint)) > 1:
        raise Error("a request takes only one of `json_schema`, `grammar` and `constraint`")
    if json_schema is not None or grammar is not None:
        return constraint_for(lane.tokenizer, lane.vocab_size, json_schema=json_schema, grammar=grammar)
    if constraint is not None and not all(hasattr(constraint, name) for name in ("mask", "accept", "finished")):
        raise Error(f"`constraint` cannot be {type(constraint).__name__}", "it needs `mask`, `accept` and `finished`")
    if callable(getattr(constraint, "finished", None)):
        raise Error("the constraint's `finished` is a method, which always counts as true", "make it a property")
    return constraint


def check_ids(lane: Lane, prompt: list[int]) -> None:
    """A bad id would fail the pass that it shares with others, and cost them a second one."""
    if max(prompt) >= lane.vocab_size:
        raise Error(f"the prompt holds {max(prompt)}, which is not a token id", f"ids run up to {lane.vocab_size - 1}")
