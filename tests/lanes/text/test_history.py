"""Conversations as clients send them, for templates that take less."""

import re

import pytest
from tiny_tokenizers import CONTROL, chatting

import lanec
from lanec.lanes.text.turn import Turn

FIRST_ONLY = "m.role == 'system' and not loop.first"
ALTERNATING = "m.role == 'system' or (not loop.first and loop.previtem.role == m.role)"


def written(refused, *messages):
    calls = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}#{{ c.id }}{% endfor %}"
    turn = "{{ m.role }}:{{ m.content }}" + calls + "{{ '#' + m.tool_call_id if m.tool_call_id }}</s>"
    check = "{{ raise_exception('refused') if " + refused + " }}"
    template = "{{ tools | tojson if tools }}{% for m in messages %}" + check + turn + "{% endfor %}"
    tokenizer = chatting(template, {"<call>": CONTROL})
    given = [one if isinstance(one, dict) else {"role": one[:-2], "content": one[-1]} for one in messages]
    return tokenizer.decode(Turn(tokenizer, None).prompt(given)).split("</s>")[:-1]


UNTIDY = ("system a", "developer b", "user c", "user d", "assistant e", "system f", "user g", "developer h")


@pytest.mark.parametrize(
    ("refused", "turns"),
    [
        ("false", ["system:a", "system:b", "user:c", "user:d", "assistant:e", "system:f", "user:g", "system:h"]),
        (FIRST_ONLY, ["system:a\n\nb", "user:c", "user:d", "assistant:e", "user:f\n\ng\n\nh"]),
        (ALTERNATING, ["user:a\n\nb\n\nc\n\nd", "assistant:e", "user:f\n\ng\n\nh"]),
    ],
)
def test_messages_are_joined_only_where_the_template_needs_it(refused, turns):
    assert written(refused, *UNTIDY) == turns


def called(id, arguments="{}"):
    call = {"id": id, "function": {"name": "get", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": id, "content": "r"}


def test_a_late_system_message_joins_the_result_before_it():
    assert written(FIRST_ONLY, "user a", *called("1"), "system b")[-1] == "tool:r\n\nb#1"


def test_ids_are_shortened_only_for_a_template_that_insists():
    messages = ["user a", *called("call_" + "x" * 40), *called("7")]
    assert written("false", *messages)[-1] == "tool:r#7"
    ids = re.findall(r"#(\w+)", " ".join(written("m.tool_call_id and m.tool_call_id | length != 9", *messages)))
    assert list(map(len, ids)) == [9] * 4 and ids[0] == ids[1] != ids[2] == ids[3]


def test_a_call_that_was_cut_short_is_shown():
    assert '"arguments": {"invalid_json": "{\\"a\\": "}' in written("false", "user a", *called("1", '{"a": '))[1]


def test_a_runaway_template_ends_the_first_probe():
    with pytest.raises(lanec.Error, match="makes more than"):
        written("m.content == 'probe_question' and 'x' * 10**9", "user a", "assistant b")


def test_a_template_may_insist_on_a_thought():
    refused = "m.role == 'assistant' and m.reasoning_content is undefined"
    assert written(refused, "user a", "assistant b", "user c") == ["user:a", "assistant:b", "user:c"]


def test_a_template_may_change_its_own_lists_but_not_the_callers():
    assert chatting("{% set x = [1] %}{{ x.append(2) or x.pop() }}{{ x }}", {}).render(called("1")) == "2[1]"
    with pytest.raises(lanec.Error, match="unsafe"):
        chatting("{{ messages[0].tool_calls.pop() }}", {}).render(called("1"))
