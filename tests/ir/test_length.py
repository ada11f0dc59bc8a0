"""A statement costs no more in a long program than in a short one. Work is counted in calls, which do not vary."""

import cProfile
import pstats
import tracemalloc

import pytest
from plans import job_for, lifted

from lanec.codegen.cpu.emit import emit
from lanec.ir.kernels import indexing, schedule, staging, strips, tiling
from lanec.ir.pipeline import compile_steps

LENGTHS = (20, 50, 80)

# What comes first, the statements that are repeated with a number for `#`, and what comes last.
PROGRAMS = {
    "a chain": ("", "x = tanh(x / 2 + #)", ""),
    "values that stay alive": ("ys = []", "x = tanh(w @ x); ys = ys + [x]", "for y in ys { x = w @ x + y }"),
    "one scan with many states": ("", "tensor s#[512]; s# := s# / 2 + x; x = tanh(s#)", ""),
    "a loop over time": ("tensor s[512]; x = x + s", "x = tanh(w @ x); s := x", ""),
    "constant indices": ("ids = arange(512)", "ids = (ids * ids + 1) % 512; x = x + x[ids]", ""),
}


def graphs_of(folder, name, length):
    first, each, last = PROGRAMS[name]
    body = "; ".join([first, *(each.replace("#", str(number)) for number in range(length)), last, "return x"])
    head = "tensor table[11, 512]; tensor w[512, 512]; step decode(token, pos) { x = table[token]; "
    return lifted(folder, f"{head}{body} }}".replace("; ", "\n"))


def build(graphs):
    emit(compile_steps(graphs, "f32", job_for()).codes)


def calls(graphs):
    profile = cProfile.Profile()
    profile.runcall(build, graphs)
    return pstats.Stats(profile).total_calls


def peak_bytes(graphs):
    tracemalloc.start()
    try:
        build(graphs)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def growth(tmp_path):
    """What the last statements add to a cost, over what as many before them did."""

    def measure(name, cost):
        costs = []
        for length in LENGTHS:
            modules = (indexing, schedule, staging, strips, tiling)
            for value in (value for module in modules for value in vars(module).values()):
                getattr(value, "cache_clear", bool)()  # none gains from what was scheduled before
            costs.append(cost(graphs_of(tmp_path, name, length)))
        return (costs[2] - costs[1]) / (costs[1] - costs[0])

    return measure


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_work_grows_with_the_length(name, growth):
    assert growth(name, calls) < 1.15


def test_memory_grows_with_the_length(growth):
    assert growth("a chain", peak_bytes) < 1.5  # tables double in size
