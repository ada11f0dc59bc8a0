"""Deals a step's instructions out to the submodules, so that each layer's `forward` runs that layer's ops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

from .code import SELF, Block, Instruction, Path, Slot
from .layers import call, parameter


def pruned(block: Block) -> Block:
    """Without the instructions whose results nothing needs. Each body learns what it captures."""
    live, kept = set(block.results), []
    for each in reversed(block.instructions):
        if each.effect or not live.isdisjoint(each.results):
            each = each._replace(args=tuple(_closed(pruned(x)) if isinstance(x, Block) else x for x in each.args))
            live.update(each.reads)
            kept.append(each)
    return block._replace(instructions=tuple(reversed(kept)))


def _closed(body: Block) -> Block:
    return body._replace(captured=tuple(_free(body.instructions, body.results, body.params)))


def _free(instructions: Sequence[Instruction], results: Iterable[Slot] = (), params: Iterable[Slot] = ()) -> list[Slot]:
    known = {SELF, *params, *(slot for each in instructions for slot in each.results)}
    reads = dict.fromkeys([*(slot for each in instructions for slot in each.reads), *results])
    return [slot for slot in reads if slot not in known]


def all_instructions(block: Block) -> Iterator[Instruction]:
    for each in block.instructions:
        yield each
        yield from (inner for arg in each.args if isinstance(arg, Block) for inner in all_instructions(arg))


class Nesting:
    def __init__(self, layers: Set[Path], inert: Set[Path]) -> None:
        """`layers` are those that the program names. The parent of one of `inert` runs its ops, as it has no code."""
        self.blocks: dict[Path, list[Block]] = defaultdict(list)
        self._layers, self._inert = layers, inert
        self._weights: dict[Slot, Path] = {}
        self._shared: set[Slot] = set()

    def root(self, block: Block, sizes: Iterable[Slot]) -> Block:
        """What follows from `sizes` alone, such as rotary angles, is computed first and handed to the layers."""
        self._weights = {x.results[0]: x.args[1] for x in all_instructions(block) if x.function is parameter}
        self._shared, first, rest = set(sizes), [], []
        for each in block.instructions:
            if self._shared.issuperset(each.reads) and not any(isinstance(arg, Block) for arg in each.args):
                self._shared.update(each.results)
                first.append(each._replace(path=()))
            else:
                rest.append(each)
        return self._block(block._replace(instructions=(*first, *rest)), (), fetches=True)

    def _block(self, block: Block, here: Path, fetches: bool) -> Block:
        """The block as `here` runs it, with slots of its own. Its parameters start with what it captures."""
        own = [each for each in block.instructions if each.function is not parameter]
        runs, instructions = self._runs(own, here), list[Instruction]()
        last_run = {slot: at for at, (_, run) in enumerate(runs) for each in run for slot in each.reads}
        last_run |= dict.fromkeys(block.results, len(runs))
        for at, (path, run) in enumerate(runs):
            if path == here:
                instructions += (self._local(each, here) for each in run)
                continue
            results = tuple(slot for each in run for slot in each.results if last_run.get(slot, at) > at)
            inner = self._block(Block((), tuple(run), results), path, fetches=True)
            blocks, captured, inner = self.blocks[path], inner.captured, inner._replace(captured=())
            blocks += [inner] if inner not in blocks else []
            args = (SELF, path[len(here) :], blocks.index(inner), *captured)
            instructions.append(Instruction(call, args, results[0] if len(results) == 1 else results))
        free = _free(instructions, block.results, block.params)
        held = {x: self._weights[x][len(here) :] for x in free if fetches and _is_inside(self._weights.get(x), here)}
        instructions[:0] = (Instruction(parameter, (SELF, path), slot) for slot, path in held.items())
        captured = tuple(sorted((slot for slot in free if slot not in held), key=self._shared.__contains__))
        return _renumbered(Block((*captured, *block.params), tuple(instructions), block.results, captured))

    def _local(self, each: Instruction, here: Path) -> Instruction:
        args = [self._block(arg, here, fetches=False) if isinstance(arg, Block) else arg for arg in each.args]
        if each.function is call:
            args[1] = args[1][len(here) :]
        return each._replace(args=tuple(args), path=())

    def _runs(self, instructions: Sequence[Instruction], here: Path) -> list[tuple[Path, list[Instruction]]]:
        """Consecutive instructions of one submodule. One that only groups layers takes what lies between them too."""
        runs: list[tuple[Path, list[Instruction]]] = []
        for each in instructions:
            depths = range(len(here) + 1, len(each.path) + 1) if each.path[: len(here)] == here else ()
            path = next((each.path[:depth] for depth in depths if each.path[:depth] not in self._inert), here)
            if len(runs) > 1 and runs[-2][0] == path not in self._layers and runs[-1][0] == here:
                between = runs[-1][1]
                if not any(inner.function is call for inner in all_instructions(Block((), tuple(between), ()))):
                    runs.pop()
                    runs[-1][1].extend(between)
            if not runs or runs[-1][0] != path:
                runs.append((path, []))
            runs[-1][1].append(each)
        return runs


def _is_inside(weight: Path | None, module: Path) -> bool:
    return weight is not None and len(weight) > len(module) and weight[: len(module)] == module


def _renumbered(block: Block) -> Block:
    """Equal layers get equal blocks, so torch.compile can reuse its work. Each value is let go after its last use."""
    slots = [SELF, *block.params, *(slot for each in block.instructions for slot in each.results)]
    new = {slot: Slot(number) for number, slot in enumerate(slots)}

    def renamed(arg: Any) -> Any:
        if isinstance(arg, Block):
            return arg._replace(captured=tuple(new[slot] for slot in arg.captured))
        return new[arg] if isinstance(arg, Slot) else arg

    needed, instructions = {SELF, *block.results}, []
    for each in reversed(block.instructions):
        last = tuple(new[slot] for slot in dict.fromkeys([*each.reads, *each.results]) if slot not in needed)
        needed.update(each.reads)
        result = new[each.result] if isinstance(each.result, Slot) else tuple(new[slot] for slot in each.result)
        instructions.append(Instruction(each.function, tuple(map(renamed, each.args)), result, (), last))
    params, results = (tuple(new[slot] for slot in some) for some in (block.params, block.results))
    return Block(params, tuple(reversed(instructions)), results, block.captured)
