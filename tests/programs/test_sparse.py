"""The models with sparse attention: their goldens exercise it, and they plan well at their released sizes."""

import numpy as np
import pytest
from goldens import expected, golden_config, golden_lane

from lanec.base.errors import Error
from lanec.ir.pipeline import Job, compile_steps
from lanec.ir.target import find_target
from lanec.lang.lifter import lift
from lanec.lang.sources import bundled_program

# The sizes of DeepSeek-V3.2, DeepSeek-V4-Flash and Qwen3.8-Flash-Next, where they are not the programs' defaults.
DEEPSEEK = {"vocab_size": 129280, "n_routed_experts": 256, "moe_intermediate_size": 2048, "num_hidden_layers": 4}
RELEASED = {
    "deepseek_v32": DEEPSEEK
    | {"hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128, "max_position_embeddings": 163840},
    "deepseek_v4": DEEPSEEK
    | {"hidden_size": 4096, "num_attention_heads": 64, "compress_ratios": [0, 0, 4, 128]}
    | {"max_position_embeddings": 1048576},
    "qwen4_exp_text": {"vocab_size": 248320, "hidden_size": 2560, "num_hidden_layers": 4, "eos_token_id": 248044}
    | {"num_attention_heads": 24, "num_key_value_heads": 2, "partial_rotary_factor": 0.25, "indexer_head_dim": 128}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "ple_layer_ids": [2], "num_experts": 512}
    | {"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640, "max_position_embeddings": 262144},
}


def released(kind):
    config = RELEASED[kind] | {"model_type": kind}
    return lift(bundled_program(kind), config, config["max_position_embeddings"]).graphs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "key", "first"),  # the first position at which the golden's limit drops a key
    [
        ("deepseek_v32", "index_topk", 5),
        ("deepseek_v4", "index_topk", 11),
        ("deepseek_v4", "sliding_window", 5),
        ("qwen4_exp", "text_config.indexer_budget", 11),
    ],
)
def test_a_golden_drops_keys(case, key, first):
    tokens, logits = expected(case)
    dense = golden_lane(case, "numpy", config={key: 48}).sequence().prefill(tokens[:16], all_logits=True)
    np.testing.assert_allclose(dense[:first], logits[:first], rtol=0, atol=1e-4)
    assert np.abs(dense[first] - logits[first]).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("case", ["deepseek_v32", "deepseek_v4", "qwen4_exp"])
def test_a_rollback_into_a_block_forgets_what_followed(case):
    tokens, logits = expected(case)
    sequence = golden_lane(case, "cpu", context=256).sequence()  # long enough for the indexer's reads to be bounded
    sequence.prefill([*tokens[:14], *tokens[:9]])
    sequence.rollback(14)
    np.testing.assert_allclose(sequence.prefill(tokens[14:], all_logits=True), logits[14:], rtol=0, atol=1e-4)


def test_the_table_of_ngrams_has_its_released_size():
    table = released("qwen4_exp_text")["decode"].tensors["model.layers.1.ple.ple_embedding.table"]
    assert table.shape == (128 * 2_500_012, 160)


@pytest.mark.slow
@pytest.mark.parametrize("kind", RELEASED)
def test_a_released_size_takes_no_slow_path(kind):
    job = Job(find_target("cpu"))
    compile_steps(released(kind), "f16", job)
    assert not [note.text for note in job.notes if note.outcome == "slow"]


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("deepseek_v4", {"compress_ratios": [0, 8]}, "`compress_ratios` can hold 0, 4 and 128"),
        ("deepseek_v4", {"scoring_func": "relu"}, "no `scoring_func` `relu`"),
        ("qwen4_text", {"indexer_budget": 7}, "multiple of `indexer_compress_ratio`"),
        ("qwen4_text", {"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ("qwen4_text", {"output_gate_type": "tanh"}, "no `output_gate_type` `tanh`"),
    ],
)
def test_what_they_cannot_do_is_refused_by_name(case, changes, words):
    config = golden_config(case) | changes
    with pytest.raises(Error, match=words):
        lift(bundled_program(config["model_type"]), config, 16)
