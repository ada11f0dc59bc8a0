"""Builds the application from plain values, as a command line or a cluster's config gives them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from lanec.base.errors import Error

from ..engine.engine import Engine
from ..engine.options import Speculate, named_drafter
from ..lane import Lane, draft_lane
from ..model.pooled_decoder import FROM_STATES
from ..tasks.embedding import tasks_of
from ..tasks.transcription import transcribes
from .access import Access
from .app import App
from .encoder_app import EncoderApp
from .middleware import MAX_BODY
from .models import Models
from .service import Service
from .sharing import share_machine
from .speech_app import SpeechApp

SHARED = ("api_key", "allow_hosts", "allow_origins", "max_body", "cors", "access_log")  # of every application


@dataclass(frozen=True)
class Settings:
    name: str | Sequence[str] | None = None  # one for each model
    adapters: Mapping[str, str] = field(default_factory=dict)  # folders, by name
    api_key: str | None = field(default=None, repr=False)
    max_body: int = MAX_BODY
    max_batch: int = 32
    max_queue: int = 1024
    prefix_cache: bool = True
    speculate: str | bool | None = "auto"  # one of `DRAFTERS`, "off", or the weights of a draft model
    allow_hosts: Sequence[str] = ()
    allow_origins: Sequence[str] = ()
    cors: bool = False
    access_log: bool = False
    truncate: bool = False  # for embeddings and reranking

    def __post_init__(self) -> None:
        for key in ("cors", "access_log", "truncate"):
            if not isinstance(getattr(self, key), bool):
                raise Error(f"`{key}` is {getattr(self, key)!r}", "give true or false")

    def access(self) -> Access:
        return Access(self.api_key, self.allow_hosts, self.allow_origins)

    def names(self, count: int) -> list[str | None]:
        """Those of `count` models. None stands for the checkpoint's own."""
        if self.name is None:
            return [None] * count
        names: list[str | None] = [self.name] if isinstance(self.name, str) else list(self.name)
        if len(names) != count:
            hint = "give one for each, in the same order, or none"
            raise Error(f"there are {count} of `weights`, but {len(names)} of `name`", hint)
        return names

    def app(self, *lanes: Lane) -> Service:
        """`adapters`, and a draft model, are the first lane's."""
        first, *rest = lanes
        named = named_drafter(self.speculate)
        weights = self.speculate if named is None else None
        unused = weights or (named not in ("auto", False) and all(map(_other_kind, rest)))
        if (kind := _other_kind(first)) and (self.adapters or unused):
            hint = "leave them out, or give the model that they are for first"
            raise Error(f"{kind} is served without adapters or speculation", hint)
        draft = draft_lane(first, str(weights)) if weights else None
        if rest:
            share_machine(lanes, [draft, *[None] * len(rest)])
        shared = {key: getattr(self, key) for key in SHARED}
        members: list[Service] = []
        for lane, name in zip(lanes, self.names(len(lanes)), strict=True):
            if _other_kind(lane):
                service = SpeechApp if transcribes(lane) else partial(EncoderApp, truncate=self.truncate)
                members.append(service(lane, name=name, max_queue=self.max_queue, **shared))
                continue
            folders = self.adapters if lane is first else {}
            speculate: Speculate = named if draft is None else draft if lane is first else "auto"
            adapters = {name: lane.adapter(folder) for name, folder in folders.items()}
            limits = {"max_batch": self.max_batch, "max_queue": self.max_queue}
            engine = Engine(lane, prefix_cache=self.prefix_cache, speculate=speculate, **limits)
            members.append(App(engine, name=name, adapters=adapters, **shared))
        if self.truncate and not any(isinstance(member, EncoderApp) for member in members):
            raise Error("`truncate` cuts texts to embed or rerank, and no model here does either", "leave it out")
        return Models(members, max_queue=self.max_queue, **shared) if rest else members[0]


def _other_kind(lane: Lane) -> str | None:
    """What a lane is, unless it generates text."""
    if transcribes(lane):
        return "a speech model"
    is_pooled = not {*FROM_STATES.values()}.isdisjoint(tasks_of(lane).values())
    return "an encoder" if is_pooled or ("decode" not in lane.steps and tasks_of(lane)) else None
