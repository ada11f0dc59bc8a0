"""Cuts a `top_k` sweep of one line of scores in two, so that threads can share the keys of a single row."""

from __future__ import annotations

from typing import NamedTuple

from lanec.ir.affine import Symbol, bounds, least, most, of
from lanec.ir.formats import KEY_BLOCK
from lanec.ir.kernels.code import Block, Buffer, StagesCode
from lanec.ir.kernels.expr import PART, Load, Nest, Position, dtype_of

PART_BLOCKS = 4
PART_KEYS = PART_BLOCKS * KEY_BLOCK


class Ranking(NamedTuple):
    """Each has one port. Scores are offered in the same order as by the whole sweep, so the result is the same."""

    extent: Block  # gives the number of parts that reach the row's last key
    fill: Block  # writes one part's scores, each at its key's index
    rank: Block  # reads all of them


def ranking_of(code: StagesCode) -> Ranking | None:
    """None unless the sweep is such a one, and no block of keys depends on those before."""
    buffers, nests = code.block.buffers, code.block.nests
    swept = [index for index, nest in enumerate(nests) if nest.blocks]
    if code.scan or code.parts > 1 or not swept:
        return None
    before, (*tiles, offer), after = nests[: swept[0]], nests[swept[0] : swept[-1] + 1], nests[swept[-1] + 1 :]
    if offer.fn != "offer" or offer.loops or dtype_of(offer.value) != "f32":
        return None
    if any(nest.fn in ("offer", "cumsum") for nest in tiles):  # a second line of scores; a running sum
        return None
    if any(buffers[nest.out.slot].space != "local" for nest in (*before, *tiles)):
        return None

    def block(element: str, *own: Nest) -> Block:
        return Block((*buffers, Buffer("port", element, (parts * PART_KEYS,))), own, code.block.counts)

    assert offer.blocks and offer.inner
    first, end = offer.blocks
    parts = max(1, -(-bounds(end)[1] // PART_BLOCKS))
    start = of(Symbol(PART, 0, parts - 1)) * PART_BLOCKS
    own_blocks = most(first, start), least(end, start + PART_BLOCKS)
    score = Load(len(buffers), (0, offer.first_id + of(offer.inner.symbol)), "f32")
    scoring = (nest._replace(blocks=own_blocks) for nest in (*tiles, Nest((offer.inner,), score, offer.value)))
    return Ranking(
        block("i32", Nest((), Load(len(buffers), (0, 0), "i32"), Position((end + PART_BLOCKS - 1) // PART_BLOCKS))),
        block("f32", *(nest for nest in before if nest.fn != "offer"), *scoring),
        block("f32", *before, offer._replace(value=score), *after),
    )
