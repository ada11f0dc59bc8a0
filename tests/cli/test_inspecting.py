"""check, graph, explain and diff, none of which runs a model."""

import shutil
from xml.etree import ElementTree

import pytest
from goldens import FOLDER

import lanec

LLAMA = ("--weights", FOLDER / "llama")
COUNTER = "step decode(token, pos) {\n  tensor total[2]\n  total := total + token * 3\n  return total\n}\n"


@pytest.fixture
def program(tmp_path):
    def write(text, name="mine.step"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


def drawn(cli, folder, *arguments):
    cli("graph", *arguments, "--svg", folder / "graph.svg")
    return [text.text for text in ElementTree.parse(folder / "graph.svg").findall(".//{*}text")]


def test_check_needs_no_weights(cli, program):
    step = cli.json("check", program(COUNTER))["steps"]["decode"]
    assert (step["signature"], step["state"], step["caches"]) == ("decode(token: i32[], pos: i32[]) -> f32[2]", 1, 0)
    assert "mine.step:4:10" in cli.refuses("check", program(COUNTER.replace("return total", "return totl")))


def test_check_binds_weights_and_lists_defaults(cli):
    result = cli.json("check", *LLAMA)
    assert result["weights"] == {"tensors": 20, "count": 67 * 32 + 2 * (32 * 96 + 3 * 32 * 48 + 64) + 32}
    assert ("config.head_dim", 8) in [(x["key"], x["value"]) for x in result["defaults"]]
    assert "is [48, 32]" in cli.refuses("check", *LLAMA, "--set", "intermediate_size=50")
    assert "never reads" in cli("check", *LLAMA, "--set", "num_hidden_layers=1").err


def test_a_folder_with_only_a_config_can_be_inspected(cli, tmp_path):
    shutil.copy(FOLDER / "llama" / "config.json", tmp_path)
    assert cli.json("check", "--weights", tmp_path)["steps"] == cli.json("check", *LLAMA)["steps"]


def test_set_is_laid_over_config(cli):
    flags = ("--config", '{"num_hidden_layers": 5}', "--set", "num_hidden_layers=3", "--set", "mlp_bias=False")
    result = cli.json("graph", "--weights", FOLDER / "llama", *flags)
    assert len(result["caches"]) == 6
    assert not [x for x in result["tensors"] if x["name"].endswith("bias")]


def test_graph_lists_roles_and_caches(cli):
    text = cli("graph", *LLAMA).out
    rows = [line.split()[:3] for line in text.splitlines()]
    assert ["state", "(cache)", "model.layers.1.self_attn.keys"] in rows
    assert ["parameter", "token", "i32[]"] in rows
    assert cli.json("graph", "prefill", *LLAMA, "--step", "prefill")["signature"].startswith("prefill(tokens: i32[T]")
    assert "did you mean `decode`" in cli.refuses("graph", *LLAMA, "--step", "decod")


def test_a_drawing_shows_repeated_layers_once(cli, tmp_path):
    few, many = (drawn(cli, tmp_path, *LLAMA, "--set", f"num_hidden_layers={depth}") for depth in (3, 30))
    assert len(few) == len(many)
    assert "model.layers.{0…29} ×30" in many
    assert "self_attn.keys [64, 2, 8] · cache" in many


def test_a_hybrid_is_drawn_in_the_order_of_a_layer(cli, tmp_path):
    texts = drawn(cli, tmp_path, "--weights", FOLDER / "qwen3_next")
    parts = ["input_layernorm", "linear_attn", "self_attn", "post_attention_layernorm", "model.norm"]
    assert parts == sorted(parts, key=lambda part: next(i for i, text in enumerate(texts) if part in text))


def test_names_stay_text_in_a_drawing(cli, program, tmp_path):
    text = "layer f(name, x) {\n  tensor w[2]\n  return w * x # <!--\n}\nstep decode(t, p) { return f('<a>&', t) }"
    assert "<a>&.w [2]" in drawn(cli, tmp_path, program(text))
    assert "cannot write" in cli.refuses("graph", *LLAMA, "--svg", tmp_path / "absent" / "graph.svg")


def test_explain_shows_passes_waves_and_memory(cli):
    result = cli.json("explain", *LLAMA, "--target", "cpu")
    passes = {each["name"]: each for each in result["passes"]}
    assert set(lanec.PASSES) <= set(passes)
    assert any(note["path"].endswith("k_proj") and "nn.step:" in note["place"] for note in passes["pack"]["notes"])
    step = result["steps"]["decode"]
    assert sorted(index for wave in step["schedule"] for index in wave["waves"]) == list(range(step["waves"]))
    assert result["memory"]["weights"] == {
        "bf16_12": 1.5 * (67 * 32 + 2 * (32 * 96 + 3 * 32 * 48)) + 4 * 515
    }  # headers
    assert {state["stored"] for state in result["state"]} == {"paged"}


def test_explain_lists_every_near_miss_and_on_request_every_match(cli):
    brief, whole = (cli("explain", *LLAMA, "--target", "cpu", *flags).out for flags in ([], ["--all"]))
    assert "which `--all` lists" in brief and "which `--all` lists" not in whole
    assert brief.count("\n  matched") < whole.count("\n  matched")
    assert brief.count("\n  missed") == whole.count("\n  missed") > 0


def test_explain_counts_tasks_only_when_given_threads(cli):
    flags = ("explain", *LLAMA, "--target", "cpu")
    assert "parallelism" not in cli.json(*flags)
    text = cli(*flags, "--threads", 16, "--depth", 9).out
    assert "Threads: 16, at position 9." in text and "Sharing decode, 9 tokens of a prompt: at most" in text


def test_explain_prints_the_steps_after_a_pass(cli):
    flags = ("explain", *LLAMA, "--target", "cpu", "--after")
    assert "= matvec(" in cli(*flags, "common").out and "= product(" in cli(*flags, "products").out
    assert "matmul over" in cli.json(*flags, "chains")["steps"]["decode"]
    assert "did you mean `chains`" in cli.refuses(*flags, "chain")
    assert "leave out" in cli.refuses(*flags, "chains", "--all")
    assert "no passes" in cli.refuses("explain", *LLAMA, "--target", "numpy", "--after", "fold")


def test_a_pass_can_be_switched_off(cli):
    on, off = (cli.json("explain", *LLAMA, "--target", "cpu", *x) for x in ([], ["--without", "pack,epilogues"]))
    assert {each["name"] for each in off["passes"] if not each["on"]} == {"pack", "epilogues"}
    assert off["steps"]["decode"]["launches"] > on["steps"]["decode"]["launches"]
    assert "did you mean `pack`" in cli.refuses("explain", *LLAMA, "--without", "pakc")


def test_emit_writes_source_and_binaries(cli, program, tmp_path):
    folder = tmp_path / "out"
    code = cli.json("explain", program(COUNTER), "--target", "cpu", "--emit", folder)["code"]
    assert sorted(path.name for path in folder.iterdir()) == code["files"]
    assert {"kernels.c", "kernels.so"} <= set(code["files"])
    assert "has no code" in cli.refuses("explain", *LLAMA, "--target", "numpy", "--emit", folder)


def test_explain_builds_for_a_gpu_that_is_not_there(cli, program, tmp_path):
    pytest.importorskip("cuda.bindings", reason="the `cuda` extra is not installed")
    flags = ("--target", "cuda", "--arch", "sm_80", "--emit", tmp_path / "out")
    assert "registers" in cli("explain", program(COUNTER), *flags).out
    assert [path for path in (tmp_path / "out").iterdir() if path.suffix == ".cubin"]


def test_diff_sees_which_value_a_score_function_returns(cli, program):
    text = "fn f(s, h, i, j) {{\n a, b = -s, exp(s)\n return {} }}\n"
    text += "step s(q[1, 4]: f32) {{ return attention(q, q[none], q[none], score = f) }}"
    assert cli.json("diff", program(text.format("a")), program(text.format("b"), "other.step"))["first_op"]


def test_diff_ignores_names_and_sees_a_changed_number(cli, program):
    first = program(COUNTER)
    assert cli.json("diff", first, program("# moved\n" + COUNTER, "moved.step"))["same"]
    result = cli.json("diff", first, program(COUNTER.replace("* 3", "* 4"), "other.step"))
    assert not result["same"] and not result["ops"]
    assert "other.step:3" in result["first_op"][0]["second"]
    assert "nothing to compare" in cli.refuses("diff", first)


def test_diff_of_checkpoints_configs_and_targets(cli):
    result = cli.json("diff", FOLDER / "llama", FOLDER / "qwen3")
    added = {x["name"] for x in result["tensors"] if x["change"] == "added"}
    assert added == {f"model.layers.{{0..1}}.self_attn.{name}_norm.weight" for name in "qk"}
    text = cli("diff", "--config", FOLDER / "llama", "--other-set", "num_key_value_heads=1").out
    assert "f32[64, 2, 8] cache → f32[64, 1, 8] cache" in text
    result = cli.json("diff", *LLAMA, "--target", "cpu", "--other-target", "numpy")
    assert [(x["first"], x["second"]) for x in result["options"]] == [("cpu", "numpy")] and not result["ops"]
