"""Embeddings and scores are transformers', however the texts are packed."""

import io
import json
import shutil

import numpy as np
import pytest
from encoder_goldens import (
    FOLDER,
    assert_close,
    check_embeddings,
    check_scores,
    expected,
    hidden_states,
    new_lane,
    shared_lane,
    unit,
)

import lanec
from lanec.cli import main

TEXTS = expected("bert")["texts"].tolist()
POOLINGS = {
    "cls": lambda x: x[0],
    "max": lambda x: x.max(0),
    "lasttoken": lambda x: x[-1],
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(x, 0, 1 + np.arange(len(x))),
}


@pytest.mark.parametrize("target", ["numpy", "cpu"])
def test_embeddings_and_scores_match_transformers(target):
    check_embeddings(shared_lane("bert", target))
    check_scores(shared_lane("bert_scores", target))


@pytest.mark.parametrize("target", ["numpy", "cpu"])
def test_a_batched_call_gives_each_call_its_own_rows(target):
    lane = shared_lane("bert", target)
    results = lane.call("encode", [(encoding.ids,) for encoding in lane.tokenizer.frame(TEXTS)])
    for result, wanted in zip(results, hidden_states(), strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize("mode", [*POOLINGS, "pooler"])
def test_each_pooling(mode):
    lane = new_lane("bert", "numpy", config={"pooling.mode": mode, "pooling.normalize": False})
    wanted = expected("bert")["pooler"] if mode == "pooler" else list(map(POOLINGS[mode], hidden_states()))
    assert_close(lane.embed(TEXTS), wanted)


def test_texts_are_batched_without_padding_and_keep_their_bits(monkeypatch):
    lane, passes = shared_lane("bert", "cpu"), []
    alone, run = [lane.embed(text) for text in TEXTS], lane.backend.run
    monkeypatch.setattr(lane, "chunk", 30)
    monkeypatch.setattr(
        lane.backend, "run", lambda step, parts: passes.append([len(p.args[0]) for p in parts]) or run(step, parts)
    )
    np.testing.assert_array_equal(lane.embed(TEXTS), alone)
    assert passes == [[6, 2], [37], [3, 13]]


def test_no_texts_give_no_rows():
    assert shared_lane("bert", "numpy").embed([]).shape == (0, 32)
    assert shared_lane("bert_scores", "numpy").rerank("a", []) == []


def test_a_long_text_is_cut_only_on_request():
    lane = new_lane("bert", "numpy", config={"pooling.max_tokens": 16})
    with pytest.raises(lanec.Error, match="text 3 has 37 tokens, but the model takes 16"):
        lane.embed(TEXTS)
    assert_close(lane.embed(TEXTS[2], truncate=True), unit(expected("bert")["cut"].mean(0)))


def test_little_of_a_huge_text_is_tokenised(monkeypatch):
    lane, huge, encodings = shared_lane("bert", "numpy"), "a b " * 200_000, []
    frame = lane.tokenizer.frame
    monkeypatch.setattr(lane.tokenizer, "frame", lambda *a, **k: encodings.extend(some := frame(*a, **k)) or some)
    np.testing.assert_array_equal(lane.embed(huge, truncate=True), lane.embed("a b " * 23))
    assert max(map(len, encodings)) < 20_000
    with pytest.raises(lanec.Error, match="text 2 has more than 48 tokens"):
        lane.embed(["a", huge])


def test_a_long_pair_is_cut_as_transformers_cuts_it():
    golden = expected("bert_scores")
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    lane = new_lane("bert_scores", "numpy", context=16, config=identity)
    with pytest.raises(lanec.Error, match="document 3, with the query, has 46 tokens, but the model takes 16"):
        lane.rerank(str(golden["query"]), TEXTS)
    assert_close([one.score for one in sorted(lane.rerank(str(golden["query"]), TEXTS, truncate=True))], golden["cut"])


@pytest.mark.parametrize(
    ("case", "use", "words"),
    [
        ("bert", lambda lane: lane.embed("a " * 47), "49 tokens, but the model takes 48"),
        ("bert", lambda lane: lane.embed("a" * 1_000_001), "1,000,001 characters"),
        ("bert", lambda lane: lane.embed([[2] * 49], truncate=True), "49 tokens"),
        ("bert", lambda lane: lane.embed([[2, 56]]), "56"),
        ("bert", lambda lane: lane.embed([None]), "whole numbers"),
        ("bert", lambda lane: lane.embed(b"a"), "cannot be bytes"),
        ("bert", lambda lane: lane.embed("\ud800"), "lone surrogate"),
        ("bert", lambda lane: lane.rerank("a", ["b"]), "made for `embed`"),
        ("bert", lambda lane: lane.generate("a"), "no step `decode`"),
        ("bert", lambda lane: lane.call("embed", [[2, 3]]), "must be a tuple"),
        ("bert_scores", lambda lane: lane.embed("a"), "made for `rerank`"),
        ("bert_scores", lambda lane: lane.rerank("a", "b"), "cannot be str"),
        ("bert_scores", lambda lane: lane.rerank("a", [1]), "must be strings"),
        ("t5", lambda lane: lane.call("decode", [(0, 0)]), "needs a sequence"),
    ],
)
def test_refusals(case, use, words):
    with pytest.raises(lanec.Error, match=words):
        use(shared_lane(case, "numpy"))


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "cls"}, None),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, None),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, r"cls\+max"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}], "Dense"),
        ("modules.json", [7], "malformed"),
    ],
)
def test_pooling_comes_from_the_checkpoint(tmp_path, file, content, words):
    folder = shutil.copytree(FOLDER / "bert", tmp_path / "bert")
    (folder / file).write_text(json.dumps(content))
    if words:
        with pytest.raises(lanec.Error, match=words):
            lanec.compile(weights=folder, target="numpy")
    else:
        assert_close(lanec.compile(weights=folder, target="numpy").embed(TEXTS[0]), unit(hidden_states()[0][0]))


def test_an_old_checkpoint_has_only_a_list_of_word_pieces(tmp_path):
    folder = shutil.copytree(FOLDER / "bert", tmp_path / "bert")
    (folder / "vocab.txt").write_text("\n".join(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]))
    (folder / "tokenizer.json").unlink()
    check_embeddings(lanec.compile(weights=folder, target="numpy"))


def test_the_embed_command(tmp_path, capsys, monkeypatch):
    command, wanted = ["embed", "--weights", str(FOLDER / "bert"), "--target", "numpy"], hidden_states()
    wanted = [unit(rows.mean(0)) for rows in wanted]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(TEXTS).encode())))
    assert main(command) == 0
    assert_close(np.loadtxt(io.StringIO(capsys.readouterr().out)), wanted)
    assert main([*command, "-t", TEXTS[0], "-t", "", "--json", "-o", str(tmp_path / "out.npy")]) == 0
    assert_close(json.loads(capsys.readouterr().out)["embeddings"], wanted[:2])
    assert_close(np.load(tmp_path / "out.npy"), wanted[:2])
    assert main(command) == 1
    assert "there is no text" in capsys.readouterr().err


def test_the_rerank_command(tmp_path, capsys):
    golden = expected("bert_scores")
    (tmp_path / "documents").write_text("\n".join(TEXTS))
    command = ["rerank", "--weights", str(FOLDER / "bert_scores"), "--target", "numpy", "-q", str(golden["query"])]
    command += ["--file", str(tmp_path / "documents")]
    order = np.argsort(-golden["logits"]).tolist()
    assert main([*command, "--top", "2", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(one["index"], one["document"]) for one in results] == [(index, TEXTS[index]) for index in order[:2]]
    assert main(command) == 0
    assert [int(line.split("\t")[1]) for line in capsys.readouterr().out.splitlines()] == order
