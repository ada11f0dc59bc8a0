import json
import random
from datetime import datetime
from pathlib import Path

import pytest
import tokenizers
from tiny_tokenizers import (
    CONTROL,
    NORMAL,
    byte_level,
    byte_level_metadata,
    key_values,
    load_tokenizer,
    sentencepiece,
    sentencepiece_metadata,
)

from lanec import programs
from lanec.base.errors import Error
from lanec.lanes.text.metadata import read_metadata

GPT2 = {"model_type": "gpt2"}
HELLO = [{"role": "user", "content": "hello"}]
FRAGMENTS = ["Hello", " world", "I'm", "WE'LL", " ", "  ", "\n", "\r\n", "\t", "1", "2024", "3.14", "é", "日本語", "🦙"]
FRAGMENTS += ["...", "!?", "def f(x):", "\u00a0", "e\u0301", "<|endoftext|>", "<|im_end|>", "нещо", "½", "_", "\ufffd"]


def varied_texts(count=300):
    chance = random.Random(0)
    return ["".join(chance.choices(FRAGMENTS, k=chance.randrange(12))) for _ in range(count)]


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


@pytest.fixture
def backend():
    return read_metadata(byte_level_metadata()).backend


@pytest.fixture
def folder(tmp_path, backend):
    backend.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def with_template(template, **fields):
    return load_tokenizer(None, byte_level_metadata(**fields) | {"tokenizer.chat_template": template}, {})


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_text_survives_a_round_trip(make):
    tokenizer = make()
    for text in varied_texts():
        assert tokenizer.decode(tokenizer.encode(text, special=False)) == text


def test_decoding_any_ids_matches_the_tokenizers_package(backend):
    tokenizer, chance = byte_level(), random.Random(0)
    for _ in range(300):
        ids = [chance.randrange(3, tokenizer.size) for _ in range(8)]
        assert tokenizer.decode(ids) == backend.decode(ids)


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes():
    texts = sentencepiece_metadata()["tokenizer.ggml.tokens"]
    assert [texts[token] for token in sentencepiece().encode("abcé")] == ["<s>", "▁a", "bc", "<0xC3>", "<0xA9>"]
    bare = sentencepiece(add_space_prefix=False, add_bos_token=False)
    assert [texts[token] for token in bare.encode("abc")] == ["a", "bc"]
    assert bare.decode(bare.encode(" a")) == " a"


def test_added_tokens_are_whole_and_padding_is_left_out():
    tokenizer = byte_level()
    assert tokenizer.encode("<é></s>") == [2, 1]
    assert tokenizer.decode([2, 1]) == "<é></s>"
    assert tokenizer.size == len(byte_level_metadata()["tokenizer.ggml.tokens"]) - 2


def test_a_gguf_ends_on_eos_eot_eom_and_known_texts():
    metadata = byte_level_metadata(eot_token_id=7, eom_token_id=8)
    metadata["tokenizer.ggml.tokens"][2] = "<end_of_turn>"
    assert load_tokenizer(None, metadata, {"eos_token_id": 9}).end_tokens == {1, 2, 7, 8, 9}


def test_the_pretokenizer_decides_the_splits():
    assert len(byte_level(pre="gpt-2").encode("12")) == 1
    assert len(byte_level(pre="smollm").encode("12")) == 2


def test_every_listed_pretokenizer_keeps_all_of_the_text():
    rows = json.loads((Path(programs.__file__).parent / "pretokenizers.json").read_text())["pretokenizers"]
    text = "".join(FRAGMENTS)
    for row in (row for row in rows if "alphabet" not in row):
        tokenizer = byte_level(pre=row["names"][-1])
        assert tokenizer.decode(tokenizer.encode(text, special=False)) == text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": "rwkv"}, "kind `rwkv`"),
        ({"model": "llama"}, "`tokenizer.ggml.*no 'scores'"),
        ({"merges": ["no such"]}, "malformed"),
        ({"token_type": [1]}, "1 token types"),
        ({"tokens": 3}, "malformed"),
    ],
)
def test_a_bad_gguf_tokenizer_is_named(fields, cause):
    with pytest.raises(Error, match=cause):
        load_tokenizer(None, byte_level_metadata() | {f"tokenizer.ggml.{k}": v for k, v in fields.items()}, {})


def test_no_tokenizer(tmp_path):
    for folder, metadata in [(None, None), (tmp_path, {"general.name": "x"})]:
        with pytest.raises(Error, match="no tokenizer"):
            load_tokenizer(folder, metadata, {})


def test_bad_text_and_ids():
    tokenizer = byte_level()
    with pytest.raises(Error, match="character 1 is a lone surrogate"):
        tokenizer.encode("a\udc80")
    with pytest.raises(Error, match="not bytes"):
        tokenizer.encode(b"a")
    for token in (-1, tokenizer.size, 1.5):
        with pytest.raises(Error, match="not a token id"):
            tokenizer.decode([token])


def test_a_folder_gathers_end_tokens_from_every_file(folder):
    write(folder, special_tokens_map={"eos_token": {"content": "</s>"}}, generation_config={"eos_token_id": [5, 6]})
    assert load_tokenizer(folder, None, {"eos_token_id": 7}).end_tokens == {1, 5, 6, 7}
    with pytest.raises(Error, match="eos_token_id"):
        load_tokenizer(folder, None, {"eos_token_id": "x"})


def test_truncation_and_padding_are_ignored(tmp_path, backend):
    expected = backend.encode("a b c d").ids
    backend.enable_truncation(2)
    backend.enable_padding(length=50)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path, None, {}).encode("a b c d") == expected


@pytest.mark.parametrize(
    ("single", "add_bos", "start", "end"), [("<s> $A", False, [0], []), ("$A", True, [], []), ("$A <s>", None, [], [0])]
)
def test_tokenizer_json_says_what_goes_around_a_text(tmp_path, backend, single, add_bos, start, end):
    plain = backend.encode("hello").ids
    backend.post_processor = tokenizers.processors.TemplateProcessing(single=single, special_tokens=[("<s>", 0)])
    backend.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, tokenizer_config={"bos_token": "<s>", "add_bos_token": add_bos})
    tokenizer = load_tokenizer(tmp_path, None, {})
    assert tokenizer.start_token == 0
    assert tokenizer.encode("hello") == start + plain
    assert tokenizer.encode("hello", end=True) == start + plain + end
    assert tokenizer.encode("hello", special=False) == plain
    assert tokenizer.encode("<s>hello") == [0, *plain]


def test_vocab_and_merges_are_enough(tmp_path, backend):
    backend.model.save(str(tmp_path))
    size = backend.get_vocab_size()
    write(tmp_path, added_tokens={"<new>": size}, tokenizer_config={"eos_token": "</s>"})
    tokenizer = load_tokenizer(tmp_path, None, GPT2)
    assert tokenizer.encode("hello world</s><new>") == [*backend.encode("hello world").ids, 1, size]
    assert tokenizer.size == size + 1


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_damaged_file_is_named(folder, name):
    (folder / name).write_bytes(b'{"a\xff')
    with pytest.raises(Error, match=name):
        load_tokenizer(folder, None, {})


def test_where_a_template_comes_from(folder):
    def rendered():
        tokenizer = load_tokenizer(folder, None, {})
        assert tokenizer.has_template
        return tokenizer.decode(tokenizer.chat(HELLO))

    with pytest.raises(Error, match="no chat template"):
        load_tokenizer(folder, None, {}).chat(HELLO)
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    write(folder, tokenizer_config={"chat_template": named})
    assert rendered() == "listed"
    write(folder, chat_template={"chat_template": "json"})
    assert rendered() == "json"
    (folder / "chat_template.jinja").write_bytes("\ufeffjin\r\nja".encode())
    assert rendered() == "jin\nja"


@pytest.mark.parametrize("prefix", ["{{ bos_token }}", ""])
def test_a_gguf_chat_has_one_start_token(prefix):
    tokenizer = with_template(prefix + "{{ messages[0].content }}", add_bos_token=True)
    assert tokenizer.decode(tokenizer.chat(HELLO)) == "<s>hello"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("  {% if add_generation_prompt %}\nyes{% endif %}\n{{ eos_token }}", "yes</s>"),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{{ {'b': '<ü>', 'a': 1} | tojson }}", '{"b": "<ü>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% generation %}{{ messages[0].role }}{% endgeneration %}", "user"),
        ("{{ strftime_now('%Y') }}", str(datetime.now().year)),
    ],
)
def test_the_template_dialect(template, expected):
    tokenizer = with_template(template)
    assert tokenizer.decode(tokenizer.chat(HELLO)) == expected


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", HELLO, "refuses these messages: roles must alternate"),
        ("\n{% if %}", HELLO, "line 2"),
        ("{{ 1 + 'a' }}", HELLO, "TypeError"),
        ("{{ messages.append(1) }}", HELLO, "SecurityError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", HELLO, "RecursionError"),
        ("chatml", HELLO, "only its name, `chatml`"),
        ("x", [], "at least one message"),
        ("x", ["hello"], "message 0 has no `role`"),
        ("x", [{"role": "user"}], "`content`"),
    ],
)
def test_template_faults_are_errors(template, messages, cause):
    with pytest.raises(Error, match=cause):
        with_template(template).chat(messages)


@pytest.mark.parametrize(
    ("model", "pre"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
        ("openai-community/gpt2", "gpt-2"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "gpt-2"),
    ],
)
def test_both_routes_match_a_real_tokenizer(model, pre):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        path = Path(try_to_load_from_cache(model, "tokenizer.json") or hf_hub_download(model, "tokenizer.json"))
    except Exception as fault:
        pytest.skip(f"cannot download {model}: {fault}")
    original = tokenizers.Tokenizer.from_file(str(path))
    added = original.get_added_tokens_decoder()
    typed = [(original.id_to_token(i), CONTROL if i in added else NORMAL) for i in range(original.get_vocab_size())]
    merges = [m if isinstance(m, str) else " ".join(m) for m in json.loads(path.read_bytes())["model"]["merges"]]
    metadata = key_values(typed, model="gpt2", pre=pre, merges=merges)
    # transformers keeps the file's stages for this type of model, whatever the class.
    for tokenizer in (load_tokenizer(path.parent, None, {"model_type": "granite"}), load_tokenizer(None, metadata, {})):
        assert tokenizer.size == len(typed)
        for text in varied_texts():
            ids = original.encode(text).ids
            assert tokenizer.encode(text) == ids
            assert tokenizer.decode(ids) == original.decode(ids, skip_special_tokens=False)


SAVED = {
    "a BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16 with CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "CR and no last newline": lambda text: text.rstrip("\n").replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("kind", ["whole", "merges", "word pieces"])
def test_files_read_the_same_however_they_were_saved(tmp_path, backend, kind, how):
    if kind == "whole":
        backend.save(str(tmp_path / "tokenizer.json"))
    elif kind == "merges":
        backend.model.save(str(tmp_path))
    else:
        (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\n\u2028\nhe\n##llo\n", "utf-8")
    config = {"model_type": "bert"} if kind == "word pieces" else GPT2
    (tmp_path / "chat_template.jinja").write_text("{# é #}\n{{ messages[0].content }}\nhe\n", "utf-8")
    clean = load_tokenizer(tmp_path, None, config)
    assert clean.chat(HELLO) == ([4, 5, 4] if kind == "word pieces" else backend.encode("hello\nhe").ids)
    for path in tmp_path.iterdir():
        path.write_bytes(SAVED[how](path.read_text("utf-8")))
    again = load_tokenizer(tmp_path, None, config)
    assert (again.size, again.chat(HELLO)) == (clean.size, clean.chat(HELLO))


def test_an_empty_file_is_not_taken_for_an_empty_list_or_template(tmp_path, backend):
    backend.model.save(str(tmp_path))
    (tmp_path / "chat_template.jinja").touch()
    assert not load_tokenizer(tmp_path, None, GPT2).has_template
    (tmp_path / "merges.txt").write_text("\n")
    with pytest.raises(Error, match=r"merges\.txt is empty"):
        load_tokenizer(tmp_path, None, GPT2)


def test_a_panic_or_a_lone_surrogate_is_a_refusal(folder, backend):
    whole = json.loads(backend.to_str())
    whole["model"]["continuing_subword_prefix"] = "longer than a token"
    write(folder, tokenizer_config={"bos_token": "\ud800"})
    with pytest.raises(Error, match="special tokens"):
        load_tokenizer(folder, None, {})
    write(folder, tokenizer=whole, tokenizer_config={})
    with pytest.raises(Error, match=r"cannot read .*tokenizer\.json"):
        load_tokenizer(folder, None, {})


def test_an_absurd_id_is_refused(folder, backend):
    whole = json.loads(backend.to_str())
    whole["model"]["vocab"]["<s>"] = 2**31
    write(folder, tokenizer=whole)
    with pytest.raises(Error, match="has the id 2,147,483,648"):
        load_tokenizer(folder, None, {})


def test_a_huge_token_and_a_repeated_one_leave_the_rest_usable():
    metadata = sentencepiece_metadata()
    texts = metadata["tokenizer.ggml.tokens"]
    texts[texts.index("▁▁")], texts[texts.index("d")] = "a" * 2_000_000, "c"
    tokenizer = load_tokenizer(None, metadata, {})
    assert tokenizer.size == len(texts)
    assert tokenizer.decode(tokenizer.encode("ow", special=False)) == "ow"
