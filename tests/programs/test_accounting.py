"""A bundled program computes all of a checkpoint, or refuses it by name. A user's own program is not held to that."""

import json
import warnings

import numpy as np
import pytest
import swept
from goldens import CONTEXT, expected
from safetensors.numpy import save_file

import lanec
from lanec.lang.sources import BUNDLED, MODEL_TYPE
from lanec.weights.checkpoint import open_checkpoint
from lanec.weights.text_files import bundled

TOKENS = 9
ONES = np.ones(32, "f")


def weights_of(case):
    return {name: np.array(x.values()) for name, x in open_checkpoint(swept.CHECKPOINTS[case]).tensors.items()}


@pytest.fixture
def stored(tmp_path):
    """A golden, with some keys changed and some tensors added; or with `weights` in place of its own."""

    def stored(case, changes={}, tensors={}, weights=None):  # noqa: B006
        (tmp_path / "config.json").write_text(json.dumps(swept.changed(swept.config_of(case), changes)))
        save_file((weights or weights_of(case)) | tensors, tmp_path / "model.safetensors")
        return tmp_path

    return stored


def compiled(weights, program=None, context=CONTEXT, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lanec.Notice)
        return lanec.compile(program, weights=weights, target="numpy", cache="f32", context=context, **options)


def check(case, weights, program=None, **options):
    tokens, logits = expected(case)
    ours = compiled(weights, program, **options).sequence().prefill(tokens[:TOKENS], all_logits=True)
    np.testing.assert_allclose(ours, logits[:TOKENS], rtol=0, atol=1e-4)


def test_each_model_type_has_its_facts():
    served = {kind for path in BUNDLED.glob("*.step") for kind in MODEL_TYPE.findall(path.read_text())}
    assert set(bundled("checkpoints.json")["model_types"]) == served


@pytest.mark.parametrize(
    ("case", "program", "changes", "words"),
    [
        ("llama", None, {"is_causal": False}, "`is_causal` is false"),
        ("qwen3_5", None, {"text_config.is_causal": False}, "`is_causal` is false"),
        ("bert", None, {"is_causal": True}, "`is_causal` is true"),
        ("llama", None, {"architectures": ["LlamaBidirectionalModel"]}, "has `LlamaBidirectionalModel`"),
        ("qwen2", None, {"architectures": ["Qwen2ForRewardModel"]}, "has `Qwen2ForRewardModel`"),
        ("bert", None, {"architectures": ["BertForTokenClassification"]}, "has `BertForTokenClassification`"),
        ("llama", None, {"quantization_config": {"quant_method": "bitnet"}}, "`quantization_config`"),
        ("llama", None, {"tie_word_embeddings": swept.ABSENT}, "set `tie_word_embeddings=true`"),
        ("llama", "llama", {"model_type": "granite"}, "`model_type` is `granite`"),
        ("llama", "prefill", {"model_type": "smollm3"}, "`prefill.step` is for `llama`"),
        ("qwen3_5_moe", "qwen3_5_vision", {}, "`model_type` is `qwen3_5_moe`"),
        ("mistral_window", "llama", {}, "`sliding_window` of 7"),
        ("gemma4_text", None, {"per_layer_config": {"0": {"sliding_window": 3}}}, "`per_layer_config`"),
        ("mistral3", None, {"text_config.model_type": "mistral4"}, "model type `mistral4`"),
    ],
)
def test_another_kind_of_checkpoint_is_refused_by_name(stored, case, program, changes, words):
    with pytest.raises(lanec.Error, match=words):
        compiled(stored(case, changes), program)


@pytest.mark.parametrize(
    ("case", "program", "changes"),
    [
        ("mistral", "llama", {}),
        ("mistral", "decode", {"sliding_window": 4096}),
        ("llama", "mistral", {}),
        ("llama", "llama", {"model_type": swept.ABSENT}),
        ("llama", None, {"architectures": ["LLaMAForCausalLM"], "is_causal": True, "type": "chat", "factor": 3}),
    ],
)
def test_a_checkpoint_that_computes_the_same_runs(stored, case, program, changes):
    check(case, stored(case, changes), program)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("llama", "model.layers.1.self_attn.o_proj.bias"),
        ("llama", "lm_head.bias"),
        ("llama", "score.weight"),
        ("llama", "model.layers.2.input_layernorm.weight"),
        ("llama", "model.visual.merger.norm.weight"),
        ("deepseek_v3", "model.layers.3.input_layernorm.weight"),
        ("bert", "classifier.weight"),
        ("t5", "decoder.embed_tokens.weight"),
    ],
)
def test_a_tensor_that_may_matter_is_refused_by_name(stored, case, name):
    with pytest.raises(lanec.Error, match=f"does not read: {name}\n"):
        compiled(stored(case, tensors={name: ONES}))


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.self_attn.k_scale"]),
        ("deepseek_v3", ["model.layers.2.eh_proj.weight", "model.layers.2.input_layernorm.weight"]),
        ("glm4_moe", ["model.layers.2.eh_proj.weight", "model.layers.2.shared_head.head.weight"]),
        ("nemotron_h_moe", ["mtp.layers.0.eh_proj.weight"]),
        ("gemma4", ["model.language_model.layers.4.self_attn.k_proj.weight", "model.audio_tower.output_proj.bias"]),
        ("qwen3_5", ["mtp.fc.weight", "model.visual.merger.norm.weight"]),
    ],
)
def test_harmless_tensors_stop_nothing(stored, case, names):
    check(case, stored(case, tensors=dict.fromkeys(names, ONES)))


def test_gemma_4_embeds_the_tokens_of_other_media_as_padding(stored):
    lane = compiled(stored("gemma4", {"audio_token_id": 9}))
    np.testing.assert_array_equal(lane.sequence().prefill([3, 9, 5]), lane.sequence().prefill([3, 0, 5]))


def test_a_head_is_harmless_under_an_embedder(stored):
    folder = stored("bert", {"architectures": ["BertForTokenClassification"]}, {"classifier.bias": ONES})
    assert "embed" in compiled(folder, config={"pooling.mode": "mean"}).steps


def test_copies_of_the_embedding_and_pretraining_heads_stop_nothing(stored):
    copies = dict.fromkeys(["encoder.embed_tokens.weight", "lm_head.weight"], weights_of("t5")["shared.weight"])
    for case, tensors in [("t5", copies), ("bert", {"cls.predictions.bias": ONES})]:
        usual = swept.our_result(case, swept.CHECKPOINTS[case])
        np.testing.assert_array_equal(swept.our_result(case, stored(case, tensors=tensors)), usual)


@pytest.mark.parametrize(
    ("case", "key"),
    [
        ("llama", "num_hidden_layers"),
        ("gpt2", "n_layer"),
        ("qwen3_5", "text_config.num_hidden_layers"),
        ("nemotron_h", "num_hidden_layers"),
    ],
)
def test_only_the_user_can_cut_layers_off(stored, case, key):
    with pytest.warns(lanec.Notice, match=r"never reads these weights: \S+\.1\."):
        lanec.compile(weights=swept.CHECKPOINTS[case], config={key: 1}, target="numpy")
    with pytest.raises(lanec.Error, match=r"does not read: \S+\.1\."):
        compiled(stored(case, {key: 1}))


def test_a_program_of_your_own_is_its_own_definition(stored, tmp_path):
    (program := tmp_path / "mine.step").write_text('use "llama.step"')
    folder = stored("llama", {"model_type": "mine", "architectures": ["Mine"]}, {"score.weight": ONES})
    with pytest.warns(lanec.Notice, match=r"never reads these weights: score\.weight$"):
        lanec.compile(program, weights=folder, target="numpy")
    check("llama", folder, program)


@pytest.mark.parametrize("own", [False, True])
def test_an_unread_scale_is_refused_whoever_wrote_the_program(stored, tmp_path, own):
    (program := tmp_path / "mine.step").write_text('use "llama.step"')
    for name in ("blk.0.ffn_down.scale", "blk.1.attn_q.scale"):
        with pytest.raises(lanec.Error, match=f"does not read `{name}`"):
            compiled(swept.gguf_with(tmp_path / "a.gguf", "llama", {name: [1]}), program if own else None)
    name = "model.layers.0.mlp.up_proj.weight_scale_2"
    with pytest.raises(lanec.Error, match=f"does not read `{name}`"):
        compiled(stored("llama", tensors={name: ONES}), program if own else None)


@pytest.mark.parametrize(("key", "value"), [("attention.causal", False), ("pooling_type", 4)])
def test_a_gguf_of_another_kind_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(lanec.Error, match=f"`qwen3.{key}` is {json.dumps(value)}"):
        compiled(swept.gguf_with(tmp_path / "a.gguf", "qwen3", {"{arch}." + key: value}))


def test_a_gguf_with_a_layer_for_multi_token_prediction(tmp_path):
    changes = {"{arch}.block_count": 3, "{arch}.nextn_predict_layers": 1}
    changes |= {"blk.2.nextn.eh_proj.weight": [32, 64], "blk.2.attn_norm.weight": [32]}
    check("qwen3_5", swept.gguf_with(tmp_path / "a.gguf", "qwen3_5", changes))


@pytest.mark.parametrize(
    ("case", "window"),
    [("mistral_window", 4096), ("qwen2_window", 4096), ("gemma2", 4096), ("gemma3", 4096), ("gpt_oss", 128)],
)
def test_a_window_that_is_left_out_is_the_usual_one(case, window):
    """The sweep's few tokens never reach it."""
    config = swept.changed(swept.config_of(case), {"sliding_window": swept.ABSENT})
    ops = lanec.lift(None, config, context=8192)["decode"].ops
    assert {op.attrs["window"] for op in ops if op.kind == "attention"} - {None} == {window}


def in_the_other_layout(weights):
    """Numbered experts fused, or fused ones numbered, as `save_original_format` chooses."""
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.0.gate_proj.weight"))]:
        path = name[: name.index("experts.")] + "experts."
        if name.endswith("gate_up_proj"):
            stacks = *np.split(weights.pop(name), 2, axis=1), weights.pop(path + "down_proj")
            for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
                weights |= {f"{path}{number}.{part}_proj.weight": x.copy() for number, x in enumerate(stack)}
        else:
            count = sum(other.startswith(path) for other in weights) // 3
            gate, up, down = (
                np.stack([weights.pop(f"{path}{number}.{part}_proj.weight") for number in range(count)])
                for part in ("gate", "up", "down")
            )
            weights |= {path + "gate_up_proj": np.concatenate([gate, up], axis=1), path + "down_proj": down}
    renamed = {"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}
    for old, new in (renamed | {"router.layer.": "router."}).items():
        weights = {name.replace(old, new): x for name, x in weights.items()}
    return weights


@pytest.mark.parametrize(
    "case",
    ["qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text", "deepseek_v3", "jamba", "granitemoe"],
)
def test_experts_load_numbered_or_fused(stored, case):
    weights = in_the_other_layout(weights_of(case))
    assert weights.keys() != weights_of(case).keys()
    check(case, stored(case, weights=weights))


@pytest.mark.parametrize("case", ["mixtral", "kimi_linear"])
def test_tensors_load_under_the_names_of_transformers_own_modules(stored, case):
    renamed = {".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}
    renamed |= {f"attn.{name}": f"attn.forget_gate.{name}" for name in ("f_", "A_log", "dt_bias")}
    weights = weights_of(case)
    for old, new in renamed.items():
        weights = {name.replace(old, new): x for name, x in weights.items()}
    for name in [name for name in weights if "q_conv1d" in name]:
        parts = [weights.pop(name.replace("q_conv1d", f"{part}_conv1d")) for part in "qkv"]
        weights[name.replace("q_conv1d", "conv1d")] = np.concatenate(parts)
    check(case, stored(case, weights=in_the_other_layout(weights)))


def test_convolutions_of_different_shapes_are_not_joined(stored):
    tensors = {"model.layers.0.self_attn.k_conv1d.weight": np.ones((32, 1, 3), "f")}
    with pytest.raises(lanec.Error, match=r"k_conv1d.* not matrices of one width"):
        compiled(stored("kimi_linear", tensors=tensors))


def test_a_program_can_read_numbered_experts_as_fused_ones(tmp_path):
    text = (BUNDLED / "qwen3_5_moe.step").read_text().replace("has_shared = true", "has_shared = true, fused = true")
    (program := tmp_path / "fused.step").write_text(text)
    check("qwen3_5_moe_text", swept.CHECKPOINTS["qwen3_5_moe_text"], program)


@pytest.mark.parametrize("case", ["llama_yarn", "gemma3", "jamba", "deepseek_v3", "bert", "t5", "qwen3_5_vision"])
def test_sizes_written_as_floats(case, tmp_path):
    config = json.loads(json.dumps(swept.config_of(case)), parse_int=float)
    usual = swept.our_result(case, swept.CHECKPOINTS[case])
    np.testing.assert_array_equal(swept.our_result(case, swept.folder_with(tmp_path, config, case)), usual)


def test_a_saved_sequence_tells_a_key_that_is_left_out_from_a_null_one(stored, tmp_path):
    folder = stored("gemma2", {"attn_logit_softcapping": swept.ABSENT})
    sequence = compiled(folder).sequence()
    sequence.prefill([1, 2])
    sequence.save(tmp_path / "saved")
    assert compiled(folder).restore(tmp_path / "saved").pos == 2
    for cap, words in [(None, "was left out, and is null"), (3.0, "was None, and is 3.0")]:
        with pytest.raises(lanec.Error, match=words):
            compiled(folder, config={"attn_logit_softcapping": cap}).restore(tmp_path / "saved")
