"""The baselines of bench/gpu, in bf16: a copy, cuBLAS, and a compiled Llama in a CUDA graph. Results are JSON lines."""

import argparse
import importlib
import json
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from .gpu_shapes import CONTEXT, DECODE, PREFILL, PROMPT, REPEATS, SHAPES, layer_matrices

torch: Any = importlib.import_module("torch")
functional = torch.nn.functional


class Llama:
    """Greedy decoding, with joined matrices and a fixed cache. The token and the position stay on the device."""

    def __init__(self, config: dict[str, Any]) -> None:
        hidden, layers = config["hidden_size"], range(config["num_hidden_layers"])
        self.heads, self.key_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.size, self.eps = hidden // self.heads, config["rms_norm_eps"]
        self.embed = matrix(config["vocab_size"], hidden)
        self.head = self.embed if config["tie_word_embeddings"] else matrix(*self.embed.shape)
        self.layers = [[matrix(*shape) for shape in layer_matrices(config)] for _ in layers]
        self.gains = 1 + matrix(2 * len(layers) + 1, hidden)
        self.caches = [[self.embed.new_zeros(1, self.key_heads, CONTEXT, self.size) for _ in "kv"] for _ in layers]
        angles = torch.arange(CONTEXT)[:, None] * config["rope_theta"] ** (-torch.arange(0, self.size, 2) / self.size)
        self.cos, self.sin = angles.cos(), angles.sin()
        self.token, self.pos = torch.zeros(1, dtype=torch.long), torch.zeros(1, dtype=torch.long)

    def norm(self, x: Any, index: int) -> Any:
        return functional.rms_norm(x, x.shape[-1:], self.gains[index], self.eps)

    def rope(self, x: Any) -> Any:
        (a, b), cos, sin = x.chunk(2, -1), self.cos[self.pos], self.sin[self.pos]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    def step(self) -> None:
        x, seen = self.embed[self.token], (torch.arange(CONTEXT, device=self.pos.device) <= self.pos).view(1, 1, 1, -1)
        for index, ((qkv, out, gate_up, down), (keys, values)) in enumerate(zip(self.layers, self.caches, strict=True)):
            heads = functional.linear(self.norm(x, 2 * index), qkv).view(1, -1, 1, self.size)
            q, k, v = heads.split([self.heads, self.key_heads, self.key_heads], 1)
            keys[:, :, self.pos], values[:, :, self.pos] = self.rope(k), v
            grouped = self.rope(q).view(1, self.key_heads, -1, self.size)  # a key head's queries, as its rows
            mixed = functional.scaled_dot_product_attention(grouped, keys, values, seen)
            x = x + functional.linear(mixed.reshape(1, -1), out)
            gate, up = functional.linear(self.norm(x, 2 * index + 1), gate_up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        self.token.copy_(functional.linear(self.norm(x, -1), self.head).argmax(-1))
        self.pos.add_(1)


def matrix(rows: int, columns: int) -> Any:
    return torch.randn(rows, columns, dtype=torch.bfloat16).mul_(columns**-0.5)


def graphed(work: Callable[[], object]) -> Callable[[], object]:
    work()
    if not torch.cuda.is_available():
        return work
    work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def rate(work: Callable[[], object], count: int, before: Callable[[], object] = lambda: None) -> float:
    """Calls a second."""
    synchronize, samples = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None, []
    for _ in range(REPEATS):
        before()
        synchronize()
        began = time.perf_counter()
        for _ in range(count):
            work()
        synchronize()
        samples.append(count / (time.perf_counter() - began))
    return median(samples)


def measure(config: dict[str, Any]) -> None:
    model = Llama(config)
    copy = torch.empty_like(model.embed)
    print(json.dumps({"copy": 2 * copy.nbytes * rate(lambda: copy.copy_(model.embed), 20)}))
    pairs = [(matrix(PREFILL, w.shape[1]), w) for layer in model.layers for w in layer]
    matmuls = graphed(lambda: [functional.linear(x, w).shape for x, w in pairs])
    print(json.dumps({"cublas": 2 * PREFILL * sum(w.numel() for _, w in pairs) * rate(matmuls, 5)}))
    step = torch.compile(model.step, fullgraph=True, backend="inductor" if torch.cuda.is_available() else "aot_eager")
    print(json.dumps({"decode": rate(graphed(step), DECODE - 1, lambda: model.pos.fill_(PROMPT))}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=list(SHAPES))
    parser.add_argument("--device", default="cuda", help="`cpu` only tries the script")
    arguments = parser.parse_args()
    torch.set_default_device(arguments.device)
    with torch.no_grad():
        measure(SHAPES[arguments.shape])


if __name__ == "__main__":
    main()
