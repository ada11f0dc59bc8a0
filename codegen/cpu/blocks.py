"""Prints a block of loop nests as the body of a C function."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from lanec.ir.affine import nominal, of
from lanec.ir.fourier import transform_of
from lanec.ir.kernels.code import Block, Buffer
from lanec.ir.kernels.expr import Apply, Expr, Loop, Nest, dtype_of, nest_symbols, symbols
from lanec.ir.kernels.storage import aligned

from ..expressions import ELEMENT_TYPES, VALUE_TYPES, Expressions, variable
from ..fourier import BUFFERS, calls_for
from ..printing import Lines, identity, indented, scoped
from .loops import (
    LANES,
    bypasses_cache,
    decided,
    holds_totals,
    in_register_tiles,
    invariants,
    next_inputs,
    row_extents,
    steady_test,
    update_within,
    with_long_runs,
)

MOST_BRANCHES = 3  # nested choices that leave a nest; each may double its code
ROWS_AHEAD = 2
STACK_BYTES = 16 << 10  # for a block's tiles; the rest come from the thread's scratch memory

SUPPLIED = {
    "#pos": "site->row->pos",
    "#start": "segment->pos",
    "#calls": "segment->counts[LC_CALLS]",
    "#row": "site->row->index",
    "#item": "site->item",
    "#part": "site->part",
    "#block": "site->block",
    "#head": "site->head",
    "#query": "site->query",
}


def _each_total(chain: str, lane: str, lines: Lines) -> Lines:
    return [f"LC_EACH_TOTAL({chain}, {lane}, {{", *indented(lines), "})"]


class BlockPrinter(Expressions):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.scratch_bytes = 0
        self._stack_bytes = 0
        self._named: dict[Expr, str] = {}  # values that are at hand in a variable

    def preamble(self, skip: Sequence[str] = ()) -> Lines:
        """The indices that the driver supplies, and a variable for each buffer outside the spaces in `skip`."""
        used = {name for nest in self.block.nests for name in nest_symbols(nest)}
        lines = ["const lc_segment *const segment = site->row->segment;"]
        lines += [f"const int64_t {name[1:]} = {source};" for name, source in SUPPLIED.items() if name in used]
        return lines + [self._declare(slot, x) for slot, x in enumerate(self.block.buffers) if x.space not in skip]

    def body(self, strided: bool = False) -> Lines:
        """A `strided` block takes a little of one row after another, which no hardware would fetch ahead."""
        fetches = [
            f"lc_fetch(&{self.element(first)} + {ROWS_AHEAD * self.block.buffers[first.slot].stride}, {count});"
            for first, count in (row_extents(self.block) if strided else {}).items()
        ]
        return self.preamble() + fetches + self._nests()

    def score_body(self) -> Lines:
        """Runs the block for each key. Its port is that key's score."""
        own = [self._declare(slot, x) for slot, x in enumerate(self.block.buffers) if x.space == "local"]
        simple = not self.scratch_bytes and all(nest.fn != "check" and not nest.loops for nest in self.block.nests)
        body = ["float *const b0 = scores + (key - first);", *own, *self._nests()]
        return [
            *self.preamble(skip=("port", "local")),
            "float *const scores = site->ports[0];",
            "const int64_t first = site->first, end = site->end;",
            *scoped(f"{'LC_SIMD ' * simple}for (int64_t key = first; key < end; key++)", body),
        ]

    def _declare(self, slot: int, buffer: Buffer) -> str:
        kind, argument = ELEMENT_TYPES[buffer.element], f"site->args[{buffer.number}]"
        own = "site->row->out" if buffer.space == "result" else "site->row->call"
        row = f"(int64_t){f'segment->starts[{buffer.domain}]' if buffer.domain else own} * {buffer.stride}"
        match buffer.space:
            case "local":
                return self._array(kind, f"b{slot}", buffer.stride)
            case "page" | "check":
                return f"const int64_t b{slot} = {argument};"
            case "matrix":
                return f"const lc_matrix *const b{slot} = site->step->matrices + {argument};"
            case "port":
                address = f"site->ports[{buffer.number}]"
            case "constant":
                address = f"({kind} *)(site->step->constants + {argument})"
            case "state":
                address = f"({kind} *)(segment->dense + {argument})"
            case "activation":
                arena = f"site->arenas[{buffer.domain}]"
                address = f"({kind} *)({arena}.base + {argument} * {arena}.rows) + {row}"
            case _:
                address = f"({kind} *)site->io[{argument}] + {row}"
        return f"{kind} *const b{slot} = {address};"

    def _array(self, kind: str, name: str, size: int) -> str:
        size_bytes = aligned(size * (8 if kind in ("double", "int64_t") else 4))
        if self._stack_bytes + size_bytes <= STACK_BYTES:
            self._stack_bytes += size_bytes
            return f"{kind} {name}[{max(1, size)}];"
        self.scratch_bytes += size_bytes
        return f"{kind} *const {name} = ({kind} *)(site->locals + {self.scratch_bytes - size_bytes});"

    def value(self, expr: Expr) -> str:
        return self._named[expr] if self._named and expr in self._named else super().value(expr)

    def _nests(self) -> Lines:
        return self.swept(self._in_order)

    def _in_order(self, nests: Sequence[Nest]) -> Lines:
        lines, pending = [], list(nests)
        while pending:
            nest = pending.pop(0)
            whole = self.block.buffers[nest.out.slot].element == "f32"
            if whole and pending and (update := update_within(nest, pending[0])):
                lines += self._reduce_across(pending.pop(0), update)
            else:
                lines += self._branches(nest, MOST_BRANCHES)
        return lines

    def _branches(self, nest: Nest, depth: int) -> Lines:
        """A choice that is the same in every iteration is made before the loops, which can then be vectorised."""
        test = steady_test(nest) if depth and nest.loops and not nest.fn else None
        if test is None:
            return self._nest(nest)
        below, above = (nest._replace(value=decided(nest.value, test, side)) for side in (True, False))
        return [
            *scoped(f"if ({self.index(test)} < 0)", self._branches(below, depth - 1)),
            *scoped("else", self._branches(above, depth - 1)),
        ]

    def _nest(self, nest: Nest) -> Lines:
        if not nest.fn and bypasses_cache(nest, self.block):
            return self._streamed(nest)
        if not nest.fn:
            nest = with_long_runs(nest)
            return self._loops(nest.loops, [self.store(nest.out, nest.value)], simd=True)
        if nest.fn == "check":
            return self._check(nest)
        if nest.fn == "lookup":
            return self._loops(nest.loops, self._lookup(nest))
        if nest.fn == "ranked":
            return self._loops(nest.loops, self._ranked(nest))
        assert nest.inner is not None
        if nest.fn == "offer":
            id_ = self.index(nest.first_id + of(nest.inner.symbol))
            offer = f"lc_offer((lc_ranking *)&{self.element(nest.out)}, {nest.k}, {self.value(nest.value)}, {id_});"
            return self._loops((*nest.loops, nest.inner), [offer])
        if nest.fn in ("sum", "max", "min"):
            return self._reduce(in_register_tiles(nest), nest.inner)
        routine = {"cumsum": self._cumsum, "argmax": self._top_k, "top_k": self._top_k, "rfft": self._rfft}[nest.fn]
        return self._loops(nest.loops, routine(nest, nest.inner))

    def _streamed(self, nest: Nest) -> Lines:
        *outer, last = nest.loops
        name, out, size = variable(last.symbol), self.element(nest.out), self.index(last.extent)
        kind, store = ELEMENT_TYPES[self.block.buffers[nest.out.slot].element], self.store(nest.out, nest.value)
        each = [f"const int64_t {name} = from + lane;", store.replace(out, "piece[lane]", 1)]
        whole = [
            f"{kind} piece[LC_PIECE];",
            *scoped("LC_SIMD for (int64_t lane = 0; lane < LC_PIECE; lane++)", each),
            f"const int64_t {name} = from;",
            f"lc_stream(&{out}, piece, sizeof piece);",
            *(f"lc_fetch(&{self.element(x)}, LC_PIECE);" for x in next_inputs(nest, self.block)),
        ]
        lines = [
            "int64_t from = 0;",
            *scoped(f"for (; from + LC_PIECE <= {size}; from += LC_PIECE)", whole),
            *scoped(f"for (int64_t {name} = from; {name} < {size}; {name}++)", [store]),
        ]
        return self._loops(outer, lines)

    def _loops(self, loops: Sequence[Loop], lines: Lines, simd: bool = False) -> Lines:
        if not loops:
            return scoped("", lines) if len(lines) > 1 else lines
        head, *rest = self.serial(loops[-1:], lines)
        return self.serial(loops[:-1], ["LC_SIMD " * (simd and not loops[-1].serial) + head, *rest])

    def _accumulated(self, nest: Nest, total: str) -> str:
        value = nest.value
        if nest.fn == "sum" and isinstance(value, Apply) and (value.fn, value.dtype) == ("mul", "f32"):
            return f"{total} = lc_fma({self.value(value.args[0])}, {self.value(value.args[1])}, {total});"
        return f"{total} = {self.combined(nest, total, self.value(value))};"

    def _reduce(self, nest: Nest, inner: Loop) -> Lines:
        kind, out, length = VALUE_TYPES[nest.out.dtype], self.element(nest.out), inner.extent
        start = identity(nest)
        branches = nest.across and nest.fn != "sum"  # GCC makes an unrolled maximum into jumps, and no vectors
        if isinstance(length, int) and length < LANES and not branches:
            head, *rest = self._loops([inner], [self._accumulated(nest, "total")])
            lines = [f"{kind} total = {start};", f"LC_UNROLL {head}", *rest, f"{out} = total;"]
            return self._loops(nest.loops, lines, simd=True)
        if holds_totals(nest):
            return self._reduce_across(nest)
        if nest.across:
            *outer, last = nest.loops
            clear = self._loops([last], [f"{out} = {start};"], simd=True)
            return self._loops(outer, clear + self._loops([inner, last], [self._accumulated(nest, out)], simd=True))
        index = f"const int64_t {variable(inner.symbol)} = from + lane;"
        joined = self.combined(nest, "lanes[lane]", "lanes[lane + half]")
        lines = [
            f"LC_TOTALS({kind}, {LANES}, {start}, 1);",
            f"const int64_t length = {self.index(length)};",
            "int64_t from = 0;",
            f"for (; from + {LANES} <= length; from += {LANES})",
            *indented(_each_total("0", "lane", [index, self._accumulated(nest, "total")])),
            "LC_RESULTS(lanes);",
            *scoped(
                "for (int64_t lane = 0; lane < length - from; lane++)", [index, self._accumulated(nest, "lanes[lane]")]
            ),
            f"LC_UNROLL for (int half = {LANES // 2}; half; half /= 2)",
            f"    LC_SIMD for (int lane = 0; lane < half; lane++) lanes[lane] = {joined};",
            f"{out} = lanes[0];",
        ]
        return self._loops(nest.loops, lines)

    def _reduce_across(self, nest: Nest, update: Nest | None = None) -> Lines:
        """Each lane of the last loop has its total in a register. `update` stores the elements that are reduced.

        A C compiler must assume that those stores change any other buffer, so what is steady is read out for it.
        """
        assert nest.inner is not None
        *outer, last = nest.loops
        lane, term, length = variable(last.symbol), variable(nest.inner.symbol), nest.inner.extent
        values = [update.value, nest.value] if update else [nest.value]
        before = self._hoisted(values, nest.inner, last) if isinstance(length, int) else []
        body = [f"const int64_t {term} = from + chain;", *self._hoisted(values, last)]
        each = []
        if update:
            each.append(f"const float fresh = {self.element(update.out)} = {self._contracted(update.value)};")
            self._named[update.out] = "fresh"
        body += _each_total("chain", lane, [*each, self._accumulated(nest, "total")])
        self._named = {}
        start, dtype = identity(nest), nest.out.dtype
        most_chains = 2 if isinstance(length, int) and length % 2 == 0 else 1
        joined = self.combined(nest, f"lanes[{lane}]", f"lanes[{lane} + {last.extent}]")
        lines = [
            *before,
            f"LC_TOTALS({VALUE_TYPES[dtype]}, {last.extent}, {start}, {most_chains});",
            f"for (int64_t from = 0; from < {self.index(length)}; from += LC_CHAINS)",
            *indented(scoped("LC_UNROLL for (int chain = 0; chain < LC_CHAINS; chain++)", body)),
            "LC_RESULTS(lanes);",
            *self._loops([last], [f"{self.element(nest.out)} = LC_CHAINS > 1 ? {joined} : lanes[{lane}];"], simd=True),
        ]
        return self._loops(outer, lines)

    def _hoisted(self, values: Sequence[Expr], along: Loop, lanes: Loop | None = None) -> Lines:
        """Names the parts of `values` that are steady along a loop. One that varies by lane gets an array."""
        lines = []
        for part in (part for value in values for part in invariants(value, along.symbol.name)):
            if part in self._named:
                continue
            kind, name, value = VALUE_TYPES[dtype_of(part)], f"steady{len(self._named)}", self.value(part)
            if lanes and lanes.symbol.name in symbols(part):
                lines.append(f"{kind} {name}[{lanes.extent}];")
                name += f"[{variable(lanes.symbol)}]"
                lines += self._loops([lanes], [f"{name} = {value};"], simd=True)
            else:
                lines.append(f"const {kind} {name} = {value};")
            self._named[part] = name
        return lines

    def _contracted(self, value: Expr) -> str:
        """`a * b + c` as one instruction."""
        if isinstance(value, Apply) and value.fn == "add":
            for product, rest in (value.args, value.args[::-1]):
                if isinstance(product, Apply) and product.fn == "mul":
                    return f"lc_fma({', '.join(map(self.value, (*product.args, rest)))})"
        return self.value(value)

    def _cumsum(self, nest: Nest, inner: Loop) -> Lines:
        body = [self._accumulated(nest, "total"), f"{self.element(nest.out)} = total;"]
        return [f"{VALUE_TYPES[nest.out.dtype]} total = 0;", *self._loops([inner], body)]

    def _top_k(self, nest: Nest, inner: Loop) -> Lines:
        k = prod(nominal(loop.extent) for loop in nest.fills)
        kind = "int64_t" if dtype_of(nest.value) == "i64" else "double"
        offer = f"lc_top_k_{kind}(values, ids, {k}, {variable(inner.symbol)}, {self.value(nest.value)});"
        rank = variable(nest.fills[0].symbol) if nest.fills else "0"
        return [
            self._array(kind, "values", k),
            self._array("int32_t", "ids", k),
            "ids[0] = 0;",
            *self._loops([inner], [offer]),
            *self._loops(nest.fills, [f"{self.element(nest.out)} = ids[{rank}];"]),
        ]

    def _ranked(self, nest: Nest) -> Lines:
        part, rank = (variable(loop.symbol) for loop in nest.fills)
        result = f"{self.element(nest.out)} = {part} ? lc_ranked_id(best, {rank}) : lc_ranked_value(best, {rank});"
        best = f"lc_ranking *const best = (lc_ranking *)&{self.value(nest.value)};"
        return [best, f"lc_sort_ranking(best, {nest.k});", *self._loops(nest.fills, [result])]

    def _rfft(self, nest: Nest, inner: Loop) -> Lines:
        transform, table = transform_of(nominal(inner.extent)), f"b{nest.table}"
        calls, result, spectrum = calls_for(transform, table)
        (points, signal), (part, bin_) = BUFFERS, (variable(loop.symbol) for loop in nest.fills)
        sample = f"{signal}[{variable(inner.symbol)}] = {self.value(nest.value)};"
        store = f"{self.element(nest.out)} = {spectrum}[{part} * {transform.bins} + {bin_}];"
        return [
            *(self._array("float", name, 2 * transform.size + 2) for name in BUFFERS),
            *self._loops([inner], [sample], simd=True),
            f"lc_rfft_begin({transform.length}, {transform.size}, {signal}, {points});",
            *(f"{name}({', '.join(map(str, (*sizes, *pointers)))});" for name, sizes, pointers in calls),
            f"lc_rfft_end({transform.length}, {transform.size}, {result}, {spectrum}, {table});",
            *self._loops(nest.fills, [store], simd=True),
        ]

    def _lookup(self, nest: Nest) -> Lines:
        (fill,) = nest.fills
        row = f"lc_lookup(b{nest.table}, {self.value(nest.value)}, {fill.extent}, &{self.element(nest.out)});"
        return [f"const int64_t {variable(fill.symbol)} = 0;", row]

    def _check(self, nest: Nest) -> Lines:
        """A loop that may call `lc_fail` cannot be vectorised, so it runs only once one that can has found a fault."""
        low, high = nest.limits
        value, outside = f"const int32_t value = {self.value(nest.value)};", f"(value < {low}) | (value > {high})"
        report = self._loops(nest.loops, [value, f"if ({outside}) lc_fail(site->row, b{nest.out.slot}, value);"])
        if not nest.loops:
            return report
        head, *rest = self._loops(nest.loops[-1:], [value, f"faults |= {outside};"])
        search = self._loops(nest.loops[:-1], [f"LC_PRAGMA(omp simd reduction(| : faults)) {head}", *rest])
        return scoped("", ["int32_t faults = 0;", *search, *scoped("if (faults)", report)])
