import json
from typing import NamedTuple

import pytest

from lanec.cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str


class Command:
    """Runs `lanec` in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments, status=0):
        done = Done(main([str(argument) for argument in arguments]), *self.capsys.readouterr())
        assert done.status == status, done
        return done

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).out)

    def refuses(self, *arguments):
        """The message."""
        done = self(*arguments, status=1)
        assert not done.out
        return done.err


@pytest.fixture
def cli(capsys):
    return Command(capsys)


@pytest.fixture
def small_probe(monkeypatch):
    """Measuring the machine's limits need not take half a gigabyte."""
    monkeypatch.setattr("lanec.tools.limits.PROBE_BYTES", 16 << 20)
