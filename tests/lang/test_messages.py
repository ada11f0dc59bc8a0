"""A snapshot of every diagnostic of `lang/` and `lanec/tracing/`. `UPDATE_SNAPSHOTS=1 pytest` writes the errors anew.

messages.txt holds faulty programs, and python_messages.txt faulty calls from Python. An entry is `=== its name`, the
text of main.step or main.py, any other files after `+++ name`, then `---` and the error.
"""

import ast
import contextlib
import linecache
import os
import re
import runpy
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import lanec
from lanec.base.errors import Error
from lanec.lang.lifter import lift
from lanec.lang.sources import bundled_program

ROOT = Path(__file__).resolve().parents[2]
SNAPSHOTS = {"main.step": ROOT / "tests/lang/messages.txt", "main.py": ROOT / "tests/lang/python_messages.txt"}
TEXTS = {main: path.read_text(encoding="utf-8") for main, path in SNAPSHOTS.items()}
ENTRY = re.compile(r"^=== (.*?)\n(.*?)\n---\n(.*?)\n\n(?====|\Z)", re.MULTILINE | re.DOTALL)
ENTRIES = {name: (main, *rest) for main, text in TEXTS.items() for name, *rest in ENTRY.findall(text)}
CONFIG = {"hidden_size": 8, "head_dim": None, "rope": {"theta": 10}}


def step(text, **config):
    Path("main.step").write_text(text)
    lift(Path("main.step"), config, 16)


PYTHON_NAMES = {"lanec": lanec, "np": np, "Path": Path, "lift": lift, "bundled_program": bundled_program, "step": step}
PYTHON_NAMES |= {"jit": partial(lanec.jit, target="numpy"), "X": np.ones((2, 3), np.float32)}


@cache
def failure_of(name):
    """An entry's error, and the lines that made an error on the way."""
    main, program, _ = ENTRIES[name]
    files, lines, make = [main, *re.split(r"\n\+\+\+ (.*)\n", program)], set(), Error.__init__

    def noting(error, *args, **keywords):
        for frame in (sys._getframe(1), sys._getframe(2)):  # the second, for `mistake`
            lines.add((Path(frame.f_code.co_filename).resolve(), frame.f_lineno))
        make(error, *args, **keywords)

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for file, text in zip(files[::2], files[1::2], strict=True):
            Path(file).write_text(text + "\n", encoding="utf-8")
        linecache.clearcache()
        with mock.patch.object(Error, "__init__", noting), pytest.raises(Error) as failure:
            runpy.run_path(main, PYTHON_NAMES) if main == "main.py" else lift(Path(main), CONFIG, 16)
    return failure.value.diagnostic, lines


@pytest.mark.parametrize("name", ENTRIES)
def test_message(name):
    (main, program, message), (diagnostic, _) = ENTRIES[name], failure_of(name)
    assert diagnostic.hint and (diagnostic.origin or main == "main.py")
    # More programs may be bundled without a change to the snapshot.
    found = re.sub(r"(the bundled (programs|model types) are) .*", r"\1 …", str(diagnostic))
    if os.environ.get("UPDATE_SNAPSHOTS"):
        ENTRIES[name] = main, program, found
        own = ((name, *entry) for name, (file, *entry) in ENTRIES.items() if file == main)
        SNAPSHOTS[main].write_text("".join("=== {}\n{}\n---\n{}\n\n".format(*entry) for entry in own), encoding="utf-8")
    else:
        assert found == message


def test_every_entry_is_read():
    assert len(ENTRIES) == len(re.findall(r"^=== ", "".join(TEXTS.values()), re.MULTILINE))


def test_every_diagnostic_has_an_entry():
    reached = set().union(*(failure_of(name)[1] for name in ENTRIES))
    sites = [
        (path, node.lineno)
        for path in [*ROOT.glob("lang/**/*.py"), *ROOT.glob("lanec/tracing/*.py")]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("Error", "mistake")
    ]
    assert sites and [site for site in sites if site not in reached] == []
