import pytest
from tiny_whisper import WHISPER

import lanec


@pytest.fixture(scope="session")
def whisper():
    return lanec.compile(weights=WHISPER, target="cpu", cache="f32", threads=1)
