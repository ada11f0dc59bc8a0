"""What must hold of a step's kernels, waves and memory plan after every pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations

from ..graph import Tensor
from ..ops import Literal
from .expr import Load, loads
from .graph import KernelGraph
from .kernel import LOGITS_ROWS, Attention, Kernel, Matmul, Stage, flatten
from .storage import element_size


def kernel_faults(step: KernelGraph) -> Iterator[str]:
    kernels = list(flatten(step.kernels))
    if step.waves:
        in_waves = [kernel for wave in step.waves for kernel in wave]
        if len(in_waves) != len(kernels) or set(in_waves) != set(kernels):
            yield "the waves do not hold each kernel once"
        kernels = in_waves
        yield from _races(step.waves)
    stages = [stage for kernel in kernels for stage in kernel.all_stages()]
    yield from _flow_faults(kernels, step.graph.outputs)
    yield from _state_faults(stages, step)
    for stage in {id(stage.nest): stage for stage in stages}.values():  # equal layers have the same nests
        yield from _nest_faults(stage)
    if step.row_bytes:
        yield from _memory_faults(step)


def _is_given(x: Tensor) -> bool:
    return x.role in ("parameter", "state") or (x.role == "constant" and (x.op is None or isinstance(x.op, Literal)))


def _flow_faults(kernels: Sequence[Kernel], results: Sequence[Tensor]) -> Iterator[str]:
    """Each activation is written once, before it is read, and for all the rows that read it."""
    writers: dict[Tensor, Kernel] = {}
    for kernel in kernels:
        own = set[Tensor]()  # at first, the tiles that the kernel's driver fills
        if isinstance(kernel, Matmul):
            own = {member.sums for member in kernel.members}
        elif isinstance(kernel, Attention):
            own = set(kernel.result.reads)
        if kernel.guard and (kernel.guard not in writers or writers[kernel.guard].rows == LOGITS_ROWS != kernel.rows):
            yield f"a kernel is guarded by `{kernel.guard.name}`, which is not computed for its rows"
        for stage in kernel.all_stages():
            for x in stage.reads:
                if x in own or _is_given(x):
                    continue
                if x not in writers:
                    yield f"`{stage.out.name}` reads `{x.name}` before it is written"
                elif writers[x].rows == LOGITS_ROWS != kernel.rows:
                    yield f"`{stage.out.name}` reads `{x.name}` for rows that are never computed"
            own.add(stage.out)
        for x in kernel.writes:
            if x.role != "state" and writers.setdefault(x, kernel) is not kernel:
                yield f"two kernels write `{x.name}`"
    yield from (f"no kernel writes the result `{x.name}`" for x in results if x.row_size and x not in writers)


def _state_faults(stages: Sequence[Stage], step: KernelGraph) -> Iterator[str]:
    """A write to state keeps its place in the program among all the other uses of that state."""
    position = {op: at for at, op in enumerate(step.graph.all_ops())}
    used: dict[Tensor, int] = {}  # the latest positions so far
    written: dict[Tensor, int] = {}
    for stage in stages:
        for x in (x for x in stage.reads if x.role == "state"):
            at = position[stage.op]
            if not (stage.looks_back and x is not stage.out) and at < (used if x is stage.out else written).get(x, 0):
                yield f"`{stage.op!r}` uses `{x.name}` out of the program's order"
            used[x] = max(at, used.get(x, 0))
            if x is stage.out:
                written[x] = at


def _nest_faults(stage: Stage) -> Iterator[str]:
    def fits(load: Load) -> bool:
        x = stage.operands[load.slot]
        return load.dtype == x.dtype and 0 <= len(load.at) - len(x.shape) <= stage.looks_back

    for load in (stage.nest.out, *loads(stage.nest)):
        if load.slot >= len(stage.operands) or not fits(load):
            yield f"`{stage.out.name}` has an access that does not fit its operand {load.slot}"


def _races(waves: Sequence[Sequence[Kernel]]) -> Iterator[str]:
    for number, wave in enumerate(waves):
        for one, other in combinations(wave, 2):
            for x in (one.writes.keys() & other.reads.keys()) | (other.writes.keys() & one.reads.keys()):
                yield f"in wave {number}, one kernel writes `{x.name}` and another reads it"


def _memory_faults(step: KernelGraph) -> Iterator[str]:
    """No activation is overwritten while a later wave still needs it."""
    buffers, starts = step.activations, step.offsets
    ends = {x: starts[x] + buffer.stride * element_size(buffer.element) for x, buffer in buffers.items()}
    yield from (f"`{x.name}` lies outside its arena" for x in buffers if ends[x] > step.row_bytes[buffers[x].domain])
    last_read = {x: number for number, wave in enumerate(step.waves) for kernel in wave for x in kernel.reads}
    live: list[Tensor] = []
    for number, wave in enumerate(step.waves):
        live = [x for x in live if last_read.get(x, 0) > number]
        for x in (x for kernel in wave for x in kernel.writes if x in buffers):
            for other in live:
                if buffers[other].domain == buffers[x].domain and starts[x] < ends[other] and starts[other] < ends[x]:
                    yield f"`{x.name}` overwrites `{other.name}`, which is still needed"
            if last_read.get(x, 0) > number:
                live.append(x)
