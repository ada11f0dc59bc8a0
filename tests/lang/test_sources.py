"""Finding programs, `use`, and files as editors save them."""

import hashlib
import subprocess
import sys
from pathlib import Path

import pytest
from lifting import lift_text

from lanec.base.errors import Error
from lanec.lang.lifter import lift
from lanec.lang.sources import BUNDLED, PRELUDE, bundled_program, find_program

TEXT = '# café, naïve\ntensor w[2] from "a.b"\nstep s(x[2]: f32) {\n  y = (x +\n    1)  # é\n\n  return y * w\n}\n'
SAVED = {
    "a BOM": TEXT.encode("utf-8-sig"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "tabs": TEXT.replace(" ", "\t").encode(),
    "no last newline": TEXT.rstrip().encode(),
    "UTF-16 LE": ("\ufeff" + TEXT).encode("utf-16-le"),
    "UTF-16 BE with CRLF": ("\ufeff" + TEXT.replace("\n", "\r\n")).encode("utf-16-be"),
    "UTF-16 without a BOM": TEXT.encode("utf-16-le"),
    "Latin-1 in comments": TEXT.encode("latin-1"),
    "no-break spaces": TEXT.replace(" ", "\xa0").encode(),
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


@pytest.mark.parametrize("how", SAVED)
def test_a_file_reads_as_a_clean_one(how):
    path = Path("modèle/é.step")
    write({path: TEXT})
    clean = str(lift(path, {}, 4).graphs["s"])
    path.write_bytes(SAVED[how])
    assert str(lift(path, {}, 4).graphs["s"]) == clean
    assert "modèle/é.step:7" in clean


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('x = "é"'.encode("latin-1"), "this is not UTF-8 text"),
        ("é = 1".encode("latin-1"), "this is not UTF-8 text"),
        (b"GGUF\x03\0\0\0", "`bad.step` is not a text file"),
        (b"#" * (2**20 + 1), "`bad.step` is too large for a program"),
    ],
    ids=["string", "name", "binary", "large"],
)
def test_files_that_are_not_programs(data, message):
    Path("bad.step").write_bytes(data)
    with pytest.raises(Error) as failure:
        lift(Path("bad.step"), {}, 4)
    assert failure.value.diagnostic.message == message


def test_a_file_that_cannot_be_read():
    with pytest.raises(Error, match=r"cannot read `gone\.step`: No such file"):
        lift(Path("gone.step"), {}, 4)


def test_find_program():
    assert find_program("llama") == find_program("llama.step") == BUNDLED / "llama.step"
    write({"llama.step": "", "gpt2/config.json": "", "models/mine.step": ""})
    assert find_program("llama.step") == Path("llama.step")
    assert find_program("gpt2") == BUNDLED / "gpt2.step"
    for name, words in {
        "mamab": "did you mean `mamba.step`?",
        "models/min.step": "did you mean `models/mine.step`?",
        "models/nn.step": "there is no program `models/nn.step`",
        "models": "`models` is a folder",
        "x" * 5000: "the bundled programs are ",
    }.items():
        with pytest.raises(Error) as failure:
            find_program(name)
        assert words in str(failure.value)


def test_bundled_program():
    assert bundled_program("gpt2") == BUNDLED / "gpt2.step"
    with pytest.raises(Error, match=r"model type `nn`\n.*gpt2, .*llama, mamba"):
        bundled_program("nn")


def test_finding_a_program_does_not_load_the_parser():
    code = "import sys, lanec.lang.sources as s; s.find_program('llama'); sys.exit('lark' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_sources_tell_when_a_lift_is_stale(tmp_path):
    sources = lift_text(tmp_path, 'use "rope.step"').sources
    read = [tmp_path / "main.step", BUNDLED / "rope.step", PRELUDE]
    digests = {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in read}
    assert sources == digests | {str(tmp_path / "rope.step"): None}


def test_use_is_relative_to_its_file_and_runs_each_file_once():
    write(
        {
            "m/main.step": 'k = 1\nuse "parts/a.step"\nuse "parts/b.step"\nassert k == 2\nstep s() { bump() }',
            "m/parts/a.step": 'use "../nn.step"',
            "m/parts/b.step": 'use "../nn.step"\nstep t() { return n }',
            "m/nn.step": "k = 2\ntensor n[]\nfn bump() { n := n + k }",
        }
    )
    graphs = lift(Path("m/main.step"), {}, 4).graphs
    assert list(graphs) == ["t", "s"]
    assert str(graphs["s"].ops[-1].origin) == "m/nn.step:3"


def test_a_used_file_does_not_see_its_user():
    write({"main.step": 'k = 1\nuse "other.step"', "other.step": "y = k"})
    with pytest.raises(Error, match="`k` is not defined"):
        lift(Path("main.step"), {}, 4)


def test_a_file_can_extend_its_bundled_namesake():
    write({"nn.step": 'use "nn.step"\nstep s(x[2]: f32) { return linear("a", x, 3) }'})
    origin = lift(Path("nn.step"), {}, 4).graphs["s"].ops[0].origin
    assert origin.span.file == "nn.step" and "matvec" in origin.span.text
