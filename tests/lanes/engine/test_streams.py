"""`step`, `wait`, `updates` and `stream` together: nothing is lost, nothing piles up, and leaving cancels."""

import asyncio
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from small_lanes import alone, drain, small_lane

import lanec


@pytest.fixture
def engine():
    with lanec.Engine(small_lane("attention"), max_batch=4, max_queue=16) as engine:
        yield engine


def tokens_of(updates, request):
    own = [update for update in updates if update.request is request]
    assert [update.finish for update in own] == [None] * (len(own) - 1) + [request.finish]
    return [token for update in own for token in update.tokens]


@pytest.mark.parametrize("waited", [1, 60])  # the other request outlasts the wait, or ends during it
def test_step_gives_what_was_made_during_a_wait(engine, waited):
    engine.submit([1], 20, ignore_end=True)  # nobody keeps the request
    other = engine.wait([2], waited, ignore_end=True)
    gc.collect()
    updates = drain(engine)
    assert other not in [update.request for update in updates]
    assert tokens_of(updates, updates[0].request) == alone(engine.lane, [1], 20)


def test_step_finishes_what_it_has_begun_to_give(engine):
    request = engine.submit([1], 20, ignore_end=True)
    updates = engine.step()
    read = list(engine.updates(request))
    assert tokens_of(updates + drain(engine), request) == tokens_of(read, request) == alone(engine.lane, [1], 20)


def test_threads_that_step_wait_and_stream_at_once(engine):
    async def streamed(n):
        return [token async for update in engine.stream([n], 30, ignore_end=True) for token in update.tokens]

    for _ in range(5):
        requests = [engine.submit([n], 30, ignore_end=True) for n in range(6)]
        with ThreadPoolExecutor(4) as pool:
            waited = pool.submit(engine.wait, [7], 30, ignore_end=True)
            stream = pool.submit(asyncio.run, streamed(8))
            stepped = [update for updates in pool.map(drain, [engine] * 2) for update in updates]
        for request in requests:
            own = [update for update in stepped if update.request is request]
            assert sorted(token for update in own for token in update.tokens) == sorted(request.tokens)
            assert len(request.tokens) == 30 and sum(update.finish is not None for update in own) == 1
        assert [waited.result().tokens, stream.result()] == [alone(engine.lane, [n], 30) for n in (7, 8)]


def test_requests_do_not_pile_up_where_nobody_steps(engine):
    read, forgotten, kept = [], [], []
    for n in range(100):
        forgotten.append(weakref.ref(engine.submit([1], 1)))
        kept += [engine.submit([2], 1)] if n > 90 else []
        read.append(weakref.ref(engine.wait([3], 2, ignore_end=True)))
    gc.collect()
    assert not any(request() for request in read[:-1])  # the background thread may still hold the last
    assert sum(request() is not None for request in forgotten) == engine.max_batch + engine.max_queue
    assert {update.request for update in drain(engine) if update.finish} >= set(kept)


@pytest.mark.parametrize(
    "leave",
    [
        lambda engine, request: engine.updates(request),
        lambda engine, request: engine.stream(request),
        lambda engine, request: (kept := engine.updates(request), kept.close()),
        lambda engine, request: (kept := engine.stream(request), asyncio.run(kept.aclose())),
    ],
    ids=["dropped", "dropped async", "closed", "closed async"],
)
def test_leaving_before_the_first_update_cancels(engine, leave):
    request = engine.submit([1], ignore_end=True)
    left = leave(engine, request)
    if not isinstance(left, tuple):
        assert request.finish is None
        del left
    assert (request.finish, engine.busy, engine.step()) == ("cancelled", False, [])


def test_a_stream_that_is_dropped_half_read_cancels_at_once(engine):
    async def first():
        async for update in engine.stream([1], ignore_end=True, logits_processors=[lambda _, x: time.sleep(0.01) or x]):
            return update.request
        return None

    request = asyncio.run(first())
    drain(engine)
    assert request.finish == "cancelled" and len(request.tokens) < 500


def test_an_iterator_that_never_starts_submits_nothing(engine):
    engine.updates([1]).close()
    engine.stream([1])
    assert engine.stats()["requests"] == 0
