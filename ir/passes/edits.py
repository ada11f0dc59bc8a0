"""Lets each sequence replace named values, or add to them. The edits are state, which starts as zeros: no edit."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

from lanec.base.errors import Error

from .. import affine
from ..builder import MAX_RUNTIME_ELEMENTS, Builder
from ..edits import ADD, EDIT_STEP, GIVEN, REPLACE
from ..graph import Op, Range, StepGraph, Tensor, fixed_sizes
from ..ops import Gather, Iota, Reduce
from .rewrite import rewrite

NARROWER = "name other values in `edit`, or rename this one"


class Pool(NamedTuple):
    spans: Tensor  # [3, rows]: the number of each row's value, from 1; its first position; and the one after its last
    rows: Tensor  # [rows, 2, the largest value's size]


def with_edits(graphs: Mapping[str, StepGraph], names: Collection[str], rows: int) -> dict[str, StepGraph]:
    """Each of `names` must be bound to a tensor of its own."""
    if EDIT_STEP in graphs:
        raise Error(f"`edit` adds a step `{EDIT_STEP}`, and the program already has one", "rename that step")
    shapes = {name: _shape(graphs, name) for name in sorted(names)}
    widest = max(shapes, key=lambda name: prod(shapes[name]))
    if rows * 2 * (width := prod(shapes[widest])) > MAX_RUNTIME_ELEMENTS:
        raise Error(f"`{widest}` is too large to edit at {rows:,} positions", "lower `edit_positions`")
    pool = Pool(Tensor("edit.spans", (3, rows), "i32", "state"), Tensor("edit.rows", (rows, 2, width), "f32", "state"))
    own = {name: Tensor(f"{name}.edit", (2, *shape), "f32", "state") for name, shape in shapes.items()}
    taken = {x.name for graph in graphs.values() for x in graph.declared}
    for name in taken.intersection(x.name for x in (*pool, *own.values())):
        raise Error(f"`edit` adds the state `{name}`, and the program already has such a tensor", "rename that tensor")
    edited = {step: _edited_step(graph, own, pool) for step, graph in graphs.items()}
    return edited | {EDIT_STEP: _loader(own, pool, next(iter(graphs.values())).context)}


def _shape(graphs: Mapping[str, StepGraph], name: str) -> tuple[int, ...]:
    """A value's shape at one position, on which the steps must agree."""
    (first, x), *others = ((step, graph.bindings[name]) for step, graph in graphs.items() if name in graph.bindings)
    for step, y in others:
        if (y.dtype, fixed_sizes(y.shape)) != (x.dtype, fixed_sizes(x.shape)):
            raise Error(f"`{name}` is {x.type} in `{first}`, and {y.type} in `{step}`", NARROWER, y.origin)
    if {"decode", "prefill"} <= graphs.keys():
        one, many = (graphs[step].bindings.get(name) for step in ("decode", "prefill"))
        if (one or many) and not (one and many and many.rows == graphs["prefill"].params[0].rows):
            message = f"`{name}` cannot be edited, since `decode` and `prefill` do not both have it for each token"
            raise Error(message, "name another value in `edit`, or leave `prefill` out of the program", x.origin)
    return fixed_sizes(x.shape)


def _edited_step(graph: StepGraph, own: Mapping[str, Tensor], pool: Pool) -> StepGraph:
    chosen = {
        graph.bindings[name]: (n, edit) for n, (name, edit) in enumerate(own.items(), 1) if name in graph.bindings
    }
    if not chosen:
        return graph

    def rule(b: Builder, op: Op, old: Op) -> Tensor | None:
        if old.output not in chosen:
            return None
        x = b.keep(op)
        pos = graph.params[1] if graph.name in ("decode", "prefill") else b.literal(0, "i32")
        if x.rows is not None:
            pos = b.map("add", pos, b.add(Iota(x.rows)))
        return _edited(b, x, pos, *chosen[old.output], pool)

    state = (*pool, *(edit for _, edit in chosen.values()))
    return rewrite(replace(graph, declared=(*graph.declared, *state)), rule)


def _edited(b: Builder, x: Tensor, pos: Tensor, number: int, everywhere: Tensor, pool: Pool) -> Tensor:
    """`pos` is a scalar, or has a position for each row of `x`. A value's spans do not overlap."""
    shape, lead = everywhere.shape[1:], pos.shape
    owner, start, stop = (b.reshape(b.slice(pool.spans, 0, Range(at, 1, 1)), pool.spans.shape[1:]) for at in range(3))
    pos = b.reshape(pos, (*lead, 1))
    inside = b.map("and", b.map("le", start, pos), b.map("lt", pos, stop))
    applies = b.map("i32", b.map("and", b.map("eq", owner, b.literal(number, "i32")), inside))
    counted = b.map("mul", applies, b.map("add", b.add(Iota(owner.shape[0])), b.literal(1, "i32")))
    row = b.map("sub", b.reshape(b.add(Reduce(counted, "max", len(lead))), lead), b.literal(1, "i32"))  # -1: none
    pooled = b.reshape(b.map("le", b.literal(0, "i32"), row), (*lead, *[1] * len(shape)))

    def half(at: int) -> Tensor:
        table = b.slice(b.slice(pool.rows, 1, Range(at, 1, 1)), 2, Range(0, 1, prod(shape)))
        here = b.reshape(b.add(Gather(table, (row,), 0)), x.shape)
        return b.map("where", pooled, here, b.reshape(b.slice(everywhere, 0, Range(at, 1, 1)), shape))

    mode, operand = half(0), half(1)
    added = b.map("where", b.map("eq", mode, b.literal(ADD, "f32")), b.map("add", x, operand), x)
    return b.map("where", b.map("eq", mode, b.literal(REPLACE, "f32")), operand, added)


def _loader(own: Mapping[str, Tensor], pool: Pool, context: int) -> StepGraph:
    """It takes only the rows that are in use, since a sequence's history keeps each call's arguments."""
    b, state = Builder(), (*pool, *own.values())
    params = (
        Tensor("spans", pool.spans.shape, "i32", "parameter"),
        Tensor("rows", (affine.of(affine.Symbol("used")), *pool.rows.shape[1:]), "f32", "parameter"),
        *(Tensor(name + GIVEN, edit.shape, "f32", "parameter") for name, edit in own.items()),
    )
    b.require(pool.rows.shape[0] - params[1].shape[0], "these are too many edits", "raise `edit_positions`")
    for target, value in zip(state, params, strict=True):
        b.write(target, value, [Range(0, 1, size) for size in value.shape])
    return StepGraph(EDIT_STEP, params, state, tuple(b.ops), (), context)
