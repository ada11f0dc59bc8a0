"""Request bodies, against each application in this process. Each gets an answer, or a 4xx that names the cause.

Its seven lanes reserve 2 GiB of address space, so run it with `--memory 4`.
"""

import asyncio
import json
import logging
import time
import warnings
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from asgi_calls import post_async
from encoder_goldens import FOLDER
from tiny_tokenizers import byte_level_metadata, load_tokenizer, sentencepiece_metadata
from tiny_whisper import WHISPER

import lanec
from bench.tiny_chat import write_checkpoint
from lanec.lanes.serving.app import App
from lanec.lanes.serving.settings import Settings
from tests.fuzz import api_samples
from tests.fuzz import body_samples as samples

TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}CALLS</s>{% endfor %}assistant:"
TAGS = (
    "{% for c in m.tool_calls or [] %}<fn={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
    "<arg={{ k }}>{{ v }}</arg>{% endfor %}</fn>{% endfor %}"
)
TEMPLATES = {  # beside the tiny model's own, which writes calls as JSON
    "no tools": (sentencepiece_metadata, TURNS.replace("CALLS", "")),
    "tags": (byte_level_metadata, "{{ tools | tojson }}" + TURNS.replace("CALLS", TAGS)),
}
SCRATCH = TemporaryDirectory(prefix="lanec-fuzz-")  # it outlives the cases, as their lanes do
CHATS = ["chat", *TEMPLATES]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ROUTES = [
    *[(name, CHAT, samples.chat) for name in CHATS] * 3,
    *[(name, TEXT, samples.completion) for name in CHATS] * 2,
    *[(name, CHAT, api_samples.dialect) for name in CHATS],
    *[(name, "/v1/responses", api_samples.responses) for name in CHATS],
    *[(name, "/v1/messages", api_samples.messages) for name in CHATS],
    ("chat", "/v1/messages/count_tokens", api_samples.messages),
    ("t5_flan", TEXT, samples.completion),
    ("bert", "/v1/embeddings", samples.embedding),
    ("bert_scores", "/v1/rerank", samples.rerank),
    ("whisper", "/v1/audio/transcriptions", None),
    ("whisper", "/v1/audio/translations", None),
]

logging.getLogger("python_multipart").addHandler(logging.NullHandler())  # it warns of each damaged form


@cache
def checkpoint():
    return write_checkpoint(Path(SCRATCH.name))


@cache
def app_for(name, target):
    options = {"target": target, "threads": 1, "cache": "f32"}
    if name not in CHATS:
        return Settings("tiny").app(lanec.compile(weights=WHISPER if name == "whisper" else FOLDER / name, **options))
    memory = {"memory": "400K"} if name == "tags" and target == "cpu" else {}  # two full contexts do not fit
    lane = lanec.compile(weights=checkpoint(), context=640, **options, **memory)
    if name in TEMPLATES:
        metadata, template = TEMPLATES[name]
        lane.optional_tokenizer = load_tokenizer(None, metadata() | {"tokenizer.chat_template": template}, {})
    return Settings("tiny", speculate="lookup" if name == "no tools" else None).app(lane)


def case(random, scratch, target="cpu"):
    name, path, make = random.choice(ROUTES)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        app = app_for(name, target)
        body, kind = (samples.spoilt_json(random, make(random)), "") if make else samples.upload(random)
        leaves = [False, *[random.random() < 0.5] * (random.random() < 0.1)]  # at times, a second client beside it

        async def ask():
            return await asyncio.gather(*(post_async(app, path, body, kind, leave) for leave in leaves))

        reply, *_ = asyncio.run(ask())  # the application raises what it answers with a 500
    if isinstance(app, App):
        check_idle(app.engine)
    if error := reply.error:
        assert error["type"] not in ("server_error", "api_error"), error["message"]
        assert error["message"]
        raise lanec.Error(error["message"])
    assert reply.status == 200
    if path in (CHAT, TEXT):
        check_choices(json.loads(body), reply)


def check_idle(engine):
    while engine.busy:  # a client that left is noticed when the running forward pass ends
        time.sleep(0.001)
    engine.clear_prefixes()
    assert engine.stats()["state_bytes"] == 0, "state has leaked"


def check_choices(asked, reply):
    texts, reasons = {}, {}
    for choice in (choice for one in reply.objects for choice in one["choices"]):
        said = choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
        texts[choice["index"]] = texts.get(choice["index"], "") + said
        reasons[choice["index"]] = choice["finish_reason"]
    assert sorted(reasons) == list(range(len(reasons))) and reasons and all(reasons.values()), reasons
    if not any(map(asked.get, ("echo", "tools", "min_tokens"))):
        stops = [stop] if isinstance(stop := asked.get("stop") or [], str) else stop
        assert not any(stop and stop in text for stop in stops for text in texts.values()), "a stop string was sent"
