"""Follows docs/tutorial.md: writes its files, applies its edits, and runs its commands."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

from bench.tiny_chat import serving
from lanec.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
BLOCK = re.compile(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```", re.DOTALL | re.MULTILINE)
FIRST_PART, _, SECOND_PART = PAGE.read_text(encoding="utf-8").partition("## Train it")
SECONDS = os.environ.get("LANEC_TUTORIAL_SECONDS", "1")  # of training, in place of the page's 120


def edit(path, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def commands_in(text):
    """Each command with what the page shows of its output, once the files before it are written."""
    for kind, name, body in BLOCK.findall(text):
        if kind == "diff":
            edit(Path(name), body)
        elif name:
            Path(name).write_text(body, encoding="utf-8")
        elif kind == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", body, re.MULTILINE):
                yield shlex.split(command), shown


def follow(command, shown, capsys):
    """Gives what it printed."""
    program, *arguments = command
    if program == "python":
        with mock.patch("sys.argv", arguments):
            runpy.run_path(arguments[0])
    elif program == "curl":
        print(subprocess.run([*command, "--noproxy", "*"], capture_output=True, text=True, check=True).stdout)
    else:
        assert (program, main(arguments)) == ("lanec", shown.startswith("error:")), capsys.readouterr()
    printed = [" ".join(line.split()) for line in "".join(capsys.readouterr()).splitlines()]
    for line in shown.splitlines():
        pattern = ".*".join(map(re.escape, " ".join(line.split()).split("…")))
        assert any(re.fullmatch(pattern, each) for each in printed), (command, line, printed)
    return "\n".join(printed)


def test_the_tutorial(tmp_path, monkeypatch, capsys, small_probe):
    monkeypatch.chdir(tmp_path)
    printed = {command[1]: follow(command, shown, capsys) for command, shown in commands_in(FIRST_PART)}
    assert {"check", "equations.py", "verify", "explain", "profile"} <= printed.keys()


@pytest.mark.skipif(not shutil.which("curl"), reason="it needs curl")
def test_training_and_serving(tmp_path, monkeypatch, capsys):
    for module in ("torch", "uvicorn"):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    list(commands_in(FIRST_PART))
    printed, changes = {}, {"120": SECONDS}
    with ExitStack() as background:
        for command, shown in commands_in(SECOND_PART):
            if command[:2] == ["lanec", "serve"]:  # on any free port
                server = background.enter_context(serving(*command[2:-1]))
                changes["http://127.0.0.1:8000/v1/completions"] = f"{server.url}/v1/completions"
            else:
                printed[command[1]] = follow([changes.get(word, word) for word in command], shown, capsys)
    print(*printed.values(), sep="\n")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed["train.py"])]
    assert len(losses) == 6 and losses[-1] < losses[0] - 0.5
    assert list(printed) == ["train.py", "run", "convert", "-s"]
