"""A sequence as declared tensors and calls, which mean the same on every target. `docs/engine.md` has the format."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lanec.ir.errors import Error
from lanec.ir.graph import NUMPY_TYPES, Tensor

from .arguments import as_arguments, as_tokens
from .backends.base import State
from .history import Call, Stretch, checked_call
from .identity import check_identity
from .saved_file import as_path, damaged, read_file, write_file

if TYPE_CHECKING:
    from .lane import Lane


def save_stretches(place: object, lane: Lane, stretches: list[Stretch]) -> None:
    """The last stretch is the present state, and has no calls."""
    path = as_path(place)
    tensors: dict[str, np.ndarray] = {}
    records = []
    for number, stretch in enumerate(stretches):
        record: dict[str, Any] = {"pos": stretch.pos, "floor": None, "calls": []}
        if state := stretch.state:
            record["floor"] = state.floor
            tensors |= {f"{number}/state/{x.name}": _written_rows(state, x, lane.context) for x in _declared(lane)}
        for index, call in enumerate(stretch.calls):
            record["calls"].append({"step": call.step, "at": call.at, "args": len(call.args)})
            tensors |= {f"{number}/call/{index}/{n}": lane.backend.to_host(arg) for n, arg in enumerate(call.args)}
        records.append(record)
    write_file(path, {**lane.identity, "stretches": records}, tensors)


def load_stretches(place: object, lane: Lane) -> list[Stretch]:
    path = as_path(place)
    manifest, tensors = read_file(path)
    try:
        check_identity(manifest, lane.model, lane.identity, path)
        if (pos := manifest["stretches"][-1]["pos"]) > lane.context:
            raise Error(f"{path} holds {pos:,} positions, and the context is {lane.context:,}", "raise `context`")
        stretches = []
        for number, record in enumerate(manifest["stretches"]):
            stretch = Stretch(None, int(record["pos"]), _calls(lane, record, tensors, f"{number}/call/"))
            if record["floor"] is not None:
                stretch.state = _state(lane, tensors, f"{number}/state/", path)
                stretch.state.floor = int(record["floor"])
            stretches.append(stretch)
    except (LookupError, TypeError, ValueError) as fault:
        raise damaged(path, f"its manifest cannot be followed ({fault!r})") from None
    return stretches


def _declared(lane: Lane) -> list[Tensor]:
    state = {x.name: x for graph in lane.model.graphs.values() for x in graph.declared if x.role == "state"}
    return [state[name] for name in lane.backend.state_names]


def _grows(x: Tensor, context: int) -> bool:
    return x.shape[:1] == (context,) and not x.initial and not x.sources


def _written_rows(state: State, x: Tensor, context: int) -> np.ndarray:
    values = state.read(x.name)
    if not _grows(x, context):
        return values
    values = values[: state.rows(x.name)]
    written = values.view(f"u{values.itemsize}").any(axis=tuple(range(1, values.ndim)))  # by bits, for -0.0
    return values[: np.flatnonzero(written).max(initial=-1) + 1].copy()


def _state(lane: Lane, tensors: Mapping[str, np.ndarray], prefix: str, path: Path) -> State:
    saved = {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
    hint = "restore it with the `context` and `lora_rank` that saved it"
    for name in sorted(saved.keys() ^ set(lane.backend.state_names)):
        raise Error(f"only {path if name in saved else 'this lane'} has the state `{name}`", hint)
    state = lane.backend.new_state()
    for x in _declared(lane):
        values = saved[x.name]
        shorter = _grows(x, lane.context) and values.shape[1:] == x.shape[1:] and values.shape[:1] <= (lane.context,)
        if values.dtype != NUMPY_TYPES[x.dtype] or not (shorter or values.shape == x.shape):
            raise Error(f"`{x.name}` is {values.dtype}{list(values.shape)} in {path}, and {x.type} here", hint)
        state.write(x.name, values)
    return state


def _calls(lane: Lane, record: Mapping[str, Any], tensors: Mapping[str, np.ndarray], prefix: str) -> list[Call]:
    calls, pos = [], int(record["pos"])
    for index, call in enumerate(record["calls"]):
        step, at = call["step"], call["at"]
        args = tuple(tensors[f"{prefix}{index}/{number}"] for number in range(call["args"]))
        args = as_arguments(step, lane.signature(step).params, args) if at is None else (as_tokens(args[0]),)
        calls.append(checked_call(lane, step, args, at, pos))
        pos += calls[-1].tokens
    return calls
