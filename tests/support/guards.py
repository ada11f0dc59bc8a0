"""Shows AddressSanitizer where buffers end inside the arenas that they share: see `native/guarded_runtime.c`."""

from math import prod

from plans import blocks_of

from lanec.ir import planner
from lanec.ir.graph import fixed_sizes
from lanec.ir.kernels import layout, memory, schedule
from lanec.ir.kernels.storage import ALIGNMENT, aligned, element_size

ARENA = GIVEN = -1  # in place of a launch, and of a domain


def leave_gaps(patch):
    """Plans that are made from now on have a gap after each buffer, and after each row of most activations."""
    for module in (layout, memory, planner, schedule):
        patch.setattr(module, "aligned", lambda size: aligned(size) + ALIGNMENT)


def permits(plan, codes, rows, blocks):
    """(launch, domain, block, offset, rows, stride, bytes). `blocks` has numbers and sizes, by kind."""
    found = [(ARENA, GIVEN, number, 0, 1, 0, size) for some in blocks.values() for number, size in some]
    found += [(ARENA, domain, None, 0, 1, 0, rows[domain] * size) for domain, size in enumerate(plan.row_bytes)]
    for index, launch in enumerate(launch for wave in plan.waves for launch in wave):
        if launch.guard:
            found.append((index, 0, None, launch.guard.offset * rows[0], rows[0], launch.guard.stride, 1))
        for buffer in {buffer for block in blocks_of(codes[launch.code]) for buffer in block.buffers}:
            if buffer.space not in ("activation", "constant", "state", "page"):
                continue
            offset, width = launch.args[buffer.number], element_size(buffer.element)
            size = (buffer.slab.size if buffer.slab else prod(fixed_sizes(buffer.shape))) * width
            if buffer.space != "activation":
                kind = "read-only" if buffer.slab and buffer.slab.read_only else buffer.space
                found += [(index, GIVEN, number, offset, 1, 0, size) for number, _ in blocks[kind]]
            elif count := rows[buffer.domain]:
                stride = buffer.stride * width
                shape = (1, 0, count * size) if stride == size else (count, stride, size)
                found.append((index, buffer.domain, None, offset * count, *shape))
    return found
