"""The bytes that a decoding step of the engine moves between the host and a GPU, as the stand-in driver counts them.

`python tests/support/step_traffic.py` prints them for Llama-3.2-1B's vocabulary. The model's width does not matter.
"""

import itertools
from typing import NamedTuple

from cuda_rig import emulated
from tiny_tokenizers import byte_level

import lanec

BATCHES, LLAMA_VOCABULARY = (1, 8, 16, 64), 128256
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {9: 1}}
SCHEMA = {"json_schema": {"type": "string", "minLength": 64}}
DRAWN = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": 0}
REQUESTS = (PENALTIES | SCHEMA | DRAWN | {"logprobs": 5}, {}, DRAWN, PENALTIES, {"logprobs": 5}, SCHEMA, {}, DRAWN)
CONFIG = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 2, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}


class Traffic(NamedTuple):
    received: float  # bytes for each sequence
    sent: float
    graph_launches: int
    other_launches: int
    waits: int


def text_lane(vocabulary, target="cuda", **options):
    config = CONFIG | {"vocab_size": vocabulary}
    lane = lanec.compile(weights="random", config=config, target=target, **{"context": 256, "threads": 1} | options)
    lane.optional_tokenizer = byte_level()
    return lane


def step_traffic(gpu, lane, batch, requests=REQUESTS):
    """Of the second step of `batch` requests, which take their options from `requests` in turn."""
    with lanec.Engine(lane, max_batch=batch) as engine:
        for options in itertools.islice(itertools.cycle(requests), batch):
            engine.submit([5], 8, ignore_end=True, **options)
        engine.step()
        gpu.bytes_received = gpu.bytes_sent = gpu.graph_launches = gpu.launches = gpu.waits = 0
        assert [len(update.tokens) for update in engine.step()] == [1] * batch
        return Traffic(gpu.bytes_received / batch, gpu.bytes_sent / batch, gpu.graph_launches, gpu.launches, gpu.waits)


def table(vocabulary=LLAMA_VOCABULARY):
    with emulated() as gpu:
        lane = text_lane(vocabulary)
        return {batch: step_traffic(gpu, lane, batch) for batch in BATCHES}


if __name__ == "__main__":
    print("| Batch | Bytes back, a sequence | Bytes sent, a sequence | Graph launches | Waits |\n|" + " ---: |" * 5)
    for batch, x in table().items():
        print(f"| {batch} | {x.received:,.0f} | {x.sent:,.0f} | {x.graph_launches} | {x.waits} |")
