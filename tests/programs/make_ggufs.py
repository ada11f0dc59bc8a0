"""Converts goldens to goldens/CASE.gguf with llama.cpp's converter. bf16 holds their weights exactly.

    python tests/programs/make_ggufs.py PATH/TO/llama.cpp [case ...]

Needs torch, transformers and sentencepiece.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from golden_configs import CONVERTED
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

sys.path.append(str(Path(__file__).parents[2]))
from bench.converting import convert

GOLDENS = Path(__file__).with_name("goldens")
FP4_LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
CLASSES = {**modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
CLASSES |= {**modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "qwen": "QWenLMHeadModel"}


def pack_experts(file):
    """DeepSeek-V4's converter takes experts only as released: pairs of 4-bit codes, and a scale for each 32."""
    weights = load_file(file)
    for name in [name for name in weights if ".experts." in name]:
        blocks = weights[name].float().unflatten(-1, (-1, 32))
        exponents = blocks.abs().amax(-1).log2().floor() - 2
        levels = blocks / 2 ** exponents[..., None]
        codes = (torch.searchsorted(FP4_LEVELS, levels.abs()) + 8 * (levels < 0)).flatten(-2).byte()
        weights[name] = codes[:, 0::2] | codes[:, 1::2] << 4
        weights[name.removesuffix("weight") + "scale"] = (exponents + 127).byte()
    save_file(weights, file)


def write(llama_cpp, case, source=GOLDENS, to=GOLDENS):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(source / case, Path(scratch, case)))
        config = json.loads((folder / "config.json").read_text())
        config["architectures"] = [CLASSES[config["model_type"]]]
        if "n_positions" in config:
            config["n_ctx"] = config["n_positions"]  # the older name, which the converter reads
        if case == "nemotron_h":  # transformers' defaults would make the converter take it for one with experts
            config["model_type"] = "unknown"
        (folder / "config.json").write_text(json.dumps(config))
        if case == "deepseek_v4":
            pack_experts(folder / "model.safetensors")
        # The converter counts these tokens to trim Gemma's embedding.
        vocabulary = dict.fromkeys(range(config.get("text_config", config)["vocab_size"]))
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}, "added_tokens": []}))
        convert(llama_cpp, folder, to / f"{case}.gguf", "bf16")


if __name__ == "__main__":
    llama_cpp, *cases = sys.argv[1:]  # the converter replaces sys.argv
    for case in cases or CONVERTED:
        write(Path(llama_cpp), case)
