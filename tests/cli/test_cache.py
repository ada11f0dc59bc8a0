"""`lanec cache`."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from goldens import FOLDER

import lanec
from lanec.base import cache, cache_owners
from lanec.lanes.backends import cpu


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEC_CACHE", str(tmp_path / "cache"))
    return cache.cache_folder()


def entry(kind, number, size):
    return cache.entry(f"lanec-{kind}-{number:032}", lambda path: path.write_bytes(bytes(size))).name


def test_listing_and_removing(cli, folder):
    shared, alone = entry("runtime", 1, 10_000), entry("kernels", 1, 777)
    for model, number, size in (("a/b", 1, 100_000), ("a/b", 2, 200_000), ("c/d", 3, 500_000)):
        cache_owners.claim(model, [shared, entry("weights", number, size)])
    (folder / "lanec-notes.txt").write_text("mine")
    (folder / f"partial-{alone}").touch()
    listed = cli.json("cache")
    assert [(x["model"], x["builds"], x["bytes"] // 1000) for x in listed["models"]] == [
        ("c/d", 1, 510),
        ("a/b", 2, 310),
    ]
    assert (listed["other"], listed["bytes"] // 1000) == (777, 811)
    assert "(no model)" in cli("cache").out
    assert "did you mean `a/b`" in cli.refuses("cache", "--remove", "c/d", "--remove", "a/bb")
    assert cli.json("cache")["bytes"] == listed["bytes"]

    after = cli.json("cache", "--remove", "a/b")
    assert (after["freed"], after["models"]) == (listed["bytes"] - after["bytes"], listed["models"][:1])
    assert after["freed"] // 1000 == 300 and cache.find(shared) and cache.find(alone)
    assert cli.json("cache", "--clear")["bytes"] == 0
    assert [path.name for path in folder.iterdir()] == ["lanec-notes.txt"]


@pytest.mark.slow
def test_removal_waits_for_a_lane_that_is_loading_and_leaves_it_running(cli, tmp_path, monkeypatch):
    for path, _ in cache.entries():  # saves building the runtime again
        if path.name.startswith(("lanec-runtime", "lanec-f32")):
            (tmp_path / "cache").mkdir(exist_ok=True)
            for name in (path.name, path.name + cache.STAMP):
                shutil.copy(path.with_name(name), tmp_path / "cache")
    monkeypatch.setenv("LANEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(FOLDER)
    built, contents = threading.Event(), cpu.contents
    with ThreadPoolExecutor(1) as other, ExitStack() as stack:
        stack.callback(built.set)
        removal = other.submit(lambda: built.wait() and cache_owners.remove(["llama"]))

        def late_contents(blob):
            built.set()
            with pytest.raises(TimeoutError):
                removal.result(0.2)
            return contents(blob)

        monkeypatch.setattr(cpu, "contents", late_contents)
        lane = lanec.compile(weights="llama", target="cpu", threads=1)
    assert removal.result() > 0 and cli.json("cache")["models"] == []
    assert not list(cache.cache_folder().glob("lanec-weights-*"))
    expected = lanec.compile(weights="llama", target="numpy").sequence().prefill([1, 2, 3])
    np.testing.assert_allclose(lane.sequence().prefill([1, 2, 3]), expected, 0, 1e-4)
