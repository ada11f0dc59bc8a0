"""Has SentryWard, a verifier of PTX, look for races and wrong barriers within a thread block of each CUDA kernel.

It needs the control flow to be known, so each kernel is built again with the batch as constants: its rows, its
sequence's memory, and a grid of which it is the first thread block, and the last to finish. It models no memory fence,
so what thread blocks hand to each other is not checked.
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sentryward  # type: ignore[import-untyped]

from lanec.codegen import abi
from lanec.codegen.cuda import toolchain
from lanec.codegen.cuda.kernels import Launch
from lanec.codegen.cuda.program import Program
from lanec.ir.plan import Launch as PlannedLaunch

from .common import Record
from .gpu_shapes import SHAPES
from .gpu_static import generated

ARCH = 89  # later ones prefetch by instructions that it does not know
POSITION = 70  # of the first row, so that attention has three blocks of keys
ROWS = [1, 3, 8, 20, 80]
LLAMA = SHAPES["tiny"] | {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 512}
MAMBA = {"model_type": "mamba2", "vocab_size": 96, "num_hidden_layers": 1, "hidden_size": 64, "state_size": 32}
MAMBA |= {"num_heads": 4, "head_dim": 32, "n_groups": 1}
KERNEL = re.compile(r'^extern "C" __global__ [^;{]*?(\w+)\(const [^)]*\) ?{.*?}\n', re.M | re.S)
SHARED = re.compile(r"^.*\.shared \.align \d+ \.\w+ (\w+)(\[\d*\])?;$", re.M)
MEMORY = """
__device__ __align__(256) char lc_sequence[1 << 30];
struct lc_pages { long long _; __device__ char *operator[](long long n) const { return lc_sequence + (n + 1 << 24); } };
struct lc_dense { long long _; __device__ operator char *() const { return lc_sequence; } };
struct lc_counts { long long _; __device__ int operator[](int) const { return LC_BATCH_ROWS; } };
struct lc_starts { long long _; __device__ int operator[](int) const { return 0; } };
"""
# A header, a pattern in it, and what takes its place.
Change = tuple[str, str, str]
KNOWN: list[Change] = [
    ("kernel.cuh", r"(lc_allow_next\(\);\s*return) rows;", r"\1 LC_BATCH_ROWS;"),
    ("ptx.cuh", r"(int32_t lc_count_up\(.*)", r"\1 return 1 << 20;"),
    ("streamed.cuh", r"__shfl_sync\(LC_ALL_LANES, (\(int\)lc_thread_index\(\) / 32), 0\)", r"\1"),
    ("abi.cuh", r"(?m)^    .*\* (dense|pages|counts|starts);", r"    lc_\1 \1;"),
]


class Case(NamedTuple):
    program: Program
    planned: PlannedLaunch
    launch: Launch
    rows: int


def cases(config: dict[str, Any], format: str, all_rows: list[int]) -> Iterator[Case]:
    """Each kernel that `decode` launches for these numbers of rows, once."""
    plan, program = generated(config, format, f"sm_{ARCH}")
    seen = set()
    for rows in all_rows:
        for planned in (x for wave in plan.steps["decode"].waves for x in wave):
            for launch in (x for phase in program.entry(planned).kernel.launches(rows, 8, rows == 1) for x in phase):
                if launch.function.name not in seen:
                    seen.add(launch.function.name)
                    yield Case(program, planned, launch, rows)


def replaced(text: str, pattern: str, new: str) -> str:
    text, count = re.subn(pattern, new, text)
    assert count, f"nothing matches `{pattern}` any more"
    return text


def specialised(case: Case, damage: Change | None = None) -> str:
    """The kernel's PTX."""
    headers = {name: data.decode() for name, data in toolchain.native_files().items()}
    for header, pattern, new in [*KNOWN, damage] if damage else KNOWN:
        headers[header] = replaced(headers[header], pattern, new)
    x, y, z = case.launch.grid
    macros = {
        "LC_BATCH_ROWS": case.rows,
        "gridDim": f"make_uint3({x}, {y}, {z})",
        "blockIdx": "make_uint3(0, 0, 0)",
        "sinf": "__sinf",  # the exact ones use the stack
        "cosf": "__cosf",
        "atomicMin(...)": "",
        "atomicAdd(...)": y * z - 1,
    }
    source = KERNEL.sub(lambda found: found[0] * (found[1] == case.launch.function.name), case.program.source)
    source = "".join(f"#define {name} {value}\n" for name, value in macros.items()) + MEMORY + source
    files = {name: text.encode() for name, text in headers.items()}
    ptx = toolchain._build_once(source, files, f"compute_{ARCH}").data.decode().rstrip("\0")
    # The verifier knows only the global memory that parameters point to, and can lose track of a shared array's name.
    ptx = re.sub(r"mov\.u64\s+(%\w+), lc_sequence;", r"ld.param.u64 \1, [lc_sequence_param];", ptx)
    for at, (name, _) in enumerate(sorted(SHARED.findall(ptx), key=lambda found: found[1] == "[]")):
        ptx = re.sub(rf"(, |\[){name}\b", rf"\g<1>{at << 13}", ptx)
    ptx = re.sub(r"bfi\.b(32|64)\s+(\S+), (\S+), (\S+), (\d+), (\d+);", _without_bfi, ptx)
    return replaced(ptx, rf"{case.launch.function.name}_param_0\[\d+\]", r"\g<0>, .param .u64 lc_sequence_param")


def _without_bfi(found: re.Match[str]) -> str:
    """The verifier cannot follow an address through `bfi`, which inserts a field of bits."""
    bits, out, field, rest, start, length = found.groups()
    every = 2 ** int(bits) - 1
    mask = 2 ** int(length) - 1 << int(start) & every
    steps = [f"shl %field, {field}, {start}", f"and %field, %field, {mask:#x}", f"and {out}, {rest}, {every ^ mask:#x}"]
    typed = (step.replace(" ", f".b{bits} ", 1) for step in (*steps, f"or {out}, {out}, %field"))
    return f"{{ .reg .b{bits} %field; {'; '.join(typed)}; }}"


def launch_input(case: Case) -> Record:
    head, function = abi.CUDA_LAUNCH, case.launch.function
    pointers = {head.offsets["counters"]: "counters"}
    pointers |= {head.offsets["areas"] + 8 * at: name for at, name in enumerate(abi.Areas._fields)}
    sizes = {head.offsets[name]: getattr(case.launch, name) for name in ("splits", "batch", "first", "most")}
    numbers = {}
    for at, argument in enumerate(case.program.entry(case.planned).arguments):
        if argument.space in ("state", "page", "check"):
            numbers[head.size + 8 * at] = case.planned.args[at]
        else:
            pointers[head.size + 8 * at] = f"argument{at}"
    rows = b"".join(abi.ROW.pack(call=n, pos=POSITION + n, out=n, time_step=n) for n in range(case.rows))
    tables = {"count": [[case.rows]], "aborted": [[0]], "rows": [np.frombuffer(rows, np.uint32).tolist()]}
    shape = {"grid_dim": [1, 1, 1], "block_dim": [function.threads, 1, 1], "dynamic_shared_bytes": function.shared}
    field, pointer = {"parameter": 0}, {"type": "pointer", "space": "global"}
    return {
        "schema": "spverify.kernel-input/v1",
        "entry": function.name,
        "launch": shape,
        "declarations": [
            *(field | pointer | {"offset": at, "object": name} for at, name in pointers.items()),
            pointer | {"parameter": 1, "object": "sequence"},
        ],
        "arguments": [
            *(field | {"offset": at, "type": "u64", "value": value} for at, value in numbers.items()),
            *(field | {"offset": at, "type": "u32", "value": value} for at, value in sizes.items()),
        ],
        "shape_arrays": [
            field | {"offset": head.offsets[name], "element_type": "u32", "shapes": x} for name, x in tables.items()
        ],
        "assumptions": {"representative_branches": True},  # where a branch depends on the data, one side is taken
    }


def verdict(case: Case, damage: Change | None = None, seconds: float = 120) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "input.json")).write_text(json.dumps(launch_input(case)))
        (ptx := Path(folder, "kernel.ptx")).write_text(specialised(case, damage))
        return sentryward.verify(ptx, input=path, timeout_seconds=seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["bf16", "q4_k"])
    parser.add_argument("--only", default="", help="a pattern for the kernels' names")
    arguments, failed = parser.parse_args(), 0
    for config, format in [*((LLAMA, format) for format in arguments.formats), (MAMBA, "bf16")]:
        for case in cases(config, format, ROWS):
            if re.search(arguments.only, name := case.launch.function.name):
                result = verdict(case)
                reasons = (diagnostic["message"] for diagnostic in result["diagnostics"][:1])
                print(config["model_type"], format, name, f"{case.rows} rows:", result["result"], *reasons, flush=True)
                failed += result["result"] != "race_free"
    sys.exit(f"{failed} kernels are not shown free of races" if failed else 0)


if __name__ == "__main__":
    main()
