"""Prints a block of loop nests as the body of a CUDA function that a thread, a warp or a thread block runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from lanec.ir.affine import nominal
from lanec.ir.kernels.code import Block, Buffer
from lanec.ir.kernels.expr import Loop, Nest, loads
from lanec.ir.kernels.storage import aligned, element_size

from ..expressions import ELEMENT_TYPES, VALUE_TYPES, Expressions, variable
from ..printing import Lines, identity, indented, is_fixed, iterations_of, scoped, unflattened
from . import fourier

WARP = 32  # a shorter reduction is not worth splitting among a warp's threads

# Ways to distribute a nest's loops: the index of the threads that take an iteration, and how many such there are.
EACH_THREAD = ("threads.id", "Threads::SIZE")
EACH_WARP = ("threads.id / Threads::WARP", "Threads::SIZE / Threads::WARP")
ALL_THREADS = ("0", "1")


def _independent(loops: Sequence[Loop]) -> bool:
    """Whether the loops have fixed extents, and may run in any order."""
    return is_fixed(loops) and not any(loop.serial for loop in loops)


class BlockPrinter(Expressions):
    """`formats` has the format of the matrix in each launch argument. One thread `alone` keeps its tiles to itself."""

    def __init__(self, block: Block, formats: Mapping[int, str], alone: bool = False) -> None:
        super().__init__(block)
        self._formats, self._alone = formats, alone
        self.local_bytes = 0

    def preamble(self) -> Lines:
        return [
            "[[maybe_unused]] const lc_row *const segment = site.row;",
            "[[maybe_unused]] const int64_t pos = segment->pos, row = segment->index, item = site.item;",
            "[[maybe_unused]] const int64_t start = pos - segment->time_step, calls = segment->counts[LC_CALLS];",
            "[[maybe_unused]] const int64_t part = site.part, block = site.block;",
            "[[maybe_unused]] const int64_t head = site.head, query = site.query, key = site.key;",
            *(f"[[maybe_unused]] {self.declare(slot, buffer)}" for slot, buffer in enumerate(self.block.buffers)),
        ]

    def body(self) -> Lines:
        return self.preamble() + self.swept(self._in_order)[not self._alone :]

    def _in_order(self, nests: Sequence[Nest]) -> Lines:
        """With a barrier before each."""
        return [line for nest in nests for line in ["threads.sync();"] * (not self._alone) + self._nest(nest)]

    def library_half(self, line: Callable[..., str]) -> Lines:
        """One half of a block of `rfft` nests, for a library's transform of the lines in port 0."""
        lines = [*self.preamble(), "float *line = (float *)site.ports[0];"]
        for nest in self.block.nests:
            body = [line(self, nest, "line", pairs=True), f"line += {2 * fourier.transform_in(nest).points};"]
            lines += self._distributed(nest.loops, ALL_THREADS, body)
        return lines

    def declare(self, slot: int, buffer: Buffer) -> str:
        kind, argument = ELEMENT_TYPES[buffer.element], f"site.args[{buffer.number}]"
        match buffer.space:
            case "page" | "check" | "matrix":
                return f"const int64_t b{slot} = {argument};"
            case "local":
                address = f"({kind} *)(site.locals + {self.local_bytes})"
                self.local_bytes += aligned(max(4, element_size(buffer.element)) * buffer.stride)
                if self._alone:
                    return f"{kind} b{slot}[{max(1, buffer.stride)}];"
            case "port":
                address = f"({kind} *)site.ports[{buffer.number}]"
            case "constant":
                address = f"({kind} *){argument}"
            case "state":
                address = f"({kind} *)(segment->dense + {argument})"
            case _:
                own = "out" if buffer.space == "result" else "call"
                first = f"starts[{buffer.domain}]" if buffer.domain else own
                address = f"({kind} *){argument} + (int64_t)segment->{first} * {buffer.stride}"
        return f"{kind} *const b{slot} = {address};"

    def _nest(self, nest: Nest) -> Lines:
        if not nest.fn:
            return self._map(nest)
        if nest.fn == "check":
            low, high = nest.limits
            fail = f"if (value < {low} || value > {high}) lc_fail(segment, b{nest.out.slot}, value);"
            return self._distributed(
                nest.loops, EACH_THREAD, [f"const int32_t value = {self.value(nest.value)};", fail]
            )
        if nest.fn == "lookup":
            (fill,), table = nest.fills, nest.table
            routine = f"lc_lookup<lc_format_{self._formats[self.block.buffers[table].number]}, {fill.extent}>"
            row = f"{routine}(threads, (const uint8_t *)b{table}, {self.value(nest.value)}, &{self.element(nest.out)});"
            return self._distributed(nest.loops, ALL_THREADS, [f"const int64_t {variable(fill.symbol)} = 0;", row])
        if nest.fn == "rfft":
            lines, size = fourier.whole_line(self, nest, self.local_bytes)
            self.local_bytes += aligned(size)
            return self._distributed(nest.loops, ALL_THREADS, lines)
        if nest.fn == "ranked":
            part, rank = (variable(loop.symbol) for loop in nest.fills)
            result = f"{self.element(nest.out)} = lc_ranking_result(&{self.value(nest.value)}, {part}, {rank});"
            return self._distributed((*nest.loops, *nest.fills), EACH_THREAD, [result])
        assert nest.inner is not None
        length, out = self.index(nest.inner.extent), self.element(nest.out)
        value = f"[&](int64_t {variable(nest.inner.symbol)}) {{ return {self.value(nest.value)}; }}"
        if nest.fn == "offer":
            offer = f"lc_offer(threads, &{out}, {nest.k}, {self.index(nest.first_id)}, {length}, {value});"
            return self._distributed(nest.loops, ALL_THREADS, [offer])
        if nest.fn in ("top_k", "argmax"):
            k, place = (nest.fills[0].extent, variable(nest.fills[0].symbol)) if nest.fills else (1, "")
            store = f"[&](int64_t {place}, int32_t id) {{ {out} = id; }}"
            return self._distributed(
                nest.loops, EACH_WARP, [f"lc_top_k(threads, (int)({length}), {k}, {value}, {store});"]
            )
        return self._reduce(nest, nest.inner)

    def _map(self, nest: Nest) -> Lines:
        """A nest that reads global memory goes through `lc_map`, so that its loads overlap."""
        iterations = iterations_of(nest.loops)
        far = any(self.block.buffers[load.slot].space not in ("port", "local") for load in loads(nest))
        if not (_independent(nest.loops) and far and iterations > (1 if self._alone else WARP)):
            return self._distributed(nest.loops, EACH_THREAD, [self.store(nest.out, nest.value)], unroll=2)
        indices = self._all_indices(nest)
        element, _, value = self.store(nest.out, nest.value).partition(" = ")
        return [
            f"lc_map<{iterations}>(threads, [&](uint32_t iteration) {{",
            *indented([*indices, f"return {value}"]),
            "}, [&](uint32_t iteration, auto value) {",
            *indented([*indices, f"{element} = value;"]),
            "});",
        ]

    def _reduce(self, nest: Nest, inner: Loop) -> Lines:
        kind, out, first = VALUE_TYPES[nest.out.dtype], self.element(nest.out), identity(nest)
        start = f"{kind} total = {first};"
        body = [f"total = {self.combined(nest, 'total', self.value(nest.value))};"]
        if nest.fn == "cumsum":
            return self._distributed(
                nest.loops, EACH_THREAD, [start, *self.serial([inner], [*body, f"{out} = total;"])]
            )
        join = f"[]({kind} a, {kind} b) {{ return {self.combined(nest, 'a', 'b')}; }}"
        if self._alone or nominal(inner.extent) < WARP:
            return self._distributed(nest.loops, EACH_THREAD, [start, *self.serial([inner], body), f"{out} = total;"])
        if nest.across and _independent((*nest.loops, inner)):
            outputs, indices = iterations_of(nest.loops), self._all_indices(nest)
            head = f"lc_reduce_across<{outputs}, {inner.extent}>(threads, ({kind})({first}), "
            return [
                f"{head}[&](uint32_t iteration, int64_t {variable(inner.symbol)}) {{",
                *indented([*indices, f"return {self.value(nest.value)};"]),
                f"}}, {join}, [&](uint32_t iteration, {kind} total) {{",
                *indented([*indices, f"{out} = total;"]),
                "});",
            ]
        if nest.loops:
            takers, reduce, lanes = EACH_WARP, "reduce_warp", ("threads.id % Threads::WARP", "Threads::WARP")
        else:
            takers, reduce, lanes = ALL_THREADS, "reduce", EACH_THREAD
        lines = [start, *self._distributed([inner], lanes, body, unroll=8), f"total = threads.{reduce}(total, {join});"]
        return self._distributed(nest.loops, takers, [*lines, f"if ({lanes[0]} == 0) {out} = total;"])

    def _distributed(self, loops: Sequence[Loop], takers: tuple[str, str], lines: Lines, unroll: int = 1) -> Lines:
        """The loops become one, so that neighbouring threads take neighbouring iterations of the innermost."""
        if self._alone or takers == ALL_THREADS:
            return scoped("", self.serial(loops, lines))
        free = [loop for loop in loops if not loop.serial]
        lines = self.serial([loop for loop in loops if loop.serial], lines)
        kind = "uint32_t" if is_fixed(free) else "int64_t"
        iteration = f"iteration{variable(free[-1].symbol) if free else ''}"
        total = " * ".join(f"({kind})({self.index(loop.extent)})" for loop in free) or "1"
        # Counting rounds, not iterations, gives the compiler a fixed number of them to unroll.
        first, (taker, count) = f"first_{iteration}", takers
        guard = (
            f"if (const {kind} {iteration} = {first} + {taker}; ({total}) % ({count}) == 0 || {iteration} < {total})"
        )
        head = f"for ({kind} {first} = 0; {first} < {total}; {first} += {count})"
        return [f"#pragma unroll {unroll}", *scoped(f"{head} {guard}", self._indices(free, iteration, kind) + lines)]

    def _all_indices(self, nest: Nest) -> Lines:
        return [f"[[maybe_unused]] {line}" for line in self._indices(nest.loops, "iteration", "uint32_t")]

    def _indices(self, loops: Sequence[Loop], iteration: str, kind: str) -> Lines:
        indices = unflattened(iteration, [f"({kind})({self.index(loop.extent)})" for loop in loops])
        return [f"const int64_t {variable(loop.symbol)} = {x};" for loop, x in zip(loops, indices, strict=True)]
