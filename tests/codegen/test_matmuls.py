"""Products and row lookups in every format, on every machine, against the gguf package."""

import numpy as np
import pytest
from compiling import as_list, compile_text
from goldens import EVERYTHING
from machines import MACHINES, ON_HOST, machine_fixture
from raw_blocks import FLOATS, TESTED, assert_matmul, random_blocks, values_of, write_gguf

machine = machine_fixture("tsan")

OUTPUTS, INPUTS, EXPERTS, ODD = 37, 1280, 3, 45
SHAPES = {"w": (OUTPUTS, INPUTS), "experts": (EXPERTS, 21, INPUTS), "odd": (19, ODD)}
NAMES = [(role, format) for role in SHAPES for format in (FLOATS if role == "odd" else TESTED)]
BLOCKS = {name: random_blocks(name[1], *SHAPES[name[0]]) for name in NAMES}
VALUES = {name: values_of(blocks, name[1]) for name, blocks in BLOCKS.items()}


def program(formats):
    def each(text, formats=formats):
        return ", ".join(text.replace("#", format) for format in formats)

    declared = (f"tensor {role}_{format}{list(SHAPES[role])}\n" for role, format in NAMES if format in formats)
    return f"""{"".join(declared)}
step matmuls(x[T, {INPUTS}]: f32) {{ return {each("x @ transpose(w_#)")} }}
step odd(x[T, {ODD}]: f32) {{ return {each("x @ transpose(odd_#)", floats_of(formats))} }}
step rows(ids[T]) {{ return {each("w_#[ids]")}, {each("odd_#[ids % 19]", floats_of(formats))} }}
step routed(x[T, {INPUTS}]: f32, ids[T]) {{ return {each("matvec(experts_#[ids], x)")} }}
"""


def floats_of(formats):
    return [format for format in formats if format in FLOATS]


@pytest.fixture(scope="module")
def formats(machine):
    """Each takes seconds to build. So the rarer machines take a third each, unless LANEC_TEST_ALL=1."""
    if EVERYTHING or machine in (ON_HOST[0], "avx2"):
        return TESTED
    third = MACHINES.index(machine) % 3
    return [FLOATS[third], *[format for format in TESTED if format not in FLOATS][third::3]]


@pytest.fixture(scope="module")
def compile_lane(tmp_path_factory, formats):
    folder = tmp_path_factory.mktemp("matmuls")
    tensors = {"_".join(name): (name[1], BLOCKS[name]) for name in NAMES if name[1] in formats}
    weights = write_gguf(folder / "all.gguf", tensors)
    return lambda threads: compile_text(folder, program(formats), weights, target="cpu", threads=threads)


@pytest.fixture(scope="module")
def call(machine, compile_lane, formats):
    lane = compile_lane(2)
    assert {matrix.format for matrix in lane.backend.build.matrices} == set(formats)
    return lambda *args: as_list(lane.sequence().call(*args))


def inputs(rows, size=INPUTS):
    return np.random.default_rng(size).normal(size=(rows, size)).astype(np.float32)


@pytest.fixture
def check(machine, formats):
    def check(results, x, role="w", chosen=...):
        for got, format in zip(results, floats_of(formats) if role == "odd" else formats, strict=True):
            assert_matmul(got, x, VALUES[role, format][chosen], format, machine)

    return check


def assert_same_bits(results, others, rows):
    for got, other in zip(results, others, strict=True):
        np.testing.assert_array_equal(got.view(np.uint32), other[rows].view(np.uint32))


@pytest.mark.slow
def test_any_count_of_rows_or_threads_gives_the_same_right_bits(machine, call, check, compile_lane):
    slow = machine.startswith("neon") and machine not in ON_HOST  # qemu emulates each float; tiles have up to 5 rows
    x = inputs(13 if slow else 211)
    whole = call("matmuls", x)
    check(whole, x)
    for count in range(1, 6) if slow else (*range(1, 14), 17, 49):
        assert_same_bits(call("matmuls", x[count : 2 * count]), whole, slice(count, 2 * count))
    for threads in (1, 3) if machine in ON_HOST else ():  # the drivers are the same everywhere, and emulation is slow
        assert_same_bits(compile_lane(threads).sequence().call("matmuls", x), whole, ...)


def test_floats_take_an_odd_number_of_inputs(call, check):
    x = inputs(203, ODD)
    x[100] = np.nan  # what lies beside a row must not reach it
    whole, clean = call("odd", x), np.arange(203) != 100
    check([got[clean] for got in whole], x[clean], "odd")
    for count in (1, 2, 7):
        assert_same_bits(call("odd", x[:count]), whole, slice(count))


@pytest.mark.parametrize("count", [2, 8])  # streamed, and unpacked once
def test_extreme_levels_neither_saturate_nor_wrap(call, check, count):
    patterns = [[1], [-1], [1, -1], [-1, 1], [1, 1, -1, -1], [-1, -1, 1, 1], [1] * 16 + [-1] * 16, [-1] * 16 + [1] * 16]
    patterns += [[1, 1, *[0] * 14], [-1, -1, *[0] * 14], [1, 0, 0, 0, 1, *[0] * 11], [0, 0, -1, 1, *[0] * 12]] * 2
    for x in np.float32([np.resize(signs, INPUTS) for signs in patterns]).reshape(-1, count, INPUTS):
        check(call("matmuls", x), x)


def test_zero_tiny_and_huge_inputs(call, check):
    x = inputs(7) * np.float32([0, 1e-38, 1e-30, 1e-10, 7e4, 1e30, 1])[:, None]
    x[6, 32:96] = 0
    results = call("matmuls", x)
    check(results, x)
    assert not any(got[0].any() for got in results)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row(call, check, bad):
    x = inputs(33)
    x[np.arange(32), 64 + np.arange(32)] = bad  # each place in a group
    results = call("matmuls", x)
    assert not any(np.isfinite(got[:32]).any() for got in results)
    check([got[32:] for got in results], x[32:])


def test_gathered_rows(call, formats):
    ids = np.random.default_rng(0).permutation(OUTPUTS).astype(np.int32)
    names = [*(("w", format) for format in formats), *(("odd", format) for format in floats_of(formats))]
    for got, (role, format) in zip(call("rows", ids), names, strict=True):
        values = VALUES[role, format][ids % SHAPES[role][0]]
        centred = format in ("q5_1", "q5_k")  # their minimum is rounded once more
        np.testing.assert_allclose(got, values, 0, 2e-7 * np.abs(values).max() * centred, err_msg=format)


def test_gathered_matrices(call, check):
    x, ids = inputs(230), np.random.default_rng(0).choice(EXPERTS, 230, p=[0.9, 0.02, 0.08]).astype(np.int32)
    whole = call("routed", x, ids)
    check(whole, x, "experts", chosen=ids)
    for count in (1, 2, 13):
        assert_same_bits(call("routed", x[:count], ids[:count]), whole, slice(count))
