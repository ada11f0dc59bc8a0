"""The ASGI application of a speech model: `/v1/audio/transcriptions` and `/v1/audio/translations`."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, Any, Literal

import numpy as np
from pydantic import Field, field_validator
from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from lanec.base.errors import Error

from ..backends.budget import OutOfMemory
from ..lane import Lane
from ..tasks.audio import Recording
from ..tasks.audio_file import limit_allocations
from ..tasks.transcript import Transcript
from .bodies import json_response, read_form
from .dialects import GUARDED_FOR_SPEECH, UNSUPPORTED_FOR_SPEECH, refuse_unsupported
from .errors import HttpError, as_http_error, known_model, server_stopped
from .fields import Record
from .metrics import Metrics
from .middleware import audio_limit
from .service import Service

LONGEST_HOURS = 8  # a few bytes of FLAC can hold minutes
LARGEST_TABLE = 32 << 20  # bytes in one of FFmpeg's, unless a body may be larger: it indexes 8 hours of AAC
AT_ONCE = 4  # recordings, whose windows are interleaved


class TranscriptionFields(Record):
    model: str = ""
    language: str = ""
    prompt: str = ""
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    temperature: float = Field(default=0, strict=False)
    stream: Literal["false"] = "false"
    timestamp_granularities: Literal["segment"] = "segment"

    @field_validator("temperature")
    @classmethod
    def greedy(cls, temperature: float) -> float:
        if temperature:
            raise ValueError("it must be 0, which rises by itself where a window fails")
        return temperature


class _Upload(Recording):
    """`check` is called before each block, and raises to end the work."""

    most_streams = 8  # each has tables of its own

    def __init__(self, file: IO[bytes], check: Callable[[], None]) -> None:
        try:
            super().__init__(file, "`file`")
        except Error as error:
            raise as_http_error(error, param="file") from None
        self._check = check

    def blocks(self, rate: int) -> Iterator[np.ndarray]:
        samples = 0
        for block in super().blocks(rate):
            self._check()
            if (samples := samples + len(block)) > LONGEST_HOURS * 3600 * rate:
                raise HttpError(
                    f"`file` lasts over {LONGEST_HOURS} hours", "send it in parts", status=413, param="file"
                )
            yield block


class SpeechApp(Service):
    def __init__(self, lane: Lane, **settings: Any) -> None:
        super().__init__(lane, lane.context, Metrics(), **settings)
        # A checkpoint that lacks a file is refused before the server listens.
        self._own_task = lane.transcribe(np.zeros(0)).task
        limit_allocations(max(LARGEST_TABLE, audio_limit(self._max_body)))
        self._lane = lane
        self._threads = ThreadPoolExecutor(AT_ONCE, "lanec-transcribe")
        self._places, self._alone = threading.Semaphore(AT_ONCE), threading.Lock()
        for path, task in (("transcriptions", "transcribe"), ("translations", "translate")):
            self.add_route(f"/v1/audio/{path}", partial(self._answer, task), ["POST"])

    async def _answer(self, task: str, request: Request) -> Response:
        with self._place_in_queue():
            form = await read_form(request)
            try:
                file, fields = self._read(form)
                return _response(await self._transcribe(file, fields, task), fields.response_format, task)
            finally:
                await form.close()

    def _read(self, form: FormData) -> tuple[IO[bytes], TranscriptionFields]:
        if not isinstance(file := form.get("file"), UploadFile) or not file.size:
            raise HttpError("`file` is missing or empty", "upload the audio under that name", param="file")
        fields = TranscriptionFields()
        for name, value in form.multi_items():  # one at a time, since a list repeats its name
            if name != "file":
                refuse_unsupported(one := {name.removesuffix("[]"): value}, UNSUPPORTED_FOR_SPEECH, GUARDED_FOR_SPEECH)
                given = TranscriptionFields.read(one)
                fields = fields.model_copy(update=given.model_dump(exclude_unset=True))
        if fields.model:
            known_model(fields.model, self._models)
        return file.file, fields

    async def _transcribe(self, file: IO[bytes], fields: TranscriptionFields, task: str) -> Transcript:
        def check() -> None:
            if cancelled:
                raise ClientDisconnect
            if self._closed:
                raise server_stopped()

        def work() -> Transcript:
            # To name a task sets the checkpoint's `forced_decoder_ids` aside, and with them its language.
            named = None if task == self._own_task and not fields.language else task
            options = {"language": fields.language or None, "prompt": fields.prompt, "task": named}
            file.seek(0)
            return self._lane.transcribe(_Upload(file, check), **options).result()

        cancelled = False
        job = self._threads.submit(self._within_budget, partial(self._lane.budget.patiently, work, check))
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            cancelled = True
            if not job.cancel():  # the file must stay open until the thread has stopped
                await asyncio.gather(asyncio.wrap_future(job), return_exceptions=True)
            raise

    def _within_budget(self, work: Callable[[], Transcript]) -> Transcript:
        """A recording that does not fit beside the others is done again alone."""
        with suppress(OutOfMemory), self._places:
            return work()
        with self._alone, ExitStack() as places:
            for _ in range(AT_ONCE):
                places.enter_context(self._places)
            return work()


def _response(transcript: Transcript, format: str, task: str) -> Response:
    match format:
        case "json":
            return json_response({"text": transcript.text})
        case "verbose_json":
            return json_response({"task": task, **transcript.as_dict()})
        case "vtt":
            return Response(transcript.vtt(), media_type="text/vtt")
    return Response(transcript.srt() if format == "srt" else transcript.text + "\n", media_type="text/plain")
