"""messages.txt holds faulty programs, each with its error. `UPDATE_SNAPSHOTS=1 pytest` writes the errors anew.

An entry is `=== its name`, the text of main.step, any other files after `+++ name`, then `---` and the error.
"""

import os
import re
from pathlib import Path

import pytest

from lanec.ir.errors import Error
from lanec.lang.lifter import lift

SNAPSHOT = Path(__file__).with_name("messages.txt")
ENTRY = re.compile(r"^=== (.*?)\n(.*?)\n---\n(.*?)\n\n(?====|\Z)", re.MULTILINE | re.DOTALL)
ENTRIES = {name: (program, message) for name, program, message in ENTRY.findall(SNAPSHOT.read_text(encoding="utf-8"))}
CONFIG = {"hidden_size": 8, "head_dim": None, "rope": {"theta": 10}}


@pytest.mark.parametrize("name", ENTRIES)
def test_message(name, tmp_path, monkeypatch):
    program, message = ENTRIES[name]
    files = ["main.step", *re.split(r"\n\+\+\+ (.*)\n", program)]
    for file, text in zip(files[::2], files[1::2], strict=True):
        (tmp_path / file).write_text(text + "\n", encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Error) as failure:
        lift(Path("main.step"), CONFIG, 16)
    assert failure.value.diagnostic.origin and failure.value.diagnostic.hint
    # More programs may be bundled without a change to the snapshot.
    found = re.sub(r"(the bundled programs are) .*", r"\1 …", str(failure.value))
    if os.environ.get("UPDATE_SNAPSHOTS"):
        ENTRIES[name] = program, found
        entries = (f"=== {name}\n{program}\n---\n{message}\n\n" for name, (program, message) in ENTRIES.items())
        SNAPSHOT.write_text("".join(entries), encoding="utf-8")
    else:
        assert found == message


def test_every_entry_is_read():
    assert len(ENTRIES) == len(re.findall(r"^=== ", SNAPSHOT.read_text(encoding="utf-8"), re.MULTILINE))
