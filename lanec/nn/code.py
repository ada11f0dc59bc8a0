"""What a module runs: lists of calls of torch functions. They are plain data, which pickle and torch.compile take."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

Value: TypeAlias = Any  # a torch tensor
Path: TypeAlias = tuple[str, ...]  # of a submodule or a parameter


class Slot(NamedTuple):
    """Stands for a tensor or a size."""

    number: int

    def __repr__(self) -> str:
        return f"%{self.number}"


SELF = Slot(0)  # in every block, the module that runs it


class Instruction(NamedTuple):
    """`function(*args)`. A `Slot` among the arguments is passed as its value, and a `Block` as a function."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    result: Slot | tuple[Slot, ...]
    path: Path = ()  # the layer that runs it
    last: tuple[Slot, ...] = ()  # the values that nothing reads after it

    @property
    def results(self) -> tuple[Slot, ...]:
        return (self.result,) if isinstance(self.result, Slot) else self.result

    @property
    def reads(self) -> Iterator[Slot]:
        for arg in self.args:
            if isinstance(arg, Slot):
                yield arg
            elif isinstance(arg, Block):
                yield from arg.captured

    @property
    def effect(self) -> bool:
        """A check has no result."""
        bodies = (arg.instructions for arg in self.args if isinstance(arg, Block))
        return not self.results or any(inner.effect for body in bodies for inner in body)


class Block(NamedTuple):
    params: tuple[Slot, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[Slot, ...]
    captured: tuple[Slot, ...] = ()  # of a loop's body: the values from outside, which fill its first parameters

    def lines(self) -> Iterator[str]:
        yield f"({_listed(self.params)}) {{"
        for each in self.instructions:
            args = ["body" if isinstance(arg, Block) else arg for arg in each.args if arg != SELF]
            yield f"  {_listed(each.results) or '_'} = {each.function.__name__}({_listed(args):.200})"
            yield from (f"    {line}" for arg in each.args if isinstance(arg, Block) for line in arg.lines())
        yield f"}} -> {_listed(self.results)}"


def run(module: Any, block: Block, *values: Any) -> list[Any]:
    known = {SELF.number: module}
    for slot, value in zip(block.params, values, strict=True):
        known[slot.number] = value
    for function, args, result, _, last in block.instructions:
        value = function(*[_passed(arg, known) for arg in args])
        if isinstance(result, Slot):
            known[result.number] = value
        else:
            for at, slot in enumerate(result):
                known[slot.number] = value[at]
        for slot in last:
            del known[slot.number]
    return [known[slot.number] for slot in block.results]


def _passed(arg: Any, known: dict[int, Any]) -> Any:
    if isinstance(arg, Slot):
        return known[arg.number]
    if isinstance(arg, Block):
        return partial(run, known[SELF.number], arg, *[known[slot.number] for slot in arg.captured])
    return arg


def _listed(items: Any) -> str:
    return ", ".join(map(repr, items))
