"""Targets as data: one that another package adds, and programs that a target cannot run."""

import numpy as np
import pytest
from compiling import compile_text
from plans import job_for, lifted, planned, waves_of
from snippets import ARGUMENTS, WEIGHTS, snippets

import lanec
from lanec.ir import target as targets

PLUGIN = """
from dataclasses import replace

import lanec

FULL = lanec.Target("narrow", "lanec.lanes.backends.cpu:CpuBackend")
NARROW = replace(FULL, ops=FULL.ops - {"product", "top_k"}, functions=FULL.functions - {"erf"}, fusions=frozenset())
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A package as an installer leaves it."""
    record = tmp_path / "site" / "narrow_plugin-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: narrow-plugin\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(
        "[lanec.targets]\nnarrow = narrow_plugin:NARROW\nodd = narrow_plugin:lanec\n"
        "absent = no_such_plugin:NARROW\nalias = narrow_plugin:NARROW\n"
    )
    (record.parent / "narrow_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(record.parent)
    monkeypatch.setattr(targets, "_registry", dict(targets._registry))


def test_a_package_adds_a_target(plugin, tmp_path):
    assert "narrow" in targets.target_names()
    lane = compile_text(tmp_path, snippets("return relu(w @ x)").text, WEIGHTS, target="narrow")
    expected = np.maximum(WEIGHTS["w"] @ ARGUMENTS[0], 0)
    np.testing.assert_allclose(lane.sequence().call("run0", *ARGUMENTS), expected, atol=1e-5)
    assert any("the `narrow` target has no `product`" in notice for notice in lane.backend.notices)


@pytest.mark.parametrize(("line", "op"), [("z = gelu(x)", "erf"), ("z, ids = top_k(x, 2)", "top_k")])
def test_an_op_that_the_target_lacks_is_refused_with_its_line(line, op, plugin, tmp_path):
    text = f"step run(x[8]: f32) {{\n  x = -x\n  {line}\n  return z\n}}\n"
    with pytest.raises(lanec.Error, match=f"the `narrow` target cannot run `{op}`") as refusal:
        compile_text(tmp_path, text, target="narrow")
    assert ".step:3:" in str(refusal.value)


def test_a_wrong_name_or_entry_point_is_refused(plugin):
    with pytest.raises(lanec.Error, match=r"(?s)no `narow` target.*narrow"):
        targets.find_target("narow")
    with pytest.raises(lanec.Error, match=r"is not a `lanec\.Target`"):
        targets.find_target("odd")
    with pytest.raises(lanec.Error, match="does not load: No module named 'no_such_plugin'"):
        targets.find_target("absent")
    assert targets.find_target("alias").name == "alias"


@pytest.mark.parametrize(
    ("capabilities", "words"),
    [({"dtypes": frozenset({"f32", "i32"})}, "has no `bool`"), ({"max_elements": 1000}, "is too large")],
)
def test_types_and_sizes_are_refused_too(capabilities, words, tmp_path):
    with pytest.raises(lanec.Error, match=words) as refusal:
        planned(lifted(tmp_path, snippets("return outer(x, y) > 0").text), job_for(**capabilities))
    assert "planned.step:8:" in str(refusal.value)


def test_passes_go_by_the_record_and_not_by_the_name(tmp_path):
    graphs = lifted(tmp_path, snippets("return exp(w @ rms_norm(x, 1e-5))").text)
    whole = waves_of(planned(graphs), "run0")
    assert waves_of(planned(graphs, job_for(name="other")), "run0") == whole
    assert len(waves_of(planned(graphs, job_for(fusions=frozenset({"chains"}))), "run0")) == len(whole) + 2
