"""Races lanec against llama.cpp at Qwen3-4B's shapes, on files of random blocks. Run it on an idle machine."""

import os

import gguf
import numpy as np

from lanec.base.cache import cache_folder
from lanec.ir.formats import FORMATS
from lanec.weights.random_weights import random_rows

from . import peer
from .common import DECODE, LANEC, PHASES, PREFILL, chosen, options, positive, save_result, say
from .race import race
from .rows import Row
from .startup import first_token
from .tables import Results, method, spread, table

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
RACED = ["iq4_xs", "q3_k"]
KNOWN = [name for name in FORMATS if name.upper() in gguf.GGMLQuantizationType.__members__]
PERIOD = 61  # rows, after which a matrix repeats
LIMITS = {"prefill": "int8", "decode": "bandwidth"}


def model_name(format: str, layers: int) -> str:
    """Makes the file. Its tied head is Q6_K, and is cut with the layers, so that it keeps its share of the work."""
    name = f"qwen3_4b_{layers}_layers-{format}"
    if (path := peer.HOME / "models" / f"{name}.gguf").exists():
        return name
    say(f"Making {path}")
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path.with_suffix(".partial"), "qwen3", use_temp_file=True)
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
            add_matrix(f"blk.{layer}.{matrix}", *shape, format)
        for norm, size in NORMS.items():
            writer.add_tensor(f"blk.{layer}.{norm}.weight", np.ones(size, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".partial").rename(path)
    return name


def peak_memory(name: str, threads: int) -> int:
    """Resident bytes, over a prefill and decoding. A first run builds the kernels and packs the weights."""
    command = [
        str(x) for x in (LANEC, "bench", "--weights", peer.model_file(name), "--threads", threads, "--repeat", 1)
    ]
    for prefill, decode in ((1, 1), (PREFILL, DECODE)):
        _, peak = first_token([*command, f"--prefill={prefill}", f"--decode={decode}"], os.fspath(cache_folder()))
    return peak


def shaped_table(results: Results) -> str:
    records = results.get("shaped", {})
    rows = [
        [name.upper(), str(r["layers"]), phase, f"{x['lanec']:.1f}", f"{x['peer']:.1f}", spread(x), f"{x['used']:.0%}"]
        for phase in PHASES
        for name, r in records.items()
        for x in [r[phase]]
    ]
    header = ["Format", "Layers", "Phase", "lanec", "llama.cpp", "Ratio (range)", "Of the machine's limit"]
    return table(header, rows, f"Tokens a second. {method(list(records.values()))}")


def main() -> None:
    parser = options(__doc__, trials=5)
    parser.add_argument("formats", nargs="*", help=f"default: {' '.join(RACED)}")
    parser.add_argument("--layers", type=positive, default=9, help=f"of {LAYERS}; default: %(default)s")
    parser.add_argument("--memory", action="store_true", help="only compare peak memory with the file's size")
    arguments = parser.parse_args()
    for format in chosen(parser, arguments.formats or RACED, KNOWN):
        name, title = model_name(format, arguments.layers), f"{format.upper()}, {arguments.layers} layers"
        if arguments.memory:
            peak, size = peak_memory(name, arguments.threads), peer.model_file(name).stat().st_size
            print(f"{title}: {peak / 1e6:,.0f} MB at the peak, {peak / size:.3f}x the file's {size / 1e6:,.0f} MB")
            continue
        record = race(Row(title, (name,)), arguments.trials, arguments.threads, 0)
        for phase, limit in LIMITS.items():
            record[phase]["used"] = record[phase]["rate"] / record["limits"][limit]
            print(f"{title}, {phase}: {record[phase]['used']:.0%} of the machine's limit")
        save_result("shaped", format, {"layers": arguments.layers, **record}, arguments.threads)


if __name__ == "__main__":
    main()
