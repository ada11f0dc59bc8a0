"""A program's `draft` step: when it is compiled, what it may cost, and that nothing else can tell that it is there."""

import json
import sys
import warnings
from pathlib import Path

import encoder_goldens
import numpy as np
import pytest
from drafts import DRAFTS, check_drafts, draft_arguments, quiet_lane
from goldens import EVERYTHING, FOLDER, expected, golden_config, golden_lane
from safetensors.numpy import load_file, save_file
from small_lanes import state_of, tokens

import lanec
from lanec.cli import main
from lanec.codegen.abi import LOGITS_ROWS
from lanec.ir.pipeline import compile_steps
from lanec.lanes.backends.base import Segment
from lanec.lanes.engine.prompts import Start, prepare_prompt
from lanec.lanes.loading import load_model
from lanec.weights.checkpoint import read_config

ROOT = Path(__file__).parents[2]

# It counts up. Its draft counts on from the kept row, and has a cache whose keys are far past the range of f16.
COUNTING = """
tensor kept[context, 1024]
tensor keys[context, 1, 32]

step decode(token, pos) {
  kept[pos] := token + 1
  keys[pos] := 1e6 * token
  return f32(arange(64) == (token + 1) % 64)
}

step draft(token, pos, ahead) {
  next = kept[maximum(pos - 1, 0)] + 1
  kept[pos] := next
  return i32(max(next + 0 * sum(attention(ones([1, 32]), keys, keys, pos)))) % 64
}
"""


@pytest.fixture(scope="module")
def counting():
    return quiet_lane(COUNTING, weights={}, cache="f16", context=1024, threads=1)


def test_drafting_leaves_no_trace(counting):
    sequence = counting.sequence()
    sequence.prefill([5, 6, 7])
    before = state_of(sequence), counting.usage(), sequence.size
    assert sequence.draft(8, 40) == list(range(9, 49))
    assert (state_of(sequence), counting.usage(), sequence.size) == before and sequence.tokens == [5, 6, 7]
    assert sequence.state["keys"].max() == 65504  # a main cache would have failed the call


def test_generating_uses_the_draft_unasked(counting):
    generation = counting.generate([1], 60)
    list(generation)
    assert generation.tokens == list(range(2, 62)) and generation._loop.counts["passes"] < 20


def test_a_draft_ends_with_the_context(counting):
    sequence = counting.sequence()
    sequence.prefill([1] * 1022)
    assert sequence.draft(2, 5) == [3, 4]
    sequence.prefill([1, 1])
    assert sequence.draft(2, 5) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes parts of pages back")
def test_old_hidden_states_are_freed_and_rollback_stays_cheap(counting):
    with counting.sequence() as sequence:
        before = counting.usage().bytes
        sequence.prefill([3] * 640, all_logits=True)
        fork = sequence.fork()
        sequence.decode(4)
        fork.decode(4)
        freed = 22 * counting.backend.plan.state.page_bytes - (counting.usage().bytes - before)
        assert freed == 19 * 32 * 1024 * 4
        assert sequence.cheap_rollback(100) == 100 and counting.truncates and not counting.needs_snapshots
        sequence.rollback(100)
        assert sequence.draft(4, 1) == [1]  # from a row of zeros
        sequence.decode(4)
        assert sequence.draft(5, 2) == [6, 7]


def test_bad_uses_are_refused(counting):
    with pytest.raises(lanec.Error, match=r"use `sequence.draft"):
        counting.sequence().call("draft", 1, 5000, 0)
    with pytest.raises(lanec.Error, match=r"use `sequence.draft"):
        counting.call("draft", [(1, 5000, 0)])
    with pytest.raises(lanec.Error, match="must return one token's id"):
        lanec.lift("step draft(token, pos, ahead) {\n return ones([4]) }")
    with pytest.raises(lanec.Error, match="has no step `draft"):
        golden_lane("llama", "numpy").sequence().draft(1, 1)
    with pytest.raises(lanec.Error, match="has no step `draft"):
        golden_lane("llama", "numpy", draft=True)
    with pytest.raises(lanec.Error, match="has no step `draft"):
        golden_lane("llama", "numpy").generate([1], speculate="draft")
    with pytest.raises(lanec.Error, match="its assistant's checkpoint"):
        golden_lane("gemma4", "numpy", draft=FOLDER / "llama")
    with pytest.raises(lanec.Error, match=r"no tensor `model.layers.2.enorm.weight`"):
        golden_lane("glm4_moe", "numpy", draft=True)


def test_a_step_that_only_has_the_name_is_an_ordinary_one():
    lane = quiet_lane("step draft(a, b, c) {\n return a + b * c }", weights={}, target="numpy")
    assert lane.sequence().call("draft", 1, 200, 3) == 601


def test_medusa_heads_of_ones_own(tmp_path):
    config, random, (ids, _) = golden_config("llama"), np.random.default_rng(0), expected("llama")
    width = config["hidden_size"]
    shapes = {"0.linear.weight": (width, width), "0.linear.bias": (width,), "1.weight": (config["vocab_size"], width)}
    own = {f"{k}.{name}": random.normal(size=shape).astype("f") for k in range(3) for name, shape in shapes.items()}
    save_file(own, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"medusa_num_heads": 3}')
    example = ROOT / "examples" / "medusa.step"
    assert example.read_text() in (ROOT / "docs" / "drafts.md").read_text()
    sequence = golden_lane("llama", "numpy", program=example, draft=tmp_path).sequence()
    sequence.prefill(ids := ids[:6])
    h = sequence.state["hidden"][len(ids) - 1]
    mixed = [own[f"{k}.0.linear.weight"] @ h + own[f"{k}.0.linear.bias"] for k in range(3)]
    assert sequence.draft(1, 3) == [
        (own[f"{k}.1.weight"] @ (h + x / (1 + np.exp(-x)))).argmax() for k, x in enumerate(mixed)
    ]


def steps_of(**arguments):
    return list(load_model(**{"target": "cpu", "context": 48} | arguments).graphs)


def test_a_draft_is_compiled_unasked_only_where_it_is_whole_and_of_use(tmp_path):
    whole = draft_arguments("qwen3_5", tmp_path)
    assert sorted(steps_of(**whole)) == ["decode", "draft"]
    for options in (
        {"draft": False},
        {"target": "numpy"},
        {"capture": "*.return"},
        {"program": 'use "qwen3_5.step"\n'},
    ):
        assert steps_of(**whole | options) == ["decode"]
    partial = draft_arguments("qwen3_next", tmp_path, lambda own: {x: own[x] for x in own if "q_proj" not in x})
    model = load_model(target="cpu", **partial)
    assert "draft is not used: there is no tensor `mtp.layers.0.self_attn.q_proj" in model.notices(model.job())[0]
    assert list(model.graphs) == ["decode"]
    model = load_model(target="cpu", weights=FOLDER / "glm4_moe", config={"num_nextn_predict_layers": 1})
    assert list(model.graphs) == ["decode"] and not model.notices(model.job())


def test_the_flag(capsys):
    assert main(["check", "--weights", str(FOLDER / "gemma4"), "--draft", str(DRAFTS / "gemma4"), "--json"]) == 0
    assert "draft" in json.dumps(json.loads(capsys.readouterr().out)["steps"])


@pytest.mark.parametrize("case", ["deepseek_v32", "gemma4"])
def test_decoding_computes_only_what_a_draft_reads(case, tmp_path):
    """Only the draft's projection and its keys are new. Gemma's layers without a cache still skip a prompt's rows."""

    def matmuls(**arguments):
        model = load_model(target="cpu", context=48, **arguments)
        compiled = compile_steps(model.graphs, "f16", model.job())
        launches = [launch for wave in compiled.plan.steps["decode"].waves for launch in wave]
        names = {compiled.matrices[n].tensor.name: x.domain for x in launches for n, *_ in x.matrices}
        return names, compiled.plan.state.slabs

    (ours, slabs), (plain, plain_slabs) = matmuls(**draft_arguments(case, tmp_path)), matmuls(weights=FOLDER / case)
    assert all(slabs[name].window == slab.window for name, slab in plain_slabs.items())
    if case == "gemma4":
        assert ours == plain and LOGITS_ROWS in ours.values()
    else:
        new = {name.split(".")[-2] for name in ours if "layers.2." in name}
        assert new == {"eh_proj", "kv_a_proj_with_mqa", "wk"}


@pytest.mark.parametrize("case", ["glm4_moe", "gemma4"])
def test_saved_sequences_open_with_a_draft_or_without(case, tmp_path):
    arguments = {"draft": True, "target": "numpy", "lora_rank": 2} | draft_arguments(case, tmp_path)
    with warnings.catch_warnings(action="ignore", category=lanec.Notice):  # of the weights that it leaves unread
        plain = lanec.compile(**arguments | {"draft": False}, cache="f32", context=48)
    lanes, ids = [quiet_lane(**arguments), plain], tokens(4)
    assert lanes[0].signature("load_lora").params == plain.signature("load_lora").params
    for saver in lanes:
        sequence = saver.sequence()
        sequence.prefill(ids)
        sequence.save(tmp_path / "saved")
        if saver is not plain:
            assert state_of(saver.restore(tmp_path / "saved")) == state_of(sequence)
        logits = sequence.decode(3)
        for lane in lanes:
            np.testing.assert_array_equal(lane.restore(tmp_path / "saved").decode(3), logits)


def test_a_sequence_opens_that_was_saved_when_these_weights_were_ignored():
    lane = quiet_lane(weights=DRAFTS / "qwen3_5.gguf", draft=True, target="numpy")
    sequence, (ids, logits) = (
        lane.restore(Path(__file__).with_name("saved") / "version-1-mtp.safetensors"),
        expected("qwen3_5"),
    )
    assert len(sequence.draft(ids[30], 2)) == 2
    np.testing.assert_allclose(sequence.decode(ids[30]), logits[30], atol=1e-4)


def test_a_narrow_draft_does_not_narrow_the_cache():
    wide = {name: x.astype("f") for name, x in load_file(FOLDER / "gemma4" / "model.safetensors").items()}
    assert load_model(weights=wide, config=golden_config("gemma4"), draft=DRAFTS / "gemma4").cache_format == "f32"


def test_after_an_image_a_draft_has_the_positions_of_decoding():
    """So the keys that it writes for a token are those that `decode` writes."""
    case, keys = "qwen3_5_vision", "mtp.layers.0.self_attn.keys"
    prompt, config = encoder_goldens.expected(case)["prompt"], read_config(encoder_goldens.FOLDER / case)
    lane = quiet_lane(case, weights="random", config=config, draft=True, target="numpy", context=96)
    prepared = prepare_prompt(lane, prompt, False, encoder_goldens.pictures(), begun=False)
    sequence = Start(calls=prepared.calls).sequence(lane)
    sequence.prefill(prompt)
    state, pos = sequence._timeline.present().fork(), sequence.pos
    lane.backend.run("draft", [Segment(state, tuple(map(np.int32, (3, pos, 0))), pos)])
    sequence.decode(3)
    assert sequence.state["lag"] > 0
    np.testing.assert_allclose(state.read(keys)[pos], sequence.state[keys][pos], atol=1e-5)


@pytest.mark.skipif(not EVERYTHING, reason="set LANEC_TEST_ALL=1")
@pytest.mark.parametrize("case", ["glm4_moe", "gemma4"])
def test_on_cuda(case, tmp_path):
    from cuda_rig import emulated

    with emulated():
        options = {"draft": True, "target": "cuda", "precision": "full"}
        check_drafts(quiet_lane(**options | draft_arguments(case, tmp_path)), case)
