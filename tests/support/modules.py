"""Holds a `lanec.nn.Module` against the interpreter, and its gradients against finite differences."""

import warnings
from contextlib import suppress
from unittest import mock

import numpy as np
import torch
from agreement import attempt, lane_for
from compiling import as_list

import lanec.nn
from lanec.nn import elementwise

STEP = 1e-7


def module_of(text, weights=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lanec.Notice)
        return lanec.nn.Module(text, weights, **options)


def batch_of(*sequences):
    """Each sequence's arguments, stacked."""
    return tuple(torch.tensor(np.stack(column)) for column in zip(*sequences, strict=True))


def assert_close(actual, expected, tolerance=2e-4):
    """Of the largest element."""
    assert len(actual) == len(expected)
    for at, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        ours = ours.detach().numpy()
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"result {at}"
        limit = tolerance * np.abs(theirs[np.isfinite(theirs)]).max(initial=1) if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=limit, err_msg=f"result {at}")


def check_decode(folder, program, gradients=True):
    """Two sequences at once, as far as both succeed, and then their first few tokens alone."""
    lane, module = lane_for(folder, program, target="numpy"), _module_for(program)
    sequences, outcomes = [program.tokens, program.tokens[::-1]], []
    for tokens in sequences:
        sequence = lane.sequence()
        outcomes.append([attempt(sequence.decode, token) for token in tokens])
    good = min(next((at for at, x in enumerate(own) if isinstance(x, str)), len(own)) for own in outcomes)
    tokens = torch.tensor(sequences)
    if good < len(program.tokens):
        assert isinstance(attempt(module, tokens[:, : good + 1]), str), "a check should have failed"
    for length in {good, min(good, 3)} - {0}:
        expected = [np.array([[x[at] for x in own[:length]] for own in outcomes]) for at in range(len(outcomes[0][0]))]
        assert_close(as_list(module(tokens[:, :length])), expected)
    if good and gradients:
        _check_unless_refused(module, tokens[:, :good])


def check_calls(folder, program, gradients=True):
    """Each call after those that succeeded before it, for two sequences."""
    lane, module = lane_for(folder, program, target="numpy"), _module_for(program)
    sequences, done, last = [lane.sequence(), lane.sequence()], [], {}
    for step, args in program.calls:
        both = args, [np.flip(x).copy() for x in args]
        outcomes = [attempt(sequence.call, step, *own) for sequence, own in zip(sequences, both, strict=True)]
        before = [call for call in done if call[0] == step]
        actual = attempt(module, *batch_of(*both), step=step, before=before)
        if any(isinstance(x, str) for x in outcomes):
            assert isinstance(actual, str), "a check should have failed"
            break
        assert_close(actual, [np.stack(pair) for pair in zip(*outcomes, strict=True)])
        done.append((step, batch_of(*both)))
        last[step] = batch_of(*both), before
    for step, (args, before) in last.items() if gradients else ():
        _check_unless_refused(module, *args, step=step, before=before)


def _check_unless_refused(module, *args, **options):
    """Moving the weights can change an index that is computed from them, which may then fail its check."""
    with suppress(lanec.Error):
        check_gradients(module, *args, **options)


def _module_for(program):
    return module_of(program.text, program.weights, context=program.context)


def check_gradients(module, *args, **options):
    """Along a random direction for each result, in float64. The point is moved off any tie first."""
    random = torch.Generator().manual_seed(0)

    def noise(x):
        return torch.randn(x.shape, dtype=torch.float64, generator=random)

    def moved(x):
        return (x.detach().double() + noise(x) / 1000).requires_grad_() if x.is_floating_point() else x

    def results(weights, args):
        with mock.patch.object(elementwise, "_rounded", lambda x, _: x):  # its gradient is not its slope
            return as_list(torch.func.functional_call(module, weights, tuple(args), options))

    def shifted(by):
        new = {x: x + by * direction for x, direction in zip(leaves, directions, strict=True)}
        with torch.no_grad():
            return results({name: new[x] for name, x in weights.items()}, [new.get(x, x) for x in args])

    weights, args = {name: moved(x) for name, x in module.named_parameters()}, [moved(x) for x in args]
    leaves = [x for x in (*weights.values(), *args) if x.requires_grad]
    directions = [noise(x) for x in leaves]
    for at, (y, above, below) in enumerate(zip(results(weights, args), shifted(STEP), shifted(-STEP), strict=True)):
        if not y.is_floating_point() or not y.isfinite().all():
            continue
        cotangent, slope = noise(y), 0
        if y.requires_grad:
            gradients = torch.autograd.grad(y, leaves, cotangent, retain_graph=True, materialize_grads=True)
            slope = sum((x * direction).sum() for x, direction in zip(gradients, directions, strict=True)).item()
        terms = (above - below) * cotangent / (2 * STEP)
        rounding = 1e-14 * y.detach().abs().sum().item() / STEP
        assert abs(slope - terms.sum().item()) <= 1e-5 * terms.norm().item() + 1e-7 + rounding, f"result {at}"
