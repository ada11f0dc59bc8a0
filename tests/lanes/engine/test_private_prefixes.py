"""Reuse tells a request nothing of a block that it has only partly right, and nothing of another salt."""

import pytest
from small_lanes import KINDS, VOCAB, alone, drain, small_lane, tokens

import lanec
from lanec.lanes.engine.prefixes import BLOCK

SECRET = tokens(100)


def seen_by_a_guess(kind, right, victim_steps):
    """All that two like guesses can observe: the counts after each pass, and so the work in it."""
    with lanec.Engine(small_lane(kind), speculate=None) as engine:  # drafts vary with the lane's earlier timings
        victim = engine.submit(SECRET, 30, ignore_end=True)
        for _ in range(victim_steps):
            engine.step()
        known = SECRET + alone(engine.lane, SECRET, 30)
        guess, seen = known[:right] + [(token + 1) % VOCAB for token in known[right:]], []
        for _ in range(2):
            request = engine.submit(guess, 1, ignore_end=True)
            while not request.finish:
                engine.step()
                seen.append(engine.stats() | {"cached": request.cached_tokens})
        drain(engine)
        assert victim.finish == "length"
        return [*seen, engine.stats()]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("victim_steps", [0, 1, 20, 40])  # it waits, reads its prompt, answers, or has ended
def test_a_block_that_is_partly_right_looks_wholly_wrong(kind, victim_steps):
    views = []
    for start in (2 * BLOCK, 4 * BLOCK, 6 * BLOCK):  # the last holds the end of the prompt, and generated tokens
        views.append(seen_by_a_guess(kind, start, victim_steps))
        for more in (1, 5, 9, BLOCK - 1):
            assert seen_by_a_guess(kind, start + more, victim_steps) == views[-1]
    assert views[0] != views[-1]


@pytest.mark.parametrize("together", [False, True])
def test_reuse_never_crosses_a_salt(together):
    with lanec.Engine(small_lane("attention", chunk=512)) as engine:
        submit = engine.submit if together else engine.wait
        requests = [submit(SECRET, 2, cache_salt=salt) for salt in (None, "a", "b", "\ud800", "null", "a", None)]
        drain(engine)
    assert [request.cached_tokens for request in requests] == [0, 0, 0, 0, 0, 96, 96]


@pytest.mark.parametrize(("salt", "cause"), [("", "empty"), (1, "int")])
def test_a_salt_is_text(salt, cause):
    with pytest.raises(lanec.Error, match=f"`cache_salt` cannot be {cause}"):
        lanec.Engine(small_lane("attention")).submit([1], cache_salt=salt)


@pytest.mark.parametrize("kind", KINDS)
def test_a_next_turn_reuses_an_answer_that_was_speculated(kind):
    few = {"logit_bias": {4: 50}, "ignore_end": True}
    with lanec.Engine(small_lane(kind), speculate="lookup") as engine:
        prompt = SECRET + engine.wait(SECRET, 200, **few).tokens + [1, 2]
        request = engine.wait(prompt, 5, ignore_end=True)
        assert engine.stats()["accepted_tokens"] > 150
    assert (request.cached_tokens, request.tokens) == (288, alone(engine.lane, prompt, 5))
