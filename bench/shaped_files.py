"""GGUF files of random blocks, with Qwen3-4B's shapes."""

from pathlib import Path

import gguf
import numpy as np

from lanec.weights.random_weights import random_rows

LAYERS, HIDDEN, INNER, HEADS, KEY_HEADS, WIDTH, VOCABULARY = 36, 2560, 9728, 32, 8, 128, 151936
MATRICES = {
    "attn_q": (HEADS * WIDTH, HIDDEN),
    "attn_k": (KEY_HEADS * WIDTH, HIDDEN),
    "attn_v": (KEY_HEADS * WIDTH, HIDDEN),
    "attn_output": (HIDDEN, HEADS * WIDTH),
    "ffn_gate": (INNER, HIDDEN),
    "ffn_up": (INNER, HIDDEN),
    "ffn_down": (HIDDEN, INNER),
}
NORMS = {"attn_norm": HIDDEN, "ffn_norm": HIDDEN, "attn_q_norm": WIDTH, "attn_k_norm": WIDTH}
PERIOD = 61  # rows, after which a matrix repeats


def format_of(matrix: str, layer: int, layers: int, format: str) -> str:
    """As llama-quantize mixes Q4_K_M: two matrices get Q6_K in the first and last eighths, and in each third layer."""
    if format != "q4_k_m":
        return format
    wider = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    return "q6_k" if wider and matrix in ("attn_v", "ffn_down") else "q4_k"


def write_shaped(path: Path, format: str, layers: int) -> None:
    """The tied head is Q6_K, and is cut with the layers, so that it keeps its share of the work."""
    writer = gguf.GGUFWriter(path, "qwen3", use_temp_file=True)
    vocabulary = VOCABULARY * layers // LAYERS // 32 * 32
    sizes = {"block_count": layers, "context_length": 40960, "embedding_length": HIDDEN, "feed_forward_length": INNER}
    attention = {"head_count": HEADS, "head_count_kv": KEY_HEADS, "key_length": WIDTH, "value_length": WIDTH}
    for key, value in (sizes | {f"attention.{x}": n for x, n in attention.items()}).items():
        writer.add_uint32(f"qwen3.{key}", value)
    writer.add_vocab_size(vocabulary)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_tokenizer_model("no_vocab")

    def add_matrix(name: str, rows: int, inputs: int, format: str) -> None:
        blocks = random_rows(format, PERIOD, inputs)[np.arange(rows) % PERIOD]
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[format.upper()])

    add_matrix("token_embd", vocabulary, HIDDEN, "q6_k")
    writer.add_tensor("output_norm.weight", np.ones(HIDDEN, np.float32))
    for layer in range(layers):
        for matrix, shape in MATRICES.items():
            add_matrix(f"blk.{layer}.{matrix}", *shape, format_of(matrix, layer, layers, format))
        for norm, size in NORMS.items():
            writer.add_tensor(f"blk.{layer}.{norm}.weight", np.ones(size, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
