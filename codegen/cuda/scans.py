"""Scans whose state stays in registers from a sequence's first row in the batch to its last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lanec.ir.affine import Dim, nominal, of
from lanec.ir.batching.positions import POS
from lanec.ir.kernels.code import StagesCode
from lanec.ir.kernels.expr import (
    Apply,
    Choose,
    Expr,
    Load,
    Loop,
    Nest,
    Substitution,
    coefficient,
    dtype_of,
    loop_over,
    symbols,
    walk,
)
from lanec.ir.kernels.storage import flat_index

from ..expressions import ELEMENT_TYPES, VALUE_TYPES, variable
from ..printing import Lines, identity, iterations_of, scoped, unflattened
from .blocks import BlockPrinter
from .columns import CELL, LANE, Columns, all_loops, columns_of, memory_of, operands
from .kernels import Function, Launch, ceil_div, overlapping
from .source import Source, constants, struct

FEW_VALUES, MOST_VALUES = 56, 144  # that a thread holds for a row: in 64 registers, and at all
AHEAD_VALUES, MOST_AHEAD = 72, 8  # of inputs on their way to a thread, and the rows that they are of
CHUNK = 8  # rows of a convolution that one thread takes, unless its memory is long
SCAN_SPAN, MOST_SCAN_SPANS = 16, 32  # rows in which a thread block looks for sequences that start, and such spans
MOST_SPANS = 65535  # a grid's limit


class Scan(NamedTuple):
    single: Function  # for one row of each sequence
    rows: Function
    chunk: int  # 0 if a sequence's rows must run in order

    @property
    def functions(self) -> tuple[Function, ...]:
        return (self.single, self.rows)

    def launches(self, rows: int, processors: int, one_each: bool) -> list[list[Launch]]:
        if one_each:
            return [[Launch(self.single, (self.single.parts, min(rows, MOST_SPANS), 1))]]
        span, most = (self.chunk, MOST_SPANS) if self.chunk else (SCAN_SPAN, MOST_SCAN_SPANS)
        return [[Launch(self.rows, (self.rows.parts, min(ceil_div(rows, span), most), 1))]]


def emit_scan(source: Source, code: StagesCode) -> Scan | None:
    """None if the state has no columns that fit registers."""
    for columns in columns_of(code):
        printer = _Printer(columns)
        if printer.kept + printer.fetched <= MOST_VALUES:
            break
    else:
        return None
    memory = memory_of(columns) or 0
    chunk = memory and max(CHUNK, 2 * memory)
    room = min(AHEAD_VALUES, MOST_VALUES - printer.kept)
    ahead = max(1, min(MOST_AHEAD, room // max(1, printer.fetched)))
    count, threads = iterations_of(columns.loops), max(64, min(256, 16 * columns.lanes))
    members = [*constants(PARTS=code.parts, COLUMNS=count, LANES=columns.lanes), *printer.members()]
    resident = overlapping(source.arch, threads) if printer.kept + printer.fetched <= FEW_VALUES else 0
    single = source.function("scan_row", threads, members, {}, resident=resident)
    rows = source.function("scan", threads, [*members, *constants(AHEAD=ahead, MEMORY=memory, CHUNK=chunk)], {})
    parts = ceil_div(code.parts * count * columns.lanes, threads)
    return Scan(single._replace(parts=parts), rows._replace(parts=parts), chunk)


class _Input(NamedTuple):
    """An operand that does not depend on the state, in each iteration of the loops that it depends on."""

    value: Load | Choose
    loops: tuple[Loop, ...]


def _unrolled(loops: Sequence[Loop], lines: Lines) -> Lines:
    for loop in reversed(loops):
        name = variable(loop.symbol)
        lines = ["#pragma unroll", *scoped(f"for (int {name} = 0; {name} < {loop.extent}; {name}++)", lines)]
    return lines


class _Printer(BlockPrinter):
    """Prints what `scans.cuh` asks of a scan. Every array's index is constant once its loops are unrolled."""

    def __init__(self, columns: Columns) -> None:
        super().__init__(columns.block, {})
        self._columns = columns
        found = (self._input(x, nest) for nest in self.block.nests for x in operands(nest.value))
        inputs = [x for x in dict.fromkeys(found) if x]
        self._fixed = {x: f"fixed{n}" for n, x in enumerate(inputs) if self._is_fixed(x.value)}
        self._varying = {x: f"input{n}" for n, x in enumerate(inputs) if x not in self._fixed}
        self.fetched = sum(iterations_of(x.loops) for x in self._varying)  # values, for each row
        self.kept = sum(iterations_of(x.loops) for x in self._fixed) + sum(x.size for x in columns.held.values())

    def _input(self, operand: Expr, nest: Nest) -> _Input | None:
        if isinstance(operand, Choose) or (isinstance(operand, Load) and operand.slot not in self._columns.held):
            return _Input(operand, tuple(loop for loop in all_loops(nest) if loop.symbol.name in symbols(operand)))
        return None

    def _is_fixed(self, expr: Expr) -> bool:
        """Whether it is the same in all rows of a sequence."""
        spaces = {self.block.buffers[x.slot].space for x in walk(expr) if isinstance(x, Load)}
        return spaces <= {"constant", "state", "page"} and POS not in symbols(expr)

    def members(self) -> Lines:
        columns, held = self._columns, self._columns.held
        arrays = [f"{ELEMENT_TYPES[self.block.buffers[slot].element]} r{slot}[{x.size}];" for slot, x in held.items()]
        loaded, stored = [], []
        for slot in columns.state:
            loop = loop_over(f"{CELL}0", held[slot].size)
            element = Load(slot, (0, held[slot].first + of(loop.symbol) * held[slot].step), "f32")
            loaded += _unrolled([loop], [f"{self._register(element)} = {self.element(element)};"])
            stored += _unrolled([loop], [self._written(element, self._register(element))])
        body = [line for n, nest in enumerate(self.block.nests) for line in self._step(nest, n in columns.joined)]
        return [
            *struct("Held", [*arrays, *self._arrays(self._fixed)]),
            *struct("Inputs", self._arrays(self._varying)),
            *self._method("begin", "Held &held", self._filled("held", self._fixed)),
            *self._method("load", "Held &held", loaded),
            *self._method("store", "const Held &held", stored),
            *self._method("fetch", "Inputs &inputs", self._filled("inputs", self._varying)),
            *self._method("step", "Held &held, const Inputs &inputs, bool results", body),
        ]

    def _method(self, name: str, params: str, body: Lines) -> Lines:
        loops = self._columns.loops
        indices = unflattened("site.column", [f"{loop.extent}u" for loop in loops])
        head = [
            "const lc_row *const segment = &site.row;",
            "const int64_t pos = segment->pos, part = site.part, lane = site.lane;",
            *(f"const int64_t {variable(loop.symbol)} = {x};" for loop, x in zip(loops, indices, strict=True)),
            *(self.declare(slot, buffer) for slot, buffer in enumerate(self.block.buffers) if buffer.space != "local"),
        ]
        head = [f"[[maybe_unused]] {line}" for line in head]
        return scoped(f"static LC_INLINE void {name}(const lc_place &site, {params})", head + body)

    def _arrays(self, inputs: dict[_Input, str]) -> Lines:
        return [f"{VALUE_TYPES[dtype_of(x.value)]} {name}[{iterations_of(x.loops)}];" for x, name in inputs.items()]

    def _filled(self, owner: str, inputs: dict[_Input, str]) -> Lines:
        lines = []
        for x, name in inputs.items():
            if first := self._first_of_fours(x):
                lines.append(f"lc_fetch_fours({owner}.{name}, &{self.element(first)});")
            else:
                lines += _unrolled(x.loops, [f"{owner}.{name}[{self._place(x)}] = {self.value(x.value)};"])
        return lines

    def _first_of_fours(self, x: _Input) -> Load | None:
        """Where an input starts, if it is a run of floats that can be read 16 bytes at a time."""
        if not isinstance(x.value, Load) or len(x.loops) != 1:
            return None
        buffer, (loop,) = self.block.buffers[x.value.slot], x.loops
        if (buffer.space, buffer.element) != ("activation", "f32") or coefficient(x.value.at[1], loop.symbol.name) != 1:
            return None
        first = Substitution({loop.symbol.name: 0}).load(x.value)
        return first if all(size % 4 == 0 for size in (buffer.stride, first.at[1], loop.extent)) else None

    def _place(self, x: _Input) -> str:
        at: tuple[Dim, ...] = tuple(of(loop.symbol) for loop in x.loops)
        return self.index(flat_index(at, tuple(nominal(loop.extent) for loop in x.loops)))

    def _register(self, access: Load) -> str:
        return f"held.r{access.slot}[{self.index(self._columns.held[access.slot].place(access))}]"

    def _written(self, target: Load, value: str) -> str:
        """Where all lanes of a column have the same value, the first stores it."""
        alike = self._columns.lanes > 1 and LANE not in symbols(target)
        return "if (lane == 0) " * alike + f"{self.element(target)} = {value};"

    def _from_registers(self, expr: Expr, nest: Nest) -> str:
        if isinstance(expr, Apply):
            return self.call(expr.fn, expr.dtype, *(self._from_registers(arg, nest) for arg in expr.args))
        if x := self._input(expr, nest):
            name = f"held.{self._fixed[x]}" if x in self._fixed else f"inputs.{self._varying[x]}"
            return f"{name}[{self._place(x)}]"
        return self._register(expr) if isinstance(expr, Load) else self.value(expr)

    def _step(self, nest: Nest, joined: bool) -> Lines:
        kind, value = VALUE_TYPES[nest.out.dtype], self._from_registers(nest.value, nest)
        lines = [f"{kind} value = {identity(nest) if nest.inner else value};"]
        if nest.inner:
            lines += _unrolled([nest.inner], [f"value = {self.combined(nest, 'value', value)};"])
        if joined:
            join = f"[]({kind} a, {kind} b) {{ return {self.combined(nest, 'a', 'b')}; }}"
            lines.append(f"value = lc_across_lanes<LANES>(value, {join});")
        if nest.out.slot in self._columns.held:
            lines.append(f"{self._register(nest.out)} = value;")
        if self.block.buffers[nest.out.slot].space not in ("local", "state"):
            lines.append(f"if (results) {self._written(nest.out, 'value')}")
        return scoped("", _unrolled(nest.loops, lines))
