"""A lane among processes, threads, signals and quotas."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from compiling import compile_text
from goldens import expected, golden_lane

import lanec
from lanec.base import machine
from lanec.base.machine import default_threads, memory_limit
from lanec.lanes.backends.cpu import streaming
from lanec.lanes.model import options

TOKENS, LOGITS = expected("llama")
# A pass over all of its rows would take minutes, in many short waves.
SLOW = """
tensor w[1024, 1024]
tensor seen[]: i32
step decode(token, pos) {
  seen := seen + 1
  x = cos(arange(1024) * (token + 1.0))
  for i in range(300) { x = tanh(w @ x) }
  return x * seen
}
"""
# A chunk of this one would spend many seconds in a single wave.
ONE_WAVE = """
tensor seen[]: i32
step decode(token, pos) {
  seen := seen + 1
  keys = reshape(arange(262144) / 1e6, [-1, 1, 1])
  return attention(zeros([64, 1]) + token, keys, keys)[0] * seen
}
"""


@pytest.fixture(scope="module")
def lane():
    return golden_lane("llama", "cpu", threads=3)


@pytest.fixture(scope="module", params=[SLOW, ONE_WAVE], ids=["many waves", "one wave"])
def slow(request, tmp_path_factory):
    return compile_text(tmp_path_factory.mktemp("slow"), request.param, target="cpu", context=1 << 16, threads=2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_goes_on(lane):
    sequence = lane.sequence()
    sequence.prefill(TOKENS[:5])
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not np.allclose(sequence.prefill(TOKENS[5:]), LOGITS[-1], atol=1e-4))
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_allclose(sequence.decode(TOKENS[5]), LOGITS[5], atol=1e-4)


def test_an_idle_lane_burns_no_cpu(lane):
    lane.sequence().prefill(TOKENS)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.4)
    assert time.process_time() - before < 0.1  # two spinning workers would burn up to 0.8


def test_threads_share_a_lane(lane):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: lane.sequence().prefill(TOKENS[: n + 1]), range(len(TOKENS))))
    np.testing.assert_allclose(results, LOGITS, atol=1e-4)


@pytest.mark.parametrize("how", ["ctrl-c", "abort"])
def test_a_long_prefill_stops_within_a_second(slow, how):
    sequence = slow.sequence()
    sequence.decode(1)
    wanted = sequence.fork().decode(2)

    def interrupt(*_):
        raise KeyboardInterrupt

    def stop():
        asked.append(time.process_time())  # the clock would also count other processes' turns
        slow.abort() if how == "abort" else os.kill(os.getpid(), signal.SIGUSR1)

    asked, old = [], signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(0.3, stop)
    try:
        timer.start()
        with pytest.raises(lanec.Error if how == "abort" else KeyboardInterrupt):
            sequence.prefill(np.zeros(4096, int), all_logits=True)
        assert time.process_time() - asked[0] < 1
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, old)
    assert sequence.pos == 1
    np.testing.assert_array_equal(sequence.decode(2), wanted)


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "250000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "600000 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("4:cpu,cpuacct:/x", {"cpu,cpuacct/x/cpu.cfs_quota_us": "4000", "cpu,cpuacct/x/cpu.cfs_period_us": "1000"}, 4),
        ("4:cpu:/x", {"cpu/x/cpu.cfs_quota_us": "-1", "cpu/x/cpu.cfs_period_us": "1000"}, 8),
    ],
)
def test_threads_stay_within_a_quota_and_skip_hyperthreads(groups, files, threads, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    tree = {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{name}": text for name, text in files.items()}}
    tree |= {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert default_threads(tmp_path) == threads


@pytest.mark.parametrize(
    ("groups", "files", "cap"),
    [
        ("0::/a/b", {"a/b/memory.max": "max"}, None),
        ("0::/a/b", {"a/b/memory.max": "9000", "a/memory.max": "5000"}, 5000),
        ("0::/", {"memory.max": "9000", "memory.high": "7000"}, 7000),
        ("5:memory:/docker/x\n4:cpu:/", {"memory/memory.limit_in_bytes": "3000"}, 3000),
        ("5:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
    ],
)
def test_memory_is_the_machines_or_the_containers(groups, files, cap, tmp_path):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{x}": text for x, text in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_limit(tmp_path) == (cap or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def test_the_default_budget_and_expert_streaming_follow_the_cap(monkeypatch):
    for module in (machine, streaming):
        monkeypatch.setattr(module, "memory_limit", lambda: 1 << 20)
    assert [streaming.automatic_readers(size) for size in (1 << 18, 1 << 20)] == [None, 4]
    lane, sequences = golden_lane("llama", "cpu"), []
    with pytest.raises(lanec.OutOfMemory, match="raise `memory`"):
        for _ in range(1000):
            sequences.append(lane.sequence())
            sequences[-1].decode(1)
    assert 1 << 19 < lane.backend.usage().bytes < 3 << 18


def test_a_lane_starts_no_more_threads_than_the_default(monkeypatch):
    def threads():
        return set(os.listdir("/proc/self/task"))

    if not os.path.isdir("/proc/self/task"):
        pytest.skip("threads are counted through Linux's /proc")
    monkeypatch.setattr(options, "default_threads", lambda: 3)
    sequence, before = golden_lane("llama", "cpu").sequence(), threads()
    sequence.prefill(TOKENS)
    assert len(threads() - before) == 2  # and the caller's
