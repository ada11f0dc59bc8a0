"""Prints a block of loop nests as the body of a CUDA function that a team of threads runs together."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from lanec.ir.affine import nominal
from lanec.ir.kernels.code import Block, Buffer
from lanec.ir.kernels.expr import Loop, Nest, loads
from lanec.ir.kernels.storage import aligned

from ..expressions import ELEMENT_TYPES, VALUE_TYPES, Expressions, variable
from ..printing import Lines, identity, indented, is_fixed, scoped, turns_of, unflattened
from . import fourier

GANG = 32  # a shorter fold is not worth sharing among a warp's threads

# For each way to share out a nest's loops: the index of the threads that take a turn, and how many such there are.
EACH_THREAD = ("team.id", "Team::SIZE")
EACH_GANG = ("team.id / Team::GANG", "Team::SIZE / Team::GANG")
WHOLE_TEAM = ("0", "1")


def _independent(loops: Sequence[Loop]) -> bool:
    """Whether they have fixed extents, and may run in any order."""
    return is_fixed(loops) and not any(loop.serial for loop in loops)


class TeamPrinter(Expressions):
    """`formats` has the format of the matrix in each launch argument. One thread `alone` keeps its tiles to itself."""

    def __init__(self, block: Block, formats: Mapping[int, str], alone: bool = False) -> None:
        super().__init__(block)
        self._formats, self._alone = formats, alone
        self.local_bytes = 0

    def preamble(self) -> Lines:
        return [
            "[[maybe_unused]] const lc_row *const segment = site.row;",
            "[[maybe_unused]] const int64_t pos = segment->pos, row = segment->index, item = site.item;",
            "[[maybe_unused]] const int64_t part = site.part, block = site.block;",
            "[[maybe_unused]] const int64_t head = site.head, query = site.query, key = site.key;",
            *(f"[[maybe_unused]] {self._declare(slot, buffer)}" for slot, buffer in enumerate(self.block.buffers)),
        ]

    def body(self) -> Lines:
        lines = self.preamble()
        for index, nest in enumerate(self.block.nests):
            lines += ["team.sync();"] * (index > 0 and not self._alone) + self._nest(nest)
        return lines

    def library_half(self, line: Callable[..., str]) -> Lines:
        """One half of a block of `rfft` nests, for a library's transform of the lines in port 0."""
        lines = [*self.preamble(), "float *line = (float *)site.ports[0];"]
        for nest in self.block.nests:
            turn = [line(self, nest, "line", pairs=True), f"line += {2 * fourier.transform_in(nest).points};"]
            lines += self._shared_out(nest.loops, WHOLE_TEAM, turn)
        return lines

    def _declare(self, slot: int, buffer: Buffer) -> str:
        kind, argument = ELEMENT_TYPES[buffer.element], f"site.args[{buffer.number}]"
        match buffer.space:
            case "page" | "check" | "matrix":
                return f"const int64_t b{slot} = {argument};"
            case "local":
                address = f"({kind} *)(site.locals + {self.local_bytes})"
                self.local_bytes += aligned(4 * buffer.stride)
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
            return self._shared_out(nest.loops, EACH_THREAD, [f"const int32_t value = {self.value(nest.value)};", fail])
        if nest.fn == "lookup":
            (fill,), table = nest.fills, nest.table
            routine = f"lc_lookup<lc_format_{self._formats[self.block.buffers[table].number]}, {fill.extent}>"
            row = f"{routine}(team, (const uint8_t *)b{table}, {self.value(nest.value)}, &{self.element(nest.out)});"
            return self._shared_out(nest.loops, WHOLE_TEAM, [f"const int64_t {variable(fill.symbol)} = 0;", row])
        if nest.fn == "rfft":
            lines, size = fourier.whole_line(self, nest, self.local_bytes)
            self.local_bytes += aligned(size)
            return self._shared_out(nest.loops, WHOLE_TEAM, lines)
        assert nest.inner is not None
        length, out = self.index(nest.inner.extent), self.element(nest.out)
        value = f"[&](int64_t {variable(nest.inner.symbol)}) {{ return {self.value(nest.value)}; }}"
        if nest.fn in ("top_k", "argmax"):
            k, place = (nest.fills[0].extent, variable(nest.fills[0].symbol)) if nest.fills else (1, "")
            store = f"[&](int64_t {place}, int32_t id) {{ {out} = id; }}"
            return self._shared_out(nest.loops, EACH_GANG, [f"lc_top_k(team, (int)({length}), {k}, {value}, {store});"])
        return self._fold(nest, nest.inner)

    def _map(self, nest: Nest) -> Lines:
        """One that reads global memory goes through `lc_map`, so that its loads overlap."""
        turns = turns_of(nest.loops)
        far = any(self.block.buffers[load.slot].space not in ("port", "local") for load in loads(nest))
        if not (_independent(nest.loops) and far and turns > (1 if self._alone else GANG)):
            return self._shared_out(nest.loops, EACH_THREAD, [self.store(nest.out, nest.value)], unroll=2)
        indices = self._all_indices(nest)
        element, _, value = self.store(nest.out, nest.value).partition(" = ")
        return [
            f"lc_map<{turns}>(team, [&](uint32_t turn) {{",
            *indented([*indices, f"return {value}"]),
            "}, [&](uint32_t turn, auto value) {",
            *indented([*indices, f"{element} = value;"]),
            "});",
        ]

    def _fold(self, nest: Nest, inner: Loop) -> Lines:
        kind, out, first = VALUE_TYPES[nest.out.dtype], self.element(nest.out), identity(nest)
        start = f"{kind} total = {first};"
        turn = [f"total = {self.combined(nest, 'total', self.value(nest.value))};"]
        if nest.fn == "cumsum":
            return self._shared_out(nest.loops, EACH_THREAD, [start, *self.serial([inner], [*turn, f"{out} = total;"])])
        join = f"[]({kind} a, {kind} b) {{ return {self.combined(nest, 'a', 'b')}; }}"
        if self._alone or nominal(inner.extent) < GANG:
            return self._shared_out(nest.loops, EACH_THREAD, [start, *self.serial([inner], turn), f"{out} = total;"])
        if nest.across and _independent((*nest.loops, inner)):
            outputs, indices = turns_of(nest.loops), self._all_indices(nest)
            head = f"lc_fold_across<{outputs}, {inner.extent}>(team, ({kind})({first}), "
            return [
                f"{head}[&](uint32_t turn, int64_t {variable(inner.symbol)}) {{",
                *indented([*indices, f"return {self.value(nest.value)};"]),
                f"}}, {join}, [&](uint32_t turn, {kind} total) {{",
                *indented([*indices, f"{out} = total;"]),
                "});",
            ]
        if nest.loops:
            takers, fold, lanes = EACH_GANG, "fold_gang", ("team.id % Team::GANG", "Team::GANG")
        else:
            takers, fold, lanes = WHOLE_TEAM, "fold", EACH_THREAD
        lines = [start, *self._shared_out([inner], lanes, turn, unroll=8), f"total = team.{fold}(total, {join});"]
        return self._shared_out(nest.loops, takers, [*lines, f"if ({lanes[0]} == 0) {out} = total;"])

    def _shared_out(self, loops: Sequence[Loop], takers: tuple[str, str], lines: Lines, unroll: int = 1) -> Lines:
        """The loops become one, so that neighbouring threads take neighbouring turns of the innermost."""
        if self._alone or takers == WHOLE_TEAM:
            return scoped("", self.serial(loops, lines))
        free = [loop for loop in loops if not loop.serial]
        lines = self.serial([loop for loop in loops if loop.serial], lines)
        kind = "uint32_t" if is_fixed(free) else "int64_t"
        turn = f"turn{variable(free[-1].symbol) if free else ''}"
        total = " * ".join(f"({kind})({self.index(loop.extent)})" for loop in free) or "1"
        # Counting rounds, not turns, gives the compiler a fixed number of them to unroll.
        first, (taker, count) = f"first_{turn}", takers
        guard = f"if (const {kind} {turn} = {first} + {taker}; ({total}) % ({count}) == 0 || {turn} < {total})"
        head = f"for ({kind} {first} = 0; {first} < {total}; {first} += {count})"
        return [f"#pragma unroll {unroll}", *scoped(f"{head} {guard}", self._indices(free, turn, kind) + lines)]

    def _all_indices(self, nest: Nest) -> Lines:
        return [f"[[maybe_unused]] {line}" for line in self._indices(nest.loops, "turn", "uint32_t")]

    def _indices(self, loops: Sequence[Loop], turn: str, kind: str) -> Lines:
        indices = unflattened(turn, [f"({kind})({self.index(loop.extent)})" for loop in loops])
        return [f"const int64_t {variable(loop.symbol)} = {x};" for loop, x in zip(loops, indices, strict=True)]
