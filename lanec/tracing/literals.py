"""The numbers and arrays in a trace. One that differs from an earlier trace's is fed to the code from then on."""

from __future__ import annotations

from collections.abc import Sequence

from lanec.ir.ops import Literal
from lanec.lang.trace.recording import Recording, signature_of
from lanec.lang.trace.traced import Traced

SMALL = 4096  # bytes


class Literals:
    def __init__(self, recording: Recording, outputs: Sequence[Traced]) -> None:
        self.structure = signature_of(recording.graph([x.tensor for x in outputs]), literals=False)
        self._data = [op.data for op in recording.emitter.ops if isinstance(op, Literal)]
        self._fed: set[int] = set()
        self.size = sum(map(len, self._data))

    def feed_changed(self, recording: Recording, own: Literals | None, other: Literals | None) -> None:
        """`own` has this signature. Large arrays that differ from `other`'s are taken for weights, and stay packed."""
        if own and own.structure == self.structure:
            self._fed = self._changed(own)
        elif other:
            self._fed = {at for at in self._changed(other) if len(self._data[at]) <= SMALL}
        ops = [op for op in recording.emitter.ops if isinstance(op, Literal)]
        recording.feed_literals([ops[at] for at in sorted(self._fed)])

    def _changed(self, earlier: Literals) -> set[int]:
        pairs = zip(self._data, earlier._data, strict=True)
        return earlier._fed | {at for at, (new, old) in enumerate(pairs) if new != old}
