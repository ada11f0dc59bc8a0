"""The host's side of `sampling.cuh`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lanec.codegen import abi
from lanec.ir.plan import Signature

from ..layout import Batch, Carver, put
from ..optional import Penalties, RowSampling, Sampled
from ..pool import Span
from .driver import Kernel, KernelLaunch
from .memory import StreamMemory
from .workspace import Ready

BURST = 16  # decode steps that the device takes between two looks by the host
ROWS = 16  # where the rows' records start in the sampler's memory, behind their count
LEAST_BYTES = 1 << 16  # of that memory. It grows by doubling, since the graphs that hold its address are then rebuilt.
NO_PENALTIES = (0, 0, 0, 0, 0.0, 0.0, 1.0)


def gives_logits(signatures: Mapping[str, Signature]) -> bool:
    """Whether `decode` gives just a vector of floats, and any `prefill` such a vector or rows of them."""
    if "decode" not in signatures:
        return False
    ours, theirs = signatures["decode"].results, signatures.get("prefill", signatures["decode"]).results
    if len(ours) != 1 or len(theirs) != 1 or not ours[0].dtype == theirs[0].dtype == "f32":
        return False
    shape, other = ours[0].shape, theirs[0].shape
    if len(other) == 2 and not isinstance(other[0], int):
        other = other[1:]
    return len(shape) == 1 and isinstance(shape[0], int) and shape[0] > 0 and other == shape


class DeviceSampler:
    """Its memory holds a launch's records, masks and recent tokens, then its choices, then copies of some logits."""

    def __init__(self, memory: StreamMemory, kernel: Kernel, aborted: int) -> None:
        self._memory, self._kernel, self._aborted = memory, kernel, aborted
        self._own = memory.allocate(LEAST_BYTES, "the sampler")
        self._tables: WeakKeyDictionary[Penalties, Span] = WeakKeyDictionary()

    def follow(
        self, ready: Ready, batch: Batch, rows: Sequence[RowSampling | None], steps: int
    ) -> tuple[list[Sampled | np.ndarray], list[int]]:
        """Launches a batch that has been uploaded, with the sampler as its last kernel. Also gives its error slots."""
        stream, layout, base = self._memory.stream, ready.layout, ready.work.address
        (logits,) = layout.results(batch)
        vocabulary, end = logits.shape[-1], base + logits.offset + logits.size
        placed = list(zip(rows, range(end - 4 * vocabulary * len(rows), end, 4 * vocabulary), strict=True))
        ours = [(row, address) for row, address in placed if row]
        choices = self.upload(ours, vocabulary, steps)
        tables = [base + offset for offset in layout.tables[: abi.ROW_COUNTS]]
        launch = self.launch(layout.rows(abi.LOGITS_ROWS, 0)[1], token=base + layout.io[0], sequence=tables)
        for _ in range(steps):
            ready.launch(stream, launch if ours else None)
        whole = [stream.receive(address, 4 * vocabulary) for row, address in placed if not row]
        errors = stream.receive(base + layout.errors, 8 * len(batch.counts))
        sampled, slots = iter(choices()), errors.result().view(np.uint64).tolist()  # the last copy first: one wait
        copies = (download.result().view(np.float32) for download in whole)
        return [next(sampled) if row else next(copies) for row in rows for _ in range(steps)], slots

    def launch(self, most_rows: int, **fed: object) -> KernelLaunch:
        """It serves each `upload` until the sampler's memory grows."""
        own = self._own.address
        params = abi.SAMPLER_LAUNCH.pack(rows=own + ROWS, count=own, aborted=self._aborted, **fed)
        return KernelLaunch(self._kernel, (max(1, most_rows), 1, 1), abi.SAMPLER_THREADS, 0, params)

    def upload(
        self, rows: Sequence[tuple[RowSampling, int]], vocabulary: int, steps: int = 1
    ) -> Callable[[], list[Sampled]]:
        """Takes each row with the address of its logits. Gives a function that waits for the choices of all steps."""
        if not rows:
            return list
        carver, parts, records, tops = Carver(), [], [], []
        carver.take(ROWS + abi.SAMPLING_ROW.size * len(rows))
        for row, _ in rows:
            mask = 0 if row.mask is None else carver.take(row.mask.nbytes)
            recent = carver.take(4 * (len(row.recent) + steps)) if row.penalties else 0
            assert len(row.recent) + steps <= abi.SAMPLER_THREADS and (row.token or 0) < vocabulary
            size = min(row.size or vocabulary, vocabulary)
            ranked = vocabulary if row.ranks_padding else size
            parts.append((mask, recent, size, ranked))
            tops += [min(row.top or 0, ranked)] * steps
        image = np.zeros(carver.used, np.uint8)
        starts = [*accumulate((abi.SAMPLED.size + abi.LIKELY.size * top for top in tops), initial=len(image))]
        downloaded = starts[-1] - carver.take(starts[-1] - len(image))
        # Log-probabilities are of the logits as they were, so only then do a mask and penalties need a copy.
        apart = (row.top is not None and (row.mask is not None or row.penalties) for row, _ in rows)
        copies = [carver.take(4 * vocabulary) if needed else 0 for needed in apart]
        if carver.used > self._own.size:
            self._own = self._memory.allocate(1 << (carver.used - 1).bit_length(), "the sampler")

        base = self._own.address
        for at, ((row, logits), (mask, recent, size, ranked)) in enumerate(zip(rows, parts, strict=True)):
            penalties: tuple[Any, ...] = NO_PENALTIES
            if row.mask is not None:
                put(image, mask, row.mask)
            if x := row.penalties:
                put(image, recent, np.array(row.recent, np.int32))
                table, counts = self._table(x), len(row.recent)
                entries = table.size // abi.PENALTY.size
                penalties = (table.address, base + recent, entries, counts, x.presence, x.frequency, x.repetition)
            records.append((  # in the order of `SAMPLING_ROW`
                *(logits, base + copies[at] if copies[at] else logits, base + starts[at * steps], mask and base + mask),
                *penalties,
                *(row.temperature and 1 / row.temperature, row.top_k if row.top_k < size else 0, row.top_p, row.min_p),
                *(row.position, row.seed, -1 if row.token is None else row.token),
                *(-1 if row.top is None else tops[at * steps], vocabulary, size, ranked, steps > 1),
            ))  # fmt: skip
        put(image, 0, np.array([len(rows)], np.int32))
        put(image, ROWS, np.array(records, abi.SAMPLING_ROW.dtype))
        self._memory.write(self._own.part(0, len(image)), image)
        return partial(self._choices, self._own.part(len(image), downloaded), tops)

    def _choices(self, place: Span, tops: list[int]) -> list[Sampled]:
        data, at, choices = self._memory.read(place), 0, []
        for top in tops:
            fields = np.frombuffer(data, abi.SAMPLED.dtype, 1, at).item()
            likeliest = np.frombuffer(data, abi.LIKELY.dtype, top, at + abi.SAMPLED.size).tolist() if top else []
            choices.append(Sampled._make((*fields, sorted(likeliest, key=lambda x: (-x[1], x[0])))))
            at += abi.SAMPLED.size + abi.LIKELY.size * top
        return choices

    def _table(self, penalties: Penalties) -> Span:
        if (table := self._tables.get(penalties)) is None:
            tokens = np.union1d(penalties.seen, penalties.shifted)
            entries = np.zeros(len(tokens), abi.PENALTY.dtype)
            entries["token"] = tokens
            entries["flags"] = abi.SEEN * np.isin(tokens, penalties.seen)
            entries["flags"] += abi.WRITTEN * np.isin(tokens, penalties.written)
            entries["shift"][tokens.searchsorted(penalties.shifted)] = penalties.shifts
            table = self._memory.holding(entries, "a request's penalties") if len(tokens) else Span(None, 0, 0)
            self._tables[penalties] = table
        return table
