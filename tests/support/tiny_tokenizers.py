"""Small tokenizers of both kinds, as a GGUF file's key-values."""

from tokenizers.pre_tokenizers import ByteLevel

from lanec.lanes.text.tokenizer import find_tokenizer, required

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def load_tokenizer(folder, metadata, config):
    return required(find_tokenizer(folder, metadata, config))


def key_values(typed, **fields):
    fields = {"tokens": [text for text, _ in typed], "token_type": [kind for _, kind in typed], **fields}
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def byte_level_metadata(**fields):
    # "©Ã" is the last byte of one "é" and the first of the next.
    merges = ["h e", "l l", "he ll", "Ġ w", "© Ã", "1 2"]
    typed = [("<s>", CONTROL), ("</s>", CONTROL), ("<é>", USER_DEFINED)]
    typed += [(text, NORMAL) for text in sorted(ByteLevel.alphabet()) + [merge.replace(" ", "") for merge in merges]]
    typed += [("<unused>", UNUSED), (f"[PAD{len(typed) + 1}]", USER_DEFINED)]
    usual = {"model": "gpt2", "pre": "gpt-2", "merges": merges, "bos_token_id": 0, "eos_token_id": 1}
    return key_values(typed, **usual | fields)


def sentencepiece_metadata(**fields):
    typed = [("<s>", CONTROL), ("</s>", CONTROL), ("<unk>", UNKNOWN)]
    typed += [(f"<0x{byte:02X}>", BYTE) for byte in range(256)]
    typed += [(text, NORMAL) for text in ["bc", "ab", "▁a", "▁w", "▁▁", "▁", *"abcdehlorw"]]
    scores = [-float(rank) for rank in range(len(typed))]
    usual = {"model": "llama", "scores": scores, "bos_token_id": 0, "eos_token_id": 1, "unknown_token_id": 2}
    return key_values(typed, **usual | fields)


def byte_level(**fields):
    return load_tokenizer(None, byte_level_metadata(**fields), {})


def sentencepiece(**fields):
    return load_tokenizer(None, sentencepiece_metadata(**fields), {})


def with_tokens(metadata, typed):
    """The key-values with more tokens, given as {text: type}."""
    more = {"tokens": list(typed), "token_type": list(typed.values()), "scores": [0.0] * len(typed)}
    keys = {f"tokenizer.ggml.{key}": value for key, value in more.items()}
    return metadata | {key: metadata[key] + value for key, value in keys.items() if key in metadata}


def chatting(template, typed, kind="byte_level"):
    metadata = byte_level_metadata() if kind == "byte_level" else sentencepiece_metadata()
    return load_tokenizer(None, with_tokens(metadata, typed) | {"tokenizer.chat_template": template}, {})
