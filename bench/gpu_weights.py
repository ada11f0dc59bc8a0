"""Lanes with weights that are quick to make. Quantising random values for an 8B model would outlast bench/gpu."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from lanec.ir.formats import FORMATS, QUANTS
from lanec.ir.graph import Tensor
from lanec.lanes.lane import Lane
from lanec.lanes.loading import load_model
from lanec.weights.checkpoint import Checkpoint
from lanec.weights.random_weights import random_rows
from lanec.weights.source import Source

PERIOD = 61  # rows


class Repeating(Source):
    """A matrix of a few random rows, over and over. Each is stored, so the device reads as much as for real weights."""

    def __init__(self, like: Source, format: str) -> None:
        super().__init__(f"{like.key} repeating in {format}", like.shape, format)

    @cached_property
    def _period(self) -> np.ndarray:
        return random_rows(self.format, PERIOD, self.shape[-1])

    def _read(self, start: int, stop: int) -> np.ndarray:
        rows = prod(self.shape[1:-1])
        return self._period[np.arange(start * rows, stop * rows) % PERIOD]


class _Repeated(Checkpoint):
    def __init__(self, format: str) -> None:
        super().__init__("repeating weights", None)
        self.format = format

    def bind(self, tensors: Sequence[Tensor], config: Mapping[str, Any], ties: bool = True) -> dict[Tensor, Source]:
        block = FORMATS[self.format].block
        return {
            tensor: Repeating(x, self.format) if len(x.shape) > 1 and x.shape[-1] % block == 0 else x
            for tensor, x in super().bind(tensors, config, ties).items()
        }


def quick_lane(config: Mapping[str, Any], format: str, **options: Any) -> Lane:
    model = load_model(weights="random", config=config, quant=format if format in QUANTS else None, **options)
    return Lane(replace(model, checkpoint=_Repeated(format)))
