import pytest

import lanec
from bench.tiny_chat import write_checkpoint


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny_chat"))


@pytest.fixture(scope="session")
def reference(tiny_chat):
    """The interpreter, which shares no kernel with the server."""
    return lanec.compile(weights=tiny_chat, target="numpy")
