"""Each setting in sentence-transformers' files is honoured, or refused by name."""

import json
import shutil

import numpy as np
import pytest
from encoder_goldens import FOLDER, assert_close, expected, hidden_states, shared_lane, unit

import lanec
from lanec.cli import main
from lanec.lanes.tasks.embedding import pair_ids

TEXTS = expected("bert")["texts"].tolist()
LONG = TEXTS[2]
FILES = {
    "settings": "sentence_bert_config.json",
    "model": "config_sentence_transformers.json",
    "pool": "1_Pooling/config.json",
    "unit": "2_Normalize/config.json",
}
PROMPTS = {"prompts": {"query": "a ", "STS": "a a "}, "default_prompt_name": "STS"}
TRANSFORMER, POOLING, NORMALIZE = json.loads((FOLDER / "bert" / "modules.json").read_text())
SIGMOID, IDENTITY = "torch.nn.modules.activation.Sigmoid", "torch.nn.modules.linear.Identity"


@pytest.fixture
def changed(tmp_path):
    def write(case="bert", **files):
        """An object is laid over a file's own, a list replaces it, and none removes it."""
        folder = shutil.copytree(FOLDER / case, tmp_path / case)
        for name, content in files.items():
            (path := folder / FILES.get(name, f"{name}.json")).parent.mkdir(exist_ok=True)
            if path.exists() and isinstance(content, dict):
                content = json.loads(path.read_text()) | content
            path.unlink() if content is None else path.write_text(json.dumps(content))
        return folder

    return write


def lane_of(folder):
    return lanec.compile(weights=folder, target="numpy")


def ids_of(text):
    return shared_lane("bert", "numpy").tokenizer.frame([text])[0].ids


def plain(texts):
    return shared_lane("bert", "numpy").embed(texts)


@pytest.mark.parametrize(
    "files",
    [
        {"settings": {"max_seq_length": None}, "tokenizer_config": {"model_max_length": 16}},
        {"settings": {"max_seq_length": 16}, "tokenizer_config": {"model_max_length": 8}},
        {"settings": {"max_seq_length": 8, "tokenizer_args": {"model_max_length": 16}}},
        {"settings": {"processor_kwargs": {"model_max_length": 8}, "processing_kwargs": {"text": {"max_length": 16}}}},
        {"settings": None, "sentence_distilbert_config": {"max_seq_length": 16}},
        {"modules": None, "tokenizer_config": {"model_max_length": 16}},
    ],
)
def test_the_length_limit_wherever_it_is_stored(changed, files):
    lane = lane_of(changed(**files))
    assert_close(unit(lane.embed(LONG, truncate=True)), unit(expected("bert")["cut"].mean(0)))
    with pytest.raises(lanec.Error, match="but the model takes 16"):
        lane.embed(LONG)


def test_a_tokenizer_without_a_limit_leaves_the_context(changed):
    lane = lane_of(changed(settings=None, tokenizer_config={"model_max_length": int(1e30)}))
    with pytest.raises(lanec.Error, match=f"but the model takes {lane.context}"):
        lane.embed("a " * lane.context)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"truncation_side": "left"}},
        {"tokenizer": {"truncation": {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0}}},
    ],
)
def test_a_text_can_lose_its_start(changed, files):
    ids = ids_of(LONG)
    lane = lane_of(changed(settings={"max_seq_length": 16}, **files))
    assert_close(lane.embed([LONG], truncate=True), plain([ids[:1] + ids[-15:]]))


def test_prompts(changed):
    lane, text = lane_of(changed(model=PROMPTS, settings={"query_length": 5})), TEXTS[0]
    assert_close(lane.embed([text, ids_of(text)]), plain(["a a " + text, text]))
    assert_close(lane.embed([text], prompt_name="document"), plain([text]))
    assert_close(lane.embed([text], prompt=""), plain([text]))
    ids = ids_of("a " + text)
    assert_close(lane.embed([text], truncate=True, prompt_name="query"), plain([ids[:4] + ids[-1:]]))
    with pytest.raises(lanec.Error, match="has query, document, STS"):
        lane.embed([text], prompt_name="sts")
    with pytest.raises(lanec.Error, match="give one of them"):
        lane.embed([text], prompt_name="query", prompt="a")


@pytest.mark.parametrize(
    ("mode", "pooled"),
    [
        ("mean", lambda x: x[3:].mean(0)),
        ("cls", lambda x: x[3]),
        ("max", lambda x: x[3:].max(0)),
        ("lasttoken", lambda x: x[-1]),
        ("mean_sqrt_len_tokens", lambda x: x[3:].sum(0) / (len(x) - 3) ** 0.5),
        ("weightedmean", lambda x: np.average(x[3:], 0, np.arange(4, len(x) + 1))),
    ],
)
def test_a_prompt_can_be_left_out_of_the_pooling(changed, mode, pooled):
    pool = {"pooling_mode": mode, "include_prompt": False}
    lane = lane_of(changed(model=PROMPTS, pool=pool, modules=[TRANSFORMER, POOLING]))
    states = lane.call("encode", [(ids_of("a a " + text),) for text in TEXTS])
    assert_close(lane.embed(TEXTS), list(map(pooled, states)))
    assert_close(lane.embed(TEXTS[:1], prompt=""), lane.call("embed", [(ids_of(TEXTS[0]),)]))


def test_a_vector_is_cut_after_it_is_normalised(changed):
    assert_close(lane_of(changed(model={"truncate_dim": 8})).embed(TEXTS), plain(TEXTS)[:, :8])


def test_modules_run_in_their_order(changed):
    dropout = {"type": "sentence_transformers.models.Dropout", "path": "3_Dropout"}
    lane = lane_of(changed(modules=[TRANSFORMER, NORMALIZE, POOLING, dropout]))
    assert_close(lane.embed(TEXTS[0]), hidden_states()[0].mean(0))


def test_the_model_can_give_the_vector_itself(changed):
    text = {"method": "forward", "method_output_name": "pooler_output"}
    settings = {"modality_config": {"text": text}, "module_output_name": "sentence_embedding"}
    assert_close(lane_of(changed(modules=[TRANSFORMER], settings=settings)).embed(TEXTS), expected("bert")["pooler"])


def test_the_weights_can_have_a_folder_of_their_own(changed):
    root = changed(modules=[TRANSFORMER | {"path": "0_Transformer"}, POOLING, NORMALIZE])
    (inner := root / "0_Transformer").mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (root / name).rename(inner / name)
    assert_close(lane_of(inner).embed(TEXTS), plain(TEXTS))


def test_lowering_spares_special_tokens(changed):
    files = {"tokenizer": {"normalizer": None}, "tokenizer_config": {"sep_token": "[SEP]"}}
    lane, (start, letter, end) = lane_of(changed(settings={"do_lower_case": True}, **files)), ids_of("a")
    assert_close(lane.embed(["A [SEP] A"]), plain([[start, letter, end, letter, end]]))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"modules": [TRANSFORMER | {"type": "custom.Transformer"}, POOLING]}, r"custom\.Transformer"),
        ({"modules": [TRANSFORMER, POOLING | {"path": "../1_Pooling"}]}, "outside its folder"),
        ({"modules": [POOLING, TRANSFORMER]}, "Pooling"),
        ({"modules": []}, "malformed"),
        ({"unit": {"module_input_name": "token_embeddings"}}, "Normalize of token_embeddings"),
        ({"model": {"model_type": "MultiVectorEncoder"}}, "MultiVectorEncoder"),
        ({"model": {"default_prompt_name": "absent"}}, "default_prompt_name"),
        ({"model": {"truncate_dim": 0}}, "truncate_dim"),
        ({"settings": {"transformer_task": "fill-mask"}}, "fill-mask"),
        ({"settings": {"modality_config": {"message": {}}}}, "modality_config"),
        ({"settings": {"processing_kwargs": {"text": {"add_special_tokens": False}}}}, "add_special_tokens"),
        ({"settings": {"config_args": {"num_hidden_layers": 1}}}, "num_hidden_layers"),
        ({"settings": {"query_expansion": {"length": 32}}}, "query_expansion"),
        ({"settings": {"model_args": 7}}, "malformed"),
    ],
)
def test_the_rest_is_refused_by_name(changed, files, words):
    with pytest.raises(lanec.Error, match=words):
        lane_of(changed(**files)).embed("a")


@pytest.mark.parametrize(
    ("newest", "newer", "oldest", "applied"),
    [
        (IDENTITY, SIGMOID, SIGMOID, lambda x: x),
        ("torch.nn.modules.activation.Tanh", None, IDENTITY, np.tanh),
        (None, IDENTITY, SIGMOID, lambda x: x),
        (None, None, IDENTITY, lambda x: x),
    ],
)
def test_a_rerankers_activation(changed, newest, newer, oldest, applied):
    config = {
        "sbert_ce_default_activation_function": oldest,
        "sentence_transformers": newer and {"activation_fn": newer},
    }
    model, golden = {"model_type": "CrossEncoder", "activation_fn": newest}, expected("bert_scores")
    lane = lane_of(changed("bert_scores", config=config, model=model, modules=[TRANSFORMER]))
    assert_close([one.score for one in sorted(lane.rerank(str(golden["query"]), TEXTS))], applied(golden["logits"]))


@pytest.mark.parametrize("untyped", [{"model_input_names": ["input_ids"]}, {"tokenizer_class": "TokenizersBackend"}])
def test_a_rerankers_prompt_limit_and_type_ids(changed, untyped):
    files = {"model": PROMPTS | {"model_type": "CrossEncoder"}, "tokenizer_config": untyped | {"model_max_length": 16}}
    (pair,) = pair_ids(lane_of(changed("bert_scores", modules=[TRANSFORMER], **files)), "a", [LONG], True)
    (whole,) = pair_ids(shared_lane("bert_scores", "numpy"), "a a a", [LONG], False)
    assert pair == (whole.tokens[:15] + whole.tokens[-1:], [0] * 16)


@pytest.mark.parametrize("flags", [["--prompt-name", "query"], ["--prompt", "a "]])
def test_the_commands_take_a_prompt(changed, capsys, flags):
    flags = [*flags, "--target", "numpy", "--json", "--weights"]
    assert main(["embed", "-t", "b", *flags, str(changed(model=PROMPTS))]) == 0
    assert_close(json.loads(capsys.readouterr().out)["embeddings"], plain(["a b"]))
    reranker = changed("bert_scores", model=PROMPTS | {"model_type": "CrossEncoder"}, modules=[TRANSFORMER])
    assert main(["rerank", "-q", "b", "-d", LONG, *flags, str(reranker)]) == 0
    (wanted,) = shared_lane("bert_scores", "numpy").rerank("a b", [LONG])
    assert_close(json.loads(capsys.readouterr().out)["results"][0]["score"], wanted.score, 1e-6)


@pytest.mark.parametrize(("query", "document", "types"), [(30_000, 20_000, [9, 7]), (20_000, 30_000, [8, 8])])
def test_of_two_huge_texts_the_longer_keeps_the_odd_token(changed, query, document, types):
    lane = lane_of(changed("bert_scores", tokenizer_config={"model_max_length": 16}))
    (pair,) = pair_ids(lane, "a " * query, ["b " * document], True)
    assert np.bincount(pair.types).tolist() == types
