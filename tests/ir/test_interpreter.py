"""The interpreter on graphs made with the builder. tests/lang runs it on whole programs."""

import numpy as np
import pytest

from lanec.base.errors import Error
from lanec.ir.affine import Symbol, of
from lanec.ir.builder import Builder
from lanec.ir.graph import Range, StepGraph, Tensor
from lanec.ir.interpreter import Constants, interpret, row_counts
from lanec.ir.ops import TopK

NO_WEIGHTS = Constants({}.__getitem__)


def graph_of(b, params, declared, outputs):
    return StepGraph("s", tuple(params), tuple(declared), tuple(b.ops), tuple(outputs), 8)


def mapped(fn, dtype, *args):
    b = Builder()
    params = [Tensor(f"x{at}", np.shape(arg), dtype, "parameter") for at, arg in enumerate(args)]
    return interpret(graph_of(b, params, [], [b.map(fn, *params)]), args, NO_WEIGHTS, {})[0].tolist()


@pytest.fixture
def counter():
    """Adds one to `t`, then returns `t[n]` and all of `t`."""
    b, t, n = Builder(), Tensor("t", (2,), "f32", "state"), Tensor("n", (), "i32", "parameter")
    version = b.write(t, b.map("add", t, b.literal(1, "f32")), [Range(0, 1, 2)])
    return graph_of(b, [n], [t], [b.gather(version, [n], 0, "t"), version])


def test_state_changes_only_if_the_whole_step_succeeds(counter):
    state = {}
    interpret(counter, [0], NO_WEIGHTS, state)
    with pytest.raises(Error, match="index 2 is outside `t`"):
        interpret(counter, [2], NO_WEIGHTS, state)
    assert state["t"].tolist() == [1, 1]


def test_neither_results_nor_snapshots_share_memory_with_state(counter):
    state = {}
    interpret(counter, [0], NO_WEIGHTS, state)[1][:] = 99
    snapshot = dict(state)
    assert interpret(counter, [0], NO_WEIGHTS, state)[0] == 2
    assert snapshot["t"].tolist() == [1, 1]


def test_watch_sees_each_activation(counter):
    seen = []
    interpret(counter, [1], NO_WEIGHTS, {}, lambda tensor, array: seen.append((tensor.op.label, array.tolist())))
    assert seen == [("add", [1, 1]), ("write", [1, 1]), ("check", True), ("gather", 1)]


def test_a_long_recipe_is_computed_once_and_without_recursion():
    b, loads = Builder(), []
    x = weight = Tensor("w", (), "f32", "constant", sources=("w",))
    for _ in range(5000):
        x = b.map("add", x, weight)
    constants = Constants(lambda tensor: loads.append(tensor) or np.float32(1))
    assert constants[x] == 5001 and constants[x] is constants[x]
    assert loads == [weight]


def test_row_counts_come_from_the_arguments():
    params = [Tensor(name, (of(Symbol(name)), 2), "f32", "parameter") for name in "TS"]
    assert row_counts(params, [np.zeros((3, 2)), np.zeros((5, 2))]) == {"T": 3, "S": 5}


def test_integers_at_their_edges():
    low, high = -(2**31), 2**31 - 1
    assert mapped("i32", "f32", [1e20, -1e20, np.nan, -0.9]) == [high, low, 0, 0]
    assert mapped("floordiv", "i32", [low, -7], [-1, 2]) == [low, -4]
    assert mapped("mod", "i32", [low, -7], [-1, 2]) == [0, 1]
    assert mapped("pow", "i32", [2, 2, 0], [32, -1, 0]) == [0, 0, 1]
    with pytest.raises(Error, match="integer division by zero"):
        mapped("mod", "i32", [1, 1], [1, 0])


def test_top_k_takes_nan_first_and_ties_by_the_lower_id():
    b, x = Builder(), Tensor("x", (5,), "f32", "parameter")
    graph = graph_of(b, [x], [], [b.add(TopK(x, k=4, axis=0))])
    assert interpret(graph, [[1, np.inf, np.nan, 1, -np.inf]], NO_WEIGHTS, {})[0].tolist() == [2, 1, 0, 3]
