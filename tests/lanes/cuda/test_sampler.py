"""The sampler's kernel alone, against the host's sampler on the same logits."""

import numpy as np
import pytest
from cuda_rig import emulated, run_sanitized

import lanec
from lanec.codegen.abi import SAMPLER_THREADS
from lanec.codegen.cuda import toolchain
from lanec.lanes.backends.cuda.driver import Module, open_device
from lanec.lanes.backends.cuda.memory import StreamMemory
from lanec.lanes.backends.cuda.sampling import DeviceSampler
from lanec.lanes.backends.cuda.streams import Stream
from lanec.lanes.backends.optional import RowSampling
from lanec.lanes.engine import chooser
from lanec.lanes.engine.chooser import Chooser, logprobs_in
from lanec.lanes.text import sampling
from lanec.lanes.text.sampling import Sampler, Sampling

SIZE, DRAWS = 3 * SAMPLER_THREADS + 11, 300


def device_sampler():
    """A function from logits, and what to do with each of some copies of them, to the choices."""
    device = open_device()
    memory = StreamMemory(device, Stream(device))
    kernel = Module(device, toolchain.build('#include "sampling.cuh"', device.arch)).kernel("lc_sample")
    flag = memory.zeros(4, "a test")
    sampler = DeviceSampler(memory, kernel, flag.address)

    def sample(logits, rows):
        span = memory.holding(np.tile(np.float32(logits), len(rows)), "a test")
        addresses = range(span.address, span.address + span.size, 4 * len(logits))
        choices = sampler.upload(list(zip(rows, addresses, strict=True)), len(logits))
        memory.stream.launch(sampler.launch(len(rows) + 1))
        return choices()

    sample.flag = flag  # it must outlive the launches
    return sample


@pytest.fixture
def sample():
    with emulated():
        yield device_sampler()


def rough_logits(size, seed=0):
    """With ties, both zeros and -inf, and with several of the likeliest in one thread's column."""
    random = np.random.default_rng(seed)
    logits = random.normal(0, 2, size).round(1).astype(np.float32)
    logits[random.integers(0, size, size // 8)] = -np.inf
    column = logits[7 % size :: SAMPLER_THREADS][:4]
    column[:] = np.sort(logits)[::-1][[0, 1, 1, 2][: len(column)] if size > 2 else 0]
    return logits


def host_distribution(logits, settings, monkeypatch):
    """The host sampler's, exactly: its draws are made to try each token, and one that it refuses is outside top-p."""

    class Refused(Exception):
        pass

    def tried(index):
        def draw(weights, random):
            if offered:
                raise Refused
            offered.append(weights)
            return index

        offered = []
        monkeypatch.setattr(sampling, "draw", draw)
        try:
            return Sampler(Sampling(**settings)).sample(logits), offered[0]
        except Refused:
            return None, offered[0]

    chances, weights = np.zeros(len(logits)), tried(0)[1]
    for index in np.argsort(-weights):
        if (token := tried(index)[0]) is None:
            break
        chances[token] = weights[index]
    return chances / chances.sum()


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (SIZE, {"temperature": 0.6}),
        (SIZE, {"temperature": 3, "top_k": 9}),
        (SIZE, {"temperature": 50, "top_k": 1500}),
        (SIZE, {"temperature": 1, "top_p": 0.3}),
        (SIZE, {"temperature": 2, "min_p": 0.5}),
        (SIZE, {"temperature": 1.3, "top_k": 30, "top_p": 0.6, "min_p": 0.4}),
        (20, {"temperature": 5, "top_k": 19}),  # more than are finite
    ],
    ids=str,
)
def test_draws_follow_the_hosts_distribution(sample, size, settings, monkeypatch):
    logits = rough_logits(size)
    rows = [RowSampling(**settings, seed=n % 2, position=n // 2) for n in range(DRAWS)]
    counts = np.bincount([x.token for x in sample(logits, rows)], minlength=size)
    expected = host_distribution(logits, settings, monkeypatch)
    assert not counts[expected == 0].any() and counts[expected > 8 / DRAWS].all()
    for order in (np.argsort(-expected), np.arange(size)):  # Kolmogorov-Smirnov, at a level of 0.001
        assert np.abs((counts / DRAWS - expected)[order].cumsum()).max() < 1.95 / np.sqrt(DRAWS)


@pytest.mark.parametrize(
    "settings", [{"temperature": 1e-6}, *({"temperature": 1e6} | x for x in ({"top_p": 1e-300}, {"top_k": 1}))], ids=str
)
def test_extremes_give_the_likeliest_token(sample, settings):
    logits = np.random.default_rng(0).normal(0, 2, SIZE).astype(np.float32)
    logits[:3] = -np.inf, -3e38, 1e-45
    assert {x.token for x in sample(logits, [RowSampling(**settings, seed=n) for n in range(4)])} == {logits.argmax()}


@pytest.mark.parametrize("size", [1, 5, SAMPLER_THREADS, SIZE, 262145])
def test_log_probabilities_and_their_top_entries_are_the_hosts(sample, size):
    logits, tops = rough_logits(size), (0, 1, 5, 40, 1024)
    for logits in (logits, np.zeros(size, np.float32))[: 1 + (size == SIZE)]:  # noqa: B020
        for top, row in zip(tops, sample(logits, [RowSampling(top=top) for top in tops]), strict=True):
            ours, theirs = (logprobs_in(x, row.token, top) for x in (row, logits))
            assert row.token == logits.argmax() and [x for x, _ in ours.top] == [x for x, _ in theirs.top]
            values = [[x.logprob, *(value for _, value in x.top)] for x in (ours, theirs)]
            np.testing.assert_allclose(*values, rtol=0, atol=1e-5)


@pytest.mark.parametrize("logprobs", [None, 2])  # without them, the logits are changed in place
def test_greedy_tokens_under_penalties_are_the_hosts(sample, logprobs, monkeypatch):
    monkeypatch.setattr(chooser, "MOST_RECENT", 9)
    logits = rough_logits(SIZE) - 6  # the likeliest are of both signs
    bias = {int(logits.argmax()): -0.3, 11: 0.1, 12: 9.7, SIZE - 2: 100, 2 * SIZE: 5}
    settings = Sampling(repetition_penalty=1.3, presence_penalty=-0.7, frequency_penalty=0.9, logit_bias=bias)
    prompt = [*np.argsort(-logits)[::3].tolist(), 3 * SIZE]
    ours, theirs = (Chooser(Sampler(settings, prompt), logprobs=logprobs) for _ in range(2))
    ours.sampler.size = theirs.sampler.size = SIZE - 3
    tokens = [theirs.choose([], logits)[0] for _ in range(60)]
    assert 10 < len(set(tokens)) < 50  # some come again
    for at in range(0, len(tokens), 4):  # as the rows of right drafts
        rows = sample(logits, ours.sampling(at, tokens[at : at + 3], None))
        assert [ours.choose([], row)[0] for row in rows] == tokens[at : at + 4]
        assert logprobs is None or [row.logit for row in rows] == logits[tokens[at : at + 4]].tolist()


@pytest.mark.parametrize("temperature", [0, 1e6])
def test_padding_and_masked_ids_are_never_sampled(sample, temperature):
    mask = np.packbits([1, 1, 0, 0, 1, 1], bitorder="little")
    rows = [RowSampling(temperature, seed=n, size=4, mask=mask) for n in range(9)]
    assert {x.token for x in sample([-np.inf, -5, np.nan, 7, 99, np.nan], rows)} == {1}


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 2, "top_p": 0.5}])
@pytest.mark.parametrize(
    "logits",
    [[0, np.inf, np.nan, np.nan], [0, np.inf, np.inf, 1], [-np.inf] * 4, [1, 2, 3, 4, np.nan]],  # the fifth is padding
    ids=str,
)
def test_logits_that_are_not_finite_give_the_hosts_error(sample, logits, options):
    ours, theirs = (Chooser(Sampler(Sampling(**options), size=4), logprobs=2) for _ in range(2))
    with pytest.raises(lanec.Error, match="the model's logit for token") as expected:
        theirs.choose([], np.float32(logits))
    with pytest.raises(lanec.Error) as found:
        ours.choose([], *sample(logits, ours.sampling(0, [], None)))
    assert str(found.value) == str(expected.value)


def test_a_row_depends_on_no_other_and_on_no_order_of_threads():
    logits, rows = rough_logits(SIZE), [RowSampling(2, 50, 0.9, seed=3, position=n, top=7) for n in range(6)]
    with emulated(seed=1):
        together = device_sampler()(logits, rows)
    with emulated(seed=2):
        assert device_sampler()(logits, rows[:1:-1]) == together[:1:-1]
    assert len({x.token for x in together}) > 3


def test_under_the_sanitizers():
    run_sanitized(__file__, "-k", "(top_entries and not 262145) or (penalties and 2) or no_other or masked")
