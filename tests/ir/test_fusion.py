"""Each kernel pass: the waves without it and with it, and the near misses that it must leave alone."""

import pytest
from agreement import assert_right
from plans import job_for, lifted, noted, planned, waves_of
from snippets import DECLARED, snippets

STATE = "tensor s[320]; "
PLAIN = "matmul 320 → 320"

# The pass, a body, and how many waves and kernels it has without the pass, and with it.
FUSIONS = [
    ("epilogues", "return silu(w @ x + g) + y", (2, 2), (1, 1)),
    ("epilogues", "return silu(w @ x) * (u @ x)", (2, 2), (1, 1)),
    ("epilogues", "z = w @ x; return z, exp(z)", (2, 3), (1, 1)),
    ("epilogues", "return rope(unflatten(w @ x, [5, 64]), 3, g[:32])", (2, 2), (1, 1)),
    ("epilogues", "return rope(unflatten(w @ x, [5, 64]), 3, g[:8], interleaved = true)", (2, 2), (1, 1)),
    ("epilogues", "return rope(unflatten(w @ x, [5, 64]), 3, g[:32], interleaved = true)", (2, 2), (1, 1)),
    ("epilogues", "return rope(unflatten(w @ x, [5, 64]), 3, g[:8])", (2, 2), (1, 1)),
    ("epilogues", "return rms_norm(unflatten(w @ x, [5, 64]), 1e-5)", (2, 2), (1, 1)),
    ("prologues", "return w @ (rms_norm(x + y, 1e-5) * g)", (2, 2), (1, 1)),
    ("prologues", "return w @ softmax(x)", (2, 2), (1, 1)),
    ("pack", "return w @ x, u @ x", (1, 2), (1, 1)),
    ("chains", "return rms_norm(x, 1e-5)", (3, 3), (1, 1)),
    ("chains", "a = exp(outer(x, y) / 9); return a - max(a, keepdims = true)", (3, 3), (1, 1)),
    ("waves", "return w @ x, u @ y", (2, 2), (1, 2)),
]

# The pass, a body, its waves and kernels, and the reason that `explain` gives, if any.
NEAR_MISSES = [
    ("epilogues", "return sum(w @ x)", (2, 2), "more than one tile"),
    ("epilogues", "z = w @ x; return z + z[::-1]", (2, 2), "more than one tile"),
    (
        "epilogues",
        "z = reshape(w @ x, [20, 16]); return flatten(z) + flatten(transpose(z))",
        (2, 2),
        "more than one tile",
    ),
    ("epilogues", "return (w @ x) * (u @ y)", (2, 3), "a kernel with another input"),
    ("prologues", "h = exp(x); return w @ h, h", (2, 2), "something else reads it"),
    ("prologues", "return w @ max(outer(x, y))", (2, 2), "too much work"),
    ("prologues", STATE + "s := s + x; return w @ exp(s)", (2, 2), "it reads state"),
    ("pack", "return w @ x, u @ y", (1, 2), None),
    ("pack", "return w @ x, stack[1 + arange(2) * (n > 0)] @ x", (2, 3), None),
    ("chains", "a = exp(outer(x, y) / 9); return a + transpose(a)", (2, 2), "share no axis"),
    ("waves", "return u @ (w @ x)", (2, 2), None),
]

SPELLINGS = {
    "norm": ("w @ rms_norm(x, 1e-5)", "w @ (x / sqrt(sum(x * x) / 320 + 1e-5))"),
    "layer norm": ("w @ layer_norm(x, 1e-5)", "w @ ((x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + 1e-5))"),
    "softmax": ("w @ softmax(x)", "w @ (exp(x - max(x)) / sum(exp(x - max(x))))"),
    "gelu": ("gelu(w @ x)", "(w @ x) * (1 + erf((w @ x) / sqrt(2))) / 2"),
    "gate": (
        "silu(joint[:320] @ x) * (joint[320:] @ x)",
        "(joint @ x)[320:] * (joint @ x)[:320] * sigmoid((joint @ x)[:320])",
    ),
    "transposed": ("w @ x + g", "g + x @ transpose(w)"),
}


def plan(folder, body, without=(), **capabilities):
    job = job_for(without, **capabilities)
    return planned(lifted(folder, snippets(body).text), job), job


def size(compiled):
    waves = compiled.plan.steps["run0"].waves
    return len(waves), sum(map(len, waves))


@pytest.mark.parametrize(("name", "body", "before", "after"), FUSIONS)
def test_a_fusion(name, body, before, after, tmp_path):
    assert size(plan(tmp_path, body, [name])[0]) == before
    compiled, job = plan(tmp_path, body)
    assert size(compiled) == after
    assert noted(job, name, "matched")


@pytest.mark.parametrize(("name", "body", "expected", "reason"), NEAR_MISSES)
def test_a_near_miss(name, body, expected, reason, tmp_path):
    compiled, job = plan(tmp_path, body)
    assert size(compiled) == expected
    assert reason in noted(job, name, "missed") if reason else size(plan(tmp_path, body, [name])[0]) == expected


def test_fusions_and_near_misses_give_the_interpreters_results(tmp_path):
    assert_right(tmp_path, snippets(*dict.fromkeys(row[1] for row in FUSIONS + NEAR_MISSES)))


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_layer_spelt_by_hand_is_one_kernel_too(name, tmp_path):
    for spelling in SPELLINGS[name]:
        (wave,) = waves_of(plan(tmp_path, f"return {spelling}")[0], "run0")
        assert wave.startswith(PLAIN) and "|" not in wave


def test_an_elementwise_value_is_stored_only_if_it_is_needed_twice(tmp_path):
    def stages(body, without=()):
        (code,) = plan(tmp_path, body, without)[0].codes
        return len(code.block.nests)

    assert stages("return sum(exp(x) * y)", ["elementwise"]) == 4
    assert stages("return sum(exp(x) * y)") == 2  # the sum, and the result's copy
    assert stages("z = exp(x); return sum(z * y) + z") == 3
    assert stages("return sum(exp(x)[:, none] * y[:8])") == 3


def test_a_wave_keeps_to_the_targets_width(tmp_path):
    assert size(plan(tmp_path, "return w @ x, u @ y, joint @ -x", ["prologues"], wave_width=1)[0]) == (4, 4)


def test_memory_is_reused_once_its_last_reader_is_done(tmp_path):
    def buffers(body, without=()):
        compiled, job = plan(tmp_path, body, without)
        return compiled.plan.steps["run0"].row_bytes[0] / (4 * 320), "in place" in noted(job, "memory", "matched")

    chain = "return w @ (u @ (w @ (u @ (w @ x))))"
    assert buffers(chain, ["memory"]) == (4, False)
    assert buffers(chain) == (2, False)
    assert buffers("a = w @ x; b = u @ a; c = a + w @ b; return u @ c") == (2, True)
    assert buffers("a = w @ x; b = u @ a; c = a[::-1] + w @ b; return u @ c") == (3, False)


def test_only_what_feeds_state_runs_for_every_row(tmp_path):
    def for_every_row(statement, without=()):
        body = f"tensor s[320]\nh = w @ table[token]\n{statement}\nreturn joint @ h"
        text = f"{DECLARED}step decode(token, pos) {{\n{body}\n}}"
        waves = planned(lifted(tmp_path, text), job_for(without)).plan.steps["decode"].waves
        return [launch.domain == 0 for wave in waves for launch in wave if launch.label.startswith("matmul")]

    assert for_every_row("s := s + h", ["dead_rows"]) == [True, True]
    assert for_every_row("s := s + h") == [True, False]
    assert for_every_row("") == [False, False]
    assert for_every_row('assert h[0] < 9, "too large"') == [True, False]


@pytest.mark.parametrize(
    ("ids", "checked"),
    [("i32(sqrt(arange(100)))", False), ("i32(exp(arange(100) / 9))", True), ("i32(abs(g))", True)],
    ids=["inside", "outside", "from the weights"],
)
def test_constant_indices_are_checked_at_run_time_only_if_they_may_fail(ids, checked, tmp_path):
    compiled, _ = plan(tmp_path, f"return x[{ids}]")
    assert any("check" in wave for wave in waves_of(compiled, "run0")) == checked
