"""What each argument of a launch is, for the targets whose host works out the addresses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lanec.ir.kernels.code import Block, Code, MatmulCode, StagesCode
from lanec.ir.plan import Launch, StepPlan


class Argument(NamedTuple):
    space: str  # as in `Buffer`
    domain: int


def launches_in(steps: Iterable[StepPlan]) -> Iterator[Launch]:
    return (launch for step in steps for wave in step.waves for launch in wave)


def matrices_in(launch: Launch, arguments: Iterable[Argument]) -> dict[int, int]:
    """The number of each matrix that a launch passes, by argument."""
    return {at: launch.args[at] for at, argument in enumerate(arguments) if argument.space == "matrix"}


def arguments_of(code: Code) -> tuple[Argument, ...]:
    buffers = (x for block in _blocks(code) if block for x in block.buffers if x.space not in ("port", "local"))
    found = {buffer.number: Argument(buffer.space, buffer.domain) for buffer in buffers}
    for section in code.sections if isinstance(code, MatmulCode) else ():
        found |= {number: Argument("matrix", 0) for number, _, _ in section.members}
    return tuple(found[number] for number in range(len(found)))


def _blocks(code: Code) -> Iterator[Block | None]:
    if isinstance(code, StagesCode):
        yield code.block
    elif isinstance(code, MatmulCode):
        yield from (code.vector, code.ids, *(section.epilogue for section in code.sections))
    else:
        yield from (code.extent, code.query, code.keys.block, code.values.block, code.score, code.result)
