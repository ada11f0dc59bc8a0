"""Runs a CPU lane's passes in `codegen/native/driver.c`, built for another CPU or with a sanitiser."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lanec.codegen import cache
from lanec.codegen.cpu.toolchain import NATIVE, Toolchain, format_source
from lanec.ir.graph import NUMPY_TYPES
from lanec.lanes.backends import build, cpu
from lanec.lanes.backends.cpu_native import interface
from lanec.lanes.backends.planned import NO_ERROR, WANTED, pass_shape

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

    def install(self, patch):
        """From now on, lanes are planned as usual, and their passes run in the driver."""
        sources, programs, build_kernels = {}, {}, Toolchain.kernels

        def kernels(toolchain, source):
            path = build_kernels(toolchain, source)
            sources[path.name] = source
            return path

        def run(backend, step, segments):
            key = tuple(backend.build.libraries.values())
            formats = sorted({matrix.format for matrix in backend.build.matrices})
            if key not in programs:
                programs[key] = self.program(sources[backend.build.libraries["kernels"]], formats)
            return run_pass([*self.runner, programs[key]], formats, backend, step, segments)

        patch.setattr(Toolchain, "kernels", kernels)
        patch.setattr(build, "_is_current", lambda build: False)  # a warm start would not show the source
        patch.setattr(cpu.CpuBackend, "run", run)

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
        name = f"lanec-driver-{cache.digest(self.toolchain.identity, source, flags)}{suffix}"
        return str(cache.entry(name, lambda path: self.toolchain.build(source, path, flags)))


def run_pass(command, formats, backend, step, segments):
    plan, layout, new, image = backend.plan.steps[step], backend.plan.state, interface().new, Image()
    counts, states = zip(*(backend.prepare(step, segment) for segment in segments), strict=True)
    totals = [sum(column) for column in zip(*counts, strict=True)]
    args = [np.concatenate(parts, axis=None) for parts in zip(*(x.args for x in segments), strict=True)]
    results = [np.empty(pass_shape(plan, x, totals, WANTED), NUMPY_TYPES[x.dtype]) for x in plan.signature.results]
    params, local = len(plan.signature.params), backend._steps[step]

    table = new("lc_segment[]", [{"pos": x.pos or 0, "error": NO_ERROR} for x in segments])
    head = image.add(new("lc_step *", {"wave_count": local.wave_count, "domains": local.domains}))
    listed, io = image.add(table), image.add(new("char *[]", params + len(results)))
    for index, array in [*enumerate(args), *enumerate(results, params)]:
        image.link(io, "char *", index, None, image.add(array.reshape(-1)))

    launches = [launch for wave in plan.waves for launch in wave]
    lengths = {"waves": len(plan.waves), "launches": len(launches), "row_bytes": len(plan.row_bytes)}
    for field, length in {**lengths, "args": sum(len(launch.args) for launch in launches)}.items():
        image.link(head, "lc_step", 0, field, image.add(getattr(local, field)[0:length]))
    places, weights = backend.build.matrices, image.add(backend.weights)
    matrices = image.add(new("lc_matrix[]", [(interface().NULL,) * 2 + (m.panel_bytes, m.stack_bytes) for m in places]))
    for index, place in enumerate(places):
        image.link(matrices, "lc_matrix", index, "data", weights, place.offset)
        image.link(matrices, "lc_matrix", index, "format", TO_FORMAT, formats.index(place.format))
    for field, target in {
        "kernels": TO_KERNELS,
        "matrices": matrices,
        "constants": image.add(backend._constants),
    }.items():
        image.link(head, "lc_step", 0, field, target)

    def memory(address, size):
        return image.add(interface().cast("char *", address)[0:size])

    for index, (dense, page_table) in enumerate(states):
        addresses = list(interface().cast("uintptr_t *", page_table)[0 : backend.pages.table_size])
        pages = image.add(new("char *[]", len(addresses)))
        sizes = dict.fromkeys(addresses, layout.page_bytes) | {addresses[-1]: layout.settled_bytes or layout.page_bytes}
        distinct = {address: memory(address, size) for address, size in sizes.items()}
        for number, address in enumerate(addresses):
            image.link(pages, "char *", number, None, distinct[address])
        own = {field: image.add(np.int32(counts[index])) for field in ("counts", "starts")}
        for field, target in {**own, "dense": memory(dense, layout.dense_bytes), "pages": pages}.items():
            image.link(listed, "lc_segment", index, field, target)

    image.run(command, backend._threads, len(segments))
    assert all(segment.error == NO_ERROR for segment in table)
    return results
