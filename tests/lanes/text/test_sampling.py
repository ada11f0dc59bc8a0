import numpy as np
import pytest
from small_lanes import small_lane

from lanec.base.errors import Error
from lanec.lanes.text.sampling import Sampler, Sampling, largest

DRAWS = 3000


def reference(logits, sampling, seen):
    """The definition, with a full sort, in float64."""
    scores = logits.astype(np.float64)
    for token in set(seen):
        scores[token] *= 1 / sampling.repetition_penalty if scores[token] > 0 else sampling.repetition_penalty
    order = np.argsort(-scores)[: sampling.top_k or None]
    chances = np.exp((scores[order] - scores.max()) / sampling.temperature)
    chances /= chances.sum()
    chances *= (chances.cumsum() - chances < sampling.top_p) & (chances >= sampling.min_p * chances[0])
    result = np.zeros(len(logits))
    result[order] = chances / chances.sum()
    return result


def random_logits(size):
    return np.random.default_rng(size).normal(0, 2.5, size).astype(np.float32)


@pytest.mark.parametrize("size", [20, 2500])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 0.6},
        {"temperature": 1.5, "top_k": 5},
        {"temperature": 2, "top_k": 1500},
        {"temperature": 1.5, "top_p": 0.7},
        {"temperature": 2, "top_p": 0.1},
        {"temperature": 1, "min_p": 0.1},
        {"temperature": 2, "top_p": 0.6, "min_p": 0.2},
        {"temperature": 1.3, "top_k": 12, "top_p": 0.8, "min_p": 0.02, "repetition_penalty": 1.4},
    ],
    ids=str,
)
def test_draws_follow_the_definition(size, settings):
    logits, sampling = random_logits(size), Sampling(**settings, seed=1)
    seen = [*np.argsort(-logits)[[0, 0, 2, 11]]]
    sampler = Sampler(sampling, seen)
    history = sampler._seen
    counts = np.zeros(size)
    for _ in range(DRAWS):
        sampler._seen = history  # so that every draw has the same distribution
        counts[sampler.sample(logits)] += 1
    expected = reference(logits, sampling, seen)
    assert not counts[expected == 0].any()
    assert counts[expected > 10 / DRAWS].all()
    for order in (np.argsort(-expected), np.arange(size)):  # Kolmogorov-Smirnov, at a level of 0.001
        assert np.abs((counts / DRAWS - expected)[order].cumsum()).max() < 1.95 / np.sqrt(DRAWS)
    assert np.array_equal(logits, random_logits(size))


@pytest.mark.parametrize("count", [2, 40, 1024, 1025])
def test_top_k_is_exact_wherever_the_largest_lie(count):
    for logits in (random_logits(5000), np.arange(5000.0), -np.arange(5000.0).reshape(-1, 5).T.ravel()):
        assert sorted(largest(logits, count)) == sorted(np.argsort(-logits)[:count])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings",
    [{"temperature": t} for t in (0, 1e-300, 1e-8, 1e-5)]
    + [{"temperature": 5, **rest} for rest in ({"top_p": 0}, {"top_p": 1e-8}, {"top_k": 1}, {"min_p": 1})],
    ids=str,
)
def test_extremes_give_the_likeliest_token(settings):
    logits = random_logits(3000)
    logits[:2] = -np.inf, -3e38
    sampler = Sampler(Sampling(**settings, seed=0))
    assert {sampler.sample(logits) for _ in range(50)} == {logits.argmax()}


@pytest.mark.parametrize("temperature", [0, 1e6])
def test_padding_and_masked_ids_are_never_sampled(temperature):
    logits = np.array([-np.inf, 1, -np.inf, 99, np.nan], np.float32)
    sampler = Sampler(Sampling(temperature=temperature, repetition_penalty=1.1, seed=0), prompt=[4], size=3)
    assert {sampler.sample(logits) for _ in range(50)} == {1}


def test_the_penalty_covers_the_prompt_and_the_output_once_each():
    sampler = Sampler(Sampling(repetition_penalty=2), prompt=[0, 0])
    assert [sampler.sample(np.array([4, 3, 2.5, 1.9], np.float32)) for _ in range(4)] == [1, 2, 0, 0]
    assert sampler.sample(np.array([-1, -9, -9, -1.5], np.float32)) == 3


def test_a_seed_repeats():
    def tokens(seed):
        sampler = Sampler(Sampling(temperature=2, top_p=0.9, seed=seed))
        return [sampler.sample(random_logits(2000)) for _ in range(20)]

    assert tokens(1) == tokens(1) != tokens(2)
    assert tokens(None) != tokens(None)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[9, np.nan, 1], [0, np.inf], [-np.inf, -np.inf]])
def test_logits_that_are_not_finite(temperature, logits):
    with pytest.raises(Error, match="logit for token"):
        Sampler(Sampling(temperature=temperature)).sample(np.array(logits, np.float32))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-1, float("nan"), float("inf"), "1", None]),
        ("top_k", [-1, 1.5, True]),
        ("top_p", [-0.1, 1.1]),
        ("min_p", [2]),
        ("repetition_penalty", [0, -1]),
        ("seed", [-1, 0.5]),
    ],
)
def test_bad_settings_are_named(name, values):
    for value in values:
        with pytest.raises(Error, match=f"`{name}`"):
            Sampling(**{name: value})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1, 0]),
        ({"logit_bias": {0: -100, 2: 2.5}, "presence_penalty": 2}, [2, 1, 2, 2, 2, 2]),
    ],
)
def test_shifts_count_the_output_and_not_the_prompt(settings, expected):
    sampler, logits = Sampler(Sampling(**settings), prompt=[0, 0]), np.array([3, 2, 0], np.float32)
    assert [sampler.sample(logits) for _ in expected] == expected
    assert logits.tolist() == [3, 2, 0]


@pytest.mark.parametrize("size", [1, 67, 1025, 49152, 262400])
def test_the_cpus_kernel_draws_the_same_tokens_from_a_seed(size):
    """It rounds otherwise, so a draw at a boundary, or among near ties, could differ. None of these does."""
    filters = [{}, {"top_p": 0.95}, {"top_p": 0.3}, {"top_k": 40, "top_p": 0.9}, {"top_k": 2000}, {"top_k": 2**70}]
    filters += [{"min_p": 0.05, "top_p": 0.8}, {"top_p": 1e-300}, {"min_p": 1}, {"repetition_penalty": 1.5, "top_k": 3}]
    peaked = random_logits(size)
    masked = np.where(np.arange(size) % 300, -np.inf, peaked).astype(np.float32)
    for logits in (peaked, peaked / 3, peaked.round(), masked, np.sort(peaked)[::-1]):
        for seed, settings in enumerate(filters):
            sampling = Sampling(temperature=0.8, seed=seed, **settings)
            ours, numpys = Sampler(sampling, drawer=small_lane("attention").backend.drawer), Sampler(sampling)
            ours._choose, draws = None, range(40 if size < 2000 else 3)
            assert [ours.sample(logits) for _ in draws] == [numpys.sample(logits) for _ in draws], settings


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_the_cpus_kernel_refuses_logits_that_are_not_finite(bad):
    logits = np.full(700, -np.inf if bad < 0 else 0, np.float32)
    logits[0 if bad < 0 else 613] = bad
    with pytest.raises(Error, match=f"is {bad}"):
        Sampler(Sampling(temperature=1), drawer=small_lane("attention").backend.drawer).sample(logits)
