"""The plan: tables of kernel numbers and offsets. It is plain data, so a warm start needs no graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from lanec.base.errors import Origin

from .affine import Dim
from .graph import Port, StepGraph
from .kernels.storage import StateLayout


class Signature(NamedTuple):
    params: tuple[Port, ...]
    results: tuple[Port, ...]
    captured: tuple[str, ...]  # the names of the last results, which are intermediates that were asked for

    @staticmethod
    def of(graph: StepGraph, captured: tuple[str, ...] = ()) -> Signature:
        params, results = (tuple(Port(x.name, x.shape, x.dtype) for x in xs) for xs in (graph.params, graph.outputs))
        return Signature(params, results, captured)


class Guard(NamedTuple):
    """The flag of a run-time branch: a byte for each call, among the activations."""

    branch: int
    offset: int
    stride: int
    origin: Origin


class Launch(NamedTuple):
    code: int
    domain: int  # the rows that it runs over
    args: tuple[int, ...]
    router: int | None  # equal for matmuls that choose their matrices by the same tensors
    # The rest is for people.
    label: str
    origin: Origin
    matrices: tuple[tuple[int, float, int], ...]  # each one's number, the fraction of it that a row reads, and its MACs
    row_bytes: int  # what a row reads and writes besides, apart from caches
    key_bytes: int  # what attention reads for each key
    lines: tuple[tuple[Origin, float], ...]  # each line that it runs, with its part of the work
    guard: Guard | None = None  # a back end may leave out the rows in which it is false


class Check(NamedTuple):
    message: str
    hint: str
    origin: Origin


class Requirement(NamedTuple):
    value: Dim
    exact: bool
    check: Check


class RescanWave(NamedTuple):
    """A wave's part in returning recurrent state to an earlier row of a batch. Extents are offsets and sizes."""

    scans: tuple[int, ...]  # its launches that must run again
    inputs: tuple[tuple[int, int], ...]  # the activations that they read
    state: tuple[tuple[int, int], ...]  # the parts of the dense block that no earlier wave can need


class StepPlan(NamedTuple):
    signature: Signature
    counts: tuple[Dim, ...]  # the domains after the fixed ones
    row_bytes: tuple[int, ...]  # of activations, by domain
    waves: tuple[tuple[Launch, ...], ...]
    loops: tuple[range, ...]
    checks: tuple[Check, ...]
    requirements: tuple[Requirement, ...]
    writes_dense: bool
    writes_pages: bool
    writes_read_only: bool
    overwrites_pages: bool = False
    rescan: tuple[RescanWave, ...] = ()  # for each wave, if `decode` has recurrent state that can return so


class Plan(NamedTuple):
    steps: Mapping[str, StepPlan]
    state: StateLayout
    constant_bytes: int
