import pytest

import lanec
from bench.scripted_chat import write_scripted
from bench.tiny_chat import write_checkpoint


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny_chat"))


@pytest.fixture(scope="session")
def reference(tiny_chat):
    """The interpreter, which shares no kernel with the server."""
    return lanec.compile(weights=tiny_chat, target="numpy")


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """It thinks and calls `weather`, or answers once it has read a tilde."""
    program = write_scripted(tmp_path_factory.mktemp("scripted"))
    return lanec.compile(program, weights=program.parent, target="cpu", threads=1)
