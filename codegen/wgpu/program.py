"""The WGSL modules of a whole plan, within an adapter's limits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from lanec.base.errors import Error

from ..abi import BINDINGS
from ..arguments import Argument, arguments_of, launches_in, matrices_in
from .emit import Kernel, emit
from .matrices import Matrix

if TYPE_CHECKING:
    from lanec.ir.pipeline import Compiled

COMMON_BINDINGS = sum(kind != "uniform" for kind in BINDINGS.values())  # the storage buffers that every kernel has


class Limits(NamedTuple):
    """The defaults are for code that is printed without an adapter."""

    binding_bytes: int = 128 << 20
    workgroup_bytes: int = 16 << 10
    bindings: int = 30  # storage buffers for one kernel


class Entry(NamedTuple):
    kernel: Kernel
    arguments: tuple[Argument, ...]
    matrices: tuple[int, ...]  # the ones that it binds, in order


class Program(NamedTuple):
    entries: Mapping[tuple[int, tuple[int, ...]], Entry]  # by a launch's code and arguments
    matrices: Sequence[Matrix]


def generate(compiled: Compiled, formats: Sequence[str], limits: Limits) -> Program:
    tensors = [matrix.tensor for matrix in compiled.matrices]
    matrices = [Matrix.of(x, format, limits.binding_bytes) for x, format in zip(tensors, formats, strict=True)]
    arguments = [arguments_of(code) for code in compiled.codes]
    kernels: dict[object, Kernel] = {}
    entries = {}
    for launch in launches_in(compiled.plan.steps.values()):
        numbers = matrices_in(launch, arguments[launch.code])
        bound = {at: matrices[number] for at, number in numbers.items()}
        if (pieces := sum(matrix.pieces for matrix in bound.values())) > (most := limits.bindings - COMMON_BINDINGS):
            names = ", ".join(f"`{tensors[number].name}`" for number in numbers.values())
            message = f"{names} would take {pieces} bindings of {limits.binding_bytes:,} bytes in one kernel"
            raise Error(f"{message}, and the adapter has {most}", "use `quant`, or another target", launch.origin)
        if (key := (launch.code, *bound.values())) not in kernels:
            kernels[key] = emit(compiled.codes[launch.code], bound, limits.workgroup_bytes)
        entries[launch.code, launch.args] = Entry(kernels[key], arguments[launch.code], tuple(numbers.values()))
    return Program(entries, matrices)
