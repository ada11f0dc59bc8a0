"""The harness's arithmetic and bookkeeping, against stand-ins for the two engines."""

import sys
from pathlib import Path

import pytest

from bench import common, contenders, peer, quality, race, report, startup

TABLES = ("race", "perplexity", "passes", "startup")
PAGE = "".join(f"prose\n<!-- {name} -->\nold\n<!-- /{name} -->\n" for name in TABLES)

# It prefills best on f16 with flash attention, and decodes best on bf16 without, or on Q8_0 without repacking.
LLAMA_BENCH = """#!/bin/sh
echo "$@" >> "$0.log"
while [ $# -gt 0 ]; do
  case $1 in -m) m=$2;; -fa) fa=$2;; --repack) repack=$2;; -p) p=$2;; -n) n=$2;; esac
  shift
done
case $m-$fa in *-f16-on) prefill=100;; *) prefill=50;; esac
case $m-$fa-$repack in *-bf16-off-1 | *-q8_0-on-0) decode=40;; *) decode=20;; esac
IFS=,
for x in $p; do [ $x = 0 ] || echo "{\\"samples_ts\\": [$prefill]}"; done
for x in $n; do [ $x = 0 ] || echo "{\\"samples_ts\\": [$decode]}"; done
"""


class Ours:
    """The bandwidth doubles, for a moment, around its second trial of decoding."""

    def __init__(self, row, threads):
        self.work, self.limit = {"prefill": 1e8, "decode": 1e8}, {"prefill": "f32", "decode": "bandwidth"}
        self.speeds = {"prefill": iter([200] * 3), "decode": iter([60, 90, 40])}
        self.bandwidths = iter([12e9] * 8 + [20e9, 28e9] + [12e9] * 2)

    def speed(self, phase):
        return next(self.speeds[phase])

    def limits(self):
        return {"bandwidth": next(self.bandwidths), "f32": 40e9, "int8": 80e9}

    def close(self):
        pass


@pytest.fixture
def engines(monkeypatch, tmp_path):
    """Races two rows, and gives llama-bench's command lines."""
    tool = tmp_path / "llama-bench"
    tool.write_text(LLAMA_BENCH)
    tool.chmod(0o755)
    monkeypatch.setattr(race, "Ours", Ours)
    monkeypatch.setattr(common, "cpu_name", lambda: "Some CPU")
    monkeypatch.setattr(common, "RESULTS", tmp_path / "results.json")
    monkeypatch.setattr(peer, "tool", lambda name: tmp_path / name)
    monkeypatch.setattr(peer, "model_file", Path)
    monkeypatch.setattr(sys, "argv", ["race", "smollm2-16bit", "smollm2-deep", "--trials", "3", "--threads", "2"])
    race.main()
    return tool.with_suffix(".log").read_text().splitlines()


def test_the_peer_gets_its_best_setting_for_each_phase(engines):
    record = common.load_results()["race"]["smollm2-16bit"]
    assert record["prefill"]["peer_setting"] == {"file": "smollm2-f16", "flash_attention": "on", "repack": 1}
    assert (record["prefill"]["ratio"], record["prefill"]["rate"], record["prefill"]["used"]) == (2, 2e10, 0.5)
    setting = {"file": "smollm2-bf16", "flash_attention": "off", "repack": 1}
    expected = {"lanec": 60, "peer": 40, "ratio": 1.5, "lowest": 1, "highest": 2.25, "rate": 6e9, "used": 0.375}
    assert record["decode"] == {**expected, "peer_setting": setting}


def test_the_peer_races_at_the_rows_depth(engines):
    assert "--repack 0 -t 2 -d 16384" in engines[-1]
    assert engines[-1].endswith("-p 0 -n 64,64,64")


def test_a_peer_that_fails_ends_the_race_with_its_message(engines, tmp_path):
    (tmp_path / "llama-bench").write_text("#!/bin/sh\necho no memory >&2")
    trials = contenders.peer_trials(contenders.Setting("smollm2-q8_0", "on", 1), ["decode"], 3, 2, 0)
    with pytest.raises(SystemExit, match="no memory"), trials as speeds:
        next(speeds)


def test_the_report_replaces_only_what_is_between_markers(engines):
    common.save_result("perplexity", "granite-q8_0", {"lanec": 10.1, "peer": 10, "tokens": 2040, "python": "3"}, 2)
    worth = common.ratios([3], [2])
    common.save_result("passes", "fuse", {"trials": 1, "prefill": worth, "decode": worth}, 2)
    start = {"trials": 1, "seconds": 1.2, "bytes": 4e8}
    common.save_result("startup", "warm", start, 2)
    page = report.fill(PAGE, common.load_results())
    assert "| decode | 60.0 | 40.0 | **1.50×** (1.00–2.25) | 38% | bf16, flash attention off |" in page
    assert (
        "16,384 | decode | 60.0 | 40.0 | **1.50×** (1.00–2.25) | 38% | q8_0, flash attention on, no repacking |" in page
    )
    assert "| 10.100 | 10.000 | +1.00% | 2,040 |" in page
    assert "| `fuse` | **1.50×**" in page
    assert "| warm | 1.20 s | 400 MB |" in page
    assert (page.count("prose"), page.count("\nold\n")) == (4, 0)
    assert report.fill(page, common.load_results()) == page
    assert report.fill(page, {}).count("Not measured.") == 4


def test_the_chart_is_reproducible(engines, tmp_path):
    pytest.importorskip("matplotlib", reason="the chart needs the `bench` group")
    from bench.chart import draw

    for name in ("a.svg", "b.svg"):
        draw(report.races(common.load_results()), "caption", tmp_path / name)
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
