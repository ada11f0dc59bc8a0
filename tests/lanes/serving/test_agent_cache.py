"""An agent's conversation of 20 turns comes from the prefix cache. With LANEC_TEST_ALL=1 it grows to 32,000 tokens."""

import json
import operator
import random
import shutil
import string
from itertools import pairwise, product, takewhile

import ml_dtypes  # noqa: F401  it gives numpy bfloat16
import numpy as np
import pytest
from api_bodies import CHAT, MESSAGES, RESPONSES, body_for, cached_tokens, recorded_prompts
from asgi_calls import post
from goldens import EVERYTHING, FOLDER
from safetensors.numpy import load_file, save_file

import lanec
from bench.scripted_chat import write_tokenizer
from lanec.lanes.engine.prefixes import BLOCK, PROMPT_TAIL
from lanec.lanes.serving.app import App

pytestmark = pytest.mark.slow
TURNS, TOKENS = 20, 32_000 if EVERYTHING else 5_000
PATHS, HABITS = (CHAT, RESPONSES, MESSAGES), ("keeps reasoning", "drops reasoning", "changes a billing header")
CASES = list(product(PATHS, HABITS) if EVERYTHING else zip(PATHS, HABITS, strict=True))


@pytest.fixture(scope="module", params=["llama", "qwen3_5_text"])
def lane(request, tmp_path_factory):
    """A golden checkpoint, with a row of its embeddings for each byte."""
    folder = shutil.copytree(FOLDER / request.param, tmp_path_factory.mktemp("agent") / "model")
    config, size = json.loads((folder / "config.json").read_text()), write_tokenizer(folder).get_vocab_size()
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if "embed_tokens" in name or "lm_head" in name]:
        weights[name] = np.resize(weights[name], (size, config["hidden_size"]))
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": size, "max_position_embeddings": 32768}))
    with lanec.compile(weights=folder, target="cpu", threads=1, context=32768) as compiled:
        assert compiled.needs_snapshots == (request.param != "llama")
        yield compiled


def replay(lane, path, habit, questions=(), max_tokens=40):
    """The ids of each turn's prompt, and how many came from the cache. The user speaks again at `questions`."""
    chance, share = random.Random(0), TOKENS * 4 // 5 // (TURNS - 1)

    def words(count):
        return "".join(chance.choices(string.ascii_lowercase, k=count))

    system, steps, cached = [words(TOKENS // 5)], ["Look everywhere."], []
    with lanec.Engine(lane) as engine:
        app, prompts = App(engine), recorded_prompts(engine)
        for turn in range(TURNS):
            header = f"x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch={turn:05x};"
            body = body_for(path, [header] * ("billing" in habit) + system, steps + ["Go on."] * (turn in questions))
            [reply] = post(app, path, body | {"max_tokens": max_tokens, "ignore_eos": True, "seed": turn}).objects
            cached.append(cached_tokens(path, reply))
            thought = "" if habit == "drops reasoning" else words(share // 4)
            steps += [*["Go on."] * (turn in questions), (thought, "Oslo", words(share - len(thought) - 63))]
    return prompts, cached


@pytest.mark.parametrize(("path", "habit"), CASES)
def test_what_was_sent_comes_from_the_cache(lane, path, habit):
    prompts, cached = replay(lane, path, habit)
    shares = [count / len(sent) for count, sent in zip(cached[1:], prompts, strict=False)]
    total = sum(cached) / sum(map(len, prompts[:-1]))
    print(f"\n{len(prompts[-1]):,} tokens: {total:.2%} from the cache, and {min(shares):.2%} at worst")
    assert len(prompts[-1]) >= TOKENS and min(shares) >= 0.95


@pytest.mark.parametrize("path", PATHS if EVERYTHING else PATHS[-1:])
def test_all_that_precedes_dropped_reasoning_comes_from_the_cache(lane, path):
    """At a user's message the template drops each thought since the last one, here after up to 15 tool calls.

    With answers of one token, each prompt extends the cached prefix and replaces it, as when answers are sent back.
    """
    prompts, cached = replay(lane, path, "keeps reasoning", questions=(2, 17, 18), max_tokens=1)
    common = [sum(takewhile(bool, map(operator.eq, *pair))) for pair in pairwise(prompts)]
    total = sum(cached) / sum(map(len, prompts[:-1]))
    print(f"\n{total:.2%} from the cache, and {sum(cached) / sum(common):.2%} of what the prompts share")
    assert common[16] < len(prompts[16]) / 2
    assert all(shared - count < BLOCK + PROMPT_TAIL for shared, count in zip(common, cached[1:], strict=True))
