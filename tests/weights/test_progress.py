import io
import sys
import threading
import time

import pytest

from lanec.base import progress as module


class Stream(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.isatty = lambda: terminal


def test_short_work_shows_nothing(capsys, monkeypatch):
    monkeypatch.setattr(module, "QUIET_SECONDS", 600)
    threads = threading.active_count()
    with pytest.raises(KeyError), module.progress("Packing", 2) as advance:
        advance(1)
        raise KeyError
    assert capsys.readouterr() == ("", "")
    assert threading.active_count() == threads


@pytest.mark.parametrize(("terminal", "shown"), [(False, "Packing [a]...\n"), (True, "25%")])
def test_long_work_shows_a_line_or_a_bar(monkeypatch, terminal, shown):
    stream = Stream(terminal)
    monkeypatch.setattr(module, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    deadline = time.monotonic() + 20
    with module.progress("Packing [a]", 8) as advance:
        advance(2)
        while shown not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert "Packing [a]" in stream.getvalue()
    assert shown in stream.getvalue() if terminal else stream.getvalue() == shown
