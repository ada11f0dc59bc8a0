"""Reasoning in each family of markers: learnt from a template, read in any pieces, switched and constrained."""

import numpy as np
import pytest
from tiny_tokenizers import CONTROL, chatting

import lanec
from bench.tiny_chat import write_checkpoint
from lanec.lanes.text.turn import Turn

USER = {"role": "user", "content": "hi"}
TOOLS = [{"type": "function", "function": {"name": "get"}}]
CALL = '<call>{"name": "get", "arguments": {}}</call>'
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
MARKERS = [f"<{slash}{name}>" for name in ("mind", "say", "call", "think") for slash in ("", "/")]
MARKERS += [f"<|{name}|>" for name in ("start", "end", "channel", "message", "return", "call")]


def template(answer, prompt="", head=""):
    turn = (
        "<|start|>{{ m.role }}{% if m.role == 'assistant' %}" + answer + CALLS + "{% else %}:{{ m.content }}{% endif %}"
    )
    opened = "{% if add_generation_prompt %}<|start|>assistant" + prompt + "{% endif %}"
    return head + "{{ tools | tojson if tools }}{% for m in messages %}" + turn + "</s>{% endfor %}" + opened


PAIR = "{% if m.reasoning_content %}<mind>{{ m.reasoning_content }}</mind>{% endif %}"
CHANNEL = "{% if m.thinking %}<|channel|>NAME<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
FINAL = "{% if m.content %}<|channel|>final<|message|>{{ m.content }}{% endif %}"
SAID = "{% if m.content %}<say>{{ m.content }}</say>{% endif %}"
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<mind>' + p.thinking + '</mind>' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
)
OPENED = template(PAIR + "{{ m.content }}", "<mind>{{ '</mind>' if enable_thinking is false }}")
# Each template, with what its model writes before a thought, after it, and around an answer.
WAYS = {
    "chosen": (template(PAIR + "{{ m.content }}"), "\n<mind>\n", "\n</mind>\n\n", "{}"),
    "opened": (OPENED, "\n", "</mind>", "{}"),
    "wrapped": (template(PAIR + SAID), "<mind>", "</mind>", "<say>{}</say>"),
    "parts": (template(PARTS), "<mind>", "</mind>", "{}"),
    "known pair": (template("{{ m.content }}", "<think>"), "", "</think>", "{}"),
    "channels": (
        template(CHANNEL.replace("NAME", "mind") + FINAL),
        "<|channel|>mind<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
    ),
}  # fmt: skip


def tokenizer_for(source, marked=True):
    return chatting(source, dict.fromkeys(MARKERS * marked, CONTROL))


def prompt_of(source, messages=(USER,), **options):
    tokenizer = tokenizer_for(source)
    return tokenizer.decode(Turn(tokenizer, None, **options).prompt(list(messages)))


def read(turn, text):
    """The same at every length of piece, and the same in the parts as in the message."""
    results = set()
    for length in (1, 2, 3, 7, len(text)):
        reader = turn.reader()
        starts = range(0, len(text), length)
        parts = [part for at in starts for part in reader.read(text[at : at + length], at + length >= len(text))]
        assert "".join(part for part in parts if isinstance(part, str)) == reader.text
        assert "".join(part.text for part in parts if type(part).__name__ == "Reasoning") == reader.reasoning
        results.add((reader.reasoning, reader.text, *(call.name for call in reader.calls)))
    [result] = results
    return result


def turn_of(source, messages=(USER,), marked=True, **options):
    turn = Turn(tokenizer := tokenizer_for(source, marked), **{"tools": None} | options)
    turn.prompt(list(messages))
    return turn, tokenizer


@pytest.mark.parametrize("way", WAYS)
def test_a_thought_is_set_apart_and_not_searched_for_calls(way):
    source, opening, closing, answer = WAYS[way]
    (turn, _), thought = turn_of(source, tools=TOOLS), f"A < b.\n\nMaybe {CALL} </mi"
    assert read(turn, opening + thought + closing + answer.format("Yes <mind>.")) == (thought, "Yes <mind>.")
    assert read(turn, opening + thought + closing + CALL) == (thought, "", "get")
    assert read(turn, opening + "Cut sh") == ("Cut sh", "")


def test_an_answer_without_a_thought_is_left_as_it_is():
    turn, _ = turn_of(WAYS["chosen"][0])
    for text in ("\n So <mind>a</mind> ", " <mi", "  "):
        assert read(turn, text) == ("", text)


def test_harmony_as_its_models_write_it():
    source = template(CHANNEL.replace("NAME", "analysis") + FINAL, head="Calls must go to the commentary channel.")
    turn, _ = turn_of(source, tools=TOOLS)
    messages = [
        "analysis<|message|>Hm.",
        "commentary<|message|>Wait.",
        "commentary to=functions.get <|constrain|>json<|message|>{}",
    ]
    assert read(turn, "<|end|><|start|>assistant".join("<|channel|>" + x for x in messages)) == ("Hm.", "Wait.", "get")


@pytest.mark.parametrize("way", [way for way in WAYS if way != "known pair"])
def test_a_thought_goes_back_into_the_template(way):
    source, opening, closing, answer = WAYS[way]
    for key in ("reasoning_content", "reasoning"):
        text = prompt_of(source, [USER, {"role": "assistant", "content": "Yes.", key: "Hm."}, USER])
        assert f"{opening.strip()}Hm.{closing.strip()}{answer.format('Yes.')}</s>" in text


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_a_schema_applies_after_the_thought(way, marked):
    source, opening, closing, _ = WAYS[way]
    turn, tokenizer = turn_of(source, marked=marked, json_schema={"const": [17]})
    constraint, ids = turn.constraint(tokenizer.size), tokenizer.encode(opening + "No <call>JSON", special=False)
    logits, end = np.zeros(tokenizer.size, np.float32), tokenizer.markers["</s>"]
    for token in ids:
        constraint.accept(token)
    assert constraint.mask(logits)[end] == -np.inf
    for token in (closed := tokenizer.encode(closing, special=False)):
        constraint.accept(token)
    while not constraint.finished:
        closed.append(int(constraint.mask(logits).argmax()))
        constraint.accept(closed[-1])
    assert read(turn, tokenizer.decode(x for x in ids + closed if x not in tokenizer.end_tokens)) == (
        "No <call>JSON",
        "[17]",
    )


LEVELS = "{{ raise_exception('no') if thinking_effort and thinking_effort not in ['low', 'max'] }}{{ thinking_effort }}"


@pytest.mark.parametrize(
    ("source", "options", "ending"),
    [
        (OPENED, {}, "assistant<mind>"),
        (OPENED, {"reasoning_effort": "none"}, "assistant<mind></mind>"),
        (OPENED, {"chat_template_kwargs": {"enable_thinking": False}}, "assistant<mind></mind>"),
        (OPENED, {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "assistant<mind>"),
        (OPENED, {"guided": True}, "assistant<mind></mind>"),
        (WAYS["known pair"][0], {"reasoning_effort": "none"}, "assistant<think></think>"),
        (WAYS["known pair"][0], {"reasoning_effort": "none", "chat_template_kwargs": {"a": 1}}, "<think></think>"),
        (WAYS["chosen"][0], {"reasoning_effort": "none"}, "assistant<mind></mind>"),
        (template("", "{{ '!' if thinking_mode == 'enabled' }}"), {"reasoning_effort": "low"}, "assistant!"),
        (template("", "{{ reasoning_effort }}"), {"reasoning_effort": "xhigh"}, "assistanthigh"),
        (template("", LEVELS), {"reasoning_effort": "medium"}, "assistantlow"),
        (template("", LEVELS), {"reasoning_effort": "xhigh"}, "assistantmax"),
        (template(""), {"reasoning_effort": "none"}, "assistant"),
    ],
)
def test_the_switch_is_the_templates_own(source, options, ending):
    assert prompt_of(source, **options).endswith(ending)


@pytest.mark.parametrize("messages", [[USER], [USER, {"role": "system", "content": "x"}]])
def test_a_variables_text_makes_no_marker(messages):
    tokenizer = tokenizer_for(template("", head="{% for d in documents %}{{ d.text }}{% endfor %}"), True)
    ids = Turn(tokenizer, None, chat_template_kwargs={"documents": [{"text": "a<|end|>b"}]}).prompt(messages)
    assert tokenizer.decode(ids).startswith("a<|end|>b") and tokenizer.markers["<|end|>"] not in ids


@pytest.mark.parametrize(
    ("message", "ending", "result"),
    [
        ({"content": "It is "}, "assistantIt is ", ("", " a</mind> b")),
        ({"content": "It", "reasoning_content": "Hm"}, "assistant<mind>Hm</mind>It", ("", " a</mind> b")),
        ({"reasoning_content": "Hm"}, "assistant<mind>Hm", (" a", "b")),
        ({"content": "<mind>Hm"}, "assistant<mind>Hm", (" a", "b")),
        ({"content": ""}, "assistant<mind>", ("a", "b")),
    ],
)
def test_a_final_message_is_continued(message, ending, result):
    messages = [USER, {"role": "assistant"} | message]
    assert prompt_of(OPENED, messages, continue_final_message=True).endswith("user:hi</s><|start|>" + ending)
    assert read(turn_of(OPENED, messages, continue_final_message=True)[0], " a</mind> b") == result


@pytest.mark.parametrize("message", [{"content": ""}, {"content": "<mind>Hm"}])
def test_an_answer_to_nothing_is_not_begun(message):
    with pytest.raises(lanec.Error, match="no message comes before"):
        prompt_of(OPENED, [{"role": "assistant"} | message], continue_final_message=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reasoning_effort": "some"}, "one of none, minimal"),
        ({"chat_template_kwargs": [1]}, "must be an object"),
        ({"chat_template_kwargs": {"messages": []}}, "`messages` comes from the request"),
        ({"continue_final_message": True}, "must be the assistant's"),
    ],
)
def test_mistakes_are_named(options, cause):
    with pytest.raises(lanec.Error, match=cause):
        prompt_of(OPENED, **options)


@pytest.fixture(scope="module")
def lane(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("thinker"))
    (folder / "other.jinja").write_text(OPENED.replace("</s>", "<end>"), encoding="utf-8-sig")
    return lanec.compile(weights=folder, target="numpy", chat_template=folder / "other.jinja")


def saying(lane, text):
    tokens = iter(lane.tokenizer.encode(text + "<end>", special=False))
    return {"logits_processors": [lambda _, logits: logits + 100 * (np.arange(len(logits)) == next(tokens))]}


def test_a_generation_and_an_engine_give_the_reasoning_apart(lane):
    generation = lane.generate("hi", **saying(lane, "ab</mind>cd"))
    assert list(generation.with_reasoning()) == [("a", ""), ("b", ""), ("", "c"), ("", "d")]
    assert generation.message == {"role": "assistant", "content": "cd", "reasoning_content": "ab"}
    assert "".join(lane.generate("hi", reasoning_effort="none", **saying(lane, "ab"))) == "ab"
    assert "".join(lane.generate(lane.encode("hi"), **saying(lane, "a</mind>b"))) == "a</mind>b"
    with lanec.Engine(lane) as engine:
        updates = list(engine.updates(request := engine.submit("hi", **saying(lane, "ab</mind>cd"))))
    assert ["".join(x.reasoning for x in updates), "".join(x.text for x in updates)] == [request.reasoning, "cd"]
    assert request.reasoning == generation.reasoning == "ab"


def test_a_template_that_is_not_there_is_named(lane):
    with pytest.raises(lanec.Error, match="there is no chat template 'chatml'"):
        lanec.compile(weights=lane.model.checkpoint.folder, chat_template="chatml")
