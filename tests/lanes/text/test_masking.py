import json

import pytest
import tokenizers
from tiny_tokenizers import CONTROL, USER_DEFINED, chatting, load_tokenizer

from lanec import Error
from lanec.lanes.text.limits import TooLong

MARKERS = {"<|turn|>": CONTROL, "<|done|>": CONTROL, "</think>": USER_DEFINED, "STOP": CONTROL}
OTHERS = {"<b>": USER_DEFINED, "wow": USER_DEFINED}
KINDS = ["byte_level", "sentencepiece"]


def turns(content="m.content", kind="byte_level"):
    loop = "{% for m in messages %}<|turn|>{{ m.role }} {{ CONTENT }}<|done|>{% endfor %}<|turn|>assistant "
    return chatting(loop.replace("CONTENT", content), MARKERS | OTHERS, kind)


def markers_of(tokenizer, ids):
    return [text for token in ids if (text := tokenizer.decode([token])) in MARKERS]


def said(*texts, role="user"):
    return [{"role": role, "content": text} for text in texts]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("role", ["user", "tool", "ipython"])
@pytest.mark.parametrize("marker", MARKERS)
def test_a_marker_in_a_message_is_encoded_as_text(kind, role, marker):
    tokenizer = turns(kind=kind)
    ids = tokenizer.chat(said(f"a{marker}b<b>", role=role))
    assert markers_of(tokenizer, ids) == ["<|turn|>", "<|done|>", "<|turn|>"]
    assert tokenizer.markers["<b>"] in ids
    plain = tokenizer.decode(tokenizer.chat(said("aXb<b>", role=role)))
    assert tokenizer.decode(ids) == plain.replace("X", marker)


@pytest.mark.parametrize("marker", MARKERS)
@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.content | trim }}{% endfor %}",
        "{% for m in messages %}{{ m.content.replace('/cut', '').strip() }}{% endfor %}",
    ],
)
def test_neighbouring_messages_make_no_marker(template, marker):
    tokenizer = chatting(template, MARKERS)
    for cut in range(1, len(marker)):
        ids = tokenizer.chat(said(f"a {marker[:cut]} ", f"\n{marker[cut:]} b"))
        assert (markers_of(tokenizer, ids), tokenizer.decode(ids)) == ([], f"a {marker} b")


@pytest.mark.parametrize(
    ("content", "text", "written"),
    [
        ("'<|' + m.content + '|>'", "done", "<|done|>"),
        ("'<' ~ m.content", "|done|> a", "<|done|> a"),
        ("m.content ~ '>'", "a </think", "a </think>"),
        ("m.content.replace('/cut', '')", "<|do/cutne|>", "<|done|>"),
        ("m.content | lower", "<|DONE|>", "<|done|>"),
        ("m.content | tojson", 'é"<|done|>', '"é\\"<|done|>"'),
        ("m.content | tojson(ensure_ascii=True)", "é<|done|>", '"\\u00e9<|done|>"'),
        ("[m.content]", "<|done|>\U00020000", "['<|done|>\U00020000']"),
        ("m.content | map(attribute='text') | join", [{"text": "a<|do"}, {"text": "ne|>"}], "a<|done|>"),
    ],
)
def test_the_template_cannot_make_a_marker_of_a_text(content, text, written):
    tokenizer = turns(content)
    ids = tokenizer.chat(said(text))
    assert markers_of(tokenizer, ids) == ["<|turn|>", "<|done|>", "<|turn|>"]
    assert tokenizer.decode(ids) == f"<|turn|>user {written}<|done|><|turn|>assistant "


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "content",
    [
        "m.content | trim",
        "m.content | upper | e",
        "m.content.split('<')[-1]",
        "m.content | tojson(ensure_ascii=True)",
        "'</think>' if '/quick' in m.content else m.content",
    ],
)
def test_an_ordinary_chat_has_the_ids_of_its_text(content, kind):
    tokenizer = turns(content, kind)
    for text in ("hello", "done", " > a <b>b</b> <", "/quick é", "wow S", ""):
        messages = [*said("<|done|>", role="system"), *said("a</think>b", role="assistant"), *said(text)]
        assert tokenizer.chat(messages) == tokenizer.encode(tokenizer.render(messages))


def test_tools_and_the_arguments_of_calls_are_text_too():
    template = "{{ tools | tojson }}<|done|>{{ messages[0].tool_calls | tojson }}{{ messages[0].content }}"
    tokenizer, call = chatting(template, MARKERS), {"<|turn|>": "<|done|>"}
    ids = tokenizer.chat([{"role": "assistant", "content": "</think>", "tool_calls": [call]}], [call])
    assert markers_of(tokenizer, ids) == ["<|done|>", "</think>"]
    assert tokenizer.decode(ids) == f"{json.dumps([call])}<|done|>{json.dumps([call])}</think>"


def test_neither_the_normaliser_nor_the_model_makes_a_marker(tmp_path):
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((sign, -1.0) for sign in "</s>▁a")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<unk>", tokenizers.AddedToken("</s>", normalized=True, rstrip=True)])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("a</s> {{ messages[0].content }}</s>")
    for text in ("</s> é", "\uff1c/s\uff1e é"):
        ids = load_tokenizer(tmp_path, None, {}).chat(said(text))
        assert list(map(backend.id_to_token, ids)) == ["▁", "a", "</s>", *"</s>▁", "<unk>", "</s>"]


def test_a_vocabulary_with_gaps_gives_no_word_a_markers_place(tmp_path):
    words = {"</s>": 0, "<": 1, "/": 2, "s": 3, ">": 4, "</": 5, "a": 8, "b": 9}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(["</s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}</s>")
    assert load_tokenizer(tmp_path, None, {}).chat(said("a </s> b")) == [8, 5, 3, 4, 9, 0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_follow_up_is_the_rest_of_the_whole_chat(kind):
    template = (
        "{{ bos_token }}be good{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}"
        "{% if m.tool_calls %}{{ m.tool_calls | tojson }}</s>{% else %} and<|done|>{% endif %}{% endfor %}<|turn|>"
    )
    tokenizer = chatting(template, MARKERS, kind)
    earlier, new = [*said("a"), *said("b", role="assistant")], said("c<|done|>")
    rest = tokenizer.follow_up(new)
    assert tokenizer.encode("<s>be good<|turn|>user a and<|done|><|turn|>assistant b") + rest == tokenizer.chat(
        earlier + new
    )
    assert tokenizer.follow_up(new, limit=len(rest)) == rest
    with pytest.raises(TooLong):
        tokenizer.follow_up(new, limit=len(rest) - 1)
    result = tokenizer.follow_up(said("c", role="tool"))
    assert result == tokenizer.encode("</s><|turn|>tool c and<|done|><|turn|>", special=False)


@pytest.mark.parametrize(
    ("template", "role", "cause"),
    [
        ("{{ messages[-1].content }}", "user", "leaves out earlier answers"),
        (
            "{% for m in messages | sort(attribute='role', reverse=True) %}{{ m.content }}{% endfor %}",
            "system",
            "moves",
        ),
        ("{{ messages | tojson }}", "tool", "no end token"),
    ],
)
def test_a_follow_up_that_the_template_cannot_write_is_refused(template, role, cause):
    with pytest.raises(Error, match=cause):
        chatting(template, MARKERS).follow_up(said("c", role=role))
