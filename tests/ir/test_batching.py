"""The batched graph: what the analysis finds, that the interpreter gets each row's result from it, and its verifier."""

from dataclasses import replace

import numpy as np
import pytest
from goldens import FOLDER, expected
from plans import job_for, lifted
from random_programs import random_decode
from state_programs import CACHES, OTHER_STATE, WEIGHTS, program_of

import lanec
from lanec.ir.batching.graph import Region, Scan, TimeLoop, ops_of
from lanec.ir.batching.interpreter import Row, interpret_rows
from lanec.ir.batching.ops import Append, Bounded
from lanec.ir.batching.verify import batching_faults
from lanec.ir.interpreter import Constants, interpret
from lanec.ir.pipeline import Program, program_after
from lanec.lanes.loading import load_model

TOKENS = [3, 1, 4, 10, 5, 9, 2, 6]


def after(last, graphs, cache="f32", job=None):
    return program_after(last, Program(graphs, cache), job or job_for()).steps["decode"]


def batched(folder, body, job=None):
    return after("rows", lifted(folder, program_of([body]).text), job=job)


def constants_of(weights):
    return Constants(lambda x: weights[x.sources[0]])


def one_at_a_time(graph, constants, tokens):
    state = {}
    return [interpret(graph, (token, pos), constants, state) for pos, token in enumerate(tokens)], state


def in_batches(graph, constants, tokens):
    """The second batch has the rest of one sequence's rows, between all of another's."""
    cut, ahead, behind = len(tokens) // 3, {}, {}
    first = interpret_rows(graph, [Row((token, pos), ahead) for pos, token in enumerate(tokens[:cut])], constants)
    calls = [(pos, state) for pos in range(len(tokens)) for state in (ahead, behind)[pos < cut :]]
    second = interpret_rows(graph, [Row((tokens[pos], pos), state) for pos, state in calls], constants)
    for earlier, sequence in ((first, ahead), ([], behind)):
        yield earlier + [row for row, (_, state) in zip(second, calls, strict=True) if state is sequence], sequence


def assert_batches_agree(graphs, constants, tokens, cache="f32"):
    """With the step as it was before the analysis, to the bit."""
    rows, state = one_at_a_time(after("target", graphs, cache), constants, tokens)
    for last in ("state", "rows"):
        for got, got_state in in_batches(after(last, graphs, cache), constants, tokens):
            np.testing.assert_equal((got, got_state), (rows, state))
    return rows


@pytest.mark.parametrize("name", [*CACHES, *OTHER_STATE])
def test_rows_together_give_what_they_give_alone(name, tmp_path):
    graphs = lifted(tmp_path, program_of([(CACHES | OTHER_STATE)[name][0]]).text)
    assert_batches_agree(graphs, constants_of(WEIGHTS), TOKENS, "q8_0" if len(name) % 2 else "f32")


@pytest.mark.parametrize("seed", range(30))
def test_so_do_those_of_random_programs(seed, tmp_path):
    program = random_decode(seed, 20)
    graphs, constants = lifted(tmp_path, program.text, program.context), constants_of(program.weights)
    try:
        one_at_a_time(graphs["decode"], constants, program.tokens[:7])
    except lanec.Error:
        with pytest.raises(lanec.Error):
            list(in_batches(after("rows", graphs), constants, program.tokens[:7]))
    else:
        assert_batches_agree(graphs, constants, program.tokens[:7])


@pytest.mark.parametrize("case", ["mistral_window", "qwen3_next", "jamba", "deepseek_v3"])
def test_a_batched_model_gives_the_logits_of_transformers(case):
    model, (tokens, logits) = load_model(weights=FOLDER / case, target="cpu", context=48), expected(case)
    graph, state = after("rows", model.graphs), {}
    rows = [Row((token, pos), state) for pos, token in enumerate(tokens[:20])]
    got = interpret_rows(graph, rows, Constants(lambda x: model.sources[x].values()))
    np.testing.assert_allclose(np.array(got)[:, 0], logits[:20], rtol=0, atol=1e-4)
    assert not any(isinstance(node, TimeLoop) for node in graph.nodes)


def test_a_failed_index_is_an_error_wherever_its_check_runs(tmp_path):
    graph = batched(tmp_path, "tensor s[4]; s := s / 2; s[token] := 1; y = s")
    with pytest.raises(lanec.Error, match="index 4 is outside"):
        list(in_batches(graph, constants_of(WEIGHTS), TOKENS))


CACHE = "tensor c[context, 2, 32]; c[pos] := heads(x); "


@pytest.mark.parametrize(
    ("read", "use", "bounds"),
    [
        ("attention(heads(x), c, c, pos)", "append-only, paged, attended as keys", ["prefix"]),
        ("attention(heads(x), c, c, pos, window = 5)", "append-only, paged, window 5, attended as keys", ["window"]),
        ("attention(heads(x), tanh(c), c[:, ::-1], pos)", "append-only, paged, attended as keys", ["prefix"]),
        ("attention(heads(x), c[:, [1, 0]], c, pos)", "append-only, paged, attended as keys", ["prefix"]),
        ("attention(heads(x), c[:40], c[:40], pos)", "append-only, paged, attended as keys", ["prefix"]),
        ("c[pos + 1 - 1]", "append-only, paged", ["window"]),
        ("transpose(c)[pos]", "append-only, paged", ["window"]),
        ("transpose(reshape(c, [context, 64]))[:, pos]", "append-only, paged", ["window"]),
        ("attention(heads(x), c[1:], c[1:], pos)", "append-only, paged", ["guarded"]),
        ("attention(heads(x), c[::-1], c, pos)", "append-only, paged, attended as values", ["guarded", "prefix"]),
        ("attention(c[:2], c, c, pos)", "append-only, paged, attended as keys", ["guarded", "prefix"]),
        ("reshape(c, [2, context, 32])[:, pos]", "append-only, paged", ["guarded"]),
        ("cumsum(c, axis = 0)[pos]", "append-only, paged", ["prefix"]),
        ("(c[:, none, 0] * c[none, :, 1])[pos]", "append-only, paged, attended as values", ["window", "guarded"]),
        ("c[pos // 2]", "append-only, paged", ["window"]),
        ("attention(heads(x), c, c, length = pos)", "append-only, paged, attended as keys", ["past"]),
    ],
)
def test_what_a_read_makes_of_a_cache(read, use, bounds, tmp_path):
    graphs = lifted(tmp_path, program_of([f"{CACHE}y = {read}"]).text)
    graph = after("rows", graphs)
    assert list(map(str, graph.state.values())) == [use]
    assert [op.kind for op in graph.step.ops if isinstance(op, Bounded)] == bounds
    assert any(isinstance(op, Append) for op in graph.step.ops)
    assert not any(isinstance(node, Region) for node in graph.nodes)
    assert_batches_agree(graphs, constants_of(WEIGHTS), TOKENS)


def test_a_view_that_outlives_its_version_shows_the_old_rows(tmp_path):
    body = "tensor c[context, 64]; before = c[:, :8]; c[pos] := x; y = before[pos] + before[pos // 2]"
    assert_batches_agree(lifted(tmp_path, program_of([body]).text), constants_of(WEIGHTS), TOKENS)


@pytest.mark.parametrize(
    ("result", "scanned"),
    [
        ("wq @ s", "write copy"),
        ("wq @ s + s", "write copy"),
        ("wq @ x * sum(s)", "write sum"),
        ("s", "write copy"),  # and a second copy outside, for the logits rows alone
        ("sum(outer(s, x))", "write reshape copy"),
    ],
)
def test_a_scan_holds_only_the_readers_that_it_must(result, scanned, tmp_path):
    (scan,) = (x for x in batched(tmp_path, f"tensor s[64]; s := x; y = {result}").nodes if isinstance(x, Region))
    assert isinstance(scan, Scan) and " ".join(op.label for op in scan.body) == scanned


def unrolled(graph):
    return replace(graph, nodes=tuple(op for node in graph.nodes for op in ops_of(node)))


def as_scans(graph):
    nodes = (Scan(node.carried, node.body) if isinstance(node, Region) else node for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def called_append_only(graph):
    return replace(unrolled(graph), state={x: use._replace(kind="append-only") for x, use in graph.state.items()})


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("delay", unrolled, "is used outside a region"),
        ("through a matmul", as_scans, "a scan holds"),
        ("delay", called_append_only, "with no bound at `pos`"),
        ("read before its write", unrolled, "before they are written"),
        ("ring", unrolled, "is used outside a region"),
        ("plain", lambda graph: replace(graph, nodes=graph.nodes[::-1]), "runs before"),
        ("plain", lambda graph: replace(graph, nodes=graph.nodes[1:]), "each op once"),
    ],
)
def test_the_verifier_finds_a_wrong_schedule(name, damage, words, tmp_path):
    graph = batched(tmp_path, (CACHES | OTHER_STATE)[name][0])
    assert list(batching_faults(graph)) == []
    assert words in " ".join(batching_faults(damage(graph)))


@pytest.mark.parametrize("name", ["delay", "read before its write"])
def test_the_interpreter_shows_a_wrong_schedule(name, tmp_path):
    graph, constants = batched(tmp_path, (CACHES | OTHER_STATE)[name][0]), constants_of(WEIGHTS)
    right, wrong = (next(in_batches(each, constants, TOKENS))[0] for each in (graph, unrolled(graph)))
    assert not np.allclose(right, wrong)
