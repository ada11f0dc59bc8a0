"""The harness's arithmetic and bookkeeping, against stand-ins for the two engines."""

import json
import sys
from pathlib import Path
from subprocess import CompletedProcess

import pytest

from bench import common, peer, quality, race, report, startup

TABLES = ("race", "depth", "perplexity", "passes", "startup")
PAGE = "".join(f"prose\n<!-- {name} -->\nold\n<!-- /{name} -->\n" for name in TABLES)


@pytest.fixture
def engines(monkeypatch, tmp_path):
    """llama.cpp prefills best on f16 with flash attention, and decodes best on bf16 without."""
    calls = []
    decodes = iter([60, 90, 40] * 2)

    def run(*command):
        words = [str(word) for word in command]
        calls.append(words)

        def after(flag):
            return words[words.index(flag) + 1]

        if words[0] == "llama-bench":
            best = ("smollm2-f16", "on") if after("-p") == "512" else ("smollm2-bf16", "off")
            speed = (100 if after("-p") == "512" else 40) / (1 if (after("-m"), after("-fa")) == best else 2)
            answer = [{"samples_ts": [speed]}]
        elif words[1] == "doctor":
            answer = {"limits": {"bandwidth": 12e9, "f32": 40e9, "int8": 80e9}}
        else:
            answer = {"prefill": 200, "decode": next(decodes), "bytes_per_token": 1e8, "macs_per_token": 1e8}
        return CompletedProcess(words, 0, json.dumps(answer), "")

    monkeypatch.setattr(common, "run", run)
    monkeypatch.setattr(race, "run", run)
    monkeypatch.setattr(common, "cpu_name", lambda: "Some CPU")
    monkeypatch.setattr(common, "RESULTS", tmp_path / "results.json")
    monkeypatch.setattr(peer, "tool", Path)
    monkeypatch.setattr(peer, "model_file", Path)
    for depth in ("0", "4096"):
        monkeypatch.setattr(sys, "argv", ["race", "smollm2-16bit", "--trials", "3", "--threads", "2", "--depth", depth])
        race.main()
    return calls


def test_the_peer_gets_its_best_setting_for_each_phase(engines):
    record = common.load_results()["race"]["smollm2-16bit@0"]
    assert record["prefill"]["peer_setting"] == {"file": "smollm2-f16", "flash_attention": "on"}
    assert record["prefill"]["ratio"] == 2
    assert record["prefill"]["rate"] == 2e10
    setting = {"file": "smollm2-bf16", "flash_attention": "off"}
    expected = {"lanec": 60, "peer": 40, "ratio": 1.5, "lowest": 1, "highest": 2.25, "rate": 6e9}
    assert record["decode"] == {**expected, "peer_setting": setting}


def test_at_a_depth_both_engines_only_decode(engines):
    ours, theirs = (" ".join(words) for words in engines[-2:])
    assert "--prefill 0 --decode 64 --depth 4096" in ours
    assert "-p 0 -n 64 -d 4096" in theirs
    assert "prefill" not in common.load_results()["race"]["smollm2-16bit@4096"]


def test_the_report_replaces_only_what_is_between_markers(engines):
    common.save_result("perplexity", "granite-q8_0", {"lanec": 10.1, "peer": 10, "tokens": 2040, "python": "3"}, 2)
    worth = common.ratios([3], [2])
    common.save_result("passes", "fuse", {"trials": 1, "prefill": worth, "decode": worth}, 2)
    start = {"trials": 1, "seconds": 1.2, "bytes": 4e8}
    common.save_result("startup", "warm", start, 2)
    page = report.fill(PAGE, common.load_results())
    assert "| decode | 60.0 | 40.0 | **1.50×** (1.00–2.25) | 6 | bf16, flash attention off |" in page
    assert "| 4,096 | 60.0 | 40.0 | **1.50×** (1.00–2.25) | 1.50× |" in page
    assert "| 10.100 | 10.000 | +1.00% | 2,040 |" in page
    assert "| `fuse` | **1.50×**" in page
    assert "| warm | 1.20 s | 400 MB |" in page
    assert (page.count("prose"), page.count("\nold\n")) == (5, 0)
    assert report.fill(page, common.load_results()) == page
    assert report.fill(page, {}).count("Not measured.") == 5


def test_the_chart_is_reproducible(engines, tmp_path):
    pytest.importorskip("matplotlib", reason="the chart needs the `bench` group")
    from bench.chart import draw

    for name in ("a.svg", "b.svg"):
        draw(report.races(common.load_results(), deep=False), "caption", tmp_path / name)
    drawn = (tmp_path / "a.svg").read_text(encoding="utf-8")
    assert "1.50×" in drawn
    assert drawn == (tmp_path / "b.svg").read_text(encoding="utf-8")


def test_only_missing_model_files_are_made(monkeypatch, tmp_path):
    commands = []

    def run(*command):
        commands.append(command)
        next(word for word in command if str(word).endswith(".partial")).touch()

    monkeypatch.setattr(peer, "HOME", tmp_path)
    monkeypatch.setattr(peer, "run", run)
    monkeypatch.setattr(peer, "tool", str)
    monkeypatch.setattr(peer, "checkpoint", str)
    monkeypatch.setattr(peer, "source", Path)
    monkeypatch.setattr(peer, "converter_python", lambda: "python")
    for name in ("granite-q8_0", "granite-q4_k_m", "granite-q8_0"):
        assert peer.model_file(name).exists()
    assert [command[0] for command in commands] == ["python", "llama-quantize", "llama-quantize"]


def test_a_start_is_measured_in_the_child(tmp_path):
    _, peak = startup.first_token([sys.executable, "-c", "x = b'x' * 300_000_000; print(1)"], str(tmp_path))
    assert peak > 300e6
    with pytest.raises(SystemExit, match="no luck"):
        startup.first_token([sys.executable, "-c", "print(1); exit('no luck')"], str(tmp_path))


def test_there_is_prose_for_the_windows():
    assert len(quality.prose().split()) > 8 * quality.WINDOW
