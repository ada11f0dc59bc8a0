"""Tiny BERT, T5 and vision checkpoints, with what transformers gives for them."""

import json
import warnings
from functools import cache
from pathlib import Path

import numpy as np

import lanec
from lanec.lanes.tasks.images import vision_program
from lanec.lang.sources import bundled_program

FOLDER = Path(__file__).parents[1] / "programs" / "encoder_goldens"
FAMILIES = sorted(path.parent.name for path in FOLDER.glob("*_vision/tokenizer.json"))  # from make_vision_goldens.py


def expected(case):
    with np.load(FOLDER / case / "expected.npz") as arrays:
        return dict(arrays)


def program_of(case):
    """The vision program of a case that has a tower; none for the others, which take the default."""
    if not case.endswith("_vision"):
        return None
    return vision_program(bundled_program(json.loads((FOLDER / case / "config.json").read_text())["model_type"]))


def new_lane(case, target, **options):
    """Any notice is an error: a slow path, or a weight that is never read."""
    program = program_of(case)
    if target == "cuda":  # the weights are bf16, and the results are those of f32
        options = {"precision": "full"} | options
    with warnings.catch_warnings():
        warnings.simplefilter("error", lanec.Notice)
        return lanec.compile(program, weights=FOLDER / case, target=target, **{"cache": "f32"} | options)


shared_lane = cache(new_lane)


def assert_close(actual, wanted, tolerance=1e-4):
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance)


def hidden_states():
    """Of each of BERT's texts, without transformers' padding."""
    golden = expected("bert")
    return [rows[:length] for rows, length in zip(golden["hidden"], golden["lengths"], strict=True)]


def unit(vector):
    return vector / np.linalg.norm(vector)


def check_embeddings(lane):
    assert_close(lane.embed(expected("bert")["texts"].tolist()), [unit(x.mean(0)) for x in hidden_states()], 1e-5)


def check_scores(lane):
    golden = expected("bert_scores")
    ranked = lane.rerank(str(golden["query"]), golden["texts"].tolist())
    assert [one.document for one in ranked] == np.argsort(-golden["logits"]).tolist()
    assert_close([one.score for one in sorted(ranked)], 1 / (1 + np.exp(-golden["logits"])), 1e-5)


def check_translation(lane, case):
    golden = expected(case)
    with lane.sequence() as sequence:
        sequence.call("encode", golden["source"])
        decoded = [sequence.decode(token) for token in golden["tokens"][:3]]
        assert_close([*decoded, *sequence.prefill(golden["tokens"][3:], all_logits=True)], golden["logits"])


def pictures(case="qwen3_5_vision"):
    return [array for name, array in expected(case).items() if name.startswith("picture")]


def check_vision(lane, case):
    from lanec.lanes.engine.prompts import Start, prepare_prompt

    golden = expected(case)
    prepared = prepare_prompt(lane, golden["prompt"], False, pictures(case), begun=False)
    assert prepared.tokens == golden["tokens"].tolist()
    with Start(calls=prepared.calls).sequence(lane) as sequence:
        parts = np.split(golden["tokens"], [9])  # the cut lies inside the first image
        assert_close(np.concatenate([sequence.prefill(part, all_logits=True) for part in parts]), golden["logits"])


def check_family(lane, case):
    """For one of FAMILIES, whose logits are those of the text after the last image."""
    from lanec.lanes.engine.prompts import Start, prepare_prompt

    golden = expected(case)
    prepared = prepare_prompt(lane, str(golden["text"]), True, pictures(case), begun=False)
    assert prepared.tokens == golden["tokens"].tolist()
    with Start(calls=prepared.calls).sequence(lane) as sequence:
        first, rest = np.split(golden["tokens"], [1 - len(golden["logits"])])
        assert_close([sequence.prefill(first), *sequence.prefill(rest, all_logits=True)], golden["logits"])


def check_answer(lane, case):
    golden = expected(case)
    generation = lane.generate(str(golden["text"]), 8, raw=True, images=pictures(case), ignore_end=True)
    list(generation)
    assert generation.tokens == golden["answer"].tolist()
