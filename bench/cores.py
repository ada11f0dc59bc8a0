"""Prints the table of docs/cpu.md on many cores: what `lanec explain --threads` counts. It times nothing."""

import argparse
import json

from .common import Record, chosen, lanec, say
from .tables import table

THREADS = (16, 64)
COMMON = {"vocab_size": 151936, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e6}


def sizes(kind: str, layers: int, hidden: int, inner: int, heads: int, key_heads: int, **others: object) -> Record:
    shape = {"model_type": kind, "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner}
    return COMMON | shape | {"num_attention_heads": heads, "num_key_value_heads": key_heads} | others


LINEAR = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
LINEAR |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "full_attention_interval": 4}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
LATENT |= {"n_routed_experts": 256, "n_shared_experts": 1, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}
LATENT |= {"moe_intermediate_size": 2048, "first_k_dense_replace": 3}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
MODELS = {
    "Qwen3-4B": sizes("qwen3", 36, 2560, 9728, 32, 8, head_dim=128),
    "Qwen3-30B-A3B": sizes("qwen3_moe", 48, 2048, 6144, 32, 4, head_dim=128, **EXPERTS),
    "Qwen3.5-4B": sizes("qwen3_5_text", 32, 2560, 9216, 16, 4, head_dim=256, **LINEAR),
    "DeepSeek-V3": sizes("deepseek_v3", 61, 7168, 18432, 128, 128, **LATENT),
    "DeepSeek-V3.2": sizes("deepseek_v32", 61, 7168, 18432, 128, 128, **LATENT, **INDEXER),
}
DEPTHS = (512, 16384)


def counted(config: Record, threads: int, depth: int) -> list[Record]:
    """Decoding, and then prefill."""
    model = ("--weights", "random", "--config", json.dumps(config), "--quant", "q4_0", "--target", "cpu")
    phases = lanec("explain", *model, "--threads", threads, "--depth", depth)["parallelism"]["phases"]
    return [phase for name, phase in phases.items() if name.startswith("decode")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"default: {' '.join(MODELS)}")
    rows = []
    for name in chosen(parser, parser.parse_args().models, list(MODELS)):
        say(f"Counting {name}")
        for depth in DEPTHS:
            phases = zip(*(counted(MODELS[name], threads, depth) for threads in THREADS), strict=True)
            rows.append(
                [name, f"{depth:,}", *(f"{x['bound']:.1f}× ({x['repeated']:.0%})" for xs in phases for x in xs)]
            )
    columns = [f"{phase}, {threads}" for phase in ("Decoding", "Prefill") for threads in THREADS]
    print(table(["Shapes", "Position", *columns], rows, ""))


if __name__ == "__main__":
    main()
