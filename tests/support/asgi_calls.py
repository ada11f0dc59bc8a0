"""Calls an ASGI application in this process."""

import asyncio
import json
from typing import NamedTuple


def not_json(word):
    raise AssertionError(f"a reply holds {word}")


class Answered(NamedTuple):
    status: int | None  # none if the client left first
    kind: str
    body: bytes

    @property
    def objects(self):
        """The JSON of the reply, or of each of its events."""
        texts = [self.body] * (self.kind == "application/json")
        if self.kind.startswith("text/event-stream"):
            texts = [event.partition(b"data: ")[2] for event in self.body.split(b"\n\n")]
        return [json.loads(text, parse_constant=not_json) for text in texts if text not in (b"", b"[DONE]")]

    @property
    def error(self):
        return next((one["error"] for one in self.objects[-2:] if one.get("error")), None)


async def post_async(app, path, body, kind="application/json", leave=False, headers=None):
    """With `leave`, the client goes as soon as it has sent the body."""
    inbox, sent = asyncio.Queue(), []
    inbox.put_nowait({"type": "http.request", "body": body if isinstance(body, bytes) else json.dumps(body).encode()})
    if leave:
        inbox.put_nowait({"type": "http.disconnect"})

    async def send(message):
        sent.append(message)

    pairs = [(name.encode(), x.encode("latin-1")) for name, x in {"content-type": kind, **(headers or {})}.items()]
    scope = {"type": "http", "method": "POST", "path": path, "headers": pairs, "server": ("127.0.0.1", 8000)}
    await app(scope, inbox.get, send)
    if not sent or sent[0]["status"] == 499:
        return Answered(None, "", b"")
    assert leave or not sent[-1].get("more_body"), "the reply never ended"
    kind = dict(sent[0]["headers"])[b"content-type"].decode()
    return Answered(sent[0]["status"], kind, b"".join(message["body"] for message in sent[1:]))


def post(*args, **options):
    return asyncio.run(post_async(*args, **options))
