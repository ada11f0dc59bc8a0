"""The models with towers lift and plan at the sizes of their released checkpoints, with no slow path."""

import pytest
from goldens import EVERYTHING

from lanec.ir.pipeline import compile_steps
from lanec.lanes.loading import load_model
from lanec.lanes.tasks.images import vision_program
from lanec.lang.sources import bundled_program


def sizes(width, mlp, depth, heads, key_heads=None, head_dim=None, **others):
    given = {"num_key_value_heads": key_heads, "head_dim": head_dim}
    usual = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": depth, "num_attention_heads": heads}
    return usual | {key: value for key, value in given.items() if value} | others


def gemma4(kind, period, text, vision):
    depth = text["num_hidden_layers"]
    kinds = ["sliding_attention" if (i + 1) % period else "full_attention" for i in range(depth)]
    usual = {"vocab_size": 262144, "head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0}
    usual |= {"model_type": f"{kind}_text", "layer_types": kinds, "max_position_embeddings": 131072}
    return {"model_type": kind, "text_config": usual | text, "vision_config": vision}


SMALL = {"hidden_size_per_layer_input": 256, "sliding_window": 512}
LARGE = {"hidden_size_per_layer_input": 0, "sliding_window": 1024, "attention_k_eq_v": True}
LARGE |= {"use_bidirectional_attention": "vision"}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
SMALL_TOWER = sizes(768, 3072, 16, 12, 12, 64, use_clipped_linears=True)
LARGE_TOWER = sizes(1152, 4304, 27, 16, 16, 72, standardize=True)
SIGLIP = sizes(1152, 4304, 27, 16, image_size=896, patch_size=14, vision_use_head=False)
GEMMA3 = {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
PIXTRAL = sizes(1024, 4096, 24, 16, image_size=1540, patch_size=14, hidden_act="silu")
MISTRAL = {"vocab_size": 131072, "rms_norm_eps": 1e-5, "sliding_window": None, "max_position_embeddings": 131072}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384, "rope_theta": 1e6}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
QWEN = {"vocab_size": 151936, "rope_theta": 5000000, "max_position_embeddings": 262144}
QWEN |= {"rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}}
QWEN_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16, "patch_size": 16}
QWEN_TOWER |= {"num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]}
RELEASED = {
    "gemma-3-4b": {
        "model_type": "gemma3",
        "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34} | GEMMA3,
        "vision_config": SIGLIP,
    },
    "gemma-4-E2B": gemma4(
        "gemma4", 5, sizes(1536, 6144, 35, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True) | SMALL, SMALL_TOWER
    ),
    "gemma-4-E4B": gemma4("gemma4", 6, sizes(2560, 10240, 42, 8, 2, num_kv_shared_layers=18) | SMALL, SMALL_TOWER),
    "gemma-4-12B": gemma4(
        "gemma4_unified", 6, sizes(3840, 15360, 48, 16, 8, num_global_key_value_heads=1) | LARGE, {"mm_embed_dim": 3840}
    ),
    "gemma-4-26B-A4B": gemma4(
        "gemma4", 6, sizes(2816, 2112, 30, 16, 8, num_global_key_value_heads=2) | LARGE | EXPERTS, LARGE_TOWER
    ),
    "gemma-4-31B": gemma4(
        "gemma4", 6, sizes(5376, 21504, 60, 32, 16, num_global_key_value_heads=4) | LARGE, LARGE_TOWER
    ),
    "Mistral-Small-3.2": {
        "model_type": "mistral3",
        "text_config": sizes(5120, 32768, 40, 32, 8, 128, model_type="mistral", rope_theta=1e9) | MISTRAL,
        "vision_config": PIXTRAL,
    },
    "Ministral-3-3B": {
        "model_type": "mistral3",
        "text_config": sizes(3072, 9216, 26, 32, 8, 128, model_type="ministral3", rope_parameters=YARN) | MISTRAL,
        "vision_config": PIXTRAL,
    },
    "Qwen3-VL-8B": {
        "model_type": "qwen3_vl",
        "image_token_id": 151655,
        "text_config": sizes(4096, 12288, 36, 32, 8, 128) | QWEN,
        "vision_config": QWEN_TOWER | {"out_hidden_size": 4096},
    },
    "Qwen3-VL-30B-A3B": {
        "model_type": "qwen3_vl_moe",
        "image_token_id": 151655,
        "text_config": sizes(
            2048, 6144, 48, 32, 4, 128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768
        )
        | QWEN,
        "vision_config": QWEN_TOWER | {"out_hidden_size": 2048},
    },
}


def test_gemma_3_has_its_whole_context_though_its_config_names_none():
    assert load_model(weights="random", config=RELEASED["gemma-3-4b"], target="numpy").options.context == 131072


@pytest.mark.skipif(not EVERYTHING, reason="set LANEC_TEST_ALL=1")
@pytest.mark.parametrize("name", RELEASED)
def test_it_plans_with_no_slow_path(name):
    program = vision_program(bundled_program(RELEASED[name]["model_type"]))
    model = load_model(program, weights="random", config=RELEASED[name], target="cpu")
    job = model.job()
    plan = compile_steps(model.graphs, "f16", job).plan
    assert not [note.text for note in job.notes if note.outcome == "slow"]
    assert not any(step.loops for step in plan.steps.values())
