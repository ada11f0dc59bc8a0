"""Experts that stay in their file, and are read as the router chooses them."""

import gc
import mmap
import os
import sys

import numpy as np
import pytest
from compiling import compile_text
from raw_blocks import random_blocks, write_gguf
from small_lanes import settles

import lanec
from bench.streaming import evict
from lanec.lanes.backends.cpu import streaming
from lanec.lanes.backends.cpu.streaming import routes_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="pages are evicted through Linux's interfaces"),
]

LAYERS, EXPERTS, WIDTH = 3, 8, 512
PROGRAM = f"""
layer mix(name, x, id) {{
  tensor up[{EXPERTS}, {WIDTH}, {WIDTH}]
  tensor down[{EXPERTS}, {WIDTH}, {WIDTH}]
  return x + matvec(down[id], tanh(matvec(up[id], x)))
}}
step decode(token, pos) {{
  x = cos(arange({WIDTH}) * (token + 1.0))
  for i in range({LAYERS}) {{ x = mix("{{i}}", x, (token + argmax(x)) % {EXPERTS}) }}
  return x
}}
"""
EXPERT_BYTES = 4 * WIDTH * WIDTH
TOKENS = np.arange(40)


@pytest.fixture(scope="module")
def compile_lane(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streaming")
    names = [f"{layer}.{name}" for layer in range(LAYERS) for name in ("up", "down")]
    tensors = {name: ("f32", random_blocks("f32", EXPERTS, WIDTH, WIDTH, seed=n)) for n, name in enumerate(names)}
    weights = write_gguf(folder / "experts.gguf", tensors)
    return lambda **options: compile_text(folder, PROGRAM, weights, target="cpu", threads=2, **options)


@pytest.fixture(scope="module")
def expected(compile_lane):
    return compile_lane(prefetch=None).sequence().prefill(TOKENS, all_logits=True)


@pytest.fixture
def cold(compile_lane, expected, monkeypatch):
    monkeypatch.setattr(streaming, "memory_limit", lambda: 2 * LAYERS * EXPERTS * EXPERT_BYTES)
    gc.collect()  # pages that an earlier lane has mapped cannot be evicted
    lane = compile_lane()
    lane.backend.weights.base.obj.madvise(mmap.MADV_RANDOM)  # so that a fault reads nothing else
    lane.backend.weights.base.obj.madvise(mmap.MADV_NOHUGEPAGE)
    if not evict(lane):
        pytest.skip("the build cache's file system keeps its pages in memory")
    return lane


def test_each_router_has_its_stacks_and_the_next_ones(compile_lane):
    stacks, routes = routes_of(compile_lane().backend.plan.steps["decode"])
    assert len(set(stacks)) == 2 * LAYERS
    routed = [tuple(route) for route in routes if route.routed_end]
    assert routed == [(0, 2, 4), (1, 2, 4), (2, 4, 6), (3, 4, 6), (4, 6, 6), (5, 6, 6)]


@pytest.mark.parametrize("threads", [1, 4])
def test_a_token_reads_just_its_experts_once(cold, expected, threads):
    cold.prefetch(threads)
    np.testing.assert_array_equal(cold.sequence().decode(0), expected[0])
    read = 2 * LAYERS * EXPERT_BYTES
    assert cold.backend.readers.counts() == {
        **dict.fromkeys(("ahead_bytes", "advised_bytes", "cooled_bytes"), 0),
        **{"requests": 2 * LAYERS, "routed_bytes": read},
    }
    for _ in range(3):  # one batch finds them in memory, and later ones do not look
        cold.sequence().decode(0)
    assert cold.backend.readers.counts()["requests"] < 2 * LAYERS * 4
    assert cold.backend.readers.counts()["routed_bytes"] == read


def test_prefill_looks_ahead_and_cools_only_what_it_read(cold, expected):
    cold.sequence().decode(0)
    np.testing.assert_array_equal(cold.sequence().prefill(TOKENS, all_logits=True), expected)
    cold.prefetch(2)  # waits for the readers
    cold.sequence().decode(0)
    counts = cold.backend.readers.counts()
    assert 0 < counts["cooled_bytes"] == counts["ahead_bytes"] <= 2 * (LAYERS - 1) * (EXPERTS - 1) * EXPERT_BYTES
    assert counts["routed_bytes"] + counts["ahead_bytes"] <= 2 * LAYERS * EXPERTS * EXPERT_BYTES


def test_with_memory_to_spare_it_is_off_unless_asked_for(cold, expected, monkeypatch):
    monkeypatch.undo()
    cold.prefetch("auto")
    np.testing.assert_array_equal(cold.sequence().decode(0), expected[0])
    assert not any(cold.backend.readers.counts().values())
    cold.prefetch(4)
    np.testing.assert_array_equal(cold.sequence().prefill(TOKENS, all_logits=True), expected)
    assert cold.backend.readers.counts()["routed_bytes"] > 0


def test_closing_ends_the_readers(cold):
    cold.sequence().decode(0)
    running = len(os.listdir("/proc/self/task"))
    cold.close()
    assert settles(lambda: len(os.listdir("/proc/self/task")) <= running - streaming.DEFAULT_READERS - 1)


def test_without_threads_the_system_is_advised(cold, expected):
    cold.prefetch(0)
    np.testing.assert_array_equal(cold.sequence().decode(0), expected[0])
    counts = cold.backend.readers.counts()
    assert (counts["advised_bytes"], counts["routed_bytes"]) == (2 * LAYERS * EXPERT_BYTES, 0)


def test_it_can_be_switched_off(cold, expected):
    cold.prefetch(None)
    np.testing.assert_array_equal(cold.sequence().decode(0), expected[0])
    assert not any(cold.backend.readers.counts().values())
    with pytest.raises(lanec.Error, match="`prefetch` cannot be -1"):
        cold.prefetch(-1)


def test_a_later_eviction_is_noticed(cold, expected):
    for _ in range(3):
        cold.sequence().decode(0)
    before = cold.backend.readers.counts()["routed_bytes"]
    evict(cold)
    np.testing.assert_array_equal(cold.sequence().decode(0), expected[0])
    assert cold.backend.readers.counts()["routed_bytes"] >= before + 2 * (LAYERS - 1) * EXPERT_BYTES


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_reads_for_itself(cold, expected):
    cold.sequence().decode(0)
    if not (child := os.fork()):
        os._exit(not np.array_equal(cold.sequence().prefill(TOKENS, all_logits=True), expected))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not streaming.faults_read_huge_pages(), reason="here a fault needs the system's read-ahead")
def test_the_system_reads_ahead_only_without_readers(compile_lane):
    def reads_ahead():
        with open("/proc/self/smaps") as file:
            entry = file.read().partition(f"\n{lane.backend.weights.ctypes.data:x}-")[2]
        return "rr" not in entry.partition("VmFlags:")[2].splitlines()[0].split()

    lane = compile_lane(prefetch=4)
    assert not reads_ahead()
    lane.prefetch(None)
    assert reads_ahead()
