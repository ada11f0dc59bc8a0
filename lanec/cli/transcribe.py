"""`lanec transcribe`."""

import sys
import time
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from lanec.base.checks import one_of
from lanec.base.errors import Error
from lanec.lanes.lane import Lane

from .flags import Flags, text_option
from .output import say, write, write_json


def transcribe(
    flags: Flags,
    audio: Annotated[str | None, Argument(metavar="AUDIO", help="An audio or video file; - for a pipe.")] = None,
    format: Annotated[str, text_option("NAME", "text, srt, vtt or json.", "--format")] = "text",
    language: Annotated[
        str | None, text_option("CODE", "Such as en. By default, the checkpoint's, or detected.")
    ] = None,
    task: Annotated[str | None, text_option("NAME", "transcribe, or translate (into English).")] = None,
    prompt: Annotated[str, text_option("TEXT", "Names and spellings to expect.")] = "",
    timestamps: Annotated[bool, Option(help="Let the model time its segments; else each window is one.")] = True,
    temperature: Annotated[
        list[float] | None, text_option("X", "Of each attempt at a window. Repeatable. By default, 0 to 1 in fifths.")
    ] = None,
) -> None:
    """Turn speech into text or subtitles."""
    from lanec.lanes.tasks.audio import open_recording
    from lanec.lanes.tasks.transcript import WRITERS

    if audio is None:  # the one argument is the audio
        audio, flags = flags.program, replace(flags, program=None)
    elif flags.program and flags.program.lower().endswith((".wav", ".flac", ".mp3", ".ogg", ".m4a", ".webm")):
        raise Error("`lanec transcribe` takes one recording", "run it once for each")
    if audio is None or (audio == "-" and (sys.stdin is None or sys.stdin.isatty())):
        raise Error("there is no audio to transcribe", "name a file, or give `-` and pipe one in")
    format = one_of("--format", format, [*WRITERS, "json"])
    if flags.json and format in ("srt", "vtt"):
        raise Error(f"`--json` contradicts `--format {format}`", "give one of them")
    with open_recording(sys.stdin.buffer if audio == "-" else audio) as recording:  # before the model: it is quicker
        lane, began = Lane(flags.model()), time.perf_counter()
        options = {"language": language, "task": task, "prompt": prompt, "timestamps": timestamps}
        heard = lane.transcribe(recording, **options, **({"temperature": temperature} if temperature else {}))
        if flags.json or format == "json":
            write_json(heard.result().as_dict())
        else:
            for piece in WRITERS[format](heard):
                write(piece)
    found = f"language: {heard.language}" if heard.language else "no speech was heard"
    say(f"{heard.duration:,.1f} s of audio in {time.perf_counter() - began:,.1f} s; {found}")
