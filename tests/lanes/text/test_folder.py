"""A Hugging Face folder's tokenizer. The expected values are those of transformers 5."""

import json
import shutil
from pathlib import Path

import pytest
from tiny_tokenizers import byte_level_metadata, load_tokenizer, sentencepiece_metadata

import lanec
from lanec.lanes.text.metadata import read_metadata
from lanec.lanes.text.vocabulary import NoTokenizer

HELLO = [{"role": "user", "content": "hello"}]
NAMES = {"bos_token": "<s>", "eos_token": "</s>"}


def loaded(folder, settings, model_type=None):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_tokenizer(folder, None, {"model_type": model_type})


def pieces(tokenizer, text):
    return tokenizer._backend.encode(text).tokens


@pytest.fixture
def lists(tmp_path):
    read_metadata(byte_level_metadata()).backend.model.save(str(tmp_path))
    return tmp_path


def saved(folder, metadata):
    read_metadata(metadata).backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(
    ("settings", "model_type", "expected"),
    [
        ({"tokenizer_class": "GPT2Tokenizer"}, "qwen3", "12 e Ì ģ"),
        ({"tokenizer_class": "GPT2Tokenizer"}, "qwen2", "1 2 Ã ©"),
        ({"tokenizer_class": "Qwen2TokenizerFast"}, "llama", "1 2 Ã ©"),
        ({}, "qwen3", "1 2 Ã ©"),
        ({"add_bos_token": True}, "mamba", "<s> 12 Ã ©"),
        ({"add_prefix_space": True}, "roberta", "<s> Ġ 12 e Ì ģ </s>"),
    ],
)
def test_a_vocabulary_with_merges_is_split_as_its_class_says(lists, settings, model_type, expected):
    assert pieces(loaded(lists, NAMES | settings, model_type), "12e\u0301") == expected.split()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({}, "names no class"), ({"tokenizer_class": "CLIPTokenizer"}, "`CLIPTokenizer` is not known")],
)
def test_no_splitting_is_assumed(lists, settings, cause):
    with pytest.raises(NoTokenizer, match=rf"vocab\.json .*{cause}"):
        loaded(lists, settings, "llama")
    (lists / "merges.txt").rename(lists / "vocab.txt")
    with pytest.raises(NoTokenizer, match=rf"vocab\.txt .*{cause}"):
        loaded(lists, settings, "llama")


@pytest.mark.parametrize(("lower", "word"), [(True, "a"), (False, "A")])
def test_word_pieces_have_their_frame_and_their_case(tmp_path, lower, word):
    (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\na\nA\n")
    tokenizer = loaded(tmp_path, {"do_lower_case": lower}, "bert")
    assert [tokenizer.decode([token]) for token in tokenizer.encode("A", end=True)] == ["[CLS]", word, "[SEP]"]
    assert tokenizer.frame(["a"], "a")[0].type_ids == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("settings", "model_type", "expected"),
    [
        ({}, "llama", "▁a </s> a"),
        ({"legacy": True}, "llama", "▁a </s> ▁a"),
        ({"add_prefix_space": False}, "llama", "a </s> a"),
        ({}, "mistral", "▁a </s> ▁a"),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, "llama", "▁a </s> ▁a"),
        ({"tokenizer_class": "GPT2Tokenizer"}, "llama", "▁a </s> ▁a"),
        ({"added_tokens_decoder": {"1": {"content": "</s>", "single_word": True}}}, "mistral", "▁a <0x3C>"),
    ],
)
def test_a_class_overrides_the_stages_of_tokenizer_json(tmp_path, settings, model_type, expected):
    folder = saved(tmp_path, sentencepiece_metadata(add_bos_token=False))
    tokenizer = loaded(folder, {"tokenizer_class": "LlamaTokenizerFast"} | settings, model_type)
    assert pieces(tokenizer, "a</s>a")[: len(expected.split())] == expected.split()


@pytest.mark.parametrize("prefix", ["", "<s>", "<s><s>"])
def test_a_chat_has_only_the_start_tokens_that_its_template_writes(tmp_path, prefix):
    template = prefix.replace("<s>", "{{ bos_token }}") + "{{ messages[0].content }}"
    tokenizer = loaded(saved(tmp_path, byte_level_metadata(add_bos_token=True)), NAMES | {"chat_template": template})
    assert tokenizer.decode(tokenizer.encode("hello")) == "<s>hello"
    assert tokenizer.decode(tokenizer.chat(HELLO)) == prefix + "hello"


def test_listed_special_tokens_are_whole(lists):
    tokenizer = loaded(lists, {"additional_special_tokens": ["ll", "absent"]}, "gpt2")
    assert pieces(tokenizer, "hell") == ["he", "ll"]
    assert tokenizer.size == loaded(lists, {}, "gpt2").size


def test_a_chat_with_tools_has_the_template_for_them(lists):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    tokenizer = loaded(lists, {"chat_template": named}, "gpt2")
    assert (tokenizer.render(HELLO), tokenizer.render(HELLO, [{"type": "function"}])) == ("plain", "tools")


def test_ids_work_where_text_is_refused(lists):
    golden = Path(__file__).parents[2] / "programs/goldens/llama"
    shutil.copytree(golden, lists, dirs_exist_ok=True)
    lane = lanec.compile(weights=lists, target="numpy")
    generation = lane.generate([1, 2], 3, ignore_end=True)
    assert (list(generation), len(generation.tokens)) == ([], 3)
    with pytest.raises(lanec.Error, match="names no class"):
        lane.generate("a", 3)
