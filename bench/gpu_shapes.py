"""The models that bench/gpu measures, and the sizes of its runs."""

from typing import Any

PREFILL, PROMPT, DECODE = 512, 128, 257  # tokens; decoding starts after the prompt
CONTEXT = 512
REPEATS = 5
BATCHES = (8, 16, 64)  # requests that the engine runs together

_NAMES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_COMMON = {"model_type": "llama", "dtype": "bfloat16", "rms_norm_eps": 1e-5, "rope_theta": 500000.0}


def _llama(*sizes: int, key_heads: int, tied: bool) -> dict[str, Any]:
    own = {"num_key_value_heads": key_heads, "tie_word_embeddings": tied}
    return {**_COMMON, **dict(zip(_NAMES, sizes, strict=True)), **own}


SHAPES = {
    "1b": _llama(128256, 2048, 8192, 16, 32, key_heads=8, tied=True),  # Llama-3.2-1B
    "8b": _llama(128256, 4096, 14336, 32, 32, key_heads=8, tied=False),  # Llama-3.1-8B
    "tiny": _llama(96, 64, 96, 2, 4, key_heads=2, tied=True),  # to try the scripts
}


def layer_matrices(config: dict[str, Any]) -> list[tuple[int, int]]:
    """The outputs and inputs of the joined Q, K and V, the output, the joined gate and up, and the down matrix."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return [(hidden + 2 * keys, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]
