"""Prints a block of loop nests as the body of a WGSL function that a workgroup's threads run together."""

from __future__ import annotations

from collections.abc import Sequence

from lanec.ir.affine import nominal, of
from lanec.ir.kernels.code import Block, Buffer
from lanec.ir.kernels.expr import Load, Loop, Nest, dtype_of

from ..abi import CALLS
from ..expressions import variable
from ..printing import Lines, identity, is_fixed, iterations_of, scoped, unflattened
from .expressions import Expressions, memory_of, size_of

THREADS = 64
LEAST_SPLIT = 8  # iterations of a reduction for each thread that takes part in it
SUPPLIED = {"pos": "tables[site.row + POS]", "row": "tables[site.row + INDEX]"}
SUPPLIED |= {"start": "pos - tables[site.row + TIME_STEP]", "calls": f"lc_count(site.row, {CALLS})"}
SUPPLIED |= {name: f"site.{name}" for name in ("item", "part", "block", "head", "query", "key")}


def _counting(name: str, start: object, end: object, step: int, lines: Lines) -> Lines:
    return scoped(f"for (var {name} = {start}; {name} < ({end}); {name} += {step})", lines)


class BlockPrinter(Expressions):
    def __init__(self, block: Block, alone: bool = False) -> None:
        super().__init__(block, alone)
        self.local_words = self._port_words = 0

    @property
    def narrow(self) -> set[str]:
        """The memories in which the block writes parts of words."""
        written = (self.block.buffers[nest.out.slot] for nest in self.block.nests if nest.fn != "check")
        return {memory_of(buffer) for buffer in written if size_of(buffer) < 4}

    def body(self) -> Lines:
        lines = [f"let {name} = {source};" for name, source in SUPPLIED.items()]
        lines += [f"let b{slot} = {self._start(buffer)};" for slot, buffer in enumerate(self.block.buffers)]
        if self.alone and self.local_words:
            lines.append(f"var own: array<u32, {self.local_words}>;")
        return lines + self.swept(self._in_order)[not self.alone :]

    def _in_order(self, nests: Sequence[Nest]) -> Lines:
        """With a barrier before each."""
        return [line for nest in nests for line in ["lc_sync();"] * (not self.alone) + self._nest(nest)]

    def _start(self, buffer: Buffer) -> str:
        argument = f"lc_arg({buffer.number})"
        match buffer.space:
            case "check" | "matrix":
                return argument
            case "local":
                self.local_words += max(1, buffer.stride)
                return "AT_LOCALS + " * (not self.alone) + str(self.local_words - max(1, buffer.stride))
            case "port":
                self._port_words += buffer.stride
                return f"site.ports + {self._port_words - buffer.stride}"
            case "constant" | "page":
                return f"{argument} / {size_of(buffer)}"
            case "state":
                return f"(tables[site.row + DENSE] + {argument}) / {size_of(buffer)}"
        own = f"tables[site.row + {'OUT' if buffer.space == 'result' else 'CALL'}]"
        first = f"lc_start(site.row, {buffer.domain})" if buffer.domain else own
        return f"{argument} / {size_of(buffer)} + {first} * {buffer.stride}"

    def _nest(self, nest: Nest) -> Lines:
        value = self.value(nest.value)
        if not nest.fn:
            return self._distributed(nest.loops, [self.assign(nest.out, value)])
        if nest.fn == "check":
            low, high = max(nest.limits[0], -(2**31)), min(nest.limits[1], 2**31 - 1)
            fail = f"if (value < {low}) || (value > {high}) {{ lc_fail(site.row, b{nest.out.slot}, value); }}"
            return self._distributed(nest.loops, [f"let value = i32({value});", fail])
        if nest.fn == "lookup":
            table, column = self.block.buffers[nest.table].number, variable(nest.fills[0].symbol)
            weight = f"lc_weight(lc_matrix{table}({value}, {column} / 8), {column} % 8)"
            return self._distributed((*nest.loops, *nest.fills), [self.assign(nest.out, weight)])
        if nest.fn == "ranked":
            assert isinstance(nest.value, Load)
            part, rank = (variable(loop.symbol) for loop in nest.fills)
            result = self.assign(nest.out, f"lc_ranked({self._address(nest.value)}, {part}, {rank})")
            return self._distributed((*nest.loops, *nest.fills), [result])
        assert nest.inner is not None
        if nest.fn == "offer":
            offer = f"vec2i(lc_rank({value}), {self.index(nest.first_id + of(nest.inner.symbol))})"
            call = f"lc_offer({self._address(nest.out)}, {nest.k}, {offer});"
            return self._distributed(nest.loops, self.serial([nest.inner], [call]))
        routine = {"rfft": self._rfft, "top_k": self._top_k, "argmax": self._top_k}.get(nest.fn, self._reduce)
        return routine(nest, nest.inner, value)

    def _rfft(self, nest: Nest, inner: Loop, value: str) -> Lines:
        """Each bin is summed directly."""
        length, (part, bin_) = inner.extent, (variable(loop.symbol) for loop in nest.fills)
        root = f"lc_root(b{nest.table}, phase, {length}, {part})"
        body = [f"total += {value} * {root};", f"phase = (phase + {bin_}) % {length};"]
        lines = ["var total = 0.0;", "var phase = 0;", *self.serial([inner], body), self.assign(nest.out, "total")]
        return self._distributed((*nest.loops, *nest.fills), lines)

    def _reduce(self, nest: Nest, inner: Loop, value: str) -> Lines:
        kind = nest.out.dtype

        def joined(other: str) -> str:
            return f"total = {self.combined(nest, 'total', other)};"

        start = f"var total: {kind} = {identity(nest).replace('INFINITY', 'lc_infinity()')};"
        store = self.assign(nest.out, "total")
        if nest.fn == "cumsum":
            return self._distributed(nest.loops, [start, *self.serial([inner], [joined(value), store])])
        if (splits := self._splits(nest, inner)) == 1:
            return self._distributed(nest.loops, [start, *self.serial([inner], [joined(value)]), store])
        gather = _counting("other", 1, splits, 1, [joined(f"bitcast<{kind}>(partials[me + other].x)")])
        lines = [start, *self._strided(inner, splits, [joined(value)]), "partials[me].x = bitcast<u32>(total);"]
        return self._split_among(nest.loops, splits, [*lines, "lc_sync();", *scoped("if leads", [*gather, store])])

    def _top_k(self, nest: Nest, inner: Loop, value: str) -> Lines:
        """The k largest are found in k sweeps, each for the first value after the one before."""
        splits = self._splits(nest, inner)
        rank = f"lc_rank({value})" if dtype_of(nest.value) == "f32" else f"i32({value})"
        offer = [
            f"let offer = vec2i({rank}, {variable(inner.symbol)});",
            "if lc_before(found, offer) { best = lc_first(best, offer); }",
        ]
        sweep = ["var best = vec2i(INT32_MIN, INT32_MAX);", *self._strided(inner, splits, offer)]
        store = [self.assign(nest.out, "select(best.y, 0, best.y == INT32_MAX)")]
        if splits > 1:
            other = f"bitcast<vec2i>(partials[min(me - me % {splits} + other, THREADS - 1)].xy)"
            sweep += ["partials[me] = bitcast<vec2u>(best).xyxy;", "lc_sync();"]
            sweep += [*_counting("other", 0, splits, 1, [f"best = lc_first(best, {other});"]), "lc_sync();"]
            store = scoped("if leads", store)
        lines = ["var found = vec2i(INT32_MAX, -1);", *self.serial(nest.fills, [*sweep, "found = best;", *store])]
        return self._split_among(nest.loops, splits, lines) if splits > 1 else self._distributed(nest.loops, lines)

    def _splits(self, nest: Nest, inner: Loop) -> int:
        """How many threads reduce each output. If several do, the workgroup takes all outputs at once."""
        if self.alone or not is_fixed(nest.loops):
            return 1
        outputs = max(1, iterations_of(nest.loops))
        return max(1, min(THREADS // outputs, nominal(inner.extent) // LEAST_SPLIT))

    def _split_among(self, loops: Sequence[Loop], splits: int, lines: Lines) -> Lines:
        """Spare threads repeat the last output's work, so that all reach the same barriers."""
        outputs = iterations_of(loops)
        own = [f"let iteration = min(me / {splits}, {outputs - 1});", f"let leads = me == iteration * {splits};"]
        return scoped("", own + self._indices(loops) + lines)

    def _strided(self, loop: Loop, splits: int, lines: Lines) -> Lines:
        return _counting(
            variable(loop.symbol), f"me % {splits}" if splits > 1 else 0, self.index(loop.extent), splits, lines
        )

    def _distributed(self, loops: Sequence[Loop], lines: Lines) -> Lines:
        """The loops become one, so that neighbouring threads take neighbouring iterations of the innermost."""
        if self.alone:
            return scoped("", self.serial(loops, lines))
        free = [loop for loop in loops if not loop.serial]
        if any(loop.extent == 0 for loop in free):
            return []
        lines = self._indices(free) + self.serial([loop for loop in loops if loop.serial], lines)
        total = " * ".join(f"({self.index(loop.extent)})" for loop in free) or "1"
        if is_fixed(free) and iterations_of(free) <= THREADS:
            return scoped(f"if me < {total}", ["let iteration = me;", *lines])
        return _counting("iteration", "me", total, THREADS, lines)

    def _indices(self, loops: Sequence[Loop]) -> Lines:
        """Each loop's variable, from `iteration`, which counts through them all."""
        indices = unflattened("u32(iteration)", [f"u32({self.index(loop.extent)})" for loop in loops])
        return [f"let {variable(loop.symbol)} = i32({index});" for loop, index in zip(loops, indices, strict=True)]
