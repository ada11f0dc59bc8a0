"""Writes tiny random checkpoints, and the logits that transformers gives for them, into goldens/.

Run it with a Python that has torch and transformers: `python tests/programs/make_goldens.py [case ...]`.
"""

import copy
import json
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

GOLDENS = Path(__file__).with_name("goldens")
TOKENS = 40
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
    | {
        "model_type": "granitemoe",
        "intermediate_size": 32,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.25,
        "embedding_multiplier": 1.5,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.25,
    },
    "mamba": MAMBA,
    "mamba_biases": MAMBA | {"use_bias": True, "use_conv_bias": False, "num_hidden_layers": 1, "conv_kernel": 3},
}


def random_model(settings):
    """Weights that make every term matter, rounded to what bf16 holds."""
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(settings)))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape)
            if weight.ndim == 1:
                weight.copy_(0.3 * noise + name.endswith("weight"))
            else:
                weight.copy_(noise * (0.5 if "conv1d" in name or "A_log" in name else 0.2))
            weight.copy_(weight.bfloat16())
    return model.eval()


def reference_logits(model, tokens, one_by_one):
    with torch.no_grad():
        if not one_by_one:
            return model(tokens[None]).logits[0]
        cache = transformers.DynamicCache()
        return torch.stack([model(token.view(1, 1), past_key_values=cache).logits[0, 0] for token in tokens])


def write(case, settings):
    torch.manual_seed(zlib.crc32(case.encode()))
    model = random_model(settings)
    tokens = torch.randint(settings["vocab_size"], (TOKENS,))
    # Dynamic scaling depends on the length seen so far, so its reference is decoding with a cache.
    logits = reference_logits(model, tokens, one_by_one=case == "llama_dynamic")

    folder = GOLDENS / case
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)
    weights = {name: weight.bfloat16() for name, weight in load_file(folder / "model.safetensors").items()}
    if case == "llama_head_only":
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    shutil.rmtree(folder)
    folder.mkdir()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    np.savez(folder / "expected.npz", tokens=tokens.numpy().astype(np.int32), logits=logits.numpy())


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        write(case, CASES[case])
