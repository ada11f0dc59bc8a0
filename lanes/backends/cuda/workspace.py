"""The working memory that a lane's batches share, and the launches that are ready in it for each size of batch."""

from __future__ import annotations

from itertools import chain

from lanec.ir.plan import StepPlan

from ..layout import Batch
from ..pool import Span
from .driver import KernelLaunch
from .frames import Binding, Frame, Size
from .graphs import Graph
from .memory import StreamMemory
from .streams import Stream

MOST_FRAMES = 32
ROW_STEP = 64  # above this, capacities are multiples of it; below, powers of two


def size_of(step: str, batch: Batch, time_steps: tuple[int, ...]) -> Size:
    one_each = step == "decode" and bool((batch.counts == 1).all())
    capacity, segments = tuple(map(_bucket, batch.rows)), _bucket(len(batch.counts))
    return Size(step, capacity, segments, tuple(map(_bucket, time_steps)) if one_each else time_steps, one_each)


def _bucket(rows: int) -> int:
    return 1 << (rows - 1).bit_length() if 0 < rows < ROW_STEP else rows + -rows % ROW_STEP


class Ready:
    """A frame at its address. Building a graph costs more than launching a batch, so it is for sizes that recur."""

    def __init__(self, frame: Frame, work: Span, recurs: bool) -> None:
        self.layout, self.work, self.waves = frame.layout, work, frame.launches(work.address)
        self.transforms = frame.transforms(work.address)  # a library's launches, which no graph of ours can hold
        self.sources = frame.sources()
        self._recurs = recurs
        self._graphs: dict[bool, tuple[KernelLaunch | None, Graph]] = {}  # with a last kernel, and without

    def launch(self, stream: Stream, last: KernelLaunch | None = None) -> None:
        """`last` runs after the step's own kernels."""
        if self._recurs and not self.transforms:
            kept = self._graphs.get(last is None)
            if kept is None or kept[0] != last:
                kept = self._graphs[last is None] = last, Graph(stream.device, [*self.waves, [last] if last else []])
            kept[1].launch(stream)
            return
        self._recurs = True
        for number, launch in enumerate(chain(*self.waves, [last] if last else [])):
            stream.launch(launch)
            if number in self.transforms:
                self.transforms[number]()


class Workspace:
    def __init__(self, memory: StreamMemory, binding: Binding) -> None:
        self._memory, self._binding = memory, binding
        self._work: Span | None = None
        self._frames: dict[Size, Ready] = {}  # the most recently used last

    def ready(self, plan: StepPlan, size: Size) -> Ready:
        ready = self._frames.pop(size, None)
        if ready is None:
            frame = Frame(plan, size, self._binding)
            if self._work is None or frame.bytes > self._work.size:
                self._frames.clear()  # their addresses were in the old memory, which is freed first
                self._work = None
                purpose = f"a batch of {max(size.capacity):,} rows (lower `chunk`)"
                self._work = self._memory.allocate(frame.bytes, purpose)
            ready = Ready(frame, self._work, recurs=size.one_each)
            if len(self._frames) >= MOST_FRAMES:
                del self._frames[next(iter(self._frames))]
        self._frames[size] = ready
        return ready
