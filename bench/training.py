"""Races a training step of `lanec.nn.Module` against transformers, and chunked recurrences against their loops."""

import argparse
import tempfile
import time
from collections.abc import Callable
from itertools import accumulate
from statistics import median
from typing import Any

from .common import Record, chosen, options, positive, ratios, save_result, say
from .tables import Results, method, spread, table

TOKENS = 1024
SHARED = {"vocab_size": 32000, "hidden_size": 768, "tie_word_embeddings": True, "max_position_embeddings": TOKENS}
MODELS: dict[str, Record] = {
    "llama": {"num_hidden_layers": 12, "intermediate_size": 2048, "num_attention_heads": 12, "num_key_value_heads": 4},
    "mamba2": {
        **{"num_hidden_layers": 20, "num_heads": 24, "head_dim": 64, "state_size": 128, "n_groups": 1},
        "chunk_size": 64,  # transformers is faster and smaller with it than with its default of 256
    },
    "qwen3_next": {
        **{"num_hidden_layers": 8, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 128},
        **{"linear_num_key_heads": 4, "linear_num_value_heads": 8},
        **{"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 320},
        "shared_expert_intermediate_size": 320,
    },
}

RECURRENCE = """
layer input(name, token, heads, size) {{
  tensor table[256, heads * size]
  return unflatten(table[token], [heads, size])
}}
step decode(token, pos) {{
  H, G, K, V = {sizes}
  tensor S[H, K, V]
  q, k = repeat(input("q", token, G, K), H // G, axis = 0), repeat(input("k", token, G, K), H // G, axis = 0)
  v, rate = input("v", token, H, V), sigmoid(input("rate", token, H, 1))
  S := exp(-0.1 * softplus(input("decay", token, H, {decays})))[..., none] * S
  S := S + outer(k, rate * ({value}))
  return flatten(vecmat(q, S))
}}
"""
DELTA = "v - vecmat(k, S)"
RECURRENCES = {
    "scalar": RECURRENCE.format(sizes="24, 1, 128, 64", decays=1, value="v"),
    "diagonal": RECURRENCE.format(sizes="8, 8, 128, 128", decays="K", value="v"),
    "scalar-delta": RECURRENCE.format(sizes="8, 4, 128, 128", decays=1, value=DELTA),
    "diagonal-delta": RECURRENCE.format(sizes="8, 8, 128, 128", decays="K", value=DELTA),
}

Step = Callable[[], float]


def step_of(model: Any, logits: Callable[[Any], Any], vocab: int) -> Step:
    """The forward and the backward pass on one sequence. It gives the loss, and drops the gradients."""
    import torch

    tokens = torch.randint(vocab, (1, TOKENS + 1), generator=torch.Generator().manual_seed(0))

    def step() -> float:
        loss = torch.nn.functional.cross_entropy(logits(tokens[:, :-1])[0], tokens[0, 1:])
        loss.backward()
        model.zero_grad()
        return loss.item()

    return step


def peak_of(step: Step) -> int:
    """The most bytes that torch's allocator holds for the step: its activations and gradients."""
    import torch

    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


def race(ours: Step, theirs: Step, trials: int) -> Record:
    def timed(step: Step) -> tuple[float, float]:
        began = time.perf_counter()
        return step(), time.perf_counter() - began

    own, peer = list[float](), list[float]()
    for _ in range(trials):
        (own_loss, own_time), (peer_loss, peer_time) = timed(ours), timed(theirs)
        assert abs(own_loss - peer_loss) < 1e-4 * peer_loss, f"the losses differ: {own_loss} and {peer_loss}"
        own.append(own_time)
        peer.append(peer_time)
    seconds = {"seconds": median(own), "peer_seconds": median(peer), "trials": trials}
    return seconds | {"time": ratios(own, peer), "speed": ratios(peer, own)}


def against_transformers(name: str, arguments: argparse.Namespace) -> Record:
    import torch
    import transformers

    from lanec.nn import Module

    settings = SHARED | MODELS[name] | ({"num_hidden_layers": arguments.layers} if arguments.layers else {})
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **settings))
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = Module(weights=folder, context=TOKENS)
    vocab = theirs.config.vocab_size
    steps = step_of(ours, ours, vocab), step_of(theirs, lambda x: theirs(x, use_cache=False).logits, vocab)
    peaks = dict(zip(("bytes", "peer_bytes"), map(peak_of, steps), strict=True))  # these steps warm up, too
    versions = f"torch {torch.__version__} and transformers {transformers.__version__}"
    return race(*steps, arguments.trials) | peaks | {"parameters": theirs.num_parameters(), "versions": versions}


def against_the_loop(name: str, arguments: argparse.Namespace) -> Record:
    from lanec.nn import Module

    chunked, looped = (Module(RECURRENCES[name], context=TOKENS, chunked=on) for on in (True, False))
    looped.load_state_dict(chunked.state_dict())
    return race(step_of(chunked, chunked, 256), step_of(looped, looped, 256), arguments.trials)


def _sides(record: Record) -> list[str]:
    return [f"{record['seconds']:.2f} s", f"{record['peer_seconds']:.2f} s"]


def _memory(record: Record) -> list[str]:
    return [f"{record[side] / 2**20:,.0f} MiB" for side in ("bytes", "peer_bytes")]


def training_table(results: Results) -> str:
    models = {name: x for name, x in results.get("training", {}).items() if name in MODELS}
    forms = {name: x for name, x in results.get("training", {}).items() if name in RECURRENCES}
    rows = [
        [
            *(f"`{name}`", f"{x['parameters'] / 1e6:.0f}M", *_sides(x), spread(x["time"])),
            *(*_memory(x), f"**{x['bytes'] / x['peer_bytes']:.2f}×**"),
        ]
        for name, x in models.items()
    ]
    header = ["Model", "Parameters", "lanec", "transformers", "Time", "lanec", "transformers", "Memory"]
    versions = next((x["versions"] for x in models.values()), "")
    first = table(header, rows, f"{method(list(models.values()))} With {versions}.")
    rows = [[f"`{name}`", *_sides(x), spread(x["speed"])] for name, x in forms.items()]
    header = ["Recurrence", "Chunked", "Loop", "Speed"]
    return f"{first}\n\n{table(header, rows, method(list(forms.values())))}" if forms else first


def main() -> None:
    import torch

    parser = options(__doc__, trials=3)
    parser.add_argument("rows", nargs="*", help=f"default: {' '.join([*MODELS, *RECURRENCES])}")
    parser.add_argument("--layers", type=positive, help="for a quick look, which is not saved")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for row in chosen(parser, arguments.rows, [*MODELS, *RECURRENCES]):
        record = (against_transformers if row in MODELS else against_the_loop)(row, arguments)
        say(f"{row}: {' against '.join(_sides(record))}")
        if row in MODELS:
            say(f"  {' against '.join(_memory(record))}, with {record['parameters']:,} parameters")
        if not arguments.layers:
            save_result("training", row, record, arguments.threads)


if __name__ == "__main__":
    main()
