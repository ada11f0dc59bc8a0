"""A model that follows a script: it thinks and calls `weather`, and once it has read that tool's result, it answers."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MARKERS = ["<end>", "<turn>", "<assistant>", "<think>", "</think>", "<call>", "</call>", "<image>"]
RESULT = "rain, ~7 degrees"  # the model knows it by its tilde
THOUGHTS, ANSWER = ("I need the tool.", "Now I know."), "It rains in Oslo."
SCRIPT = (
    f'<think>{THOUGHTS[0]}</think><call>{{"name": "weather", "arguments": {{"city": "Oslo"}}}}</call>',
    f"<think>{THOUGHTS[1]}</think>{ANSWER}",
)
# Like most templates of models that reason, it keeps only the thoughts since the user's last message.
TEMPLATE = (
    "{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}"
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}{{ '<assistant>' if m.role == 'assistant' else '<turn>' + m.role + ':' }}"
    "{% if m.reasoning_content and loop.index > last.user %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
PROGRAM = """
tensor script[2, config.longest] from "script"
tensor said[] : i32
tensor heard[] : i32

step decode(token, pos) {
  heard := maximum(heard, i32(token == config.result_token))
  said := where(token == config.answer_token, 0, said + 1)
  return 40 * f32(f32(arange(config.vocab_size)) == script[heard, minimum(said, config.longest - 1)])
}
"""


def write_tokenizer(folder: Path) -> Tokenizer:
    """A token for each byte and marker. The first ends a turn."""
    letters = [*MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKERS)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return tokenizer


def write_scripted(folder: Path, script: tuple[str, str] = SCRIPT) -> Path:
    """Gives the path of the program, which lies beside its weights."""
    tokenizer = write_tokenizer(folder)
    turns = [tokenizer.encode(text).ids for text in script]
    longest = 1 + max(map(len, turns))
    save_file(
        {"script": np.array([(x + [0] * longest)[:longest] for x in turns], np.float32)}, folder / "model.safetensors"
    )
    config = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 8192, "eos_token_id": 0}
    config |= {"result_token": tokenizer.encode("~").ids[0], "answer_token": MARKERS.index("<assistant>")}
    (folder / "config.json").write_text(json.dumps(config | {"longest": longest}))
    (folder / "scripted.step").write_text(PROGRAM)
    return folder / "scripted.step"
