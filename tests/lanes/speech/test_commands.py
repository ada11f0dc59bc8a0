"""`lanec transcribe`, and OpenAI's own client against `lanec serve`."""

import asyncio
import io
import json
import sys
import urllib.error
import urllib.request

import openai
import pytest
import soundfile
from tiny_whisper import WHISPER, chirps

from bench.tiny_chat import serving
from lanec.cli import main
from lanec.lanes.serving import speech_app

MODEL = ["--weights", str(WHISPER), "--target", "cpu", "--cache", "f32", "--threads", "1"]


@pytest.fixture(scope="module")
def flac(tmp_path_factory):
    path = tmp_path_factory.mktemp("audio") / "chirps.flac"
    soundfile.write(path, chirps(5, 3, 44100), 44100)
    return path


@pytest.fixture(scope="module")
def heard(whisper, flac):
    transcript = whisper.transcribe(flac).result()
    assert len(transcript.segments) > 3
    return transcript


def test_the_command_writes_each_format(whisper, flac, heard, capsys, monkeypatch):
    def printed(*arguments):
        assert main(["transcribe", *map(str, arguments), *MODEL]) == 0
        out, err = capsys.readouterr()
        assert "5.0 s of audio" in err and f"language: {heard.language}" in err
        return out

    assert printed(flac).splitlines() == [segment.text.strip() for segment in heard.segments]
    greedy = whisper.transcribe(flac, temperature=0).result()
    assert json.loads(printed(flac, "--temperature", "0", "--json")) == greedy.as_dict()
    assert printed("whisper", flac, "--format", "srt") == heard.srt()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(flac.read_bytes())))
    assert json.loads(printed("-", "--json")) == heard.as_dict()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "no audio"), ([__file__], "as audio"), (["a.wav", "--format", "doc"], "choose from text, srt")],
)
def test_the_command_refuses_a_mistake(arguments, words, capsys):
    assert main(["transcribe", *arguments, *MODEL]) == 1
    out, err = capsys.readouterr()
    assert not out and words in err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/audio/translations
def test_the_server(whisper, flac, heard, tmp_path):
    flags = [*MODEL, "--name", "ear", "--max-body", "1000000"]
    with (tmp_path / "log").open("w") as log, serving(*flags, log=log) as server:
        audio = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).audio

        def ask(**fields):
            return audio.transcriptions.create(**{"model": "ear", "file": flac} | fields)

        assert ask(temperature=0).text == heard.text
        assert [ask(response_format=x) for x in ("text", "srt", "vtt")] == [heard.text + "\n", heard.srt(), heard.vtt()]
        whole = ask(response_format="verbose_json", timestamp_granularities=["segment"])
        assert whole.to_dict() == {"task": "transcribe", **heard.as_dict()}
        assert (
            ask(language="fr", prompt="ab").text == whisper.transcribe(flac, language="fr", prompt="ab").result().text
        )
        translated = audio.translations.create(model="ear", file=flac).text
        assert translated == whisper.transcribe(flac, task="translate").result().text != heard.text

        for fields, status, param in [
            ({"file": b"words"}, 400, "file"),
            ({"file": b""}, 400, "file"),
            ({"file": bytes(1000001)}, 413, None),
            ({"model": "other"}, 404, "model"),
            ({"language": "xx"}, 400, "language"),
            ({"temperature": 0.5}, 400, "temperature"),
            ({"stream": True}, 400, "stream"),
            ({"timestamp_granularities": ["word", "segment"]}, 400, "timestamp_granularities"),
            ({"include": ["logprobs"]}, 400, "include"),
        ]:
            with pytest.raises(openai.APIStatusError) as refusal:
                ask(**fields)
            assert (refusal.value.status_code, refusal.value.param) == (status, param)
        for kind in ("application/json", "multipart/form-data", "multipart/form-data; boundary=x"):
            request = urllib.request.Request(f"{server.url}/v1/audio/transcriptions", b"{}", {"content-type": kind})
            with pytest.raises(urllib.error.HTTPError, match="400"):
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    assert (tmp_path / "log").read_text().count("Traceback") == 0


def test_work_stops_at_the_limit_or_when_nobody_waits(whisper, flac, monkeypatch):
    head = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    upload = {"type": "http.request", "body": head + flac.read_bytes() + b"\r\n--x--\r\n"}
    headers = [(b"content-type", b"multipart/form-data; boundary=x")]
    scope = {"type": "http", "method": "POST", "path": "/v1/audio/transcriptions", "headers": headers}

    async def status(*later):
        inbox, outbox = asyncio.Queue(), asyncio.Queue()
        for message in (upload, *later):
            inbox.put_nowait(message)
        await app(scope, inbox.get, outbox.put)
        return outbox.get_nowait()["status"]

    app = speech_app.SpeechApp(whisper)
    assert asyncio.run(status()) == 200
    assert asyncio.run(status({"type": "http.disconnect"})) == 499
    monkeypatch.setattr(speech_app, "LONGEST_HOURS", 0.002)
    assert asyncio.run(status()) == 200
    upload["body"] = head + flac.read_bytes() * 2 + b"\r\n--x--\r\n"  # its header still says 5 s
    assert asyncio.run(status()) == 413
    app.close()
    assert asyncio.run(status()) == 503
