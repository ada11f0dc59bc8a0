"""What a module makes of a program: its submodules, its start, its gradients beside masks, its cost and its errors."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from cache_programs import FAST, cache_program
from goldens import FOLDER, golden_config
from modules import check_gradients, module_of
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lanec.nn

TOKENS = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7, 1], [3, 3, 0, 7, 2, 2, 5, 6, 4]])
HEADER = 'use "recurrent.step"\ntensor embed[8, 4] init normal()\n'


def decoder(body, above="", **options):
    torch.manual_seed(0)
    return module_of(f"{HEADER}{above}\nstep decode(token, pos) {{\nx = embed[token]\n{body}\n}}", **options)


@pytest.mark.parametrize(
    "body",
    [
        "return where(x > 0, sqrt(x), 0)",
        "return where(x > 0, log(x) * v, x)",
        "return where(x < 0, exp(1000 * x) * v, 1)",
        "p = relu(x); return sum(where(p > 0, p * log(p), 0))",
        "p = relu(x); return where(p > 0, sqrt(p) + v / p, 0)",
        "return maximum(log(relu(x)) * abs(v), -3)",
        "return softmax(where(arange(4) <= token, x, -inf) * abs(v))",
        "return sigmoid(1000 * x) + silu(1000 * x) + softplus(1000 * x)",
        "if min(x[:2]) > 0 { x = linear('a', tanh(log(x[:2])), 4, true) }; return x",
        "if x[0] > 0 { return w @ rms_norm(x * sqrt(x[0]), 0) }; return x",
        "tensor s[4]; if x[0] > 0 { s := s * sqrt(x[0]) + v }; return s",
        "tensor s[4]; if x[0] > 0 { s := tanh(w @ (s + log(x[0]))) }; return s",
        "tensor c[context, 1, 4]; c[pos] := x\n"
        "if x[0] > 0 { x = attention(log(x[0]) * v[none], c, c, pos)[0] }; return x",
        "tensor c[context, 1, 4]; c[pos] := x; fn f(s, h, at, key) { return s / sqrt(at - key + 1) }\n"
        "return attention(x[none], c, c, pos, score = f)",
        "tensor c[context, 1, 4]; c[pos] := x; return attention(x[none], c, c, pos - 2)",
        "tensor c[context, 4]; c[pos] := x; return sum(log(abs(c[:pos + 1] @ v)) * sqrt(pos - arange(pos + 1)))",
        "tensor c[context, 4]; c[pos] := x; return sum(c[:pos + 1] / sqrt(sum(c[:pos + 1] ** 2))[:, none], axis = 0)",
    ],
)
def test_what_is_left_out_makes_no_nan(body):
    module = decoder(body.replace("; ", "\n"), "tensor v[4] init normal()\ntensor w[4, 4]", context=64)
    result = module(TOKENS)
    result.square().sum().backward()
    assert result.isfinite().all()
    assert all(x.grad.isfinite().all() for x in module.parameters())
    check_gradients(module, TOKENS)


def test_gradcheck_takes_routed_experts():
    body = "scores, ids = top_k(x, 2)\nreturn softmax(scores) @ gelu(matvec(w[ids], x))"
    module = decoder(body, 'tensor w[4, 3, 4] from "w.{*}"').double()
    names, weights = zip(*module.named_parameters(), strict=True)

    def logits(*weights):
        return torch.func.functional_call(module, dict(zip(names, weights, strict=True)), TOKENS[:1, :2])

    assert torch.autograd.gradcheck(logits, weights)


def test_a_nan_that_is_chosen_shows():
    assert decoder("return where(x < 0, w @ sqrt(x), 0)", "tensor w[4, 4]")(TOKENS).isnan().any()


class Largest(TorchDispatchMode):
    """The most elements that any op makes."""

    size, names = 0, frozenset()

    def __torch_dispatch__(self, op, types, args=(), keywords=None):
        result = op(*args, **keywords or {})
        sizes = [x.untyped_storage().nbytes() // x.itemsize for x in tree_leaves(result) if torch.is_tensor(x)]
        self.size, self.names = max([self.size, *sizes]), self.names | {op.name()}
        return result


def largest(module, tokens=TOKENS):
    with Largest() as watched:
        module(tokens)
    return watched


@pytest.mark.parametrize(
    "name", ["softmax", "relu", "top_k", "a slice", "chosen", "forget gates", "overwritten", "a window and blocks"]
)
def test_the_cost_follows_the_tokens_and_not_the_context(name):
    program = cache_program([FAST[name]])
    small, large = (largest(module_of(program.text, program.weights, context=n)).size for n in (1000, 100_000))
    assert small == large


@pytest.mark.parametrize("case", ["llama", "mistral_window", "gpt2", "falcon_alibi", "granitemoe"])
def test_attention_and_experts_are_fused(case):
    names = " ".join(largest(lanec.nn.Module(config=golden_config(case))).names)
    assert "scaled_dot_product_flash" in names and ("grouped_matmul" in names) == (case == "granitemoe")


def test_only_a_layer_that_is_just_called_is_a_linear():
    above = """
    layer scaled(name, x) { tensor weight[4, 4]; return relu(weight @ x) }
    layer late_bias(name, x) { tensor weight[4, 4]; tensor bias[4]; return weight @ (x + bias) }
    tensor again[4, 4] from "reused.weight"
    tensor table[8, 4] from "table.weight"
    tensor h[4]
    """
    body = """
    x = scaled("scaled", linear("plain", x, 4)) + late_bias("late", x) + linear("reused", x, 4) + again[0]
    h := tanh(linear("looped", h, 4, true) + x)
    return linear("rows", stack([stack([h, x])] * 3), 4, true) + table[token]
    """
    module = decoder(body, above.replace("; ", "\n"))
    kinds = {name: type(x).__name__ for name, x in module.named_children() if type(x).__name__ != "Layer"}
    assert kinds == {"plain": "Linear", "looped": "Linear", "rows": "Linear", "table": "Embedding"}
    for name in kinds:
        before = module(TOKENS)
        module.get_submodule(name).register_forward_hook(lambda layer, args, result: result + 1)
        assert not torch.equal(module(TOKENS), before)


def test_a_looped_layer_is_one_submodule():
    above = "layer block(name, x, pos) { return x + self_attention('attn', x, pos, 1, 1, 4, rope_freqs(4)) }"
    module, calls = (
        decoder("for r in range(3) { instance 'r{r}' { x = tanh(block('b', x, pos)) } }\nreturn x", above),
        [],
    )
    module.b.register_forward_hook(lambda *_: calls.append(1))
    module(TOKENS)
    assert [name for name, _ in module.named_children()] == ["b"] and len(calls) == 3


@pytest.mark.parametrize("name", ["forward", "to", "_steps", "a b\\n'", "class", "0", "é..x", "embed"])
def test_any_name_stays_text(name):
    body = 'return rms("@", linear("@.@", x, 4) * t, 1e-6)'
    module, plain = (decoder(body.replace("@", x), f'tensor t[4] from "t.{x}"').eval() for x in (name, "plain"))
    assert set(module.state_dict()) == {"embed", f"t.{name}", f"{name}.weight", f"{name}.{name}.weight"}
    assert torch.equal(module(TOKENS), plain(TOKENS))


def test_the_one_name_that_torch_needs():
    with pytest.raises(lanec.Error, match="is named `training`"):
        decoder('return linear("training", x, 4)')


def test_weights_start_by_their_use():
    above = "tensor table[500, 40]\ntensor stack_[3, 100, 48]\ntensor offset[48]\ntensor taken[]"
    body = """
    x = causal_conv("conv", affine_norm("norm", linear("up", table[token], 48, true), 1e-5), 16) * (1 + offset)
    return matvec(stack_[[token % 3]], x / taken)
    """
    weights = decoder(body, above).state_dict()
    spreads = {"table": 0.02, "up.weight": 120**-0.5, "stack_": 144**-0.5, "conv.weight": 48**-0.5}
    assert {name: weights[name].std().item() for name in spreads} == pytest.approx(spreads, rel=0.1)
    values = {"up.bias": 0, "norm.weight": 1, "norm.bias": 0, "conv.bias": 0, "offset": 0, "taken": 1}
    assert {name: weights[name].unique().item() for name in values} == values


def test_a_program_states_its_start():
    above = """
    init = 3
    tensor a[2, 4] init arange(4) * init
    tensor b[4000] init normal(2, std = 0.5)
    tensor c[2000, 2] from "c.{*}" init uniform(-1, [0, 3])[:, :] - uniform() * 0
    tensor d[4]: i32 init arange(4)
    tensor h[4] from "h0" init 7
    """
    weights = (module := decoder("h := h + x\nreturn h + a[0] + b[:4] + c[0, 0] + d", above)).state_dict()
    c = torch.stack([weights[f"c.{n}"] for n in range(2000)])
    assert weights["a"].tolist() == [[0, 3, 6, 9]] * 2 and weights["d"].tolist() == [0, 1, 2, 3]
    assert torch.std_mean(weights["b"]) == pytest.approx((0.5, 2), abs=0.03)
    np.testing.assert_allclose(torch.stack(list(c.aminmax(dim=0))), [[-1, -1], [0, 3]], atol=0.02)
    module(TOKENS).sum().backward()
    assert module.h0.tolist() == [7] * 4 and module.h0.grad.tolist() == [18] * 4


def test_mamba_starts_with_its_usual_decays_and_time_steps():
    mixer = lanec.nn.Module(config=golden_config("mamba2")).backbone.layers[0].mixer
    steps, rates = torch.nn.functional.softplus(mixer.dt_bias), mixer.A_log.exp()
    assert 0.001 <= steps.min() < steps.max() <= 0.1 and 1 <= rates.min() < rates.max() <= 16
    assert (mixer.D == 1).all() and (mixer.norm.weight == 1).all()


def test_hashes_start_with_the_sizes_that_transformers_gives_them():
    fresh = lanec.nn.Module(config=golden_config("qwen4_moe_text")).state_dict()
    stored = {
        name: x
        for name, x in load_file(FOLDER / "qwen4_moe_text" / "model.safetensors").items()
        if "ngram_heads" in name
    }
    assert stored and all(torch.equal(fresh[name], x) for name, x in stored.items())


def test_hashed_routing_starts_with_every_expert():
    config = golden_config("deepseek_v4")
    table, *_ = lanec.nn.Module(config=config).buffers()
    assert len(table.unique()) == config["n_routed_experts"] and (table[:, 0] != table[:, 1]).all()


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ([TOKENS[0]], {}, "`token` of `decode` must be [batch, T], but is [9]"),
        ([TOKENS[:, :0]], {}, "but is [2, 0]"),
        ([TOKENS.tolist()], {}, "must be a torch tensor [batch, T], not list"),
        ([TOKENS.float()], {}, "must hold integers, not torch.float32"),
        ([TOKENS, TOKENS], {}, "`decode` takes (token), but got 2 arguments"),
        ([TOKENS.repeat(1, 2)], {}, "18 tokens do not fit the context of 12"),
        ([TOKENS + 1], {}, "index 8 is outside `embed`"),
        ([TOKENS - 100], {}, "index -100 is outside `embed`"),
        ([TOKENS + 2**32], {}, "is outside `embed`"),
        ([TOKENS], {"step": "pairs"}, "did you mean `pair`"),
        ([TOKENS, TOKENS[:, 1:]], {"step": "pair"}, "`b` of `pair` must be [batch, N], but is [2, 8]"),
        ([TOKENS, TOKENS.repeat(2, 1)], {"step": "pair"}, "batches of 2 and of 4"),
        ([TOKENS], {"before": {"decode": TOKENS}}, "`decode` cannot come before `decode`"),
    ],
)
def test_bad_calls(args, options, message):
    with pytest.raises(lanec.Error, match=re.escape(message)):
        decoder("return x", "step pair(a[N], b[N]) { return a + b }", context=12)(*args, **options)


def test_the_examples():
    examples = Path(__file__).parents[2] / "examples"
    taps, samples = torch.tensor([1.0, -2, 3]), torch.randn(2, 16)
    module = lanec.nn.Module(examples / "filter.step", {"taps": taps}, {"block": 8, "taps": 3})
    filtered = module(samples[:, 8:], before={"filter": samples[:, :8]})
    torch.testing.assert_close(filtered, torch.conv1d(samples[:, None], taps.flip(0)[None, None])[:, 0, 6:])
    check_gradients(module, samples[:, 8:], before={"filter": samples[:, :8]})
    check_gradients(lanec.nn.Module(examples / "depths.step", config=golden_config("llama")), TOKENS)


def test_the_example_in_the_docs_learns_its_sentence():
    names, page = {}, (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    torch.manual_seed(0)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["loss"] < 1


def test_only_lanec_nn_needs_torch():
    code = "import sys, lanec; assert 'torch' not in sys.modules; sys.modules['torch'] = None; lanec.nn"
    assert "lanec[torch]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
