"""A sequence as declared tensors and calls, which mean the same on every target. `docs/engine.md` has the format."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lanec.base.errors import CacheOverflow, Error
from lanec.ir.edits import EDIT_STEP
from lanec.ir.lora import LOAD_STEP

from ..backends.base import State
from .arguments import as_arguments, as_tokens
from .calls import Call
from .executor import Executor, Variant
from .history import HistorySegment, checked_call
from .saved_file import as_path, damaged, read_file, write_file
from .timeline import Timeline

ROUNDING = 5e-3  # of a tensor's largest magnitude: what an f16 cache costs
SAME_OPTIONS = "restore it with the `context` and `lora_rank` that saved it, and the same `edit` and `edit_positions`"


def save_timeline(place: object, timeline: Timeline) -> None:
    """The last history segment is the present state, and has no calls."""
    path, lane = as_path(place), timeline.lane
    tensors: dict[str, np.ndarray] = {}
    records = []
    for number, segment in enumerate(timeline.essentials()):
        record: dict[str, Any] = {"pos": segment.pos, "floor": None, "calls": []}
        if state := segment.state:
            record["floor"] = state.floor
            for name in lane.state_names:
                kind = "draft" if name in lane.backend.draft_state else "state"
                tensors[f"{number}/{kind}/{name}"] = _written_rows(state, name, lane.context)
        for index, call in enumerate(segment.calls):
            record["calls"].append({"step": call.step, "at": call.at, "args": len(call.args)})
            tensors |= {f"{number}/call/{index}/{n}": np.asarray(arg) for n, arg in enumerate(call.args)}
        records.append(record)
    sizes = {"context": lane.context, "length": max(timeline.pos, timeline.expected)}
    write_file(path, {**lane.identity.record(), **sizes, "stretches": records}, tensors)


def load_timeline(place: object, lane: Executor, same_program: bool) -> Timeline:
    path, identity = as_path(place), lane.identity
    manifest, tensors = read_file(path)
    doubtful = not same_program and not identity.has_program(manifest)
    if doubtful and not identity.may_have_program(manifest):
        raise identity.other_program(manifest, path)
    identity.check_weights_and_config(manifest, path)
    length = manifest.get("length", manifest["context"])
    timeline, variant = Timeline(lane), lane.variant(length)
    segments = _segments(lane, manifest, tensors, variant, path)
    saved = segments[-1].state
    # A file without `length` may hold what an f16 cache made of values past its range.
    overflowed = "length" not in manifest and any(np.isinf(x).any() for name, x in tensors.items() if "/state/" in name)
    if doubtful or overflowed or length > lane.context or identity.outdates(manifest):
        segments[-1].state = None
    timeline.load(segments, variant)
    if doubtful and (any(segment.state for segment in segments) or not _alike(lane, saved, timeline.present())):
        raise identity.other_program(manifest, path)
    return timeline


def _main_state(lane: Executor) -> set[str]:
    return {*lane.state_names} - {*lane.backend.draft_state}


def _alike(lane: Executor, saved: State | None, replayed: State) -> bool:
    """Whether the calls give this program the saved state, apart from rounding and from rows behind a window."""
    assert saved is not None
    for name in _main_state(lane):
        pair = [state.read(name) for state in (saved, replayed)]
        if pair[0].shape[:1] == (lane.context,):
            pair = [values[max(saved.floor, replayed.floor) : saved.rows(name)] for values in pair]
        largest = np.abs(pair[0]).max(initial=0, where=np.isfinite(pair[0]))
        if not np.allclose(pair[0], pair[1], rtol=0, atol=ROUNDING * largest, equal_nan=True):
            return False
    return True


def _segments(
    lane: Executor, manifest: Mapping[str, Any], tensors: Mapping[str, np.ndarray], variant: Variant, path: Path
) -> list[HistorySegment]:
    records = manifest["stretches"]
    if len(records) < 2 or records[-1]["calls"] or any(record["floor"] is None for record in records[1:]):
        raise damaged(path, "it lacks its past or its present state")
    if (pos := records[-1]["pos"]) > lane.context:
        raise Error(f"{path} holds {pos:,} positions, and the context is {lane.context:,}", "raise `context`")
    states: defaultdict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for name, values in tensors.items():
        number, _, declared = name.partition("/state/")
        states[number][declared] = values

    segments, pos = [], 0
    for index, record in enumerate(records):
        floor = record["floor"]
        if record["pos"] != pos or not 0 <= (floor or 0) <= pos:
            raise damaged(
                path, f"the positions of history segment {index} do not follow from the {pos:,} tokens before it"
            )
        segment = HistorySegment(None, pos)
        if floor is not None:
            segment.state = _state(lane, variant, states[str(index)], manifest["context"], path)
            _restore_draft_state(lane, segment.state, tensors, f"{index}/draft/")
            segment.state.floor = floor
        for call in record["calls"]:
            segment.calls.append(_call(lane, call, tensors, f"{index}/call/{len(segment.calls)}/", pos, path))
            pos += segment.calls[-1].tokens
        segments.append(segment)
    return segments


def _written_rows(state: State, name: str, context: int) -> np.ndarray:
    values = state.read(name)
    if values.shape[:1] != (context,) and state.rows(name) is None:
        return values
    values = values[: state.rows(name)]
    written = values.view(f"u{values.itemsize}").any(axis=tuple(range(1, values.ndim)))  # by bits, for -0.0
    return values[: np.flatnonzero(written).max(initial=-1) + 1].copy()


def _state(lane: Executor, variant: Variant, saved: Mapping[str, np.ndarray], context: int, path: Path) -> State:
    """`context` is that of the lane that saved it."""
    for name in sorted(saved.keys() ^ _main_state(lane)):
        raise Error(f"only {path if name in saved else 'this lane'} has the state `{name}`", SAME_OPTIONS)
    state = lane.new_state(variant)
    starts_at_zero = {name for name in saved if state.rows(name) == 0}
    for name, values in saved.items():
        start = state.read(name)
        fits = values.shape == start.shape
        if not fits and values.ndim and values.shape[1:] == start.shape[1:] and start.ndim and len(values) < len(start):
            fits = len(start) in (context, lane.context) or name in starts_at_zero
            if name not in starts_at_zero and start.any():  # the rows that were left out are zeros, and these are not
                fits = len(start) == context
                values = np.pad(values, [(0, len(start) - len(values)), *[(0, 0)] * (values.ndim - 1)])
        if not fits or values.dtype != start.dtype:
            theirs, ours = (f"{x.dtype}{list(x.shape)}" for x in (saved[name], start))
            raise Error(f"`{name}` is {theirs} in {path}, and {ours} here", SAME_OPTIONS)
        state.write(name, values)
    return state


def _restore_draft_state(lane: Executor, state: State, tensors: Mapping[str, np.ndarray], prefix: str) -> None:
    """The file may have another draft's state, or none. What does not fit is left out, which only worsens drafts."""
    for name in lane.backend.draft_state:
        if (values := tensors.get(prefix + name)) is not None:
            start = state.read(name)
            alike = (values.dtype, values.ndim, values.shape[1:]) == (start.dtype, start.ndim, start.shape[1:])
            if alike and values.shape <= start.shape:
                with suppress(CacheOverflow):
                    state.write(name, values)


def _call(
    lane: Executor, record: Mapping[str, Any], tensors: Mapping[str, np.ndarray], prefix: str, pos: int, path: Path
) -> Call:
    """Kernels trust a call's shapes and position, so it passes the checks that a caller's would."""
    step, at = record["step"], record["at"]
    if step in (LOAD_STEP, EDIT_STEP) and step not in lane.steps:
        what = "edits" if step == EDIT_STEP else "an adapter"
        raise Error(f"{path} has {what}, and this lane takes none", SAME_OPTIONS)
    try:
        params = lane.signature(step).params
        args = tuple(tensors[f"{prefix}{number}"] for number in range(record["args"]))
        if (at is not None) != (step in ("decode", "prefill")) or (at is not None and len(args) != 1):
            raise damaged(path, f"a call of `{step}` has the wrong position or arguments")
        args = as_arguments(step, params, args) if at is None else (as_tokens(args[0]),)
    except KeyError as missing:
        raise damaged(path, f"it has no tensor {missing}") from None
    return checked_call(lane, step, args, at, pos).charged(lane.budget)
