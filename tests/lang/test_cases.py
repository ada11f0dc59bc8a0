"""The shared table of cases, on the interpreter."""

import re

import pytest
from cases import CASES
from lifting import interpreted, lift_text

from lanec.lang.library import function_names


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, tmp_path):
    graphs = lift_text(tmp_path, case.text).graphs
    case.check(interpreted(graphs, case.weights))
    for graph in graphs.values():
        known = {*graph.params, *graph.declared}
        for op in graph.ops:
            assert known.issuperset(op.inputs)
            assert op.origin.span.file.endswith("main.step")
            known.add(op.output)
        assert known.issuperset(graph.outputs)
        assert len(graph.tensors) == len(known)


def test_every_built_in_has_a_case():
    used = {word for case in CASES for word in re.findall(r"\w+", case.text)}
    assert {"inf", "pi", *function_names()} <= used
