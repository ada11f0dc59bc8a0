"""`lanec convert`, against llama.cpp's converter and against `--quant`. check_converted.py runs llama.cpp itself."""

import shutil
import tracemalloc
import warnings
from pathlib import Path

import gguf
import numpy as np
import pytest
from goldens import CONTEXT, EVERYTHING, FOLDER, GGUFS, GOLDENS, expected
from safetensors.numpy import save_file

import lanec
from lanec.lanes.loading import load_model
from lanec.lanes.text.metadata import read_metadata
from lanec.tools.converting.convert import convert
from lanec.weights.checkpoint import open_checkpoint
from lanec.weights.gguf_file import Metadata
from lanec.weights.gguf_writing import write_gguf

FIXTURES = Path(__file__).parents[1] / "weights" / "fixtures"
ENCODERS = FOLDER.with_name("encoder_goldens")
# Between them these have each way of rearranging a tensor.
SOME = ["gpt_oss", "deepseek_v3", "qwen3_5", "qwen3_next", "bamba", "phi3_long"]
# The converter loses the first two's image tokens, and gives the last another architecture.
UNLIKE = ("gemma4", "gemma4_unified", "granitemoehybrid_rope")
# Keys that llama.cpp can do without, and then those whose values differ for a reason.
NEEDLESS = ("tensor_data_layout", "dt_b_c_rms", "rope_pattern", "image_token_id", "nextn_predict_layers")
OTHERWISE = {
    **dict.fromkeys(["falcon", "falcon_grouped"], "context_length"),  # the converter always writes 2048
    "glm4_moe": "block_count",  # it counts a layer that the checkpoint lacks
    "kimi_linear": "attention.value_length",
    "qwen": "attention.layer_norm_epsilon",  # llama.cpp needs the key for RMS
    **dict.fromkeys(["deepseek_v4", "qwen4_exp"], "attention.compress_ratios"),  # a layer too many, and zeros
    **{case: "rope.dimension_count" for case in GGUFS if case.startswith("nemotron")},  # they have no RoPE
}
TEXT = "Why is the sea blue?<|end|> Café 123"


def converted(path, weights, program=None, embeddings=False, **options):
    return convert(load_model(program, weights=weights, target="cpu", threads=1, **options), path, embeddings)


def logits(weights, target="numpy", **options):
    with lanec.compile(weights=weights, target=target, **options) as lane:
        return lane.sequence().prefill([1, 5, 7, 3], all_logits=True)


def contents(path):
    reader = gguf.GGUFReader(path)
    return {key: (x.contents(), x.types) for key, x in reader.fields.items()}, {x.name: x for x in reader.tensors}


def values_of(tensor):
    return tensor.data if tensor.data.dtype == np.int32 else gguf.dequantize(tensor.data, tensor.tensor_type)


@pytest.mark.parametrize("case", [case for case in GGUFS if case not in UNLIKE] if EVERYTHING else SOME)
def test_keys_and_tensors_are_those_of_llama_cpps_converter(case, tmp_path):
    path = tmp_path / "a.gguf"
    assert not converted(path, FOLDER / case)["only_lanec"]
    (keys, tensors), (their_keys, their_tensors) = contents(path), contents(FOLDER / f"{case}.gguf")
    architecture = their_keys["general.architecture"][0]
    for key, (value, types) in their_keys.items():
        if key.startswith(f"{architecture}.") and not key.endswith((*NEEDLESS, OTHERWISE.get(case, " "))):
            ours, our_types = keys[key]
            if isinstance(ours, list) and not isinstance(value, list):  # llama.cpp takes one for each layer too
                assert set(ours) == {value}, key
            else:
                assert (ours == value or ours == pytest.approx(value, rel=1e-6)) and our_types == types, key
    if tensors.keys() != their_tensors.keys():  # llama.cpp reads some matrices joined or apart
        assert case in ("qwen3_5_joined", "qwen4_exp", "gemma4_text")
    for name in tensors.keys() & their_tensors.keys():
        ours, theirs = values_of(tensors[name]), values_of(their_tensors[name])
        np.testing.assert_allclose(ours, theirs, 1e-6, err_msg=name, strict=True)


@pytest.mark.parametrize("case", GOLDENS if EVERYTHING else ["llama_llama3", "gpt2_options"])
def test_a_converted_golden_matches_transformers(case, tmp_path):
    converted(path := tmp_path / "a.gguf", FOLDER / case)
    tokens, wanted = expected(case)
    with warnings.catch_warnings():
        warnings.simplefilter("error", lanec.Notice)
        sequence = lanec.compile(weights=path, target="numpy", cache="f32", context=CONTEXT).sequence()
    sequence.expect(len(tokens))
    np.testing.assert_allclose(sequence.prefill(tokens[:10], all_logits=True), wanted[:10], atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["llama", "granitemoe", "gpt2"])
def test_quantised_bytes_and_the_tokenizer_are_the_converters(case, tmp_path):
    converted(path := tmp_path / "a.gguf", FIXTURES / case, embeddings=True, quant="q8_0")
    (keys, tensors), (their_keys, their_tensors) = contents(path), contents(FIXTURES / f"{case}-q8_0.gguf")
    assert tensors.keys() == their_tensors.keys()
    for name, theirs in their_tensors.items():
        if "gate_inp" not in name:  # `--quant` converts the router too
            assert tensors[name].tensor_type == theirs.tensor_type, name
            np.testing.assert_allclose(tensors[name].data, theirs.data, 1e-6, err_msg=name)
    for key, value in their_keys.items():
        assert not key.startswith(("tokenizer.", "general.file_type")) or keys[key] == value, key


@pytest.mark.parametrize(
    ("case", "quant"), [("granitemoe", "q4_0"), *[("gpt2", "q5_1"), ("yarn", "q4_k")] * EVERYTHING]
)
def test_the_file_gives_the_logits_of_quant(case, quant, tmp_path):
    result = converted(path := tmp_path / "a.gguf", FIXTURES / case, quant=quant)
    assert result["unconverted_embeddings"] and result["tokenizer"] == ["lanec", "llama.cpp"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lanec.Notice)  # of blocks that do not divide the rows
        for target in ["numpy", *["cpu"] * EVERYTHING]:
            np.testing.assert_array_equal(logits(path, target), logits(FIXTURES / case, target, quant=quant))


def test_a_sentencepiece_vocabulary_is_written_with_scores(tmp_path):
    """The fixture's keys are those that llama.cpp's converter made of a tokenizer.model."""
    theirs = open_checkpoint(FIXTURES / "gemma-bf16.gguf").metadata
    folder = shutil.copytree(FIXTURES / "llama", tmp_path / "model")
    (original := read_metadata(theirs).backend).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    converted(path := tmp_path / "a.gguf", folder)
    ours = open_checkpoint(path).metadata
    for key in ("model", "tokens", "add_space_prefix"):
        assert ours[f"tokenizer.ggml.{key}"] == theirs[f"tokenizer.ggml.{key}"]
    assert ours["tokenizer.ggml.token_type"][1:] == theirs["tokenizer.ggml.token_type"][1:]
    text = "The water scatters the light of one sequence, née"
    assert read_metadata(ours).backend.encode(text).ids == original.encode(text).ids


OWN = """use "../parts.step"
tensor embed[320, 64]
tensor head[320, 64] from ["head", "embed"]
tensor turned[64, 32]
tensor experts[2, 64, 32] from "experts.{*}"
tensor scaled[64, 64]
tensor ids[3]: i64
tensor gain[]
step decode(token, pos) {
  h = matvec(experts[i32(ids[token % 3] % 2)], vecmat(embed[token], turned))
  return head @ ((scaled * GAIN * gain) @ h)
}
"""


def test_a_program_of_ones_own_needs_no_other_file(tmp_path, cli):
    folder = shutil.copytree(FIXTURES / "llama", tmp_path / "work/model")
    (folder / "own.step").write_text(OWN)
    (folder / "../parts.step").write_text("GAIN = config.gain")
    (folder / "generation_config.json").write_text('{"presence_penalty": 0.5, "eos_token_id": [2, 9]}')
    shapes = {"embed": (320, 64), "turned": (64, 32), "experts.0": (64, 32), "experts.1": (64, 32), "scaled": (64, 64)}
    random = np.random.default_rng(0)
    arrays = {name: random.normal(size=shape).astype("f4") for name, shape in (shapes | {"gain": ()}).items()}
    save_file(arrays | {"ids": np.array([1 << 40, 3, 5])}, folder / "model.safetensors")
    options = {
        "weights": folder,
        "config": {"gain": 0.5},
        "quant": "q8_0",
        "chat_template": "{{ messages[0].content }}!",
    }
    with lanec.compile(folder / "own.step", **options, target="cpu") as lane:
        wanted, ids = lane.sequence().prefill([1, 2, 3], all_logits=True), lane.tokenizer.encode(TEXT)
    result = converted(path := tmp_path / "own.gguf", program=folder / "own.step", **options)
    shutil.rmtree(tmp_path / "work")

    assert result["only_lanec"] == "it has a program of its own"
    kinds = {name: x.tensor_type.name for name, x in contents(path)[1].items()}
    plain = dict.fromkeys(["embed", "scaled", "gain"], "F32")
    assert kinds == plain | {"turned": "Q8_0", "experts.{*}": "Q8_0", "ids": "I64"}
    with lanec.compile(weights=path, target="cpu") as lane:
        np.testing.assert_array_equal(lane.sequence().prefill([1, 2, 3], all_logits=True), wanted)
        assert lane.tokenizer.encode(TEXT) == ids and lane.tokenizer.end_tokens == {2, 9}
        assert lane.tokenizer.render([{"role": "user", "content": "a"}]) == "a!"
        assert lane.recommended_sampling == {"presence_penalty": 0.5}
    said = cli("convert", "--weights", path, "-o", tmp_path / "again.gguf", "--quant-embeddings").out
    assert "llama.cpp cannot: it has a program of its own" in said
    assert contents(tmp_path / "again.gguf")[1]["embed"].tensor_type.name == "Q8_0"


def test_what_llama_cpp_cannot_follow_is_named(tmp_path):
    assert "`sliding_window`" in converted(tmp_path / "a.gguf", FOLDER / "mistral_window")["only_lanec"]
    assert not converted(tmp_path / "a.gguf", FOLDER / "mistral_window", config={"sliding_window": None})["only_lanec"]


@pytest.mark.parametrize("case", ["roberta", *["bert_cased", "xlm_roberta", "embedding_gemma", "mpnet"] * EVERYTHING])
def test_an_encoder_keeps_its_settings(case, tmp_path):
    path = tmp_path / "a.gguf"
    assert bool(converted(path, ENCODERS / case)["only_lanec"]) == (case == "mpnet")
    lanes = [lanec.compile(weights=weights, target="numpy") for weights in (path, ENCODERS / case)]
    np.testing.assert_allclose(*(lane.embed(["A sea " * 80], truncate=True) for lane in lanes), atol=1e-6)
    assert lanes[0].config["pooling"] == lanes[1].config["pooling"]


def test_a_gguf_is_converted_again(tmp_path):
    source = shutil.copy(FIXTURES / "granitemoe-bf16.gguf", tmp_path / "source.gguf")
    path = tmp_path / "a.gguf"
    assert not converted(path, source, quant="q4_0")["only_lanec"]
    assert contents(path)[0]["tokenizer.ggml.merges"] == contents(source)[0]["tokenizer.ggml.merges"]
    np.testing.assert_array_equal(logits(path), logits(source, quant="q4_0"))
    with pytest.raises(lanec.Error, match="holds the weights that are being converted"):
        converted(source, source, quant="q4_0")


def test_llama_quantize_has_the_last_word(tmp_path):
    converted(path := tmp_path / "a.gguf", FIXTURES / "llama", quant="q8_0")
    assert load_model(weights=path).options.quant == "q8_0"
    field = gguf.GGUFReader(path, "r+").fields["general.file_type"]
    field.parts[field.data[0]][0] = gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert load_model(weights=path).options.quant is None


@pytest.mark.parametrize("value", [1e39, [1.0, -1e39], 2**63, [2**31], [np.int32([])], [[1], [2]]])
def test_metadata_that_cannot_be_written_is_named(value, tmp_path):
    with pytest.raises(lanec.Error, match=r"`llama\.odd`"):
        write_gguf(tmp_path / "x.gguf", Metadata({"general.architecture": "llama", "llama.odd": value}), {}, 1)
    assert not [*tmp_path.iterdir()]


def test_a_failure_midway_leaves_the_old_file(tmp_path):
    (path := tmp_path / "a.gguf").write_bytes(b"old")
    weights = {"w": np.full((4, 32), 1e9, "f4")}
    with pytest.raises(lanec.Error, match="q8_0 cannot hold"):
        converted(path, weights, "tensor w[4, 32]\nstep f(x[32]: f32) { return w @ x }", quant="q8_0")
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]


def test_memory_stays_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("lanec.weights.source.CHUNK", 1 << 14)
    text = "tensor w[4096, 1024]\nstep f(x[1024]: f32) { return w @ x }"
    model = load_model(text, weights="random", target="cpu", threads=2)
    (source,) = model.sources.values()
    tracemalloc.start()
    convert(model, path := tmp_path / "a.gguf")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    np.testing.assert_array_equal(open_checkpoint(path).tensors["w"].values(), source.values())
