"""Turns each kernel into code with flat addresses, and a list of the tensors that a launch passes to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

from ..affine import INT_MAX, Dim, Symbol, leaves, nominal, of
from ..batching.positions import POS, START
from ..graph import Shape, StepGraph, Tensor, along, fixed_sizes
from ..ops import Literal, Mix
from ..target import Target
from .code import AttentionCode, Block, Buffer, Code, Keys, MatmulCode, SectionCode, StagesCode
from .expr import Load, Loop, Nest, Substitution, coefficient, loads, remember, symbols
from .groups import Tiled, epilogue_group, prologue_group, stages_group
from .kernel import FIXED_DOMAINS, Attention, Kernel, Matmul, Rows, Stage, Stages, flatten
from .levels import levels_in_place
from .storage import ALIGNMENT, StateLayout, Strips, aligned, element_size, flat_index
from .tiling import Group, Tile, group_of, simplified

OWN_CALL = of(Symbol(POS, 0, INT_MAX)) - of(Symbol(START, 0, INT_MAX))


class Argument(NamedTuple):
    tensor: Tensor
    buffer: Buffer


class Scheduler:
    """Schedules the kernels of one step."""

    def __init__(self, graph: StepGraph, kernels: Sequence[Kernel], layout: StateLayout, target: Target) -> None:
        self._layout, self._target = layout, target
        ports = enumerate((*graph.params, *graph.outputs))
        self._port_elements = {x: graph.stored_as.get(number, x.dtype) for number, x in ports}
        self._readers = Counter(x for kernel in flatten(kernels) for stage in kernel.all_stages() for x in stage.reads)
        self._readers.update(x for kernel in flatten(kernels) for x in kernel.guards)
        counts = [x.rows for x in (*graph.params, *(op.output for op in graph.ops)) if x.rows is not None]
        named = [of(leaf) for count in counts for leaf in leaves(count)]
        # The rows that kernels can run over. The first row counts are the ones that the parameters name.
        self.domains: tuple[Rows, ...] = tuple(dict.fromkeys([*FIXED_DOMAINS, *named, *counts]))  # type: ignore[list-item]
        self._arguments: dict[Argument, int] = {}

    def schedule(self, kernel: Kernel) -> tuple[Code, list[Argument]]:
        self._arguments = {}
        if isinstance(kernel, Matmul):
            code: Code = self._matmul(kernel)
        elif isinstance(kernel, Attention):
            code = self._attention(kernel)
        else:
            assert isinstance(kernel, Stages)
            tiled = stages_group(kernel, self._target)
            assert tiled is not None
            group = tiled[0]
            code = StagesCode(self._block(tiled, 0, self._private(kernel.stages)), group.parts, group.work, kernel.scan)
        return code, list(self._arguments)

    def _private(self, stages: Sequence[Stage]) -> set[Tensor]:
        """The results that only these stages read."""
        reads = Counter(x for stage in stages for x in stage.reads)
        return {s.out for s in stages if s.out.role != "state" and 0 < reads[s.out] == self._readers[s.out]}

    def _matmul(self, kernel: Matmul) -> MatmulCode:
        private = {stage.out for stage in kernel.prologue}
        vector = self._block(prologue_group(kernel.prologue, kernel.vector, kernel.rows), 1, private)
        ids = self._block(prologue_group((), kernel.ids, kernel.rows, axes=0), 1) if kernel.ids else None
        sections = []
        for section in kernel.sections:
            tiled = epilogue_group(section, kernel.rows, self._target)
            assert tiled is not None
            epilogue = self._block(tiled, len(section.members), self._private(section.epilogue))
            members = tuple(
                (self._argument(member.matrix, "matrix").number, nominal(member.sums.shape[-1]), port.stride)
                for member, port in zip(section.members, epilogue.buffers, strict=False)
            )
            sections.append(SectionCode(members, tiled[0].parts, epilogue))
        *stack, _, inputs = map(nominal, kernel.members[0].matrix.shape)
        items = kernel.vector.out.row_size // inputs
        return MatmulCode(inputs, items, stack[0] if stack else 0, vector, ids, tuple(sections))

    def _attention(self, kernel: Attention) -> AttentionCode:
        def hook(*stages: Stage) -> Block:
            return self._block(group_of(stages, [stage.out for stage in stages]), len(stages))

        op, q, values = kernel.op, kernel.op.q, kernel.op.values
        key_heads = nominal(values.shape[1])
        width, score = nominal(values.shape[2]), None
        if kernel.score:
            private = {stage.out for stage in kernel.score if stage.nest.fn != "check"}
            score = self._block(group_of(kernel.score, [kernel.score[-1].out]), 1, private)
        whole_vectors = width % self._target.vector_width == 0
        return AttentionCode(
            items=nominal(q.shape[0]) if q.rows is None else 1,
            key_heads=key_heads,
            group=nominal(q.shape[1]) // key_heads,
            features=nominal(q.shape[2]),
            width=width,
            causal=kernel.causal,
            softmax=not isinstance(op, Mix),
            window=kernel.window,
            scale=op.scale,
            shared=not _varies(kernel.keys) and not _varies(kernel.values),
            one_query=q.shape[0] == 1,
            extent=hook(*kernel.extent),
            query=hook(*kernel.query),
            keys=_keys(hook(kernel.keys), "keys", "#p", "#i1"),
            values=_keys(hook(kernel.values), "values" if whole_vectors else "", "#i1", "#p"),
            score=score,
            result=self._block(group_of([kernel.result], kernel.result.reads), 1),
        )

    def _block(self, tiled: Tiled | None, ports: int, private: Collection[Tensor] = ()) -> Block:
        assert tiled is not None
        group, tensors = tiled
        tables = {nest.table for nest in group.nests if nest.fn == "lookup"}
        checks = {nest.out.slot for nest in group.nests if nest.fn == "check"}
        buffers, strips, tiles = [], dict(group.strips), group.tiles_by_slot()
        for slot, x in enumerate(tensors):
            shape = _tile_shape(x.shape, tiles[slot]) if slot < ports or x in private else None
            if shape is not None:
                space = "port" if slot < ports else "local"
                fits = slot in strips and shape[strips[slot].axis] % strips[slot].width == 0
                buffers.append(Buffer(space, x.dtype, shape, slot, prod(shape), strips=strips[slot] if fits else None))
            else:
                space = "matrix" if slot in tables else "check" if slot in checks else ""
                buffers.append(self._argument(x, space, strips.get(slot)))
        return _addressed(group, tuple(buffers), self.domains[len(FIXED_DOMAINS) :])

    def _argument(self, x: Tensor, space: str, strips: Strips | None = None) -> Buffer:
        buffer = Buffer(space, x.dtype, ()) if space else self._place(x)
        if buffer.space == "constant":
            buffer = buffer._replace(strips=strips)
        return buffer._replace(number=self._arguments.setdefault(Argument(x, buffer), len(self._arguments)))

    def _place(self, x: Tensor) -> Buffer:
        if x.role == "state":
            slab = self._layout.slabs[x.name]
            space = "page" if slab.paged or slab.read_only else "state"
            return Buffer(space, slab.element, x.shape, slab=slab._replace(offset=0))
        domain, size = 0 if x.rows is None else self.domains.index(x.rows), element_size(x.dtype)
        if x.role == "constant" and (x.op is None or isinstance(x.op, Literal)):
            return Buffer("constant", x.dtype, x.shape)
        if element := self._port_elements.get(x):
            return Buffer("argument" if x.op is None else "result", element, x.shape, 0, x.row_size, domain)
        packed = domain and x.row_size * size < ALIGNMENT  # short rows along a count stay contiguous
        return Buffer(
            "activation", x.dtype, x.shape, 0, x.row_size if packed else aligned(x.row_size * size) // size, domain
        )


def _varies(stage: Stage) -> bool:
    """Whether it gives each call of a sequence something else."""
    own = (x for load in loads(stage.nest) if len(load.at) == len((x := stage.operands[load.slot]).shape))
    return POS in symbols(stage.nest.value) or any(x.role not in ("state", "constant") for x in own)


def _tile_shape(shape: Shape, tiles: Sequence[Tile]) -> tuple[int, ...] | None:
    """None if a task can see a whole row count of it, which has no fixed size."""
    for tile in tiles:
        shape = along(shape, tile.axis, tile.width)
    fixed = fixed_sizes(shape)
    return fixed if fixed == shape else None


@remember
def _addressed(group: Group, buffers: tuple[Buffer, ...], counts: tuple[Dim, ...]) -> Block:
    tiles = group.tiles_by_slot()

    def address(load: Load) -> Load:
        buffer, at = buffers[load.slot], load.at
        if buffer.slab:
            return load._replace(at=buffer.slab.address(at))
        if len(at) > len(buffer.shape):
            return load._replace(at=(at[0] - OWN_CALL, flat_index(at[1:], buffer.shape)))
        if buffer.space in ("port", "local"):
            for tile in tiles[load.slot]:
                at = along(at, tile.axis, at[tile.axis] - tile.start)
        if buffer.strips:
            return load._replace(at=(0, buffer.strips.address(at, buffer.shape)))
        if buffer.domain:
            return load._replace(at=(at[0], flat_index(at[1:], buffer.shape[1:])))
        return load._replace(at=(0, flat_index(at, buffer.shape)))

    nests = [Substitution({}, address).nest(nest) for nest in group.nests]
    if any(x.slab and (x.slab.strips or x.slab.every > 1) for x in buffers):  # a loop may run across strips or pages
        nests = [piece for nest in nests for piece in simplified(nest)]
    return Block(buffers, tuple(_ordered(nest, buffers) for nest in nests), counts)


def _ordered(nest: Nest, buffers: Sequence[Buffer]) -> Nest:
    """Moves the loop along which memory is contiguous innermost."""
    reads = loads(nest)

    def cost(loop: Loop, accesses: Sequence[Load]) -> float:
        steps = [_step(access, loop.symbol, buffers) for access in accesses]
        return (1 + sum(0 if step == 0 else 1 if step == 1 else 8 for step in steps)) / min(
            8, max(1, nominal(loop.extent))
        )

    free = [loop for loop in nest.loops if not loop.serial]
    if not free or nest.fills or nest.fn == "cumsum":
        return nest
    best = min(reversed(free), key=lambda loop: cost(loop, [*reads, nest.out]))
    nest = nest._replace(loops=(*(loop for loop in nest.loops if loop is not best), best))
    if nest.inner and nest.fn != "argmax":
        joining = 16 / max(1, nominal(nest.inner.extent))  # the lanes' partial results must be joined
        if cost(best, [*reads, nest.out]) < cost(nest.inner, reads) + min(1, joining):
            return nest._replace(across=True)
    return nest


def _step(access: Load, symbol: Symbol, buffers: Sequence[Buffer]) -> int | None:
    lead, step = (coefficient(index, symbol.name) for index in access.at)
    if lead is None or step is None or (lead and buffers[access.slot].slab):
        return None
    return step + lead * buffers[access.slot].stride


def _keys(block: Block, order: str, contiguous: str, strided: str) -> Keys:
    """Keys and values that lie in a cache as the kernel wants them are read in place."""
    load = block.nests[0].value if len(block.nests) == 1 else None
    if isinstance(load, Load) and (slab := block.buffers[load.slot].slab) and slab.order == order:
        page, offset = load.at
        stride = coefficient(offset, strided)
        one_page = coefficient(page, contiguous) == coefficient(page, strided) == 0
        if one_page and stride is not None and coefficient(offset, contiguous) == 1:
            return Keys(block, Substitution({contiguous: 0, strided: 0}).load(load), stride)
    return Keys(block, None, nominal(block.buffers[0].shape[1]), levels_in_place(block, order))
