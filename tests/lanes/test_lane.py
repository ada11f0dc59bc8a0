"""The public API, as `docs/api.md` gives it."""

import ml_dtypes  # noqa: F401 (safetensors reads bf16 through it)
import numpy as np
import pytest
from compiling import compile_text
from goldens import CONTEXT, FOLDER, expected, golden_config, golden_lane
from safetensors.numpy import load_file

import lanec

TOKENS, LOGITS = expected("llama")
STEPS = """
tensor total[2]
tensor table[4] = arange(4) * 10
step add(xs[T, 2]: f32, index) {
  total := total + sum(xs, axis = 0)
  return xs * 2, table[index]
}
step reset() { total := 0 }
"""


@pytest.fixture(scope="module", params=["cpu", "numpy"])
def lane(request):
    return golden_lane("llama", request.param)


def test_prefill_decode_and_state(lane):
    sequence = lane.sequence()
    logits = sequence.prefill(TOKENS[:4].tolist())
    assert (logits.dtype, logits.shape, sequence.pos) == (np.float32, LOGITS[0].shape, 4)
    kept, keys = logits.copy(), sequence.state["model.layers.0.self_attn.keys"]
    np.testing.assert_allclose(sequence.decode(int(TOKENS[4])), LOGITS[4], atol=1e-4)
    np.testing.assert_array_equal(logits, kept)  # results and state are the caller's own
    assert len(keys) == CONTEXT and keys[3].any() and not keys[4:].any()
    assert set(sequence.state) == {x.name for x in lane.graphs["decode"].of_role("state")}


def test_a_batch_has_each_sequences_own_bits(lane):
    sequences, lengths = [lane.sequence() for _ in range(3)], [1, 33, 7]
    for sequence, length in zip(sequences, lengths, strict=True):
        sequence.prefill(TOKENS[:length])
    alone = [sequence.fork().decode(TOKENS[n]) for sequence, n in zip(sequences, lengths, strict=True)]
    np.testing.assert_array_equal(lane.decode(sequences, TOKENS[lengths]), alone)
    assert [sequence.pos for sequence in sequences] == [2, 34, 8]


def test_generating_needs_no_tokenizer_for_ids(lane):
    generation = lane.generate(TOKENS[:6], 5, temperature=0, ignore_end=True)
    list(generation)
    sequence = lane.sequence()
    logits = sequence.prefill([*TOKENS[:6], *generation.tokens[:-1]], all_logits=True)
    assert generation.tokens == logits[5:].argmax(1).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.prefill([]), "at least one id"),
        (lambda s: s.prefill("text"), "whole numbers"),
        (lambda s: s.prefill([1, 10**6]), "index 1000000 is outside"),
        (lambda s: s.decode(-1), "index -1 is outside"),
        (lambda s: s.decode([1, 2]), "takes one token"),
        (lambda s: s.prefill([1] * CONTEXT), f"context of {CONTEXT}: they need {CONTEXT + 3}"),
        (lambda s: s.call("decod", 1, 3), "did you mean `decode`"),
        (lambda s: s.rollback(4), "`pos` cannot be 4"),
        (lambda s: s.state["keys"], "keys"),
        (lambda s: s.lane.decode([s, s], [1, 2]), "twice|once"),
        (lambda s: s.lane.decode([s], [1, 2]), "token"),
        (lambda s: s.lane.generate("text"), "tokenizer"),
        (lambda s: s.lane.generate([1], temprature=1), "did you mean `temperature`"),
    ],
)
def test_a_refused_call_leaves_the_sequence_as_it_was(lane, call, message):
    sequence = lane.sequence()
    sequence.prefill(TOKENS[:3])
    with pytest.raises(lanec.Error, match=message):
        call(sequence)
    assert sequence.pos == 3
    np.testing.assert_allclose(sequence.decode(TOKENS[3]), LOGITS[3], atol=1e-4)


@pytest.mark.parametrize("target", ["cpu", "numpy"])
def test_any_step_is_called_by_name(target, tmp_path):
    sequence = compile_text(tmp_path, STEPS, {}, target=target).sequence()
    doubled, picked = sequence.call("add", [[1, 2], [3, 4]], 3)
    assert (doubled.tolist(), picked) == ([[2, 4], [6, 8]], 30)
    with pytest.raises(lanec.Error, match=r"index 4 is outside `table`(.|\n)*\.step:6:"):
        sequence.call("add", [[1, 1]], 4)
    with pytest.raises(lanec.Error, match=r"must have the shape \[T, 2\]"):
        sequence.call("add", [1, 1], 0)
    assert sequence.state["total"].tolist() == [4, 6]
    assert sequence.call("reset") is None
    assert sequence.state["total"].tolist() == [0, 0]
    sequence.close()
    with pytest.raises(lanec.Error, match="closed"):
        sequence.call("reset")


def test_an_authored_prefill_runs_on_arrays_and_a_config():
    arrays = load_file(FOLDER / "llama" / "model.safetensors")
    lane = lanec.compile("prefill.step", weights=arrays, config=golden_config("llama"), cache="f32", chunk=7)
    assert set(lane.steps) == {"decode", "prefill"}
    np.testing.assert_allclose(lane.sequence().prefill(TOKENS), LOGITS[-1], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cpuu"}, "did you mean `cpu`"),
        ({"threads": 0}, "`threads` cannot be 0"),
        ({"chunk": 1.5}, "`chunk` cannot be 1.5"),
        ({"context": 2**40}, "`context` cannot be"),
        ({"quant": "q4"}, "choose from"),
        ({"cache": "bf16"}, "choose from f32, f16, q8_0"),
        ({"config": "config.json"}, "give a mapping"),
        ({"without": "fusion"}, "`without` cannot be"),
        ({"target": "cpu", "device_results": True}, "no streams or device arrays"),
        ({"program": "lama.step"}, "llama.step"),
        ({"config": {"model_type": "unheard_of"}}, "unheard_of"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(lanec.Error, match=message):
        lanec.compile(**{"weights": FOLDER / "llama", **options})


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 3.0}, {"beams": 2}])
@pytest.mark.parametrize("count", [0, 1, 5])
def test_a_continued_sequence_holds_every_token(count, options):
    lane, first, second = golden_lane("llama", "cpu"), [3, 1, 4], [1, 5]

    def made(prompt, count, **more):
        generation = lane.generate(prompt, count, ignore_end=True, **options, **more)
        list(generation)
        return generation.tokens

    sequence = lane.sequence()
    answer = made(first, count, sequence=sequence)
    assert sequence.tokens == first + answer
    assert made(second, 6, sequence=sequence) == made(first + answer + second, 6)
