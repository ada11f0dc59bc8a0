"""What becomes of generations and engines when their lane is closed."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from goldens import golden_lane
from small_lanes import alone, drain, small_lane, tokens

import lanec

CLOSED = "this lane is closed"


def new_lane():
    return golden_lane("jamba", "cpu", context=4096, threads=1)


def test_all_later_use_is_refused():
    with new_lane() as lane:
        engine, unstarted = lanec.Engine(lane), lane.generate([1])
        engine.wait(tokens(40), 2)
        requests = [engine.submit(tokens(40), ignore_end=True, **rest) for rest in ({}, {}, {"beams": 2})]
        engine.step()
        requests.append(engine.submit([1], sequence=lane.sequence()))
    engine.cancel(requests[0])
    drain(engine)
    assert [request.finish for request in requests] == ["cancelled", "error", "error", "error"]
    assert all(CLOSED in str(request.error) for request in requests[1:])
    uses = [lambda: lane.generate([1]), lambda: lanec.Engine(lane), lambda: engine.submit([1]), unstarted.__next__]
    for use in uses:
        with pytest.raises(lanec.Error, match=CLOSED):
            use()
    assert engine.stats()["state_bytes"] == 0
    engine.close()
    lane.close()


def test_threads_that_are_generating_get_the_error():
    lane, running = new_lane(), threading.Semaphore(0)

    def slow(ids, logits):
        if len(ids) == 9:
            running.release()
        time.sleep(0.005)
        return logits

    options = {"ignore_end": True, "logits_processors": [slow]}
    with lanec.Engine(lane) as engine, ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(list, lane.generate([1], **options))]
        assert running.acquire(timeout=60)
        jobs.append(pool.submit(engine.wait, [1], **options))
        assert running.acquire(timeout=60)
        lane.close()
        assert [CLOSED in str(job.exception(60)) for job in jobs] == [True, True]


def test_a_request_outlives_its_draft_lane():
    lane = small_lane("hybrid")
    with new_lane() as draft:
        generation = lane.generate([1], 20, ignore_end=True, speculate=draft)
    list(generation)
    assert generation.tokens == alone(lane, [1], 20)
