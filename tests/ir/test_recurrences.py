"""Which recurrences train without a loop. tests/nn/test_chunked.py checks their values."""

import os
import re
import subprocess
import sys

import pytest
from goldens import FOLDER
from plans import lifted
from recurrence_programs import DERIVED, LOOPS, program, respelt

from lanec.ir.batching.graph import Region
from lanec.ir.recurrences.ops import CausalConv, MatrixScan
from lanec.ir.training import for_training
from lanec.lanes.loading import load_model

SEEDS = range(100 if os.environ.get("LANEC_TEST_ALL") else 10)


def assert_forms(folder, body, forms):
    training = for_training(lifted(folder, program(body)))
    texts = [*training.derived.values(), *training.loops.values()]
    assert len(texts) == len(forms)
    assert all(any(re.search(form, text) for text in texts) for form in forms), texts
    decode = training.steps["decode"]
    assert {x for node in decode.nodes if isinstance(node, Region) for x in node.carried} == set(training.loops)
    return training


@pytest.mark.parametrize("name", DERIVED)
def test_a_linear_recurrence_needs_no_loop(name, tmp_path):
    assert_forms(tmp_path, DERIVED[name][0], DERIVED[name][1:])


@pytest.mark.parametrize("seed", SEEDS)
def test_nor_does_another_spelling(seed, tmp_path):
    body, form = respelt(seed)
    assert not assert_forms(tmp_path, body, [form]).loops


@pytest.mark.parametrize("name", LOOPS)
def test_a_near_miss_stays_a_loop_and_says_why(name, tmp_path):
    assert not assert_forms(tmp_path, LOOPS[name][0], LOOPS[name][1:]).derived


def over_time(program, case, kind):
    training = for_training(load_model(program, weights=FOLDER / case, context=48, target="numpy").lifted.graphs)
    assert not training.loops
    return [op for op in training.steps["decode"].step.ops if isinstance(op, kind)]


@pytest.mark.parametrize("program", [None, FOLDER.parents[2] / "bench/respelt/mamba2.step"])
def test_mamba2_has_a_convolution_and_heads_that_share_their_keys(program):
    conv, scan, *_ = over_time(program, "mamba2", CausalConv | MatrixScan)
    operands = dict(zip(scan.names, scan.operands, strict=True))
    assert conv.lags == (3, 2, 1, 0)
    assert set(operands) == {"keys", "values", "after", "log_key_decay"}
    assert operands["keys"].shape[-3] == operands["after"].shape[-3] == 1 < operands["values"].shape[-3]


@pytest.mark.parametrize(("case", "scalar"), [("qwen3_next", True), ("kimi_linear", False)])
def test_the_bundled_delta_rule_writes_one_key(case, scalar):
    scan = over_time(None, case, MatrixScan)[0]
    operands = dict(zip(scan.names, scan.operands, strict=True))
    assert set(operands) == {"keys", "values", "probes", "after", "log_key_decay"}
    assert operands["keys"].shape[-2] == 1
    assert (operands["log_key_decay"].shape[-1] == 1) == scalar


def test_explain_says_which_state_is_chunked_and_why_other_state_is_not():
    code = "import sys; sys.modules['torch'] = None; import runpy; runpy.run_module('lanec', run_name='__main__')"
    command = [sys.executable, "-c", code, "explain", "--weights", FOLDER / "jamba"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\nTraining\n")[1]
    assert re.search(r"conv1d.recent +×2 +a shift register", text)
    assert re.search(r"memory +×2 +a loop over the tokens, since each of its elements decays at its own rate", text)
