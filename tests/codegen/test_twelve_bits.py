"""bf16 matrices in 12 bits a weight: each bit survives, and results have the bits that plain bf16 gives."""

import os

import numpy as np
import pytest
from compiling import compile_text
from machines import MACHINES, ON_HOST, machine_fixture
from raw_blocks import assert_matmul, values_of, write_gguf

from lanec.base.errors import Error
from lanec.lanes.backends.cpu.twelve_bits import TwelveBits
from lanec.tools.costs import Costs
from lanec.tools.explain import explain
from lanec.weights import packing, recipes

# By default, test_matmuls.py covers the machines that are emulated or sanitised, with fewer escapes.
machine = machine_fixture(*(["tsan"] if os.environ.get("LANEC_TEST_ALL") else MACHINES))

ROWS, INPUTS = 181, 552  # 11 panels and a part; three runs, of which the last ends within a group
PROGRAM = f"""
tensor w[{ROWS}, {INPUTS}]
tensor experts[3, 70, {INPUTS}]
step f(x[T, {INPUTS}]: f32, ids[T]) {{ return x @ transpose(w), matvec(experts[ids % 3], x), w[ids] }}
"""


def usual(*shape):
    """Weights with 16 high bytes, which fill the tables."""
    return np.random.default_rng(shape).integers(0, 1 << 16, shape, np.uint16) & 0x87FF | 0x3800


def with_escapes(bits, panel, count):
    """Gives a panel some tiny weights, its first and last among them."""
    random, own = np.random.default_rng(count), bits[16 * panel :][:16].reshape(-1)
    places = [0, len(own) - 1, *random.choice(np.arange(1, len(own) - 1), count - 2, replace=False)]
    own[places] = (0x20 + np.arange(count) % 24 << 8) + random.integers(0, 256, count) + random.choice([0, 0x8000])
    return bits


def matrices():
    w, experts = usual(ROWS, INPUTS), usual(3, 70, INPUTS)
    for panel, count in enumerate((2, 8, 9, 10, 11, 30), 1):  # around the length at which a list spills
        with_escapes(w, panel, count)
    w[130, 40:48] = w[128:144, 300] = 0x4700  # a block with many
    with_escapes(w, 11, 12)
    with_escapes(with_escapes(experts[1], 0, 40), 4, 20)
    with_escapes(experts[2], 2, 15)
    return {"w": w, "experts": experts}


def lane_of(folder, text, tensors, **options):
    weights = write_gguf(folder / "w.gguf", {name: ("bf16", bits.view(np.uint8)) for name, bits in tensors.items()})
    return compile_text(folder, text, weights, target="cpu", threads=2, **options)


def layouts(lane):
    return [matrix.layout for matrix in dict.fromkeys(lane.backend.build.matrices)]


def as_f32(bits):
    return values_of(bits.view(np.uint8), "bf16")


def assert_rows(lane, bits):
    got = lane.sequence().call("f", np.arange(len(bits), dtype=np.int32))
    np.testing.assert_array_equal(got.view(np.uint32), bits.astype(np.uint32) << 16)


def table_of(folder, bits, **options):
    text = f"tensor w{list(bits.shape)}\nstep f(ids[T]) {{ return w[ids] }}"
    return lane_of(folder, text, {"w": bits}, **options)


def test_matmuls_have_the_bits_of_plain_bf16(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(recipes, "CHUNK", 1)  # so each matrix has several chunks, and their spills must line up
    tensors = matrices()
    lanes = [lane_of(tmp_path, PROGRAM, tensors, without=off) for off in ((), "twelve_bits")]
    assert [layouts(lane) for lane in lanes] == [["bf16" if machine == "plain" else "bf16_12"] * 2, ["bf16"] * 2]
    x, ids = np.random.default_rng(0).normal(size=(19, INPUTS)).astype(np.float32), np.arange(19, dtype=np.int32) * 10
    expected = lanes[1].sequence().call("f", x, ids)
    assert_matmul(expected[0], x, as_f32(tensors["w"]), "bf16", machine)
    for count in (*range(1, 10), 19) if machine in ON_HOST else (1, 2, 3, 9):
        for got, plain in zip(lanes[0].sequence().call("f", x[:count], ids[:count]), expected, strict=True):
            np.testing.assert_array_equal(got.view(np.uint32), plain[:count].view(np.uint32))

    # A tiny weight is lost in a sum, so each escape is also picked out on its own.
    for name, result, chosen in (("w", 0, 0), ("experts", 1, 1), ("experts", 1, 2)) if machine in ON_HOST else ():
        values = as_f32(tensors[name][chosen] if result else tensors[name])
        for count in (1, 2, 3, 8, 24):
            ids, ones = np.full(count, chosen, np.int32), np.eye(INPUTS, dtype=np.float32).reshape(-1, count, INPUTS)
            call = lanes[0].sequence().call
            np.testing.assert_array_equal(np.concatenate([call("f", x, ids)[result] for x in ones]).T, values)


def test_each_bit_pattern_survives_in_the_table_and_as_an_escape(tmp_path):
    every = np.arange(1 << 16, dtype=np.uint16)
    in_tables = table_of(tmp_path, every.reshape(256, 256))  # a panel has 16 high bytes
    assert layouts(in_tables) == ["bf16_12"]
    assert_rows(in_tables, every.reshape(256, 256))

    bits = usual(2048, 512)
    highs = every[::256, None] + np.uint16([0, 1, 0x7F, 0x80, 0xFF])  # zeros, denormals, infinities and NaNs too
    bits.reshape(-1)[np.random.default_rng(0).choice(bits.size, highs.size, replace=False)] = highs.reshape(-1)
    as_escapes = table_of(tmp_path, bits)
    assert layouts(as_escapes) == ["bf16_12"]
    assert_rows(as_escapes, bits)


def test_a_dead_row_costs_only_its_own_escapes(tmp_path):
    bits = usual(2048, 256)
    bits[100] -= 0x2000
    lane = table_of(tmp_path, bits)
    assert lane.backend.weight_bytes < 0.762 * bits.nbytes
    assert_rows(lane, bits)


@pytest.mark.parametrize("bits", [np.random.default_rng(0).integers(0, 1 << 16, (32, 64), np.uint16), usual(32, 60)])
def test_a_matrix_that_would_not_gain_stays_plain(bits, tmp_path):
    lane = table_of(tmp_path, bits)
    assert layouts(lane) == ["bf16"]
    assert_rows(lane, bits)


def test_the_layout_follows_the_values_and_is_surveyed_once(tmp_path, monkeypatch):
    bits = usual(64, 128)
    for values, layout in ((bits * 77, "bf16"), (bits, "bf16_12"), (with_escapes(bits.copy(), 1, 14), "bf16_12")):
        lane = table_of(tmp_path, values)
        assert layouts(lane) == [layout]
        assert_rows(lane, values)
    monkeypatch.setattr(packing, "_side_by_side", lambda *_: pytest.fail("the weights were read again"))
    assert_rows(table_of(tmp_path, values, context=77), values)


def test_costs_count_the_packed_bytes(tmp_path):
    text = "tensor w[64, 256]\nstep decode(token, pos) { return matvec(w, w[token]) }"
    for off, layout, size in (((), "bf16_12", 4 * 64 + 64 * 256 * 3 // 2), ("twelve_bits", "bf16", 64 * 256 * 2)):
        lane = lane_of(tmp_path, text, {"w": usual(64, 256)}, without=off)
        assert Costs.of(lane).bytes_per_token == size
        assert explain(lane.model)["memory"]["weights"] == {layout: size}


def test_weights_that_change_after_their_survey_are_refused():
    shrinker, bits = TwelveBits(), usual(16, 64)
    shrinker.load()
    _, spill = shrinker.survey(bits.view(np.uint8))
    with pytest.raises(Error, match="changed while they were being packed"):
        shrinker.to_panels(with_escapes(bits, 0, 30).view(np.uint8), spill, 0)
