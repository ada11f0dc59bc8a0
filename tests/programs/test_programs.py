"""What the bundled programs refuse, and the shape of what they compile to."""

import pytest
from goldens import CONTEXT, GOLDENS, QUICK, golden_config, golden_lane

from lanec.base.errors import Error
from lanec.ir.passes.rewrite import under_views
from lanec.ir.pipeline import Job, compile_steps
from lanec.ir.target import find_target
from lanec.lang.lifter import lift
from lanec.lang.sources import bundled_program


def lifted(case, context=CONTEXT, **changes):
    config = golden_config(case) | changes
    return lift(bundled_program(config["model_type"]), config, context)


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("llama", {"rope_scaling": {"type": "su", "factor": 2}}, "no `su` RoPE scaling"),
        ("llama", {"hidden_act": "mish"}, "no activation `mish`"),
        ("qwen3", {"rope_parameters": {"rope_type": "proportional"}}, "no `proportional` RoPE scaling"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "no `chunked_attention` layers"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual chunk attention"),
        ("qwen3_moe", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual chunk attention"),
        ("qwen", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gemma2", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("falcon_grouped", {"parallel_attn": False}, "needs `parallel_attn`"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("mamba2", {"rms_norm": False}, "rms_norm"),
        ("jamba", {"sliding_window": 8}, "sliding_window"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "no `sliding_attention` layers"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("glm4_moe", {"num_experts_per_tok": 4}, "fewer experts than `num_experts_per_tok`"),
        ("glm4_moe_lite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("nemotron_h", {"hybrid_override_pattern": "M?-"}, "no `?` layers"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_linear", {"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5.0}}, "gate_lower_bound"),
        ("kimi_linear", {"num_experts_per_tok": 3}, "`num_experts_per_token` contradicts"),
    ],
)
def test_what_a_program_cannot_do_is_refused_by_name(case, changes, words):
    with pytest.raises(Error) as refusal:
        lifted(case, **changes)
    assert words in refusal.value.diagnostic.message


@pytest.mark.parametrize(
    ("case", "limit", "words"), [("gpt2", 64, "only 64 positions"), ("qwen", 44, "past `seq_length`")]
)
def test_a_model_stops_at_its_last_position(case, limit, words):
    sequence = golden_lane(case, "numpy", context=100).sequence()
    sequence.prefill([0] * limit)
    with pytest.raises(Error, match=words):
        sequence.decode(0)


def test_an_untied_head_is_never_taken_from_the_embedding():
    graph = lifted("llama_untied_biases").graphs["decode"]
    assert graph.tensors["head"].sources == ("lm_head.weight",)
    assert graph.tensors["embed"].sources == ("model.embed_tokens.weight",)


def test_latent_attention_has_one_cache_and_the_yarn_scale():
    yarn = {"type": "yarn", "factor": 40, "mscale": 0.707, "mscale_all_dim": 0.707}
    sizes = {"num_hidden_layers": 1, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    graph = lifted("deepseek_v3", rope_scaling=yarn, **sizes).graphs["decode"]
    (attention,) = (op for op in graph.ops if op.kind == "attention")
    assert attention.attrs["scale"] == pytest.approx(0.11472, abs=5e-6)
    assert [x.shape for x in graph.of_role("state")] == [(CONTEXT, 1, 576)]


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        ("kimi_linear", {"linear_attn_config": {"kda_layers": [1], "num_heads": 32, "head_dim": 128}}),
        ("nemotron_h", {"mamba_num_heads": 128, "mamba_head_dim": 80, "ssm_state_size": 128, "n_groups": 8}),
        ("granitemoehybrid", {"hidden_size": 1536, "mamba_n_heads": 48, "mamba_d_state": 128, "mamba_n_groups": 1}),
    ],
)
def test_a_published_mixers_convolution_and_scan_are_split_into_strips(case, sizes):
    job = Job(find_target("cpu"))
    compile_steps(lifted(case, **sizes).graphs, "f32", job)
    assert sum(note.text.startswith("the scan is split into strips") for note in job.notes) == 2


@pytest.mark.parametrize("case", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in GOLDENS])
def test_the_plan_takes_the_fast_paths(case):
    """Caches are append-only or rings, no matmul lies in a scan, and experts are gathered matmuls."""
    graphs, job = lifted(case).graphs, Job(find_target("cpu"))
    waves = compile_steps(graphs, "f32", job).plan.steps["decode"].waves
    launches = [launch for wave in waves for launch in wave]
    ops = graphs["decode"].ops
    appended = {note.origin.path for note in job.notes if "append-only" in note.text or "a ring:" in note.text}
    readers = [op for op in ops if op.kind == "attention"]  # a layer may read the cache of an earlier one
    assert all({op.origin.path, under_views(op.keys).storage.origin.path} & appended for op in readers)
    assert not [note.text for note in job.notes if note.outcome == "slow"]
    assert not [launch.label for launch in launches if "scan" in launch.label and "matmul" in launch.label]
    routes = any(op.kind == "top_k" and "indexer" not in op.origin.path for op in ops)
    assert routes == any(launch.label.startswith("gathered matmul") for launch in launches)
