"""Many clients send a mix of good, bad and abandoned requests to one server's tiny models. Every answer is checked."""

import io
import json
import random
import time
import wave
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from . import scripted_chat
from .common import Record
from .tiny_chat import CONTEXT, Served, write_checkpoint
from .turns import APIS, CHAT, MESSAGES, Turn, body_for, events_of, read_turn

MAX_BODY = 20_000
FLAGS = ("--threads", 1, "--max-batch", 16, "--max-queue", 40, "--max-body", MAX_BODY)
TEXT, SPEECH = "/v1/completions", "/v1/audio/transcriptions"
TALKERS = ("first", "second")  # two engines with the same random weights, which compete for memory
ROOT = Path(__file__).parents[1]
OTHERS = {
    "embed": ROOT / "tests/programs/encoder_goldens/bert",
    "rerank": ROOT / "tests/programs/encoder_goldens/bert_scores",
    "speech": ROOT / "tests/lanes/speech/golden",
}
CALLING = Turn(scripted_chat.THOUGHTS[0], "", (("weather", {"city": "Oslo"}),))
ANSWERING = Turn(scripted_chat.THOUGHTS[1], scripted_chat.ANSWER)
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


class QueueFull(Exception):
    pass


def model_flags(folder: Path, others: Iterable[str] = OTHERS) -> list[object]:
    """Writes the models that generate text. `others` are the names of those to add."""
    program, talker = scripted_chat.write_scripted(folder / "scripted"), write_checkpoint(folder / "talker")
    models = {"scripted": program.parent, **dict.fromkeys(TALKERS, talker), **{name: OTHERS[name] for name in others}}
    return [program, *(flag for name, weights in models.items() for flag in ("--weights", weights, "--name", name))]


class Client:
    """`seen` is shared by all clients. It holds the first answer to each question that has only one."""

    def __init__(self, address: str, seed: int, others: list[str], seen: dict[object, object]) -> None:
        self.connection, self.chance = HTTPConnection(address, timeout=300), random.Random(seed)
        self._others, self._seen = others, seen

    def act(self) -> str:
        """Does one thing, and names its outcome."""
        acts = {self.ask: 25, self.repeat: 15, self.use_tool: 15, self.ask_other: 15, self.blunder: 15, self.leave: 15}
        with closing(self.connection):
            try:
                return self.chance.choices([*acts], [*acts.values()])[0]() or "answered"
            except QueueFull:
                time.sleep(0.2)
                return "refused: 429"

    def post(self, path: str, body: Record | bytes, status: int = 200, kind: str = "application/json") -> str:
        self.connection.request(
            "POST", path, json.dumps(body) if isinstance(body, dict) else body, {"content-type": kind}
        )
        response = self.connection.getresponse()
        text = response.read().decode()
        if response.status == 429 and "the queue is full" in text:
            raise QueueFull
        if response.status != status:
            raise SoakError(f"{path} with {body!r:.500} got {response.status}: {text[-500:]}")
        return text

    def expect(self, what: object, answer: object, wanted: object) -> None:
        if answer != wanted:
            raise SoakError(f"{what} got {answer!r}, and not {wanted!r}")

    def expect_same(self, question: object, answer: object) -> None:
        self.expect(question, answer, self._seen.setdefault(question, answer))

    def ask(self) -> None:
        """Every choice of a sampled request must end."""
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
        reply = self.post(path, body | fields | {"model": chance.choice(TALKERS)})
        parts = events_of(reply) if body["stream"] else [json.loads(reply)]
        ended = [choice["index"] for part in parts for choice in part["choices"] if choice["finish_reason"]]
        self.expect(body | fields, sorted(ended), list(range(int(body["n"]))))

    def turn(self, model: str, question: str, limit: int, tools: bool = False, result: str | None = None) -> Turn:
        api, stream = self.chance.choice(APIS), self.chance.random() < 0.5
        body = body_for(api, question, limit, tools, result) | {"model": model, "stream": stream, "temperature": 0}
        return read_turn(api, self.post(api, body), stream)

    def repeat(self) -> None:
        """A greedy answer is the same from either engine, through any API, however often it is preempted."""
        question = "the sky " * self.chance.randrange(1, 40, 5)
        self.expect_same(question, self.turn(self.chance.choice(TALKERS), question, 40))

    def use_tool(self) -> None:
        question = f"Does it rain at {self.chance.random()}?"
        for result, wanted in ((None, CALLING), (scripted_chat.RESULT, ANSWERING)):
            self.expect(question, self.turn("scripted", question, 200, True, result), wanted)

    def ask_other(self) -> None:
        self.ask_model(self.chance.choice([*TALKERS, *self._others]))

    def ask_model(self, model: str) -> None:
        """For anything but generated text."""
        text = "a b " * self.chance.randrange(1, 5)
        if model == "embed":
            reply = json.loads(self.post("/v1/embeddings", {"model": model, "input": [text, "b"]}))["data"]
        elif model == "rerank":
            path = self.chance.choice(["/v1/rerank", "/v2/rerank", "/rerank"])
            reply = json.loads(self.post(path, {"model": model, "query": "a", "documents": [text, "b"]}))["results"]
        elif model == "speech":
            reply = self.post(SPEECH, _form(len(text)), kind="multipart/form-data; boundary=edge")
        else:
            ids = json.loads(self.post("/tokenize", {"model": model, "content": text}))["tokens"]
            self.expect(ids, json.loads(self.post("/detokenize", {"model": model, "tokens": ids}))["content"], text)
            reply = self.post(f"{MESSAGES}/count_tokens", body_for(MESSAGES, text, 1) | {"model": model})
        self.expect_same((model, text), reply)

    def blunder(self) -> str:
        wrong = [(api, *case) for api in APIS for case in ((b'{"model": "third"}', 404), (b'{"model": "first"}', 400))]
        path, body, status = self.chance.choice([*wrong, *((TEXT, _for_talker(body), status) for body, status in BAD)])
        self.expect(body, bool(json.loads(self.post(path, body, status))["error"]["message"]), True)
        return f"refused: {status}"

    def leave(self) -> str:
        """In the middle of the body, while it waits, or in the middle of the answer."""
        moment, path = self.chance.choice(["body", "wait", "answer"]), self.chance.choice([TEXT, *APIS])
        fields = {"prompt": "a", "max_tokens": CONTEXT} if path == TEXT else body_for(path, "a", CONTEXT)
        model = self.chance.choice([*TALKERS, "scripted"])
        body = json.dumps(fields | {"model": model, "ignore_eos": True, "stream": moment == "answer"})
        self.connection.request(
            "POST", path, body[:9] if moment == "body" else body, {"content-length": str(len(body))}
        )
        if moment == "answer":
            with self.connection.getresponse() as response:
                response.readline()
        else:
            time.sleep(self.chance.random() / 10)
        return "left"


def _for_talker(body: bytes) -> bytes:
    return body.replace(b'{"prompt"', b'{"model": "first", "prompt"')


def _form(seed: int) -> bytes:
    """A quarter of a second of noise."""
    with wave.open(file := io.BytesIO(), "wb") as audio:
        audio.setparams((1, 2, 16000, 0, "NONE", ""))
        audio.writeframes(random.Random(seed).randbytes(8000))
    head = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
    return head + file.getvalue() + b"\r\n--edge--\r\n"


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


def soak(server: Served, requests: int, clients: int, rounds: int, others: Iterable[str] = OTHERS) -> Record:
    """The server has the models of `model_flags`. It falls idle after each round, and what it holds is read."""
    seen: dict[object, object] = {}
    address, outcomes, idle = server.url.removeprefix("http://"), Counter[str](), []
    with ThreadPoolExecutor(clients) as pool:
        for trial in range(rounds):
            each = (Client(address, seed, list(others), seen) for seed in range(trial, requests, rounds))
            outcomes.update(pool.map(Client.act, each))
            idle.append(when_idle(server))
    return {
        "requests": requests,
        "clients": clients,
        "outcomes": dict(sorted(outcomes.items())),
        "pages": [int(metrics["lanec_pages"]) for metrics in idle],
        "state_bytes": [int(metrics["lanec_state_bytes"]) for metrics in idle],
        "preemptions": int(idle[-1]["lanec_preemptions_total"]),
        "files": [int(metrics.get("process_open_fds", 0)) for metrics in idle],
        "prefixes": [int(metrics["lanec_prefixes"]) for metrics in idle],
        "memory": [int(metrics.get("process_resident_memory_bytes", 0)) for metrics in idle],
    }
