"""Routed experts: the vectors are sorted by expert, and each expert multiplies its own in one grouped matmul."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lanec.ir.ops import Matmul

from . import functions as f
from .code import Slot, Value
from .lowering import Lowering
from .naming import Made


def lower_routed(code: Lowering, op: Matmul, vector: Slot) -> Slot:
    """Matmuls with the same ids share the sort, and those with the same vectors share their sorted copy."""
    ids, recipe = code.rows(op.ids[0]), code.naming.recipes.get(op.matrix)
    ids = code.emit(for_each_vector, ids, vector)
    order, places, counts = code.emit_many(3, sort_by_expert, ids, op.matrix.shape[0])
    numbered = isinstance(recipe, Made) and recipe.function is f.stack
    matrices = map(code.weight, recipe.parts) if numbered else [code.value(op.matrix)]  # type: ignore[union-attr]
    products = code.emit(grouped, code.emit(in_order, vector, ids, order), counts, *matrices)
    return code.emit(in_place, products, ids, places)


def for_each_vector(ids: Value, vectors: Value) -> Value:
    return ids.expand(torch.broadcast_shapes(ids.shape, vectors.shape[:-1]))


def sort_by_expert(ids: Value, experts: int) -> tuple[Value, Value, Value]:
    """The vectors in their new order, the new place of each, and each expert's number of them."""
    flat = f.clamp(ids, experts).reshape(-1).long()
    order = flat.argsort(stable=True)
    return order, order.argsort(), flat.new_zeros(experts).index_add(0, flat, torch.ones_like(flat))


def in_order(vectors: Value, ids: Value, order: Value) -> Value:
    return vectors.expand(*ids.shape, -1).reshape(-1, vectors.shape[-1]).index_select(0, order)


def in_place(products: Value, ids: Value, places: Value) -> Value:
    return products.index_select(0, places).reshape(*ids.shape, -1)


def grouped(vectors: Value, counts: Value, *matrices: Value) -> Value:
    """`matrices` are one stack, or one for each expert."""
    if f.is_autocast(vectors) and matrices[0].dtype != torch.float64:
        matrices = tuple([x.to(torch.get_autocast_dtype(vectors.device.type)) for x in matrices])
    return torch.ops.lanec.grouped_matmul(vectors.to(matrices[0].dtype), counts, list(matrices), False)


def _each(matrices: Sequence[Value]) -> Sequence[Value]:
    return matrices[0].unbind() if matrices[0].dim() == 3 else matrices


# Ops of their own, so that torch.compile and the meta device need not know the counts. torch's `grouped_mm` takes
# neither float64, nor rows that are not a multiple of 16 bytes, nor matrices that lie apart.
def _matmul(vectors: Value, counts: Value, matrices: list[Value], transposed: bool) -> Value:
    result, sizes = _blank_products(vectors, counts, matrices, transposed), counts.tolist()
    for own, matrix, out in zip(vectors.split(sizes), _each(matrices), result.split(sizes), strict=True):
        torch.mm(own, matrix if transposed else matrix.T, out=out)
    return result


def _outer(gradient: Value, vectors: Value, counts: Value, stacked: bool) -> list[Value]:
    """The gradients of the matrices. An expert with no vectors gets zeros."""
    results, sizes = _blank_matrices(gradient, vectors, counts, stacked), counts.tolist()
    for left, right, out in zip(gradient.split(sizes), vectors.split(sizes), _each(results), strict=True):
        torch.mm(left.T, right, out=out)
    return results


def _blank_products(vectors: Value, counts: Value, matrices: list[Value], transposed: bool) -> Value:
    return vectors.new_empty(vectors.shape[0], matrices[0].shape[-1 if transposed else -2])


def _blank_matrices(gradient: Value, vectors: Value, counts: Value, stacked: bool) -> list[Value]:
    experts, shape = counts.shape[0], (gradient.shape[1], vectors.shape[1])
    return [vectors.new_empty(experts, *shape)] if stacked else [vectors.new_empty(shape) for _ in range(experts)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Value) -> None:
    vectors, counts, matrices, _ = inputs
    ctx.trained = any(x.requires_grad for x in matrices)
    ctx.save_for_backward(vectors if ctx.trained else None, counts, *matrices)


def _backward(ctx: Any, gradient: Value) -> tuple[Any, ...]:
    vectors, counts, *matrices = ctx.saved_tensors
    stacked, ops = matrices[0].dim() == 3, torch.ops.lanec
    of_matrices = ops.grouped_outer(gradient, vectors, counts, stacked) if ctx.trained else [None] * len(matrices)
    return ops.grouped_matmul(gradient, counts, matrices, True), None, of_matrices, None


_MATMUL = "(Tensor vectors, Tensor counts, Tensor[] matrices, bool transposed) -> Tensor"
_OUTER = "(Tensor gradient, Tensor vectors, Tensor counts, bool stacked) -> Tensor[]"
_matmul_op = torch.library.custom_op("lanec::grouped_matmul", _matmul, mutates_args=(), schema=_MATMUL)
_matmul_op.register_fake(_blank_products)
_matmul_op.register_autograd(_backward, setup_context=_save)
torch.library.custom_op("lanec::grouped_outer", _outer, mutates_args=(), schema=_OUTER).register_fake(_blank_matrices)
