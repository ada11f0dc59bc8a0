"""The derived forms of recurrences give the loop's values and gradients, and the interpreter's values."""

import os

import numpy as np
import pytest
from goldens import FOLDER, expected
from recurrence_programs import DERIVED, LOOPS, READ, VOCAB, program, respelt
from safetensors.numpy import load_file

import lanec

torch = pytest.importorskip("torch", reason="needs the `torch` extra")

from lanec.nn import Module, chunked  # noqa: E402

ALL = bool(os.environ.get("LANEC_TEST_ALL"))


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK", 4)


def modules(body, start="", **tables):
    """The chunked module and the looped one, in float64, and the weights. `tables` gives some of those by input."""
    text, rng = program(body, start), np.random.default_rng(0)
    declared = lanec.lift(text)["decode"].declared
    weights = {x.sources[0]: rng.normal(size=x.shape).astype("f4") for x in declared if x.sources}
    for name, values in tables.items():
        weights[f"{name}.table"] = rng.choice(np.float32(values), weights[f"{name}.table"].shape)
    return *(Module(text, weights, context=256, chunked=on).double() for on in (True, False)), weights


def tokens_of(length, batch=2):
    return torch.randint(VOCAB, (batch, length), generator=torch.Generator().manual_seed(length))


def values_and_gradients(module, tokens):
    y = module(tokens)
    weighed = (y * torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)).sum()
    return y, *torch.autograd.grad(weighed, [x for x in module.parameters() if x.requires_grad], materialize_grads=True)


def assert_same(first, second, tokens, tolerance=1e-10):
    for got, wanted in zip(values_and_gradients(first, tokens), values_and_gradients(second, tokens), strict=True):
        assert wanted.isfinite().all()
        assert (got - wanted).abs().max() <= tolerance * wanted.abs().max() + 1e-30


def assert_right(body, start=""):
    derived, looped, weights = modules(body, start)
    tokens = tokens_of(11)
    assert_same(derived, looped, tokens)
    lane = lanec.compile(program(body, start), weights=weights, target="numpy", context=256)
    wanted = lane.sequence().prefill(tokens[1].tolist(), all_logits=True)
    np.testing.assert_allclose(derived(tokens)[1].detach(), wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("name", [*DERIVED, *LOOPS] if ALL else [*DERIVED, "fed back", "fed back through a loop"])
def test_each_recurrence(name, short_chunks):
    assert_right((DERIVED | LOOPS)[name][0])


@pytest.mark.parametrize("name", DERIVED if ALL else ["decay along both", "kimi", "read along both axes"])
def test_a_learned_start(name, short_chunks):
    assert_right(DERIVED[name][0], ' from "start"')


@pytest.mark.parametrize("seed", range(100 if ALL else 8))
def test_random_spellings(seed, short_chunks):
    assert_right(respelt(seed)[0])


@pytest.mark.parametrize("name", ["householder", "decay along both", "average", "convolution"])
def test_any_length(name):
    derived, looped, _ = modules(DERIVED[name][0])
    for length in (1, 2, 3, 64, 65, 200) if ALL else (1, 3, 70):
        assert_same(derived, looped, tokens_of(length))


DELTA = "; S := S + outer(k, b * (v - vecmat(k, S)))"
RATES = [0, 0, 1e-30, 1e-3, 0.5, 1, 1, 1.5, -1, -0.5]
DECAYS = {
    "scalar": ('S := input("d", token, [H, 1])[..., none] * S' + DELTA + READ, RATES),
    "diagonal": ('S := input("d", token, [H, K])[..., none] * S' + DELTA + READ, RATES),
    "along the values": ('S := input("d", token, [H, V])[:, none] * S + outer(k, v)' + READ, RATES),
    "exp": (
        'S := exp(input("d", token, [H, 1]))[..., none] * S' + DELTA + READ,
        [-np.inf, -1e30, -200, -1e-4, 0, 0, 0.4],
    ),
    "elementwise": ('tensor h[H, K]; h := input("d", token, [H, K]) * h + q; y = h', RATES),
}


@pytest.mark.parametrize("name", DECAYS)
def test_any_decay_is_safe_in_float32(name):
    derived, looped, _ = modules(DECAYS[name][0], d=DECAYS[name][1])
    assert "run_rows" not in derived.listing()
    assert_same(derived.float(), looped, tokens_of(70, 1), 1e-5)


def test_what_has_almost_faded_can_grow_again():
    body = "S := exp(where(pos == 63, -70.0, where(pos == 64, 70.0, g)))[..., none] * S"
    derived, looped, _ = modules(body + " + outer(k, f32(pos != 63) * v)" + READ)
    assert_same(derived.float(), looped, tokens_of(70, 1), 1e-4)


def test_autocast_leaves_the_recurrence_in_float32():
    derived = modules(DERIVED["kimi"][0])[0].float()
    with torch.autocast("cpu", torch.bfloat16):
        under = derived(tokens_of(70))
    assert torch.equal(under, derived(tokens_of(70)))


def test_torch_compile_takes_one_graph(short_chunks):
    body = "tensor w[H, K, 2]; tensor r[H, K, 2]; tensor z[H, K]; r := concat([r[..., 1:], k[..., none]])"
    body += "; k = unit(sum(r * w)); z := ak * z + k; q = q * z; S := a * S" + DELTA + READ
    derived, looped, _ = modules(body)
    assert_same(torch.compile(derived, backend="eager", fullgraph=True), looped, tokens_of(6))


@pytest.mark.parametrize("body", [LOOPS["mamba"][0], "m = tanh(S) + outer(k, v); y = sum(m * q[..., none], 1); S := m"])
def test_a_loop_keeps_few_states(body):
    looped = Module(program(body).replace("2, 4, 6", "2, 32, 32"), context=256)
    kept = {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        y = looped(tokens_of(144, 1))
    states = sum(kept.values()) / (2 * 32 * 32 * 4)
    assert y.requires_grad and states < 144 / 2


@pytest.mark.parametrize("case", ["mamba2", "qwen3_next", *["mamba2_options", "kimi_linear", "jamba"] * ALL])
def test_gradients_are_those_of_transformers(case, short_chunks, tmp_path):
    transformers = pytest.importorskip("transformers", reason="needs the `verify` extra")
    tokens = torch.tensor(expected(case)[0]).long()[None, :22]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / case, dtype=torch.float32)
    ours = Module(None, FOLDER / case, context=48).float()
    for logits in (ours(tokens), theirs(tokens, use_cache=False).logits):
        torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:]).backward()
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path)  # which gives the gradients the checkpoint's names
    own = dict(ours.named_parameters(remove_duplicate=False))
    for name, wanted in load_file(tmp_path / "model.safetensors").items():
        if name.endswith("correction_bias"):  # a buffer
            continue
        name = name if name in own else name.replace("block_sparse_moe", "mlp")  # it misnames Kimi's dense layers
        got = own[name].grad.reshape(wanted.shape)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max(), err_msg=name)
