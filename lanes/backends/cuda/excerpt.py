"""An excerpt of a plan: one launch of each distinct kernel. Equal layers share kernels, so depth adds nothing to it.

What a dropped launch would have written is read from the first launch of the same kernel. No memory is used twice, so
after a batch every intermediate can be read.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lanec.codegen.arguments import launches_in
from lanec.codegen.cuda.program import Entry, Program
from lanec.ir.graph import Op, Port, StepGraph, Tensor
from lanec.ir.kernels.code import Buffer
from lanec.ir.kernels.kernel import Attention, Kernel
from lanec.ir.kernels.schedule import Argument
from lanec.ir.kernels.storage import StateLayout, aligned, element_size
from lanec.ir.ops import Packed
from lanec.ir.pipeline import Compiled
from lanec.ir.plan import Launch, Plan, StepPlan

POSITIONS = 64  # that its paged state has

WORKING = ("activation", "result")  # the spaces of what a batch computes


class Site(NamedTuple):
    """A launch, and what it stands for."""

    launch: Launch
    kernel: Kernel
    arguments: Sequence[Argument]

    def ops(self) -> list[Op]:
        """Attention's other stages are parts of its `score`."""
        return [self.kernel.op] if isinstance(self.kernel, Attention) else [x.op for x in self.kernel.all_stages()]

    def tensors(self, *spaces: str) -> list[Tensor]:
        return [x for x, buffer in self.arguments if buffer.space in spaces]


class Place(NamedTuple):
    buffer: Buffer
    number: int  # the launch argument that names it


class Step(NamedTuple):
    graph: StepGraph
    sites: list[Site]  # those that are kept
    places: dict[Tensor, Place]  # of all that they read and write in working memory


class Excerpt:
    def __init__(self, compiled: Compiled, program: Program) -> None:
        self._compiled, self._program = compiled, program
        sites = {name: _sites(compiled, name) for name in compiled.plan.steps}
        twins: dict[Kernel, Site] = {}  # for each launch, the first of its kind
        for some in sites.values():
            firsts: dict[object, Site] = {}
            twins |= {x.kernel: firsts.setdefault((program.entry(x.launch).kernel, x.launch.domain), x) for x in some}
        kept = _with_writers([x for some in sites.values() for x in some], twins.values())
        self.state = {x.name: x for site in kept.values() for x in site.tensors("state", "page")}
        self.matrices: dict[Packed, int] = {}  # the number in the plan of each op's matrix
        self.constants: dict[Tensor, int] = {}  # with their offsets
        self.steps: dict[str, Step] = {}
        self._layout, self._constant_bytes = _layout(compiled.plan.state, self.state), 0
        self._constant_at = {offset: x for x, offset in compiled.constants}
        self._entries: dict[tuple[int, tuple[int, ...]], Entry] = {}
        plans = {name: self._step(name, some, kept, twins) for name, some in sites.items()}
        self.plan = Plan(plans, self._layout, self._constant_bytes)
        self.program = program._replace(entries=self._entries)

    def _step(
        self, name: str, sites: Sequence[Site], kept: Mapping[Kernel, Site], twins: Mapping[Kernel, Site]
    ) -> StepPlan:
        plan, own = self._compiled.plan.steps[name], [site for site in sites if site.kernel in kept]
        places: dict[Tensor, Place] = {}
        row_bytes = Counter[int]()
        for site in own:
            for (x, buffer), number in zip(site.arguments, site.launch.args, strict=True):
                if buffer.space == "activation":
                    number = row_bytes[buffer.domain]
                if buffer.space in WORKING and x in site.kernel.writes:
                    places[x] = Place(buffer, number)
                    size = aligned(buffer.stride * element_size(buffer.element))
                    row_bytes[buffer.domain] += size * (buffer.space == "activation")
        read = {x for site in own for x in site.tensors(*WORKING)} - places.keys()
        for site in sites:
            for (x, _), (twin, _) in zip(site.arguments, twins[site.kernel].arguments, strict=True):
                if x in read and x in site.kernel.writes:
                    places[x] = places[twin]
        self.steps[name] = Step(self._compiled.scheduled[name].graph, own, places)

        remaining = iter(sites)
        waves = [[next(remaining) for _ in wave] for wave in plan.waves]
        written = [self._layout.slabs[x.name] for site in own for x in site.kernel.writes if x.role == "state"]
        passed = (pair for site in own for pair in zip(site.arguments, site.launch.args, strict=True))
        used = {number for (_, buffer), number in passed if buffer.space in ("argument", "result")}
        count = len(plan.signature.params)
        ports = [_port(x, n in used) for n, x in enumerate((*plan.signature.params, *plan.signature.results))]
        return plan._replace(
            signature=plan.signature._replace(params=tuple(ports[:count]), results=tuple(ports[count:])),
            row_bytes=tuple(row_bytes[domain] for domain in range(len(plan.row_bytes))),
            waves=tuple(tuple(self._launch(x, places) for x in wave if x.kernel in kept) for wave in waves),
            writes_dense=any(not slab.paged and not slab.read_only for slab in written),
            writes_pages=any(slab.paged for slab in written),
            writes_read_only=any(slab.read_only for slab in written),
        )

    def _launch(self, site: Site, places: Mapping[Tensor, Place]) -> Launch:
        args = []
        for (x, buffer), number in zip(site.arguments, site.launch.args, strict=True):
            if x in places:
                number = places[x].number
            elif buffer.space in ("state", "page"):
                number = self._layout.slabs[x.name].offset
            elif buffer.space == "constant":
                number = self._constant(self._constant_at[number]) if x.row_size else 0
            elif buffer.space == "matrix":
                self.matrices |= {op: number for op in site.ops() if isinstance(op, Packed) and op.matrix is x}
            args.append(number)
        self._entries[site.launch.code, tuple(args)] = self._program.entry(site.launch)
        return site.launch._replace(args=tuple(args), guard=None)  # on all rows, so that every kernel gives results

    def _constant(self, x: Tensor) -> int:
        if x not in self.constants:
            self.constants[x] = self._constant_bytes
            self._constant_bytes += aligned(x.row_size * element_size(x.dtype))
        return self.constants[x]


def _sites(compiled: Compiled, step: str) -> list[Site]:
    launches = launches_in([compiled.plan.steps[step]])
    return [Site(launch, *rest) for launch, rest in zip(launches, compiled.scheduled[step].kernels, strict=True)]


def _with_writers(sites: Sequence[Site], chosen: Iterable[Site]) -> dict[Kernel, Site]:
    """State needs a launch that writes it, or it would be all zeros. So does a temporary, which no graph names."""
    writers: dict[Tensor, list[Site]] = defaultdict(list)
    for site in sites:
        for x in site.kernel.writes:
            if x.op is None:
                writers[x].append(site)
    kept = {site.kernel: site for site in chosen}
    pending = list(kept.values())
    while pending:
        for x, _ in pending.pop().arguments:
            if writers[x] and not any(site.kernel in kept for site in writers[x]):
                kept[writers[x][0].kernel] = writers[x][0]
                pending.append(writers[x][0])
    return kept


def _layout(whole: StateLayout, names: Iterable[str]) -> StateLayout:
    slabs, ends = {}, dict.fromkeys(("dense", "page", "read-only"), 0)
    for name in names:
        slab = whole.slabs[name]
        block = "page" if slab.paged else "read-only" if slab.read_only else "dense"
        shape = (min(POSITIONS, slab.shape[0]), *slab.shape[1:]) if slab.paged else slab.shape
        slabs[name] = slab._replace(shape=shape, offset=ends[block], window=None)
        ends[block] += aligned(slab.size * element_size(slab.element))
    return StateLayout(slabs, ends["dense"], ends["page"], ends["read-only"], whole.quantised, whole.pages)


def _port(port: Port, used: bool) -> Port:
    """An array that no launch names is made empty, but keeps its number. One with a row count still gives that."""
    return port._replace(shape=(0,)) if not used and port.shape and isinstance(port.shape[0], int) else port
