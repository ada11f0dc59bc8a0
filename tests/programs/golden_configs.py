"""The config of each golden that make_goldens.py writes."""

COMMON = {"vocab_size": 67, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = COMMON | {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 0.01,
    "tie_word_embeddings": True,
}
# One layer of wide heads, with a base low enough that each frequency turns within the 40 tokens.
ROPE = LLAMA | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_theta": 100.0}
TRAINED = {"original_max_position_embeddings": 32}
GPT2 = COMMON | {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
MAMBA = COMMON | {
    "model_type": "mamba",
    "hidden_size": 32,
    "expand": 2,
    "state_size": 8,
    "conv_kernel": 4,
    "time_step_rank": 3,
    "num_hidden_layers": 2,
    "layer_norm_epsilon": 0.01,
}
UNTIED = LLAMA | {"tie_word_embeddings": False, "pad_token_id": None, "hidden_act": "silu", "rope_theta": 100.0}
YARN = {"rope_scaling": TRAINED | {"rope_type": "yarn", "factor": 2.0}}
WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
MAMBA2 = MAMBA | {"model_type": "mamba2", "num_heads": 8, "head_dim": 8, "n_groups": 2, "chunk_size": 16}
HYBRID = UNTIED | {"mamba_d_state": 8, "mamba_d_conv": 4, "mamba_expand": 2}
JAMBA = HYBRID | {
    "model_type": "jamba",
    "num_hidden_layers": 3,
    "intermediate_size": 24,
    "mamba_dt_rank": 3,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "expert_layer_period": 2,
    "expert_layer_offset": 0,
}
BAMBA = HYBRID | {"model_type": "bamba", "attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_n_groups": 2}
LFM2 = {key: value for key, value in UNTIED.items() if key not in ("rms_norm_eps", "hidden_act")} | {
    "model_type": "lfm2",
    "norm_eps": 0.01,
    "conv_L_cache": 3,
    "block_multiple_of": 16,
    "block_ffn_dim_multiplier": 1.25,
    "tie_word_embeddings": True,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 24}
DELTA = UNTIED | {
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
VISION = {"depth": 0, "hidden_size": 4, "num_heads": 1, "out_hidden_size": 32, "patch_size": 1}
PHI3 = UNTIED | {"model_type": "phi3", "partial_rotary_factor": 0.75}
FACTORS = {"short_factor": [1.0, 1.25, 1.5], "long_factor": [1.5, 3.0, 5.0]}
FALCON = COMMON | {
    "model_type": "falcon",
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "layer_norm_epsilon": 0.01,
}
GEMMA = LLAMA | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 7}
GEMMA2 = GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}
GEMMA3 = GEMMA | {"model_type": "gemma3_text", "num_attention_heads": 2, "num_key_value_heads": 1}
DEEPSEEK = UNTIED | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 8,
    "routed_scaling_factor": 1.5,
    "norm_topk_prob": True,
}
MULTIPLIERS = {
    "attention_multiplier": 0.25,
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.25,
}
GRANITE4 = (
    HYBRID
    | MULTIPLIERS
    | {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "mamba_n_heads": 8,
        "mamba_d_head": 8,
        "mamba_n_groups": 2,
        "intermediate_size": 8,
        "shared_intermediate_size": 24,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
    }
)
SMOLLM3 = UNTIED | {"model_type": "smollm3", "intermediate_size": 16, "tie_word_embeddings": True}
BIASED = {"n_routed_experts": 6, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 8} | {
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
    "norm_topk_prob": True,
}
LFM2_MOE = (
    {key: value for key, value in LFM2.items() if not key.startswith("block_")}
    | EXPERTS
    | {"model_type": "lfm2_moe", "layer_types": ["conv", "full_attention"], "num_dense_layers": 1}
)
NEMOTRON = COMMON | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*-",
    "num_hidden_layers": 3,
    "hidden_size": 24,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 64,
    "layer_norm_epsilon": 0.01,
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "ssm_state_size": 8,
    "n_groups": 2,
    "conv_kernel": 4,
}
NEMOTRON_MOE = NEMOTRON | BIASED | {"hybrid_override_pattern": "ME*", "moe_shared_expert_intermediate_size": 16}
KIMI = {key: value for key, value in UNTIED.items() if key != "max_position_embeddings"} | {
    "model_type": "kimi_linear",
    "model_max_length": 64,
    "intermediate_size": 24,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "num_experts": 6,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
    "moe_intermediate_size": 8,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 1.5,
}
KDA = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 4, "head_dim": 8, "short_conv_kernel_size": 4}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = COMMON | {
    "model_type": "gemma4_text",
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "max_position_embeddings": 64,
    "rms_norm_eps": 0.01,
    "sliding_window": 7,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 300.0},
        SLIDING: {"rope_type": "default", "rope_theta": 30.0},
    },
}
GEMMA4_SMALL = GEMMA4 | {  # as E2B and E4B are
    **{"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL], "num_kv_shared_layers": 2},
    **{"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 67, "use_double_wide_mlp": True},
    **{"num_key_value_heads": 1, "intermediate_size": 8},
}
GEMMA4_LARGE = GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
GEMMA4_EXPERTS = GEMMA4_LARGE | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 8,
}
UNIFIED = GEMMA4_LARGE | {"model_type": "gemma4_unified_text", "moe_intermediate_size": None}
MINISTRAL3 = UNTIED | {"model_type": "ministral3", "head_dim": 12}
MINISTRAL3["rope_parameters"] = {
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 4,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
    "rope_theta": MINISTRAL3.pop("rope_theta"),
}
QWEN3_VL = {key: value for key, value in UNTIED.items() if key != "tie_word_embeddings"} | {"head_dim": 12}
QWEN3_VL["rope_scaling"] = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [3, 2, 1]}
NO_TOWER = {"num_hidden_layers": 0, "hidden_size": 4, "num_attention_heads": 1, "patch_size": 1, "image_size": 16}


def wrapped(model_type, text, vision=None, **others):
    """A language model beside a tower, whose weights are not saved."""
    return {"model_type": model_type, "text_config": text, "vision_config": vision} | others


# Indexers have many heads, so that no two keys tie at a score of 0. llama.cpp needs heads of at least 64.
INDEXER = {"index_n_heads": 10, "index_head_dim": 64, "index_topk": 5}
DEEPSEEK_V4 = {key: value for key, value in UNTIED.items() if key != "intermediate_size"} | {
    "model_type": "deepseek_v4",
    "num_key_value_heads": 1,
    "head_dim": 16,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 6,
    "o_groups": 2,
    "o_lora_rank": 6,
    "sliding_window": 5,
    "compress_rope_theta": 300.0,
    "n_routed_experts": 3,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.25,
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 1.5,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 0.001,
}
QWEN4 = DELTA | {
    "linear_key_head_dim": 8,
    "hc_count": 3,
    "hc_lowrank": 6,
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
# With an end of text among the sweep's tokens, and a table that is cut into shards of two sizes.
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 20, "split_ngram_parts": 3}
QWEN4_MOE = QWEN4 | SHARED | NGRAMS | {"eos_token_id": 11, "make_ngram_vocab_size_divisible_by": 8, "num_experts": 3}
AS_RELEASED = {"output_gate_type": "sigmoid", "hc_count": 4, "indexer_compress_ratio": 4, "indexer_budget": 8}


def with_vision(model_type, text):
    """The nested config of the published checkpoints. The tower's weights are not saved."""
    text = text | {"model_type": f"{model_type}_text", "rope_parameters": MROPE}
    return {"model_type": model_type, "text_config": text, "vision_config": VISION}


# Each config is saved as it stands here, so that old and new spellings of a key are both read.
CASES = {
    "llama": LLAMA,
    "llama_untied_biases": LLAMA
    | {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "head_dim": 12, "hidden_act": "gelu"},
    "llama_head_only": ROPE,
    "llama_linear": ROPE | {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama_llama3": ROPE
    | {"rope_scaling": TRAINED | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}},
    "llama_yarn": ROPE | {"rope_parameters": TRAINED | {"rope_type": "yarn", "factor": 2.0, "rope_theta": 50.0}},
    "llama_yarn_mscale": ROPE
    | {
        "rope_scaling": TRAINED
        | {"type": "yarn", "factor": 2.0, "mscale": 2.0, "mscale_all_dim": 0.7, "beta_fast": 2, "truncate": False}
    },
    "llama_dynamic": ROPE | {"max_position_embeddings": 16, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    "gpt2": GPT2 | {"layer_norm_epsilon": 0.01},
    "gpt2_options": GPT2
    | {"n_inner": 40, "scale_attn_by_inverse_layer_idx": True, "activation_function": "relu", "n_head": 2},
    "granitemoe": LLAMA
    | {"model_type": "granitemoe", "intermediate_size": 32, "num_local_experts": 5, "num_experts_per_tok": 2}
    | MULTIPLIERS,
    "granite": UNTIED | MULTIPLIERS | {"model_type": "granite", "intermediate_size": 24},
    "granitemoehybrid": GRANITE4,
    "granitemoehybrid_dense": GRANITE4 | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 24},
    "granitemoehybrid_rope": GRANITE4
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 24}
    | {"layer_types": ["attention"], "num_hidden_layers": 1, "position_embedding_type": "rope"},
    "smollm3": SMOLLM3 | {"num_hidden_layers": 4},
    "smollm3_window": SMOLLM3 | {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 7},
    "mixtral": UNTIED
    | {"model_type": "mixtral", "intermediate_size": 8, "num_local_experts": 5, "num_experts_per_tok": 2},
    "glm4_moe": UNTIED
    | BIASED
    | {"model_type": "glm4_moe", "head_dim": 16, "intermediate_size": 24, "first_k_dense_replace": 1}
    | {"attention_bias": True, "use_qk_norm": True, "n_group": 2},
    "glm4_moe_lite": DEEPSEEK | BIASED | {"model_type": "glm4_moe_lite", "intermediate_size": 24},
    "lfm2_moe": LFM2_MOE,
    "nemotron_h": NEMOTRON,
    "nemotron_h_moe": NEMOTRON_MOE,
    "nemotron_h_latent": {
        key: value for key, value in NEMOTRON_MOE.items() if key not in ("hybrid_override_pattern", "num_hidden_layers")
    }
    | {"layers_block_type": ["mamba", "moe", "attention"], "moe_latent_size": 16},
    "kimi_linear": KIMI | {"linear_attn_config": KDA},
    "mamba": MAMBA,
    "mamba_biases": MAMBA | {"use_bias": True, "use_conv_bias": False, "num_hidden_layers": 1, "conv_kernel": 3},
    "mamba2": MAMBA2,
    "mamba2_options": MAMBA2
    | {"n_groups": 1, "use_bias": True, "use_conv_bias": False, "time_step_limit": [0.4, 1.2], "num_hidden_layers": 1},
    "jamba": JAMBA,
    "bamba": BAMBA,
    "bamba_biases": BAMBA | {"mamba_proj_bias": True, "attention_bias": True, "mlp_bias": True, "mamba_n_groups": 1},
    "lfm2": LFM2 | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "lfm2_options": LFM2 | {"full_attn_idxs": [0], "conv_bias": True, "block_auto_adjust_ff_dim": False},
    "qwen3_next": DELTA | SHARED | {"model_type": "qwen3_next"},
    "qwen3_next_options": DELTA
    | SHARED
    | YARN
    | {"model_type": "qwen3_next", "layer_types": None, "full_attention_interval": 2, "mlp_only_layers": [1]}
    | {"norm_topk_prob": False, "attention_bias": True, "partial_rotary_factor": 0.5},
    "qwen3_5": with_vision("qwen3_5", DELTA),
    "qwen3_5_text": DELTA | {"model_type": "qwen3_5_text"},
    # llama.cpp runs only key and value heads of one size. Its converter joins the delta layer's projections in pairs.
    "qwen3_5_joined": DELTA | {"model_type": "qwen3_5_text", "linear_key_head_dim": 8},
    "qwen3_5_moe": with_vision("qwen3_5_moe", DELTA | SHARED),
    "qwen3_5_moe_text": DELTA | SHARED | {"model_type": "qwen3_5_moe_text"},
    "mistral": UNTIED | {"model_type": "mistral", "sliding_window": None, "head_dim": 12},
    "mistral_window": UNTIED | {"model_type": "mistral", "sliding_window": 7},
    "qwen": UNTIED | {"model_type": "qwen2", "num_key_value_heads": 4},
    "qwen2": UNTIED | YARN | {"model_type": "qwen2"},
    "qwen2_window": UNTIED | WINDOW | {"model_type": "qwen2"},
    "qwen3": UNTIED | {"model_type": "qwen3", "head_dim": 12, "tie_word_embeddings": True},
    "qwen3_window": UNTIED | WINDOW | {"model_type": "qwen3", "head_dim": 8, "attention_bias": True},
    "phi3": PHI3 | {"sliding_window": 7, "original_max_position_embeddings": 64},
    "phi3_long": PHI3 | TRAINED | {"rope_scaling": FACTORS | {"type": "longrope"}},
    "phi3_short": PHI3
    | {"original_max_position_embeddings": 48, "max_position_embeddings": 192, "num_hidden_layers": 1}
    | {"rope_scaling": FACTORS | {"type": "longrope"}},
    "falcon": FALCON | {"num_kv_heads": 1},
    "falcon_grouped": FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon_alibi": FALCON
    | {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False}
    | {"hidden_size": 36, "num_attention_heads": 6, "ffn_hidden_size": 48},
    "gemma2": GEMMA2,
    "gemma3": GEMMA3
    | {"num_hidden_layers": 6, "intermediate_size": 24, "rope_theta": 300.0, "rope_local_base_freq": 30.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "gemma3_options": GEMMA3
    | {"layer_types": ["full_attention", "sliding_attention"], "query_pre_attn_scalar": 9}
    | {"final_logit_softcapping": 4.0}
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        }
    },
    "gemma3_wrapped": wrapped(
        "gemma3",
        GEMMA3
        | {
            "num_hidden_layers": 6,
            "hidden_size": 16,
            "intermediate_size": 8,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        },
        NO_TOWER | {"vision_use_head": False},
    ),
    "gemma4": wrapped("gemma4", GEMMA4_SMALL),
    "gemma4_text": GEMMA4_EXPERTS,
    "gemma4_text_options": {key: value for key, value in GEMMA4_SMALL.items() if key != "rope_parameters"}
    | {"attention_bias": True, "attention_k_eq_v": True, "tie_word_embeddings": False, "use_double_wide_mlp": False},
    "gemma4_unified": wrapped("gemma4_unified", UNIFIED),
    "gemma4_unified_text": UNIFIED,
    "ministral3": MINISTRAL3,
    "mistral3": wrapped("mistral3", MINISTRAL3, NO_TOWER),
    "mistral3_small": wrapped(
        "mistral3", UNTIED | {"model_type": "mistral", "sliding_window": None}, NO_TOWER, tie_word_embeddings=False
    ),
    "qwen3_vl": wrapped("qwen3_vl", QWEN3_VL, VISION | {"deepstack_visual_indexes": []}, tie_word_embeddings=True),
    "qwen3_vl_moe": wrapped(
        "qwen3_vl_moe", QWEN3_VL | EXPERTS | {"moe_intermediate_size": 12}, VISION | {"deepstack_visual_indexes": []}
    ),
    "glm4": UNTIED | {"model_type": "glm4", "head_dim": 16},
    "qwen2_moe": UNTIED | SHARED | {"model_type": "qwen2_moe"},
    "qwen2_moe_options": UNTIED
    | SHARED
    | WINDOW
    | {"model_type": "qwen2_moe", "decoder_sparse_step": 2, "norm_topk_prob": True, "qkv_bias": False},
    "qwen3_moe": UNTIED | EXPERTS | {"model_type": "qwen3_moe", "head_dim": 12, "norm_topk_prob": True},
    "gpt_oss": UNTIED
    | {"model_type": "gpt_oss", "head_dim": 12, "intermediate_size": 24, "sliding_window": 7}
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_scaling": YARN["rope_scaling"] | {"truncate": False}},
    "deepseek_v3": DEEPSEEK | {"rope_scaling": YARN["rope_scaling"] | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v3_options": DEEPSEEK
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_group": 1, "topk_group": 1}
    | {"attention_bias": True, "rope_scaling": YARN["rope_scaling"] | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "deepseek_v32": DEEPSEEK
    | INDEXER
    | {"model_type": "deepseek_v32", "q_lora_rank": 12}
    | {"rope_scaling": YARN["rope_scaling"] | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek_v4": DEEPSEEK_V4
    | INDEXER
    | {"compress_ratios": [0, 4, 0], "num_hash_layers": 1, "moe_intermediate_size": 32, "index_topk": 2}
    | {"rope_scaling": TRAINED | {"type": "yarn", "factor": 2.0}},
    "deepseek_v4_options": DEEPSEEK_V4
    | INDEXER
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]}
    | {"index_topk": 3, "index_head_dim": 12, "index_n_heads": 16}
    | {"compress_rates": {"heavily_compressed_attention": 3, "compressed_sparse_attention": 2}}
    | {"mlp_layer_types": ["moe", "hash_moe"], "moe_intermediate_size": 8, "n_routed_experts": 5, "hc_mult": 3}
    | {"scoring_func": "sigmoid", "mlp_bias": True, "tie_word_embeddings": True}
    | {
        "rope_parameters": {
            "main": {"rope_type": "default", "rope_theta": 30.0, "partial_rotary_factor": 0.5},
            "compress": TRAINED
            | {"rope_type": "yarn", "factor": 2.0, "rope_theta": 50.0, "partial_rotary_factor": 0.25},
        }
    },
    "qwen4": with_vision("qwen4", QWEN4 | {"output_gate_type": "sigmoid"}),
    "qwen4_text": QWEN4
    | {"model_type": "qwen4_text", "layer_types": None, "full_attention_interval": 2, "attention_bias": True}
    | {"indexer_budget": 12, "indexer_compress_ratio": 3},
    "qwen4_exp": with_vision("qwen4_exp", QWEN4_MOE | AS_RELEASED),
    "qwen4_exp_text": QWEN4_MOE | {"model_type": "qwen4_exp_text", "ple_layer_ids": [], "norm_topk_prob": False},
    "qwen4_moe": with_vision("qwen4_moe", QWEN4_MOE | {"eos_token_id": [8, 11], "ple_embed_dim": 16}),
    "qwen4_moe_text": QWEN4_MOE
    | {"model_type": "qwen4_moe_text", "layer_types": ["linear_attention", "indexed_attention", "linear_attention"]}
    | {"num_hidden_layers": 3, "ple_layer_ids": [3, 1], "hc_count": 2, "linear_num_value_heads": 2}
    | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    | {"ngram_size": 4, "ple_embed_dim": 24, "ple_conv_kernel_size": 2},
}
# The cases that are also converted to GGUF. The others have an option that the converter does not record.
CONVERTED = (
    *("llama", "gpt2", "granitemoe", "mamba"),
    *("granite", "granitemoehybrid", "granitemoehybrid_dense", "granitemoehybrid_rope", "smollm3", "mixtral"),
    *("glm4_moe", "glm4_moe_lite", "lfm2_moe", "nemotron_h", "nemotron_h_moe", "nemotron_h_latent", "kimi_linear"),
    *("mamba2", "jamba", "bamba", "lfm2", "qwen3_next", "qwen3_5", "qwen3_5_joined", "qwen3_5_moe"),
    *("mistral", "qwen", "qwen2", "qwen3", "phi3", "phi3_long", "falcon", "falcon_grouped", "gemma2", "gemma3", "glm4"),
    *("qwen2_moe", "qwen3_moe", "gpt_oss", "deepseek_v3"),
    *("deepseek_v32", "deepseek_v4", "qwen4_exp"),
    *("gemma3_wrapped", "gemma4", "gemma4_text", "gemma4_unified", "ministral3", "mistral3", "mistral3_small"),
    *("qwen3_vl", "qwen3_vl_moe"),
)
