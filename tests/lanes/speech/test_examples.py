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
