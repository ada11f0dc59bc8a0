"""Stages for what reads streamed values. Each such value is computed where it is read, for just the indices needed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count

from .. import ops
from ..affine import Dim, Symbol, bounds, least, most, nominal, of
from ..batching.graph import BatchedGraph
from ..batching.positions import extremes
from ..formats import KEY_BLOCK
from ..graph import DType, Op, Tensor, along
from .expr import (
    BLOCK,
    PART,
    Apply,
    Const,
    Expr,
    Load,
    Loop,
    Nest,
    Position,
    Substitution,
    apply,
    as_index,
    coefficient,
    constant,
    dtype_of,
    loads,
    loop_over,
    symbols,
)
from .indexing import Index, Reader
from .kernel import CALLS, Stage, Stages, ranking_words
from .nests import space_of, store, temporary
from .tiling import PART_WORK

JOINS = {"sum": "add", "max": "maximum", "min": "minimum"}
WORTH_A_COPY = 4  # times that a reduction reads each element of a cache's block

MOST_PARTS, LANES = 32, 16

KEY = loop_over("#p", KEY_BLOCK)


def sweep_kernel(op: ops.Sweep, new_reader: Callable[[], TileReader], split: bool) -> Stages:
    """It is split along its first other axis. Each task repeats the tiles that lack it, so they must be cheap."""
    whole = new_reader().sweep(op, 1)
    axis = next((loop for loop in space_of(op.rest.shape).loops if loop.extent != 1), None)
    if not split or axis is None:
        return whole
    nests = [stage.nest for stage in whole.stages]
    repeated, total = (sum(x.work for x in nests if every or axis not in x.loops) for every in (False, True))
    size = nominal(axis.extent)
    width = LANES if len(nests[0].loops) == 1 and size >= 4 * LANES else 1  # it may be the axis of the vectors
    limit = min(MOST_PARTS, size // width, total // max(PART_WORK, 4 * repeated))
    parts = next((parts for parts in range(limit, 1, -1) if size % (parts * width) == 0), 1)
    return replace(new_reader().sweep(op, parts) if parts > 1 else whole, parts=parts)


class TileReader(Reader):
    """Builds all the stages of one kernel. Reading a streamed value adds a stage that computes a tile of it."""

    def __init__(self, op: Op, graph: BatchedGraph, inlined: Collection[Tensor], known: Mapping[Tensor, Expr | Tensor]):
        super().__init__(op.output, inlined, known)
        self._op, self._graph = op, graph
        self._nests: list[tuple[Nest, Op]] = []
        self._tiles: dict[tuple[Tensor, Index], Load] = {}
        self._ends: list[Substitution] = []  # of the key's index, by the first and the last that are swept
        self._reductions = count()
        self._scope: tuple[Loop, ...] = ()  # the loops around what is being read
        self._blocks: tuple[Dim, Dim] | None = None

    def chosen(self) -> Stages:
        """The kernel of a gather or a slice."""
        space = space_of(self._op.output.shape)
        self._scope = space.loops
        self._add(store(self._op.output, space.loops, space.at, self.compute(self._op, space.at)))
        return replace(self._kernel(), rows=space.rows)

    def sweep(self, op: ops.Sweep, parts: int) -> Stages:
        space, size = space_of(op.rest.shape, op.axis), bounds(op.x.shape[op.axis])[1]
        loops, at = tuple(loop for loop in space.loops if loop.extent != 1), space.at
        if parts > 1:
            own = loop_over(loops[0].symbol.name, loops[0].extent // parts)
            start = of(loop_over(PART, parts).symbol) * nominal(own.extent)
            at = tuple(map(Substitution({own.symbol.name: start + of(own.symbol)}).index, at))
            loops = (own, *loops[1:]) if own.extent != 1 else loops[1:]
        self._scope, out = loops, op.output
        rest = self.read(op.rest, at)

        def offer_outside(first: Dim, end: Dim, k: int) -> None:
            """Of those equal elements, only the first can win."""
            if (others := least(end - first, k)) != 0:
                self._add(Nest(loops, ranking, rest, "offer", loop_over("#r", others), k=k, first_id=first))

        if op.k:
            best = self._local((*loops, loop_over("#w", ranking_words(op.k))), "i32")
            ranking, header = best._replace(at=(*best.at[:-1], 0)), loop_over("#w", 4)
            self._add(Nest((*loops, header), best._replace(at=(*best.at[:-1], of(header.symbol))), constant(0, "i32")))
            offer_outside(0, op.first, op.k)
        else:
            self._add(store(out, loops, at, rest))

        base = of(Symbol(BLOCK, 0, (size - 1) // KEY_BLOCK)) * KEY_BLOCK
        skipped = most(op.first - base, 0)
        inner = loop_over("#r", least(op.end - base, KEY_BLOCK) - skipped)
        self._scope, self._blocks = (*loops, KEY), (op.first // KEY_BLOCK, (op.end + KEY_BLOCK - 1) // KEY_BLOCK)
        self._ends = [Substitution({BLOCK: 0, KEY.symbol.name: key}) for key in (op.first, op.end - 1)]
        term = self._term(self.read(op.x, along(at, op.axis, base + of(KEY.symbol))), (KEY, *loops))
        term = Substitution({KEY.symbol.name: skipped + of(inner.symbol)}).expr(term)
        if not op.k:
            part, total = self._local(loops, out.dtype), Load(0, at, out.dtype)
            self._add(Nest(loops, part, term, op.fn, inner))
            self._add(Nest(loops, total, apply(JOINS[op.fn], out.dtype, (total, part))))
            return self._kernel()

        self._add(Nest(loops, ranking, term, "offer", inner, k=op.k, first_id=base + skipped))
        self._blocks = None
        offer_outside(op.end, size, op.k)
        part_, rank = loop_over("#c", 2), loop_over("#f", op.k)
        place = Load(0, (of(part_.symbol), *along(at, op.axis, of(rank.symbol))), out.dtype)
        self._add(Nest(loops, place, ranking, "ranked", fills=(part_, rank), k=op.k))
        return self._kernel()

    def read(self, x: Tensor, at: Index) -> Expr:
        if x in self._graph.streamed and x.row_size:
            at = tuple(0 if size == 1 else i for size, i in zip(x.shape, at[len(at) - len(x.shape) :], strict=True))
            if (x, at) not in self._tiles:
                self._tiles[x, at] = self._tile(x, at)
            return self._tiles[x, at]
        value = super().read(x, at)
        if x in self._inlined or not isinstance(value, Load):
            return value
        # A tile may reach past the end of an axis. Pages hold whole blocks of keys, and other reads are clamped.
        sizes = list(x.shape)
        if x.storage.role == "state" and self._graph.state[x.storage].paged:
            sizes[0] += -sizes[0] % KEY_BLOCK
        return value._replace(at=tuple(as_index(Position(i), size) for i, size in zip(value.at, sizes, strict=True)))

    def compute(self, op: Op, at: Index) -> Expr:
        """Without the masks that come out the same for every key that is swept."""
        value = super().compute(op, at)
        if not isinstance(value, Apply) or not self._blocks:
            return value
        match value.fn, value.args:
            case ("lt" | "le", (Position(left), Position(right))):
                excess = left - right - (value.fn == "le")
                step = coefficient(excess, KEY.symbol.name)
                if step is not None and coefficient(excess, BLOCK) == step * KEY_BLOCK:
                    ends = [end for each in self._ends for end in extremes(each.index(excess))]
                    return constant(max(ends) < 0, "bool") if max(ends) < 0 or min(ends) >= 0 else value
            case ("where", (Const(holds), chosen, other)):
                return chosen if holds else other
            case ("and" | "or", (Const(holds) as known, other) | (other, Const(holds) as known)):
                return other if bool(holds) == (value.fn == "and") else known
        return value

    def _tile(self, x: Tensor, at: Index) -> Load:
        op, outer = x.op, self._scope
        assert op is not None
        loops = _keys_last(_loops_in(Load(0, at, x.dtype), outer))
        if isinstance(op, ops.Cumsum):
            return self._running_sum(op, at, loops)
        inner, fn = None, ""
        if isinstance(op, ops.Reduce | ops.Matvec):
            size = op.x.shape[op.axis] if isinstance(op, ops.Reduce) else op.vector.shape[-1]
            inner, fn = loop_over(f"#r{next(self._reductions)}", size), "sum"
        self._scope = (*loops, inner) if inner else loops
        if inner is None:
            value = self.compute(op, at)
        elif isinstance(op, ops.Reduce):
            value, fn = self.read(op.x, along(at, op.axis, of(inner.symbol))), op.fn
        else:
            assert isinstance(op, ops.Matvec)
            k = of(inner.symbol)
            value = apply("mul", x.dtype, (self.read(op.matrix, (*at, k)), self.read(op.vector, (*at[:-1], k))))
        value, self._scope = self._term(value, _keys_last(self._scope)) if inner else value, outer
        tile = self._local(loops, x.dtype)
        self._add(Nest(loops, tile, value, fn, inner), op)
        return tile

    def _running_sum(self, op: ops.Cumsum, at: Index, loops: tuple[Loop, ...]) -> Load:
        """Each block goes on from the total of those before."""
        outer, self._scope, dtype = self._scope, loops, op.output.dtype
        value, others, self._scope = self.read(op.x, at), loops[:-1], outer
        before, within, tile = (self._local(each, dtype) for each in (others, loops, loops))
        self._nests.insert(0, (Nest(others, before, constant(0, dtype)), op))
        self._add(Nest(others, within, value, "cumsum", KEY), op)
        self._add(Nest(loops, tile, apply("add", dtype, (before, within))), op)
        self._add(Nest(others, before, tile._replace(at=(*tile.at[:-1], KEY_BLOCK - 1))), op)
        return tile

    def _term(self, value: Expr, loops: Sequence[Loop]) -> Expr:
        """What a reduction takes. A factor that it reads often is first copied, widened and in the order of `loops`."""
        if not isinstance(value, Apply) or value.fn != "mul":
            return value
        factors = []
        for factor in value.args:
            own = _loops_in(factor, loops)
            uses = Nest(tuple(loop for loop in loops if loop not in own), Load(0, (), "f32"), factor).work
            plain = isinstance(factor, Load) and (factor in self._tiles.values() or uses < WORTH_A_COPY)
            if KEY in own and uses > 1 and not plain:
                tile = self._local(own, dtype_of(factor))
                self._add(Nest(own, tile, factor))
                factor = tile
            factors.append(factor)
        return value._replace(args=tuple(factors))

    def _local(self, loops: Sequence[Loop], dtype: DType) -> Load:
        x = temporary(self._op, f"tile{len(self.slots)}", tuple(loop.extent for loop in loops), dtype)
        return Load(self.slot(x), tuple(of(loop.symbol) for loop in loops), dtype)

    def _add(self, nest: Nest, op: Op | None = None) -> None:
        self._nests.append((nest._replace(blocks=self._blocks), op or self._op))

    def _kernel(self) -> Stages:
        tensors, stages = list(self.slots), []
        for nest, op in self._nests:
            own = {slot: n for n, slot in enumerate(dict.fromkeys(x.slot for x in (nest.out, *loads(nest))))}
            nest = Substitution({}, lambda x, own=own: x._replace(slot=own[x.slot])).nest(nest)  # type: ignore[misc]
            stages.append(Stage(nest, tuple(tensors[slot] for slot in own), op, looks_back=True))
        return Stages(CALLS, tuple(stages))


def _loops_in(value: Expr, loops: Sequence[Loop]) -> tuple[Loop, ...]:
    names = symbols(value)
    return tuple(loop for loop in loops if loop.symbol.name in names)


def _keys_last(loops: Sequence[Loop]) -> tuple[Loop, ...]:
    return tuple(sorted(loops, key=lambda loop: loop == KEY))
