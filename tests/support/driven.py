"""Runs a CPU lane's batches in `codegen/native/driver.c`, built for another CPU or with a sanitiser."""

import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from guards import leave_gaps, permits

from lanec.base import cache, keys
from lanec.codegen.abi import LOGITS_ROWS, NO_ERROR
from lanec.codegen.cpu.emit import emit
from lanec.codegen.cpu.toolchain import NATIVE, Toolchain, format_source
from lanec.ir.graph import NUMPY_TYPES
from lanec.lanes.backends import build, cpu
from lanec.lanes.backends.cpu.native import interface
from lanec.lanes.backends.cpu.streaming import routes_of
from lanec.lanes.backends.planned import batch_shape, raise_failed_check

SUPPORT = Path(__file__).parents[1] / "codegen" / "native"
TO_KERNELS, TO_FORMAT = -1, -2


class Image:
    """Buffers, and the pointers between them."""

    def __init__(self):
        self.buffers, self.links = [], []

    def add(self, data):
        self.buffers.append(
            np.frombuffer(interface().buffer(data) if isinstance(data, interface().CData) else data, "u1")
        )
        return len(self.buffers) - 1

    def link(self, buffer, kind, index, field, target, offset=0):
        place = interface().sizeof(kind) * index + (interface().offsetof(kind, field) if field else 0)
        self.links.append((buffer, place, target, offset))

    def run(self, command, threads, segments):
        parts = [np.int64([threads, segments, len(self.buffers)])]
        parts += [part for buffer in self.buffers for part in (np.int64(len(buffer)), buffer)]
        parts += [np.int64(len(self.links)), np.int64(self.links)]
        done = subprocess.run(command, input=b"".join(x.tobytes() for x in parts), capture_output=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, b""), done.stderr.decode()
        after = np.split(np.frombuffer(done.stdout, "u1"), np.cumsum([len(buffer) for buffer in self.buffers])[:-1])
        for buffer, contents in zip(self.buffers, after, strict=True):
            if buffer.flags.writeable:
                buffer[:] = contents


@dataclass(frozen=True)
class Driver:
    toolchain: Toolchain
    flags: tuple = ()
    runner: tuple = ()
    runtime: Path = NATIVE / "runtime.c"
    guarded: bool = False  # whether its runtime reads permits
    arguments: tuple = ()

    def install(self, patch):
        """From now on, lanes are planned as usual, and their batches run in the driver."""
        codes, programs, generate, own_digest = {}, {}, cpu.CpuBuilder.generate, build.own_digest

        def generate_for_driver(builder, compiled, formats):
            source, jobs = generate(builder, compiled, formats)
            codes[source] = compiled.codes
            return source, jobs | {"kernels": partial(builder.toolchain.kernels, emit([]))}  # they never run here

        def run(backend, step, segments):
            source, formats = backend.build.generated, sorted({matrix.layout for matrix in backend.build.matrices})
            if (key := (source, *formats)) not in programs:
                programs[key] = self.program(source, formats)
            command = [*self.runner, programs[key], *self.arguments]
            return run_batch(command, formats, backend, step, segments, codes[source] if self.guarded else None)

        patch.setattr(cpu.CpuBuilder, "generate", generate_for_driver)
        patch.setattr(build, "_is_current", lambda build: False)  # a warm start would not show the codes
        patch.setattr(build, "own_digest", lambda: (own_digest(), "driven", self.guarded))
        patch.setattr(cpu.CpuBackend, "run", run)
        if self.guarded:
            leave_gaps(patch)

    def program(self, kernels, formats):
        sources = [self.runtime.read_text(), (SUPPORT / "driver.c").read_text(), kernels]
        sources += [f"#define lc_the_format format_{name}\n{format_source(name)}" for name in formats]
        with ThreadPoolExecutor(2) as compilers:
            objects = list(compilers.map(lambda source: self._build(source, ".o", "-c"), sources))
        table = "".join(f"const void *format_{name}(void);\n" for name in formats)
        choices = "".join(f"index == {index} ? format_{name}() : " for index, name in enumerate(formats))
        return self._build(f"{table}const void *format_numbered(long index) {{ return {choices}0; }}", "", *objects)

    def _build(self, source, suffix, *flags):
        flags = (*self.flags, "-pthread", *flags)
        name = f"lanec-driver-{keys.digest(self.toolchain.identity, source, flags)}{suffix}"
        return str(cache.entry(name, lambda path: self.toolchain.build(source, path, flags)))


def run_batch(command, formats, backend, step, segments, codes):
    plan, new, image = backend.plan.steps[step], interface().new, Image()
    counts, states = zip(*(backend.prepare(step, segment) for segment in segments), strict=True)
    totals = [sum(column) for column in zip(*counts, strict=True)]
    args = [np.concatenate(parts, axis=None) for parts in zip(*(x.args for x in segments), strict=True)]
    results = [
        np.empty(batch_shape(plan, x, totals, LOGITS_ROWS), NUMPY_TYPES[x.dtype]) for x in plan.signature.results
    ]
    params, local, places = len(plan.signature.params), backend._steps[step], backend.build.matrices

    table = new("lc_segment[]", [{"pos": x.pos or 0, "error": NO_ERROR} for x in segments])
    head = image.add(
        new("lc_step *", {"wave_count": local.wave_count, "domains": local.domains, "guarded": local.guarded})
    )
    listed, io = image.add(table), image.add(new("char *[]", params + len(results)))
    stacks, _ = routes_of(plan)
    experts = {number: places[number].size // max(1, places[number].stack_bytes) for number in stacks}
    fields = [
        {"panel_bytes": m.panel_bytes, "stack_bytes": m.stack_bytes, "expert_count": experts.get(number, 0)}
        for number, m in enumerate(places)
    ]
    matrices, permitted = image.add(new("lc_matrix[]", fields)), image.add(b"")
    for index, array in [*enumerate(args), *enumerate(results, params)]:
        image.link(io, "char *", index, None, image.add(array.reshape(-1)))
    for index, place in enumerate(places):
        image.link(matrices, "lc_matrix", index, "data", image.add(backend.weights[place.offset :][: place.size]))
        image.link(matrices, "lc_matrix", index, "format", TO_FORMAT, formats.index(place.layout))

    launches = [launch for wave in plan.waves for launch in wave]
    lengths = {"waves": len(plan.waves), "launches": len(launches), "row_bytes": len(plan.row_bytes)}
    lengths |= {"args": sum(len(launch.args) for launch in launches), "routed": len(stacks)}
    tables = {field: image.add(getattr(local, field)[0:length]) for field, length in lengths.items()}
    tables |= {"kernels": TO_KERNELS, "matrices": matrices, "constants": image.add(backend._constants)}
    for field, target in tables.items():
        image.link(head, "lc_step", 0, field, target)

    blocks = defaultdict(list, constant=[(tables["constants"], len(backend._constants))])
    for index, state in enumerate(states):
        own = {field: image.add(np.int32(counts[index])) for field in ("counts", "starts")}
        for field, target in (own | _add_state(image, backend, *state, blocks)).items():
            image.link(listed, "lc_segment", index, field, target)
    if codes is not None:
        records = permits(plan, codes, totals, blocks)
        rows = [(launch, domain, 0, *rest) for launch, domain, _, *rest in records]
        image.buffers[permitted] = np.int64([*rows, [0] * 7]).reshape(-1).view("u1")
        image.links += [(permitted, 56 * at + 16, x[2], 0) for at, x in enumerate(records) if x[2] is not None]

    image.run(command, backend._threads, len(segments))
    raise_failed_check(plan, [segment.error for segment in table])
    return results


def _add_state(image, backend, dense, page_table, blocks):
    """A sequence's memory, which is also listed in `blocks`."""

    def memory(kind, address, size):
        blocks[kind].append((image.add(interface().cast("char *", address)[0:size]), size))
        return blocks[kind][-1][0]

    layout = backend.plan.state
    addresses = list(interface().cast("uintptr_t *", page_table)[0 : backend.pages.table_size])
    pages = image.add(interface().new("char *[]", len(addresses)))
    kinds = dict.fromkeys(addresses, ("page", layout.page_bytes))
    if layout.read_only_bytes:
        kinds[addresses[-1]] = ("read-only", layout.read_only_bytes)
    distinct = {address: memory(kind, address, size) for address, (kind, size) in kinds.items()}
    for number, address in enumerate(addresses):
        image.link(pages, "char *", number, None, distinct[address])
    return {"dense": memory("state", dense, layout.dense_bytes), "pages": pages}
