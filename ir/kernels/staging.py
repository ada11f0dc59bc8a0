"""Gives each stored value of a graph a kernel of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

from .. import ops
from ..affine import INT_MAX, MAX_ROWS, Dim, Symbol, at_least_zero, bounds, least, nominal, of
from ..batching.accesses import keys_seen
from ..batching.graph import BatchedGraph, Region, Scan, ops_of
from ..batching.inlining import choose_inlined
from ..batching.ops import Ring
from ..batching.positions import ROW, always_equal, at_most, find_positions, is_positioned, position
from ..batching.whole_reads import WholeReads
from ..branches import unmasked
from ..builder import Builder, check_shape
from ..constants import derive
from ..formats import KEY_BLOCK
from ..fourier import transform_of
from ..graph import Op, Score, Shape, Tensor, along, reachable
from ..interpreter import Constants
from ..job import Job
from ..passes.rewrite import under_views
from .expr import (
    BLOCK,
    ITEM,
    PART,
    Expr,
    Loop,
    Nest,
    Position,
    apply,
    as_index,
    coefficient,
    loop_over,
    unclamped,
)
from .graph import KernelGraph
from .indexing import Index, Reader
from .kernel import (
    CALLS,
    TIME_STEP,
    Attention,
    Kernel,
    Matmul,
    Member,
    Section,
    Stage,
    Stages,
    TimeLoop,
)
from .nests import space_of, store, temporary
from .sweeps import TileReader, sweep_kernel

HEAD, QUERY, KEY = Symbol("#head", 0, INT_MAX), Symbol("#query", -INT_MAX - 1, INT_MAX), Symbol("#key", 0, INT_MAX)

Change = Callable[[Expr], Expr]


def key_position(keys: Dim) -> Dim:
    """The index along the keys' first axis, inside attention's `keys` and `values` stages."""
    return of(Symbol(BLOCK, 0, (max(1, bounds(keys)[1]) - 1) // KEY_BLOCK)) * KEY_BLOCK + of(_key_loop(keys).symbol)


def _key_loop(keys: Dim) -> Loop:
    if isinstance(keys, int) and (keys <= KEY_BLOCK or keys % KEY_BLOCK == 0):
        return loop_over("#p", min(keys, KEY_BLOCK))
    beyond = at_least_zero((of(Symbol(BLOCK, 0, MAX_ROWS)) + 1) * KEY_BLOCK - keys)
    return loop_over("#p", KEY_BLOCK - beyond)


def to_kernels(graph: BatchedGraph, job: Job) -> KernelGraph:
    stager, kernels = _Stager(graph, job), list[Kernel]()
    for node in graph.nodes:
        body = stager.kernels(ops_of(node), isinstance(node, Scan))
        if isinstance(node, Scan):
            kernels.append(Stages(CALLS, tuple(stage for kernel in body for stage in kernel.all_stages()), scan=True))
        elif isinstance(node, Region):
            kernels.append(TimeLoop(CALLS, tuple(replace(kernel, rows=TIME_STEP) for kernel in body)))
        else:
            kernels += body
    return KernelGraph(graph.step, kernels)


class _Stager:
    def __init__(self, graph: BatchedGraph, job: Job) -> None:
        self.graph, self.job, self.inlined = graph, job, set(graph.inlined)
        self.known: dict[Tensor, Expr | Tensor] = {}
        if is_positioned(graph.step):
            self.known[graph.step.params[1]] = Position(position(graph.step.context))
        self.positions, self.whole_reads = find_positions(graph.step), WholeReads(graph, job)
        self.nests: dict[Nest, Nest] = {}
        self.weighted: dict[Tensor, bool] = {}
        self.constants = Constants(_no_weights)

    def kernels(self, body: Sequence[Op], in_scan: bool = False) -> Iterator[Kernel]:
        for op in body:
            if op.output in self.inlined or isinstance(op, ops.Literal | ops.Require) or not op.output.row_size:
                continue
            check_shape(op.output.shape, self.job.target.max_elements, op.origin)
            if isinstance(op, ops.Check) and self.proven(op):
                continue
            self.whole_reads.note(op)
            if isinstance(op, ops.Matmul):
                yield self.matmul(op)
            elif isinstance(op, ops.Attention):
                yield self.attention(op)
            elif isinstance(op, ops.Write):
                yield from self.write(op)
            elif isinstance(op, ops.Sweep):
                yield sweep_kernel(op, partial(TileReader, op, self.graph, self.inlined, self.known), split=not in_scan)
            elif op.output in self.graph.chosen:
                yield TileReader(op, self.graph, self.inlined, self.known).chosen()
            else:
                yield self.plain(op)

    def reader(self, out: Tensor) -> Reader:
        return Reader(out, self.inlined, self.known)

    def stage(self, op: Op, reader: Reader, nest: Nest) -> Stage:
        return Stage(self.nests.setdefault(nest, nest), tuple(reader.slots), op, reader.looks_back)

    def copy(self, op: Op, x: Tensor, out: Tensor) -> Stages:
        reader, space = self.reader(out), space_of(out.shape)
        nest = store(out, space.loops, space.at, reader.read(x, space.at))
        return Stages(space.rows, (self.stage(op, reader, nest),))

    def proven(self, op: ops.Check) -> bool:
        """Whether a check cannot fail."""
        x = unmasked(op)
        ranking = under_views(x).op
        if isinstance(ranking, ops.TopK | ops.Reduce) and ranking.label in ("top_k", "argmax"):
            low, high = 0, bounds(ranking.x.shape[ranking.axis])[1] - 1
        elif isinstance(value := self.reader(op.output).read(x, space_of(x.shape).at), Position):
            low, high = bounds(value.value)
        elif x.role == "constant" and x.row_size and not derive(x, self.weighted, _is_weighted):
            values = self.constants[x]
            self.constants.forget_large()
            low, high = int(values.min()), int(values.max())
        else:
            return False
        return not x.row_size or (op.low <= low and high <= op.high)

    def plain(self, op: Op) -> Stages:
        out, shape, reader = op.output, op.output.shape, self.reader(op.output)
        match op:
            case ops.Reduce(x, _, axis) | ops.Cumsum(x, axis) | ops.TopK(x, _, axis):
                space, inner = space_of(shape, axis), loop_over("#r", x.shape[axis])
                source = along(space.at, axis, of(inner.symbol))
                at, fills = source if isinstance(op, ops.Cumsum) else space.at, tuple[Loop, ...]()
                if isinstance(op, ops.TopK):
                    fills = (loop_over("#f", op.k),)
                    at = along(at, axis, of(fills[0].symbol))
                nest = store(out, space.loops, at, reader.read(x, source))
                nest = nest._replace(fn=op.label, inner=inner, fills=fills)
            case ops.Matvec(matrix, vector):
                space, inner = space_of(shape), loop_over("#r", matrix.shape[-1])
                at, k = space.at, of(inner.symbol)
                value = apply("mul", matrix.dtype, (reader.read(matrix, (*at, k)), reader.read(vector, (*at[:-1], k))))
                nest = store(out, space.loops, at, value)._replace(fn="sum", inner=inner)
            case ops.Rfft(x):
                space, inner = space_of(shape[:-2]), loop_over("#r", x.shape[-1])
                fills = (loop_over("#c", 2), loop_over("#f", shape[-1]))
                at = (*space.at, *(of(fill.symbol) for fill in fills))
                nest = store(out, space.loops, at, reader.read(x, (*space.at, of(inner.symbol))))
                table = Builder().literal(transform_of(x.shape[-1]).table(), "f32")
                nest = nest._replace(fn="rfft", inner=inner, fills=fills, table=reader.slot(table))
            case ops.Lookup(table, ids):
                space, fill = space_of(shape[:-1]), loop_over("#f", shape[-1])
                row = Position(as_index(reader.read(ids, space.at), table.shape[0]))
                nest = store(out, space.loops, (*space.at, of(fill.symbol)), row)
                nest = nest._replace(fn="lookup", fills=(fill,), table=reader.slot(table))
            case ops.Check(x, low, high):
                space = space_of(x.shape)
                nest = store(out, space.loops, (), reader.read(x, space.at))._replace(fn="check", limits=(low, high))
            case _:
                space = space_of(shape)
                nest = store(out, space.loops, space.at, reader.compute(op, space.at))
        return Stages(space.rows, (self.stage(op, reader, nest),))

    def write(self, op: ops.Write) -> Iterator[Kernel]:
        """In place if each element depends on no other element of the same tensor; else through copies."""
        operands = (op.value, *op.ids)
        if not op.value.row_size:
            return
        kernel = self.scatter(op, operands)
        (stage,) = kernel.stages
        serial = any(loop.serial for loop in stage.nest.loops)
        if any(serial or load.at != stage.nest.out.at for load in stage.loads_of(stage.out)):
            copies = {x: self.copy(op, x, temporary(op, "whole", x.shape, x.dtype)) for x in operands}
            copies = {x: copy for x, copy in copies.items() if stage.out in copy.reads}
            yield from copies.values()
            kernel = self.scatter(op, [copies[x].stages[0].out if x in copies else x for x in operands])
        yield kernel

    def scatter(self, op: ops.Write, operands: Sequence[Tensor], parallel: bool = True) -> Stages:
        value, *ids = operands
        reader, space = self.reader(op.output), space_of(value.shape, parallel=parallel)
        rank = len(value.shape) - sum(part is not None for part in op.index)  # of the ids
        pending, ranged = iter(ids), iter(space.at[rank:])
        at = tuple(
            as_index(reader.read(next(pending), space.at[:rank]), size)
            if part is None
            else part.start + next(ranged) * part.step
            for part, size in zip(op.index, op.output.shape, strict=True)
        )
        choosers = [i.terms[0][0].name for i in space.at[:rank] if not isinstance(i, int)]  # type: ignore[union-attr]
        distinct = not choosers or (len(choosers) == 1 and any(coefficient(unclamped(i), choosers[0]) for i in at))
        if not distinct and space.rows != CALLS:
            return self.scatter(op, operands, parallel=False)
        loops = [loop._replace(serial=not distinct and loop.symbol.name in choosers) for loop in space.loops]
        nest = store(op.output, loops, at, reader.read(value, space.at))
        return Stages(space.rows, (self.stage(op, reader, nest),))

    def matmul(self, op: ops.Matmul) -> Matmul:
        vector, *ids = (self.copy(op, x, temporary(op, "input", x.shape, x.dtype)) for x in (op.vector, *op.ids))
        member = Member(op, temporary(op, "sums", op.output.shape, "f32"))
        section = Section((member,), self.copy(op, member.sums, op.output).stages)
        return Matmul(vector.rows, vector.stages[0], ids[0].stages[0] if ids else None, (section,))

    def attention(self, op: ops.Attention) -> Attention:
        q, keys, values = op.q, op.keys, op.values
        count, heads, features = q.shape
        slots, key_heads, width = values.shape
        assert isinstance(heads, int) and isinstance(key_heads, int) and isinstance(width, int)
        group, lanes = heads // key_heads, self.job.target.vector_width
        query = of(loop_over(ITEM if isinstance(count, int) else ROW, count).symbol)
        shift, newest = self.ring_order(op) or (None, 0)
        span = slots if shift is None else -(-(self.graph.step.context + shift) // KEY_BLOCK) * KEY_BLOCK
        key_head, key, in_block = of(loop_over(PART, key_heads).symbol), key_position(span), _key_loop(span)
        written, key = (None, key) if shift is None else (key - shift, key % nominal(slots))
        member, feature, column = loop_over("#i0", group), loop_over("#i1", features), loop_over("#i1", width)
        head = key_head * group + of(member.symbol)

        def fill(x: Tensor, at: Index, loops: Sequence[Loop], shape: Shape = (), then: Change = lambda x: x) -> Stage:
            out = temporary(op, "tile", shape or tuple(loop.extent for loop in loops), x.dtype)
            reader = self.reader(out)
            reader.key = written
            value = then(reader.read(x, at))
            return self.stage(op, reader, store(out, loops, tuple(of(loop.symbol) for loop in loops), value))

        ends: list[Change] = [lambda pos: pos, lambda length: apply("minimum", "i32", (length, Position(slots)))]
        if shift is not None:
            ends = [lambda _: Position(newest), lambda _: Position(span)]

        mixed, reader = temporary(op, "tile", (group, width), "f32"), self.reader(op.output)
        tile = reader.read(mixed, (of(member.symbol), of(column.symbol)))
        return Attention(
            CALLS if isinstance(count, int) else count,
            op,
            causal=op.causal or shift is not None,
            window=op.window if shift is None else nominal(slots),
            extent=(fill(op.pos, (query,), (), then=ends[0]), fill(op.length, (query,), (), then=ends[1])),
            query=(fill(q, (query, head, of(feature.symbol)), (member, feature)), fill(op.sink, (head,), (member,))),
            keys=fill(keys, (key, key_head, of(feature.symbol)), (feature, in_block), (features, KEY_BLOCK)),
            values=fill(
                values, (key, key_head, of(column.symbol)), (in_block, column), (KEY_BLOCK, -(-width // lanes) * lanes)
            ),
            score=self.score(op, op.score, heads, None if shift is None else nominal(span)) if op.score else (),
            result=self.stage(op, reader, store(op.output, (member, column), (query, head, of(column.symbol)), tile)),
        )

    def ring_order(self, op: ops.Attention) -> tuple[int, Dim] | None:
        """Attention takes a ring's rows in the order in which they were written, so that a batch's rows share them.

        The key written at `pos` then has the index `pos + shift`. Gives that shift, and the index of the last key.
        None if the keys are no ring, or the query sees only some of them.
        """
        size, (first, last) = nominal(op.keys.shape[0]), keys_seen(op, self.positions)
        behind = reachable(op.attended, lambda x: x.op.inputs if x.op and x in self.inlined else ())
        rings = {(x.shape[0], x.op.lag) for x in behind if isinstance(x.op, Ring)}
        known = op.q.shape[0] == 1 and op.pos in self.positions and op.length in self.positions
        if len(rings) != 1 or not known or first is not None or op.window:
            return None
        ((rows, lag),) = rings
        newest = position(self.graph.step.context) - lag
        if rows == size and (last is None or at_most(size - 1, last)):
            return size, newest + size
        as_it_fills = last is not None and always_equal(least(last, size - 1), least(newest, size - 1))
        return (0, newest) if rows == size and as_it_fills else None

    def score(self, op: ops.Attention, body: Score, heads: int, ring_span: int | None) -> tuple[Stage, ...]:
        old, pair, captured = body.params[0], body.params[1:4], body.params[4:]
        slots, own = bounds(op.keys.shape[0])[1], self.positions.get(op.pos) if op.q.shape[0] == 1 else None
        key = of(KEY._replace(high=max(1, (ring_span or slots) - 1)))
        indices = (
            of(HEAD._replace(high=heads - 1)),
            of(QUERY) if own is None else own,
            key % slots if ring_span else key,
        )
        self.known |= {x: Position(index) for x, index in zip(pair, indices, strict=True)}
        self.known |= dict(zip(captured, op.captured, strict=True))
        self.inlined |= choose_inlined(body.ops, [body.result], pair, (), self.job)[0]
        kernels = [*self.kernels(body.ops), self.copy(op, body.result, old)]
        return tuple(stage for kernel in kernels for stage in kernel.all_stages())


def _is_weighted(x: Tensor, ingredients: list[bool]) -> bool:
    return bool(x.sources) or any(ingredients)


def _no_weights(x: Tensor) -> NoReturn:
    raise AssertionError(f"a plan must not depend on the values of `{x.name}`")
