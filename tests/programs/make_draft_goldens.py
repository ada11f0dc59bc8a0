"""Writes a random draft for some goldens, and the logits that transformers drafts with it, into drafts/.

    python tests/programs/make_draft_goldens.py [PATH/TO/llama.cpp]

Needs torch and transformers. With llama.cpp, its converter also makes the GGUF files.
"""

import json
import re
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import make_ggufs
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator
from transformers.modeling_layers import MtpModel

GOLDENS, DRAFTS = Path(__file__).with_name("goldens"), Path(__file__).with_name("drafts")
PREDICTING = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite")
CONVERTED = ("qwen3_5", "glm4_moe")
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 3}
ASSISTED = {"gemma4": ("gemma4_assistant", CLUSTERS), "gemma4_unified_text": ("gemma4_unified_assistant", {})}
STARTS, LENGTH = (1, 2, 23, 35), 4  # the positions that drafts start from, and the tokens in each


def main_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    wrapped = hasattr(config, "text_config")
    kind = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def noise_like(name, weight, offset_norms=False):
    if weight.ndim > 1:
        return (0.2 * torch.randn(weight.shape)).bfloat16()
    return (0.3 * torch.randn(weight.shape) + (name.endswith(("weight", "scalar")) and not offset_norms)).bfloat16()


def prediction_weights(case, weights, settings):
    """A block with the tensors of the last one, and the parts around it, under the names that are published."""
    depth, width, is_qwen = settings["num_hidden_layers"], settings["hidden_size"], "qwen" in case
    block = "mtp.layers.0." if is_qwen else f"model.layers.{depth}."
    parts = [(*name.partition(f"layers.{depth - 1}."), weight) for name, weight in weights.items()]
    shapes = {block + rest: weight for _, found, rest, weight in parts if found}
    names = [block + name for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
    *norms, projection = (
        ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"] if is_qwen else names
    )
    shapes |= {f"{name}.weight": torch.empty(width) for name in norms}
    shapes[f"{projection}.weight"] = torch.empty(width, 2 * width)
    return {name: noise_like(name, weight, is_qwen) for name, weight in shapes.items()}


def predicted(case, folder, tokens):
    """transformers drafts one token with one layer. Later ones take the layer's own result, as in llama.cpp."""
    model = main_model(folder)
    text = model.config.get_text_config()
    text.num_mtp_layers = 1
    for key in ("layer_types", "mlp_layer_types"):
        if kinds := getattr(text, key, None):
            setattr(text, f"mtp_{key}", kinds[-1:])
    model._keys_to_ignore_on_load_unexpected = ["^mtp" if "qwen" in case else rf"layers\.{text.num_hidden_layers}\."]
    mtp = MtpModel.from_pretrained(model, device_map={"": "cpu"})
    for start in STARTS:
        hidden = model(tokens[None, :start], output_hidden_states=True).hidden_states[-1]
        ids, rows = tokens[None, 1 : start + 1], []
        for _ in range(LENGTH):
            last = mtp.forward_layer(0, hidden, 1 + torch.arange(ids.shape[1])[None], None, input_ids=ids)[:, -1:]
            rows.append(mtp.shared_head(last)[0, 0])
            ids, hidden = torch.cat([ids, rows[-1].argmax().view(1, 1)], 1), torch.cat([hidden, last], 1)
        yield torch.stack(rows)


def write_prediction(case, tokens, llama_cpp):
    config, weights = (
        json.loads((GOLDENS / case / "config.json").read_text()),
        load_file(GOLDENS / case / "model.safetensors"),
    )
    own = prediction_weights(case, weights, config.get("text_config", config))
    save_file(own, DRAFTS / case / "model.safetensors", metadata={"format": "pt"})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, case)
        folder.mkdir()
        save_file(weights | own, folder / "model.safetensors", metadata={"format": "pt"})
        config.get("text_config", config)["mtp_num_hidden_layers" if "qwen" in case else "num_nextn_predict_layers"] = 1
        (folder / "config.json").write_text(json.dumps(config))
        logits = list(predicted(case, folder, tokens))
        if llama_cpp and case in CONVERTED:
            make_ggufs.write(llama_cpp, case, Path(scratch), DRAFTS)
    return logits


def write_streams_prediction(case, tokens):
    """transformers lacks DeepSeek-V4's. Its block and head are a model of one layer, whose input is as in llama.cpp."""
    config, weights = (
        json.loads((GOLDENS / case / "config.json").read_text()),
        load_file(GOLDENS / case / "model.safetensors"),
    )
    width, last = config["hidden_size"], f"layers.{config['num_hidden_layers'] - 1}."
    block = {name.removeprefix(last): x for name, x in weights.items() if name.startswith(last)}
    block = {name: noise_like(name, x) for name, x in block.items() if not re.search("compressor|indexer", name)}
    head = {name: noise_like(name, x) for name, x in weights.items() if name.startswith(("hc_head", "norm."))}
    shapes = {"enorm": [width], "hnorm": [width], "e_proj": [width, width], "h_proj": [width, width]}
    parts = {f"{name}.weight": noise_like("weight", torch.empty(shape)) for name, shape in shapes.items()}
    save_file({f"mtp.0.{name}": x for name, x in (block | head | parts).items()}, DRAFTS / case / "model.safetensors")
    with tempfile.TemporaryDirectory() as scratch:
        shared = {name: weights[name] for name in ("embed.weight", "head.weight")}
        save_file(
            shared | head | {f"layers.0.{name}": x for name, x in block.items()}, Path(scratch, "model.safetensors")
        )
        one_layer = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
        Path(scratch, "config.json").write_text(json.dumps(config | one_layer))
        model, mtp = main_model(GOLDENS / case), main_model(scratch)
    streams = {}
    for each in (model, mtp):
        each.model.layers[-1].register_forward_hook(lambda _, __, result, each=each: streams.update({each: result}))

    def projected(kind, x):
        normed = torch.nn.functional.rms_norm(x, [width], parts[f"{kind}norm.weight"].float(), config["rms_norm_eps"])
        return normed @ parts[f"{kind}_proj.weight"].float().T

    mtp.model.layers[0].register_forward_pre_hook(
        lambda _, args: projected("e", args[0]) + projected("h", streams["before"])
    )
    for start in STARTS:
        model(tokens[None, :start])
        ids, streams["before"], rows = tokens[None, 1 : start + 1], streams[model], []
        for _ in range(LENGTH):
            rows.append(mtp(ids).logits[0, -1])
            ids = torch.cat([ids, rows[-1].argmax().view(1, 1)], 1)
            streams["before"] = torch.cat([streams["before"], streams[mtp][:, -1:]], 1)
        yield torch.stack(rows)


def write_assistant(case, tokens):
    model, (kind, options) = main_model(GOLDENS / case), ASSISTED[case]
    settings = json.loads((GOLDENS / case / "config.json").read_text())
    text = settings.get("text_config", settings) | {"hidden_size": 16, "intermediate_size": 24, "rms_norm_eps": 0.02}
    text |= {"num_hidden_layers": 3, "num_kv_shared_layers": 3, "num_attention_heads": 4, "vocab_size": 64}
    text |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"], "enable_moe_block": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    config = {"model_type": kind, "backbone_hidden_size": model.config.get_text_config().hidden_size, **options}
    config["text_config"] = text
    (DRAFTS / case / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    loaded = transformers.AutoConfig.from_pretrained(DRAFTS / case)
    assistant = transformers.AutoModelForCausalLM.from_config(loaded, attn_implementation="eager").eval()
    own = {
        name: noise_like(name, x) if x.is_floating_point() else torch.randperm(len(x))
        for name, x in assistant.state_dict().items()
        if name != "lm_head.weight"
    }
    save_file(own, DRAFTS / case / "model.safetensors", metadata={"format": "pt"})
    assistant.load_state_dict(own | {"lm_head.weight": own["model.embed_tokens.weight"]})
    assistant.generation_config.num_assistant_tokens = LENGTH
    for start in STARTS:
        cache = transformers.DynamicCache(config=model.config)
        for token in tokens[:start]:  # so that a sliding layer's keys are one window
            outputs = model(token.view(1, 1), cache=cache, output_hidden_states=True, return_shared_kv_states=True)
        ids = tokens[None, : start + 1]
        generator = SinglePositionMultiTokenCandidateGenerator(
            assistant, model.get_input_embeddings(), transformers.GenerationConfig(max_length=64)
        )
        yield generator.get_candidates(ids, {}, outputs, False, 0)[1][0]


if __name__ == "__main__":
    llama_cpp = Path(sys.argv[1]) if sys.argv[1:] else None  # the converter replaces sys.argv
    torch.set_grad_enabled(False)
    for case in (*PREDICTING, *ASSISTED, "deepseek_v4"):
        torch.manual_seed(zlib.crc32(case.encode()))
        shutil.rmtree(DRAFTS / case, ignore_errors=True)
        (DRAFTS / case).mkdir(parents=True)
        tokens = torch.from_numpy(np.load(GOLDENS / case / "expected.npz")["tokens"]).long()
        if case in PREDICTING:
            logits = write_prediction(case, tokens, llama_cpp)
        else:
            logits = (write_assistant if case in ASSISTED else write_streams_prediction)(case, tokens)
        np.savez(DRAFTS / case / "expected.npz", starts=STARTS, logits=torch.stack(list(logits)).numpy())
