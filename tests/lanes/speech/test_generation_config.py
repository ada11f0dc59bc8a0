"""What a speech checkpoint's generation config decides, and the retries of a window that fails."""

import json
import shutil
from itertools import pairwise

import pytest
from tiny_whisper import WHISPER, chirps

import lanec
from lanec.lanes.tasks.whisper.tokens import WhisperTokens

pytestmark = pytest.mark.slow

GENERATION = json.loads((WHISPER / "generation_config.json").read_text())
GERMAN, FRENCH, TRANSLATE, TRANSCRIBE, NO_TIMES = 31, 32, 33, 34, 37
FORCED = {"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE], [3, NO_TIMES]]}
SOUND = chirps(2, 1)
LOOPING = chirps(15.5, 4), {"language": "fr", "task": "translate", "prompt": "ab"}


@pytest.fixture
def changed(tmp_path):
    def lane(generation=None, config=None, overrides=None):
        shutil.copytree(WHISPER, tmp_path, dirs_exist_ok=True)
        for name, changes in (("generation_config.json", generation), ("config.json", config)):
            (tmp_path / name).write_text(json.dumps(json.loads((WHISPER / name).read_text()) | (changes or {})))
        return lanec.compile(weights=tmp_path, target="numpy", cache="f32", config=overrides)

    return lane


def tokens_of(lane, sound=SOUND, **options):
    return [segment.tokens for segment in lane.transcribe(sound, temperature=0, **options)]


@pytest.mark.parametrize(
    ("settings", "asked", "prefix"),
    [
        ({}, (None, None), (None, "transcribe", [TRANSCRIBE])),
        ({"language": "German"}, (None, None), ("de", "transcribe", [GERMAN, TRANSCRIBE])),
        ({"language": "<|de|>", "task": "translate"}, ("fr", None), ("fr", "translate", [FRENCH, TRANSLATE])),
        (FORCED, (None, None), ("de", "translate", [GERMAN, TRANSLATE])),
        (FORCED, ("fr", None), ("fr", "transcribe", [FRENCH, TRANSCRIBE])),
        (FORCED | {"task": "transcribe"}, (None, None), (None, "transcribe", [TRANSCRIBE])),
        ({"forced_decoder_ids": [[1, None], [2, TRANSLATE]]}, (None, None), (None, "translate", [TRANSLATE])),
        ({"is_multilingual": False}, (None, None), ("en", "transcribe", [])),
        ({"is_multilingual": False, "forced_decoder_ids": [[1, NO_TIMES]]}, ("en", None), ("en", "transcribe", [])),
        ({"lang_to_id": None, "task_to_id": None, "language": "english"}, (None, None), ("en", "transcribe", [])),
    ],
)
def test_the_language_and_the_task(settings, asked, prefix):
    assert WhisperTokens(GENERATION | settings, 139).prefix(*asked) == prefix


@pytest.mark.parametrize(
    ("generation", "config"),
    [
        ({"language": "de", "task": "translate"}, {"language": "fr", "num_beams": 5}),
        (FORCED, {"forced_decoder_ids": [[1, FRENCH]]}),
        ({"forced_decoder_ids": None}, FORCED),
    ],
)
def test_a_checkpoint_gives_its_own_language_and_task(whisper, changed, generation, config):
    wanted = tokens_of(whisper, language="de", task="translate")
    assert tokens_of(changed(generation, config)) == wanted != tokens_of(whisper)


@pytest.mark.parametrize(
    ("generation", "words"),
    [
        ({"num_beams": 5}, "num_beams"),
        ({"bad_words_ids": [[4]]}, "bad_words_ids"),
        ({"forced_decoder_ids": [[1, GERMAN], [3, NO_TIMES]]}, "forced_decoder_ids"),
        ({"language": "Klingon"}, "language"),
    ],
)
def test_what_is_not_implemented_is_refused_until_it_is_unset(changed, generation, words):
    with pytest.raises(lanec.Error, match=words):
        changed(generation).transcribe(SOUND)
    assert tokens_of(changed(generation, overrides={words: None}))


@pytest.mark.parametrize("key", ["max_length", "max_new_tokens"])
def test_a_window_has_a_limit(whisper, changed, key):
    whole, short = (tokens_of(lane, LOOPING[0], timestamps=False) for lane in (whisper, changed({key: 3})))
    assert max(map(len, short)) == 3 < max(map(len, whole))


def test_repeats_can_be_forbidden_or_made_less_likely(whisper, changed):
    def repeats(lane):
        pairs = list(pairwise(tokens_of(lane, timestamps=False)[0]))
        return len(pairs) - len(set(pairs))

    assert repeats(changed({"no_repeat_ngram_size": 2})) == 0
    assert repeats(changed({"repetition_penalty": 5.0})) < repeats(whisper)


def test_a_window_can_see_the_text_before_it(changed, monkeypatch):
    shown, build = [], WhisperTokens.prompt
    monkeypatch.setattr(
        WhisperTokens, "prompt", lambda self, text, *rest: shown.append(text) or build(self, text, *rest)
    )
    tokens_of(changed({"condition_on_prev_tokens": True}), chirps(6, 1), prompt="ab")
    prompt, first, second = shown[:3]  # the constructor asks once, too
    assert first == prompt and len(second) == 11
    assert min(second) < NO_TIMES < second[-1]  # text, with its timestamps


def test_a_window_that_loops_is_tried_again_and_the_result_repeats(whisper):
    sound, options = LOOPING
    assert max(map(len, tokens_of(whisper, sound, **options))) == 16  # one token, over and over
    heard = whisper.transcribe(sound, **options).result()
    assert max(len(segment.tokens) for segment in heard.segments) < 16
    assert {segment.temperature > 0 for segment in heard.segments} == {False, True}
    assert heard == whisper.transcribe(sound, **options).result()


def test_a_window_in_doubt_gets_every_attempt_and_keeps_the_best(changed, monkeypatch):
    lane, attempts = changed({"logprob_threshold": 0, "compression_ratio_threshold": 99}), []
    heard = lane.transcribe(SOUND, timestamps=False)
    generate = heard._scheme._generate
    monkeypatch.setattr(heard._scheme, "_generate", lambda *args: attempts.append(generate(*args)) or attempts[-1])
    assert next(heard).avg_logprob == max(logprob for _, logprob in attempts)
    assert len(attempts) == 6
