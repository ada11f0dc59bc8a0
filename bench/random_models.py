"""Makes Q8_0 files of recurrent and hybrid models at a real size, with random weights.

    python -m bench.random_models [NAME ...]

transformers initialises each, and llama.cpp's converter writes it. The files have no tokenizer.
"""

import argparse
import importlib
import tempfile
from pathlib import Path
from typing import Any

CONFIGS: dict[str, dict[str, Any]] = {
    # The sizes of mamba2-130m.
    "mamba2": {
        "vocab_size": 50288,
        "hidden_size": 768,
        "num_hidden_layers": 24,
        "num_heads": 24,
        "head_dim": 64,
        "state_size": 128,
        "n_groups": 1,
        "tie_word_embeddings": True,
        "initializer_range": 0.02,
    },
    # LFM2-350M, without its last four layers.
    "lfm2": {
        "vocab_size": 65536,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10],
    },
    # The published model's heads and pattern of layers, at half its width and with fewer layers and experts.
    "qwen3_next": {
        "vocab_size": 32768,
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 16,
        "num_experts": 24,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 256,
    },
}


def write(name: str, llama_cpp: Path, outfile: Path) -> None:
    """Runs in the converter's environment."""
    from .converting import convert

    torch, transformers = importlib.import_module("torch"), importlib.import_module("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    with tempfile.TemporaryDirectory(dir=outfile.parent) as folder:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        convert(llama_cpp, Path(folder), outfile, "q8_0")


def random_model_file(name: str) -> Path:
    # These need lanec's environment, and `write` runs without it.
    from .common import run, say
    from .peer import HOME, converter_python, source

    path = HOME / "models" / f"{name}-q8_0.gguf"
    if not path.exists():
        say(f"Making {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        run(converter_python(), "-c", WRITE, Path(__file__).parents[1], name, source(), partial)
        partial.rename(path)
    return path


WRITE = """
import pathlib, sys
root, name, *paths = sys.argv[1:]
sys.path.insert(0, root)
from bench.random_models import write
write(name, *map(pathlib.Path, paths))
"""


def main() -> None:
    from .common import chosen

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(CONFIGS)}")
    for name in chosen(parser, parser.parse_args().names, list(CONFIGS)):
        print(random_model_file(name))


if __name__ == "__main__":
    main()
