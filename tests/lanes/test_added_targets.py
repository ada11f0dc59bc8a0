"""The package in docs/targets.md works as it is printed, and a mistake in a target's record is named."""

import re
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from compiling import compile_text
from goldens import expected, golden_lane

import lanec
from lanec.ir import target as targets

PAGE = (Path(__file__).parents[2] / "docs" / "targets.md").read_text()
NUMPY = targets.find_target("numpy")


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(targets, "_registry", dict(targets._registry))


@pytest.fixture
def package(tmp_path, monkeypatch):
    """As an installer leaves it."""
    settings, source = (re.search(f"```{kind}\n(.*?)```", PAGE, re.DOTALL)[1] for kind in ("toml", "python"))
    ((group, points),) = tomllib.loads(settings)["project"]["entry-points"].items()
    record = tmp_path / "my_targets-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: my-targets\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, points.items())]))
    (tmp_path / "my_targets.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_targets", None)


def test_a_back_end_of_its_own_runs_a_model_and_forks(package):
    tokens, logits = expected("llama")
    lane = golden_lane("llama", "rounded")
    got = lane.sequence().prefill(tokens, all_logits=True)
    np.testing.assert_array_equal(got, got.astype(ml_dtypes.bfloat16))
    assert np.linalg.norm(got - logits) < 8 * 2**-8 * np.linalg.norm(logits)  # a few of bf16's last places
    sequence = lane.sequence()
    sequence.prefill(tokens[:3])
    fork = sequence.fork()
    sequence.rollback(1)
    sequence.prefill([7, 8])
    np.testing.assert_array_equal(fork.decode(tokens[3]), got[3])


def test_a_record_reuses_a_back_end(package, tmp_path):
    lane = compile_text(tmp_path, "step f(x) { return x + 1 }", target="narrow")
    assert lane.sequence().call("f", 2) == 3 and lane.model.target.fusions == frozenset({"chains"})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"backend": "lanec.Lane"}, "not of the form `module:class`"),
        ({"backend": "no_such_module:Backend"}, "No module named 'no_such_module'"),
        ({"backend": "lanec.lanes.backends.cpu:CpuBackend", "wave_width": 17}, "at most 16 kernels in a wave"),
        ({"backend": "lanec:Backend"}, "has no attribute 'Backend'"),
        ({"backend": "lanec.lanes.backends.planned:PlannedBackend"}, "lacks `__init__`, `run`"),
        ({"functions": NUMPY.functions - {"exp"}}, "the `mine` target cannot run `exp`"),
    ],
)
def test_a_mistake_is_named(changes, words, tmp_path):
    with pytest.raises(lanec.Error, match=words):
        lanec.register_target(replace(NUMPY, name="mine", **changes))
        compile_text(tmp_path, "step f(x: f32) { return exp(x) }", target="mine")


def test_an_unknown_name_in_a_record_gets_a_notice():
    with pytest.warns(lanec.Notice, match="lists `chain` among its fusions.*did you mean `chains`"):
        target = lanec.Target("mine", NUMPY.backend, fusions={"chain", "pack"})
    assert "pack" in target.fusions
