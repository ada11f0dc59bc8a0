"""Tool calls in each family of syntax: learnt from a template, read in any pieces, and forced by a grammar."""

import json
import random

import numpy as np
import pytest
from tiny_tokenizers import CONTROL, chatting

import lanec
from lanec.lanes.text.tool_calls.definitions import Function
from lanec.lanes.text.tool_calls.dialect import dialect_of
from lanec.lanes.text.tool_calls.literals import read_keywords
from lanec.lanes.text.tool_calls.reader import CallReader
from lanec.lanes.text.tool_calls.schemas import Schema
from lanec.lanes.text.tool_calls.syntax import PLAIN, Keywords, Tags
from lanec.lanes.text.tool_calls.tagged import tagged_value
from lanec.lanes.text.turn import Turn

EACH = "{% for c in m.tool_calls %}{% set f = c.function %}"
END = "{% endfor %}"
PAIRS, VALUE = "{% for k, v in f.arguments.items() %}", "{{ v if v is string else v | tojson }}"
COMMA = "{{ '' if loop.last else ', ' }}"
XML = (
    "{% macro xml(v) %}{% if v is mapping %}{% for k, x in v.items() %}<{{ k }}>{{ xml(x) }}</{{ k }}>{% endfor %}"
    "{% elif v is sequence and v is not string %}{% for x in v %}<item>{{ xml(x) }}</item>{% endfor %}"
    "{% else %}{{ v }}{% endif %}{% endmacro %}"
)
WAYS = {
    "wrapped": EACH + "<call>\n{{ f | tojson }}\n</call>" + END,
    "listed": "[CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}",
    "with ids": EACH + "[CALLS]{{ f.name }}[ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}" + END,
    "fenced": EACH + "<run>{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```</run>" + END,
    "bare": "{% if m.tool_calls[1:] %}{{ raise_exception('one') }}{% endif %}{{ m.tool_calls[0].function | tojson }}",
    "tagged": EACH + "<call>\n<fn={{ f.name }}>\n{% for k, v in f.arguments.items() %}<arg={{ k }}>\n"
    "{{ v if v is string else v | tojson }}\n</arg>\n" + END + "</fn>\n</call>" + END,
    "numbered": EACH + "<call>fn.{{ f.name }}:{{ loop.index0 }}<q>{{ f.arguments | tojson }}</call>" + END,
    "named by id": EACH + "<call>{{ c.id }}<q>{{ f.arguments | tojson }}</call>" + END,
    "named twice": EACH + "<call>to {{ f.name }}<q>{{ f | tojson }}</call>" + END,
    "as text": EACH + "{{ '<call>' + f.name + '<q>' + f.arguments + '</call>' }}" + END,
    "typed": EACH + '<call><fn name="{{ f.name }}">' + PAIRS + '<arg key="{{ k }}" text="{{ (v is string) | tojson }}">'
    + VALUE + "</arg>" + END + "</fn></call>" + END,
    "nested": XML + EACH + '<call><fn name="{{ f.name }}">{{ xml(f.arguments) }}</fn></call>' + END,
    "python": "<call>[" + EACH + "{{ f.name }}(" + PAIRS + "{{ k }}={{ v | pprint }}" + COMMA + END + ")" + COMMA + END
    + "]</call>",
    "quoted": EACH + "<call>run:{{ f.name + '{' }}" + PAIRS + "{{ k }}:{{ '<q>' ~ v ~ '<q>' if v is string else v }}"
    + COMMA + END + "}</call>" + END,
}  # fmt: skip
DEEP = {"type": "object", "properties": {"a": {"type": "array", "items": {"type": "object"}}}}
SHAPE = {"properties": {"text": {"type": "string"}, "code": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}
SHAPE["properties"]["deep"] = DEEP
SCHEMAS = {"get": SHAPE, "get_all": {}}
CALLS = [("get", {"text": " a \"}\\ é')\n", "code": "7", "n": 7, "deep": {"a": [{}, {"a": True}]}}), ("get_all", {})]
ON = {"properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
FUNCTIONS = [Function(name="get", parameters=ON, strict=True), Function(name="get_all")]
TOOLS = [{"type": "function", "function": function._asdict()} for function in FUNCTIONS]
USER = {"role": "user", "content": "hi"}


def tokenizer_for(calls="", tools="{{ tools | tojson }}", marked=True):
    turn = "{{ m.role }}:{% if m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"
    template = tools + "{% for m in messages %}" + turn + "{% if m.tool_calls %}" + calls + "{% endif %}</s>" + END
    markers = ["<call>", "</call>", "[CALLS]", "<think>", "</think>", "<q>", "<|python_tag|>"] * marked
    return chatting(template + "{% if add_generation_prompt %}assistant:{% endif %}", dict.fromkeys(markers, CONTROL))


def written(tokenizer, calls):
    calls = [{"id": "abc123xyz", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    message = dialect_of(tokenizer).form.given({"role": "assistant", "content": "", "tool_calls": calls})
    return tokenizer.render([message], answer=False).partition("</think>")[2].removesuffix("</s>")


def read(syntax, text, longest):
    reader, chance, content, calls = CallReader(syntax, SCHEMAS), random.Random(0), "", {}
    while text:
        cut = chance.randint(1, longest)
        piece, text = text[:cut], text[cut:]
        for delta in reader.read(piece, last=not text):
            if isinstance(delta, str):
                content += delta
            else:
                calls.setdefault(delta.number, [delta.head and delta.head.name, ""])[1] += delta.text
    assert [[call.name, call.text] for call in reader.calls] == list(calls.values())
    assert reader.complete == bool(calls)
    return content, [(name, json.loads(arguments)) for name, arguments in calls.values()]


@pytest.mark.parametrize("longest", [1, 5, 1000])
@pytest.mark.parametrize("way", WAYS)
def test_what_a_template_writes_is_read_back(way, longest):
    tokenizer = tokenizer_for(WAYS[way])
    dialect = dialect_of(tokenizer)
    calls = CALLS[:1] if way == "bare" else CALLS
    assert read(dialect.syntax, f"Wait < 1.\n{written(tokenizer, calls)} Done.", longest) == ("Wait < 1. Done.", calls)
    for text in (written(tokenizer, [("other", {})]), f"a {dialect.syntax.opening}ge", "\n two  words \n"):
        assert read(dialect.syntax, text, longest) == (text, [])


def test_whitespace_in_a_call_is_free():
    assert read(PLAIN, '<tool_call>{ "name":"get",\n "arguments":{"n":1} }</tool_call>', 1) == ("", [("get", {"n": 1})])


@pytest.mark.parametrize("longest", [1, 4, 1000])
@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>[{"arguments": {"n": 1}, "name": "get"}, {"name": "get_all", "arguments": {}}]',  # Granite 3.1's
        '<|tool_call|>[{"name": "get", "arguments": {"n": 1}}, {"arguments": {}, "name": "get_all"}]',
        '<|tool_call|>{"type": "function", "name": "get", "parameters": "{\\"n\\": 1}"}\n{"name": "get_all"}',
    ],
)
def test_calls_are_read_as_trained_models_write_them(text, longest):
    syntax = dialect_of(tokenizer_for(tools="Use <|tool_call|>: {{ tools | tojson }}")).syntax
    assert read(syntax, "So. " + text, longest) == ("So.", [("get", {"n": 1}), ("get_all", {})])


@pytest.mark.parametrize("text", ['{"name": "get", "age": 3}', '{"name": "Ann", "arguments": {}}', '{"name": "get'])
def test_json_that_is_no_call_stays_text(text):
    assert read(dialect_of(tokenizer_for(WAYS["bare"])).syntax, text, 2) == (text, [])


@pytest.mark.parametrize(
    ("way", "text"),
    [
        ("tagged", "<fn=get>\n<arg=text>\n7\n</arg>\n</fn>\n</call>"),
        ("tagged", "<call>\n<fn=get>\n<arg=text>\n7\n</fn>\n</call>"),
        ("tagged", '<tool_call>{"name": "get", "arguments": {"text": "7"}}</tool_call>'),
        ("with ids", '[CALLS]get[ARGS]{"text": "7"}'),
        ("bare", '<|python_tag|>{"name": "get", "parameters": {"text": "7"}}'),
    ],
)
def test_the_usual_slips_are_forgiven(way, text):
    assert read(dialect_of(tokenizer_for(WAYS[way])).syntax, text, 3) == ("", [("get", {"text": "7"})])


@pytest.mark.parametrize("way", WAYS)
def test_damaged_calls_are_read_the_same_however_they_are_cut(way):
    tokenizer, chance = tokenizer_for(WAYS[way]), random.Random(0)
    whole = "So " + written(tokenizer, CALLS[:1]) * 2
    for _ in range(20):
        start, stop = chance.choices(range(len(whole)), k=2)
        text, results = whole[:start] + whole[stop:], []
        for length in (1, 6, 1000):
            reader = CallReader(dialect_of(tokenizer).syntax, SCHEMAS)
            parts = [x for at in range(0, len(text), length) for x in reader.read(text[at : at + length], False)]
            words = "".join(x for x in parts + reader.read("", True) if isinstance(x, str))
            results.append((words, [call[1:] for call in reader.calls], reader.complete))
        assert results[0] == results[1] == results[2], text


def test_a_grammar_sorts_the_arguments_if_the_template_does():
    tokenizer = tokenizer_for(WAYS["quoted"].replace("f.arguments.items()", "f.arguments | dictsort"))
    tools = tool(parameters={"properties": {key: {"const": 1} for key in "ba"}, "required": [*"ba"]})
    [(_, arguments)] = answer(tokenizer, 0, tools=tools, tool_choice="required", parallel_tool_calls=False)[2]
    assert list(arguments) == ["a", "b"]


TEXT, NULL = {"type": "string"}, {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/a"}, "2", "2"),
        ({"$ref": "#/$defs/loop"}, "2", "2"),
        ({"oneOf": [TEXT, NULL]}, "2", "2"),
        ({"oneOf": [TEXT, NULL]}, "null", None),
        ({"allOf": [TEXT]}, "true", "true"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "null"}, "null", "null"),
        ({"type": ["string", "array"]}, "[1]", [1]),
        ({"type": "array"}, "[True, None, {'z': 's'}]", [True, None, {"z": "s"}]),
        ({"type": "boolean"}, "False", False),
        ({"type": "number"}, "NaN", "NaN"),
        ({}, "two words", "two words"),
        (TEXT, "<![CDATA[a<b]]>", "a<b"),
    ],
)
def test_a_tagged_value_has_the_type_of_its_schema(schema, text, value):
    root = {"$defs": {"a": TEXT, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"$ref": "#/$defs/a"}]}}}
    found = tagged_value(text, Tags("<a=", ">", "</a>", cdata=True), Schema(schema, root))
    assert (found, type(found)) == (value, type(value))


def test_keywords_may_hold_quotes_that_are_not_escaped():
    text = r"""a='it's, "so"', b="\u00e9\n\d", c=(-1.5e1, {k: None},),"""
    assert read_keywords(text, Keywords("=", ", ")) == {"a": 'it\'s, "so"', "b": "é\n\\d", "c": [-15.0, {"k": None}]}


def answer(tokenizer, seed, start="", **options):
    """What a model that knows nothing is led to write after `start`."""
    turn = Turn(tokenizer, **options)
    turn.prompt([USER])
    constraint, reader = turn.constraint(tokenizer.size), turn.reader()
    chance, ids = np.random.default_rng(seed), tokenizer.encode(start, special=False)
    for token in ids:
        constraint.accept(token)
    while not constraint.finished:
        ids.append(int(constraint.mask(chance.standard_normal(tokenizer.size, np.float32)).argmax()))
        constraint.accept(ids[-1])
    reader.read(tokenizer.decode(ids).removesuffix("</s>"), last=True)
    return reader.reasoning, reader.text, [(call.name, call.arguments) for call in reader.calls]


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_a_grammar_makes_any_model_call_rightly_in_its_own_syntax(way, marked):
    tokenizer = tokenizer_for(WAYS[way], marked=marked)
    allowed = [("get", {"on": True}), ("get", {"on": False}), ("get_all", {})]
    draft, opening = written(tokenizer, CALLS[1:]), dialect_of(tokenizer).syntax.opening
    reasoning, text, calls = answer(tokenizer, 0, f"<think>{draft}</think>", tools=TOOLS, tool_choice="required")
    assert (reasoning, text) == (draft, "") and calls and all(call in allowed for call in calls)
    _, text, [call] = answer(tokenizer, 1, f"So {opening}", tools=TOOLS, parallel_tool_calls=False)
    assert text == "So" and call in allowed
    assert answer(tokenizer, 0, "No call.</s>", tools=TOOLS) == ("", "No call.", [])
    assert answer(tokenizer, 0, "1", tools=TOOLS, json_schema={"const": 17}) == ("", "17", [])


@pytest.mark.parametrize("way", ["tagged", "typed", "nested", "python", "quoted"])
def test_forced_values_keep_their_types(way):
    tokenizer = tokenizer_for(WAYS[way])
    properties = {"a": {"$ref": "#/$defs/a"}, "b": {"type": "string", "pattern": "^</arg>7$"}, "c": {"const": [1]}}
    shape = {"properties": properties | {"text": TEXT}, "required": [*"abc"], "$defs": {"a": {"enum": ["1"]}}}
    tools, syntax = tool(parameters=shape, strict=True), dialect_of(tokenizer).syntax
    fixed = {"a": "1", "b": "</arg>7", "c": [1]}
    given = fixed | {"b": fixed["b"] if way == "python" else json.dumps(fixed["b"]), "text": "a <b> 1"}
    text = syntax.write([{"name": "get", "arguments": given}]).replace('<q>"', '"').replace('"<q>', '"')
    found = answer(tokenizer, 0, text + "</s>", tools=tools, tool_choice="required")
    assert found == ("", "", [("get", fixed | {"text": "a <b> 1"})])


@pytest.mark.parametrize(
    ("start", "piece"), [("<call><fn=get><arg=text>", "<b>x</b>"), ("<call><fn=get></fn></call>", "so "), ("a", "  ")]
)
def test_text_that_is_held_back_is_searched_once(start, piece):
    reader = CallReader(dialect_of(tokenizer_for(WAYS["tagged"])).syntax, SCHEMAS)
    for text in (start, *[piece] * 100):
        reader.read(text, last=False)
    assert len(reader._held) >= 100 * len(piece) and len(reader._held) - reader._searched < 10


def history(tokenizer):
    call = {"id": "1", "function": {"name": "get", "arguments": '{"on":true}'}}
    messages = [USER, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "lit"}, USER]
    return tokenizer.decode(Turn(tokenizer, TOOLS).prompt(messages))


def test_a_template_that_knows_no_tools_has_them_described():
    with pytest.warns(lanec.Notice, match="describes the tools"):
        text = history(tokenizer_for(tools=""))
    assert text.startswith("user:You can call these tools:") and '"name": "get_all"' in text
    assert '<tool_call>\n{"name": "get", "arguments": {"on": true}}\n</tool_call></s>' in text
    assert text.endswith("user:<tool_response>\nlit\n</tool_response>\nhi</s>assistant:")


def test_a_template_that_only_names_its_marker_is_looked_up():
    text = history(tokenizer_for(tools="Use <|tool_call|>: {{ tools | tojson }}"))
    assert '<|tool_call|>[{"name": "get", "arguments": {"on": true}}]</s>tool:lit</s>' in text


@pytest.mark.filterwarnings("ignore:the chat template does not list")
@pytest.mark.parametrize("listing", ["{{ tools | tojson }}", ""], ids=["listed", "described"])
def test_a_result_that_follows_a_sequence_gives_the_whole_conversations_prompt(listing):
    tokenizer = tokenizer_for(WAYS["wrapped"], listing)
    use = Turn(tokenizer, TOOLS)
    text = dialect_of(tokenizer).syntax.write([{"name": "get", "arguments": {"on": True}}])
    reader, result = use.reader(), {"role": "tool", "content": "lit"}
    reader.read(text, last=True)
    assert [(call.name, call.arguments) for call in reader.calls] == [("get", {"on": True})]
    earlier = use.prompt([USER]) + tokenizer.encode("<think></think>" + text, special=False)
    whole = use.prompt([USER, reader.message, result])
    assert tokenizer.decode(earlier + use.prompt([result], after=earlier)) == tokenizer.decode(whole)


def test_calls_go_one_to_a_message_if_the_template_takes_no_more():
    calls = [{"id": name, "function": {"name": name, "arguments": ""}} for name in ("get", "get_all")]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "of " + call["id"]} for call in calls[::-1]]
    tokenizer = tokenizer_for(WAYS["bare"])
    text = tokenizer.decode(Turn(tokenizer, TOOLS).prompt([*called(calls), *results]))
    turn = 'assistant:<think></think>{"name": "NAME", "arguments": {}}</s>tool:of NAME</s>'
    assert text.endswith(turn.replace("NAME", "get_all") + turn.replace("NAME", "get") + "assistant:")


@pytest.mark.filterwarnings("ignore:the chat template does not list")
def test_a_template_that_writes_calls_but_lists_no_tools_keeps_its_syntax():
    text = history(tokenizer_for(WAYS["python"], tools=""))
    assert '<call>[tool_name(parameter="value")]</call>' in text and "<call>[get(on=True)]</call></s>tool:lit" in text


@pytest.mark.filterwarnings("ignore:the chat template does not list")
def test_the_prompts_own_markers_stay_and_a_clients_are_text():
    tokenizer = tokenizer_for(WAYS["wrapped"], tools="")
    ids = Turn(tokenizer, tool(description="<call>")).prompt(
        [{"role": x, "content": "<call>"} for x in ("user", "tool")]
    )
    assert (tokenizer.decode(ids).count("<call>"), ids.count(tokenizer.markers["<call>"])) == (4, 1)


def test_a_call_that_is_cut_short_has_no_arguments():
    reader = CallReader(PLAIN, SCHEMAS)
    reader.read('<tool_call>{"name": "get", "arguments": {"n"', last=True)
    with pytest.raises(lanec.Error, match="call to `get` is not valid JSON"):
        reader.calls[0].arguments  # noqa: B018


def tool(**function):
    return [{"type": "function", "function": {"name": "get"} | function}]


def called(call):
    return [USER, {"role": "assistant", "tool_calls": call}]


LOOP = {}
LOOP |= {"a": LOOP, "b": LOOP}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"tools": TOOLS[0]}, "`tools` cannot be used: it must be a list"),
        ({"tools": [len]}, r"`tools\[0\]` cannot be used"),
        ({"tools": [{"name": "get"}]}, r"`tools\[0\].type`"),
        ({"tools": tool(name="a b")}, "function.name`"),
        ({"tools": tool(parameter={})}, "did you mean `parameters`"),
        ({"tools": tool(strict=1)}, "true or false"),
        ({"tools": tool(parameters={"enum": {1, 2}})}, "cannot be written as JSON"),
        ({"tools": tool(parameters=LOOP)}, "nested too deeply"),
        ({"tools": tool(parameters={"properties": 3}, strict=True)}, "`tools` cannot be used"),
        ({"tool_choice": "get"}, "`tool_choice` cannot be used"),
        ({"json_schema": "[]"}, "`json_schema` cannot be read"),
        ({"messages": "hi"}, "a list of at least one message"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "type 'image'"),
        ({"messages": called(3)}, "needs a `name`"),
        ({"messages": called([{"function": {"name": "get", "arguments": {"a": {1}}}}])}, "written as JSON"),
    ],
)
def test_a_python_callers_mistakes_are_named(given, cause):
    tokenizer, given = tokenizer_for(WAYS["wrapped"]), {"tools": TOOLS, "messages": [USER]} | given
    messages = given.pop("messages")
    with pytest.raises(lanec.Error, match=cause):
        use = Turn(tokenizer, **given)
        use.prompt(messages)
        use.constraint(tokenizer.size)
