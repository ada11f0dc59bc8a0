from pathlib import Path

import pytest

from lanec.base.errors import Origin, Span
from lanec.ir.graph import Tensor


@pytest.fixture
def fixtures():
    return Path(__file__).with_name("fixtures")


@pytest.fixture
def declare():
    """`declare(shape, *sources)` is a constant that is declared at model.step:7:3."""

    def declare(shape, *sources, dtype="f32"):
        origin = Origin(Span("model.step", 7, 3, 6, "  tensor weight[...]"))
        return Tensor(sources[0], tuple(shape), dtype, "constant", origin=origin, sources=sources)

    return declare


@pytest.fixture
def bind(declare):
    """`bind(checkpoint, shape, *sources)` is the source of one such constant."""

    def bind(checkpoint, shape, *sources, dtype="f32", config=None):
        tensor = declare(shape, *sources, dtype=dtype)
        return checkpoint.bind([tensor], checkpoint.config if config is None else config)[tensor]

    return bind
