"""Tool calls in each family of syntax: learnt from a template, read in any pieces, and forced by a grammar."""

import json
import random

import pytest
from tiny_tokenizers import CONTROL, byte_level_metadata, load_tokenizer

import lanec
from lanec.lanes.text.tool_calls.definitions import Function
from lanec.lanes.text.tool_calls.reader import CallReader, Pattern
from lanec.lanes.text.tool_calls.syntax import PLAIN, dialect_of
from lanec.lanes.text.turn import Turn

EACH = "{% for c in m.tool_calls %}{% set f = c.function %}"
END = "{% endfor %}"
WAYS = {
    "wrapped": EACH + "<call>\n{{ f | tojson }}\n</call>" + END,
    "listed": "[CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}",
    "with ids": EACH + "[CALLS]{{ f.name }}[ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}" + END,
    "fenced": EACH + "<run>{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```</run>" + END,
    "bare": "{% if m.tool_calls[1:] %}{{ raise_exception('one') }}{% endif %}{{ m.tool_calls[0].function | tojson }}",
    "tagged": EACH + "<call>\n<fn={{ f.name }}>\n{% for k, v in f.arguments.items() %}<arg={{ k }}>\n"
    "{{ v if v is string else v | tojson }}\n</arg>\n" + END + "</fn>\n</call>" + END,
}
SHAPE = {"properties": {"text": {"type": "string"}, "code": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}
SCHEMAS = {"get": SHAPE, "get_all": {}}
CALLS = [("get", {"text": ' a "}\\ é\n', "code": "7", "n": 7, "deep": {"a": [{}]}}), ("get_all", {})]
ON = {"properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
FUNCTIONS = [Function(name="get", parameters=ON, strict=True), Function(name="get_all")]
TOOLS = [{"type": "function", "function": function._asdict()} for function in FUNCTIONS]
USER = {"role": "user", "content": "hi"}


def tokenizer_for(calls="", tools="{{ tools | tojson }}"):
    turn = "{{ m.role }}:{% if m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"
    template = tools + "{% for m in messages %}" + turn + "{% if m.tool_calls %}" + calls + "{% endif %}</s>" + END
    metadata = byte_level_metadata() | {
        "tokenizer.chat_template": template + "{% if add_generation_prompt %}assistant:{% endif %}"
    }
    metadata["tokenizer.ggml.tokens"][-2:] = ["<call>", "</call>", "[CALLS]", "<think>"]
    metadata["tokenizer.ggml.token_type"][-2:] = [CONTROL] * 4
    return load_tokenizer(None, metadata, {})


def written(tokenizer, calls):
    calls = [{"id": "abc123xyz", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    text = tokenizer.render([{"role": "assistant", "content": "", "tool_calls": calls}], answer=False)
    return text.partition("</think>")[2].removesuffix("</s>")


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
    assert (reader.text, [[call.name, call.text] for call in reader.calls]) == (content, list(calls.values()))
    assert reader.complete == bool(calls)
    return content, [(name, json.loads(arguments)) for name, arguments in calls.values()]


@pytest.mark.parametrize("longest", [1, 5, 1000])
@pytest.mark.parametrize("way", WAYS)
def test_what_a_template_writes_is_read_back(way, longest):
    tokenizer = tokenizer_for(WAYS[way])
    dialect = dialect_of(tokenizer)
    assert (dialect.writes_calls, dialect.lead) == (True, "<think></think>")
    calls = CALLS[:1] if way == "bare" else CALLS
    assert read(dialect.syntax, f"Wait < 1.\n{written(tokenizer, calls)} Done.", longest) == ("Wait < 1. Done.", calls)
    for text in (written(tokenizer, [("other", {})]), f"a {dialect.syntax.opening}ge", "\n two  words \n"):
        assert read(dialect.syntax, text, longest) == (text, [])


def test_whitespace_in_a_call_is_free():
    assert read(PLAIN, '<tool_call>{ "name":"get",\n "arguments":{"n":1} }</tool_call>', 1) == ("", [("get", {"n": 1})])


class Metered:
    """A regular expression that counts the characters that it is asked to search."""

    def __init__(self, pattern, counts):
        self.pattern, self.counts, self.match = pattern, counts, pattern.match

    def search(self, text, start=0):
        self.counts.append(len(text) - start)
        return self.pattern.search(text, start)


@pytest.mark.parametrize(
    ("start", "piece"), [("<call><fn=get><arg=text>", "<b>x</b>"), ("<call><fn=get></fn></call>", "so "), ("a", "  ")]
)
def test_text_that_is_held_back_is_searched_once(start, piece):
    reader, counts = CallReader(dialect_of(tokenizer_for(WAYS["tagged"])).syntax, SCHEMAS), []
    for name, value in vars(reader).items():
        if isinstance(value, Pattern):
            setattr(reader, name, Pattern(*(Metered(pattern, counts) for pattern in value)))
    for text in (start, *[piece] * 500):
        reader.read(text, last=False)
    assert 500 * len(piece) <= sum(counts) < 3 * 500 * len(piece)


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
