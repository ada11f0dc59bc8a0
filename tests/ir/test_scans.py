"""Recurrences at real sizes: their passes over state, their strips, and their results."""

import re

import numpy as np
import pytest
from agreement import assert_right
from case_kit import normal
from plans import job_for, lifted, noted, planned
from random_values import Program

from lanec.codegen.cpu.emit import emit

H, K, V, C = 4, 128, 64, 512
SHAPES = {"queries": (11, H, K), "keys": (11, H, K), "values": (11, H, V), "inputs": (11, C), "taps": (C, 4)}
WEIGHTS = {name: (normal(name, *shape) / 12).astype(np.float32) for name, shape in SHAPES.items()}
HEAD = "q, k, v, x = queries[token], keys[token], values[token], inputs[token]; fade = sigmoid(v[:, :1, none]); "
BY_KEY, BY_VALUE = f"tensor s[{H}, {K}, {V}]; ", f"tensor s[{H}, {V}, {K}]; "

# Each body, and how many loops pass over its state.
MATRICES = {
    "state space": (BY_VALUE + "s := fade * s + outer(v, k); y = matvec(s, q)", 1),
    "state space, by key": (BY_KEY + "s := outer(k, v) + s * fade; y = vecmat(q, s)", 1),
    "state space, written last": (BY_VALUE + "new = fade * s + outer(v, k); y = sum(new * q[:, none]); s := new", 1),
    "delta rule": (BY_KEY + "old = fade * s; s := old + outer(k, v - vecmat(k, old)); y = vecmat(q, s)", 2),
    "delta rule, in place": (BY_VALUE + "s := fade * s; s := s + outer(v - matvec(s, k), k); y = matvec(s, q)", 2),
    "read before its update": (BY_KEY + "kv = outer(k, v); y = vecmat(q, s + kv / 2); s := fade * s + kv", 2),
    "running mean": (BY_KEY + "tensor n[]; n := n + 1; s := s + outer(k, v) / n; y = vecmat(q, s) / n", 1),
    "starts from a value": (BY_VALUE[:-2] + " = keys[0, :, none]; s := fade * s + outer(v, k); y = matvec(s, q)", 1),
}
CONVOLUTIONS = {
    "shift register": f"tensor s[{C}, 4]; s := concat([s[:, 1:], x[:, none]]); y = silu(sum(s * taps))",
    "past inputs only": f"tensor s[{C}, 3]; seen = concat([s, x[:, none]]); s := seen[:, 1:]; y = sum(seen * taps)",
    "ring": f"tensor s[4, {C}]; s[pos % 4] := x; y = sum(s * transpose(taps)[(arange(4) - pos) % 4], axis = 0)",
    "ring with a counter": (
        f"tensor s[4, {C}]; tensor at[]: i32; s[at] := x; at := (at + 1) % 4; y = sum(s * transpose(taps), axis = 0)"
    ),
    "joined inputs": f"tensor s[{C}, 4]; s := concat([s[:, 1:], concat([flatten(v), x[:256]])[:, none]]); y = sum(s)",
}
NO_STRIPS = {
    "mixes both axes": BY_KEY + "s := s / 2 + outer(k, v) + max(sum(s), keepdims = true)[..., none] / 99; y = sum(s)",
    "an odd width": f"tensor s[{H}, 50, {K}]; s := fade * s + outer(v[:, :50], k); y = matvec(s, q)",
}


def program_of(*bodies, more=""):
    text = "".join(f"tensor {name}{list(shape)}\n" for name, shape in SHAPES.items())
    for number, body in enumerate(bodies):
        text += f"layer case{number}(name, token, pos) {{\n" + (HEAD + body).replace("; ", "\n") + "\nreturn y\n}\n"
    calls = ", ".join(f'case{number}("case{number}", token, pos)' for number in range(len(bodies)))
    return Program(40, f"{text}step decode(token, pos) {{ return {calls} }}\n{more}", WEIGHTS, tokens=[3, 1, 4, 10] * 3)


def scan_of(folder, body, without=()):
    job = job_for(["dead_rows", *without])  # as in a layer that others follow
    compiled = planned(lifted(folder, program_of(body).text), job)
    scan = max((code for code in compiled.codes if getattr(code, "scan", False)), key=lambda code: code.work)
    return scan, compiled.plan, job


@pytest.mark.parametrize("name", MATRICES)
def test_a_matrix_is_passed_over_as_few_times_as_it_can_be(name, tmp_path):
    body, passes = MATRICES[name]
    scan, plan, _ = scan_of(tmp_path, body)
    (state,) = (slot for slot, buffer in enumerate(scan.block.buffers) if buffer.space == "state")
    assert sum(f"b{state}[" in line for line in emit([scan]).splitlines()) == passes
    assert scan.parts == H * V // 32  # of 16 KiB each
    assert all(buffer.stride <= 32 for buffer in scan.block.buffers if buffer.space == "local")
    assert plan.steps["decode"].row_bytes[0] < 4 * K * V


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_runs_along_its_channels(name, tmp_path):
    scan, _, _ = scan_of(tmp_path, CONVOLUTIONS[name])
    source = emit([scan])
    assert scan.parts == C // 128
    assert set(re.findall(r"LC_SIMD for \(int64_t \w+ = 0; \w+ < (.*?);", source)) <= {"64", "128"}
    assert not re.search(r"\bi\w+ \* [34]\b", source), "a stride along the channels"
    assert "?" not in source


def test_without_strips_state_keeps_its_order(tmp_path):
    scan, plan, _ = scan_of(tmp_path, MATRICES["state space"][0], ["strips"])
    assert scan.parts == H
    assert not any(slab.strips for slab in plan.state.slabs.values())


@pytest.mark.parametrize("name", NO_STRIPS)
def test_a_near_miss_is_still_split_by_heads(name, tmp_path):
    scan, _, job = scan_of(tmp_path, NO_STRIPS[name])
    assert scan.parts >= H
    assert "no strips" in noted(job, "strips", "missed")


def test_all_give_the_interpreters_results_in_any_chunks(tmp_path):
    bodies = [*(body for body, _ in MATRICES.values()), *CONVOLUTIONS.values(), *NO_STRIPS.values()]
    assert_right(tmp_path, program_of(*bodies))


def test_another_step_reads_and_writes_state_that_lies_in_strips(tmp_path):
    edit = f"layer edit(name, n) {{\n{BY_VALUE[:-2]}\ns[n, 7:50] := s[1, 7:50] + 1\nreturn s, sum(s, axis = 1) }}\n"
    program = program_of(MATRICES["state space"][0], more=edit + 'step other(n) { return edit("case0", n) }\n')
    program.calls = [("other", [np.int32(n)]) for n in (1, 3)]
    lane = assert_right(tmp_path, program)
    assert lane.backend.plan.state.slabs["case0.s"].strips
