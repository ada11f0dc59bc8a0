"""Snapshots of small programs as text: `texts/NAME.PASS.txt`. `UPDATE_SNAPSHOTS=1 pytest` writes them anew."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from goldens import FOLDER
from plans import job_for

from lanec.ir.pipeline import PIPELINE, Program, program_after, run_passes, step_text
from lanec.lanes.loading import load_model
from lanec.lang.lifter import lift

TEXTS = Path(__file__).parent / "texts"


@pytest.mark.parametrize("snapshot", sorted(path.name for path in TEXTS.glob("*.txt")))
def test_a_program_after_a_pass(snapshot, monkeypatch):
    monkeypatch.chdir(TEXTS)
    name, after, _ = snapshot.split(".")
    program = program_after(after, Program(lift(Path(f"{name}.step"), {}, 64).graphs, "f16"), job_for())
    text = step_text(program.steps["decode"]) + "\n"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        Path(snapshot).write_text(text)
    assert text == Path(snapshot).read_text()


@pytest.mark.parametrize("case", ["qwen3_next", "gpt_oss"])
def test_a_model_prints_after_every_pass(case):
    model = load_model(weights=FOLDER / case, target="cpu", context=48)
    results = run_passes(Program(model.graphs, "q8_0"), model.job())
    texts = {name: step_text(result.steps["decode"]) for name, result in results}
    assert len(texts) == len(PIPELINE)
    for text in texts.values():
        assert text.startswith("step decode(") and " at 0x" not in text and "<data>" not in text


def test_the_text_is_the_same_in_every_run():
    command = [sys.executable, "-m", "lanec", "explain", "--weights", FOLDER / "jamba", "--target", "cpu"]
    first, second = (
        subprocess.check_output([*command, "--after", "memory"], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second and b"wave 0 {" in first
