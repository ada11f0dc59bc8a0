import random

import pytest

from lanec.ir.errors import Error
from lanec.lanes.weights.checkpoint import open_checkpoint

ROUNDS = 150
FILES = ["llama-q8_0.gguf", "granitemoe-q8_0.gguf", "gpt2-q8_0.gguf", "mamba-bf16.gguf", "llama/model.safetensors"]


def mutated(data, header_size, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(header_size)
        patch = rng.choice([rng.randbytes(1), bytes([rng.randrange(42)]), b"0", b"9", b"\xff" * 8, bytes(8)])
        data[at : at + len(patch)] = patch
    return data


@pytest.mark.parametrize("name", FILES)
def test_a_mutated_header_is_read_or_refused(tmp_path, fixtures, name):
    data, rng = (fixtures / name).read_bytes(), random.Random(name)
    tensors = open_checkpoint(fixtures / name).tensors.values()
    header_size = min(getattr(source, "offset", len(data)) for source in tensors)
    path = tmp_path / (fixtures / name).name
    outcomes = set()
    for _ in range(ROUNDS):
        path.write_bytes(mutated(data, header_size, rng))
        try:
            checkpoint = open_checkpoint(path)
            dict(checkpoint.metadata or {})
            for source in checkpoint.tensors.values():
                assert source.values().shape == source.shape
            outcomes.add("read")
        except Error:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_refused_on_opening(tmp_path, fixtures, name):
    data, rng = (fixtures / name).read_bytes(), random.Random(name)
    path = tmp_path / (fixtures / name).name
    for size in [*range(0, 40, 3), *rng.sample(range(9000), 20), *rng.sample(range(len(data) - 32), 10)]:
        path.write_bytes(data[:size])
        with pytest.raises(Error, match="truncated"):
            open_checkpoint(path)
