"""How the stages of each kind of kernel are tiled. Each function gives none where they cannot be."""

from __future__ import annotations

from collections.abc import Sequence

from ..affine import nominal
from ..graph import Tensor
from ..target import Target
from .kernel import Rows, Section, Stage, Stages
from .storage import Strips
from .strips import by_strips
from .tiling import Group, by_any_axis, by_columns, by_items, by_rows, group_of, renumbered, simplified

Tiled = tuple[Group, list[Tensor]]  # with the tensor in each slot


def stages_group(kernel: Stages, target: Target) -> Tiled | None:
    """A single stage, a sweep and a scan can always run, if need be in one part."""
    whole, tensors = group_of(kernel.stages)
    if kernel.parts:
        return whole._replace(parts=kernel.parts), tensors
    if kernel.scan:  # state passes from row to row, so each of its elements must stay with one task
        carried = frozenset(slot for slot, x in enumerate(tensors) if x.role == "state" and x in kernel.writes)
        staged, _ = group_of(kernel.stages, simplify=False)
        if kernel.strips and (striped := by_strips(staged._replace(shared=staged.shared | carried), carried)):
            return striped, tensors
        whole = whole._replace(shared=whole.shared | carried)
    group = _by_rows(whole, kernel.rows)
    if group is None:
        return None
    tiled = by_any_axis(group, target.vector_width, kernel.scan)
    return (tiled or group, tensors) if tiled or kernel.scan or kernel.apart or len(kernel.stages) == 1 else None


def in_strips(kernel: Stages, target: Target) -> dict[Tensor, Strips]:
    """The tensors that a scan would have laid out in strips."""
    tiled = stages_group(kernel, target) if kernel.strips else None
    return {tiled[1][slot]: strips for slot, strips in tiled[0].strips} if tiled else {}


def epilogue_group(section: Section, rows: Rows, target: Target) -> Tiled | None:
    """Its ports are the members' sums."""
    ports = len(section.members)
    whole, tensors = group_of(section.epilogue, [member.sums for member in section.members])
    group = _by_rows(whole, rows)
    if group and _has_items(tensors[0], 1):
        group = by_items(group, ports)
    group = group and by_columns(group, ports, nominal(section.members[0].matrix.shape[-1]), target.vector_width)
    return (group, tensors) if group else None


def prologue_group(prologue: Sequence[Stage], last: Stage, rows: Rows, axes: int = 1) -> Tiled | None:
    """Its port is the output of `last`, which has `axes` axes for each item.

    Where the prologue cannot be split by items, each item repeats it.
    """
    whole, tensors = group_of((*prologue, last), [last.out])
    group = _by_rows(whole, rows)
    if group is None or not _has_items(last.out, axes):
        return (group, tensors) if group else None
    if tiled := by_items(group, 1):
        return tiled, tensors
    uncut = renumbered(last.nest, tuple(map(tensors.index, last.operands)))  # it has one loop over all items
    final = by_items(group._replace(nests=(uncut,), shared=frozenset({0})), 1)
    assert final is not None
    nests = (*(nest for nest in group.nests if nest.out.slot), *simplified(final.nests[0]))
    return final._replace(nests=nests, shared=group.shared), tensors


def _by_rows(group: Group, rows: Rows) -> Group | None:
    return group if isinstance(rows, str) else by_rows(group, rows)


def _has_items(x: Tensor, axes: int) -> bool:
    return len(x.shape) - (x.rows is not None) > axes
