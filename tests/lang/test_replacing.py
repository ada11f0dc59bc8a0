"""`replace`, `instance`, and the report of unused definitions."""

import json

import numpy as np
import pytest
from goldens import FOLDER, expected
from lifting import interpreted, lift_text

import lanec
from lanec.base.errors import Notice
from lanec.cli import main
from lanec.tools.outline import outline

LIBRARY = """
layer scale(name, x, by = 2, shift = by + 1) {
  tensor weight[]
  return x * weight * by + shift
}
fn apply(f, name, x) { return f(name, x, by = 10) }
fn double(x) { return 2 * x }
step s(x: f32) { return scale("a", x), apply(scale, "b", x), double(x), exp(x - 1), softmax([x, x])[0] }
"""
WEIGHTS = {name: np.float32(x) for name, x in {"a.weight": 1, "b.weight": 3, "a.own": 7, "a.inner.weight": 5}.items()}
UNCHANGED = {"a": 5, "b": 41, "double": 2, "exp": 1, "softmax": 0.5}


@pytest.mark.parametrize(
    ("text", "changed"),
    [
        ("replace layer scale(name, x) { return -scale(name, x) }", {"a": -5, "b": -41}),
        ("replace fn scale(x) { return scale(x = 2 * x) }", {"a": 7, "b": 71}),
        ("replace layer scale(name, shift) { return shift }", {"a": 3, "b": 11}),
        ("replace layer scale(name, by = 4) { return by }", {"a": 4, "b": 10}),
        ('replace layer scale(name) in "b" { return scale(by = 1) }', {"b": 5}),
        ('replace layer scale(name) in "a" {\ntensor own[]\nreturn own + scale() }', {"a": 12}),
        ('replace layer scale(name, x) in "a" { return scale("inner", x) }', {"a": 13}),
        ('fn f(n) { return scale(n) }\nreplace layer scale(name) in "[b-z]" { return f(name) + 1 }', {"b": 42}),
        ('for n, k in [["a", 1], ["b", 2]] { replace layer scale(name) in n { return k } }', {"a": 1, "b": 2}),
        (
            'replace layer scale(name) { return scale() + 1 }\nreplace layer scale(name) in "a" { return 2 * scale() }',
            {"a": 12, "b": 42},
        ),
        ("replace fn double(x) { return double(double(x)) }", {"double": 4}),
        ("replace fn exp(x) { return x + 9 }", {"exp": 9}),
        ("replace fn softmax(x, axis) { return softmax() + axis }", {"softmax": -0.5}),
        ("replace, instance = 1, 2\nreplace fn double() { return replace + instance }", {"double": 3}),
    ],
)
def test_a_replacement_takes_the_calls_of_a_used_file(tmp_path, text, changed):
    (tmp_path / "library.step").write_text(LIBRARY)
    run = interpreted(lift_text(tmp_path, f'use "library.step"\n{text}').graphs, WEIGHTS)
    assert dict(zip(UNCHANGED, run("s", [1.0]), strict=True)) == UNCHANGED | changed


def weights_of(golden):
    return {source.key: np.array(source.values()) for source in outline(weights=FOLDER / golden).sources.values()}


def lane_for(folder, text, golden, weights=None, **options):
    (folder / "main.step").write_text(text)
    config = json.loads((FOLDER / golden / "config.json").read_text())
    options = {"target": "numpy", "cache": "f32", "context": 48, "threads": 1} | options
    return lanec.compile(folder / "main.step", weights=weights or FOLDER / golden, config=config, **options)


@pytest.mark.parametrize(("golden", "mlp"), [("llama", "gated_mlp"), ("qwen3", "mlp")])
def test_halving_one_mlp_of_a_bundled_model_is_halving_its_last_matrix(tmp_path, golden, mlp):
    tokens, logits = expected(golden)
    use = f'use "{golden}.step"\n'
    text = use + f'replace layer {mlp}(name, x) in "model.layers.1" {{ return 0.5 * {mlp}(name, x) }}'
    found = lane_for(tmp_path, text, golden).sequence().prefill(tokens[:4], all_logits=True)
    weights = weights_of(golden)
    weights["model.layers.1.mlp.down_proj.weight"] /= 2
    wanted = lane_for(tmp_path, use, golden, weights).sequence().prefill(tokens[:4], all_logits=True)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert abs(found - logits[:4]).max() > 0.01


def test_a_plain_redefinition_keeps_to_later_code_and_gives_a_notice(tmp_path):
    tokens, logits = expected("llama")
    with pytest.warns(Notice, match=r"main.step:2: nothing uses this `rms`.*`replace layer rms"):
        lane = lane_for(tmp_path, 'use "llama.step"\nlayer rms(name, x, eps) { return x }', "llama")
    np.testing.assert_allclose(lane.sequence().prefill(tokens[:2]), logits[1], atol=1e-4)


def test_unused_definitions(tmp_path, capsys):
    text = """step decode(token, pos) { return token }
use "llama.step"
eps = 0.1
fn helper(x) { return x }
fn idle(x) { return helper(x) }
rate, _spare, speech_scheme = 2.5, 1, "whisper"
total = 0
for i in range(3) { total = total + i }
step other(x) {
  tensor forgotten[3]
  return x * rate * total
}
"""
    (tmp_path / "main.step").write_text(text)
    main(["check", str(tmp_path / "main.step"), "--config", str(FOLDER / "llama"), "--json"])
    out, err = capsys.readouterr()
    found = [(x["place"].rpartition(":")[2], x["name"]) for x in json.loads(out)["unused"]]
    assert found == [("1", "decode"), ("3", "eps"), ("4", "helper"), ("5", "idle"), ("10", "forgotten")]
    assert err.count("nothing uses") == 1 and "this `eps`" in err


LOOPED = """use "llama.step"
step decode(token, pos) {
  x = embed[token]
  for r in range(2) {
    instance "pass{r}" {
      for i in range(2) { x = block("model.layers.{i}", x, pos) }
    }
  }
  return head @ rms("model.norm", x, eps)
}
"""


@pytest.mark.parametrize("target", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_looped_model_is_a_deeper_one_with_the_same_weights_again(tmp_path, target):
    tokens = expected("llama")[0][:6]
    weights = weights_of("llama")
    again = {k.replace("s.0.", "s.2.").replace("s.1.", "s.3."): x for k, x in weights.items()}
    deeper = 'use "llama.step"\n' + LOOPED.partition("\n")[2].replace('instance "pass{r}"', "if true")
    unrolled = lane_for(tmp_path, deeper.replace("layers.{i}", "layers.{2 * r + i}"), "llama", weights | again)
    reference = unrolled.sequence()
    wanted = reference.prefill(tokens, all_logits=True)

    lane = lane_for(tmp_path, LOOPED, "llama", target=target, capture=["pass*.1.return"], lora_rank=2)
    seq = lane.sequence()
    np.testing.assert_allclose(seq.prefill(tokens[:5], all_logits=True), wanted[:5], atol=1e-4)
    assert sorted(seq.captured) == ["pass0.model.layers.1.return", "pass1.model.layers.1.return"]
    keys = seq.state["pass1.model.layers.0.self_attn.keys"][:5]
    np.testing.assert_allclose(keys, reference.state["model.layers.2.self_attn.keys"][:5], atol=1e-4)
    assert len([name for name in seq.state if "layers.0.self_attn.q_proj" in name]) == 2  # one pair of LoRA factors
    seq.save(tmp_path / "saved")
    np.testing.assert_allclose(lane.restore(tmp_path / "saved").decode(tokens[5]), wanted[5], atol=1e-4)


def test_a_replacement_can_loop_the_original(tmp_path):
    loop = 'for r in range(2) { instance "pass{r}" { x = block(name, x) } }'
    text = f'use "llama.step"\nreplace layer block(name, x) in "*.1" {{\n{loop}\nreturn x\n}}'
    keys = [name for name in lane_for(tmp_path, text, "llama").sequence().state if name.endswith("keys")]
    assert keys == [f"{x}.self_attn.keys" for x in ("model.layers.0", "pass0.model.layers.1", "pass1.model.layers.1")]


def test_instances_share_weights_and_the_state_that_they_only_read(tmp_path):
    text = """
layer memory(name, value = none) {
  tensor kept[]
  if value != none { kept := value }
  return kept
}
layer count(name) {
  tensor by[]
  tensor n[] from "start"
  n := n + by + memory("m")
  return n
}
layer fill(name) { memory("m", 100) }
step encode() { fill("c") }
step s() {
  instance "a" { x = count("c") }
  instance "b" { instance "c" { y = count("c") } }
  return x, y, count("c")
}
"""
    graphs = lift_text(tmp_path, text).graphs
    assert {x.name for x in graphs["s"].declared} == {"c.by", "c.m.kept", "a.c.n", "b.c.c.n", "c.n"}
    run = interpreted(graphs, {"c.by": np.array(2, np.float32), "c.start": np.array(1, np.float32)})
    run("encode")
    assert run("s") == [103] * 3 and run("s") == [205] * 3
