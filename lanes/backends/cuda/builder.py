"""The `cuda` target's part of a build, which needs no GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lanec.base.keys import digest
from lanec.codegen import rows
from lanec.codegen.cuda import toolchain
from lanec.codegen.cuda.program import Program, generate
from lanec.weights.packing import Panels

from ..base import write_emitted

if TYPE_CHECKING:
    from lanec.ir.pipeline import Compiled


class CudaBuilder:
    def __init__(self, arch: str) -> None:
        self.arch = arch
        self.identity = digest("cuda", arch)
        self.panels: Panels = rows
        self.compiled: Compiled | None = None  # what it last generated code for; a cached build has only the plan

    def generate(self, compiled: Compiled, formats: Sequence[str]) -> tuple[Program, Mapping[str, Callable[[], Path]]]:
        self.compiled = compiled
        return generate(
            compiled.plan, compiled.codes, formats, int(self.arch.partition("_")[2]), compiled.precision
        ), {}

    def emit(self, compiled: Compiled, formats: Sequence[str], folder: Path | None) -> dict[str, Any]:
        program, _ = self.generate(compiled, formats)
        cubin = toolchain.build(program.source, self.arch)
        files = {f"kernels{cubin.path.suffix}": cubin.data} | toolchain.native_files()
        dynamic = {f.name: f.shared for entry in program.entries.values() for f in entry.kernel.functions}
        order = [*dynamic, *sorted(cubin.kernels.keys() - dynamic.keys())]
        usage = [
            {"name": name, **x._asdict(), "shared": x.shared + dynamic.get(name, 0)}
            for name, x in ((name, cubin.kernels[name]) for name in order)
        ]
        launches = {name: program.launches(step) for name, step in compiled.plan.steps.items()}
        facts = {"arch": self.arch, "launches": launches, "kernels": usage}
        return write_emitted(folder, "kernels.cu", program.source, files) | facts
