"""Scheduled kernels: all that a target needs to print them. Equal layers give equal records."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from ..affine import Dim
from ..graph import Shape
from .expr import Load, Nest
from .storage import Slab, Strips


class Buffer(NamedTuple):
    """A slot of a block.

    | space | what it is | `number` |
    |---|---|---|
    | `constant`, `activation`, `state`, `page` | an offset into that memory | which launch argument has the offset |
    | `argument`, `result` | an array of the caller's | which launch argument has its index |
    | `matrix`, `check` | a packed matrix; a check that can fail | which launch argument has its index |
    | `port` | a tile that the kernel's driver fills or reads | which port |
    | `local` | a tile that only this block sees | |
    """

    space: str
    element: str
    shape: Shape
    number: int = 0
    stride: int = 0  # elements from one row to the next; the size of a tile
    domain: int = 0  # the row count that leads its shape; 0 for none
    slab: Slab | None = None
    strips: Strips | None = None  # of a constant or a local


class Block(NamedTuple):
    """Nests that one task runs in order.

    Every load's index is a pair: the row along a row count, or the page, and then the element. The last of a
    nest's loops is the one to vectorise.
    """

    buffers: tuple[Buffer, ...]
    nests: tuple[Nest, ...]
    counts: tuple[Dim, ...]  # the step's row counts, by domain


class StagesCode(NamedTuple):
    block: Block
    parts: int
    work: int  # for one part of one row
    scan: bool


class SectionCode(NamedTuple):
    members: tuple[tuple[int, int, int], ...]  # the matrix's launch argument, its outputs, and those in a tile
    parts: int
    epilogue: Block  # a port for each member


class MatmulCode(NamedTuple):
    inputs: int
    items: int  # for each row
    choices: int  # matrices in each stack; 0 if none is gathered
    vector: Block
    ids: Block | None
    sections: tuple[SectionCode, ...]


class Levels(NamedTuple):
    """A block of a `q8_0` cache that can be read in place."""

    first: Load
    stride: int  # as in `Keys`
    first_scale: Load
    scale_step: int  # from a position's scale for 32 elements to its next; 0 if it has one for all


class Keys(NamedTuple):
    """A block of keys or values. `direct` is its first element, where it can be read in place."""

    block: Block
    direct: Load | None
    stride: int  # elements between features of the keys, or between positions of the values
    levels: Levels | None = None


class AttentionCode(NamedTuple):
    items: int  # queries for each row
    key_heads: int
    group: int  # query heads for each key head
    features: int
    width: int  # of the values
    causal: bool
    softmax: bool  # or else the scores are the weights
    window: int | None
    scale: float
    shared: bool  # whether all calls of a sequence see the same keys and values
    one_query: bool  # whether a call has one query, and not several items or a row count of them
    extent: Block
    query: Block
    keys: Keys
    values: Keys
    score: Block | None
    result: Block


Code: TypeAlias = StagesCode | MatmulCode | AttentionCode
