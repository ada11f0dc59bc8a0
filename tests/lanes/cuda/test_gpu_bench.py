"""The parts of bench/gpu that can run without a GPU."""

import json
import sys
import time

from cuda_rig import emulated
from goldens import golden_lane

from bench import gpu_speed
from bench.gpu_check import Job
from bench.gpu_report import summary
from bench.gpu_shapes import SHAPES, layer_matrices


def test_a_lane_is_measured(monkeypatch, capsys):
    monkeypatch.setattr(gpu_speed, "PROMPT", 3)
    with emulated():
        lane = golden_lane("llama", "cuda")
        gpu_speed.measure(lane, "bf16", decode=3, prefill=20, repeats=1)
    record = {key: value for line in capsys.readouterr().out.splitlines() for key, value in json.loads(line).items()}
    assert record["bytes_per_token"] == sum(m.size for m in set(lane.backend.build.matrices)) - padding(lane)
    assert min(record[key] for key in ("decode", "prefill", "sampled", "batch", "bandwidth")) > 0


def padding(lane):
    """Of each layer's down matrix, whose 48 inputs are stored as 64."""
    return lane.config["num_hidden_layers"] * lane.config["hidden_size"] * 16 * 2


def test_the_shapes_have_the_published_sizes():
    for name, billions in {"1b": 1.24, "8b": 8.03}.items():
        config = SHAPES[name]
        layers = config["num_hidden_layers"] * sum(rows * columns for rows, columns in layer_matrices(config))
        tables = (2 - config["tie_word_embeddings"]) * config["vocab_size"] * config["hidden_size"]
        assert round((layers + tables) / 1e9, 2) == billions


def test_a_job_that_overruns_is_stopped_and_keeps_its_results(tmp_path):
    script = """import time; print('{"decode": 5}', 'ready', sep='\\n', flush=True); time.sleep(600)"""
    job = Job("slow", [sys.executable, "-c", script], tmp_path)
    job.await_line("ready", time.monotonic() + 60)
    assert job.finish(time.monotonic()) == {"outcome": "ran out of time", "decode": 5}


def test_the_summary_leaves_out_what_was_not_measured():
    ours = {"outcome": "failed", "decode": 1000, "bytes_per_token": 2.5e9, "bandwidth": 3.2e12}
    text = summary({"lanec-1b-bf16": ours, "torch-1b": {"outcome": "passed", "decode": 800, "cublas": 6e14}})
    assert "- lanec-1b-bf16 failed" in text and "| 1b-bf16 | 1,000 | 2,500 | 78% |  | 1.25× |  |  |  |" in text
