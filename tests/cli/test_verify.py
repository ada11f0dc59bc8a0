"""`lanec verify` finds planted faults: in a program, in an authored prefill, and in the compiler."""

import importlib.util
import re
import shutil
import sys
from collections import defaultdict

import ml_dtypes  # noqa: F401 (safetensors reads bf16 through it)
import numpy as np
import pytest
from goldens import FOLDER
from safetensors.numpy import load_file

from lanec.ir import pipeline
from lanec.ir.passes.rewrite import rewrite
from lanec.lang.sources import BUNDLED
from lanec.tools.reference import Ends

pytestmark = pytest.mark.slow

LLAMA = ("--weights", FOLDER / "llama")
AGAINST = (*LLAMA, "--against", "transformers", "--target", "numpy")

# A line of a bundled program, what it becomes, the layer that is then wrong, and part of the line to blame.
FAULTS = [
    ("llama.step", "Dh ** -0.5", "Dh ** -0.45", "model.layers.0.self_attn", "y = attention("),
    ("nn.step", "rope(k, pos, freqs)", "rope(k, pos, freqs, true)", "model.layers.0.self_attn", "keys[pos] :="),
    ("nn.step", "rms_norm(x, eps) *", "rms_norm(x, eps / 2) *", "model.layers.0.input_layernorm", "eps / 2"),
    ("nn.step", "h = activation(", "h = gelu(", "model.layers.0.mlp", "h = gelu("),
    ("llama.step", "return x + gated_mlp", "return x - gated_mlp", "model.layers.0", "x - gated_mlp"),
    ("llama.step", "return head @", "return 1.01 * head @", "", "1.01 * head"),
]


class PlainLlama:
    """A stand-in for transformers: the golden Llama in NumPy, over all tokens at once and with heads first."""

    name = "transformers"

    def __init__(self, checkpoint, config, gives):
        self.weights = {name: x.astype("f4") for name, x in load_file(checkpoint.folder / "model.safetensors").items()}
        self.config = config

    def logits(self, tokens):
        self.ends, self.seen = defaultdict(lambda: Ends([], [])), []
        embedding = self.weights["model.embed_tokens.weight"]
        x = embedding[tokens]
        for i in range(self.config["num_hidden_layers"]):
            x = self.module(self.block, f"model.layers.{i}", x)
        return self.module(self.norm, "model.norm", x) @ embedding.T

    def layers(self, tokens):
        self.logits(tokens)
        self.ends["model.layers.0.self_attn.q_proj"].outputs[0] *= 2  # the same name, and another meaning
        return dict(self.ends)

    def watch(self, tokens, see):
        self.logits(tokens)
        for array in self.seen:
            see(array)

    def module(self, forward, path, x):
        y = forward(path, x)
        self.ends[path].inputs.append(x[None])
        self.ends[path].outputs.append(y[None])
        self.seen.append(y)
        return y

    def linear(self, path, x):
        return self.module(lambda path, x: x @ self.weights[f"{path}.weight"].T, path, x)

    def norm(self, path, x):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 0.01) * self.weights[f"{path}.weight"]

    def block(self, path, x):
        x = x + self.module(self.attention, f"{path}.self_attn", self.module(self.norm, f"{path}.input_layernorm", x))
        return x + self.module(self.mlp, f"{path}.mlp", self.module(self.norm, f"{path}.post_attention_layernorm", x))

    def mlp(self, path, x):
        gate = self.linear(f"{path}.gate_proj", x)
        return self.linear(f"{path}.down_proj", gate / (1 + np.exp(-gate)) * self.linear(f"{path}.up_proj", x))

    def attention(self, path, x):
        q, k, v = (self.linear(f"{path}.{name}_proj", x).reshape(len(x), -1, 8).swapaxes(0, 1) for name in "qkv")
        angle = np.tile(np.arange(len(x))[:, None] * 1e4 ** (-np.arange(4) / 4), 2)
        q, k = (z * np.cos(angle) + np.concatenate([-z[..., 4:], z[..., :4]], -1) * np.sin(angle) for z in (q, k))
        self.seen += [q, k]
        weights = np.tril(np.exp(q @ k.repeat(2, 0).swapaxes(1, 2) / 8**0.5))
        weights = np.triu(weights, 1 - (self.config.get("sliding_window") or len(x)))
        y = weights / weights.sum(-1, keepdims=True) @ v.repeat(2, 0)
        return self.linear(f"{path}.o_proj", y.swapaxes(0, 1).reshape(len(x), -1))


@pytest.fixture(params=["stand-in", "transformers"])
def reference(request, monkeypatch):
    if request.param == "stand-in":
        monkeypatch.setattr("lanec.tools.reference.Transformers", PlainLlama)
    elif not (importlib.util.find_spec("torch") and importlib.util.find_spec("transformers")):
        pytest.skip("the `verify` extra, with torch and transformers, is not installed")


def planted(folder, name, old, new):
    for path in BUNDLED.glob("*.step"):
        shutil.copy(path, folder)
    text = (folder / name).read_text()
    assert text.count(old) == 1
    (folder / name).write_text(text.replace(old, new))


def line_at(place):
    file, line = re.match(r"(.*?):(\d+)", place).groups()
    with open(file) as lines:
        return lines.readlines()[int(line) - 1]


def test_a_right_program_agrees_with_the_reference(cli, reference):
    result = cli.json("verify", "prefill", *AGAINST)
    assert (result["against"], result["tolerance"], result["mismatch"]) == ("transformers", 1e-4, None)
    assert len(result["checks"]) == 4 and all(0 < check["error"] < 1e-5 for check in result["checks"])


@pytest.mark.parametrize(("name", "old", "new", "path", "blamed"), FAULTS)
def test_a_fault_in_a_program_is_found(cli, reference, tmp_path, name, old, new, path, blamed):
    planted(tmp_path, name, old, new)
    found = cli.json("verify", tmp_path / "llama.step", *AGAINST, "-n", 12, status=1)["mismatch"]
    assert (found["cause"], found["path"]) == ("program", path)
    assert blamed in found["source"] and blamed in line_at(found["place"])
    assert found["position"] == ("self_attn" in path)  # with one key, attention cannot go wrong
    assert found["error"] > 1e-4


@pytest.mark.parametrize(
    ("window", "passed"),
    [("none", None), ("config.sliding_window + 1", None), ("config.sliding_window", "lowered to 12"), ("100", "past")],
)
def test_a_window_that_the_tokens_do_not_reach_is_exercised(cli, reference, tmp_path, window, passed):
    planted(tmp_path, "nn.step", "pos, scale = scale)", f"pos, scale = scale, window = {window})")
    config = ("--set", "model_type=mistral", "--set", "sliding_window=100", "--set", "max_position_embeddings=999")
    result = cli.json("verify", tmp_path / "llama.step", *AGAINST, *config, status=int(not passed))
    assert all(check["ok"] for check in result["checks"][:3])
    if passed:
        assert passed in result["checks"][-1]["name"]
    else:
        assert (result["mismatch"]["key"], result["mismatch"]["path"]) == ("sliding_window", "model.layers.0.self_attn")


def test_both_sets_of_longrope_factors_are_exercised(cli):
    result = cli.json("verify", "--weights", FOLDER / "phi3_short", "--target", "numpy")
    assert result["checks"][-1]["name"] == "prefill, `original_max_position_embeddings` lowered to 12"


def test_the_report_has_the_layer_the_line_and_the_size(cli, reference, tmp_path):
    planted(tmp_path, "nn.step", "rms_norm(x, eps) *", "1.25 * rms_norm(x, eps) *")
    report = cli("verify", tmp_path / "llama.step", *AGAINST, "-n", 12, status=1).out
    assert "They diverge in layer `model.layers.0.input_layernorm`, at position 0" in report
    assert "return 1.25 * rms_norm(x, eps) * weight" in report and "0.25 of its largest" in report


def test_the_cost_of_a_format_is_not_blamed_on_the_program(cli, reference):
    found = cli.json("verify", *AGAINST, "--quant", "q4_0", "--tolerance", 1e-3, "-n", 12, status=1)["mismatch"]
    assert found["cause"] == "rounding"


def test_an_authored_prefill_is_held_against_decode(cli, tmp_path):
    planted(tmp_path, "prefill.step", "pos + arange(T)", "pos + arange(T) // 2")
    result = cli.json("verify", tmp_path / "prefill.step", *LLAMA, "--target", "numpy", status=1)
    assert [check["name"] for check in result["checks"] if not check["ok"]] == ["authored prefill against decode"]
    assert result["mismatch"]["name"] == "model.layers.0.self_attn.keys"


def test_a_fault_in_the_compiler_is_found(cli, tmp_path, monkeypatch):
    def miscompile(graph, job):
        return rewrite(graph, lambda builder, op, old: builder.map("cos", *op.args) if op.label == "sin" else None)

    program = tmp_path / "wave.step"
    program.write_text("step decode(token, pos) {\n  x = token + arange(4) / 2\n  y = sin(x)\n  return y * 3\n}\n")
    arguments = ("verify", program, "--weights", "random", "--target", "cpu")
    assert cli.json(*arguments)["ok"]
    monkeypatch.setenv("LANEC_CACHE", str(tmp_path))
    monkeypatch.setattr(pipeline, "PIPELINE", (pipeline.each("fault", miscompile), *pipeline.PIPELINE))
    found = cli.json(*arguments, status=1)["mismatch"]
    assert (found["cause"], found["name"], found["source"]) == ("target", "y", "y = sin(x)")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--against", "transformer"], "did you mean `transformers`"),
        (["--reference", "x"], "goes with `--against transformers`"),
        (["--tolerance", "nan"], "`tolerance` cannot be"),
        (["--against", "transformers", "--weights", "random", "--config", FOLDER / "llama"], "`--reference`"),
    ],
)
def test_a_mistake_gets_a_message(cli, flags, words):
    assert words in cli.refuses("verify", *LLAMA, *flags)


def test_without_torch_the_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "lanec[verify]" in cli.refuses("verify", *AGAINST)
