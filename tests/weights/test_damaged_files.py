import random

import pytest

from lanec.base.errors import Error
from lanec.weights.checkpoint import open_checkpoint

FILES = ["llama-q8_0.gguf", "granitemoe-q8_0.gguf", "gpt2-q8_0.gguf", "mamba-bf16.gguf", "llama/model.safetensors"]


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_refused_on_opening(tmp_path, fixtures, name):
    data, rng = (fixtures / name).read_bytes(), random.Random(name)
    path = tmp_path / (fixtures / name).name
    for size in [*range(0, 40, 3), *rng.sample(range(9000), 20), *rng.sample(range(len(data) - 32), 10)]:
        path.write_bytes(data[:size])
        with pytest.raises(Error, match="truncated"):
            open_checkpoint(path)
