"""The example programs for audio."""

from pathlib import Path

import numpy as np
import pytest

import lanec

EXAMPLES = Path(__file__).parents[3] / "examples"
pytestmark = pytest.mark.filterwarnings("error::lanec.Notice")


@pytest.mark.parametrize(("target", "block", "count"), [("cpu", 100, 301), ("numpy", 64, 65), ("numpy", 64, 1)])
def test_a_filtered_stream_is_a_convolution(target, block, count):
    random = np.random.default_rng(0)
    taps, signal = random.standard_normal(count, np.float32) / count**0.5, random.standard_normal((9, block))
    config = {"block": block, "taps": count}
    stream = lanec.compile(EXAMPLES / "filter.step", weights={"taps": taps}, config=config, target=target).sequence()
    filtered = np.concatenate([stream.call("filter", samples) for samples in signal])
    np.testing.assert_allclose(filtered, np.convolve(signal.ravel(), taps)[: signal.size], rtol=0, atol=1e-5)


def test_a_step_of_several_codebooks_agrees_with_the_interpreter():
    options = {"weights": "random", "context": 40, "cache": "f32"}
    ours, theirs = (lanec.compile(EXAMPLES / "duplex.step", target=x, **options).sequence() for x in ("cpu", "numpy"))
    spoken = set()
    for heard in np.random.default_rng(0).integers(64, size=(40, 4)):
        (said, logits), (wanted, logits_rows) = ours.call("converse", heard), theirs.call("converse", heard)
        np.testing.assert_array_equal(said, wanted)
        np.testing.assert_allclose(logits, logits_rows, rtol=0, atol=1e-4)
        spoken.add(tuple(said))
    assert len(spoken) > 20
    with pytest.raises(lanec.Error, match="index 40 is outside"):
        ours.call("converse", heard)
    assert ours.state["frame"] == 40


@pytest.mark.parametrize(("name", "target"), [pytest.param("base", "cpu", marks=pytest.mark.slow), ("large", "numpy")])
def test_wav2vec2_gives_the_logits_of_transformers(name, target):
    folder = Path(__file__).with_name("wav2vec2") / name
    sequence = lanec.compile(EXAMPLES / "wav2vec2.step", weights=folder, target=target).sequence()
    with np.load(folder / "expected.npz") as expected:
        np.testing.assert_allclose(sequence.call("encode", expected["samples"]), expected["logits"], rtol=0, atol=1e-5)
    assert sequence.call("encode", np.arange(30)).shape == (1, 8)
    with pytest.raises(lanec.Error, match="a window of 2 does not fit"):
        sequence.call("encode", np.arange(29))
