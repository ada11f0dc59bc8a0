"""Builds the application from plain values, as a command line or a cluster's config gives them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from lanec.base.errors import Error

from ..engine.engine import Engine
from ..lane import Lane
from ..loading import load_model
from ..model.pooled_decoder import FROM_STATES
from ..tasks.embedding import tasks_of
from ..tasks.transcription import transcribes
from .access import Access
from .app import App
from .encoder_app import EncoderApp
from .middleware import MAX_BODY
from .service import Service
from .speech_app import SpeechApp


@dataclass(frozen=True)
class Settings:
    name: str | None = None
    adapters: Mapping[str, str] = field(default_factory=dict)  # folders, by name
    api_key: str | None = field(default=None, repr=False)
    max_body: int = MAX_BODY
    max_batch: int = 32
    max_queue: int = 1024
    prefix_cache: bool = True
    speculate: str | None = None  # "lookup", or the weights of a draft model
    allow_hosts: Sequence[str] = ()
    allow_origins: Sequence[str] = ()

    def access(self) -> Access:
        return Access(self.api_key, self.allow_hosts, self.allow_origins)

    def app(self, lane: Lane) -> Service:
        shared = {key: getattr(self, key) for key in ("name", "api_key", "allow_hosts", "allow_origins", "max_body")}
        speech = transcribes(lane)
        is_pooled = not {*FROM_STATES.values()}.isdisjoint(tasks_of(lane).values())
        if speech or is_pooled or ("decode" not in lane.steps and tasks_of(lane)):
            kind, service = ("a speech model", SpeechApp) if speech else ("an encoder", EncoderApp)
            if self.adapters or self.speculate:
                raise Error(f"{kind} is served without adapters or speculation", "leave them out")
            return service(lane, max_queue=self.max_queue, **shared)
        adapters = {name: lane.adapter(folder) for name, folder in self.adapters.items()}
        limits = {"max_batch": self.max_batch, "max_queue": self.max_queue}
        engine = Engine(lane, prefix_cache=self.prefix_cache, speculate=self._drafter(lane), **limits)
        return App(engine, adapters=adapters, **shared)

    def _drafter(self, lane: Lane) -> Literal["lookup"] | Lane | None:
        if self.speculate is None:
            return None
        if self.speculate == "lookup":
            return "lookup"
        model = load_model(None, weights=self.speculate, target=lane.target, context=lane.context, threads=lane.threads)
        return Lane(replace(model, target=lane.model.target))  # a target that `auto` chose can still fall back
