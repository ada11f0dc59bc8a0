"""The build cache gives a right result, whatever state it is in."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from machines import ON_HOST
from raw_blocks import write_gguf

import lanec
from lanec.base import cache
from lanec.codegen.cpu import toolchain

pytestmark = pytest.mark.slow
PROGRAM = """
use "factor.step"
use "nn.step"
tensor w[16, 32]
tensor b[16]
step f(x[32]: f32) { return (matvec(w, x) + b) * factor }
"""
W, B = np.arange(512, dtype=np.float32).reshape(16, 32), np.arange(16, dtype=np.float32)
EXPECTED = 2 * (W.sum(1) + B)
SCRIPT = """
import sys, numpy, lanec
lane = lanec.compile("main.step", weights="w.gguf", target="cpu", threads=1)
print(*lane.sequence().call("f", numpy.ones(32, "f4")), int("lark" in sys.modules))
"""


def start(**environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", SCRIPT], env={**os.environ, **environment}, **pipes)


def finish(process):
    """Checks a process's result, and gives whether it imported the parser, and its warnings."""
    out, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    *result, parsed = map(float, out.split())
    assert result == list(EXPECTED)
    return bool(parsed), errors


def result():
    lane = lanec.compile("main.step", weights="w.gguf", target="cpu", threads=1)
    return list(lane.sequence().call("f", np.ones(32, np.float32)))


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def compilations():
    log = Path("compiled.log")
    count = len(log.read_text().split()) if log.exists() else 0
    log.unlink(missing_ok=True)
    return count


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A program, its weights, and a compiler that counts its runs and does not optimise."""
    folder = tmp_path_factory.mktemp("home")
    (folder / "main.step").write_text(PROGRAM)
    write_gguf(folder / "w.gguf", {"w": ("f32", W.view(np.uint8)), "b": ("f32", B.view(np.uint8))})
    real = shlex.join(toolchain.find_compiler())
    if "zig" in real:
        pytest.skip("a wrapper would hide that the compiler is zig")
    script(folder / "cc", f'echo run >> {shlex.quote(str(folder / "compiled.log"))}\nexec {real} "$@" -O0')
    return folder


@pytest.fixture
def cold(home, tmp_path, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setenv("CC", str(home / "cc"))
    monkeypatch.setenv("LANEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("LANEC_ISA", raising=False)
    Path("factor.step").write_text("factor = 2")
    Path("nn.step").unlink(missing_ok=True)
    compilations()
    return tmp_path / "cache"


@pytest.fixture
def warm(cold, home):
    if not (home / "filled").exists():
        finish(start(LANEC_CACHE=str(home / "filled")))
    compilations()
    return shutil.copytree(home / "filled", cold)


def test_two_processes_share_the_compiling(cold):
    for process in [start(), start()]:
        finish(process)
    assert compilations() == 3  # the runtime, the format and the kernels


def test_a_warm_start_neither_parses_nor_compiles(warm):
    parsed, _ = finish(start())
    assert (parsed, compilations()) == (False, 0)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "overwritten": lambda path: path.write_bytes(b"\x7f" * path.stat().st_size),
    "half written": lambda path: path.rename(path.with_name(f"partial-{path.name}")),
    "half stamped": lambda path: os.truncate(f"{path}{cache.STAMP}", 3),
}


@pytest.mark.parametrize("kind", ["plan", "weights", "constants", "kernels", "runtime", "f32"])
def test_a_damaged_entry_is_made_again(warm, kind, monkeypatch):
    for name, damage in DAMAGE.items():
        monkeypatch.setenv("LANEC_CACHE", str(shutil.copytree(warm, warm.with_name(name))))
        (path,) = (path for path, _ in cache.entries() if path.name.startswith(f"lanec-{kind}-"))
        damage(path)
        assert not cache.find(path.name)
        assert result() == list(EXPECTED)
        assert cache.find(path.name)
        assert compilations() == (path.suffix == ".so")
        assert not list(path.parent.glob("partial-*"))


@pytest.mark.filterwarnings("ignore::lanec.Notice")
@pytest.mark.parametrize("change", ["cpu", "compiler"])
def test_code_from_another_cpu_or_compiler_is_not_loaded(warm, change, monkeypatch, tmp_path):
    if change == "compiler":
        monkeypatch.setenv("CC", shutil.copy("cc", tmp_path))
    elif ON_HOST == ["plain"]:
        pytest.skip("this CPU has only one instruction set")
    else:
        monkeypatch.setattr(toolchain, "cpu_features", dict)
    assert result() == list(EXPECTED)
    assert compilations() == 3
    assert sum("weights" in path.name for path, _ in cache.entries()) == 1  # panels suit every CPU


def test_an_upgraded_compiler_is_another_compiler(tmp_path):
    tools = toolchain.Toolchain((script(tmp_path / "cc", "old"),), toolchain.INSTRUCTION_SETS[-1])
    before = tools.identity
    script(tmp_path / "cc", "newer")
    assert tools.identity != before


def test_a_home_that_cannot_be_written(cold, home):
    blocked = str(home / "main.step")  # not even root can make a folder inside a file
    _, errors = finish(start(LANEC_CACHE="", HOME=blocked, XDG_CACHE_HOME=blocked))
    assert errors.count("cannot write to the build cache") == 1


def test_an_edited_file_is_noticed(warm):
    Path("factor.step").write_text("factor = 4")
    assert result() == list(2 * EXPECTED)


def test_a_file_that_comes_to_shadow_a_bundled_one_is_noticed(warm):
    Path("nn.step").write_text("factor = 6")
    assert result() == list(3 * EXPECTED)


def test_no_compiler(cold, monkeypatch, tmp_path):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(lanec.Error, match="needs a C compiler") as caught:
        result()
    assert "pip install ziglang" in str(caught.value)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-compiler", "not installed"),
        ("cc 'unclosed", "not a command"),
        ("sh -c 'echo out of order >&2; exit 1'", "out of order"),
        ("true", "failed"),
    ],
)
def test_a_failing_compiler(cold, monkeypatch, command, message):
    monkeypatch.setenv("CC", command)
    with pytest.raises(lanec.Error, match=message):
        result()
    assert not [path for path, _ in cache.entries() if path.suffix == ".so"]


def add(name, size, idle=0):
    path = cache.entry(f"lanec-{name}", lambda path: path.write_bytes(bytes(size)))
    os.utime(f"{path}{cache.STAMP}", (time.time() - idle,) * 2)


def names():
    return {path.name.removeprefix("lanec-") for path, _ in cache.entries()}


def test_the_least_recently_used_entries_go_first(cold, monkeypatch):
    for name, idle in {"used": 9000, "old": 8000, "newer": 7000}.items():
        add(name, 1000, idle)
    cache.find("lanec-used")
    monkeypatch.setenv("LANEC_CACHE_GB", "3.5e-6")
    add("last", 1000)
    assert names() == {"used", "newer", "last"}
    assert not (cold / "lanec-old").exists()


def test_adding_an_entry_seldom_lists_the_others(cold, monkeypatch):
    listings, entries = [], cache.entries
    monkeypatch.setattr(cache, "entries", lambda: listings.append(1) or entries())
    monkeypatch.setenv("LANEC_CACHE_GB", "1e-4")
    for number in range(200):
        add(f"n{number}", 1000, idle=9000 - number)
        if number == 99:
            assert len(listings) == 1 and len(entries()) == 100
    assert len(listings) <= 11 and 90 <= len(entries()) <= 100
    assert names() >= {f"n{number}" for number in range(110, 200)}


@pytest.mark.parametrize("text", ["", "12", "many bytes", "0 1", "0 99999999999"])
def test_a_total_that_is_damaged_or_old_is_counted_again(cold, monkeypatch, text):
    add("old", 3000, idle=9000)
    (cold / cache.TALLY).write_text(text)
    monkeypatch.setenv("LANEC_CACHE_GB", "3.5e-6")
    add("new", 1000)
    assert names() == {"new"}


def test_a_limit_below_one_lanes_needs_does_not_break_it(cold, monkeypatch):
    monkeypatch.setenv("LANEC_CACHE_GB", "0")
    add("weights", 2 << 20)
    add("constants", 2 << 20)
    assert names() == {"weights", "constants"}


def test_what_a_killed_process_left_is_removed_in_time(cold):
    cold.mkdir()
    for name, idle in {"busy": 60, "abandoned": 200_000}.items():
        (cold / f"partial-lanec-{name}").touch()
        os.utime(cold / f"partial-lanec-{name}", (time.time() - idle,) * 2)
    add("any", 1)
    assert [path.name for path in cold.glob("partial-*")] == ["partial-lanec-busy"]


@pytest.mark.parametrize("setting", ["lots", "nan", "-1"])
def test_a_bad_limit_is_refused(cold, monkeypatch, setting):
    monkeypatch.setenv("LANEC_CACHE_GB", setting)
    with pytest.raises(lanec.Error, match="LANEC_CACHE_GB"):
        add("any", 1)
