"""At ten times the size of a job, the host does about ten times the work. Work is counted, never timed."""

import sys

import pytest
from compiling import compile_text
from small_lanes import drain, tokens

import lanec
from lanec.lanes.engine.prefixes import BLOCK, MOST_PREFIXES
from lanec.lanes.engine.task import Task

pytestmark = pytest.mark.slow

PAGED = """
tensor seen[context]

step decode(token, pos) {
  seen[pos] := token
  return f32(arange(67) == (token + 1) % 67)
}
"""
JOBS = {  # for a scale of 1 or 10: each request's prompt and the length of its answer
    "prompt": lambda scale: [(tokens(1000 * scale), 1)],
    "answer": lambda scale: [([1], 100 * scale)],
    "batch": lambda scale: [([*tokens(40), n % 67, n // 67], 12) for n in range(16 * scale)],
}


@pytest.fixture(scope="module")
def lane(tmp_path_factory):
    return compile_text(tmp_path_factory.mktemp("paged"), PAGED, target="cpu", context=16384, chunk=200, threads=1)


def lines_run(work):
    count, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("job", JOBS)
def test_lines_of_python(lane, job):
    def serve(engine, jobs):
        requests = [engine.submit(*one, ignore_end=True) for one in jobs]
        drain(engine)
        assert {request.finish for request in requests} == {"length"}

    def work(jobs):
        with lanec.Engine(lane, max_batch=160) as engine:
            serve(engine, [(tokens(BLOCK, seed), 1) for seed in range(1, 1 + MOST_PREFIXES)])  # as in a busy server
            return lines_run(lambda: serve(engine, jobs))

    assert work(JOBS[job](10)) < 12 * work(JOBS[job](1))


def test_a_request_leaves_a_long_queue_without_a_search(lane, monkeypatch):
    compared, engine = [], lanec.Engine(lane)
    requests = [engine.submit([1]) for _ in range(300)]
    monkeypatch.setattr(Task, "__eq__", lambda *pair: compared.append(pair[0]) or pair[0] is pair[1], raising=False)
    for request in reversed(requests):
        engine.cancel(request)
    assert not engine.busy and len(compared) < 300
