"""Gives each stored value of a graph a kernel of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

from .. import ops
from ..affine import INT_MAX, MAX_ROWS, Dim, Symbol, at_least_zero, bounds, of
from ..batching.graph import BatchedGraph, Region, Scan, ops_of
from ..batching.inlining import choose_inlined
from ..batching.positions import POSITIONED_STEPS, ROW, position
from ..branches import unmasked
from ..builder import Builder, check_shape
from ..constants import derive
from ..fourier import transform_of
from ..graph import DType, Op, Score, Shape, Tensor, along
from ..interpreter import Constants
from ..job import Job
from ..passes.rewrite import under_views
from .expr import (
    BLOCK,
    ITEM,
    PART,
    Expr,
    Load,
    Loop,
    Nest,
    Position,
    apply,
    as_index,
    coefficient,
    loop_over,
    remember,
    unclamped,
)
from .graph import KernelGraph
from .indexing import Index, Reader
from .kernel import (
    CALLS,
    KEY_BLOCK,
    TIME_STEP,
    Attention,
    Kernel,
    Matmul,
    Member,
    Rows,
    Section,
    Stage,
    Stages,
    TimeLoop,
)

PAIR = (Symbol("#head", 0, INT_MAX), Symbol("#query", -INT_MAX - 1, INT_MAX), Symbol("#key", 0, INT_MAX))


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
        body = stager.kernels(ops_of(node))
        if isinstance(node, Scan):
            kernels.append(Stages(CALLS, tuple(stage for kernel in body for stage in kernel.all_stages()), scan=True))
        elif isinstance(node, Region):
            kernels.append(TimeLoop(CALLS, tuple(replace(kernel, rows=TIME_STEP) for kernel in body)))
        else:
            kernels += body
    return KernelGraph(graph.step, kernels)


class _Space(NamedTuple):
    rows: Rows
    loops: tuple[Loop, ...]
    at: Index


@remember
def _space(shape: Shape, skip: int | None = None, parallel: bool = True) -> _Space:
    """The loops over a shape, but for one axis. A leading row count becomes the kernel's rows, if `parallel`."""
    rows: Rows = CALLS
    loops, at = [], list[Dim]()
    for axis, size in enumerate(shape):
        loop = loop_over(f"#i{axis}", size)
        if axis == skip:
            at.append(0)
        elif not isinstance(size, int) and parallel:
            rows = size
            at.append(of(loop.symbol._replace(name=ROW)))
        else:
            loops.append(loop)
            at.append(of(loop.symbol))
    return _Space(rows, tuple(loops), tuple(at))


class _Stager:
    def __init__(self, graph: BatchedGraph, job: Job) -> None:
        self.job, self.inlined = job, set(graph.inlined)
        self.known: dict[Tensor, Expr | Tensor] = {}
        if graph.step.name in POSITIONED_STEPS:
            self.known[graph.step.params[1]] = Position(position(graph.step.context))
        self.nests: dict[Nest, Nest] = {}
        self.weighted: dict[Tensor, bool] = {}
        self.constants = Constants(_no_weights)

    def kernels(self, body: Sequence[Op]) -> Iterator[Kernel]:
        for op in body:
            if op.output in self.inlined or isinstance(op, ops.Literal | ops.Require) or not op.output.row_size:
                continue
            check_shape(op.output.shape, self.job.target.max_elements, op.origin)
            if isinstance(op, ops.Matmul):
                yield self.matmul(op)
            elif isinstance(op, ops.Attention):
                yield self.attention(op)
            elif isinstance(op, ops.Write):
                yield from self.write(op)
            elif not isinstance(op, ops.Check) or not self.proven(op):
                yield self.plain(op)

    def reader(self, out: Tensor) -> Reader:
        return Reader(out, self.inlined, self.known)

    def stage(self, op: Op, reader: Reader, nest: Nest) -> Stage:
        return Stage(self.nests.setdefault(nest, nest), tuple(reader.slots), op)

    def copy(self, op: Op, x: Tensor, out: Tensor) -> Stages:
        reader, space = self.reader(out), _space(out.shape)
        nest = _store(out, space.loops, space.at, reader.read(x, space.at))
        return Stages(space.rows, (self.stage(op, reader, nest),))

    def proven(self, op: ops.Check) -> bool:
        """Whether a check cannot fail."""
        x = unmasked(op)
        ranking = under_views(x).op
        if isinstance(ranking, ops.TopK | ops.Reduce) and ranking.label in ("top_k", "argmax"):
            low, high = 0, bounds(ranking.x.shape[ranking.axis])[1] - 1
        elif isinstance(value := self.reader(op.output).read(x, _space(x.shape).at), Position):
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
                space, inner = _space(shape, axis), loop_over("#r", x.shape[axis])
                source = along(space.at, axis, of(inner.symbol))
                at, fills = source if isinstance(op, ops.Cumsum) else space.at, tuple[Loop, ...]()
                if isinstance(op, ops.TopK):
                    fills = (loop_over("#f", op.k),)
                    at = along(at, axis, of(fills[0].symbol))
                nest = _store(out, space.loops, at, reader.read(x, source))
                nest = nest._replace(fn=op.label, inner=inner, fills=fills)
            case ops.Matvec(matrix, vector):
                space, inner = _space(shape), loop_over("#r", matrix.shape[-1])
                at, k = space.at, of(inner.symbol)
                value = apply("mul", matrix.dtype, (reader.read(matrix, (*at, k)), reader.read(vector, (*at[:-1], k))))
                nest = _store(out, space.loops, at, value)._replace(fn="sum", inner=inner)
            case ops.Rfft(x):
                space, inner = _space(shape[:-2]), loop_over("#r", x.shape[-1])
                fills = (loop_over("#c", 2), loop_over("#f", shape[-1]))
                at = (*space.at, *(of(fill.symbol) for fill in fills))
                nest = _store(out, space.loops, at, reader.read(x, (*space.at, of(inner.symbol))))
                table = Builder().literal(transform_of(x.shape[-1]).table(), "f32")
                nest = nest._replace(fn="rfft", inner=inner, fills=fills, table=reader.slot(table))
            case ops.Lookup(table, ids):
                space, fill = _space(shape[:-1]), loop_over("#f", shape[-1])
                row = Position(as_index(reader.read(ids, space.at), table.shape[0]))
                nest = _store(out, space.loops, (*space.at, of(fill.symbol)), row)
                nest = nest._replace(fn="lookup", fills=(fill,), table=reader.slot(table))
            case ops.Check(x, low, high):
                space = _space(x.shape)
                nest = _store(out, space.loops, (), reader.read(x, space.at))._replace(fn="check", limits=(low, high))
            case _:
                space = _space(shape)
                nest = _store(out, space.loops, space.at, reader.compute(op, space.at))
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
            copies = {x: self.copy(op, x, _temporary(op, "whole", x.shape, x.dtype)) for x in operands}
            copies = {x: copy for x, copy in copies.items() if stage.out in copy.reads}
            yield from copies.values()
            kernel = self.scatter(op, [copies[x].stages[0].out if x in copies else x for x in operands])
        yield kernel

    def scatter(self, op: ops.Write, operands: Sequence[Tensor], parallel: bool = True) -> Stages:
        value, *ids = operands
        reader, space = self.reader(op.output), _space(value.shape, parallel=parallel)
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
        nest = _store(op.output, loops, at, reader.read(value, space.at))
        return Stages(space.rows, (self.stage(op, reader, nest),))

    def matmul(self, op: ops.Matmul) -> Matmul:
        vector, *ids = (self.copy(op, x, _temporary(op, "input", x.shape, x.dtype)) for x in (op.vector, *op.ids))
        member = Member(op, _temporary(op, "sums", op.output.shape, "f32"))
        section = Section((member,), self.copy(op, member.sums, op.output).stages)
        return Matmul(vector.rows, vector.stages[0], ids[0].stages[0] if ids else None, (section,))

    def attention(self, op: ops.Attention) -> Attention:
        q, keys, values = op.q, op.keys, op.values
        count, heads, features = q.shape
        slots, key_heads, width = values.shape
        assert isinstance(heads, int) and isinstance(key_heads, int) and isinstance(width, int)
        group, lanes = heads // key_heads, self.job.target.vector_width
        query = of(loop_over(ITEM if isinstance(count, int) else ROW, count).symbol)
        key_head, key, in_block = of(loop_over(PART, key_heads).symbol), key_position(slots), _key_loop(slots)
        member, feature, column = loop_over("#i0", group), loop_over("#i1", features), loop_over("#i1", width)
        head = key_head * group + of(member.symbol)

        def fill(x: Tensor, at: Index, loops: Sequence[Loop], shape: Shape = (), most: Dim | None = None) -> Stage:
            out = _temporary(op, "tile", shape or tuple(loop.extent for loop in loops), x.dtype)
            reader = self.reader(out)
            value = reader.read(x, at)
            if most is not None:
                value = apply("minimum", "i32", (value, Position(most)))
            return self.stage(op, reader, _store(out, loops, tuple(of(loop.symbol) for loop in loops), value))

        mixed, reader = _temporary(op, "tile", (group, width), "f32"), self.reader(op.output)
        tile = reader.read(mixed, (of(member.symbol), of(column.symbol)))
        return Attention(
            CALLS if isinstance(count, int) else count,
            op,
            extent=(fill(op.pos, (query,), ()), fill(op.length, (query,), (), most=slots)),
            query=(fill(q, (query, head, of(feature.symbol)), (member, feature)), fill(op.sink, (head,), (member,))),
            keys=fill(keys, (key, key_head, of(feature.symbol)), (feature, in_block), (features, KEY_BLOCK)),
            values=fill(
                values, (key, key_head, of(column.symbol)), (in_block, column), (KEY_BLOCK, -(-width // lanes) * lanes)
            ),
            score=self.score(op, op.score, heads) if op.score else (),
            result=self.stage(op, reader, _store(op.output, (member, column), (query, head, of(column.symbol)), tile)),
        )

    def score(self, op: ops.Attention, body: Score, heads: int) -> tuple[Stage, ...]:
        old, pair, captured = body.params[0], body.params[1:4], body.params[4:]
        symbols = (PAIR[0]._replace(high=heads - 1), *PAIR[1:])
        self.known |= {x: Position(of(symbol)) for x, symbol in zip(pair, symbols, strict=True)}
        self.known |= dict(zip(captured, op.captured, strict=True))
        self.inlined |= choose_inlined(body.ops, [body.result], pair, (), self.job)
        kernels = [*self.kernels(body.ops), self.copy(op, body.result, old)]
        return tuple(stage for kernel in kernels for stage in kernel.all_stages())


def _store(out: Tensor, loops: Sequence[Loop], at: Index, value: Expr) -> Nest:
    return Nest(tuple(loop for loop in loops if loop.extent != 1), Load(0, at, out.dtype), value)


def _is_weighted(x: Tensor, ingredients: list[bool]) -> bool:
    return bool(x.sources) or any(ingredients)


def _no_weights(x: Tensor) -> NoReturn:
    raise AssertionError(f"a plan must not depend on the values of `{x.name}`")


def _temporary(op: Op, purpose: str, shape: Shape, dtype: DType) -> Tensor:
    return Tensor(f"{op.output.name}.{purpose}", shape, dtype, "activation", origin=op.origin)
