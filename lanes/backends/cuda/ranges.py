"""Keeps weights that f16 cannot hold away from the tensor cores that would round them to it."""

from __future__ import annotations

import json

import numpy as np

from lanec.base import cache as build_cache
from lanec.base.keys import digest
from lanec.codegen.abi import LOAD_BYTES
from lanec.codegen.arguments import launches_in
from lanec.codegen.cuda.matmul import Matmul
from lanec.codegen.octets import largest_multiple
from lanec.ir.formats import FORMATS, Format
from lanec.weights.packing import Packed

from ..build import Build, contents

SMALLEST, LARGEST = 2.0**-14, 65504  # of f16's normal numbers
MOST_STEPS = 16  # times the block's length: no format's weight is a larger multiple of its f16 scales
LARGEST_CODES = {"uint4": 15, "int8": 128, "uint8": 255, "fp8": 480}
CHUNK_BYTES = 16 << 20


def within_range(build: Build) -> Build:
    """The build, with the matmuls of such weights left to the kernels that multiply in f32."""
    program = build.generated
    narrowed = {
        (launch, number): kernel
        for launch in launches_in(build.plan.steps.values())
        if isinstance(kernel := program.entry(launch).kernel, Matmul) and kernel.tiled.operands.half == "f16"
        for number, _, _ in launch.matrices
        if build.matrices[number].format != "f16" and build.matrices[number].size
    }
    unfit = _unfit(build, {number: kernel.inputs for (_, number), kernel in narrowed.items()})
    entries, notices = dict(program.entries), list(build.notices)
    for (launch, number), kernel in narrowed.items():
        if number in unfit:
            entries[launch.code, launch.args] = program.entry(launch)._replace(kernel=kernel._replace(in_range=False))
            notices.append(f"{launch.origin}: these weights may not fit f16, so this matmul does without tensor cores")
    return build._replace(generated=program._replace(entries=entries), notices=list(dict.fromkeys(notices)))


def _unfit(build: Build, widths: dict[int, int]) -> list[int]:
    def find() -> list[int]:
        weights = contents(build.weights)
        sizes = {number: _largest(weights, build.matrices[number], inputs) for number, inputs in widths.items()}
        return [number for number, size in sizes.items() if size and not SMALLEST <= size <= LARGEST]

    if not widths or not isinstance(build.weights, str):
        return find() if widths else []
    name = f"lanec-ranges-{digest(build.weights, [(n, build.matrices[n].offset) for n in widths])}"
    return json.loads(build_cache.entry(name, lambda path: path.write_text(json.dumps(find()))).read_text())


def _largest(weights: np.ndarray, matrix: Packed, inputs: int) -> float:
    """The size of a matrix's largest weight; for a quantised one, a bound on it."""
    rows = weights[matrix.offset :][: matrix.size].reshape(-1, matrix.panel_bytes)
    format, step = FORMATS[matrix.format], max(1, CHUNK_BYTES // matrix.panel_bytes)
    return np.max([_largest_in(rows[start : start + step], format, inputs) for start in range(0, len(rows), step)])


def _largest_in(rows: np.ndarray, format: Format, inputs: int) -> float:
    if not format.quantised:
        return _largest_float(rows, format.name)
    start, blocks = 0, inputs // format.block
    if format.row_scale:
        return largest_multiple(format) * _largest_float(rows[:, :4], "f32")
    if format.grouped:  # the scale is rounded to f16 too, so one that is too small for that counts as it is
        scale = _largest_float(rows[:, : blocks * format.fields[0][0]], format.grouped.scales)
        fits = format.grouped.scales == "f16" or scale * (256 if format.grouped.codes == "fp8" else 1) >= SMALLEST
        return scale * (LARGEST_CODES[format.grouped.codes] if fits else 1)
    if format.octets:
        factors = rows[:, : blocks * format.fields[0][0]]
        return largest_multiple(format) * (_largest_float(factors, "f16") if factors.size else 1)
    for size, unit in format.fields:
        if unit == 2:
            return MOST_STEPS * format.block * _largest_float(rows[:, start : start + blocks * size], "f16")
        start += blocks * size + -(blocks * size) % LOAD_BYTES
    return 6 * 2.0 ** (int(rows[:, :blocks].max()) - 127)  # a block starts with an exponent, and its levels reach 6


def _largest_float(data: np.ndarray, format: str) -> float:
    """Without their signs, floats are in the order of their bits, which NumPy compares much faster."""
    if format == "f32":
        return float((data.view(np.uint32) & 0x7FFFFFFF).max().view(np.float32))
    bits = (data.view(np.uint16) & 0x7FFF).max()
    return float(bits.view(np.float16) if format == "f16" else (np.uint32(bits) << 16).view(np.float32))
