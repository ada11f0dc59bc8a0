"""`verify` against a user's own torch module, whose names are not the program's."""

import runpy
import sys
from pathlib import Path

import pytest
from goldens import EVERYTHING, FOLDER, golden_config

import lanec
from lanec.lang.sources import BUNDLED
from lanec.tools.user_code import Config

torch = pytest.importorskip("torch", reason="the `torch` extra is not installed")
pytestmark = pytest.mark.slow

FILE, CONFIG = Path(__file__).parent / "own_models" / "net.py", golden_config("llama")
NET = runpy.run_path(str(FILE))
RENAME = [x for old, new in NET["NAMES"].items() for x in ("--rename", f"{old}={new}")]
QUICK = ("--target", "numpy", "-n", 5)
STORED = ("--weights", FOLDER / "llama", *QUICK)

# A line of a bundled program, what it becomes, the layer that is then wrong, and part of the line to blame.
FAULTS = [
    ("Dh ** -0.5", "Dh ** -0.45", "model.layers.0.self_attn", "y = attention("),
    ("rope(k, pos, freqs)", "rope(k, pos, freqs, true)", "model.layers.0.self_attn", "keys[pos] :="),
    (
        'layernorm", x, eps)\n  return',
        'layernorm", x, eps / 2)\n  return',
        "model.layers.0.post_attention_layernorm",
        "rms_norm(",
    ),
    ("h = activation(", "h = gelu(", "model.layers.0.mlp", "h = gelu("),
    (
        "return x + gated_mlp",
        'return x + (1.1 if name == "model.layers.1" else 1) * gated_mlp',
        "model.layers.1",
        "1.1 if",
    ),
    ("return head @", "return 1.01 * head @", "", "1.01 * head"),
]


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def planted(folder, old, new):
    texts = {name: (BUNDLED / name).read_text() for name in ("llama.step", "nn.step")}
    assert sum(text.count(old) for text in texts.values()) == 1
    for name, text in texts.items():
        (folder / name).write_text(text.replace(old, new))
    return folder / "llama.step"


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("Net", (*STORED, *RENAME)),
        ("LastOnly", ("--weights", "random", "--config", FOLDER / "llama", *QUICK, *RENAME)),
        ("Looping", ("--config", FOLDER / "llama", *QUICK, *RENAME)),
        ("loaded", (*STORED, "--set", f"folder={FOLDER / 'llama'}")),
    ],
)
def test_a_right_program_agrees(cli, name, flags):
    result = cli.json("verify", "--against", f"{FILE}:{name}", *flags)
    assert (result["against"], result["tolerance"], result["mismatch"]) == (f"{FILE}:{name}", 1e-4, None)
    assert all(0 < check["error"] < 1e-5 for check in result["checks"])


@pytest.mark.parametrize(
    ("kind", "old", "new", "path", "blamed"),
    [(kind, *x) for at, kind in enumerate(["Net", "Looping"]) for x in (FAULTS if EVERYTHING else FAULTS[at::2])],
)
def test_a_fault_is_found_with_no_names_in_common(cli, monkeypatch, tmp_path, kind, old, new, path, blamed):
    monkeypatch.chdir(FILE.parent.parent)
    flags = ("--against", "own_models.net:loaded", "--set", f"folder={FOLDER / 'llama'}", "--set", f"kind={kind}")
    found = cli.json("verify", planted(tmp_path, old, new), *flags, *STORED, status=1)["mismatch"]
    assert (found["cause"], found["path"]) == ("program", path) and blamed in found["source"]


def test_from_python_the_module_gives_its_weights_and_config_and_stays_as_it_is(tmp_path):
    module, options = NET["Net"](Config(CONFIG)).bfloat16(), {"rename": NET["NAMES"], "target": "numpy", "length": 8}
    before = module.tok.weight.clone()
    assert lanec.verify(against=module, **options)["ok"]
    assert lanec.verify(against=module, weights=FOLDER / "llama", **options)["ok"]
    found = lanec.verify(planted(tmp_path, "h = activation(", "h = gelu("), against=module, **options)["mismatch"]
    assert found["path"] == "model.layers.0.mlp" and "h = gelu(" in found["source"]
    assert module.training and module.tok.weight.dtype == torch.bfloat16 and module.tok.weight.equal(before)
    torch.nn.init.zeros_(module.blocks[0].ffn.down.weight)
    with pytest.warns(lanec.Notice, match="all zeros: .*0.mlp.down_proj"):
        lanec.verify(against=module, **options)


def test_a_recurrence_with_no_submodules():
    class Smooth(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.embed, self.mix = (torch.nn.Parameter(torch.randn(n, width)) for n in (11, width))

        def forward(self, ids):
            average, rows = 0, []
            for x in self.embed[ids[0]]:
                average = 0.9 * average + torch.tanh(self.mix @ x)
                rows.append(self.embed @ (x * torch.sigmoid(average)))
            return {"logits": torch.stack(rows)}

    program = """
    tensor embed[11, config.width]
    tensor mix[config.width, config.width]
    tensor average[config.width]
    step decode(token, pos) {
      x = embed[token]
      new = tanh(mix @ x)
      average := 0.9 * average + new
      gate = sigmoid(average)
      return embed @ (x * gate)
    }"""
    options = {"against": Smooth, "config": {"width": 6}, "target": "numpy", "length": 8}
    assert lanec.verify(program, **options)["ok"]
    for old, new in (("tanh(", "sin("), ("0.9", "0.8"), ("sigmoid(", "silu(")):
        assert new in lanec.verify(program.replace(old, new), **options)["mismatch"]["source"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([FILE], "names no class or function"),
        (["nowhere.py:Net"], "there is no file nowhere.py"),
        (["no_such_package:Net"], "No module named 'no_such_package'"),
        ([f"{FILE}:Nett"], "did you mean `Net`"),
        ([f"{FILE}:NAMES"], "gives dict, not a `torch.nn.Module`"),
        ([f"{FILE}:loaded"], "takes `folder`, which is no key of the config"),
        ([f"{FILE}:Net"], "`--rename OLD=NEW`"),
        ([f"{FILE}:Net", "--rename", "block=layers"], "has `block` in its name"),
        ([f"{FILE}:Net", "--rename", "q=k"], "renamed to one name"),
        ([f"{FILE}:Net", "--rename", "q"], "is not OLD=NEW"),
        ([f"{FILE}:Broken", *RENAME], f"failed at {FILE}:"),
        (["interpreter", "--rename", "a=b"], "goes with a module of your own"),
    ],
)
def test_a_mistake_gets_a_message(cli, flags, words):
    assert words in cli.refuses("verify", *STORED, "--against", *flags)
