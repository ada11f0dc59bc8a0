"""Counts, with no GPU, what bounds the speed of the CUDA matmuls: blocks, registers, spills and inner loops."""

import argparse
from collections.abc import Iterator
from itertools import product
from math import prod

from lanec.codegen.cuda import toolchain
from lanec.codegen.cuda.program import Program
from lanec.ir.pipeline import compile_steps
from lanec.ir.plan import Plan
from lanec.lanes.backends.cuda.builder import CudaBuilder
from lanec.lanes.loading import load_model
from lanec.weights.recipes import recipe_for

from .common import Record, save_result
from .gpu_shapes import PREFILL, SHAPES
from .sass import inner_loops
from .tables import Results, table

PROCESSORS = 132  # an H100's SMs
ROWS = (1, 8, 16, 64, PREFILL)


def generated(config: Record, format: str, arch: str) -> tuple[Plan, Program]:
    model = load_model(weights="random", config=config, quant=format, target="cuda", context=4096)
    compiled = compile_steps(model.graphs, model.cache_format, model.job())
    recipes = (recipe_for(matrix.tensor, model.sources, format, model.target.formats) for matrix in compiled.matrices)
    return compiled.plan, CudaBuilder(arch).generate(compiled, [recipe.format.name for recipe in recipes])[0]


def matmul_kernels(shape: str, format: str, arch: str) -> Iterator[Record]:
    """Each matmul kernel that a forward pass of `decode` launches, for each number of rows."""
    plan, program = generated(SHAPES[shape] | {"num_hidden_layers": 2}, format, arch)
    cubin = toolchain.build(program.source, arch)
    loops = inner_loops(cubin.path)
    matmuls = {x.code: x for wave in plan.steps["decode"].waves for x in wave if x.matrices}
    for rows, launch in product(ROWS, matmuls.values()):
        prefill = rows == PREFILL
        if prefill and launch.domain:  # only the last row has logits, as in a batch of 1
            continue
        calls = [x for phase in program.entry(launch).kernel.launches(rows, PROCESSORS, not prefill) for x in phase]
        (call,) = (x for x in calls if "matmul" in x.function.name)
        name = call.function.name
        facts = {"rows": rows, "matmul": launch.label.partition(",")[0], "kernel": name, "blocks": prod(call.grid)}
        usages = [cubin.kernels[x.function.name] for x in calls]  # the kernels around it must not spill either
        local = {"spills": sum(x.spills for x in usages), "stack": sum(x.stack for x in usages)}
        yield facts | cubin.kernels[name]._asdict() | local | loops[name]._asdict()


def worst(kernels: list[Record]) -> Record:
    record = {"blocks": min(x["blocks"] for x in kernels)}
    record |= {key: max(x[key] for x in kernels) for key in ("registers", "spills", "stack")}
    for unit in ("mma", "weights"):
        record[f"per_{unit}"] = max((x["instructions"] / x[unit] for x in kernels if x[unit]), default=None)
    return record


def gpu_static_table(results: Results) -> str:
    """A row for each model, format and batch. The two architectures share a cell where they agree."""
    cells: dict[tuple[str, ...], list[list[str]]] = {}
    for key, record in results.get("gpu_static", {}).items():
        shape, format, _ = key.split("/")
        for rows, x in record["rows"].items():
            ratios = ["" if x[name] is None else f"{x[name]:.1f}" for name in ("per_mma", "per_weights")]
            counts = [str(x["blocks"]), str(x["registers"]), str(x["spills"] + x["stack"]), *ratios]
            cells.setdefault((f"{shape.upper()}, {format}", rows), []).append(counts)
    rows = [[*key, *(" / ".join(dict.fromkeys(x)) for x in zip(*each, strict=True))] for key, each in cells.items()]
    header = ["Llama", "Rows", "Blocks", "Registers", "Spills and stack, bytes", "For each `mma`", "For each weight"]
    return table(header, rows, "The worst of each forward pass's matmul kernels, as sm_90 / sm_89 where they differ.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["1b", "8b"])
    parser.add_argument("--formats", nargs="+", default=["bf16", "q4_k"])
    parser.add_argument("--archs", nargs="+", default=["sm_90", "sm_89"])
    parser.add_argument("--no-save", action="store_true")
    arguments = parser.parse_args()
    for build in product(arguments.shapes, arguments.formats, arguments.archs):
        kernels = list(matmul_kernels(*build))
        for kernel in kernels:
            print(*build, *(f"{key}={value}" for key, value in kernel.items()))
        record = {"rows": {rows: worst([x for x in kernels if x["rows"] == rows]) for rows in ROWS}}
        print(" ".join(build), *record["rows"].items(), sep="\n  ", flush=True)
        if not arguments.no_save:
            save_result("gpu_static", "/".join(build), record, 1)


if __name__ == "__main__":
    main()
