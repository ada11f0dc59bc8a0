"""A random model of two layers, with a tokenizer and a chat template, and a server process for any model."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple
from urllib.request import ProxyHandler, build_opener

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

MARKERS = ["<start>", "<end>", "<turn>", "<call>", "</call>"]
WORDS = ['{"name": "weather", "arguments": {"city":', ' "Oslo"}}', " the", " sky", "é"]
TEMPLATE = (
    "<start>{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
VOCABULARY, WIDTH, LAYERS, CONTEXT = 288, 32, 2, 2048  # the vocabulary is padded past the tokenizer's


def write_checkpoint(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    letters = [*MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.add_tokens(WORDS)
    tokenizer.post_processor = processors.TemplateProcessing(single="<start> $A", special_tokens=[("<start>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<start>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": LAYERS}
    config = {"model_type": "llama", "num_attention_heads": 2, "max_position_embeddings": CONTEXT, **sizes}
    (folder / "config.json").write_text(
        json.dumps(config | {"eos_token_id": 1, "rms_norm_eps": 1e-5, "tie_word_embeddings": False})
    )
    save_file(random_weights(), folder / "model.safetensors")
    return folder


def random_weights() -> dict[str, np.ndarray]:
    """The head is small, so that a bias of 1 outweighs the model."""
    random, ones = np.random.default_rng(0), np.ones(WIDTH, np.float32)

    def matrix(rows: int, scale: float) -> np.ndarray:
        return random.standard_normal((rows, WIDTH), np.float32) * scale

    weights = {"model.embed_tokens": matrix(VOCABULARY, 1), "model.norm": ones, "lm_head": matrix(VOCABULARY, 0.02)}
    matrices = [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    for layer in range(LAYERS):
        weights |= {f"model.layers.{layer}.{name}_proj": matrix(WIDTH, 0.3) for name in matrices}
        weights |= {f"model.layers.{layer}.{name}_layernorm": ones for name in ("input", "post_attention")}
    return {f"{name}.weight": array for name, array in weights.items()}


class Served(NamedTuple):
    url: str
    process: subprocess.Popen[str]

    def metrics(self) -> dict[str, float]:
        """Samples that differ only in their labels are summed."""
        with build_opener(ProxyHandler({})).open(f"{self.url}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
        totals: dict[str, float] = {}
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals


@contextmanager
def serving(*flags: object, log: IO[str] | None = None) -> Iterator[Served]:
    command = [str(Path(sys.executable).with_name("lanec")), "serve", "--port", "0", "--json", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
        try:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"the server ended with status {process.wait()}")
            yield Served(json.loads(line)["url"], process)
        finally:
            process.kill()
