"""A short run of the sanitisers' sweep, and planted faults that show what it would see."""

import os
import shutil
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from compiling import compile_text
from machines import sanitised

from lanec.codegen import expressions
from lanec.codegen.cpu import blocks, toolchain
from tests.fuzz.sanitised import check_model, check_program, install

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "seed"), [("asan", 0), ("asan", 1), ("tsan", 2)])
def test_a_random_program_runs_clean(name, seed, monkeypatch, tmp_path):
    install(name, monkeypatch)
    check_program(Random(seed), tmp_path, length=10)


def test_the_pool_and_the_readers_of_experts_run_clean(monkeypatch):
    install("tsan", monkeypatch)
    check_model(Random(0), "granitemoe", None)


def test_a_pass_that_is_dropped_within_a_wave_leaves_no_trace(monkeypatch, tmp_path):
    """One query's keys are split into spans, whose tasks count each other."""
    install("tsan", monkeypatch)
    text = "step f(v[T, 1, 16]: f32) { return attention(zeros([4, 16]), v, v) }"
    values = np.random.default_rng(0).normal(size=(30_000, 1, 16)).astype(np.float32)
    mixed = compile_text(tmp_path, text, target="cpu", threads=2).sequence().call("f", values)
    np.testing.assert_allclose(mixed, values.mean(0).repeat(4, 0), rtol=0, atol=1e-5)


# The buffers of these lengths are indexed one too far. Each has a neighbour in its arena.
OVERRUN = {(96, "activation"), (112, "state"), (128, "constant"), (144, "page"), (160, "local"), (8192, "local")}
PLANTED = """
tensor w[128]
tensor b[128]
tensor first[112]
tensor second[112]
tensor keys[context, 144]
tensor values[context, 144]
step activation(x[T, 96]: f32) { return cumsum(x, axis = 0) * cumsum(-x, axis = 0) }
step state(n) { first := first + n
  second := second - n }
step constant(n) { return w * n + b }
step decode(token, pos) { keys[pos] := token
  values[pos] := pos
  return token }
step stack(n) { return max(cumsum(arange(160) * f32(n))) }
step scratch(n) { return max(cumsum(arange(8192) * f32(n))) }
step overflow(n) { return n * n }
step cast(n) { return i32(n * 1e9) }
"""
REPORTS = {
    "activation": "use-after-poison",
    "state": "use-after-poison",
    "constant": "use-after-poison",
    "decode": "use-after-poison",
    "stack": "out of bounds|stack-buffer-overflow",
    "scratch": "use-after-poison",
    "overflow": "signed integer overflow",
    "cast": "outside the range of representable values",
}


def test_planted_overruns_and_undefined_arithmetic_are_reported(monkeypatch, tmp_path):
    element = blocks.BlockPrinter.element

    def one_too_far(printer, load):
        buffer, (lead, offset) = printer.block.buffers[load.slot], load.at
        wrong = any((size, buffer.space) in OVERRUN for size in buffer.shape[-1:])
        return element(printer, load._replace(at=(lead, offset + wrong)))

    install("asan", monkeypatch, on_stack=False)
    monkeypatch.setenv("ASAN_OPTIONS", "symbolize=0")
    monkeypatch.setattr(blocks.BlockPrinter, "element", one_too_far)
    monkeypatch.setitem(expressions.FUNCTIONS, "mul i32", "({0} * {1})")
    monkeypatch.setitem(expressions.FUNCTIONS, "i32 f32", "((int32_t){0})")
    lane = compile_text(tmp_path, PLANTED, target="cpu", context=64, threads=1)
    assert lane.sequence().call("overflow", 3) == lane.sequence().prefill([9] * 31) == 9  # these stay inside
    for step, report in REPORTS.items():
        with pytest.raises(AssertionError, match=report):
            if step == "decode":
                lane.sequence().prefill([9] * 32)
            else:
                lane.sequence().call(step, np.ones((3, 96), "f4") if step == "activation" else 1 << 20)


def test_a_planted_race_between_tasks_is_reported(monkeypatch, tmp_path):
    install("tsan", monkeypatch)
    monkeypatch.setenv("TSAN_OPTIONS", "symbolize=0 halt_on_error=1")
    monkeypatch.setitem(blocks.SUPPLIED, "#part", "0")
    lane = compile_text(tmp_path, "step f(n) { return arange(40000) * n }", target="cpu", threads=2)
    with pytest.raises(AssertionError, match="data race"):
        lane.sequence().call("f", 2)


RACE = "static volatile int planted; planted++;"
RUNTIME_FAULTS = {  # the file, a place in it, and what stands there instead
    "a gate that orders nothing": (
        "gate.h",
        "atomic_fetch_sub(&g->state, change)",
        "atomic_fetch_sub_explicit(&g->state, change, memory_order_relaxed)",
    ),
    "joining": ("pool.h", "if (*stop) return 0;\n        self", f"if (*stop) return 0; {RACE} self"),
    # The sleep lets a second thread in, even on a busy machine.
    "reading": ("readers.h", "int64_t bytes = 0,", f"{RACE} usleep(2000); int64_t bytes = 0,"),
}


@pytest.mark.skipif(not os.environ.get("LANEC_TEST_ALL"), reason="each builds the runtime: set LANEC_TEST_ALL=1")
@pytest.mark.parametrize("fault", RUNTIME_FAULTS)
def test_a_planted_race_in_the_runtime_is_reported(fault, monkeypatch, tmp_path):
    name, right, wrong = RUNTIME_FAULTS[fault]
    path = shutil.copytree(toolchain.NATIVE, tmp_path / "native") / name
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    driver = sanitised("tsan")
    replace(driver, flags=(*driver.flags, f"-I{path.parent}"), arguments=("rehearse",)).install(monkeypatch)
    with pytest.raises(AssertionError, match="data race"):
        check_model(Random(0), "granitemoe", None)
