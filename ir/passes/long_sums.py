"""Long sums of floats. A running total loses each term's low bits, so its error grows with the number of terms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from math import prod

from ..affine import Dim
from ..builder import MAX_AXES, Builder
from ..graph import Op, Range, StepGraph, Tensor, along, fixed_sizes, viewed
from ..job import Job
from ..ops import Matmul, Matvec, Reduce, Reshape
from ..scalars import FLOAT
from .rewrite import args_of, rewrite, with_rank

BLOCK = 512  # terms
LONGEST = 1 << 15  # terms that stay one sum; no model's norm has more
LONGEST_PACKED = 1 << 18  # inputs of a packed matrix, whose kernels sum in blocks of their own


def split_long_sums(graph: StepGraph, job: Job, longest: int = LONGEST) -> StepGraph:
    """A long sum or dot product becomes a sum of the sums of blocks, which threads can also divide."""

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if op.output.dtype not in FLOAT or op.output.role == "constant" or not op.inputs:
            return None
        x = op.inputs[0]
        if len(x.shape) >= MAX_AXES - 1 or not x.row_size:
            return None
        match op:
            case Reduce(fn="sum") if not isinstance(x.shape[op.axis], int):
                factors = args_of(x, "mul") if len(graph.users[old.inputs[0]]) == 1 else ()
                return _sum_of_rows(builder, [builder.broadcast(y, x.shape) for y in factors] or [x])
            case Reduce(fn="sum") if _exceeds(x.shape[op.axis], longest):
                job.matched(op.origin, "this sum is taken in blocks")
                return _sum(builder, x, op.axis)
            case Matvec(_, vector) | Matmul(_, vector, ()) if x.rows is None or len(x.shape) > 2:
                packed = x.dtype == "f32" and any(y.role == "constant" for y in viewed(x) | viewed(vector))
                if _exceeds(x.shape[-1], LONGEST_PACKED if packed else longest):
                    job.matched(op.origin, "this matmul is summed in blocks")
                    return _matvec(builder, x, vector)
        return None

    return rewrite(graph, rule)


def _exceeds(size: Dim, limit: int) -> bool:
    return isinstance(size, int) and size > limit


def _cut(builder: Builder, x: Tensor, axis: int, block: int) -> tuple[Tensor, Tensor]:
    """The whole blocks, with `axis` as [blocks, block], and what is left."""
    blocks, left = x.shape[axis] // block, x.shape[axis] % block
    whole = builder.slice(x, axis, Range(0, 1, blocks * block))
    rest = builder.slice(x, axis, Range(blocks * block, 1, left))
    return builder.add(Reshape(whole, along(x.shape, axis, blocks, block))), rest


def _sum(builder: Builder, x: Tensor, axis: int) -> Tensor:
    if not _exceeds(x.shape[axis], BLOCK):
        return builder.add(Reduce(x, "sum", axis))
    return _sum_of_blocks(builder, *_cut(builder, x, axis, BLOCK), axis)


def _sum_of_rows(builder: Builder, factors: Sequence[Tensor]) -> Tensor:
    """Fewer than `LONGEST` rows are all left over, and so stay one sum.

    What is cut along a row count gets stored, so factors are cut apart, and keep their fused multiply-add.
    """
    parts = zip(*(_cut(builder, x, 0, LONGEST) for x in factors), strict=True)
    blocks, rest = (reduce(partial(builder.map, "mul"), part) for part in parts)
    return _sum_of_blocks(builder, blocks, rest, 0)


def _sum_of_blocks(builder: Builder, blocks: Tensor, rest: Tensor, axis: int) -> Tensor:
    sums = builder.reshape(_sum(builder, blocks, axis + 1), along(blocks.shape, axis + 1))
    total = _sum(builder, sums, axis)
    return total if rest.shape[axis] == 0 else builder.map("add", total, _sum(builder, rest, axis))


def _matvec(builder: Builder, m: Tensor, v: Tensor) -> Tensor:
    """Blocks are long enough to read a row in long runs, and that their sums take no more room than the operands."""
    vectors = prod(fixed_sizes(v.shape[:-1])) // prod(fixed_sizes(m.shape[:-2]))
    block = BLOCK * max(1, min(vectors, *fixed_sizes(m.shape[-2:])) // BLOCK) if vectors > 1 else 8 * BLOCK
    rank = max(len(m.shape) - 1, len(v.shape))
    m, v = with_rank(builder, m, rank + 1), with_rank(builder, v, rank)
    (m_blocks, m_rest), (v_blocks, v_rest) = _cut(builder, m, rank, block), _cut(builder, v, rank - 1, block)
    # [..., blocks, n, block] times [..., blocks, block], so that each block is a matmul like the whole.
    m_blocks = builder.transpose(m_blocks, [*range(rank - 1), rank, rank - 1, rank + 1])
    total = _sum(builder, builder.add(Matvec(m_blocks, v_blocks)), rank - 1)
    total = builder.reshape(total, along(total.shape, rank - 1))
    return total if m_rest.shape[-1] == 0 else builder.map("add", total, builder.add(Matvec(m_rest, v_rest)))
