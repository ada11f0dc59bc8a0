"""A GGUF file's tokenizer. The expected values are those of llama.cpp."""

import pytest
from tiny_tokenizers import (
    CONTROL,
    NORMAL,
    USER_DEFINED,
    byte_level_metadata,
    load_tokenizer,
    sentencepiece_metadata,
    with_tokens,
)

from lanec.lanes.text.metadata import read_metadata
from lanec.lanes.text.tokenizer import BYTE_OF
from lanec.lanes.text.vocabulary import NoTokenizer
from lanec.weights.text_files import bundled

SPLITS = {
    "default": "I|'|M| abCd| éÉ|/|\n|/| a|$|`|b| | |123|456|7| 日本語か|。| e|\u0301| x|\u200c|y|  \n\n ",
    "falcon": "I|'|M| abCd| éÉ|/|\n|/| a|$`|b| | |123|456|7| 日本語か|。| e|\u0301| x|\u200c|y|  \n\n ",
    "gpt-2": "I|'|M| abCd| éÉ|/|\n|/| a|$`|b| | 1234567| 日本語か|。| e|\u0301| x|\u200c|y|  \n\n ",
    "smollm": "I|'|M| abCd| éÉ|/|\n|/| a|$`|b|  |1|2|3|4|5|6|7| 日本語か|。| e|\u0301| x|\u200c|y|  \n\n ",
    "chameleon": "I|'|M| abCd| éÉ|/|\n|/| a|$|`|b|  |1|2|3|4|5|6|7| 日本語か|。| e|\u0301| x|\u200c|y|  |\n|\n| ",
    "llama-bpe": "I|'M| abCd| éÉ|/\n|/| a|$`|b| | |123|456|7| 日本語か|。| e|\u0301| x|\u200cy|  \n\n| ",
    "glm4": "I|'M| abCd| éÉ|/\n|/| a|$`|b| | |123|456|7| 日本語か|。| e|\u0301| x|\u200cy|  \n\n| ",
    "dbrx": "I|'M| abCd| éÉ|/\n|/| a|$`|b| | |123|456|7| 日本語か|。| e|\u0301| x|\u200cy|  \n\n| ",
    "minicpm5": "I|'M| abCd| éÉ|/\n|/| a|$`|b|  |123|456|7| 日本語か|。| e|\u0301| x|\u200cy|  \n\n| ",
    "jais-2": "I|'M| abCd| éÉ|/\n|/| a|$`|b| | |123|456|7| 日本語か|。| e|\u0301| x|\u200cy|  \n\n| ",
    "k2-horizon": "I|'M| abCd| éÉ|/\n|/| a|$`|b| | |123|456|7| 日本語か|。| e\u0301| x\u200cy|  \n\n| ",
    "qwen2": "I|'M| abCd| éÉ|/\n|/| a|$`|b| | |1|2|3|4|5|6|7| 日本語か|。| e|\u0301| x|\u200cy|  \n\n| ",
    "qwen35": "I|'M| abCd| éÉ|/\n|/| a|$`|b| | |1|2|3|4|5|6|7| 日本語か|。| e\u0301| x|\u200cy|  \n\n| ",
    "laguna": "I|'M| abCd| éÉ|/|\n|/| a|$`|b| | |1|2|3|4|5|6|7| 日本語か|。| e|\u0301| x|\u200cy|  |\n\n| ",
    "ufakzeka": "I|'M| abCd| éÉ|/\n|/| a|$`|b| | |1|2|3|4|5|6|7| 日本語か|。| e|\u0301| x|\u200cy|  \n\n| ",
    "seed-coder": "I|'M| abCd| éÉ|/|\n|/| a|$`|b| | |1|2|3|4|5|6|7| 日本語か|。| e|\u0301| x|\u200cy|  \n\n| ",
    "exaone-moe": "I|'M| abCd éÉ|/\n|/| a|$`|b| | |1|2|3|4|5|6|7| 日本語か|。| e\u0301 x|\u200cy|  \n\n| ",
    "gpt-4o": "I'M| ab|Cd| éÉ|/\n/| a|$`|b| | |123|456|7| 日本語か|。| e\u0301| x|\u200cy|  \n\n| ",
    "inkling2": "I'M| ab|Cd| éÉ|/\n/| a|$`|b| | |123|456|7| 日本語か|。| e\u0301| x|\u200cy|  \n\n| ",
    "tekken": "I|'M| ab|Cd| éÉ|/\n/| a|$`|b| | |1|2|3|4|5|6|7| 日本語か|。| e\u0301| x|\u200cy|  \n\n| ",
    "tekken-num3": "I|'M| ab|Cd| éÉ|/\n/| a|$`|b| | |1|234|567| 日本語か|。| e\u0301| x|\u200cy|  \n\n| ",
    "nemotron-3.5-embed": "I|'M| ab|Cd| éÉ|/\n/| a|$`|b| | |1|2|3|4|5|6|7| 日本語か|。| e\u0301| x|\u200cy|  \n\n| ",
    "tiny_aya": "I'M| abCd| éÉ|/\n/| a|$`|b| | |1|234|567| 日本語か|。| e\u0301| x|\u200cy|  \n\n| ",
    "youtu": "I'M| abCd| éÉ|/\n/| a|$`|b| | |1|2|3|4|5|6|7| |日本語か|。| e\u0301| x|\u200cy|  \n\n| ",
    "flint": "I'M| abCd| éÉ|/\n|/| a|$`|b|  |123|456|7| |日本語か|。| e\u0301| x|\u200cy|  \n\n| ",
    "kimi-k2": "I'M| abCd| éÉ|/\n|/| a|$`|b| | |123|456|7| |日本語|か|。| e|\u0301| x|\u200cy|  \n\n| ",
    "deepseek-llm": "I|'|M| abCd| éÉ|/|\n|/| a|$`|b|  |1234567| |日本語か|。| e|\u0301| x|\u200c|y|  |\n|\n| ",
    "deepseek-coder": "I|'|M| abCd| éÉ|/|\n|/| a|$`|b|  |1|2|3|4|5|6|7| |日本語か|。| e|\u0301| x|\u200c|y|  |\n|\n| ",
    "deepseek-v3": "I|'M| abCd| éÉ|/\n|/| a|$`|b|  |123|456|7| |日本語か|。| e\u0301| x|\u200cy|  \n\n| ",
    "spark2_5": "I|'M| abCd| éÉ|/|\n|/| a|$`|b|  |1|2|3|4|5|6|7| |日本語か|。| e\u0301| x|\u200cy|  \n\n ",
    "afmoe": "I|'M| abCd| éÉ|/\n|/| a|$`|b| | |1|234|567| |日本語か|。| e\u0301| x|\u200cy|  \n\n| ",
    "bloom": "I'M| abCd| éÉ/|\n|/| a$`b| | 1234567| 日本語か|。| e\u0301| x\u200cy|  \n\n ",
    "viking": "I'M| abCd| éÉ/|\n|/| a$`b| | |1|2|3|4|5|6|7| 日本語か|。| e\u0301| x\u200cy|  \n\n ",
    "superbpe": "I'M abCd éÉ/\n/ a$`b  |1|234|567| 日本語か。 e\u0301 x\u200cy  \n\n ",
    "zonos3": "I'M abCd éÉ/\n/ a|$`|b| | |123|456|7| 日本語か。 e\u0301 x\u200cy|  |\n\n| ",
}


def tokens_of(metadata, text):
    ids = load_tokenizer(None, metadata, {}).encode(text, end=True)
    return [metadata["tokenizer.ggml.tokens"][token] for token in ids]


def pieces(metadata, text):
    split = read_metadata(metadata).backend.pre_tokenizer.pre_tokenize_str(text)
    return "|".join(bytes(map(BYTE_OF.get, piece)).decode() for piece, _ in split)


@pytest.mark.parametrize(
    "row", [row for row in bundled("pretokenizers.json")["pretokenizers"] if "alphabet" not in row]
)
def test_each_pretokenizer_splits_in_its_own_way(row):
    expected = SPLITS[row["names"][0]]
    assert pieces(byte_level_metadata(pre=row["names"][-1]), expected.replace("|", "")) == expected


def test_a_file_that_names_no_pretokenizer_has_the_default_one():
    metadata = byte_level_metadata()
    del metadata["tokenizer.ggml.pre"]
    assert pieces(metadata, SPLITS["default"].replace("|", "")) == SPLITS["default"]


@pytest.mark.parametrize("fields", [{"pre": "novel"}, {"model": "novel"}, {"metaspace.prepend_scheme": "novel"}])
def test_what_is_not_known_is_refused_by_name(fields):
    with pytest.raises(NoTokenizer, match="`novel`"):
        read_metadata(byte_level_metadata(**fields))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model": "gemma4", "add_bos_token": False}, ["<s>", "ab", "▁", "<0x0A>", "a", "▁a"]),
        ({"pre": "sarvam-moe", "add_eos_token": True}, ["ab", "▁", "<0x0A>", "a", "▁a", "</s>"]),
        ({"pre": "domyn-small", "metaspace.prepend_scheme": "first"}, ["▁a", "b", "▁", "<0x0A>", "a", "▁a"]),
        ({"pre": "mmbert"}, ["▁a", "b", "▁", "<0x0A>", "▁a", "▁a"]),
    ],
)
def test_merges_of_characters(fields, expected):
    metadata = sentencepiece_metadata(**{"model": "gpt2", "merges": ["▁ a", "a b"]} | fields)
    assert tokens_of(metadata, "ab \na a") == expected


def test_equal_scores_merge_from_the_left():
    metadata = with_tokens(sentencepiece_metadata(add_bos_token=False), dict.fromkeys(["dd", "ddd", "dddd"], NORMAL))
    assert tokens_of(metadata, "d" * 5) == ["▁", "dddd", "d"]


@pytest.mark.parametrize(
    ("tokens", "fields", "ends"),
    [
        ("<|end|> <|start|>", {}, "</s> <|end|>"),
        ("<|end|> <|return|> <|call|>", {}, "</s> <|return|> <|call|>"),
        ("<|end|> <|flush|> <|calls|>", {}, "</s> <|flush|> <|calls|>"),
        ("<|end|> <|call|>", {}, "</s> <|end|> <|call|>"),
        ("<eos> <turn|> <|tool_response>", {}, "<eos> <turn|> <|tool_response>"),
        ("<|fim_pad|> <|repo_name|> <|file_sep|> <|fim_prefix|>", {}, "</s> <|fim_pad|> <|repo_name|> <|file_sep|>"),
        ("<|fim_pad|>", {"fim_pad_token_id": 0}, "</s> <s>"),
        ("<|user|>", {}, "</s>"),
        ("<|user|>", {"pre": "flint"}, "</s> <|user|>"),
    ],
)
@pytest.mark.parametrize("kind", [CONTROL, NORMAL])
def test_end_tokens_are_known_by_their_text_and_their_company(tokens, fields, ends, kind):
    metadata = with_tokens(byte_level_metadata(**fields), dict.fromkeys(tokens.split(), kind))
    tokenizer = load_tokenizer(None, metadata, {})
    assert {tokenizer.decode([token]) for token in tokenizer.end_tokens} == set(ends.split())
    assert tokenizer.end_tokens == set(tokenizer.encode(ends.replace(" ", "")))


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        ({"general.name": "Phi-3 mini"}, "<|user|>\n a</s>\t<s> ", ["<|user|>", "▁a", "</s>", "<s>", "▁▁"]),
        ({"general.name": "phi3"}, "<|user|> \xa0", ["<|user|>", "▁", "<0xC2>", "<0xA0>"]),
        ({"general.name": "Phi 4"}, "<|user|> ", ["<|user|>", "▁▁"]),
        ({"general.architecture": "jina-bert-v3"}, "a \n<mask> ", ["▁a", "<mask>", "▁▁"]),
    ],
)
def test_special_tokens_swallow_spaces_by_the_model_s_name(keys, text, expected):
    metadata = with_tokens(sentencepiece_metadata(add_bos_token=False), {"<|user|>": CONTROL, "<mask>": USER_DEFINED})
    assert tokens_of(metadata | keys, text) == expected
