"""What comes in through files and pipes, and what goes out while a model runs."""

import io
import itertools
import os
import signal
import subprocess
import sys

import pytest
from goldens import FOLDER

from lanec import Error
from lanec.cli import inputs, output


class Recorded(io.StringIO):
    def __init__(self):
        super().__init__()
        self.flushed = []

    def flush(self):
        self.flushed.append(self.getvalue())


def test_a_prompt_keeps_its_spaces_and_lines_lose_their_last(tmp_path):
    path = tmp_path / "text"
    path.write_text("  a \n\nb: \n  \n")
    assert inputs.given_text(str(path), "prompt", "") == "  a \n\nb: "
    assert inputs.given_lines(None, str(path), "--text") == ["  a", "", "b:"]


@pytest.mark.parametrize(("saved", "words"), [(b"caf\xe9", "at byte 3"), (b" \n", "no text"), (b"a" * 99, "too long")])
def test_a_file_that_cannot_be_used(tmp_path, monkeypatch, saved, words):
    monkeypatch.setattr(inputs, "MAX_BYTES", 98)
    (tmp_path / "text").write_bytes(saved)
    with pytest.raises(Error, match=words):
        inputs.given_text(str(tmp_path / "text"), "text", "")


@pytest.mark.parametrize(("seconds", "flushes"), [(0.1, 101), (0.005, 16)])
def test_slow_pieces_are_written_at_once_and_quick_ones_together(monkeypatch, seconds, flushes):
    monkeypatch.setattr(sys, "stdout", stdout := Recorded())
    monkeypatch.setattr(output, "monotonic", itertools.count(1, seconds).__next__)
    output.stream("a" * 100)
    assert (stdout.flushed[0], stdout.flushed[-1], len(stdout.flushed)) == ("a", "a" * 100 + "\n", flushes)


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), Error("no")])
def test_no_piece_is_lost_when_an_answer_breaks_off(capsys, fault):
    def pieces():
        yield from "abc"
        raise fault

    with pytest.raises(type(fault)):
        output.stream(pieces())
    assert capsys.readouterr().out == "abc\n"


def started(*arguments, **streams):
    command = [sys.executable, "-m", "lanec", *arguments, "--weights", FOLDER / "llama", "--target", "numpy"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, **streams)


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with started("check", stdout=writer) as process:
        os.close(writer)
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_ctrl_c_ends_quietly():
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a child would inherit one that is ignored
    process = started("run", stdin=subprocess.PIPE)
    signal.signal(signal.SIGINT, usual)
    with process:
        process.stdin.write(b"a" * (2 << 20))  # more than a pipe holds, so it returns once lanec is reading
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"", 130)
