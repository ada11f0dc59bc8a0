"""The bundled programs give transformers' logits on the checkpoints that make_goldens.py wrote."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bf16)
import numpy as np
import pytest
from safetensors.numpy import load_file

from lanec.ir.errors import Error
from lanec.ir.interpreter import Constants, interpret
from lanec.lang.lifter import lift
from lanec.lang.sources import bundled_program, find_program

GOLDENS = Path(__file__).with_name("goldens")
CASES = sorted(folder.name for folder in GOLDENS.iterdir())
CONTEXT = 48


class Golden:
    def __init__(self, case):
        self.config = json.loads((GOLDENS / case / "config.json").read_text())
        self.weights = load_file(GOLDENS / case / "model.safetensors")
        with np.load(GOLDENS / case / "expected.npz") as expected:
            self.tokens, self.logits = expected["tokens"], expected["logits"]
        self.read = set()
        self.constants = Constants(self.load)

    def load(self, tensor):
        name = next(name for name in tensor.sources if name in self.weights)
        self.read.add(name)
        assert self.weights[name].shape == tensor.shape
        return self.weights[name].astype(np.float32)

    def check_decoding(self, program):
        graph, state = lift(program, self.config, CONTEXT).graphs["decode"], {}
        logits = [interpret(graph, [token, pos], self.constants, state)[0] for pos, token in enumerate(self.tokens)]
        np.testing.assert_allclose(logits, self.logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_decoding_matches_transformers(case):
    golden = Golden(case)
    golden.check_decoding(bundled_program(golden.config["model_type"]))
    assert golden.read == set(golden.weights)


def test_decode_step_is_a_llama():
    Golden("llama").check_decoding(find_program("decode"))


@pytest.mark.parametrize("case", ["llama", "llama_yarn", "llama_dynamic"])
def test_authored_prefill_in_chunks(case):
    golden, state = Golden(case), {}
    graph = lift(find_program("prefill"), golden.config, CONTEXT).graphs["prefill"]
    for start, end in [(0, 1), (1, 18), (18, 40)]:
        (logits,) = interpret(graph, [golden.tokens[start:end], start], golden.constants, state)
        np.testing.assert_allclose(logits, golden.logits[end - 1], rtol=0, atol=1e-4)


def test_llama3_scaling_given_as_divisors():
    golden = Golden("llama_llama3")
    del golden.config["rope_scaling"]
    turns = 32 * 100.0 ** (-np.arange(8) / 8) / (2 * np.pi)
    kept = np.clip((turns - 1) / 3, 0, 1)
    golden.config["rope_freq_factors"] = (1 / (kept + (1 - kept) / 8)).tolist()
    golden.check_decoding(find_program("llama"))


@pytest.mark.parametrize(
    ("case", "change", "words"),
    [
        ("llama", {"rope_scaling": {"type": "su", "factor": 2}}, "no `su` RoPE scaling"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "no `longrope` RoPE scaling"),
        ("llama", {"hidden_act": "mish"}, "no activation `mish`"),
    ],
)
def test_what_a_program_cannot_do_is_refused_by_name(case, change, words):
    config = Golden(case).config | change
    with pytest.raises(Error, match=words):
        lift(bundled_program(config["model_type"]), config, CONTEXT)


def test_gpt2_stops_at_its_last_position():
    golden = Golden("gpt2")
    graph = lift(find_program("gpt2"), golden.config, 100).graphs["decode"]
    interpret(graph, [0, 63], golden.constants, {})
    with pytest.raises(Error, match="the model has only 64 positions"):
        interpret(graph, [0, 64], golden.constants, {})


def test_an_untied_head_is_never_taken_from_the_embedding():
    graph = lift(find_program("llama"), Golden("llama_untied_biases").config, CONTEXT).graphs["decode"]
    assert graph.tensors["head"].sources == ("lm_head.weight",)
    assert graph.tensors["embed"].sources == ("model.embed_tokens.weight",)


def test_a_program_built_on_the_names_of_decode_step(tmp_path):
    program = tmp_path / "mine.step"
    program.write_text("""
        use "decode.step"
        step decode(token, pos) {
          x = block("model.layers.0", embed[token], pos)
          h = rms("model.layers.1.input_layernorm", x, eps)
          x = x + self_attention("model.layers.1.self_attn", h, pos, H, KV, Dh, rope_freqs(Dh), none)
          h = rms("model.layers.1.post_attention_layernorm", x, eps)
          x = x + gated_mlp("model.layers.1.mlp", h, config.intermediate_size)
          assert [V, D] == head.shape and freqs.shape == [Dh // 2]
          return head @ rms("model.norm", x, eps)
        }
    """)
    Golden("llama").check_decoding(program)
