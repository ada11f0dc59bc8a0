"""The tiny Whisper against transformers, and what a transcription does at its edges."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from tiny_whisper import CASES, RATE, WHISPER, check_logits, chirps

import lanec
from lanec.lanes.tasks.transcript import Segment, Transcript
from lanec.lanes.tasks.whisper.tokens import WhisperTokens

pytestmark = pytest.mark.filterwarnings("error::lanec.Notice")
EXPECTED = json.loads((WHISPER / "expected.json").read_text())
GENERATION = json.loads((WHISPER / "generation_config.json").read_text())
END, NO_TIMESTAMPS = GENERATION["eos_token_id"], GENERATION["no_timestamps_token_id"]


def test_logits_match_transformers(whisper):
    check_logits(lanec.compile(weights=WHISPER, target="numpy", cache="f32"))
    threaded = lanec.compile(weights=WHISPER, target="cpu", cache="f32", threads=3)
    np.testing.assert_array_equal(check_logits(whisper), check_logits(threaded))


@pytest.mark.parametrize("case", CASES)
def test_segments_match_transformers(whisper, case):
    seconds, seed, options = CASES[case]
    heard = whisper.transcribe(chirps(seconds, seed), **options, temperature=0).result()
    wanted = [
        (max(0, start), min(end, seconds), [token for token in tokens if token < END])
        for start, end, tokens in EXPECTED[case]["segments"]
        if start < seconds  # transformers goes on into the padding
    ]
    assert [(round(x.start, 3), round(x.end, 3), x.tokens) for x in heard.segments] == wanted
    assert (heard.language, heard.duration) == (EXPECTED[case]["language"], pytest.approx(seconds))


def test_the_front_end_is_never_quantised(tmp_path):
    """With 32 bins, blocks would divide the filter bank's rows."""
    (tmp_path / "bands.step").write_text("""
        use "mel.step"
        tensor stored[8, 32]
        step bands(power[32]: f32) { return matvec(mel_filters(8, 62, 16000, 8000), power), matvec(stored, power) }
    """)
    options = {"program": tmp_path / "bands.step", "weights": "random"}
    lanes = (lanec.compile(**options, target="numpy"), lanec.compile(**options, target="cpu", quant="q4_0"))
    exact, quantised = (lane.sequence().call("bands", np.linspace(1, 2, 32)) for lane in lanes)
    np.testing.assert_allclose(quantised[0], exact[0], rtol=1e-5)
    assert not np.allclose(quantised[1], exact[1], rtol=1e-3)


@pytest.mark.parametrize("samples", [np.zeros(0), np.ones(1), np.zeros(5 * RATE), chirps(3, 0) * 1e-4])
def test_nothing_is_heard_in_silence(whisper, samples):
    assert whisper.transcribe(samples).result() == Transcript(None, len(samples) / RATE, [])


def test_time_runs_on_through_silence(whisper):
    sound = chirps(2, 1)
    alone, late = (whisper.transcribe(np.pad(sound, (at, RATE))).result() for at in (0, 5 * RATE))
    assert alone.segments[0].start < 1 and 4 <= late.segments[0].start < 5


def test_a_window_without_speech_is_dropped():
    config = {"no_speech_threshold": 0, "logprob_threshold": 0}
    lane = lanec.compile(weights=WHISPER, target="numpy", config=config)
    assert lane.transcribe(chirps(1, 1)).result() == Transcript(None, 1, [])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_hour_takes_no_more_memory_than_a_minute(tmp_path):
    """Keeping the samples would take 230 MB. A short context makes each window cheap."""
    lane = lanec.compile(weights=WHISPER, target="cpu", cache="f32", threads=1, context=5)
    with soundfile.SoundFile(tmp_path / "hour.wav", "w", 8000, 1, "PCM_U8") as file:
        minute = chirps(60, 0, 8000)
        for _ in range(60):
            file.write(minute)
    soundfile.write(tmp_path / "minute.wav", minute, 8000, "PCM_U8")

    def most_bytes(name):
        sizes = [
            int(Path("/proc/self/statm").read_text().split()[1])
            for _ in lane.transcribe(tmp_path / name, temperature=0)
        ]
        return 4096 * max(sizes), len(sizes)

    (short, few), (long, many) = most_bytes("minute.wav"), most_bytes("hour.wav")
    assert many > 50 * few
    assert long - short < 2 << 20


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"language": "xx"}, "choose from en, de, fr"),
        ({"task": "sing"}, "translate, transcribe"),
        ({"prompt": "a" * 11}, "has 12 tokens"),
        ({"prompt": "<|en|>"}, "special token"),
        ({"prompt": 3}, "give text"),
        ({"langauge": "en"}, "`language`"),
        ({"temperature": [0, -1]}, "`temperature` is -1"),
        ({"prompt": "a " * 100_000}, "more than 11 tokens"),
        ({"rate": 0}, "`rate` cannot be 0"),
    ],
)
def test_a_bad_option_is_refused_at_once(whisper, options, words):
    with pytest.raises(lanec.Error, match=words):
        whisper.transcribe(np.zeros(10), **options)


def test_a_context_that_the_prompt_fills_is_refused():
    with pytest.raises(lanec.Error, match="leaves no room for text"):
        lanec.compile(weights=WHISPER, target="numpy", context=3).transcribe(chirps(1, 1)).result()


def test_the_wrong_use_of_a_model_is_refused(whisper):
    with pytest.raises(lanec.Error, match="use `lanec transcribe`"):
        list(whisper.generate("abc"))
    with pytest.raises(lanec.Error, match="does not transcribe"):
        lanec.compile(weights=WHISPER.parents[2] / "programs/goldens/gpt2", target="numpy").transcribe(np.zeros(1))


@pytest.mark.parametrize(
    ("text", "times", "resume"),
    [
        ("", [(0, None)], None),
        ("0 a", [(0, None)], None),
        ("2 a 9", [(0, 9)], None),
        ("0 a 5 6 a 9", [(0, 5), (6, 9)], None),
        ("0 a 5 6 a", [(0, 5)], 5),
        ("0 a 5 5 a 8 9", [(0, 5), (5, 8)], 8),
    ],
)
def test_where_a_window_is_split(text, times, resume):
    tokens = [1 if word == "a" else NO_TIMESTAMPS + 1 + int(word) for word in text.split()]
    spans, goes_on = WhisperTokens(GENERATION, 139).split(tokens)
    assert ([span[:2] for span in spans], goes_on) == (times, resume)


def test_subtitles_keep_text_as_text():
    transcript = Transcript("en", 4000, [Segment(3599.9996, 3661.5, " a\n\nb ---> <i>&", [], 0, 0)])
    assert transcript.srt() == "1\n01:00:00,000 --> 01:01:01,500\na b -> <i>&\n\n"
    assert transcript.vtt() == "WEBVTT\n\n01:00:00.000 --> 01:01:01.500\na b ---&gt; &lt;i&gt;&amp;\n\n"
