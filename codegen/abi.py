"""All that the host and the kernels must agree on. `abi.h`, `abi.cuh` and the head of each WGSL module come from here.

In a kernel, a constant has the prefix `LC_`. The CPU runtime's own records are in `cpu/native/runtime.h`, which cffi
reads as it is.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from lanec.ir import formats, fourier
from lanec.ir.formats import FORMATS
from lanec.ir.kernels import kernel
from lanec.ir.target import Target

NUMBERS = {"int32_t": np.int32, "uint32_t": np.uint32, "uint64_t": np.uint64, "float": np.float32, "double": np.float64}


class Record:
    """A struct. Each field has a C type, which may be a pointer, and may end in an array's `[length]`."""

    def __init__(self, name: str, **fields: str) -> None:
        self.name, self._fields = name, [(field, *kind.partition("[")) for field, kind in fields.items()]
        layout = [
            (field, np.uint64 if "*" in kind else NUMBERS[kind], (int(length[:-1]),) if length else ())
            for field, kind, _, length in self._fields
        ]
        self.dtype = np.dtype(layout, align=True)
        self.size = self.dtype.itemsize
        self.offsets = {field: offset for field, (_, offset, *_) in (self.dtype.fields or {}).items()}

    def pack(self, **values: object) -> bytes:
        """Fields that are left out are zeros."""
        record = np.zeros((), self.dtype)
        for field, value in values.items():
            record[field] = value
        return record.tobytes()

    def in_c(self) -> str:
        members = "".join(f"    {kind} {field}{''.join(array)};\n" for field, kind, *array in self._fields)
        return f"struct {self.name} {{\n{members}}};\nstatic_assert(sizeof({self.name}) == {self.size});"

    def in_wgsl(self) -> str:
        """For 32-bit integers only."""
        return f"struct {self.name} {{ {', '.join(f'{field}: {kind[0]}32' for field, kind, *_ in self._fields)} }}"


# Every target.

# A domain is the rows that a launch runs over. These three come first, and a step's row counts follow.
CALLS, LOGITS_ROWS, TIME_STEP = map(kernel.FIXED_DOMAINS.index, (kernel.CALLS, kernel.LOGITS_ROWS, kernel.TIME_STEP))
ROW_COUNTS = len(kernel.FIXED_DOMAINS)
KEY_BLOCK = formats.KEY_BLOCK  # positions in a page
PORTS = kernel.MOST_MEMBERS  # tiles that a driver hands to a generated block

# A segment's error slot keeps the least of `call << CALL_SHIFT | check << CHECK_SHIFT | value`, over its failed checks.
NO_ERROR = 2**64 - 1
CALL_SHIFT, CHECK_SHIFT = 52, 32
LAST_CALL = (NO_ERROR >> CALL_SHIFT) - 1  # later calls count as this one


def failure_in(slot: int) -> tuple[int, int]:
    """The check that an error slot names, and the value that failed it."""
    return slot % 2**CALL_SHIFT >> CHECK_SHIFT, (slot + 2**31) % 2**32 - 2**31


# The CPU.

DONE, PAUSED, REFUSED = 0, 1, -1  # what `lc_run` returns
PANEL = 16  # a packed matrix's rows that are interleaved
WAVE_WIDTH = Target.wave_width
MAX_READERS = 64
LARGEST_RADIX = max(fourier.RADICES)

# Both GPU targets.

LOAD_BYTES = 16  # each field of a quantised matrix's row is padded to a multiple of this
FLOAT_MULTIPLE = 32  # and a float row to a multiple of this many weights
ROW = Record(  # it carries its sequence's addresses, to save a dependent load
    "lc_row",
    dense="char *",  # the state that is not paged
    pages="char *const *",
    counts="const int32_t *",  # its segment's rows, by domain
    starts="const int32_t *",  # the first of those within the batch
    error="uint64_t *",
    call="int32_t",  # within the batch
    index="int32_t",  # along a row count, within the segment
    pos="int32_t",
    out="int32_t",  # within the batch's logits rows
    segment="int32_t",
    time_step="int32_t",  # its call, within the segment
)

# CUDA.


class Areas(NamedTuple):
    """Pieces of a launch's working memory, as sizes or as offsets. A kernel's launches share all but the first."""

    scratch: int = 0  # for each thread block, its tiles that do not fit shared memory
    data: int = 0  # a matmul's prepared inputs, attention's partial results, or an FFT's points
    scales: int = 0  # of a matmul's inputs
    order: int = 0  # its entries, sorted by expert
    batches: int = 0
    sorting: int = 0
    sums: int = 0  # a matmul's outputs for each split of its inputs


DEPTH = 128  # the most inputs in a step of a tensor-core matmul's pipeline
ATTENTION_WARPS = 4  # in a thread block
PLAIN_TILE, DECODE_HEADS = 4, 8  # lines that a warp attends for at once: in f32, and for one query on tensor cores
TILED_LINES = 16 * ATTENTION_WARPS  # that a thread block attends for at once, for many queries on tensor cores
KV_PADDING = 8  # f16 values after each row of keys or values in shared memory
LEVELS_BYTES = 176  # that 128 of a matmul's inputs take as 8-bit levels, with their scales and sums
MATMUL_BATCH = Record("lc_batch", first="int32_t", count="int32_t", choice="int32_t")
CUDA_LAUNCH = Record(  # the launch's arguments follow, in 8 bytes each
    "lc_launch_head",
    rows="const lc_row *",
    count="const int32_t *",  # in memory, so that one graph serves any batch up to its capacity
    aborted="const int32_t *",
    counters="int32_t *",  # zero between launches
    areas=f"char *[{len(Areas._fields)}]",
    splits="int32_t",  # of a tensor-core matmul's inputs
    batch="int32_t",  # entries in its tiles
    first="int32_t",  # it takes the entries from this one on,
    most="int32_t",  # and up to this many
)

SELECT_THREADS = 256  # that list the rows of a run-time branch
SAMPLER_THREADS = 1024
SEEN, WRITTEN = 1, 2  # a token was in the prompt or the output; in the output
PENALTY = Record("lc_penalty", token="int32_t", flags="int32_t", shift="double")  # the host keeps the shift in f64 too
LIKELY = Record("lc_likely", token="int32_t", logit="float")
SAMPLED = Record(  # a row's `top` likeliest tokens follow
    "lc_sampled",
    token="int32_t",
    peak="float",  # the largest score. If it is not finite, `token` is the first that has it.
    logit="float",  # the token's. This and the rest are of the model's own logits, for log-probabilities.
    likeliest="int32_t",
    largest="float",
    sum="float",  # of exp(logit - largest)
)
SAMPLING_ROW = Record(
    "lc_sampling_row",
    logits="const float *",
    scores="float *",  # for the logits after the mask and the penalties; it may be `logits`
    choice="lc_sampled *",
    mask="const uint8_t *",  # a bit for each allowed token, or null
    penalties="const lc_penalty *",  # in order of token
    recent="int32_t *",  # tokens written since that table was made, one for each thread at most; null for no penalties
    penalty_count="int32_t",
    recent_count="int32_t",
    presence="double",
    frequency="double",
    repetition="float",
    inverse_temperature="float",  # 0 for the likeliest token
    top_k="int32_t",
    top_p="float",
    min_p="float",
    position="int32_t",
    seed="uint64_t",
    token="int32_t",  # the one to score, or -1 to choose one
    top="int32_t",  # -1 for no log-probabilities
    vocabulary="int32_t",
    size="int32_t",  # ids below this may be chosen
    ranked="int32_t",  # and below this, be among the `top`
    feeds="int32_t",  # whether the next launch of the step takes the chosen token
)
SAMPLER_LAUNCH = Record(
    "lc_sampling",
    rows="lc_sampling_row *",
    count="const int32_t *",
    aborted="const int32_t *",
    token="int32_t *",  # the step's argument
    sequence=f"lc_row *[{ROW_COUNTS}]",  # the first row of each fixed domain
)

# WGSL.

BINDINGS = {  # of group 0, in order, with their types in WebGPU
    "launch": "uniform",
    **dict.fromkeys(("tables", "constants"), "read-only-storage"),
    **dict.fromkeys(("work", "state", "faults"), "storage"),
}
# The words of `faults`: whether a loop was cut, the first check that failed, then a value for each call's each check.
FAULT_CUT, FAULT_FIRST, FAULT_VALUES = range(3)
WGSL_LAUNCH = Record(  # offsets are in words
    "Launch",
    rows="int32_t",  # where its rows start in `tables`
    count="int32_t",  # of its rows
    first="int32_t",  # its first task
    chunk="int32_t",  # which chunk of a scan's rows it runs
    args="int32_t",  # where its arguments start in `tables`
    scratch="int32_t",  # where its workgroups' tiles start in `work`
    calls="int32_t",  # where the rows of all the batch's calls start in `tables`
    checks="int32_t",  # in the step
    zero="uint32_t",  # which no compiler can know
)

HEAD = "// Generated from lanec's codegen/abi.py."
IN_C = "CALLS LOGITS_ROWS TIME_STEP ROW_COUNTS KEY_BLOCK PORTS CALL_SHIFT CHECK_SHIFT LAST_CALL"


def _constants(names: str) -> Iterator[str]:
    return (f"LC_{name} = {globals()[name]}" for name in names.split())


def c_header() -> str:
    constants = _constants(f"{IN_C} DONE PAUSED REFUSED PANEL WAVE_WIDTH MAX_READERS LARGEST_RADIX")
    return "\n".join([HEAD, "#pragma once", *(f"enum {{ {x} }};" for x in constants), ""])


def cuda_header() -> str:
    constants = [*_constants(f"{IN_C} LOAD_BYTES FLOAT_MULTIPLE DEPTH SAMPLER_THREADS SEEN WRITTEN")]
    constants += _constants("ATTENTION_WARPS PLAIN_TILE DECODE_HEADS TILED_LINES KV_PADDING")
    constants += _constants("LEVELS_BYTES SELECT_THREADS")
    constants += [f"LC_AREA_{name.upper()} = {index}" for index, name in enumerate(Areas._fields)]
    blocks = {
        x.name: [x.block, *(size for size, _ in x.fields)] for x in FORMATS.values() if x.quantised and not x.grouped
    }
    lines = [f"enum {{ {x} }};" for x in constants]
    lines += [f"#define LC_BLOCK_{name} {', '.join(map(str, sizes))}" for name, sizes in blocks.items()]
    lines += [record.in_c() for record in (ROW, MATMUL_BATCH, CUDA_LAUNCH)]
    lines += [record.in_c() for record in (PENALTY, LIKELY, SAMPLED, SAMPLING_ROW, SAMPLER_LAUNCH)]
    return "\n".join([HEAD, "#pragma once", *lines, ""])


@cache
def wgsl_header() -> str:
    """WGSL has no 64-bit fields, so a row is read by the numbers of its words."""
    constants = [*_constants("CALLS FAULT_CUT FAULT_FIRST FAULT_VALUES"), f"ROW_WORDS = {ROW.size // 4}"]
    constants += [f"{field.upper()} = {offset // 4}" for field, offset in ROW.offsets.items()]
    constants += [f"LC_BINDING_{name} = {index}" for index, name in enumerate(BINDINGS)]
    return "\n".join([HEAD, *(f"const {x};" for x in constants), WGSL_LAUNCH.in_wgsl(), ""])
