"""`verify`, `bench` and `profile` on encoders, and on any step."""

import importlib.util

import numpy as np
import pytest
from embedders import FOLDERS

from lanec.ir import pipeline
from lanec.ir.passes.rewrite import rewrite
from lanec.lang.sources import BUNDLED

pytestmark = pytest.mark.slow

PROGRAM = """
tensor w[8, 4]
tensor table[5, 4]
tensor total[8]
step mix(x[N, 4]: f32, ids[M], gain: f32) {
  y = sin(matvec(w, x + sum(table[ids], axis = 0)))
  total := sum(y, axis = 0)
  return y * gain
}
step other(n) { return table[n] }
"""


@pytest.fixture
def mix(tmp_path):
    (tmp_path / "mix.step").write_text(PROGRAM)
    return tmp_path / "mix.step", "--weights", "random", "--target", "cpu", "--threads", 1


def test_verify_runs_every_step_and_finds_a_fault_in_the_compiler(cli, mix, tmp_path, monkeypatch):
    def miscompile(graph, job):
        return rewrite(graph, lambda builder, op, old: builder.map("cos", *op.args) if op.label == "sin" else None)

    names = [check["name"] for check in cli.json("verify", *mix)["checks"]]
    assert names == ["mix", "mix, packed", "other", "other, packed"]
    monkeypatch.setenv("LANEC_CACHE", str(tmp_path))
    monkeypatch.setattr(pipeline, "PIPELINE", (pipeline.each("fault", miscompile), *pipeline.PIPELINE))
    report = cli("verify", *mix, "--step", "mix", "--rows", "N=3", status=1).out
    assert "They diverge (mix)" in report and "y = sin(" in report


def test_bench_and_profile_take_row_counts_and_inputs(cli, mix, tmp_path, small_probe):
    np.save(tmp_path / "x.npy", np.ones((6, 4)))
    flags = *mix, "--step", "mix", "--input", f"x={tmp_path / 'x.npy'}", "--input", "gain=2", "--rows", 3, "--calls", 5
    result = cli.json("bench", *flags)
    assert (result["rows"], result["calls"], result["macs_per_call"]) == ({"N": 6, "M": 3}, 5, 6 * 32)
    assert result["rows_per_second"] == pytest.approx(6 * result["calls_per_second"])
    result = cli.json("profile", *flags, "--capture", "y")
    assert (result["step"]["name"], result["step"]["tokens"], result["step"]["macs"]) == ("mix", 30, 30 * 32)
    assert result["captured"]["y"]["type"] == "float32[6, 8]"


def test_an_encoder_needs_no_flags(cli):
    flags = "--weights", FOLDERS["roberta"], "--target", "numpy"
    result = cli.json("bench", *flags, "--repeat", 1)
    assert (result["step"], result["rows"]) == ("embed", {"T": 94})  # all that its positions allow
    assert "calls/s" in cli("bench", *flags, "--repeat", 1, "--rows", 2, "--calls", 1).out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "choose one of mix, other"),
        (["--step", "mixx"], "no step `mixx`"),
        (["--step", "mix", "--rows", "T=3"], "no row count `T`"),
        (["--step", "mix", "--rows", "many"], "has no count"),
        (["--step", "mix", "--rows", "0"], "`N`"),
        (["--step", "mix", "--input", "z=1"], "no parameter `z`"),
        (["--step", "mix", "--input", "ids"], "NAME=VALUE"),
        (["--step", "mix", "--input", "ids=one"], "--input ids"),
        (["--step", "mix", "--input", "ids=1,9"], "9"),
        (["--step", "mix", "--input", "x=absent.npy"], "cannot read absent.npy"),
        (["--step", "mix", "--input", "x=1,2"], "must have the shape"),
        (["--step", "decode", "--rows", "3"], "not for `decode`"),
    ],
)
def test_refusals(cli, mix, flags, words):
    assert words in cli.refuses("bench", *mix, *flags)


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="the `verify` extra is not installed")
@pytest.mark.parametrize(
    ("old", "new", "check", "blamed"),
    [
        ("activation(gate) * up", "activation(up) * gate", "encode", "activation(up)"),
        ('return linear("classifier"', 'return 2 * linear("classifier"', "score", ""),
    ],
)
def test_a_fault_in_an_encoder_is_found_against_transformers(cli, tmp_path, old, new, check, blamed):
    flags = "--weights", FOLDERS["modernbert_scores"], "--against", "transformers", "--target", "numpy"
    assert [each["name"] for each in cli.json("verify", *flags)["checks"]] == ["encode", "score"]
    (program := tmp_path / "mine.step").write_text((BUNDLED / "modernbert.step").read_text().replace(old, new))
    found = cli.json("verify", program, *flags, status=1)["mismatch"]
    assert (found["check"], found["cause"]) == (check, "program") and blamed in found["source"]
