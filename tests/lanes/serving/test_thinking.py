"""Reasoning and the checkpoint's sampling settings, through OpenAI's client and a real process."""

import json

import openai
import pytest

from bench.tiny_chat import TEMPLATE, serving, write_checkpoint

pytestmark = pytest.mark.slow
USER = {"role": "user", "content": "hi"}
# The tiny vocabulary's two tags stand around a thought.
THINKER = TEMPLATE.replace(":{{ m.content }}", ":{{ '<call>' + m.thinking + '</call>' if m.thinking }}{{ m.content }}")
THINKER = THINKER.replace("<turn>assistant:", "<turn>assistant:<call>{{ '</call>' if enable_thinking is false }}")


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("thinker"))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    (folder / "other.jinja").write_text(THINKER)
    flags = ("--weights", folder, "--threads", 1, "--chat-template", folder / "other.jinja")
    with serving(*flags) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        yield lambda *more, **fields: client.chat.completions.create(model="m", messages=[USER, *more], **fields)


@pytest.fixture(scope="module")
def script(reference):
    ids = reference.tokenizer.encode(" the</call> sky<end>", special=False)
    bias = {str(token): 50 - place for place, token in enumerate(ids)}
    return {"logit_bias": bias, "presence_penalty": 2, "frequency_penalty": 2}


def test_reasoning_comes_apart_and_goes_back(ask, script):
    message = ask(**script).choices[0].message
    assert (message.reasoning_content, message.content) == ("the", "sky")
    deltas = [chunk.choices[0].delta.model_dump() for chunk in ask(**script, stream=True)]
    assert ["".join(x.get(key) or "" for x in deltas) for key in ("reasoning_content", "content")] == ["the", "sky"]
    plain, whole = (ask(x, USER, max_tokens=1).usage for x in ({"role": "assistant", "content": "sky"}, message))
    assert whole.prompt_tokens == plain.prompt_tokens + len("the") + 2


def test_the_thought_can_be_switched_off_or_passed(ask, script):
    begun = {"role": "assistant", "content": "So"}
    for reply in (
        ask(**script, max_tokens=1, reasoning_effort="none"),
        ask(**script, max_tokens=1, extra_body={"chat_template_kwargs": {"enable_thinking": False}}),
        ask(begun, **script, max_tokens=1, extra_body={"continue_final_message": True}),
        ask(begun | {"prefix": True}, **script, max_tokens=1),
    ):
        assert reply.choices[0].message.content.strip() == "the"


def test_a_request_gets_the_checkpoints_sampling_unless_it_has_its_own(ask):
    def answers(**fields):
        reply = ask(n=4, seed=0, max_tokens=6, reasoning_effort="none", **fields)
        return len({choice.message.content for choice in reply.choices})

    assert (answers(), answers(extra_body={"top_k": 0})) == (1, 4)
