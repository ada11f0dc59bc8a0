"""Two variants of `decode`: one that records what its scans read, and one that runs only the scans, from a record."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lanec.codegen.abi import CALLS
from lanec.ir.plan import Launch, StepPlan

from ..base import Segment
from ..optional import ScanRecord
from ..pages import PagedState
from ..pool import Block

COPIES = COPY_STATE, KEEP_INPUTS, RESTORE_INPUTS = range(3)  # the kernels of `rescan.c`


class Variants(NamedTuple):
    recording: StepPlan
    rescanning: StepPlan
    row_bytes: int  # of a record


def variants_of(plan: StepPlan, first_copy: int) -> Variants:
    """`first_copy` is the number of the first kernel of `rescan.c`. The copies have waves of their own, since a scan
    may overwrite its inputs. State is copied just before its first use, which then finds it in the cache."""

    def copy(kernel: int, records: Sequence[tuple[int, ...]]) -> list[Launch]:
        args = (len(records), *(number for record in records for number in record))
        launch = Launch(first_copy + kernel, CALLS, args, None, "copy", plan.waves[0][0].origin, (), 0, 0, ())
        return [launch] if records else []

    recording, rescanning, used = list[Sequence[Launch]](), list[Sequence[Launch]](), 0
    for wave, (scans, inputs, state) in zip(plan.waves, plan.rescan, strict=True):
        placed = []
        for offset, size in inputs:
            placed.append((offset, size, used))
            used += size
        recording += [copy(COPY_STATE, state) + copy(KEEP_INPUTS, placed), wave]
        rescanning += [copy(RESTORE_INPUTS, placed), [wave[index] for index in scans]]
    plans = (plan._replace(waves=tuple(tuple(wave) for wave in waves if wave)) for waves in (recording, rescanning))
    return Variants(next(plans), next(plans), used)


class Record(ScanRecord):
    """The forward pass fills a new dense block. The old one stays as it was, so a rejection copies nothing."""

    def __init__(self, blank: Block, inputs: np.ndarray) -> None:
        self._blank, self.inputs = blank, inputs  # [rows, bytes]
        self.before: Block | None = None

    def begin(self, state: PagedState) -> None:
        self.before = state.dense
        state.dense = self._blank

    def restore(self, state: PagedState) -> None:
        if self.before:
            state.dense = self.before


def with_calls(segment: Segment, record: Record | None) -> Segment:
    """The segment, with the `call_record` of each of its calls as a second argument."""
    calls = np.zeros((len(segment.args[0]), 2), np.uint64)
    if record and record.before:
        calls[0, 0] = record.before.span.address
        calls[:, 1] = record.inputs.ctypes.data + record.inputs.shape[1] * np.arange(len(calls))
    return segment._replace(args=(segment.args[0], calls))
