"""A program chooses its speech or image scheme by a top-level variable."""

import numpy as np
import pytest
from encoder_goldens import FOLDER, expected, pictures
from tiny_whisper import WHISPER, chirps

import lanec
from lanec.lanes.tasks import images
from lanec.lang import lifter
from lanec.lang.sources import BUNDLED

VISION = "qwen3_5_vision"


def transcribed(program, target="numpy"):
    return lanec.compile(program, weights=WHISPER, target=target).transcribe(chirps(2, 1)).result()


def answered(program, target="numpy"):
    pytest.importorskip("PIL")
    lane = lanec.compile(program, weights=FOLDER / VISION, target=target)
    generation = lane.generate(expected(VISION)["prompt"], 4, images=pictures(), ignore_end=True)
    list(generation)
    return generation.tokens


TASKS = pytest.mark.parametrize(
    ("bundled", "variable", "default", "run"),
    [("whisper", "speech_scheme", "whisper", transcribed), (VISION, "image_scheme", "qwen2_vl", answered)],
)


@TASKS
def test_a_program_that_names_no_scheme_gets_the_default(tmp_path, bundled, variable, default, run):
    text, line = (BUNDLED / f"{bundled}.step").read_text(), f'{variable} = "{default}"\n'
    assert line in text
    (tmp_path / "own.step").write_text(text.replace(line, ""))
    assert run(tmp_path / "own.step") == run(bundled)


@TASKS
@pytest.mark.parametrize("value", ["'other'", "3"])
def test_an_unknown_scheme_is_refused(tmp_path, bundled, variable, default, run, value):
    (tmp_path / "own.step").write_text(f'use "{bundled}.step"\n{variable} = {value}')
    with pytest.raises(lanec.Error, match=f"(?s)`own.step` sets `{variable}` to {value}.*choose from {default}"):
        run(tmp_path / "own.step")


@pytest.mark.filterwarnings("ignore:the program never reads")
def test_another_scheme_is_inherited_and_survives_a_warm_start(tmp_path, monkeypatch):
    class Mean:
        """Each image is one token, which stands for its mean level."""

        size_key, delimiters = "none", (None, 1)

        def __init__(self, config, see):
            pass

        def prepare(self, image):
            return 1, (np.asarray(image).mean(),)

    pytest.importorskip("PIL")
    monkeypatch.setitem(images.SCHEMES, "mean", Mean)
    (tmp_path / "tower.step").write_text('image_scheme = "mean"\ntensor seen[]\nstep see(x: f32) { seen := x }')
    (tmp_path / "own.step").write_text('use "tower.step"\nstep decode(token, pos) { return -abs(arange(9) - seen) }')
    for _ in ("cold", "warm"):
        lane = lanec.compile(tmp_path / "own.step", weights=FOLDER / VISION, target="cpu")
        generation = lane.generate([3], 2, images=np.full((4, 4, 3), 7, np.uint8))
        list(generation)
        assert (generation.prompt_tokens, generation.tokens) == (3, [7, 7])
        monkeypatch.setattr(lifter, "lift", None)
