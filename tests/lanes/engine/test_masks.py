"""A caller's masks are checked, and no grammar holds up another request."""

import json
import threading

import numpy as np
import pytest
from small_lanes import VOCAB, alone, drain, run_all, small_lane

import lanec
from bench.tiny_chat import write_checkpoint
from lanec.lanes.engine.worker import Worker
from lanec.lanes.text import constraints
from lanec.lanes.text.constraints import Constraint, DeadEnd, NotQuick, constraint_for

AMBIGUOUS = "start: x\nx: x x | x x x | /[ab]/"
WORDS = {"type": "array", "items": {"type": "string", "maxLength": 9}, "minItems": 3}
ENDLESS = {"logit_bias": {1: -100}}
EVEN = np.arange(VOCAB) % 2 == 0


class Own:
    finished = False

    def __init__(self, mask):
        self.mask = mask

    def accept(self, token):
        pass

    def __len__(self):  # so it is false
        return 0


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return lanec.compile(weights=write_checkpoint(tmp_path_factory.mktemp("chat")), threads=1)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (lambda x: None, "gave None"),
        (lambda x: 3, "gave int,"),
        (lambda x: {2, 4}, "gave set,"),
        (lambda x: [[1.0], []], "gave list,"),
        (lambda x: np.ma.array(x, mask=EVEN), "gave MaskedArray,"),
        (lambda x: EVEN, "gave bool values"),
        (lambda x: [2, 4], "gave int64 values"),
        (lambda x: x[EVEN], r"the shape \[34\] for 67 logits"),
        (lambda x: x[None], r"the shape \[1, 67\]"),
        (lambda x: np.where(EVEN, x, np.nan), "gave nan for token 1"),
        (lambda x: np.where(EVEN, x, np.inf), "gave inf for token 1"),
        (lambda x: x - np.inf, "forbids every token"),
    ],
)
def test_a_bad_mask_fails_its_own_request(mask, cause):
    lane = small_lane("attention")
    (bad, good), _ = run_all(lane, [([1], 5, {"constraint": Own(mask)}), ([2], 5, {})])
    assert (bad.finish, bad.tokens, good.tokens) == ("error", [], alone(lane, [2], 5))
    with pytest.raises(lanec.Error, match=f"the constraint's `mask`.* {cause}"):
        raise bad.error


def test_a_mask_may_write_in_place():
    def in_place(logits):
        (logits if logits.base is None else logits.base)[..., ~EVEN] = -np.inf
        return logits

    def outcome(mask):
        jobs = [([1], 9, {"constraint": Own(mask), "logprobs": 3}), ([2], 9, {"logprobs": 3})]
        return [(request.tokens, request.logprobs) for request in run_all(small_lane("attention"), jobs)[0]]

    expected = outcome(lambda x: np.where(EVEN, x, -np.inf).tolist())
    assert outcome(in_place) == expected and EVEN[expected[0][0]].all() and not EVEN[expected[1][0]].all()


def test_a_mask_that_allows_only_padding_allows_nothing(chat):
    padding = Own(lambda x: np.where(np.arange(len(x)) < chat.tokenizer.size, -np.inf, x))
    with lanec.Engine(chat) as engine, pytest.raises(DeadEnd, match="forbids every token"):
        engine.wait([0], constraint=padding)


def test_finished_must_not_be_a_method():
    constraint = Own(None)
    constraint.finished = lambda: False
    with pytest.raises(lanec.Error, match="make it a property"):
        lanec.Engine(small_lane("attention")).submit([1], constraint=constraint)


def test_a_mask_that_exits_ends_only_its_request():
    with lanec.Engine(small_lane("attention")) as engine:
        bad = engine.submit([1], constraint=Own(lambda x: exit()))
        assert engine.wait([2], 5, ignore_end=True).tokens == alone(engine.lane, [2], 5)
        assert "SystemExit" in str(bad.error)


def test_masks_that_do_not_come_hold_up_nobody_and_no_place(chat, monkeypatch):
    gate, catch_up = threading.Event(), Constraint._catch_up
    monkeypatch.setattr(Constraint, "_catch_up", lambda self: gate.wait(60) and catch_up(self))
    monkeypatch.setattr(constraints, "QUICK_MASK", 1)  # so that only the counted limits decide
    monkeypatch.setitem(constraints.TIGHT_LIMITS, "max_items_in_row", 30)
    with lanec.Engine(chat, max_batch=2) as engine:
        costly = [engine.submit([0], 16, grammar=AMBIGUOUS, **ENDLESS) for _ in range(5)]
        others = [engine.submit([0], 40, ignore_end=True), engine.submit([0], 40, json_schema=WORDS)]
        assert all(engine.wait(request).finish in ("length", "stop") for request in others)
        assert [request.finish for request in costly] == [None] * 5
        engine.cancel(costly.pop())
        gate.set()
        assert [len(engine.wait(request).tokens) for request in costly] == [16] * 4


def test_copies_of_a_grammar_run_one_at_a_time_while_many_are_waiting_for_masks(chat, monkeypatch):
    gate, catch_up = threading.Event(), Constraint._catch_up
    monkeypatch.setattr(Constraint, "_catch_up", lambda self: gate.wait(60) and catch_up(self))
    monkeypatch.setattr(constraints, "QUICK_MASK", 0)
    with lanec.Engine(chat, max_batch=2) as engine:
        for original in [constraint_for(chat.tokenizer, chat.vocab_size, grammar='start: "abc"') for _ in range(2)]:
            requests = [engine.submit([0], constraint=original.copy()) for _ in range(9)]
        engine.wait([0], 9, ignore_end=True)
        assert engine.stats()["running"] == 2 * 2 + 1
        gate.set()
        drain(engine)
    assert [request.text for request in requests] == ["abc"] * 9


@pytest.mark.parametrize("speculate", [None, "lookup"])
def test_where_a_mask_is_computed_changes_no_token(chat, monkeypatch, speculate):
    rules = [{"json_schema": WORDS}, {"grammar": 'start: ("ab" | "ba"){9}'}, {"grammar": 'start: "abc"'}]
    jobs = [([0] * 30, 18, rule | {"temperature": 1, "seed": n, "logprobs": 1}) for n, rule in enumerate(rules * 2)]

    def outcome(lane, **options):
        requests, stats = run_all(lane, jobs, **options)
        return [(request.text, request.finish, request.logprobs) for request in requests], stats["preemptions"]

    expected, _ = outcome(chat, max_batch=1)
    assert [finish for _, finish, _ in expected[1:3]] == ["stop", "stop"]
    monkeypatch.setattr(constraints, "QUICK_MASK", 0)
    assert outcome(chat, speculate=speculate)[0] == expected
    monkeypatch.setitem(constraints.TIGHT_LIMITS, "max_lexer_states", 12)  # which are passed on the way
    tight = lanec.compile(
        weights=chat.model.checkpoint.folder, threads=1, memory=3 * chat.backend.plan.state.page_bytes
    )
    squeezed, preemptions = outcome(tight, speculate=speculate)
    assert squeezed == expected and preemptions > 0


def test_a_grammar_that_overdraws_its_allowance_ends_alone(chat, monkeypatch):
    monkeypatch.setattr(constraints, "MASK_ALLOWANCE", 0.001)
    monkeypatch.setattr(constraints, "MOST_OVERDRAFT", 0.02)
    with lanec.Engine(chat) as engine:
        costly, plain = (engine.submit([0], 500, grammar=x, **ENDLESS) for x in (AMBIGUOUS, "start: /[ab]+/"))
        drain(engine)
    assert isinstance(costly.error, DeadEnd) and "too costly" in str(costly.error) and plain.finish == "length"


def test_a_grammar_whose_first_mask_is_slow_is_refused(chat, monkeypatch):
    monkeypatch.setattr(constraints, "SLOWEST_MASK", 0.005)
    with pytest.raises(lanec.Error, match="`json_schema` is too costly"):
        lanec.Engine(chat).submit([0], json_schema={"type": "string", "pattern": "^(a{1000}){30}$"})


def test_a_quick_compilation_declines_what_may_be_slow(chat, monkeypatch):
    monkeypatch.setattr(constraints, "QUICK_COMPILATION", 10)

    def compiled(**rule):
        return constraint_for(chat.tokenizer, chat.vocab_size, **rule)

    doubling = "start: A0\n" + "".join(f"A{n}: A{n + 1} A{n + 1}\n" for n in range(21)) + 'A21: "ab"'
    long = json.dumps(WORDS | {"description": "quick " * 999})
    for rule in ({"grammar": doubling}, {"json_schema": long}):
        with pytest.raises(NotQuick):
            compiled(quick=True, **rule)
        assert not compiled(**rule).finished
    assert not compiled(quick=True, json_schema=long).finished  # now that it is known


def test_a_worker_takes_the_cheapest_job_first():
    worker, gate, order = Worker("test"), threading.Event(), []
    worker.submit(0, gate.wait)
    jobs = [worker.submit(seconds, lambda seconds=seconds: order.append(seconds)) for seconds in (3, 1, 4, 2)]
    jobs.pop().cancel()
    gate.set()
    assert [job.result() for job in jobs] == [None] * 3 and order == [1, 3, 4]
