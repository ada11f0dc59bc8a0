"""The terminal chat, on a real pseudo-terminal."""

import json
import os
import re
import select
import subprocess
import sys

import pytest

import lanec
from bench.tiny_chat import TEMPLATE, write_checkpoint
from lanec.cli.chat import show_answer

THINKER = TEMPLATE.replace("<turn>assistant:", "<turn>assistant:<think>")


def test_reasoning_goes_to_stderr_and_the_answer_to_stdout(capsys):
    show_answer([("a", ""), ("b", "c"), ("", "d")])
    show_answer([("", "e")])
    assert tuple(capsys.readouterr()) == ("cd\ne\n", "ab\n")


class Terminal:
    def __init__(self, descriptor):
        self.descriptor = descriptor

    def until(self, pattern):
        seen = b""
        while not re.search(pattern.encode(), seen, re.DOTALL):
            assert select.select([self.descriptor], [], [], 60)[0], seen
            seen += os.read(self.descriptor, 1 << 16)
        return seen.decode(errors="replace")

    def type(self, keys):
        """What is shown, up to the next prompt."""
        os.write(self.descriptor, keys.encode())
        return self.until(r"\x1b\[\?2004l.*\x1b\[\?2004h")  # pasting is switched off, and on again


def dimmed(shown):
    return "".join(re.findall("\x1b\\[2m(.*?)\x1b\\[22m", shown, re.DOTALL)).split()


@pytest.mark.slow
def test_a_chat_on_a_terminal(tmp_path):
    folder = write_checkpoint(tmp_path)
    (folder / "chat_template.jinja").write_text(THINKER)
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 50.0}))
    lane = lanec.compile(weights=folder, target="numpy")
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "lanec", "run", "--weights", folder, "--target", "numpy", "-n", "24"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONUTF8": "1"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            terminal = Terminal(ours)
            terminal.until(r"\x1b\[\?2004h")
            assert "Alt-Enter" in terminal.type("/help\r")
            thoughts = []
            for settings in (lane.recommended_sampling, {}):
                list(generation := lane.generate("one\ntwo", 24, **settings))
                thoughts.append(generation.reasoning)
            assert thoughts[0] != thoughts[1]
            for keys in ("\x1b[200~one\rtwo\x1b[201~\r", "one\x1b\rtwo\r", "one\\\rtwo\r"):
                assert dimmed(terminal.type(keys)) == thoughts[0].split()
                terminal.type("/clear\r")
            os.write(ours, b"\x12one")  # Ctrl-R searches the history
            terminal.until("two")
            assert dimmed(terminal.type("\r\r")) == thoughts[0].split()
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
