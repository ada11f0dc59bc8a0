"""Tiny lanes for each kind of state, shared among tests, and ways to drive an engine."""

import time
from functools import cache

import numpy as np
from goldens import golden_lane

import lanec

KINDS = {"attention": "llama", "recurrent": "mamba", "hybrid": "jamba", "windowed": "mistral_window"}
CONTEXT, CHUNK, VOCAB = 640, 40, 67

# Its logits are the last token's successor, and 7 fails a check. It has paged and recurrent state, and other steps.
COUNTER = """
tensor seen[context]
tensor total[] = 100
tensor shift[] : i32

step encode(by) {
  shift := by
}

step tick(by) {
  total := total + by
}

step decode(token, pos) {
  assert token != 7, "seven is unlucky"
  seen[pos] := token + 1
  total := total * 0.5 + token
  return f32(arange(16) == (token + 1 + shift) % 16) + (total + sum(seen)) * 0.001
}
"""


@cache
def small_lane(kind, target="cpu", **options):
    return golden_lane(KINDS.get(kind, kind), target, **{"context": CONTEXT, "chunk": CHUNK, "threads": 1} | options)


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB, count).tolist()


def state_of(sequence):
    return {name: values.tobytes() for name, values in sequence.state.items()}


def settles(condition):
    """A thread that has been joined may stay in /proc for a moment."""
    return any(condition() or time.sleep(0.01) for _ in range(200))


def drain(engine):
    updates = []
    while engine.busy:
        updates += engine.step()
    return updates


def alone(lane, prompt, max_tokens, **sampling):
    """What a plain generation gives, without the engine or drafts."""
    generation = lane.generate(prompt, max_tokens, ignore_end=True, **{"speculate": None} | sampling)
    list(generation)
    return generation.tokens


def run_all(lane, jobs, **options):
    """Each job is a prompt, a length and sampling options. Gives the requests and the stats, and checks for leaks."""
    before = lane.backend.usage()
    with lanec.Engine(lane, **options) as engine:
        requests = [engine.submit(prompt, count, ignore_end=True, **rest) for prompt, count, rest in jobs]
        drain(engine)
        stats = engine.stats()
    assert lane.backend.usage() == before
    return requests, stats
