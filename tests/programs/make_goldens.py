"""Writes tiny random checkpoints, and the logits that transformers gives for them, into goldens/.

    python tests/programs/make_goldens.py [case ...]

Needs torch and transformers. make_ggufs.py then converts some of them.
"""

import copy
import json
import re
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType, dequantize, quantize
from golden_configs import CASES
from safetensors.torch import load_file, save_file

GOLDENS = Path(__file__).with_name("goldens")
TOKENS = 40
MXFP4 = GGMLQuantizationType.MXFP4
SWAYING = ("correction_bias", "expert_bias", "layer_scalar", "std_bias", "std_scale")  # buffers that training sets
SCALES = ("layer_scalar", "router.scale", "per_expert_scale", "std_scale")  # which lie about 1
TOWER = re.compile("visual|vision|multi_modal")  # in the names of a vision tower's weights


def random_model(settings):
    """Weights that make every term matter, rounded to what bf16 holds."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    kind = transformers.AutoModelForImageTextToText if "text_config" in settings else transformers.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation="eager")  # the others may leave out soft caps
    swaying = [(name, bias) for name, bias in model.named_buffers() if name.endswith(SWAYING)]
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *swaying]:
            noise = torch.randn(weight.shape)
            if weight.ndim == 1:
                is_offset = name.endswith("weight") and not weight.any()  # a norm that adds 1 itself
                weight.copy_(0.3 * noise + (name.endswith(("weight", *SCALES)) and not is_offset))
            elif name.endswith("gate_up_proj_bias"):
                weight.copy_(noise * torch.where(torch.rand(weight.shape) < 0.1, 8, 0.2))  # some reach the clamp
            else:
                weight.copy_(noise * (0.5 if re.search(r"conv1d|conv\.conv|A_log", name) else 0.2))
            if name.endswith("A_log") and weight.ndim != 2:
                weight -= 1.5  # a slow decay, so that old tokens still count
            if config.model_type == "deepseek_v4" and ".experts." in name and weight.shape[-1] % 32 == 0:
                weight.copy_(torch.from_numpy(dequantize(quantize(weight.numpy(), MXFP4), MXFP4)))  # as it is released
            weight.copy_(weight.bfloat16())
        for name, table in model.named_buffers():
            if name.endswith("tid2eid"):  # each token's experts
                table.copy_(torch.rand(len(table), config.n_routed_experts).argsort()[:, : table.shape[1]])
    return model.eval()


def reference_logits(model, tokens, one_by_one):
    with torch.no_grad():
        if not one_by_one:
            return model(tokens[None]).logits[0]
        cache = transformers.DynamicCache()
        return torch.stack([model(token.view(1, 1), past_key_values=cache).logits[0, 0] for token in tokens])


def as_first_qwen(settings, weights):
    """transformers has no first-generation Qwen. It is a Qwen2 under other names."""
    for name in [name for name in weights if "q_proj" in name]:
        parts = [weights.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[name.replace("q_proj", "c_attn")] = torch.cat(parts)
    names = {
        **{"model.embed_tokens": "transformer.wte", "model.norm": "transformer.ln_f", "model.layers": "transformer.h"},
        **{"input_layernorm": "ln_1", "post_attention_layernorm": "ln_2", "self_attn": "attn", "o_proj": "c_proj"},
        **{"up_proj": "w1", "gate_proj": "w2", "down_proj": "c_proj"},
    }
    weights = {re.sub("|".join(names), lambda old: names[old[0]], name): weight for name, weight in weights.items()}
    kept = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
    return {key: settings[key] for key in kept} | {
        "model_type": "qwen",
        "intermediate_size": 2 * settings["intermediate_size"],
        "layer_norm_epsilon": settings["rms_norm_eps"],
        "rotary_emb_base": settings["rope_theta"],
        "tie_word_embeddings": False,
        "seq_length": 44,
        "use_dynamic_ntk": True,
        "use_logn_attn": True,
    }, weights


def as_deepseek_v4_is_released(weights):
    """`save_pretrained` restores only some of the names."""
    names = {"model.embed_tokens": "embed", "model.hc_head.hc": "hc_head", "attn.norm": "attn.kv_norm", "model.": ""}
    return {re.sub("|".join(map(re.escape, names)), lambda old: names[old[0]], name): x for name, x in weights.items()}


def write(case, settings):
    torch.manual_seed(zlib.crc32(case.encode()))
    model = random_model(settings)
    tokens = torch.randint(settings.get("text_config", settings)["vocab_size"], (TOKENS,))
    # Dynamic scaling depends on the length seen so far, so its reference is decoding with a cache.
    logits = reference_logits(model, tokens, one_by_one=case == "llama_dynamic")

    folder = GOLDENS / case
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, save_original_format=case != "qwen3_5_moe")  # which is published with fused experts
    stored = load_file(folder / "model.safetensors")
    weights = {name: weight for name, weight in stored.items() if not TOWER.search(name)}
    weights = {name: weight.bfloat16() if weight.is_floating_point() else weight for name, weight in weights.items()}
    if case == "qwen3_vl_moe":  # it is published with each expert's matrices transposed
        stacks = {name: x for name, x in model.state_dict().items() if ".experts." in name}
        weights |= {name: x.mT.contiguous().bfloat16() for name, x in stacks.items()}
    if case == "llama_head_only":
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    if case == "kimi_linear":  # as it is published; transformers also renames the dense layer's matrices
        weights = {name.replace("layers.0.block_sparse_moe", "layers.0.mlp"): weights[name] for name in weights}
    if case == "deepseek_v4":
        weights = as_deepseek_v4_is_released(weights)
    if case == "qwen":
        settings, weights = as_first_qwen(settings, weights)
    shutil.rmtree(folder)
    folder.mkdir()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    np.savez(folder / "expected.npz", tokens=tokens.numpy().astype(np.int32), logits=logits.numpy())


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        write(case, CASES[case])
