"""Many clients send a mix of good, bad and abandoned requests to a tiny model. Every answer is checked."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple

from .common import Record
from .tiny_chat import CONTEXT, Served

MAX_BODY = 20_000
FLAGS = ("--threads", 1, "--max-batch", 16, "--max-queue", 40, "--max-body", MAX_BODY)
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SHAPE = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "switch", "parameters": SHAPE}}]
BAD = [
    (b'{"prompt": "a"', 400),
    (b"\xff\xfe\x00", 400),
    (b"[" * 5000, 400),
    (b" " * (MAX_BODY + 1), 413),
    (b'{"prompt": "a", "temperature": -1}', 400),
    (b'{"prompt": "a", "best_of": 3}', 400),
    (b'{"prompt": [99999]}', 400),
    (b'{"prompt": "\\ud800"}', 400),
    (b'{"prompt": "a", "grammar": "start: missing"}', 400),
    (json.dumps({"prompt": "a" * (CONTEXT + 1)}).encode(), 400),
]


class SoakError(Exception):
    pass


class Client(NamedTuple):
    address: str
    chance: random.Random

    def act(self) -> str:
        """Makes one request, and names its outcome."""
        with closing(HTTPConnection(self.address, timeout=300)) as connection:
            return self.chance.choices([self.ask, self.blunder, self.leave], [70, 15, 15])[0](connection)

    def request(self) -> tuple[str, Record]:
        chance = self.chance
        text = "the sky " * chance.randrange(1, 12) + str(chance.random())
        body = {"max_tokens": chance.randrange(1, 40), "n": chance.choice([1, 1, 3]), "stream": chance.random() < 0.5}
        body_of_chat = {"messages": [{"role": "user", "content": text}]}
        kinds: list[tuple[str, Record]] = [
            (TEXT, {"prompt": text, "stop": ["a", "sky"], "frequency_penalty": 1}),
            (TEXT, {"prompt": text, "echo": True, "logprobs": 2}),
            (CHAT, {**body_of_chat, "top_p": 0.9, "seed": 1}),
            (CHAT, {**body_of_chat, "response_format": {"type": "json_schema", "json_schema": {"schema": SHAPE}}}),
            (CHAT, {**body_of_chat, "tools": TOOLS, "tool_choice": chance.choice(["auto", "required"])}),
        ]
        path, fields = chance.choice(kinds)
        return path, body | fields

    def ask(self, connection: HTTPConnection) -> str:
        path, body = self.request()
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        text = response.read().decode()
        if response.status == 429 and json.loads(text)["error"]["code"] == "queue_full":
            time.sleep(0.2)
            return "refused: 429"
        if response.status != 200 or (body["stream"] and not text.endswith("data: [DONE]\n\n")):
            raise SoakError(f"{body} got {response.status}: {text[-500:]}")
        parts = [event.removeprefix("data: ") for event in text.split("\n\n")[:-2]] if body["stream"] else [text]
        ended = [choice["index"] for part in parts for choice in json.loads(part)["choices"] if choice["finish_reason"]]
        if sorted(ended) != list(range(body["n"])):
            raise SoakError(f"{body} ended the choices {ended}")
        return "answered"

    def blunder(self, connection: HTTPConnection) -> str:
        body, status = self.chance.choice(BAD)
        connection.request("POST", TEXT, body)
        response = connection.getresponse()
        text = response.read()
        if response.status not in (status, 429) or not json.loads(text)["error"]["message"]:
            raise SoakError(f"{body[:80]!r} got {response.status}: {text!r}")
        return f"refused: {response.status}"

    def leave(self, connection: HTTPConnection) -> str:
        """In the middle of the body, while it waits, or in the middle of the answer."""
        moment = self.chance.choice(["body", "wait", "answer"])
        body = json.dumps({"prompt": "a", "max_tokens": CONTEXT, "ignore_eos": True, "stream": moment == "answer"})
        connection.request("POST", TEXT, body[:9] if moment == "body" else body, {"content-length": str(len(body))})
        if moment == "answer":
            with connection.getresponse() as response:
                response.readline()
        else:
            time.sleep(self.chance.random() / 10)
        return "left"


def when_idle(server: Served) -> Record:
    """A page of metrics is not one instant, so it takes two idle ones in a row."""
    idle = False
    for _ in range(600):
        metrics = server.metrics()
        was_idle, idle = idle, not any(metrics[f"lanec_{name}"] for name in ("http_open", "running", "waiting"))
        if was_idle and idle:
            return metrics
        time.sleep(0.1)
    raise SoakError("requests are still in the engine, a minute after their clients left")


def soak(server: Served, requests: int, clients: int, rounds: int) -> Record:
    """The server is left to fall idle after each round, and its pages and memory are read."""
    address, outcomes, idle = server.url.removeprefix("http://"), Counter[str](), []
    with ThreadPoolExecutor(clients) as pool:
        for trial in range(rounds):
            seeds = range(trial, requests, rounds)
            outcomes.update(pool.map(Client.act, (Client(address, random.Random(seed)) for seed in seeds)))
            idle.append(when_idle(server))
    return {
        "requests": requests,
        "clients": clients,
        "outcomes": dict(sorted(outcomes.items())),
        "pages": [int(metrics["lanec_pages"]) for metrics in idle],
        "prefixes": [int(metrics["lanec_prefixes"]) for metrics in idle],
        "memory": [int(metrics.get("process_resident_memory_bytes", 0)) for metrics in idle],
    }
