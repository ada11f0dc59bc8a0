"""What lanes and adapter files must know of LoRA. `passes/lora.py` adds the branches to a graph."""

from __future__ import annotations

from typing import NamedTuple

LOAD_STEP = "load_lora"  # it has a parameter for each factor, under the factor's name and `PARAMETER`
PARAMETER = ".new"
DOWN, UP = ".lora_down", ".lora_up"  # they follow a module's path
PIECE = "'"  # after a module's path in a parameter's name: the next rows of a matrix that is stored in pieces


class Regrouping(NamedTuple):
    """How a converter has moved the rows or columns of a matrix, which an adapter still has in the original order.

    There, they are `groups` groups that each have the same parts. Here, each part has those of all the groups.
    """

    groups: int
    parts: tuple[int, ...]  # their relative sizes
    start: int = 0  # those before it have not moved
    columns: bool = False
    pieces: tuple[str, ...] = ()  # the matrices that its rows were then cut into, if they were
