import json

import numpy as np
import pytest

import lanec
from lanec.lanes.text.recommended import recommended_sampling


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({"eos_token_id": 1, "top_p": None}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": True, "top_k": -1}, {"temperature": 1, "top_k": 0}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
    ],
)
def test_from_a_folder(tmp_path, config, settings):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    assert recommended_sampling(tmp_path, None) == settings


def test_from_a_gguf_file_without_what_cannot_be_used():
    given = {"temp": float(np.float32(0.7)), "top_k": 20, "penalty_repeat": 1.5, "top_p": 3.0}
    with pytest.warns(lanec.Notice, match="`top_p` is 3.0"):
        found = recommended_sampling(None, {f"general.sampling.{key}": value for key, value in given.items()})
    assert found == {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.5}
