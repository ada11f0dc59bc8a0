"""Follows docs/tutorial.md: writes its files, applies its edits, and runs its commands."""

import re
import runpy
import shlex
from pathlib import Path

from lanec.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
BLOCK = re.compile(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```", re.DOTALL | re.MULTILINE)


def edit(path, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def follow(command, shown, capsys):
    program, *arguments = shlex.split(command)
    if program == "python":
        runpy.run_path(*arguments)
    else:
        assert (program, main(arguments)) == ("lanec", shown.startswith("error:")), capsys.readouterr()
    printed = [" ".join(line.split()) for line in "".join(capsys.readouterr()).splitlines()]
    for line in shown.splitlines():
        pattern = ".*".join(map(re.escape, " ".join(line.split()).split("…")))
        assert any(re.fullmatch(pattern, each) for each in printed), (command, line, printed)


def test_the_tutorial(tmp_path, monkeypatch, capsys, small_probe):
    monkeypatch.chdir(tmp_path)
    commands = []
    for kind, name, body in BLOCK.findall(PAGE.read_text(encoding="utf-8")):
        if kind == "diff":
            edit(Path(name), body)
        elif name:
            Path(name).write_text(body, encoding="utf-8")
        elif kind == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", body, re.MULTILINE):
                follow(command, shown, capsys)
                commands.append(command.split()[1])
    assert {"check", "equations.py", "verify", "explain", "profile"} <= set(commands)
