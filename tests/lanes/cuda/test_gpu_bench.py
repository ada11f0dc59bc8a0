"""The parts of bench/gpu that can run without a GPU."""

import json
import os
import subprocess
import sys
import sysconfig
import time

import pytest
from cuda_rig import emulated
from goldens import golden_lane

import lanec
from bench import gpu_speed
from bench.gpu_check import PYTEST, ROOT, TESTS, Check, Job, lay_out_site
from bench.gpu_report import summary
from bench.gpu_shapes import SHAPES, layer_matrices
from bench.gpu_weights import quick_lane


def test_a_lane_is_measured(monkeypatch, capsys):
    monkeypatch.setattr(gpu_speed, "PROMPT", 3)
    monkeypatch.setattr(gpu_speed, "BATCHES", (3,))
    with emulated():
        lane = golden_lane("llama", "cuda")
        gpu_speed.measure(lane, "bf16", decode=3, prefill=20, repeats=1)
    record = {key: value for line in capsys.readouterr().out.splitlines() for key, value in json.loads(line).items()}
    assert record["bytes_per_token"] == sum(m.size for m in set(lane.backend.build.matrices)) - padding(lane)
    assert min(record[key] for key in ("decode", "prefill", "sampled", "batch_3", "bandwidth")) > 0
    assert all(any(row["seconds"] for row in record[f"{phase}_kernels"]) for phase in ("prefill", "decode"))


@pytest.mark.filterwarnings("error::lanec.Notice")
def test_quick_weights_take_all_their_bytes_and_give_finite_logits():
    config = SHAPES["tiny"] | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    quick = quick_lane(config, "q4_k", target="cpu", threads=1)
    usual = lanec.compile(weights="random", config=config, quant="q4_k", target="cpu", threads=1)
    ours, theirs = (lane.backend.build.matrices[1:] for lane in (quick, usual))  # `quant` leaves the embedding alone
    assert [(x.format, x.size) for x in ours] == [(x.format, x.size) for x in theirs]
    assert len({x.offset for x in ours}) == len(ours) == 8
    assert 0.1 < quick.sequence().prefill([1, 2, 3]).std() < 10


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


def test_the_tests_are_found_where_lanec_is_not_installed(tmp_path, monkeypatch):
    """`-S` leaves out the hook by which this environment finds the checkout."""
    monkeypatch.setenv("PYTHONPATH", sysconfig.get_path("purelib"))
    lay_out_site(tmp_path)
    job = Job("tests", [sys.executable, "-S", *PYTEST[1:], *TESTS, "--collect-only"], tmp_path)
    assert job.finish(time.monotonic() + 300) == {"outcome": "passed"}, job.lines()
    assert any(line.startswith("tests/codegen/cuda/test_ops.py::") for line in job.lines())


def test_a_machine_without_a_gpu_is_told_so(tmp_path):
    command = [sys.executable, "-m", "bench.gpu_check", "--out", tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True)
    assert done.returncode and b"Traceback" not in done.stderr
    assert json.loads((tmp_path / "results.json").read_text()) == {"device": {"outcome": "failed"}}
    assert "`cuda` " in (log := (tmp_path / "gpu.log").read_text()) or "`cpu` target" in log


def test_all_jobs_share_one_log_and_one_file_of_results(tmp_path):
    (out := tmp_path / "out").mkdir()
    check = Check(tmp_path, out, 600)
    check.finish(
        check.start("quick", sys.executable, "-c", """print('{"decode": 5}', '{"cut', sep='\\n')"""), check.end
    )
    check.start("slow", sys.executable, "-uc", "import time; print('ready'); time.sleep(600)").await_line(
        "ready", check.end
    )
    check.close()
    assert sorted(path.name for path in out.iterdir()) == ["gpu.log", "results.json"]
    assert (out / "gpu.log").read_text() == '== quick passed\n{"decode": 5}\n{"cut\n== slow ran out of time\nready\n'
    expected = {"quick": {"outcome": "passed", "decode": 5}, "slow": {"outcome": "ran out of time"}}
    assert json.loads((out / "results.json").read_text()) == expected


def test_the_summary_leaves_out_what_was_not_measured():
    ours = {"outcome": "failed", "decode": 1250, "bytes_per_token": 2.5e9, "bandwidth": 3.2e12, "batch_16": 9e3}
    text = summary({"lanec-1b-bf16": ours, "torch-1b": {"outcome": "passed", "decode": 800, "cublas": 6e14}})
    assert (
        "- lanec-1b-bf16 failed" in text and "| 1b-bf16 | 800 | 3,125 | 98% |  | 1.56× |  |  |  |  | 9,000 |  |" in text
    )
