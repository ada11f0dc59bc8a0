"""A tokenizer with one damaged file or GGUF key is loaded, and then reads and writes text."""

import json
import warnings
from functools import cache

import tokenizers
from tiny_tokenizers import load_tokenizer

from lanec.lanes.text.stream import TextStream
from lanec.weights.checkpoint import open_checkpoint

from .checkpoints import ENCODERS, FIXTURES, TESTS
from .damage import damage_text_file, damaged_gguf

WHOLE = [FIXTURES / "llama", ENCODERS / "bert", ENCODERS / "t5", TESTS / "lanes/speech/golden"]
TEMPLATE = "{{ bos_token }}\n{% for m in messages %}\n<{{ m.role }}>{{ m.content }}\n{{ eos_token }}\n{% endfor %}"
RECORD = {"content": "<new>", "lstrip": False, "normalized": False, "special": True}
SETTINGS = {"bos_token": "a", "eos_token": RECORD, "add_bos_token": True, "add_prefix_space": False}
SETTINGS |= {"added_tokens_decoder": {"900": RECORD}, "chat_template": [{"name": "default", "template": TEMPLATE}]}
SETTINGS |= {"do_lower_case": True, "strip_accents": None, "additional_special_tokens": ["b"]}
SIDE_FILES = {
    "tokenizer_config.json": json.dumps(SETTINGS),
    "generation_config.json": json.dumps({"bos_token_id": 1, "eos_token_id": [2, 3]}),
    "special_tokens_map.json": json.dumps({"unk_token": "b", "pad_token": RECORD}),
    "added_tokens.json": json.dumps({"<more>": 901}),
    "chat_template.json": json.dumps({"chat_template": TEMPLATE}),
    "chat_template.jinja": TEMPLATE,
}


@cache
def older_files(folder):
    model = json.loads(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).to_str())["model"]
    if model["type"] == "WordPiece":
        return {"vocab.txt": "\n".join(sorted(model["vocab"], key=model["vocab"].get))}
    return {"vocab.json": json.dumps(model["vocab"]), "merges.txt": "\n".join(map(" ".join, model["merges"]))}


def from_folder(random, scratch):
    if random.random() < 0.75:
        main = {"tokenizer.json": (random.choice(WHOLE) / "tokenizer.json").read_text("utf-8")}
    else:
        main = older_files(random.choice(WHOLE[:2]))
    files = main | {name: text for name, text in SIDE_FILES.items() if random.random() < 0.6}
    for name, text in files.items():
        (scratch / name).write_text(text, "utf-8")
    damage_text_file(random, scratch / random.choice([*files, *main, *main]))
    usual = "gpt2" if "vocab.json" in main else "bert"
    return load_tokenizer(scratch, None, {"model_type": random.choice([usual, usual, "t5", "llama"])})


def from_gguf(random, scratch):
    original = FIXTURES / random.choice(["gpt2-q8_0.gguf", "gemma-bf16.gguf"])
    (scratch / "model.gguf").write_bytes(damaged_gguf(random, original, "tokenizer."))
    checkpoint = open_checkpoint(scratch / "model.gguf")
    return load_tokenizer(None, checkpoint.metadata, checkpoint.config)


def case(random, scratch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tokenizer = random.choice([from_folder, from_folder, from_gguf])(random, scratch)
    stream = TextStream(tokenizer)
    for token in [0, 1, tokenizer.size - 1, *(random.randrange(tokenizer.size + 1) for _ in range(20))]:
        stream.push(token)
    tokenizer.decode(tokenizer.encode("Hello, a wörld <new> 12 日本"))
    tokenizer.frame(["a b"])
    tokenizer.frame(["a b"], "c")
    if tokenizer.has_template:
        tokenizer.chat([{"role": "user", "content": "hi <new>"}], limit=1000)
        tokenizer.follow_up([{"role": "user", "content": "hi"}])
