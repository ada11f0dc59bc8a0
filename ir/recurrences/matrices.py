"""Builds the `MatrixScan`s that stand for one state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..builder import Builder
from ..graph import Range, Tensor
from ..ops import Concat, broadcast_shapes
from ..passes.rewrite import args_of
from .algebra import arranged, evaluated, merged
from .axes import Axes, Query, decays_of, is_diagonal, queries_of, writes_of
from .ops import Derived, MatrixScan
from .terms import Factor, Labels, Term, labels_in, size_of
from .updates import Read, Update


class Matrices:
    def __init__(self, builder: Builder, update: Update, axes: Axes, initial: Tensor | None) -> None:
        self.builder, self.update, self.axes, self.initial = builder, update, axes, initial
        self.decays, writes = decays_of(update, axes), writes_of(update, axes)
        self.diagonal = any(is_diagonal(terms, axes) for terms in self.decays)
        self.keys = self._joined([self._vectors([x.key.left], x.key.rank, axes.keys) for x in writes])
        self.values = self._joined([self._vectors(x.values, x.key.rank, axes.values) for x in writes])
        probes = [self._vectors(x.probes, x.key.rank, axes.keys) for x in writes]
        self.probes = self._joined(probes) if update.probes else None

    def derived(self, reads: Sequence[Read]) -> Derived:
        """Reads share a scan, unless one waits for another or they sum along different axes."""
        builder, heads = self.builder, self.axes.heads
        scans: dict[tuple[int, Axes], list[Query]] = defaultdict(list)
        for query in queries_of(reads, self.update.labels, self.axes):
            scans[query.read.depth, query.side].append(query)
        sums = {read.x: evaluated(builder, read.rest, read.labels) for read in reads if read.rest}
        for (_, side), queries in scans.items():
            queries.sort(key=lambda query: query.when == "after")
            vectors = defaultdict(list)
            for query in queries:
                vectors[query.when].append(self._vectors([query.product.left], query.product.rank, side.keys))
            result, start = self._scan(side, {when: self._joined(each) for when, each in vectors.items()}), 0
            for read, _, _, (_, (scale, factors), rank), outputs in queries:
                rows = builder.slice(result, len(heads), Range(start, 1, size_of(rank)))
                term = Term(scale, (*factors, Factor(rows, heads + rank + side.values)))
                part = evaluated(builder, [term], outputs)
                sums[read.x] = builder.map("add", sums[read.x], part) if read.x in sums else part
                start += size_of(rank)
        values = {}
        for x, labels, *_ in reads:
            total = sums.get(x) or evaluated(builder, [], labels)
            values[x] = builder.reshape(merged(builder, total, 0, [labels]), x.shape)
        decay = "a diagonal" if self.diagonal else "no" if self.decays[0] == [Term(1, ())] else "a scalar"
        rule = " and a delta rule" if self.probes else ""
        return Derived(f"a matrix with {decay} decay{rule}: matmuls over chunks", values)

    def _scan(self, side: Axes, queries: dict[str, Tensor]) -> Tensor:
        builder, initial = self.builder, self.initial
        keys, values, probes, decays = self.keys, self.values, self.probes, self.decays
        if side != self.axes:  # the transpose has the same recurrence, once it is known what the delta rule writes
            if probes:
                values = builder.map("add", values, self._scan(self.axes, {"before": probes}))
            keys, values, probes = values, keys, None
            decays = decays[::-1] if self.diagonal else decays
        if initial:
            initial = arranged(builder, Factor(initial, self.update.labels), side.heads + side.keys + side.values)
            initial = merged(builder, initial, len(side.heads), [side.keys, side.values])
        operands = {"keys": keys, "values": values, "probes": probes, "initial": initial, **queries}
        operands |= self._decay("key_decay", decays[0], side.keys) | self._decay("value_decay", decays[1], side.values)
        shape = (*(x.size for x in side.heads), sum(x.shape[-2] for x in queries.values()), size_of(side.values))
        return builder.add(MatrixScan.of(operands, shape, "f32"))

    def _decay(self, name: str, terms: Sequence[Term], labels: Labels) -> dict[str, Tensor]:
        labels = labels if is_diagonal(terms, self.axes) else ()
        match terms:
            case [Term(1, ())]:
                return {}
            case [Term(1, factors)] if all(args_of(x.x, "exp") for x in factors):
                logs = [Term(-1 if x.inverse else 1, (Factor(args_of(x.x, "exp")[0], x.labels),)) for x in factors]
                if set(labels_in(factors)) <= set(self.update.labels):
                    return {f"log_{name}": self._vectors(logs, (), labels)}
        return {name: self._vectors(terms, (), labels)}

    def _vectors(self, terms: Sequence[Term], rank: Labels, labels: Labels) -> Tensor:
        """[*heads, rank, labels]"""
        heads = self.axes.heads
        return merged(self.builder, evaluated(self.builder, terms, heads + rank + labels), len(heads), [rank, labels])

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        heads = broadcast_shapes(*(x.shape[:-2] for x in parts))
        spread = tuple(self.builder.broadcast(x, (*heads, *x.shape[-2:])) for x in parts)
        return self.builder.add(Concat(spread, len(heads))) if len(parts) > 1 else parts[0]
